-- A model as one text. Each macro is a subquery, so that it is evaluated once however many rows select it.

-- The tree as indented lines.
CREATE OR REPLACE TEMP MACRO tree_text(model, tree_id := NULL) AS (
    SELECT system.main.__tree_export_text(__tree_load_model('tree_text', model), {'tree_id': tree_id})
);

-- The tree as an SVG image.
CREATE OR REPLACE TEMP MACRO tree_svg(model, tree_id := NULL, max_depth := NULL) AS (
    SELECT system.main.__tree_export_text(
        __tree_load_model('tree_svg', model), {'tree_id': tree_id, 'max_depth': max_depth}
    )
);

-- A SQL expression that equals predict, predict_proba of a label, or a bound of predict_interval.
-- The dialect is 'duckdb' or 'postgres'.
CREATE OR REPLACE TEMP MACRO tree_sql(model, label := NULL, dialect := 'duckdb', bound := NULL, coverage := NULL) AS (
    SELECT system.main.__tree_export_text(
        __tree_load_model('tree_sql', model),
        {'label': label::VARCHAR, 'dialect': dialect, 'bound': bound, 'coverage': coverage}
    )
);

-- The model as an ONNX file, in a BLOB.
CREATE OR REPLACE TEMP MACRO tree_onnx(model) AS (
    SELECT system.main.from_base64(system.main.__tree_export_onnx(__tree_load_model('tree_onnx', model), 0::BIGINT))
);
