"""The report parameters that name columns of the source: segment_by, costs and exclude."""

import pytest

from tests.support.boosting import create_table, store_model
from tests.support.sql import assert_query_error, fetch_column, fetch_rows

COLUMNS = """u(1) AS a, nullif(u(2) % 12, 3) AS b, 'c' || u(3) % 3 AS c, u(4) % 2 AS g, 1 + u(5) % 3 AS w,
    u(6) / 8 AS amount, u(7) < a + 20 * coalesce(b, 0) - 300 AS y"""
FEATURES = "features := ['a', 'b']"


@pytest.mark.parametrize(("target", "segment"), [("y", "b"), ("amount", "c")])
def test_a_segment_equals_the_evaluation_of_its_rows(any_connection, target, segment):
    create_table(any_connection, 5000, COLUMNS)
    store_model(any_connection, f"{FEATURES}, trees := 3", target)
    rows = fetch_rows(any_connection, f"FROM tree_evaluate('m', 't', weight := 'w', segment_by := '{segment}')")
    assert [row[0] for row in rows] == fetch_column(any_connection, f"SELECT DISTINCT {segment} FROM t ORDER BY 1")
    for value, *actual in rows[-2:]:
        own_rows = f"FROM t WHERE {segment} IS NOT DISTINCT FROM ?"
        query = f"WITH own_rows AS ({own_rows}) FROM tree_evaluate('m', 'own_rows', weight := 'w')"
        assert fetch_rows(any_connection, query, value) == [pytest.approx(actual)]


def test_segments_within_groups(connection):
    create_table(connection, 600, COLUMNS)
    connection.execute(f"CREATE TABLE m AS FROM train_tree('t', 'y', {FEATURES}, group_by := 'g')")
    actual = fetch_rows(
        connection, "SELECT #1, #2, row_count, accuracy FROM tree_evaluate('m', 't', segment_by := 'c')"
    )
    query = "SELECT g, c, count(*), avg((predict('m', t) = y)::INTEGER) FROM t GROUP BY ALL ORDER BY ALL"
    assert actual == list(map(pytest.approx, fetch_rows(connection, query)))


@pytest.mark.parametrize("group_by", ["NULL", "'g'"])
@pytest.mark.parametrize(
    ("arguments", "positive_cost"), [("false_positive_cost := 2.5", "2.5"), ("false_positive_cost := 'a'", "a")]
)
def test_a_cost_column_equals_a_recount(connection, group_by, arguments, positive_cost):
    create_table(connection, 600, COLUMNS)
    connection.execute(f"CREATE TABLE m AS FROM train_tree('t', 'y', {FEATURES}, group_by := {group_by})")
    connection.execute("UPDATE t SET y = NULL, amount = NULL WHERE rowid % 50 = 0")
    connection.execute("CREATE TABLE scored AS SELECT *, predict_proba('m', t, true) AS p FROM t WHERE y IS NOT NULL")
    call = f"tree_sweep_thresholds('m', 't', true, {arguments}, false_negative_cost := 'amount', weight := 'w')"
    row_cost = (
        f"CASE WHEN y AND p < threshold THEN amount WHEN NOT y AND p >= threshold THEN {positive_cost} ELSE 0 END"
    )
    own_rows = "scored" if group_by == "NULL" else "scored WHERE g = group_key"
    rows = fetch_rows(connection, f"SELECT cost, (SELECT sum(w * {row_cost})::DOUBLE FROM {own_rows}) FROM {call}")
    assert len(rows) > 2
    assert [actual for actual, _ in rows] == pytest.approx([expected for _, expected in rows])


def test_drift_omits_excluded_columns_which_the_source_may_lack(connection):
    create_table(connection, 600, COLUMNS)
    store_model(connection, f"{FEATURES}, trees := 5, group_by := 'g'")
    expected = fetch_rows(connection, "FROM tree_detect_drift('m', 't') WHERE feature = 'b'")
    connection.execute("ALTER TABLE t DROP a")
    assert len(expected) == 2
    assert fetch_rows(connection, "FROM tree_detect_drift('m', 't', exclude := ['A', 'g', 'w'])") == expected


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        ("tree_evaluate('m', 't', segment_by := 'd')", "no column 'd' (in segment_by)"),
        ("tree_evaluate('m', 't', segment_by := 'items')", "cast it to a number, a date or text"),
        ("tree_evaluate('m', 't', segment_by := 'id')", "limit of 10,000 segments"),
        ("tree_sweep_thresholds('m', 't', false_negative_cost := 'd')", "no column 'd' (false_negative_cost)"),
        ("tree_sweep_thresholds('m', 't', false_negative_cost := 'c')", "cast it to a number"),
        ("tree_sweep_thresholds('m', 't', false_negative_cost := 'b')", "but is NULL"),
        ("tree_detect_drift('m', 't', exclude := ['d'])", "no column 'd' (in exclude)"),
        ("tree_detect_drift('m', 't', exclude := 'a')", "a list of column names"),
    ],
)
def test_invalid_columns_are_rejected(connection, call, phrase):
    create_table(connection, 10_001, f"{COLUMNS}, i AS id, [a] AS items")
    store_model(connection, f"{FEATURES}, trees := 1")
    assert_query_error(connection, f"FROM {call}", phrase)
