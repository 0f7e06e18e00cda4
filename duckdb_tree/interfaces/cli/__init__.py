"""The duckdb-tree command line."""
