"""Passing a tuple of arrays to a C function, which reads it with `intrinsics.load_value`."""

import weakref
from typing import Any

import numpy as np

from duckdb_tree.runtime import intrinsics
from duckdb_tree.runtime.jit import Array, jit_holding_gil


def pack_arguments(arguments: Any) -> Array:
    """Return a uint8 buffer with `arguments` in numba's layout. It points into their arrays, and keeps them alive."""
    buffer = np.empty(_get_size(arguments), np.uint8)
    _store_arguments(arguments, buffer)
    weakref.finalize(buffer, id, arguments).atexit = False
    return buffer


@jit_holding_gil
def _get_size(arguments: Any) -> int:
    return intrinsics.get_value_size(arguments)


@jit_holding_gil
def _store_arguments(arguments: Any, buffer: Array) -> None:
    intrinsics.store_value(intrinsics.get_address(buffer), arguments)
