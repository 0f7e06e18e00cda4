"""The dbt-duckdb plugin: `plugins: [{module: duckdb_tree.dbt}]` in a profile."""

import duckdb
from dbt.adapters.duckdb.plugins import BasePlugin

import duckdb_tree


class Plugin(BasePlugin):
    def configure_cursor(self, cursor: duckdb.DuckDBPyConnection) -> None:
        """Register on every cursor: dbt runs each model on its own, and the functions are temporary macros."""
        duckdb_tree.register(cursor)
