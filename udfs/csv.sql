-- Reading, validating and cleaning CSV files. This file depends on no other, and is loaded first.

-- trim removes spaces of any width, but no tabs. It is faster than a regular expression.
CREATE OR REPLACE TEMP MACRO __tree_trim(__tree_text) AS
if(contains(__tree_text, chr(9)), regexp_replace(__tree_text, '^[\t\pZ]+|[\t\pZ]+$', '', 'g'), trim(__tree_text));

-- Returns the rows of CSV files with their text trimmed, or raises an error if they would be misread.
--
-- The reader's own checks do not serve. Its strict mode rejects mixed line endings, and without that mode it drops extra
-- fields and accepts an unclosed quote, even with store_rejects, which union_by_name rules out anyway.
--
--   __tree_prefix    names the caller's three CTEs: <prefix>_rows (typed), <prefix>_texts (all VARCHAR), <prefix>_lines
--   __tree_dialect   a struct of `delims` (the candidate delimiters), `quote`, and `skip` (the lines above the header)
--   __tree_verbatim  the names of the columns whose text is not cleaned
--   __tree_types     the types of the columns whose cells are validated
CREATE OR REPLACE TEMP MACRO __tree_clean_csv(__tree_prefix, __tree_dialect, __tree_verbatim, __tree_types) AS TABLE
WITH
-- Step 1: validate the lines. Each must close its quotes, and have the fields of its file's header.
__tree_lines_with_standard_quotes AS (
    SELECT file, replace(line, __tree_dialect['quote'], '"') AS line
    FROM query_table(__tree_prefix || '_lines')
),
__tree_masked_lines AS (
    SELECT
        file,
        row_number() OVER () AS line_index,
        -- Each quoted field becomes _, so that the remaining delimiters separate fields.
        regexp_replace(line, '(^|\W) *"([^"]|"")*"', '\1_', 'g') AS masked_line,
        -- An odd number of quotes up to the end of this line leaves one open.
        sum(len(split(line, '"')) - 1) OVER (ROWS UNBOUNDED PRECEDING) % 2 = 1 AS ends_in_quotes
    FROM __tree_lines_with_standard_quotes
),
__tree_file_layouts AS (
    SELECT
        file,
        min(line_index) - 1 - __tree_dialect['skip'] AS line_offset,
        arg_max(ends_in_quotes, line_index) AS has_unclosed_quote,
        min(line_index) FILTER (masked_line ~ '(^|[,;|\t])"') AS first_multiline_index,
        arg_min(masked_line, line_index) FILTER (masked_line ~ '\S') AS header,
        -- The delimiter is the candidate that gives the header the most fields.
        list_max([
            {'field_count': len(split(header, candidate)), 'occurs': candidate IN max(masked_line), 'delim': candidate}
            FOR candidate IN __tree_dialect['delims']
        ]) AS best_candidate,
        best_candidate['delim'] AS delim,
        best_candidate['field_count'] AS field_count,
        len(split(rtrim(header, ' ' || delim), delim)) AS named_field_count  -- a header may end in delimiters
    FROM __tree_masked_lines
    GROUP BY file
),
__tree_invalid_lines AS (
    SELECT file, line_index, line_index - line_offset AS line_number, field_count
    FROM __tree_masked_lines
    -- Through a list, so that the optimizer builds the join's hash table on the files and not on the lines.
    JOIN (SELECT unnest(list(layout), max_depth := 2) FROM __tree_file_layouts AS layout) USING (file)
    WHERE CASE
        -- The line is part of a field that spans lines, so its delimiters cannot be counted.
        WHEN line_index >= first_multiline_index AND (ends_in_quotes OR '"' IN masked_line)
        THEN has_unclosed_quote
        -- The line has the header's number of delimiters. This is the common case, and needs no split.
        WHEN strlen(masked_line) - strlen(replace(masked_line, delim, '')) = (field_count - 1) * strlen(delim)
        THEN false
        -- The line is empty, apart from spaces and delimiters.
        WHEN trim(masked_line, ' ' || delim) = ''
        THEN false
        ELSE len(split(rtrim(masked_line, delim), delim)) > field_count
            OR len(split(masked_line, delim)) < named_field_count
    END
),
__tree_line_check AS (  -- raises the error of the first invalid line, or is NULL
    SELECT error(arg_min(
        format(
            'line {} of ''{}'' has an unclosed quote, or not the {} fields of the header; '
            'correct it, or set read_csv''s delim or skip.',
            line_number, file, field_count
        ),
        line_index
    ))
    FROM __tree_invalid_lines
),

-- Step 2: validate the cells, and map each column that would be misread to an error message.
__tree_cell_frequencies AS (
    SELECT __tree_file AS file, column_name, column_type, cell, count(*) AS frequency
    FROM (FROM query_table(__tree_prefix || '_texts')) UNPIVOT (cell FOR column_name IN (* EXCLUDE (__tree_file)))
    JOIN (DESCRIBE FROM query_table(__tree_prefix || '_rows')) USING (column_name)
    WHERE len(__tree_types) > 0 AND column_type IN __tree_types
    GROUP BY ALL
),
__tree_column_problems AS (
    SELECT
        column_name,
        -- The example is a cell that cleaning would change, if there is one.
        arg_max(cell, (cell <> nfc_normalize(__tree_trim(cell)), cell)) AS example,
        CASE
            -- A date is ambiguous if its day could be its month, or its two-digit year could be its day. The reader
            -- uses one format for a file's columns of one type, so a single unambiguous date among them determines it.
            WHEN column_type <> 'VARCHAR' THEN if(
                bool_and(bool_and(
                    cell ~ '^ *((0?\d|1[0-2])\D(0?\d|1[0-2])\D|\d\d?\D(0?\d|1[0-2])\D([0-2]\d|3[01])\b)'
                )) OVER (PARTITION BY file, column_type),
                'ambiguous dates; set read_csv''s dateformat or timestampformat',
                NULL
            )
            -- If these were cleaned, the rows that the caller reads for predict would match no category.
            WHEN sum(if(cell <> __tree_trim(cell), frequency, 0)) > sum(frequency) / 2
                OR bool_or(cell <> nfc_normalize(cell))
            THEN 'padded values or decomposed accents; apply trim or nfc_normalize to the rows of read_csv'
        END AS reason
    FROM __tree_cell_frequencies
    WHERE cell ~ '\S'
    GROUP BY file, column_name, column_type
),
__tree_column_errors AS (
    SELECT map(
        list(column_name),
        list(format('the CSV column ''{}'' (such as ''{}'') has {}.', column_name, example, reason))
    ) AS __tree_errors
    FROM (SELECT DISTINCT ON (column_name) * FROM __tree_column_problems WHERE reason NOTNULL)
    HAVING (FROM __tree_line_check) ISNULL  -- always true; the reference makes step 1 run
),

-- Step 3: drop the empty rows that spreadsheets save. With a single column, they are missing values.
__tree_nonempty_rows AS NOT MATERIALIZED (
    FROM query_table(__tree_prefix || '_rows')
    WHERE if(concat(coalesce(UNPACK(COLUMNS(*)::VARCHAR))) = '', len([UNPACK(COLUMNS(*)::VARCHAR)]) = 1, true)
)

-- Step 4: clean each text column. A column's error is raised only if the caller selects that column.
SELECT CASE
    WHEN alias(COLUMNS(__tree_row.*)) IN __tree_errors
    THEN error(__tree_errors[alias(COLUMNS(__tree_row.*))])
    WHEN typeof(COLUMNS(__tree_row.*)) = 'VARCHAR' AND alias(COLUMNS(__tree_row.*)) NOT IN __tree_verbatim
    THEN cast_to_type(nfc_normalize(__tree_trim(COLUMNS(__tree_row.*)::VARCHAR)), COLUMNS(__tree_row.*))
    ELSE COLUMNS(__tree_row.*)
END
FROM __tree_nonempty_rows AS __tree_row, __tree_column_errors;

-- All rows are sniffed, or a late 0.4 would be rounded to fit an integer column. csv_files.py has the same settings.
CREATE OR REPLACE TEMP MACRO __tree_read_csv(__tree_path) AS TABLE
WITH
__tree_csv_rows AS NOT MATERIALIZED (
    FROM read_csv(
        __tree_path, sample_size := -1, nullstr := [repeat(' ', n) FOR n IN range(17)], union_by_name := true,
        comment := '', strict_mode := false, null_padding := true, parallel := false
    )
),
__tree_csv_texts AS (
    FROM read_csv(
        __tree_path, all_varchar := true, filename := '__tree_file', union_by_name := true,
        comment := '', strict_mode := false, null_padding := true, parallel := false
    )
),
__tree_csv_lines AS (  -- with a delimiter that text does not contain, each line is one field
    FROM read_csv(
        __tree_path, columns := {'line': 'VARCHAR'}, filename := 'file', delim := chr(1), quote := '',
        escape := '', auto_detect := false, strict_mode := false
    )
)
FROM __tree_clean_csv(
    '__tree_csv', {'delims': [',', ';', '|', chr(9)], 'quote': '"', 'skip': 0}, [], ['VARCHAR', 'DATE', 'TIMESTAMP']
);
