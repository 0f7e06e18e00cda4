"""Arrow arrays and DuckDB vectors as column buffers; column types, roles and matching; SQL literals."""
