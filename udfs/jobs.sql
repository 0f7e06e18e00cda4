-- DuckDB's Python API registers scalar functions only. These macros build table functions out of them, so that a
-- source is read by the caller's own query, with its CTEs, temporary tables and uncommitted rows.
-- Every name starts with __tree, because the names of enclosing queries are in scope for a source.
--
-- A job is opened from an aggregate over its input, so DuckDB opens one for each outer row that the input or the
-- arguments depend on, and only one otherwise. Nothing here may be volatile, or it would run for every outer row.
-- DuckDB then passes only one row if all arguments are constant vectors, so coalesce turns an id into a flat vector.
--
-- A macro that runs a job returns (__tree_job_id, __tree_row_index) for each row of the job's result. The caller passes
-- both to the __tree_fetch UDF of that result type (see result_types.py).

-- hash applies collations, under which different models would be equal, but not to the members of a union.
CREATE OR REPLACE TEMP MACRO __tree_hash_node(__tree_node) AS system.main.hash(union_value(node := __tree_node));

-- Loads a node table, and returns the id of the job that holds it. The job's id is negative if no model with the
-- table's checksum is cached. Otherwise the join has an empty side, and DuckDB skips the second scan.
CREATE OR REPLACE TEMP MACRO __tree_load_model(__tree_function, __tree_model) AS (
    -- DuckDB materializes this only if it cannot copy the scan: that of a Python object, or of a view that trains.
    WITH __tree_nodes AS NOT MATERIALIZED (FROM __tree_read_structs(__tree_model)),
    __tree_model_job AS MATERIALIZED (
        SELECT system.main.__tree_open_model(
            __tree_scope_id, __tree_function, __tree_node_type, __tree_checksum, current_setting('TimeZone'),
            current_setting('threads')
        ) AS __tree_model_job_id
        FROM (FROM temp.main.__tree_query_scopes LIMIT 1), (
            SELECT typeof(any_value(__tree_struct)) AS __tree_node_type,
                sum(__tree_hash_node(__tree_struct))::VARCHAR AS __tree_checksum
            FROM __tree_nodes
        )
    )
    -- Appending returns NULL, so the count is 0. It only delays the id until every chunk has been appended.
    SELECT abs(__tree_model_job_id) + __tree_zero FROM __tree_model_job, (
        SELECT count(
            system.main.__tree_append_nodes(-__tree_model_job_id, __tree_struct, __tree_hash_node(__tree_struct))
        ) AS __tree_zero
        FROM __tree_nodes, __tree_model_job
        WHERE __tree_model_job_id < 0
    )
);

-- Runs a job on the selected columns of a source and, optionally, a loaded model. The arguments are a struct, or NULL.
-- __tree_weight is a name, or a list of the names of the weight and the exposure.
-- The source is bound once, since binding a CSV file reads all of it. A third column, __tree_null_row, has its row type.
CREATE OR REPLACE TEMP MACRO __tree_run_on_source(
    __tree_function, __tree_source, __tree_target, __tree_features, __tree_exclude, __tree_arguments,
    __tree_weight := NULL, __tree_loaded_model := NULL, __tree_group_by := NULL
) AS TABLE
WITH RECURSIVE
-- DuckDB inlines this, because the filter below leaves only one reference to it.
__tree_input AS (FROM __tree_read_source(__tree_source)),
__tree_input_type AS (
    SELECT cast_to_type(NULL, any_value(__tree_input)) AS __tree_null_row FROM __tree_input WHERE false
),
__tree_job AS MATERIALIZED (
    SELECT system.main.__tree_open_job(
        coalesce(__tree_scope_id, 0), __tree_function, __tree_arguments, __tree_loaded_model, __tree_target,
        typeof(__tree_null_row), current_setting('threads'), current_setting('memory_limit'),
        current_setting('temp_directory'), current_setting('TimeZone')
    ) AS __tree_source_job_id
    FROM (FROM temp.main.__tree_query_scopes LIMIT 1), __tree_input_type
),
-- Polling lets DuckDB detect an interrupt.
__tree_source_polls(__tree_polled_id, __tree_row_count) AS (
    SELECT __tree_source_job_id, system.main.__tree_poll_job(__tree_source_job_id, __tree_appended_count)
    FROM __tree_job, (
        SELECT count(system.main.__tree_append_chunk(coalesce(__tree_source_job_id, 0), struct_pack(*COLUMNS(
            system.main.__tree_match_columns(__tree_features, __tree_exclude, __tree_target, __tree_weight, __tree_group_by)
        )))) AS __tree_appended_count
        FROM __tree_input, __tree_job
    )
    UNION ALL
    SELECT __tree_polled_id, system.main.__tree_poll_job(__tree_polled_id, NULL)
    FROM __tree_source_polls WHERE __tree_row_count IS NULL
)
SELECT __tree_polled_id AS __tree_job_id, unnest(range(__tree_row_count)) AS __tree_row_index,
    cast_to_type(NULL, (FROM __tree_input_type)) AS __tree_null_row
FROM __tree_source_polls;

-- Runs a learner's job. With a group_by, the result has a first column group_key, of that column's type.
CREATE OR REPLACE TEMP MACRO __tree_run_learner(
    __tree_function, __tree_rows, __tree_target, __tree_features, __tree_exclude, __tree_options, __tree_weight_name,
    __tree_group_name
) AS TABLE
WITH __tree_without_key AS NOT MATERIALIZED (FROM __tree_run_on_source(
    __tree_function, __tree_rows, __tree_target, __tree_features, __tree_exclude, __tree_options,
    __tree_weight := __tree_weight_name, __tree_group_by := __tree_group_name
)), __tree_with_key AS NOT MATERIALIZED (
    SELECT cast_to_type(
        system.main.__tree_fetch_group_key(__tree_job_id, __tree_row_index),
        __tree_label_type(__tree_null_row, __tree_group_name)
    ) AS group_key, *
    FROM __tree_without_key
)
FROM query_table(CASE WHEN __tree_group_name IS NULL THEN '__tree_without_key' ELSE '__tree_with_key' END);

-- Runs a job on a model and all columns of a source. The result has a first column group_key if the model has one,
-- since a cast between structs drops the fields that the target type lacks.
CREATE OR REPLACE TEMP MACRO __tree_run_evaluation(__tree_function, __tree_model, __tree_rows, __tree_options) AS TABLE
SELECT __tree_job_id, __tree_null_row, unnest(cast_to_type(
    struct_pack(group_key := system.main.__tree_fetch_group_key(__tree_job_id, __tree_row_index), __tree_row_index),
    (
        SELECT struct_pack(*COLUMNS('(?i)^(group_key|__tree_row_index)$'))
        FROM __tree_read_source(__tree_model), (SELECT 0::BIGINT AS __tree_row_index) LIMIT 0
    )
))
FROM __tree_run_on_source(
    __tree_function, __tree_rows, NULL, NULL, NULL, __tree_options,
    __tree_loaded_model := __tree_load_model(__tree_function, __tree_model)
);

-- Runs a job on a model alone.
CREATE OR REPLACE TEMP MACRO __tree_run_on_model(__tree_function, __tree_model, __tree_options) AS TABLE
WITH __tree_no_rows AS (SELECT NULL AS __tree_padding WHERE false)
FROM __tree_run_evaluation(__tree_function, __tree_model, '__tree_no_rows', __tree_options);
