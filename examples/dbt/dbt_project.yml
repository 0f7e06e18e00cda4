name: churn
profile: churn
require-dbt-version: ">=1.11.0"

flags:
  send_anonymous_usage_stats: false

vars:
  customer_count: 20000
  min_auc: 0.8

models:
  churn:
    +materialized: table
    churn:
      +schema: ml
