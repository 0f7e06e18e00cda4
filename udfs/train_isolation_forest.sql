-- An isolation forest, as a node table. Its predictions are anomaly scores.
CREATE OR REPLACE TEMP MACRO train_isolation_forest(source, $isolation_forest_parameters) AS TABLE
SELECT * EXCLUDE (__tree_result, __tree_null_row), __tree_result.* REPLACE (__tree_result.prediction::DOUBLE AS prediction)
FROM (
    SELECT * EXCLUDE (__tree_job_id, __tree_row_index),
        system.main.__tree_fetch_node(__tree_job_id, __tree_row_index) AS __tree_result
    FROM __tree_run_learner(
        'train_isolation_forest', source, NULL, features, exclude, $isolation_forest_options, NULL, group_by
    )
);
