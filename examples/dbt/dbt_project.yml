name: churn
profile: churn
require-dbt-version: [">=1.11.0", "<2.0.0"] # dbt 2 has no Python plugins

flags:
  send_anonymous_usage_stats: false

vars:
  customer_count: 20000
  max_depth: 4
  min_auc: 0.8
  recent_row_count: 1000
  force_promotion: false

models:
  churn:
    +materialized: table
    churn:
      +schema: ml
