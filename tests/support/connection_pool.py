"""Reuse of a connection between tests. Opening one and creating its macros takes longer than most tests do."""

import contextlib

import duckdb

_REPLACE_CATALOG = """
ATTACH ':memory:' AS placeholder; USE placeholder; DETACH memory;
ATTACH ':memory:' AS memory; USE memory; DETACH placeholder
"""
_STATE_QUERY = """
SELECT name, value::VARCHAR FROM duckdb_settings()
UNION ALL SELECT name, value::VARCHAR FROM duckdb_variables()
UNION ALL SELECT database_name, NULL FROM duckdb_databases()
UNION ALL SELECT table_name, NULL FROM duckdb_tables()
UNION ALL SELECT view_name, NULL FROM duckdb_views() WHERE NOT internal
ORDER BY ALL
"""


class ConnectionPool:
    """Holds one connection, and replaces it if a test leaves a setting, a variable or a temporary relation in it."""

    def __init__(self, open_connection):
        self._open_connection = open_connection
        self._connection = None
        self._initial_state = None

    @contextlib.contextmanager
    def borrow_connection(self):
        """Yield a connection whose catalog is empty."""
        if self._connection is None:
            self._connection = self._open_connection()
            self._initial_state = self._reset_catalog()
        yield self._connection
        with contextlib.suppress(duckdb.Error):  # the test has closed it, or left a transaction open
            self._connection.execute("BEGIN; ROLLBACK")
            if self._reset_catalog() == self._initial_state:
                return
        self.close()

    def close(self):
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _reset_catalog(self):
        """Return the state that remains."""
        return self._connection.execute(_REPLACE_CATALOG).execute(_STATE_QUERY).fetchall()
