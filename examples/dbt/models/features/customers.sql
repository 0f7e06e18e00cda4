-- Synthetic customers, instead of a source. Only the first 15,000 have a `churned` label.
with generated_rows as (
    select
        i as id,
        (1946 + hash(i || 'born') % 60)::integer as birth_year,
        ['Basic', 'Family', 'Plus', 'Student'][(1 + hash(i || 'plan') % 4)::integer] as plan,
        nullif(hash(i || 'calls') % 8, 7)::integer as support_calls,
        hash(i || 'luck') % 100 as noise
    from range({{ var('customer_count') }}) as numbers(i)
)

select
    * exclude (noise),
    case
        when id >= 15000 then null
        when support_calls > 3 and plan in ('Basic', 'Student') then noise < 90
        when birth_year >= 1999 then noise < 30
        else noise < 5
    end as churned
from generated_rows
