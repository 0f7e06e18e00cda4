-- Columns and types that depend on a source. The type macros are arguments of cast_to_type, and read no rows.

-- Adds a column, so that a selection of columns is never empty and unknown names reach our own validation.
CREATE OR REPLACE TEMP MACRO __tree_add_padding(__tree_source) AS TABLE
SELECT *, NULL::BOOLEAN AS __tree_padding FROM __tree_read_source(__tree_source);

-- The type of the predictions of a training call: the target's, with VARCHAR for an ENUM and DOUBLE for regression.
CREATE OR REPLACE TEMP MACRO __tree_prediction_type(__tree_row, __tree_target, __tree_task, __tree_categorical) AS
struct_extract(
    struct_insert(__tree_row, __tree_text := '', __tree_double := 0::DOUBLE),
    system.main.__tree_choose_target_field(typeof(__tree_row), __tree_target, __tree_task, __tree_categorical)
);

CREATE OR REPLACE TEMP MACRO __tree_label_type(__tree_row, __tree_column) AS
__tree_prediction_type(__tree_row, __tree_column, 'classification', NULL);

CREATE OR REPLACE TEMP MACRO __tree_type_of(__tree_table, __tree_column) AS (
    SELECT __tree_label_type(__tree_struct, __tree_column) FROM __tree_read_structs(__tree_table) LIMIT 0
);

-- Adds a hash of the fold_by column and a copy of the order_by column, which are read whatever the features are.
CREATE OR REPLACE TEMP MACRO __tree_add_fold_columns(__tree_source, __tree_fold_by, __tree_order_by) AS TABLE
SELECT * EXCLUDE (__tree_padding),
    (hash(row(*COLUMNS(system.main.__tree_match_columns([], NULL, __tree_fold_by, NULL)))) >> 11)::DOUBLE AS __tree_fold,
    struct_extract(row(*COLUMNS(system.main.__tree_match_columns([], NULL, __tree_order_by, NULL))), 1) AS __tree_order
FROM __tree_add_padding(__tree_source);
