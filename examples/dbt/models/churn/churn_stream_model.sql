{{ config(materialized='incremental', incremental_strategy='delete+insert', unique_key='tree_id') }}

{% set is_update = duckdb_tree.tree_can_update() %}

with new_rows as (
    select * from {{ ref('training_rows') }}
    {% if is_update %} where id > (select max(last_id) from {{ this }}) {% endif %}
    order by id
)

{% if is_update %}
select *, coalesce((select max(id) from new_rows), (select max(last_id) from {{ this }})) as last_id
from update_stream_tree({{ duckdb_tree.tree_table(this) }}, 'new_rows')
{% else %}
select *, (select max(id) from new_rows) as last_id
from train_stream_tree('new_rows', 'churned', exclude := ['id'])
{% endif %}
{{ duckdb_tree.tree_skip_if_empty() }}
