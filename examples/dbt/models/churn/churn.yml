models:
  - name: churn_candidate
    description: The latest decision tree, with a row for each node.
    data_tests:
      - duckdb_tree.tree_metric:
          name: churn_candidate_min_auc
          arguments:
            rows: ref('features')
            held_out: id % 5 = 0
            metric: auc
            at_least: "{{ var('min_auc') }}"

  - name: churn_history
    description: The nodes of every candidate that passed its tests, and whether it beat the live model.

  - name: churn_versions
    description: A row for each model in churn_history.

  - name: churn_model
    description: The latest candidate that was promoted.
    data_tests:
      - duckdb_tree.tree_drift:
          name: churn_model_max_drift
          arguments:
            rows: ref('features')
            recent: churned is null
            at_most: 0.25

  - name: churn_stream_model
    description: A stream tree, which each run updates with the new customers.

  - name: churn_scores
    columns:
      - name: id
        data_tests: [unique, not_null]
