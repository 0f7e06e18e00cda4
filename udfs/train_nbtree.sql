CREATE OR REPLACE TEMP MACRO __tree_train_nbtree(
    __tree_source, __tree_target, __tree_features, __tree_exclude, __tree_weight, __tree_options
) AS TABLE
SELECT __tree_result.* REPLACE (
    cast_to_type(__tree_result.prediction, __tree_label_type(__tree_null_row, __tree_target)) AS prediction
)
FROM (
    SELECT system.main.__tree_fetch_nbtree_node(__tree_job_id, __tree_row_index) AS __tree_result, __tree_null_row
    FROM __tree_run_on_source(
        'train_nbtree', __tree_source, __tree_target, __tree_features, __tree_exclude, __tree_options,
        __tree_weight := __tree_weight
    )
);

-- A tree with naive Bayes leaves, as a node table.
CREATE OR REPLACE TEMP MACRO train_nbtree(source, target, $nbtree_parameters) AS TABLE
FROM __tree_train_nbtree(source, target, features, exclude, weight, $nbtree_options);
