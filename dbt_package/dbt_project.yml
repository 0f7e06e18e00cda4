name: duckdb_tree
require-dbt-version: [">=1.11.0", "<2.0.0"] # dbt 2 has no Python plugins
