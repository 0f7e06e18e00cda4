"""The SQL macros that users call. Their Python functions are in duckdb_tree.interfaces.sql."""
