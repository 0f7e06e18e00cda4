{{ config(materialized='ephemeral') }}

-- The newest labeled customers that no version of the model trains on.
select * from {{ ref('features') }} where churned is not null and id % 5 = 0
order by id desc limit {{ var('recent_row_count') }}
