-- Passes a source to a stream learner in row order.
CREATE OR REPLACE TEMP MACRO __tree_train_stream(
    __tree_function, __tree_rows, __tree_target, __tree_features, __tree_exclude, __tree_options,
    __tree_resumed_model := NULL
) AS TABLE
WITH __tree_numbered AS (SELECT *, row_number() OVER () AS __tree_row_number FROM __tree_read_source(__tree_rows))
SELECT system.main.__tree_fetch_stream_node(__tree_job_id, __tree_row_index) AS __tree_result, __tree_null_row
FROM __tree_run_on_source(
    __tree_function, '__tree_numbered', __tree_target, __tree_features, __tree_exclude, __tree_options,
    __tree_loaded_model := __tree_resumed_model
);

-- A tree that is trained in one pass, in row order, as a node table from which training can resume.
CREATE OR REPLACE TEMP MACRO train_stream_tree(source, target, $stream_parameters) AS TABLE
SELECT __tree_result.* REPLACE (
    cast_to_type(__tree_result.prediction, __tree_label_type(__tree_null_row, target)) AS prediction
)
FROM __tree_train_stream('train_stream_tree', source, target, features, exclude, $stream_options);

-- Such a tree after training on more rows.
CREATE OR REPLACE TEMP MACRO update_stream_tree(model, source) AS TABLE
SELECT __tree_result.* REPLACE (
    cast_to_type(__tree_result.prediction, __tree_type_of(model, 'prediction')) AS prediction
)
FROM __tree_train_stream(
    'update_stream_tree', source, NULL, NULL, NULL, NULL,
    __tree_resumed_model := __tree_load_model('update_stream_tree', model)
);
