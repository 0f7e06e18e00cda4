-- Reading a `source` or `model` argument. This file depends on no other, and is loaded first.
-- DuckDB binds a CTE only if it is referenced, so query_table selects one reader, and a table pays for none.

-- trim removes spaces of any width, but no tabs. It is faster than a regular expression.
CREATE OR REPLACE TEMP MACRO __tree_trim(__tree_text) AS
if(contains(__tree_text, chr(9)), regexp_replace(__tree_text, '^[\t\pZ]+|[\t\pZ]+$', '', 'g'), trim(__tree_text));

-- Checks and cleans CSV files, which the caller reads three ways: in the CTEs <prefix>_rows, _texts (all VARCHAR) and
-- _lines. Text is trimmed, except in verbatim columns. A column that would be misread raises an error if it is selected.
-- The reader's own checks do not serve. Its strict mode rejects mixed line endings, and without that mode it drops extra
-- fields and accepts an unclosed quote, even with store_rejects, which union_by_name rules out anyway.
CREATE OR REPLACE TEMP MACRO __tree_clean_csv(__tree_prefix, __tree_dialect, __tree_verbatim, __tree_types)
AS TABLE WITH __tree_lines AS (
    SELECT file, row_number() OVER () AS i, regexp_replace(line, '(^|\W) *"([^"]|"")*"', '\1_', 'g') AS fields,
        sum(len(split(line, '"')) - 1) OVER (ROWS UNBOUNDED PRECEDING) % 2 = 1 AS is_in_quotes
    FROM (SELECT file, replace(line, __tree_dialect['quote'], '"') AS line FROM query_table(__tree_prefix || '_lines'))
), __tree_files AS (
    SELECT file, min(i) - 1 - __tree_dialect['skip'] AS line_offset, arg_max(is_in_quotes, i) AS is_unclosed,
        min(i) FILTER (fields ~ '(^|[,;|\t])"') AS first_multiline, arg_min(fields, i) FILTER (fields ~ '\S') AS header,
        list_max([(len(split(header, d)), d IN max(fields), d) FOR d IN __tree_dialect['delims']]) AS best, best[3] AS delim,
        len(split(rtrim(header, ' ' || delim), delim)) AS named_field_count  -- a header may end in delimiters
    FROM __tree_lines GROUP BY file
), __tree_bad_lines AS (  -- the reader accepts mixed line endings and lines of spaces only if it accepts these too
    SELECT error(arg_min(format('line {} of ''{}'' has an unclosed quote, or not the {} fields of the header; correct '
        'it, or set read_csv''s delim or skip.', i - line_offset, file, best[1]), i))
    -- Through a list, so that the optimizer builds the join's hash table on the files and not on the lines.
    FROM __tree_lines JOIN (SELECT unnest(list(f), max_depth := 2) FROM __tree_files AS f) USING (file)
    WHERE CASE WHEN i >= first_multiline AND (is_in_quotes OR '"' IN fields) THEN is_unclosed
        WHEN strlen(fields) - strlen(replace(fields, delim, '')) <> (best[1] - 1) * strlen(delim)
        THEN trim(fields, ' ' || delim) <> ''
            AND (len(split(rtrim(fields, delim), delim)) > best[1] OR len(split(fields, delim)) < named_field_count) END
), __tree_columns AS (
    SELECT column_name, arg_max(cell, (cell <> nfc_normalize(__tree_trim(cell)), cell)) AS example, CASE
        WHEN column_type <> 'VARCHAR' THEN if(bool_and(bool_and(
            cell ~ '^ *((0?\d|1[0-2])\D(0?\d|1[0-2])\D|\d\d?\D(0?\d|1[0-2])\D([0-2]\d|3[01])\b)'
        )) OVER (PARTITION BY file, column_type), 'ambiguous dates; set read_csv''s dateformat or timestampformat', NULL)
        -- If these were cleaned, the rows that the caller reads for predict would match no category.
        WHEN sum(frequency * (cell <> __tree_trim(cell))::INT) > sum(frequency) / 2 OR bool_or(cell <> nfc_normalize(cell))
        THEN 'padded values or decomposed accents; apply trim or nfc_normalize to the rows of read_csv'
    END AS reason
    FROM (
        SELECT file: __tree_file, column_name, column_type, cell, count(*) AS frequency
        FROM (FROM query_table(__tree_prefix || '_texts')) UNPIVOT (cell FOR column_name IN (* EXCLUDE (__tree_file)))
        JOIN (DESCRIBE FROM query_table(__tree_prefix || '_rows')) USING (column_name)
        WHERE len(__tree_types) > 0 AND column_type IN __tree_types GROUP BY ALL
    ) WHERE cell ~ '\S' GROUP BY file, column_name, column_type
)
SELECT CASE
    WHEN alias(COLUMNS(__tree_row.*)) IN __tree_errors THEN error(__tree_errors[alias(COLUMNS(__tree_row.*))])
    WHEN typeof(COLUMNS(__tree_row.*)) = 'VARCHAR' AND alias(COLUMNS(__tree_row.*)) NOT IN __tree_verbatim
    THEN cast_to_type(nfc_normalize(__tree_trim(COLUMNS(__tree_row.*)::VARCHAR)), COLUMNS(__tree_row.*))
    ELSE COLUMNS(__tree_row.*)
END FROM (
    FROM query_table(__tree_prefix || '_rows')  -- spreadsheets save empty rows; with one column, they are values
    WHERE if(concat(coalesce(UNPACK(COLUMNS(*)::VARCHAR))) = '', len([UNPACK(COLUMNS(*)::VARCHAR)]) = 1, true)
) AS __tree_row, (
    SELECT map(list(column_name), list(format('the CSV column ''{}'' (such as ''{}'') has {}.', column_name, example, reason)))
    FROM (SELECT DISTINCT ON (column_name) * FROM __tree_columns WHERE reason NOTNULL) HAVING (FROM __tree_bad_lines) ISNULL
) AS __tree_checks(__tree_errors);

-- All rows are sniffed, or a late 0.4 would be rounded to fit an integer column. csv_files.py has the same settings.
CREATE OR REPLACE TEMP MACRO __tree_read_csv(__tree_path) AS TABLE
WITH __tree_csv_rows AS NOT MATERIALIZED (FROM read_csv(
    __tree_path, sample_size := -1, nullstr := [repeat(' ', n) FOR n IN range(17)], union_by_name := true,
    comment := '', strict_mode := false, null_padding := true, parallel := false
)), __tree_csv_texts AS (FROM read_csv(
    __tree_path, all_varchar := true, filename := '__tree_file', union_by_name := true,
    comment := '', strict_mode := false, null_padding := true, parallel := false
)), __tree_csv_lines AS (FROM read_csv(
    __tree_path, columns := {'line': 'VARCHAR'}, filename := 'file', delim := chr(1), quote := '',
    escape := '', auto_detect := false, strict_mode := false
))
FROM __tree_clean_csv(
    '__tree_csv', {'delims': [',', ';', '|', chr(9)], 'quote': '"', 'skip': 0}, [], ['VARCHAR', 'DATE', 'TIMESTAMP']
);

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
