{{ config(materialized='ephemeral') }}

select * from {{ ref('features') }} where churned is not null and id % 5 <> 0
