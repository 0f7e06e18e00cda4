name: duckdb_tree
require-dbt-version: ">=1.11.0"
