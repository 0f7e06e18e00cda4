"""The implementation of `duckdb_tree.sklearn`."""
