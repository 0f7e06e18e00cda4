{{ config(materialized='view') }}

select version, model_id, evaluated_at, candidate_loss, live_loss, is_promoted, count(*) as node_count
from {{ ref('churn_history') }}
group by all
