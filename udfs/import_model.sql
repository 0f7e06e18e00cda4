-- An XGBoost JSON model or a LightGBM text model, as a node table. DuckDB reads the file, so its limits on access hold.
-- It chooses types before it reads a file, so without labels the prediction is a DOUBLE for any task.
CREATE OR REPLACE TEMP MACRO import_model(
    path, labels := NULL, target := NULL, features := NULL, categorical := NULL, missing := NULL, categories := NULL,
    rounds := NULL
) AS TABLE WITH __tree_no_rows AS (SELECT NULL AS __tree_padding WHERE false)
SELECT __tree_result.* REPLACE (
    cast_to_type(
        __tree_result.prediction,
        struct_extract(
            {'labels': labels, 'none': [0::DOUBLE]},
            if(typeof(labels) LIKE '%]' AND typeof(labels) <> typeof([]), 'labels', 'none')
        )[1]
    ) AS prediction
)
FROM (
    SELECT system.main.__tree_fetch_node(__tree_job_id, __tree_row_index) AS __tree_result
    FROM __tree_run_on_source('import_model', '__tree_no_rows', NULL, NULL, NULL, {
        'path': path,
        'contents': (SELECT list(content) FROM (SELECT content FROM read_blob(coalesce(path::VARCHAR, '')) LIMIT 2)),
        'labels': try_cast(labels AS VARCHAR[]), 'labels_text': labels::VARCHAR, 'labels_type': typeof(labels),
        'target': target, 'features': features, 'categorical': categorical,
        'missing': missing::VARCHAR, 'categories': categories, 'rounds': rounds
    })
);
