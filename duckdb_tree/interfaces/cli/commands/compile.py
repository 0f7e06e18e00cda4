"""duckdb-tree compile"""

import argparse

from duckdb_tree.interfaces.cli.messages import CommandError
from duckdb_tree.interfaces.sql.warmup import compile_all_kernels
from duckdb_tree.runtime import kernel_cache


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("compile", help="fill the kernel cache, so that no later call has to compile")
    parser.set_defaults(run_command=_fill_cache)


def _fill_cache(_: argparse.Namespace) -> None:
    _require_writable_cache()
    compile_all_kernels()
    _require_writable_cache()  # the disk may have filled up
    kernel_cache.remove_unused_directories(min_idle_seconds=0)
    print(f"The kernels are cached in {kernel_cache.get_cache_root()}")


def _require_writable_cache() -> None:
    if not kernel_cache.is_writable():
        directory = kernel_cache.get_cache_root()
        raise CommandError(f"cannot write to the kernel cache {directory}; set NUMBA_CACHE_DIR to another directory.")
