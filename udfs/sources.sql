-- Reading a `source` or `model` argument. This file depends only on csv.sql.
-- DuckDB binds a CTE only if it is referenced, so query_table selects one reader, and a table pays for none.

-- A path or a qualified name. Unquoted, the path rows.xlsx would be the table xlsx in the schema rows, which a Python
-- variable named xlsx replaces.
CREATE OR REPLACE TEMP MACRO __tree_read_dotted_name(__tree_path) AS TABLE
WITH
__tree_csv AS NOT MATERIALIZED (FROM __tree_read_csv(__tree_path)),
__tree_json AS NOT MATERIALIZED (FROM read_json(__tree_path, sample_size := -1, union_by_name := true)),
__tree_parquet AS NOT MATERIALIZED (FROM read_parquet(__tree_path, union_by_name := true))
FROM query_table(CASE
    WHEN regexp_matches(__tree_path, $csv_path_pattern) THEN '__tree_csv'
    WHEN regexp_matches(__tree_path, $tsv_path_pattern) THEN '__tree_csv'
    WHEN regexp_matches(__tree_path, $json_path_pattern) THEN '__tree_json'
    WHEN regexp_matches(__tree_path, $ndjson_path_pattern) THEN '__tree_json'
    WHEN regexp_matches(__tree_path, $parquet_path_pattern) THEN '__tree_parquet'
    WHEN regexp_matches(__tree_path, $other_path_pattern)
    THEN '"' || replace(__tree_path, '"', '""') || '"'
    ELSE __tree_path
END);

CREATE OR REPLACE TEMP MACRO __tree_choose_reader(__tree_source) AS
CASE WHEN contains(__tree_source, '.') THEN '__tree_dotted_name' ELSE __tree_source END;

CREATE OR REPLACE TEMP MACRO __tree_read_source(__tree_source) AS TABLE
WITH __tree_dotted_name AS NOT MATERIALIZED (FROM __tree_read_dotted_name(__tree_source))
FROM query_table(__tree_choose_reader(__tree_source));

-- Each row as one struct, since binding and optimizing take time for each column of each subquery.
CREATE OR REPLACE TEMP MACRO __tree_read_structs(__tree_source) AS TABLE
WITH __tree_dotted_name AS NOT MATERIALIZED (FROM __tree_read_dotted_name(__tree_source))
SELECT __tree_struct FROM query_table(__tree_choose_reader(__tree_source)) AS __tree_struct;
