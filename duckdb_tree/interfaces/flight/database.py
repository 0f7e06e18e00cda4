"""The server's database: a DuckDB instance with locked, sandboxed settings, and a pool of cursors."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb

import duckdb_tree
from duckdb_tree.errors import TreeError

type Cursor = duckdb.DuckDBPyConnection

_MAX_IDLE_CURSORS = 32


class Database:
    def __init__(self, path: str = ":memory:", data_directory: Path | None = None, read_only: bool = False) -> None:
        if read_only and path == ":memory:":
            raise TreeError("--read-only needs a database file, but --db is ':memory:'", "name a file with --db")
        self.read_only = read_only
        self._connection = duckdb_tree.connect(path, read_only=read_only)
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="duckdb-tree-", ignore_cleanup_errors=True)
        self._idle_cursors: list[Cursor] = []
        self._lock = threading.Lock()
        settings = {  # order matters: later settings forbid changing earlier ones
            "temp_directory": self._temporary_directory.name,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "allowed_directories": [str(data_directory.resolve())] if data_directory else [],
            "enable_external_access": False,
            "allowed_configs": ["TimeZone"],
            "lock_configuration": True,
        }
        for name, value in settings.items():
            self._connection.execute(f"SET GLOBAL {name} = ?", [value])
        self._executor = ThreadPoolExecutor(1)
        self._refill_future = self._executor.submit(self._add_idle_cursor)

    def acquire_cursor(self) -> Cursor:
        """A session with state closes its cursor, so an empty pool is refilled in the background."""
        with self._lock:
            cursor = self._idle_cursors.pop() if self._idle_cursors else None
            if not self._idle_cursors and self._refill_future.done():
                self._refill_future = self._executor.submit(self._add_idle_cursor)
        return cursor or self._create_cursor()

    def open_scratch_cursor(self) -> Cursor:
        """Return a cursor without the tree functions, for work whose errors must not abort a client's transaction."""
        with self._lock:
            return self._connection.cursor()

    def release_cursor(self, cursor: Cursor, is_reusable: bool) -> None:
        """Pool a cursor that has no session state, because registering the macros takes longer than a small query."""
        if is_reusable and len(self._idle_cursors) < _MAX_IDLE_CURSORS:
            self._idle_cursors.append(cursor)
        else:
            cursor.close()

    def close(self) -> None:
        self._executor.shutdown()
        self._connection.close()
        self._temporary_directory.cleanup()

    def _add_idle_cursor(self) -> None:
        self.release_cursor(self._create_cursor(), is_reusable=True)

    def _create_cursor(self) -> Cursor:
        duckdb_tree.register(cursor := self.open_scratch_cursor())
        return cursor


def format_qualified_name(*identifiers: str) -> str:
    """Quote every identifier and join them, as in "main"."my table"."""
    return ".".join('"' + identifier.replace('"', '""') + '"' for identifier in identifiers)
