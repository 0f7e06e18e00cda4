"""Intervals, checked on new rows from a known distribution, and against SQL recounts."""

import json

import lightgbm
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.calibration import create_noisy_tables, measure_coverage
from tests.support.sql import assert_query_error, fetch_column, fetch_info, fetch_rows, fetch_value

TRAINING_CALLS = {
    "forest": "train_forest('t', 'y', trees := 30, min_leaf_rows := 10{})",
    "boosted": "train_boosted_trees('t', 'y', effort := 'low'{})",
}
BOUNDS_QUERY = "SELECT i.* FROM (SELECT predict_interval('m', r, {}) AS i FROM new_rows r)"


def train_model(connection, kind, options=""):
    connection.execute(f"CREATE OR REPLACE TABLE m AS FROM {TRAINING_CALLS[kind].format(options)}")


def assert_sql_equals_intervals(connection, coverage=0.9):
    bounds = [
        fetch_value(connection, f"SELECT tree_sql('m', bound := '{name}', coverage := {coverage})")
        for name in ("lower", "upper")
    ]
    actual = np.array(fetch_rows(connection, f"SELECT {', '.join(bounds)} FROM new_rows"), float)
    expected = np.array(fetch_rows(connection, BOUNDS_QUERY.format(coverage)), float)
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("kind", TRAINING_CALLS)
def test_width_follows_noise_that_the_mean_ignores(connection, kind):
    create_noisy_tables(connection, 10_000)
    train_model(connection, kind)
    assert measure_coverage(connection, 0.8) == pytest.approx(0.8, abs=0.03)
    assert measure_coverage(connection, 0.95) == pytest.approx(0.95, abs=0.02)
    for condition in "z < 0.3", "z > 0.7", "c = 'a'", "c = 'b'", "c IS NULL", "z IS NULL":
        assert measure_coverage(connection, 0.8, condition) == pytest.approx(0.8, abs=0.08), condition


@pytest.mark.parametrize("kind", TRAINING_CALLS)
def test_model_does_not_depend_on_row_order(connection, kind):
    create_noisy_tables(connection, 600)
    train_model(connection, kind)
    expected = fetch_info(connection)
    connection.execute("CREATE OR REPLACE TABLE t AS FROM t ORDER BY y")
    train_model(connection, kind)
    assert expected["calibration"]["scale_trees"]
    assert fetch_info(connection) == expected


def test_intervals_are_nested_and_coverage_may_depend_on_the_row(any_connection):
    create_noisy_tables(any_connection, 600, 50)
    train_model(any_connection, "forest")
    coverages = [0.01, 0.5, 0.77, 0.99]
    bounds = np.array([fetch_rows(any_connection, BOUNDS_QUERY.format(coverage)) for coverage in coverages])
    assert (np.diff([*bounds[::-1, :, 0], *bounds[:, :, 1]], axis=0) > 0).all()
    is_high = np.array(fetch_column(any_connection, "SELECT x > 0.5 FROM new_rows"))
    actual = fetch_rows(any_connection, BOUNDS_QUERY.format("if(x > 0.5, 0.99, 0.5)"))
    assert (actual == np.where(is_high[:, None], bounds[3], bounds[1])).all()


def test_bounds_of_few_rows_are_order_statistics(connection):
    connection.execute("CREATE TABLE t AS SELECT i AS x, 0.5::DOUBLE AS y FROM range(30) r(i)")
    connection.execute("CREATE TABLE held_out AS SELECT i AS x, (i * i)::DOUBLE AS y FROM range(1, 20) r(i)")
    connection.execute("CREATE TABLE leaf AS FROM train_tree('t', 'y')")
    connection.execute("CREATE TABLE m AS FROM tree_calibrate('leaf', 'held_out')")
    for coverage, rank in (0.9, 1), (0.8, 2), (0.5, 5):
        expected = {"lower": rank**2, "upper": (20 - rank) ** 2}
        assert fetch_value(connection, f"SELECT predict_interval('m', {{'x': 1}}, {coverage})") == pytest.approx(
            expected
        )
    query = "SELECT predict_interval('m', {'x': 1}, 0.95)"
    assert_query_error(connection, query, "coverage := 0.95 needs at least 39", "19 support at most 0.9")


@pytest.mark.parametrize("loss", ["poisson", "squared_error"])
def test_bounds_of_counts_are_not_negative(connection, loss):
    generator = np.random.default_rng(0)
    x = generator.random(6000)
    connection.register("counts", pa.table({"x": x, "y": generator.poisson(8 * x**2) * 1.0, "i": range(len(x))}))
    connection.execute("CREATE TABLE t AS SELECT x, y FROM counts WHERE i < 3000")
    connection.execute("CREATE TABLE new_rows AS FROM counts WHERE i >= 3000")
    train_model(connection, "boosted", f", loss := '{loss}'")
    assert fetch_value(connection, f"SELECT min(lower) FROM ({BOUNDS_QUERY.format(0.95)})") == 0
    assert measure_coverage(connection, 0.8) == pytest.approx(0.8, abs=0.04)
    assert_sql_equals_intervals(connection)


def test_intervals_include_the_exposure(connection):
    generator = np.random.default_rng(0)
    for name in "t", "new_rows":
        x = generator.random(6000)
        years = generator.choice([0.2, 5], len(x))
        connection.register(name, pa.table({"x": x, "years": years, "y": generator.poisson((20 + 30 * x) * years)}))
    train_model(connection, "boosted", ", loss := 'poisson', exposure := 'years'")
    for condition in "years < 1", "years > 1":
        assert measure_coverage(connection, 0.8, condition) == pytest.approx(0.8, abs=0.06)
    assert_sql_equals_intervals(connection)


@pytest.mark.parametrize("kind", TRAINING_CALLS)
def test_later_rows_get_wider_intervals(connection, kind):
    """Each day has a level of its own, which only the rows of that day reveal."""
    generator = np.random.default_rng(0)
    days = np.arange(6000) // 30
    targets = 3 * generator.normal(size=200)[days] + generator.normal(size=len(days))
    dates = np.datetime64("2020-01-01") + days
    connection.register("days", pa.table({"day": dates, "x": generator.random(len(days)), "y": targets}))
    connection.execute("CREATE TABLE t AS FROM days WHERE day < '2020-06-01' AND x < 0.8")
    connection.execute("CREATE TABLE new_rows AS FROM days WHERE day >= '2020-06-01' OR x >= 0.8")
    train_model(connection, kind)
    assert measure_coverage(connection, 0.8, "day < '2020-06-01'") == pytest.approx(0.8, abs=0.06)
    assert measure_coverage(connection, 0.8, "day >= '2020-06-01'") == pytest.approx(0.8, abs=0.12)


@pytest.mark.parametrize("kind", TRAINING_CALLS)
def test_each_group_has_the_intervals_of_its_own_model(connection, kind):
    create_noisy_tables(connection, 1500, 200)
    train_model(connection, kind, ", group_by := 'c'")
    for key in "'a'", "'b'", "NULL":
        connection.execute(f"CREATE OR REPLACE TABLE rows AS FROM t WHERE c IS NOT DISTINCT FROM {key}")
        call = TRAINING_CALLS[kind].format(", exclude := ['c']").replace("'t'", "'rows'")
        connection.execute(f"CREATE OR REPLACE TABLE own AS FROM {call}")
        source = f"new_rows r WHERE c IS NOT DISTINCT FROM {key}"
        query = f"SELECT predict_interval('m', r), predict_interval('own', r) FROM {source}"
        actual, expected = zip(*fetch_rows(connection, query), strict=True)
        assert actual == expected


def test_row_of_an_unknown_group_has_no_interval(connection):
    create_noisy_tables(connection, 600, 100)
    connection.execute("CREATE TABLE m AS FROM train_forest('t', 'y', trees := 3, max_depth := 2, group_by := 'c')")
    connection.execute("INSERT INTO new_rows BY NAME SELECT 'unknown' AS c")
    assert fetch_column(connection, "SELECT predict_interval('m', r) FROM new_rows r WHERE c = 'unknown'") == [None]
    assert_sql_equals_intervals(connection)


def test_small_group_fails_only_for_its_own_rows(connection):
    create_noisy_tables(connection, 300, 20)
    connection.execute("INSERT INTO t BY NAME SELECT 'tiny' AS c, i / 5 AS x, i AS y FROM range(5) r(i)")
    train_model(connection, "forest", ", group_by := 'c'")
    assert None not in fetch_column(connection, "SELECT predict_interval('m', r) FROM new_rows r")
    assert_query_error(connection, "SELECT predict_interval('m', t) FROM t", "c = 'tiny'", "at least 9 held-out rows")
    assert fetch_column(connection, "SELECT group_key FROM tree_evaluate('m', 't') WHERE interval_width IS NULL") == [
        "tiny"
    ]
    assert_query_error(connection, "FROM tree_calibrate('m', 't')", "c = 'tiny'", "at least 9 rows", "has 5")


@pytest.mark.parametrize("model_call", ["train_forest('t', 'y', trees := 9)", "tree_calibrate('grouped', 't')"])
def test_evaluation_equals_a_recount(connection, model_call):
    create_noisy_tables(connection, 600, 300)
    connection.execute("CREATE TABLE grouped AS FROM train_tree('t', 'y', group_by := 'c')")
    connection.execute(f"CREATE TABLE m AS FROM {model_call}; CREATE VIEW a AS FROM new_rows WHERE c = 'a'")
    expected = fetch_rows(
        connection,
        """SELECT weighted_avg((y BETWEEN i.lower AND i.upper)::INT, x), weighted_avg(i.upper - i.lower, x)
        FROM (SELECT *, predict_interval('m', a) AS i FROM a)""",
    )
    actual = fetch_rows(
        connection, "SELECT interval_coverage, interval_width FROM tree_evaluate('m', 'a', weight := 'x')"
    )
    np.testing.assert_allclose(actual, expected)


def test_cross_validation_reports_intervals_of_ensembles(connection):
    create_noisy_tables(connection, 1500)
    query = "SELECT avg(interval_coverage) FROM tree_cross_validate('t', 'y', folds := 2, {})"
    assert fetch_value(connection, query.format("kind := 'forest', trees := 20")) == pytest.approx(0.8, abs=0.04)
    assert fetch_value(connection, query.format("kind := 'tree'")) is None


def test_calibration_gives_an_imported_model_intervals(connection, tmp_path):
    create_noisy_tables(connection, 4000)
    columns = connection.sql("SELECT x, coalesce(z, 'nan') AS z, y FROM new_rows LIMIT 1000").fetchnumpy()
    dataset = lightgbm.Dataset(np.c_[columns["x"], columns["z"]], columns["y"], feature_name=["x", "z"])
    lightgbm.train({"verbose": -1, "num_threads": 1, "num_leaves": 4}, dataset, 20).save_model(tmp_path / "model.txt")
    connection.execute(f"CREATE TABLE imported AS FROM import_model('{tmp_path}/model.txt', target := 'y')")
    connection.execute("CREATE TABLE m AS FROM tree_calibrate('imported', 't')")
    assert measure_coverage(connection, 0.8) == pytest.approx(0.8, abs=0.03)
    assert measure_coverage(connection, 0.8, "z < 0.3") == pytest.approx(0.8, abs=0.06)
    query = "SELECT * EXCLUDE (info) FROM {} ORDER BY tree_id, node_id"
    assert fetch_rows(connection, query.format("m")) == fetch_rows(connection, query.format("imported"))
    assert fetch_info(connection)["model_id"] != fetch_info(connection, "imported")["model_id"]


def test_copies_of_a_row_keep_their_share_of_the_sample(connection):
    connection.execute(
        "CREATE TABLE t AS SELECT 1 AS x, if(i % 10 < 8, 0.5, i % 10 + 0.5)::DOUBLE AS y FROM range(60000) r(i)"
    )
    connection.execute("CREATE TABLE leaf AS FROM train_tree('t', 'y', task := 'regression')")
    connection.execute("CREATE TABLE m AS FROM tree_calibrate('leaf', 't')")
    query = "SELECT predict_interval('m', {'x': 1}, ?).upper"
    assert [fetch_value(connection, query, coverage) for coverage in (0.5, 0.7, 0.9)] == pytest.approx([0.5, 8.5, 9.5])


def test_weights_decide_which_rows_are_covered(connection):
    create_noisy_tables(connection)
    connection.execute("CREATE TABLE base AS FROM train_tree('t', 'y', features := ['x'])")
    connection.execute("CREATE VIEW weighted AS SELECT *, if(c = 'b', 1, 0.001) AS w FROM t")
    connection.execute("CREATE TABLE m AS FROM tree_calibrate('base', 'weighted', weight := 'w')")
    assert measure_coverage(connection, 0.8, "c = 'b'") == pytest.approx(0.8, abs=0.04)


@settings(max_examples=settings().max_examples // 8)
@given(
    seed=st.integers(0, 1000),
    expression=st.sampled_from(
        [
            "z::FLOAT",
            "(100 * z)::INT",
            "z::DECIMAL(4, 2)",
            "z > 0.5",
            "if(z > 0.5, 'it''s', 'low')",
            "DATE '2020-01-01' + (400 * z)::INT",
            "if(z > 0.6, 'infinity', z)::DOUBLE",
            "if(z > 0.6, NULL, x)",
            "{'inner': z}",
        ]
    ),
)
def test_calibration_of_any_column_type_ignores_row_order_and_exports(connection, seed, expression):
    create_noisy_tables(connection, 800, 800, seed)
    for table in "t", "new_rows":
        connection.execute(f"CREATE OR REPLACE TABLE {table} AS SELECT x, {expression} AS z, y FROM {table}")
    connection.execute("CREATE OR REPLACE TABLE base AS FROM train_forest('t', 'y', trees := 2, min_leaf_rows := 40)")
    connection.execute("CREATE OR REPLACE VIEW reordered AS FROM new_rows ORDER BY y")
    connection.execute("CREATE OR REPLACE TABLE m AS FROM tree_calibrate('base', 'new_rows')")
    assert fetch_info(connection) == fetch_info(connection, "tree_calibrate('base', 'reordered')")
    assert measure_coverage(connection, 0.8) == pytest.approx(0.8, abs=0.05)
    assert_sql_equals_intervals(connection)


def test_pruning_removes_the_calibration(connection):
    create_noisy_tables(connection, 300, 300)
    connection.execute("CREATE TABLE base AS FROM train_tree('t', 'y')")
    connection.execute("CREATE TABLE m AS FROM tree_calibrate('base', 'new_rows')")
    assert "calibration" not in fetch_info(connection, "tree_prune('m', max_leaves := 2)")


@pytest.mark.parametrize(
    ("model_call", "call", "phrase"),
    [
        ("train_tree('t', 'y')", "predict_interval('m', t)", "pass it to tree_calibrate"),
        ("train_boosted_trees('t', 'y', trees := 2)", "predict_interval('m', t)", "has no calibration"),
        ("train_forest('t', 'c', trees := 2)", "predict_interval('m', t)", "a classifier has no intervals"),
        ("train_forest('t', 'y', trees := 9)", "predict_interval('m', t, 80)", "coverage cannot be 80"),
        ("train_forest('t', 'y', trees := 9)", "predict_interval('m', t, 'nan')", "coverage cannot be nan"),
        ("train_forest('t', 'y', trees := 9)", "predict_interval('m', t, 'high')", "not a number"),
        ("train_forest('t', 'y', trees := 9)", "predict_interval('m', t, 0.999)", "at least 1,999 held-out rows"),
        ("train_forest('t', 'y', trees := 9)", "tree_sql('m', bound := 'top')", "pass 'lower' or 'upper'"),
        ("train_forest('t', 'y', trees := 9)", "tree_sql('m', coverage := 0.9)", "bound cannot be NULL"),
    ],
)
def test_errors_say_what_to_do(connection, model_call, call, phrase):
    create_noisy_tables(connection, 200, 1)
    connection.execute(f"CREATE TABLE m AS FROM {model_call}")
    assert_query_error(connection, f"SELECT {call} FROM t", phrase)


@pytest.mark.parametrize(
    "changes",
    [
        {"coverages": [0.5]},
        {"minimum": 2, "maximum": 1},
        {"scale_trees": [{"splits": [{"feature": "absent", "threshold": 1}], "values": [0, 1]}]},
        {"scale_trees": [{"splits": [{"feature": "c", "threshold": 1}], "values": [0, 1]}]},
        {"scale_trees": [{"splits": [{"feature": "x", "threshold": 1}], "values": [0]}]},
    ],
)
def test_damaged_calibration_is_rejected(connection, changes):
    create_noisy_tables(connection, 200, 1)
    train_model(connection, "forest")
    info = fetch_info(connection)
    info["calibration"] |= changes
    connection.execute("UPDATE m SET info = ? WHERE tree_id = 0 AND parent_id IS NULL", [json.dumps(info)])
    assert_query_error(connection, "SELECT predict_interval('m', t) FROM t", "info.calibration")
