"""Damage to the kernel cache costs a compilation and nothing else, and its cleanup removes only unused directories."""

import os
import resource
import shutil
import subprocess
import sys

import pytest

from duckdb_tree.runtime import kernel_cache

SCRIPT = """
import numpy as np
from duckdb_tree.runtime import kernel_cache, sorting
kernel_cache.first_miss_callbacks.clear()
keys = np.empty(2, np.int64)
sorting.pack_keys(np.zeros(2), 1, keys)
print(keys.tolist(), "compiled" if sorting.pack_keys.stats.cache_misses else "loaded")
"""


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    return kernel_cache.get_cache_root()


def run_kernel(**options):
    return subprocess.check_output([sys.executable, "-c", SCRIPT], text=True, **options).strip()


def test_truncated_files_are_replaced(cache_root):
    run_kernel()
    for path in cache_root.rglob("*"):
        if path.is_file():
            os.truncate(path, path.stat().st_size // 2)
    assert [run_kernel(), run_kernel()] == ["[0, 1] compiled", "[0, 1] loaded"]


def test_failed_writes_leave_no_partial_file(cache_root):
    assert run_kernel(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))) == "[0, 1] compiled"
    assert [path.suffix for path in cache_root.glob("*/*")] == [".lock"]


def test_directory_that_vanished_is_created_again(cache_root):
    path = cache_root / ("0" * 16) / "kernel"
    kernel_cache.write_entry(path, b"first")
    shutil.rmtree(cache_root)
    assert kernel_cache.read_entry(path) is None
    with kernel_cache.lock_missing_entry(path):
        kernel_cache.write_entry(path, b"second")
    assert kernel_cache.read_entry(path) == b"second"


def test_cleanup_keeps_what_an_installation_uses(cache_root, tmp_path, monkeypatch):
    def use_cache(environment, version):
        (tmp_path / environment).mkdir(exist_ok=True)
        monkeypatch.setattr(sys, "prefix", str(tmp_path / environment))
        directory = kernel_cache.find_cache_directory.__wrapped__("duckdb_tree.runtime.sorting", version)
        kernel_cache.write_entry(directory / "kernel", b"code")
        return directory

    unused = [use_cache("upgraded", "1"), use_cache("deleted", "2")]
    used = [use_cache("upgraded", "3"), use_cache("other", "4"), use_cache("upgraded", "4"), use_cache("upgraded", "3")]
    (tmp_path / "deleted").rmdir()
    foreign = [tmp_path / ("a" * 16), cache_root / "notes"]
    for directory in foreign:
        directory.mkdir()
    kernel_cache.remove_unused_directories(min_idle_seconds=3600)
    assert all(directory.exists() for directory in unused)
    kernel_cache.remove_unused_directories(min_idle_seconds=0)
    assert not any(directory.exists() for directory in unused)
    assert all(directory.exists() for directory in used + foreign)
