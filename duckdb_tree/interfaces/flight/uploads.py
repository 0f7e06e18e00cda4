"""Receiving record batches from a client, and loading them into a table atomically."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.flight.calls import Call
from duckdb_tree.interfaces.flight.database import Cursor, format_qualified_name
from duckdb_tree.interfaces.flight.session import Session
from duckdb_tree.interfaces.flight.spool import Spool

type IfExists = Literal["fail", "append", "replace"]

_VIEW_NAME = "__tree_upload"
_table_locks: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
_table_locks_mutex = threading.Lock()


class TablePath(NamedTuple):
    """An empty catalog or schema means the session's current one."""

    catalog: str
    schema: str
    name: str

    @classmethod
    def from_parts(cls, parts: list[str]) -> TablePath:
        """`parts` is [table], [schema, table] or [catalog, schema, table]."""
        omitted_parts = [""] * (len(cls._fields) - len(parts))
        return cls(*omitted_parts, *parts)


def receive_batches(call: Call, reader: Any) -> Spool:
    """Spool the whole stream. If DuckDB read it directly, a slow client would block threads that all clients share."""
    spool = Spool(reader.schema)
    for chunk in reader:
        if chunk.data is not None:
            chunk.data.validate(full=True)  # DuckDB does not check offsets or dictionary indices
            spool.write_batch(chunk.data)
    call.raise_if_cancelled()  # a truncated stream ends without an error
    return spool


def load_table(
    call: Call, session: Session, spool: Spool, table: TablePath, if_exists: IfExists = "append", create: bool = True
) -> int:
    """Write the rows of `spool` to `table`, and return their count. An append matches columns by name."""
    session.check_session_valid()
    catalog, schema = session.cursor.execute("SELECT current_database(), current_schema()").fetchall()[0]
    table = TablePath(table.catalog or catalog, table.schema or schema, table.name)
    is_temporary = fold_case(table.catalog) == "temp"
    qualified_name = format_qualified_name(*table)
    if is_temporary and not session.is_persistent:
        raise TreeError(f"temporary table {table.name!r} requires a session", "upload to a persistent table")
    if is_temporary:
        session.has_state = True
    with _lock_table_if_missing(call, session, table) as exists:
        if exists and if_exists == "fail":
            raise TreeError(f"table {table.name!r} already exists", "append to it, or replace it")
        if not exists and not create:
            raise TreeError(f"table {table.name!r} does not exist", "create it first")
        if exists and if_exists == "append":
            statement = f"INSERT INTO {qualified_name} BY NAME"
        else:
            command = "CREATE OR REPLACE" if exists else "CREATE"
            table_kind = "TEMP TABLE" if is_temporary else "TABLE"
            statement = f"{command} {table_kind} {qualified_name} AS"
        with register_view(session, spool.open_reader()) as view_name, session.ensure_transaction():
            session.cursor.execute(f"{statement} FROM {view_name}")
            call.raise_if_cancelled()
    return spool.row_count


@contextlib.contextmanager
def _lock_table_if_missing(call: Call, session: Session, table: TablePath) -> Iterator[bool]:
    """Yield whether `table` exists. Concurrent uploads to a new table are serialized, so that only one creates it."""
    if find_table_paths(session.cursor, *table):
        yield True
        return
    with lock_table(call, table):
        yield bool(find_table_paths(session.cursor, *table))


def lock_table(call: Call, table: TablePath) -> contextlib.AbstractContextManager[None]:
    """Serialize the calls that create or replace `table`, because DuckDB would fail all but one with a conflict."""
    with _table_locks_mutex:
        return call.acquire_lock(_table_locks.setdefault(fold_case(format_qualified_name(*table)), threading.Lock()))


def find_table_paths(cursor: Cursor, *parts: str) -> list[TablePath]:
    """Return the tables whose paths end with `parts`, temporary ones first. Only ASCII case is ignored, as in SQL."""
    query = """
        SELECT database_name, schema_name, table_name FROM system.main.duckdb_tables()
        WHERE lower(table_name) = lower(?) ORDER BY temporary DESC
    """
    candidates = map(TablePath._make, cursor.execute(query, [parts[-1]]).fetchall())  # lower() folds more than ASCII
    return [path for path in candidates if [*map(fold_case, path[-len(parts) :])] == [*map(fold_case, parts)]]


@contextlib.contextmanager
def register_view(session: Session, rows: pa.RecordBatchReader | pa.Table) -> Iterator[str]:
    """Expose `rows` as a temporary view during the block, and yield the view's qualified name."""
    had_state = session.has_state
    session.has_state = True  # stays set after an error, which the view may outlive
    session.cursor.register(_VIEW_NAME, rows)
    try:
        yield f"temp.main.{_VIEW_NAME}"
    finally:
        session.cursor.unregister(_VIEW_NAME)
    session.has_state = had_state
