-- A bitmap for each value or bin of each column. Bit i is the source's row i.
CREATE OR REPLACE TEMP MACRO build_bitmaps(source, $column_parameters) AS TABLE
WITH __tree_numbered AS (SELECT *, row_number() OVER () AS __tree_row_number FROM __tree_read_source(source))
SELECT __tree_result.*
FROM (
    SELECT system.main.__tree_fetch_bitmap(__tree_job_id, __tree_row_index) AS __tree_result
    FROM __tree_run_on_source('build_bitmaps', '__tree_numbered', NULL, features, exclude, $column_options)
);

-- The row count of each class for each value or bin of each column: the histogram of the root's split search.
CREATE OR REPLACE TEMP MACRO count_table(source, target, $column_parameters, task := NULL) AS TABLE
SELECT __tree_result.*
FROM (
    SELECT system.main.__tree_fetch_count(__tree_job_id, __tree_row_index) AS __tree_result
    FROM __tree_run_on_source(
        'count_table', source, target, features, exclude, struct_insert($column_options, task := task)
    )
);
