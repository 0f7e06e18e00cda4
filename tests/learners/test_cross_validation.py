import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import TimeSeriesSplit

from duckdb_tree.evaluation.folds import assign_periods
from duckdb_tree.learners import cross_validation
from duckdb_tree.learners.registry import BATCH_LEARNERS
from duckdb_tree.model.node_table.writer import write_node_table
from tests.support.sql import assert_query_error, fetch_column, fetch_rows, fetch_value
from tests.support.tables import create_mixed_table, generate_tables

OPTIONS_BY_KIND = {
    "tree": "algorithm := 'bitmap', prune := 'none'",
    "forest": "trees := 3",
    "boosted": "trees := 4, row_fraction := 0.7, min_leaf_rows := 1",
    "nbtree": "min_split_rows := 8",
}


@pytest.fixture
def folds(connection, monkeypatch):
    """The node table and the test rows of each fold that is evaluated, in order. No copies are merged."""
    monkeypatch.setattr("duckdb_tree.training.dataset.plan_observations", lambda *_: None)
    connection.execute("SET threads = 1")
    results, evaluate_fold = [], cross_validation._evaluate_fold

    def record_fold(model, dataset, rows, *arguments):
        results.append((write_node_table(model), rows.tolist()))
        return evaluate_fold(model, dataset, rows, *arguments)

    monkeypatch.setattr(cross_validation, "_evaluate_fold", record_fold)
    return results


@pytest.mark.parametrize(
    ("kind", "target", "options"),
    [
        ("tree", "y", "algorithm := 'sliq', max_depth := 5, prune := 'none', max_bins := 8"),
        ("tree", "flag", "algorithm := 'sprint', max_depth := 5, prune := 'none', max_bins := 8"),
        ("tree", "amount", "prune := 'cost_complexity', weight := 'w'"),
        ("tree", "y", "class_weight := 'balanced', weight := 'w'"),
        ("tree", "y", "algorithm := 'lookahead', max_depth := 3"),
        ("forest", "amount", "trees := 4, weight := 'w'"),
        ("boosted", "flag", "fold_by := 'part', learning_rate := 0.5"),
        ("boosted", "amount", "trees := 5, loss := 'poisson', fold_by := 'part'"),
        ("nbtree", "y", "class_weight := MAP {'class 1': 3}"),
    ],
)
def test_fold_metrics_equal_separate_training_and_evaluation(connection, kind, target, options):
    """Every value occurs in every fold, so separate training has the same bins."""
    create_mixed_table(connection, 1500, "mixed")
    connection.execute(
        """CREATE TABLE t AS SELECT * REPLACE (floor(4 * ln(amount)) AS amount, last_day(joined) AS joined,
                replace(city, ' ', '') AS city),
            'part ' || rowid % 3 AS part, 0.5 + rowid % 4 AS w FROM mixed"""
    )
    weight_argument, expected = ", weight := 'w'" * ("'w'" in options), []
    for part in range(3):
        connection.execute(f"""CREATE OR REPLACE VIEW test_rows AS FROM t WHERE part = 'part {part}';
            CREATE OR REPLACE VIEW training_rows AS FROM t WHERE part <> 'part {part}'""")
        call = f"{BATCH_LEARNERS[kind].train_function}('training_rows', '{target}', {options}, exclude := ['part'])"
        connection.execute(f"CREATE OR REPLACE TABLE m AS FROM {call}")
        expected += fetch_rows(connection, f"FROM tree_evaluate('m', 'test_rows'{weight_argument})")
    options += ", fold_by := 'part'" * ("fold_by" not in options) + f", weighted_metrics := {bool(weight_argument)}"
    query = f"SELECT * EXCLUDE fold FROM tree_cross_validate('t', '{target}', 3, kind := '{kind}', {options})"
    assert [pytest.approx(row) for row in sorted(fetch_rows(connection, query))] == sorted(expected)


def assert_last_fold_is_scored_as_by_predict(connection, folds, options):
    columns = "row_count, accuracy, log_loss, baseline_log_loss"
    query = f"SELECT {columns} FROM tree_cross_validate('t', 'y', 2, {options}) WHERE fold = 2"
    actual = fetch_rows(connection, query)
    node_table, rows = folds[-1]
    connection.register("m", node_table)
    query = f"WITH test_rows AS (FROM t WHERE rowid IN {rows}) SELECT {columns} FROM tree_evaluate('m', 'test_rows')"
    assert actual == [pytest.approx(row) for row in fetch_rows(connection, query)]


@pytest.mark.parametrize("kind", BATCH_LEARNERS)
def test_rows_in_wide_bins_and_infrequent_categories_are_scored_as_by_predict(connection, folds, kind):
    create_mixed_table(connection, 1500)
    connection.execute("UPDATE t SET city = 'village ' || rowid WHERE rowid % 10 = 0")
    assert_last_fold_is_scored_as_by_predict(
        connection, folds, f"kind := '{kind}', max_bins := 30, {OPTIONS_BY_KIND[kind]}"
    )


@settings(max_examples=settings().max_examples // 2)
@given(table=generate_tables(max_rows=120), kind=st.sampled_from([*BATCH_LEARNERS]), max_bins=st.integers(2, 5))
def test_every_column_type_is_scored_as_by_predict(connection, folds, table, kind, max_bins):
    table.create_table(connection)
    options = f"kind := '{kind}', max_bins := {max_bins}, {OPTIONS_BY_KIND[kind]}"
    assert_last_fold_is_scored_as_by_predict(connection, folds, options)


@pytest.mark.parametrize(
    ("kind", "target"), [*((kind, "y") for kind in BATCH_LEARNERS), ("forest", "amount"), ("boosted", "amount")]
)
def test_targets_of_test_rows_do_not_affect_the_model(connection, folds, kind, target):
    create_mixed_table(connection, 600, "mixed")
    connection.execute("CREATE TABLE t AS SELECT *, rowid // 200 AS period FROM mixed")
    options = f"kind := '{kind}', {OPTIONS_BY_KIND[kind]}" + ", class_weight := 'balanced'" * (target == "y")
    query = f"FROM tree_cross_validate('t', '{target}', 2, order_by := 'period', {options})"
    fetch_rows(connection, query)
    new_value = "'another class'" if target == "y" else "-1e6"
    connection.execute(f"UPDATE t SET {target} = {new_value} WHERE period = 2 AND small > 1")
    fetch_rows(connection, query)
    assert folds[:2] == folds[2:]


def test_folds_do_not_depend_on_the_learner_or_its_options(connection, folds):
    """An NBTree derives no features, so it has the same folds only if the others derive none."""
    create_mixed_table(connection, 900)
    calls = {kind: f"kind := '{kind}', {options}" for kind, options in OPTIONS_BY_KIND.items()}
    query = "FROM tree_cross_validate('t', 'y', 2, seed := 7, max_depth := 1, {})"
    for options in (calls.pop("nbtree"), "derived_features := false"):
        fetch_rows(connection, query.format(options))
    for options in (*calls.values(), "algorithm := 'sliq'", "max_bins := 1000", "class_weight := 'balanced'"):
        fetch_rows(connection, query.format(options))
    test_rows = [rows for _, rows in folds]
    assert test_rows == test_rows[:2] * 2 + test_rows[4:6] * 6


def test_metrics_are_unweighted_by_default(connection):
    connection.execute("CREATE TABLE t AS SELECT 0 AS x, i % 4 = 0 AS y, if(y, 12, 1) AS w FROM range(200) r(i)")
    query = "SELECT DISTINCT accuracy FROM tree_cross_validate('t', 'y', weight := 'w', weighted_metrics := {})"
    assert [fetch_value(connection, query.format(flag)) for flag in ("NULL", "true")] == [0.25, 0.8]


def test_class_weight_may_name_a_class_that_a_fold_lacks(connection):
    connection.execute("CREATE TABLE t AS SELECT i % 2 AS x, if(i = 0, 7, x) AS y FROM range(41) r(i)")
    query = "SELECT sum(accuracy * row_count) FROM tree_cross_validate('t', 'y', class_weight := MAP {7: 2})"
    assert fetch_value(connection, query) == pytest.approx(40)


def test_order_by_gives_the_folds_of_time_series_split(connection, folds):
    connection.execute(
        "CREATE TABLE t AS SELECT DATE '2024-01-01' + i::INT AS day, i % 3 AS x, i % 2 AS y FROM range(103) r(i)"
    )
    fetch_rows(connection, "FROM tree_cross_validate('t', 'y', 4, order_by := 'day')")
    expected = [(len(training), test.tolist()) for training, test in TimeSeriesSplit(4).split(range(103))]
    assert [(node_table["row_count"][0].as_py(), rows) for node_table, rows in folds] == expected


@given(values=st.lists(st.sampled_from([np.nan, -1, 0, 0, 0, 0, 0, 0.5, 2, np.inf])), fold_count=st.integers(2, 4))
def test_periods_are_ordered_and_nonempty_and_keep_equal_values_together(values, fold_count):
    values = np.array([*values, -1, 0, 0.5, 2, 3], np.float64)
    assign_periods(np.empty_like(values), values, fold_count, periods := np.empty(len(values), np.uint8))
    keys = [np.fmax(values[periods == period], -np.inf) for period in range(fold_count + 1)]
    assert sum(map(len, keys)) == len(values)
    assert all(keys[period].max() < keys[period + 1].min() for period in range(fold_count))


def test_boosting_stops_early_on_a_single_period(connection):
    connection.execute("CREATE TABLE t AS SELECT i % 3 AS month, i % 10 AS x, x > 4 AS y FROM range(300) r(i)")
    query = "SELECT accuracy FROM tree_cross_validate('t', 'y', 2, kind := 'boosted', order_by := 'month')"
    assert fetch_column(connection, query) == [1, 1]


def test_folds_are_stratified_even_for_identical_rows(connection):
    connection.execute("CREATE TABLE t AS SELECT 0 AS x, i % 10 = 0 AS y FROM range(200) r(i)")
    actual = fetch_rows(connection, "SELECT fold, row_count, baseline_accuracy FROM tree_cross_validate('t', 'y', 4)")
    assert actual == [(fold, 50, 0.9) for fold in (1, 2, 3, 4)]


def test_duplicate_rows_do_not_leak_a_random_target(connection):
    features = ", ".join(f"md5_number(i || 'x{index}') % 2 = 0 AS x{index}" for index in range(8))
    connection.execute(f"CREATE TABLE t AS SELECT {features}, md5_number(i || 'y') % 2 = 0 AS y FROM range(2000) r(i)")
    oob_accuracy = "(info->>'$.out_of_bag.accuracy')::DOUBLE"
    for query in (
        "SELECT avg(accuracy) FROM tree_cross_validate('t', 'y', prune := 'none')",
        f"SELECT max({oob_accuracy}) FROM train_forest('t', 'y', trees := 30, min_leaf_rows := 1, smoothing := 0)",
    ):
        assert fetch_value(connection, query) == pytest.approx(0.5, abs=0.035)
    for call in ("train_tree('t', 'y', prune := 'cost_complexity')", "train_nbtree('t', 'y')"):
        assert fetch_value(connection, f"SELECT count(*) FROM {call}") < 20


@pytest.mark.parametrize("options", ["algorithm := 'bitmap'", "prune := 'cost_complexity', class_weight := 'balanced'"])
def test_folds_depend_on_seed_but_not_on_row_order(connection, options):
    create_mixed_table(connection, 2000)
    connection.execute("CREATE TABLE shuffled AS FROM t ORDER BY random()")

    def fetch_accuracies(source, seed):
        query = f"SELECT accuracy FROM tree_cross_validate('{source}', 'y', seed := {seed}, {options})"
        return fetch_column(connection, query)

    assert fetch_accuracies("t", 1) == fetch_accuracies("shuffled", 1) != fetch_accuracies("t", 2)


def test_concurrent_folds_equal_sequential_folds(connection):
    create_mixed_table(connection, 3000)
    query = "SET threads = {}; FROM tree_cross_validate('t', 'y', kind := 'boosted', trees := 5)"
    expected = fetch_rows(connection, query.format(1))
    assert fetch_rows(connection, query.format(4)) == [pytest.approx(row) for row in expected]


def test_fold_by_keeps_each_group_in_one_fold(connection):
    """A customer's rows are nearly equal, so one of them in the training folds leaks the target of the others."""
    connection.execute(
        """CREATE TABLE t AS SELECT i // 8 AS customer, hash(customer) % 999983 + i % 8 / 10 AS x,
        hash(hash(customer)) % 2 = 0 AS y FROM range(2400) r(i)"""
    )
    query = "SELECT avg(accuracy) FROM tree_cross_validate('t', 'y', prune := 'none', {})"
    assert fetch_value(connection, query.format("exclude := ['customer']")) > 0.99
    assert fetch_value(connection, query.format("fold_by := 'customer'")) < 0.62


def test_invalid_fold_options_are_rejected(connection):
    create_mixed_table(connection, 50)
    query = "FROM tree_cross_validate('t', 'y', {})"
    assert_query_error(connection, query.format("fold_by := 'flag'"), "3 distinct values", "5 folds")
    assert_query_error(connection, query.format("fold_by := 'flog'"), "did you mean 'flag'")
    assert_query_error(connection, query.format("order_by := 'small', folds := 6"), "6 distinct values", "need 7")
    assert_query_error(connection, query.format("order_by := 'city'"), "cast it to a number")
    assert_query_error(connection, query.format("kind := 'stream'"), "kind cannot be 'stream'", "'boosted'")
    assert_query_error(connection, query.format("trees := 9"), "trees does not apply to kind := 'tree'", "'forest'")
    assert_query_error(connection, query.format("weighted_metrics := true"), "needs weight")
    assert_query_error(connection, "FROM tree_cross_validate('t', 'amount', kind := 'nbtree')", "implies regression")
    assert_query_error(connection, query.format("folds := 51"), "50 rows")
    assert_query_error(connection, query.format("folds := 1"), "from 2 to 100")
