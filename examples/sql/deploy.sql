-- Export a model of synthetic deliveries, as a file or as plain SQL.

CREATE TABLE deliveries AS
WITH generated_rows AS (
    SELECT
        i AS id,
        (hash(i || 'distance') % 5000) / 10 AS distance,
        ['post', 'courier', 'freight', NULL][(1 + hash(i || 'carrier') % 4)::INTEGER] AS carrier,
        hash(i || 'luck') % 100 AS noise
    FROM range(10000) AS numbers(i)
)
SELECT
    * EXCLUDE (noise),
    if(noise < if(distance > 300 AND carrier <> 'courier', 80, 10), 'late', 'on time') AS outcome
FROM generated_rows;

CREATE TABLE model AS FROM train_tree('deliveries', 'outcome', max_leaves := 4);

-- As a file, for any process that has the plugin.
COPY model TO 'deliveries_model.parquet';
SELECT id, predict('deliveries_model.parquet', d) AS prediction FROM deliveries d ORDER BY id LIMIT 3;

-- As SQL, for any DuckDB: the label, or one label's probability.
SELECT tree_sql('model');
SELECT tree_sql('model', label := 'late');

-- Saved as a macro, the model is stored in the database and no longer needs the plugin.
COPY (SELECT 'CREATE MACRO late_risk(distance, carrier) AS ' || tree_sql('model', label := 'late') || ';')
TO 'late_risk.sql' (FORMAT csv, HEADER false, QUOTE '');

-- The exported SQL and predict agree on every row.
SET VARIABLE prediction_query = 'SELECT *, ' || tree_sql('model') || ' AS exported FROM deliveries';
SELECT count(*) FILTER (exported <> predict('model', d)) AS mismatch_count
FROM query(getvariable('prediction_query')) d;
