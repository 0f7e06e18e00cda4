"""Passing a TreeError through DuckDB, which keeps only the class name and the text of a UDF's exception."""

import contextlib
from collections.abc import Iterator

import duckdb

from duckdb_tree.errors import TreeError

# For each active `unwrap_udf_errors`, the original errors by the text that DuckDB received. This is not thread-local,
# because UDFs run on DuckDB's threads.
_error_logs: dict[object, dict[str, TreeError]] = {}


def create_udf_error(error: TreeError, function: str | None) -> TreeError:
    """Return the error to pass to DuckDB: never a subclass, and with the name of the SQL function that was called."""
    udf_error = TreeError(error.reason, error.hint)
    udf_error.function = function
    for error_log in _error_logs.copy().values():
        error_log.setdefault(str(udf_error), error)
    return udf_error


@contextlib.contextmanager
def unwrap_udf_errors() -> Iterator[None]:
    """Replace a duckdb.Error by the TreeError that caused it, if there is one."""
    key = object()
    error_log = _error_logs[key] = {}
    try:
        yield
    except duckdb.Error as query_error:
        # Several threads may have failed. DuckDB reports only one of their errors, or one of its own.
        for text, error in error_log.copy().items():
            if text in str(query_error):
                raise error from None
        raise
    finally:
        del _error_logs[key]
