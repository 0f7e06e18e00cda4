"""Copies of a row are one observation, and a row with a count is many."""

import numpy as np
import pyarrow as pa
import pytest

from tests.support.sql import (
    assert_query_error,
    drop_info,
    fetch_column,
    fetch_info,
    fetch_nodes,
    fetch_rows,
    fetch_value,
)

CALLS = {
    "tree": "train_tree({})",
    "mdl": "train_tree({}, prune := 'mdl')",
    "cost_complexity": "train_tree({}, prune := 'cost_complexity')",
    "lookahead": "train_tree({}, max_depth := 3)",
    "forest": "train_forest({}, trees := 16)",
    "nbtree": "train_nbtree({})",
    "boosted": "train_boosted_trees({})",
}
LEARNERS = ["tree", "forest", "nbtree", "boosted"]


def create_table(connection, name, **columns):
    connection.from_arrow(pa.table(columns)).create_view("arrow_rows")
    connection.execute(f"CREATE OR REPLACE TABLE {name} AS FROM arrow_rows; DROP VIEW arrow_rows")


def create_noisy_tables(connection, row_count=500, slope=0.5):
    """The class y and the number z depend on a alone."""
    generator = np.random.default_rng(1)
    for name, count in (("original", row_count), ("unseen", 3000)):
        a, b, c, noise = generator.random((4, count))
        y = noise < 0.5 + slope * (a - 0.5)
        create_table(connection, name, a=a, b=b, c=c, y=y, z=a + noise)


def repeat_rows(connection, fan_out, columns=""):
    copies = f"(SELECT *, unnest(range(({fan_out})::BIGINT)) AS copy FROM original)"
    connection.execute(f"CREATE OR REPLACE TABLE t AS SELECT * EXCLUDE (copy){columns} FROM {copies}")


def train_model(connection, learner, arguments, model="m"):
    connection.execute(f"CREATE OR REPLACE TABLE {model} AS FROM {CALLS[learner].format(arguments)}")


def compute_metric(connection, metric="log_loss", source="unseen"):
    return fetch_value(connection, f"SELECT {metric} FROM tree_evaluate('m', '{source}')")


@pytest.mark.parametrize("learner", CALLS)
@pytest.mark.parametrize("fan_out", ["1", "2", "100", "1 + floor(b * 7919) % 9"])
def test_copies_leave_a_model_as_good_as_a_constant(connection, learner, fan_out):
    create_noisy_tables(connection)
    repeat_rows(connection, fan_out, ", row_number() OVER () AS id")
    train_model(connection, learner, "'t', 'y', exclude := ['z']")
    assert compute_metric(connection) < np.log(2) + 0.03
    assert fetch_info(connection)["rows_used"] == fetch_value(connection, "SELECT count(*) FROM t")


@pytest.mark.parametrize("learner", CALLS)
def test_uniform_repetition_changes_little(connection, learner):
    create_noisy_tables(connection, slope=0.9)
    repeat_rows(connection, 3)
    losses = []
    for source in ("original", "t"):
        train_model(connection, learner, f"'{source}', 'y', exclude := ['z']")
        losses.append(compute_metric(connection))
    assert losses[1] == pytest.approx(losses[0], abs=0.02)


@pytest.mark.parametrize("learner", ["tree", "forest", "boosted"])
@pytest.mark.parametrize("fan_out", ["3", "1 + floor(b * 7919) % 9"])
def test_copies_change_a_regression_little(connection, learner, fan_out):
    create_noisy_tables(connection)
    repeat_rows(connection, fan_out)
    errors = []
    for source in ("original", "t"):
        train_model(connection, learner, f"'{source}', 'z', exclude := ['y']")
        errors.append(compute_metric(connection, "rmse"))
    assert errors[1] == pytest.approx(errors[0], rel=0.05)


@pytest.mark.parametrize("learner", ["tree", "nbtree"])
@pytest.mark.parametrize("fan_out", ["4", "1 + floor(b * 7919) % 9"])
def test_nodes_count_source_rows(connection, learner, fan_out):
    create_noisy_tables(connection, slope=1)
    connection.execute("UPDATE original SET y = (a < 0.5) = (c < 0.7)")
    repeat_rows(connection, fan_out)
    train_model(connection, learner, "'t', 'y', exclude := ['z']")
    expected = fetch_rows(
        connection,
        "SELECT predict_explain('m', t).node_id, count(*), count(*), count(*) FILTER (y) FROM t "
        "GROUP BY ALL ORDER BY ALL",
    )
    assert len(expected) > 1
    query = "SELECT node_id, row_count, weight, class_counts['true'] FROM m WHERE is_leaf ORDER BY ALL"
    assert fetch_rows(connection, query) == expected
    assert fetch_info(connection)["class_counts"] == fetch_column(
        connection, "SELECT count(*) FROM t GROUP BY y ORDER BY y"
    )


def test_the_key_of_a_join_is_skipped(connection):
    create_noisy_tables(connection, slope=1)
    repeat_rows(connection, "2 + floor(b * 7919) % 3", ", 'customer ' || b AS customer")
    train_model(connection, "tree", "'t', 'y', exclude := ['z']")
    assert list(fetch_info(connection)["skipped_columns"]) == ["customer"]
    assert compute_metric(connection, "auc") > 0.7


def test_held_out_scores_do_not_see_copies(connection):
    create_noisy_tables(connection, slope=0)
    repeat_rows(connection, "2 + floor(b * 7919) % 9")
    call = "tree_cross_validate('t', 'y', exclude := ['z'], prune := 'none')"
    [(row_count, accuracy)] = fetch_rows(connection, f"SELECT sum(row_count), avg(accuracy) FROM {call}")
    assert row_count == fetch_value(connection, "SELECT count(*) FROM t")
    assert accuracy < 0.58
    train_model(connection, "forest", "'t', 'y', exclude := ['z']")
    assert fetch_info(connection)["out_of_bag"]["accuracy"] < 0.58


def create_aggregated_table(connection, high, low):
    connection.execute(
        f"""CREATE TABLE t AS SELECT 'region ' || (i // 2) AS region, i % 2 = 0 AS y,
        if(i // 2 % 2 = i % 2, {high}, {low}) AS n FROM range(40) AS r(i)"""
    )


@pytest.mark.parametrize("learner", [*LEARNERS, "cost_complexity"])
@pytest.mark.parametrize(("high", "low"), [(900, 100), (9_000_000_000, 1_000_000_000), (0.9, 0.1)])
def test_counts_stand_for_their_rows(connection, learner, high, low):
    create_aggregated_table(connection, high, low)
    train_model(connection, learner, "'t', 'y', weight := 'n'")
    query = f"SELECT predict_proba('m', t)[y::VARCHAR] FROM t WHERE n = {high}"
    assert fetch_column(connection, query) == pytest.approx([0.9] * 20, abs=0.03)


def test_cross_validation_weights_its_metrics_by_counts(connection):
    create_aggregated_table(connection, 900, 100)
    query = "SELECT sum(row_count), avg(accuracy) FROM tree_cross_validate('t', 'y', weight := 'n')"
    assert fetch_rows(connection, query) == [(40, pytest.approx(0.9))]


@pytest.mark.parametrize("features", ["['a']", "['a', 'b', 'c']"])
def test_populations_are_not_counts(connection, features):
    create_noisy_tables(connection, row_count=50, slope=0)
    connection.execute("CREATE TABLE t AS SELECT *, (1e6 + 1e7 * c)::BIGINT AS population FROM original")
    call = f"tree_cross_validate('t', 'y', features := {features}, weight := 'population', prune := 'none')"
    assert fetch_value(connection, f"SELECT avg(accuracy) FROM {call}") < 0.75


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("column_count", [1, 3])
def test_frequent_rows_keep_their_evidence(connection, learner, column_count):
    generator = np.random.default_rng(2)
    if column_count == 1:
        keys = np.arange(20_000) % 200
        columns, y = {"a": np.char.add("k", keys.astype(str))}, (generator.random(200) < 0.5)[keys]
    else:
        a, b, c = generator.integers(5, size=(3, 2000))
        columns = {name: np.char.add("k", values.astype(str)) for name, values in zip("abc", (a, b, c), strict=True)}
        y = (a == b) | (c == 0)
    create_table(connection, "t", **columns, y=y)
    train_model(connection, learner, "'t', 'y'")
    assert compute_metric(connection, "accuracy", "t") > 0.99


@pytest.mark.parametrize("learner", ["tree", "forest"])
def test_observations_do_not_depend_on_row_order_or_passes(connection, learner):
    create_noisy_tables(connection, row_count=5000)
    repeat_rows(connection, "1 + floor(b * 7919) % 9")
    connection.execute("CREATE TABLE shuffled AS FROM t ORDER BY hash(rowid)")
    train_model(connection, learner, "'t', 'y', exclude := ['z']")
    train_model(connection, learner, "'shuffled', 'y', exclude := ['z'], memory_limit := '16MB'", "other")
    assert drop_info(fetch_nodes(connection)) == drop_info(fetch_nodes(connection, "other"))


def test_each_group_merges_its_own_copies(connection):
    create_noisy_tables(connection, slope=0.9)
    repeat_rows(connection, "if(c < 0.5, 1, 5)", ", floor(c * 4)::INT AS g")
    train_model(connection, "tree", "'t', 'y', exclude := ['z'], group_by := 'g'", "grouped")
    for group in range(4):
        connection.execute(f"CREATE OR REPLACE TABLE part AS FROM t WHERE g = {group}")
        train_model(connection, "tree", "'part', 'y', exclude := ['z', 'g']")
        query = "SELECT condition, row_count, class_weights FROM {} ORDER BY node_id"
        expected = fetch_rows(connection, query.format("m"))
        assert fetch_rows(connection, query.format(f"grouped WHERE group_key = '{group}'")) == expected


@pytest.mark.parametrize("option", ["fold_by", "order_by"])
def test_a_degenerate_group_does_not_fail_the_call(connection, option):
    connection.execute(
        """CREATE TABLE t AS SELECT i AS x, CASE WHEN i < 25 THEN 'distinct' WHEN i < 27 THEN 'tiny'
        WHEN i < 100 THEN 'one value' ELSE 'usual' END AS g, if(i < 100, 0, i % 10) AS period,
        'class ' || if(i < 25, i, i % 2) AS y FROM range(200) AS r(i)"""
    )
    arguments = f"'t', 'y', group_by := 'g', {option} := 'period'"
    assert fetch_value(connection, f"SELECT count(DISTINCT group_key) FROM train_boosted_trees({arguments})") == 4
    assert fetch_column(connection, f"SELECT DISTINCT group_key FROM tree_cross_validate({arguments})") == ["usual"]


def test_extreme_weights_are_named_in_errors(connection):
    create_noisy_tables(connection)
    connection.execute(
        "CREATE TABLE t AS SELECT a, y, exp(20 * a) AS z, if(rowid = 0, 1e12, 1) AS w, 1e100 AS huge FROM original"
    )
    assert_query_error(connection, "FROM train_tree('t', 'z', weight := 'w')", "weight 'w'", "1e+12")
    query = "FROM train_tree('t', 'y', weight := 'huge', class_weight := MAP {true: 5})"
    assert_query_error(connection, query, "weight 'huge' times class_weight", "1e+100", "reach 5")


@pytest.mark.parametrize("learner", ["tree", "mdl", "cost_complexity", "lookahead", "forest"])
def test_one_weight_does_not_decide_the_size_of_a_model(connection, learner):
    create_noisy_tables(connection, row_count=2000, slope=1)
    connection.execute("CREATE TABLE t AS SELECT *, if(rowid = 0, 1e6, 1) AS w FROM original")
    train_model(connection, learner, "'t', 'y', exclude := ['z'], weight := 'w'")
    assert compute_metric(connection, "auc") > 0.75


@pytest.mark.parametrize("learner", ["tree", "cost_complexity", "forest"])
def test_one_target_does_not_decide_the_size_of_a_model(connection, learner):
    create_noisy_tables(connection, row_count=2000)
    connection.execute("CREATE TABLE t AS SELECT a, b, if(rowid = 0, 1e9, 1000 * (a + b)) AS z FROM original")
    train_model(connection, learner, "'t', 'z', smoothing := 0" if learner != "forest" else "'t', 'z'")
    assert fetch_value(connection, "SELECT median(abs(predict('m', unseen) - 1000 * (a + b))) FROM unseen") < 150
