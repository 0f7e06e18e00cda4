"""The decorators that compile this project's kernels with numba."""

from collections.abc import Callable
from typing import Any

import numpy as np

from duckdb_tree.runtime import numba_internals

Array = np.ndarray
Record = Any  # one element of a structured array, whose fields kernels read as attributes

# For kernels: casts that type checkers accept as ints, and booleans that are not literals. numba would compile an
# internal function again for each literal that it is called with.
to_int64: Any = np.int64
to_uint64: Any = np.uint64  # an unsigned index needs no check for negative values
TRUE: Any = np.True_
FALSE: Any = np.False_

compile_c_function = numba_internals.compile_c_function


def jit_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile, on first use, a function that Python calls. It runs without the GIL and is cached on disk."""
    return numba_internals.create_kernel(function, release_gil=True)


def jit_holding_gil[Function: Callable[..., Any]](function: Function) -> Function:
    """As `jit_kernel`, for a function that takes less time than reacquiring the GIL would."""
    return numba_internals.create_kernel(function, release_gil=False)


def jit_internal[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only compiled code calls."""
    return numba_internals.register_internal_function(function, inline=False)


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """As `jit_internal`, and inline the function into its callers."""
    return numba_internals.register_internal_function(function, inline=True)
