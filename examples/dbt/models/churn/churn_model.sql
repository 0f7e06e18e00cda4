-- The live model.
select * exclude (version, model_id, evaluated_at, candidate_loss, live_loss, is_promoted)
from {{ ref('churn_history') }}
qualify version = max(version) filter (is_promoted) over ()
