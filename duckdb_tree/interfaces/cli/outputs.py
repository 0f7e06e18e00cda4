"""Atomic output files: a command that fails leaves an existing file unchanged."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from duckdb_tree.errors import TreeError


@contextlib.contextmanager
def replace_atomically(output_path: Path, input_paths: Iterable[str]) -> Iterator[str]:
    """Yield a temporary path to write to, which replaces `output_path` if the block succeeds."""
    resolved_path = output_path.resolve()  # a symbolic link stays, and its target is replaced
    if not resolved_path.parent.is_dir():
        raise TreeError(f"the output directory {str(output_path.parent)!r} does not exist", "create it first")
    if resolved_path.exists() and not resolved_path.is_file():
        raise TreeError(f"the output {str(output_path)!r} is not a regular file", "pass a file name to --output")
    if resolved_path in (Path(path).resolve() for path in input_paths):
        raise TreeError(f"the output {str(output_path)!r} is also an input", "pass another name to --output")
    with tempfile.TemporaryDirectory(prefix=".duckdb-tree-", dir=resolved_path.parent) as directory:
        temporary_path = Path(directory, output_path.name)
        yield str(temporary_path)
        if resolved_path.exists():
            shutil.copymode(resolved_path, temporary_path)
        temporary_path.replace(resolved_path)
