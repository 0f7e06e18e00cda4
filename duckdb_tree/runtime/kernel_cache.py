"""The files in which compiled kernels are cached. Any of them may be missing, truncated or unwritable at any time.

Machine code contains the functions and constants of every imported module, so a module's directory is named by a hash
of all those modules. Each installation keeps a reference file for each module, which names the directory that it uses.
A wheel may contain a second, read-only root with the same layout.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

first_miss_callbacks: list[Callable[[], None]] = []  # called before the process compiles its first kernel

BUNDLED_ROOT = Path(__file__).with_name("bundled_kernels")  # setup.py fills it

_IMPORT_ROOT = Path(__file__).parents[2]
_TOP_LEVEL_DEFINITION = re.compile(rb"\n\n\n(@|def |class )")
_KEY_PATTERN = "[0-9a-f]" * 16
_CHECKSUM_SIZE = hashlib.sha256().digest_size
_LOCK_TIMEOUT_SECONDS = 30  # the lock's owner may be suspended
_MIN_IDLE_SECONDS = 24 * 3600  # an installation in another container is visible only by its use of a directory


def get_cache_root() -> Path:
    return Path(os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("duckdb-tree"), "duckdb-tree-kernels")


@functools.cache
def find_cache_directory(module_name: str, compiler_settings: str) -> Path:
    """Return the cache directory of a module, and record that this installation uses it."""
    directory = get_cache_root() / compute_cache_key(module_name, compiler_settings, _IMPORT_ROOT)
    required_paths = [sys.prefix, str(_find_source_file(module_name, _IMPORT_ROOT))]
    owner = hashlib.sha256(repr((required_paths, os.environ.get("NUMBA_BOUNDSCHECK"))).encode()).hexdigest()[:16]
    reference_path = directory.with_name(f"{owner}.reference")
    reference = json.dumps([directory.name, *required_paths]).encode()
    if read_entry(reference_path) != reference:
        write_entry(reference_path, reference)
    with contextlib.suppress(OSError):
        os.utime(directory)
    return directory


def is_writable() -> bool:
    """Test whether a file of the size of a large kernel can be written to the cache."""
    with contextlib.suppress(OSError):
        get_cache_root().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=get_cache_root()) as file:
            file.write(bytes(1 << 20))
        return True
    return False


def read_entry(path: Path) -> bytes | None:
    """Return what `write_entry` wrote, or None if the file is missing or corrupt."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    checksum = data[:_CHECKSUM_SIZE]
    content = data[_CHECKSUM_SIZE:]
    return content if hashlib.sha256(content).digest() == checksum else None


def write_entry(path: Path, content: bytes) -> None:
    """Replace a file atomically, or do nothing if the disk is full or read-only."""
    temporary_path = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(hashlib.sha256(content).digest() + content)
        temporary_path.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


@contextlib.contextmanager
def lock_missing_entry(path: Path) -> Iterator[None]:
    """Exclude other processes while `path` does not exist. The lock only saves work, so failing to get it is fine."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if hasattr(os, "lockf") and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                _acquire_lock(stack.enter_context(path.with_suffix(".lock").open("ab")).fileno())
        yield


def _acquire_lock(descriptor: int) -> None:
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError, PermissionError):
            os.lockf(descriptor, os.F_TLOCK, 0)
            return
        time.sleep(0.02)


@functools.cache
def handle_cache_miss() -> None:
    if sys.stderr and sys.stderr.isatty():
        print("duckdb-tree: compiling for this machine, which happens only once...", file=sys.stderr)
    for callback in first_miss_callbacks:
        callback()
    remove_unused_directories(_MIN_IDLE_SECONDS)


def remove_unused_directories(min_idle_seconds: float) -> None:
    """Remove the directories that no existing installation refers to, and that have been idle for that long."""
    root = get_cache_root()
    used_keys = set()
    with contextlib.suppress(OSError):
        for reference_path in root.glob(f"{_KEY_PATTERN}.reference"):
            key, *required_paths = json.loads(read_entry(reference_path) or '["", ""]')
            if all(map(_may_exist, required_paths)):
                used_keys.add(key)
            else:
                reference_path.unlink(missing_ok=True)
        for directory in root.glob(_KEY_PATTERN):
            if directory.name not in used_keys and time.time() - directory.stat().st_mtime >= min_idle_seconds:
                shutil.rmtree(directory, ignore_errors=True)


def _may_exist(path: str) -> bool:
    """Another user's installation may be unreadable."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def compute_cache_key(module_name: str, compiler_settings: str, import_root: Path) -> str:
    """Hash the name and source of a module and of its transitive imports within the same top-level package."""
    digest = hashlib.sha256(compiler_settings.encode())
    module_names = [module_name]
    for name in module_names:
        source_hash, imported_names = _scan_module(name, import_root)
        digest.update(name.encode() + source_hash)
        module_names += [imported for imported in imported_names if imported not in module_names]
    return digest.hexdigest()[:16]


@functools.cache
def _scan_module(module_name: str, import_root: Path) -> tuple[bytes, list[str]]:
    """Return the hash of a module's source, and the modules of the same top-level package that it imports."""
    path = _find_source_file(module_name, import_root)
    if path is None:
        raise ModuleNotFoundError(f"no source file for module {module_name!r} under {import_root}")
    source = path.read_bytes()
    package = module_name if path.name == "__init__.py" else module_name.rpartition(".")[0]
    top_level_package = module_name.partition(".")[0]
    # Parsing whole files would add 0.1 s to every process, so stop at the first definition after the last import.
    definition = _TOP_LEVEL_DEFINITION.search(source, max(source.rfind(b"import"), 0))
    syntax_tree = ast.parse(source[: definition.start()] if definition else source)
    imported_names = [
        name
        for name in sorted(set(_iter_imported_names(syntax_tree, package)))
        if name.partition(".")[0] == top_level_package and _find_source_file(name, import_root)
    ]
    return hashlib.sha256(source).digest(), imported_names


def _iter_imported_names(node: ast.AST, package: str) -> Iterator[str]:
    """Yield the absolute name of every module or module attribute that a statement imports, at any nesting depth."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module_name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield module_name
        yield from (f"{module_name}.{alias.name}" for alias in node.names)
    else:
        for field in ("body", "orelse", "handlers", "finalbody", "cases"):  # expressions cannot contain imports
            for child in getattr(node, field, ()):
                yield from _iter_imported_names(child, package)


@functools.cache
def _find_source_file(module_name: str, import_root: Path) -> Path | None:
    stem = os.path.join(import_root, *module_name.split("."))
    return next((Path(path) for path in (f"{stem}/__init__.py", f"{stem}.py") if os.path.isfile(path)), None)
