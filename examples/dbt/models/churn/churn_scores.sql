{{ config(materialized='incremental', unique_key='id') }}

{% set model = ref('churn_model') %}

select
    id,
    predict({{ duckdb_tree.tree_table(model) }}, customer) as churns,
    predict_proba({{ duckdb_tree.tree_table(model) }}, customer, true) as risk,
    {{ duckdb_tree.tree_model_id(model) }} as model_id,
    now() as scored_at
from {{ ref('features') }} as customer
{% if is_incremental() %}
-- Only new customers, or all of them if the model has changed.
where id not in (select id from {{ this }} where model_id = {{ duckdb_tree.tree_model_id(model) }})
{% endif %}
