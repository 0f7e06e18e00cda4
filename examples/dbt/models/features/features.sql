select id, 2024 - birth_year as age, lower(plan) as plan, support_calls, churned
from {{ ref('customers') }}
