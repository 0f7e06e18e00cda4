"""Kernels for a fixed CPU target load wherever they can run, and nowhere else."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from duckdb_tree.interfaces.cli.commands.compile import _create_compiler_variables
from duckdb_tree.interfaces.cli.main import main
from duckdb_tree.runtime import kernel_cache
from duckdb_tree.runtime.cpu_targets import CPU_TARGETS, Processor, find_supported_targets
from duckdb_tree.runtime.numba_internals import get_processor

SUPPORTED_TARGETS = find_supported_targets(get_processor())
KERNELS = """
import numpy as np
from duckdb_tree.runtime import simd
from duckdb_tree.runtime.jit import jit_internal, jit_kernel
from duckdb_tree.runtime.numba_internals import intrinsic, types

@intrinsic
def prevent_inlining(_):
    return types.void(), lambda context, builder, signature, args: builder.function.attributes.add("noinline")

@jit_internal
def square_vector(vector):
    prevent_inlining()
    return simd.multiply_vectors(vector, vector)

@jit_kernel
def square(values):
    simd.store_vector(values, square_vector(simd.load_vector(values)))

@jit_kernel
def square_twice(values):
    square(values)
    square(values)

def create_adder(addend):
    @jit_kernel
    def add(values):
        values[-1] += addend
    return add

add_one = create_adder(1)
add_two = create_adder(2)
"""
SCRIPT = """
import sys
import numpy as np
from duckdb_tree import toy
for name in sys.argv[1:]:
    kernel = getattr(toy, name)
    kernel(values := np.arange(16.0))
    print(int(values.sum()), "compiled" if kernel.stats.cache_misses else "loaded")
"""


def run_kernels(installation, *names, prologue="", **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"NUMBA_CACHE_DIR": str(installation / "cache")} | variables
    command = [sys.executable, "-c", prologue + SCRIPT, *names]
    return subprocess.check_output(command, cwd=installation, env=environment, text=True).splitlines()


@pytest.fixture(scope="module")
def built_package(tmp_path_factory):
    """A package of the runtime and toy kernels, whose cache has two of them for the host's lowest target."""
    if not SUPPORTED_TARGETS:
        pytest.skip("this host supports no fixed target")
    directory = tmp_path_factory.mktemp("build")
    shutil.copytree(Path(kernel_cache.__file__).parent, directory / "duckdb_tree/runtime")
    (directory / "duckdb_tree/__init__.py").touch()
    (directory / "duckdb_tree/toy.py").write_text(KERNELS)
    *_, target_name = SUPPORTED_TARGETS
    run_kernels(directory, "add_one", "square", **_create_compiler_variables(target_name))
    return directory


@pytest.fixture
def installation(built_package, tmp_path):
    """The package at another path and with other file times, with its kernels bundled and an empty cache."""
    shutil.copytree(built_package / "duckdb_tree", tmp_path / "duckdb_tree", copy_function=shutil.copy)
    bundled_root = tmp_path / "duckdb_tree/runtime" / kernel_cache.BUNDLED_ROOT.name
    shutil.copytree(built_package / "cache/duckdb-tree-kernels", bundled_root, dirs_exist_ok=True)
    return tmp_path


def test_kernels_for_a_target_load_from_the_cache(built_package):
    assert run_kernels(built_package, "square") == ["1240 loaded"]


def test_missing_kernels_compile_and_link_beside_bundled_ones(installation):
    """`add_two` is another closure of a bundled function, and `square_twice` passes vectors to a bundled callee."""
    output = run_kernels(installation, "add_one", "add_two", "square", "square_twice")
    assert output == ["121 loaded", "122 compiled", "1240 loaded", "178312 compiled"]
    cached_names = {path.name.partition("-")[0] for path in installation.glob("cache/*/*/*")}
    assert cached_names == {"add", "square_twice"}


@pytest.mark.parametrize(
    "difference",
    [
        {"prologue": "import numba; numba.__version__ += '.1'"},
        {"prologue": "import numba, llvmlite; llvmlite.__version__ += '.1'"},
        {"prologue": "import numba, importlib.machinery as m; m.EXTENSION_SUFFIXES.insert(0, '.other.so')"},
        {"prologue": "open('duckdb_tree/runtime/simd.py', 'a').write('# edited')"},
        {"NUMBA_BOUNDSCHECK": "1"},
    ],
    ids=["numba", "llvmlite", "python", "source", "bounds_checks"],
)
def test_bundled_kernels_are_ignored_after_a_change(installation, difference):
    assert run_kernels(installation, "add_one", **difference) == ["121 compiled"]


def test_compiling_for_the_host_replaces_bundled_kernels(installation):
    assert run_kernels(installation, "add_one", **_create_compiler_variables(None)) == ["121 compiled"]
    shutil.rmtree(installation / "duckdb_tree/runtime" / kernel_cache.BUNDLED_ROOT.name)
    assert run_kernels(installation, "add_one") == ["121 loaded"]


def test_compile_command_refuses_a_target_that_the_host_cannot_run(capsys):
    target_name = next(name for name in CPU_TARGETS if name not in SUPPORTED_TARGETS)
    assert main(["compile", "--target", target_name]) == 1
    assert f"cannot compile for --target {target_name}" in capsys.readouterr().err


@pytest.mark.skipif("x86-64-v2" not in SUPPORTED_TARGETS, reason="the aarch64 target has no optional features")
def test_bundled_kernels_are_ignored_on_a_host_that_lacks_a_feature(installation):
    prologue = """
import llvmlite.binding as llvm
features = llvm.get_host_cpu_features()
features["popcnt"] = False
llvm.get_host_cpu_features = lambda: features
"""
    assert run_kernels(installation, "add_one", prologue=prologue) == ["121 compiled"]


def test_supported_targets_follow_the_architecture_and_features():
    def find_names(triple, features):
        return list(find_supported_targets(Processor(triple, "host", features)))

    features = ",".join(f"+{feature}" for feature in CPU_TARGETS["x86-64-v3"].features)
    assert find_names("x86_64-unknown-linux-gnu", features) == ["x86-64-v3", "x86-64-v2"]
    assert find_names("x86_64-unknown-linux-gnu", features.replace("+fma", "-fma")) == ["x86-64-v2"]
    assert find_names("x86_64-unknown-linux-gnu", "") == []
    assert find_names("arm64-apple-darwin24.0.0", "") == ["aarch64"]
    assert find_names("riscv64-unknown-linux-gnu", features) == []
