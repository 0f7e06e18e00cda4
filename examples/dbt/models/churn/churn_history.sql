-- Earlier models cannot be trained again, so --full-refresh must not drop them.
{{ config(materialized='incremental', full_refresh=false, on_schema_change='append_new_columns') }}

{% set candidate = ref('churn_candidate') %}
{% set recent_rows = duckdb_tree.tree_table(ref('recent_rows')) %}
{% set has_history = duckdb_tree.tree_can_update() %}
{% set is_compared = has_history and not var('force_promotion') %}

with
{% if is_compared %}
live_model as (
    select * from {{ this }} where version = (select max(version) from {{ this }} where is_promoted)
),
{% endif %}

losses as (
    select
        (select log_loss from tree_evaluate({{ duckdb_tree.tree_table(candidate) }}, {{ recent_rows }})) as candidate_loss,
        {% if is_compared %}
        (select log_loss from tree_evaluate('live_model', {{ recent_rows }})) as live_loss
        {% else %}
        null::double as live_loss
        {% endif %}
),

decision as (
    select
        {% if has_history %} (select max(version) + 1 from {{ this }}) {% else %} 1 {% endif %} as version,
        {{ duckdb_tree.tree_model_id(candidate) }} as model_id,
        now() as evaluated_at,
        candidate_loss,
        live_loss,
        {% if is_compared %} coalesce(candidate_loss < live_loss, false) {% else %} true {% endif %} as is_promoted
    from losses
)

select decision.*, nodes.*
from decision, {{ candidate }} as nodes
{% if is_compared %}
where decision.model_id not in (select model_id from {{ this }})
{% endif %}
{{ duckdb_tree.tree_skip_if_empty() }}
