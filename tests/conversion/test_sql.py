"""The SQL from tree_sql and tree_rules must select the same leaves as prediction."""

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duckdb_tree.data.literals import format_text_literal
from tests.support.exports import assert_rules_match_leaves, assert_sql_matches_predictions, create_probe_table
from tests.support.sql import (
    assert_query_error,
    fetch_column,
    fetch_rows,
    fetch_value,
    train_on_values,
    train_unpruned_tree,
)
from tests.support.tables import SPECIAL_STRINGS, create_mixed_table, generate_tables


@given(table=generate_tables(), force_categorical=st.booleans())
def test_sql_matches_predictions_on_random_tables(connection, table, force_categorical):
    table.create_table(connection)
    train_unpruned_tree(connection, "categorical := ['x0']" * force_categorical)
    create_probe_table(connection, table.types)
    label = format_text_literal(fetch_value(connection, "SELECT min(y) FROM t"))
    assert_sql_matches_predictions(connection, "probes")
    assert_sql_matches_predictions(connection, "probes", label)
    assert_rules_match_leaves(connection, "probes")


@pytest.mark.parametrize(
    ("sql_type", "training_values", "probe_values"),
    [
        ("FLOAT", ["0.1", "0.2"], ["0.14999999", "0.15", "0.15000002", "nan", "inf"]),
        ("DECIMAL(38,30)", ["0.1", "0.3"], ["0.2", "0.200000000000000000000001", "0.20000000000000005"]),
        ("BIGINT", [str(2**53), str(2**53 + 2)], [str(2**53 + 1)]),
        ("TIME_NS", ["01:00:00", "03:00:00"], ["02:00:00", "02:00:00.000000001"]),
        ("TIMETZ", ["01:00:00+05", "03:00:00-05"], ["02:00:00+09", "02:00:01+09", "01:59:00-09"]),
        ("TIMESTAMP_NS", ["2024-01-01", "2024-01-03"], ["2024-01-02", "2024-01-02 00:00:00.000000001"]),
        ("TIMESTAMPTZ_NS", ["2024-01-01 00:00+00", "2024-01-03 00:00+00"], ["2024-01-02 00:00:00.000000001+00"]),
        ("INTERVAL", ["1 month", "30 days", "32 days"], ["31 days", "1 month 1 day", "744 hours 1 second"]),
    ],
)
@pytest.mark.parametrize("options", ["", "categorical := ['x']"])
def test_sql_routes_values_adjacent_to_a_threshold(connection, sql_type, training_values, probe_values, options):
    connection.execute("SET TimeZone = 'Asia/Tokyo'")
    rows = (f"('{value}'::{sql_type}, 'class {index}')" for index, value in enumerate(training_values))
    train_on_values(connection, ", ".join(rows), options)
    values = [*training_values, *probe_values, None]
    connection.execute(f"CREATE TABLE probes AS SELECT unnest(?)::{sql_type} AS x", [values])
    assert_sql_matches_predictions(connection, "probes")
    assert_rules_match_leaves(connection, "probes")


@pytest.mark.parametrize(
    ("values", "options", "probe_list"),
    [
        ("(1, 'a'), (1, 'a'), (3, 'b')", "", "[1.5, 2, 2.5, 'nan'::DOUBLE, NULL]"),
        ("(1.5, 'a'), (7, 'b'), (7, 'b')", "categorical := ['x']", "[1, 2, 7]"),
        ("('p', 'a'), ('q', 'b'), ('q', 'b')", "", "['P', 'p', 'Q']"),
        ("('p', 'a'), ('q', 'b'), ('q', 'b')", "", "['z', 'q']::ENUM('z', 'q')[]"),
        (
            "(TIMESTAMP '9000-01-01', 'a'), ('9000-01-03', 'b')",
            "",
            "[TIMESTAMP '9000-01-02' + to_microseconds(i) FOR i IN range(-40, 40)]",
        ),
    ],
)
def test_sql_matches_predictions_for_other_types_and_collations(connection, values, options, probe_list):
    train_on_values(connection, values, options)
    connection.execute(f"SET default_collation = 'nocase'; CREATE TABLE probes AS SELECT unnest({probe_list}) AS x")
    assert_sql_matches_predictions(connection, "probes")


def test_sql_escapes_special_strings_and_runs_without_the_package(connection, tmp_path):
    names = [name for name in SPECIAL_STRINGS if name.strip()] + ["select", "a"]
    identifiers = ['"' + name.replace('"', '""') + '"' for name in names]
    columns = ", ".join(f"$1[1 + (hash(i * 99 + {seed}) % 11)::INT] AS {name}" for seed, name in enumerate(identifiers))
    query = f"CREATE TABLE t AS SELECT {columns}, $1[1 + i % 11] AS y FROM range(200) r(i)"
    connection.execute(query, [SPECIAL_STRINGS])
    train_unpruned_tree(connection, "categorical := ['y']")
    connection.execute(f"COPY t TO '{tmp_path}/t.parquet'")
    expression = fetch_value(connection, "SELECT tree_sql('m')")
    with duckdb.connect() as unregistered_connection:
        actual = fetch_column(unregistered_connection, f"SELECT {expression} FROM '{tmp_path}/t.parquet'")
    assert actual == fetch_column(connection, "SELECT predict('m', t) FROM t")
    assert_rules_match_leaves(connection)


@pytest.mark.parametrize("sql_type", ["BOOLEAN", "TINYINT", "INTEGER", "DOUBLE", "DECIMAL(5,2)", "VARCHAR"])
def test_labels_have_the_target_type(connection, sql_type):
    train_on_values(connection, f"(1, 0::{sql_type}), (2, 1::{sql_type})", "task := 'classification'")
    assert_sql_matches_predictions(connection)
    expected = fetch_rows(connection, "SELECT y FROM t")
    assert fetch_rows(connection, "SELECT prediction FROM tree_rules('m')") == expected


def test_a_tree_at_the_depth_limit_is_exported(connection):
    connection.execute("CREATE TABLE t AS SELECT i AS x, i % 2 AS y FROM range(2000) r(i)")
    train_unpruned_tree(connection, "max_bins := 2000")
    assert fetch_value(connection, "SELECT max(depth) FROM m") == 1000
    assert_sql_matches_predictions(connection)
    assert fetch_value(connection, "SELECT max(length(rule)) FROM tree_rules('m')") < 50


def test_sql_matches_predictions_on_mixed_columns(connection):
    create_mixed_table(connection, 3000)
    train_unpruned_tree(connection, "max_depth := 9")
    assert_sql_matches_predictions(connection)
    assert_sql_matches_predictions(connection, label="'class 2'")
    query = "SELECT rule, row_count FROM tree_rules('m') ORDER BY row_count DESC LIMIT 10"
    for rule, row_count in fetch_rows(connection, query):
        assert fetch_value(connection, f"SELECT count(*) FROM t WHERE {rule}") == row_count


def test_splits_with_identical_outputs_are_omitted(connection):
    train_on_values(connection, "(1, 'a'), (1, 'a'), (2, 'a'), (2, 'a'), (2, 'b')")
    assert fetch_value(connection, "SELECT tree_sql('m')") == "'a'"
    expected = "CASE\n  WHEN x <= 1e0 THEN 1e0\n  ELSE 0.6666666666666666e0\nEND"
    assert fetch_value(connection, "SELECT tree_sql('m', 'a')") == expected
    assert_query_error(connection, "SELECT tree_sql('m', 'c')", "tree_sql: the model has no class 'c'")


def test_a_single_leaf_is_exported(connection):
    train_on_values(connection, "(1, 'a')")
    assert fetch_rows(connection, "FROM tree_rules('m')") == [(0, "true", "a", 1, 1, 1, 1)]
    assert_sql_matches_predictions(connection)
