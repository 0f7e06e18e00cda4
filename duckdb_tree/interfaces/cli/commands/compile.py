"""duckdb-tree compile"""

import argparse

from duckdb_tree.interfaces.cli.messages import CommandError
from duckdb_tree.interfaces.sql.warmup import compile_all_kernels
from duckdb_tree.runtime import kernel_cache
from duckdb_tree.runtime.cpu_targets import CPU_TARGETS, find_supported_targets


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("compile", help="fill the kernel cache, so that no later call has to compile")
    parser.add_argument(
        "--target", choices=CPU_TARGETS, help="compile for every CPU of this level, instead of for this CPU model"
    )
    parser.set_defaults(run_command=_fill_cache)


def _fill_cache(arguments: argparse.Namespace) -> None:
    _require_writable_cache()
    compile_all_kernels(_create_compiler_variables(arguments.target))
    _require_writable_cache()  # the disk may have filled up
    kernel_cache.remove_unused_directories(min_idle_seconds=0)
    print(f"The kernels are cached in {kernel_cache.get_cache_root()}")


def _create_compiler_variables(target_name: str | None) -> dict[str, str]:
    """Return the environment variables with which a process loads and compiles only the target's or host's kernels."""
    from duckdb_tree.runtime.numba_internals import get_processor  # numba is slow to import

    host = get_processor()
    if target_name is None:
        return {"NUMBA_CPU_NAME": host.cpu_name, "NUMBA_CPU_FEATURES": host.features}
    supported_targets = find_supported_targets(host)
    if target_name not in supported_targets:
        raise CommandError(
            f"cannot compile for --target {target_name}, since compiling runs the kernels and this CPU does not "
            f"support it; supported targets: {', '.join(supported_targets) or 'none'}."
        )
    target = supported_targets[target_name]
    return {
        "NUMBA_CPU_NAME": target.cpu_name,
        "NUMBA_CPU_FEATURES": target.features,
        "NUMBA_DISABLE_INTEL_SVML": "1",  # other hosts may lack that library
    }


def _require_writable_cache() -> None:
    if not kernel_cache.is_writable():
        directory = kernel_cache.get_cache_root()
        raise CommandError(f"cannot write to the kernel cache {directory}; set NUMBA_CACHE_DIR to another directory.")
