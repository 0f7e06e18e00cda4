-- The model in use. dbt build replaces it only if the candidate passes its tests.
select * from {{ ref('churn_candidate') }}
