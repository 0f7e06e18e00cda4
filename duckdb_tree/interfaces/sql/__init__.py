"""The DuckDB interface: the Python and native functions that the macros in udfs/ call."""
