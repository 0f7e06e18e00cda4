CREATE OR REPLACE TEMP MACRO __tree_train_model(
    __tree_function, __tree_source, __tree_target, __tree_features, __tree_exclude, __tree_weight, __tree_task,
    __tree_categorical, __tree_options, __tree_group_by := NULL
) AS TABLE
SELECT * EXCLUDE (__tree_result, __tree_null_row), __tree_result.* REPLACE (
    cast_to_type(
        __tree_result.prediction,
        __tree_prediction_type(__tree_null_row, __tree_target, __tree_task, __tree_categorical)
    ) AS prediction
)
FROM (
    SELECT * EXCLUDE (__tree_job_id, __tree_row_index),
        system.main.__tree_fetch_node(__tree_job_id, __tree_row_index) AS __tree_result
    FROM __tree_run_learner(
        __tree_function, __tree_source, __tree_target, __tree_features, __tree_exclude, __tree_options, __tree_weight,
        __tree_group_by
    )
);

-- The same with the column lookups. A UDF's result has one type, and a macro cannot take a UDF as its argument.
CREATE OR REPLACE TEMP MACRO __tree_train_boosted_model(
    __tree_function, __tree_source, __tree_target, __tree_features, __tree_exclude, __tree_weight, __tree_task,
    __tree_categorical, __tree_options, __tree_group_by
) AS TABLE
SELECT * EXCLUDE (__tree_result, __tree_null_row), __tree_result.* REPLACE (
    cast_to_type(
        __tree_result.prediction,
        __tree_prediction_type(__tree_null_row, __tree_target, __tree_task, __tree_categorical)
    ) AS prediction
)
FROM (
    SELECT * EXCLUDE (__tree_job_id, __tree_row_index),
        system.main.__tree_fetch_boosted_node(__tree_job_id, __tree_row_index) AS __tree_result
    FROM __tree_run_learner(
        __tree_function, __tree_source, __tree_target, __tree_features, __tree_exclude, __tree_options,
        __tree_weight, __tree_group_by
    )
);

-- The task that a loss implies, if one is passed.
CREATE OR REPLACE TEMP MACRO __tree_resolve_task(__tree_task, __tree_loss) AS
CASE WHEN __tree_loss IS NULL THEN __tree_task::VARCHAR
WHEN lower(__tree_loss::VARCHAR) = 'log_loss' THEN 'classification'
ELSE 'regression' END;

-- One CART tree, as a node table.
CREATE OR REPLACE TEMP MACRO train_tree(source, target, $tree_parameters) AS TABLE
FROM __tree_train_model(
    'train_tree', source, target, features, exclude, weight, task, categorical, $tree_options, group_by
);

-- A random forest, as a node table.
CREATE OR REPLACE TEMP MACRO train_forest(source, target, $forest_parameters) AS TABLE
FROM __tree_train_model(
    'train_forest', source, target, features, exclude, weight, task, categorical, $forest_options, group_by
);

-- Gradient-boosted trees, as a node table.
CREATE OR REPLACE TEMP MACRO train_boosted_trees(source, target, $boosted_parameters) AS TABLE
WITH __tree_grouped AS NOT MATERIALIZED (FROM __tree_add_fold_columns(source, fold_by, order_by))
FROM __tree_train_boosted_model(
    'train_boosted_trees', '__tree_grouped', target, features, exclude, [weight::VARCHAR, exposure::VARCHAR],
    __tree_resolve_task(task, loss),
    categorical, $boosted_options, group_by
);

-- The learner that `kind` names. The parameters are those of tree_cross_validate, so the same arguments suit both.
CREATE OR REPLACE TEMP MACRO train_model(source, target, $cross_validation_parameters) AS TABLE
WITH __tree_grouped AS NOT MATERIALIZED (FROM __tree_add_fold_columns(source, fold_by, order_by))
FROM __tree_train_boosted_model(
    'train_model', '__tree_grouped', target, features, exclude, [weight::VARCHAR, exposure::VARCHAR],
    __tree_resolve_task(task, loss),
    categorical, $cross_validation_options, group_by
);
