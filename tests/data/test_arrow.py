"""Normalization of the Arrow layouts that DuckDB's settings select."""

import pytest

from tests.support.reference import assert_counts_match_sql
from tests.support.sql import fetch_rows, train_unpruned_tree
from tests.support.tables import RandomTable

MODEL_QUERIES = [
    "SELECT predict('m', t), predict_proba('m', t), predict_proba('m', t, y), predict_explain('m', t, y) FROM t",
    "SELECT predict_proba('m', t, nullif(y, 'a')), predict_explain('m', t, nullif(y, 'a')) FROM t",
    "FROM tree_evaluate('m', 't')",
    "WITH nb AS MATERIALIZED (FROM train_nbtree('t', 'y')) SELECT predict_proba('nb', t) FROM t",
    "WITH stream AS MATERIALIZED (FROM train_stream_tree('t', 'y')) FROM update_stream_tree('stream', 't')",
]


@pytest.mark.parametrize(
    "setting",
    [
        "arrow_large_buffer_size = true",
        "arrow_lossless_conversion = true",
        "arrow_output_version = '1.5'; SET produce_arrow_string_view = true",
        "arrow_output_version = '1.5'; SET arrow_output_list_view = true",
        "arrow_output_version = '1.5'; SET arrow_output_list_view = true; SET arrow_large_buffer_size = true",
    ],
)
def test_arrow_settings_do_not_change_models_or_predictions(connection, udf_connection, setting):
    table = RandomTable(["VARCHAR", "BOOLEAN", "UUID", "HUGEINT", "DECIMAL(4,2)"], 80, 3, 0.2, seed=3)
    table.create_table(connection)
    table.create_table(udf_connection)
    try:
        udf_connection.execute(f"SET {setting}")
        assert train_unpruned_tree(udf_connection) == train_unpruned_tree(connection)
        assert_counts_match_sql(udf_connection)
        for query in MODEL_QUERIES:
            assert repr(fetch_rows(udf_connection, query)) == repr(fetch_rows(connection, query))  # NaN equals NaN
    finally:
        for statement in reversed(setting.split("; SET ")):
            udf_connection.execute(f"RESET {statement.split()[0]}")
