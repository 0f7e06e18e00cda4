-- tree_evaluate's metrics for each fold, of a model that was trained on the other folds or on the earlier ones.
CREATE OR REPLACE TEMP MACRO tree_cross_validate(source, target, $cross_validation_parameters) AS TABLE
WITH __tree_grouped AS NOT MATERIALIZED (FROM __tree_add_fold_columns(source, fold_by, order_by))
SELECT * EXCLUDE (__tree_result), __tree_result.*
FROM (
    SELECT * EXCLUDE (__tree_job_id, __tree_row_index, __tree_null_row),
        system.main.__tree_fetch_fold_metrics(__tree_job_id, __tree_row_index) AS __tree_result
    FROM __tree_run_learner(
        'tree_cross_validate', '__tree_grouped', target, features, exclude, $cross_validation_options,
        [weight::VARCHAR, exposure::VARCHAR], group_by
    )
);
