"""Whether the query that called a native function has been interrupted, which DuckDB checks only between chunks.

The C API gives the query's client context, but has no function for this. So the C++ method is called, if the wheel
exports it.
"""

import contextlib
import ctypes
import threading
from collections.abc import Iterator

from duckdb_tree.interfaces.sql import c_api

_is_interrupted = getattr(c_api.library, "_ZNK6duckdb13ClientContext13IsInterruptedEv", None)
if _is_interrupted:
    _is_interrupted.restype = ctypes.c_bool
    _is_interrupted.argtypes = [ctypes.c_void_p]

_thread_state = threading.local()


@contextlib.contextmanager
def use_client_context(handle: int) -> Iterator[None]:
    """During the block, this thread executes a function for the `duckdb_client_context` at `handle`."""
    _thread_state.handle = handle
    try:
        yield
    finally:
        _thread_state.handle = None


def is_query_interrupted() -> bool:
    handle = getattr(_thread_state, "handle", None)
    if not handle or not _is_interrupted:
        return False
    return _is_interrupted(ctypes.c_void_p.from_address(handle))  # the handle wraps one reference to a ClientContext
