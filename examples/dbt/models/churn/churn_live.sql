{{ config(materialized='view') }}

-- The tree is inlined as SQL, so any DuckDB can read the view.
select
    id,
    {{ duckdb_tree.tree_sql(ref('churn_model')) }} as churns,
    {{ duckdb_tree.tree_sql(ref('churn_model'), label=true) }} as risk
from {{ ref('features') }}
