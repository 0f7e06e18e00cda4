"""The estimators against the SQL functions, for each kind of input."""

import datetime
import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from duckdb_tree.learners.registry import LEARNERS
from duckdb_tree.sklearn import (
    BoostedTreesClassifier,
    BoostedTreesRegressor,
    ForestClassifier,
    ForestRegressor,
    TreeClassifier,
    TreeRegressor,
)
from tests.support.sql import fetch_column, fetch_info, fetch_rows


def convert_to_polars(table, **type_names):
    polars = pytest.importorskip("polars")  # too large for the extra `test`
    return polars.from_arrow(table).cast({column: getattr(polars, name) for column, name in type_names.items()})


CONVERTERS = {
    "arrow": lambda table: table,
    "record_batch": lambda table: table.combine_chunks().to_batches()[0],
    "pandas": lambda table: table.to_pandas(),
    "pandas_categories": lambda table: table.to_pandas(categories=["plan"], date_as_object=False),
    "pandas_nullable": lambda table: table.to_pandas().convert_dtypes(),
    "pandas_arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": convert_to_polars,
    "polars_categories": lambda table: convert_to_polars(table, plan="Categorical"),
}


@pytest.fixture
def orders(connection):
    """The features of the table `t`, each of which affects its targets `amount` and `size`."""
    connection.execute("""
        SET TimeZone = 'UTC';
        CREATE TABLE t AS
        SELECT *, ['large', 'medium', 'small'][1 + (amount < 16)::INT + (amount < 9)::INT] AS size
        FROM (
            SELECT *, (
                coalesce(price, 9) + 4 * (plan IS NOT DISTINCT FROM 'b')::INT + 5 * (isodow(sold_on) > 5)::INT
                + 6 * contains(note, 'urgent')::INT + 3 * is_new::INT + 4 * list_contains(tags, 'gift')::INT
            )::DOUBLE AS amount
            FROM (
                SELECT nullif(hash(i, 1) % 50, 7) / 10 AS price,
                    ['a', 'b', 'c', NULL][1 + (hash(i || 'plan') % 4)::INT] AS plan,
                    DATE '2024-01-01' + (hash(i || 'day') % 300)::INT AS sold_on,
                    ['urgent', 'plain'][1 + (hash(i || 'note') % 2)::INT] || ' order from shop w' || i AS note,
                    hash(i || 'new') % 2 = 0 AS is_new,
                    ['web', ['gift', 'bulk'][1 + (hash(i || 'tag') % 2)::INT]] AS tags
                FROM range(600) r(i)
            )
        )""")
    return connection.sql("SELECT * EXCLUDE (amount, size) FROM t").to_arrow_table()


def fetch_target(connection, name):
    return pd.Series(fetch_column(connection, f"SELECT {name} FROM t"), name=name)


def create_matrix(row_count=200):
    return np.random.default_rng(0).normal(size=(row_count, 3))


@pytest.mark.parametrize(
    ("estimator", "call"),
    [
        (TreeClassifier(class_weight={"small": 2}), "train_tree('u', 'size', class_weight := MAP {'small': 2}"),
        (TreeRegressor(monotone={"price": 1}), "train_tree('u', 'amount', monotone := MAP {'price': 1}"),
        (ForestClassifier(trees=3, random_state=7), "train_forest('u', 'size', trees := 3, seed := 7"),
        (
            ForestRegressor(trees=np.int64(3), exclude=("note",)),
            "train_forest('u', 'amount', trees := 3, exclude := ['note']",
        ),
        (BoostedTreesClassifier(trees=4), "train_boosted_trees('u', 'size', trees := 4"),
        (
            BoostedTreesRegressor(trees=4, loss="poisson", fold_by="plan"),
            "train_boosted_trees('u', 'amount', trees := 4, loss := 'poisson', fold_by := 'plan'",
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_model_and_predictions_equal_those_of_sql(connection, orders, estimator, call):
    is_classifier = "'size'" in call
    target, task = ("size", "classification") if is_classifier else ("amount", "regression")
    weights = np.random.default_rng(0).uniform(0.5, 2, len(orders))
    estimator.fit(orders, fetch_target(connection, target), sample_weight=weights)

    source = orders.append_column(target, pa.array(fetch_column(connection, f"SELECT {target} FROM t")))
    connection.register("u", source.append_column("sample_weight", pa.array(weights)))
    connection.register("fitted", estimator.node_table_)
    connection.execute(f"CREATE TABLE m AS FROM {call}, weight := 'sample_weight', task := '{task}')")
    assert fetch_rows(connection, "FROM fitted ORDER BY ALL") == fetch_rows(connection, "FROM m ORDER BY ALL")
    assert estimator.predict(orders).tolist() == fetch_column(connection, "SELECT predict('fitted', t) FROM t")
    if is_classifier:
        rows = fetch_column(connection, "SELECT predict_proba('fitted', t) FROM t")
        assert estimator.predict_proba(orders).tolist() == [[row[name] for name in estimator.classes_] for row in rows]
    importances = dict(fetch_rows(connection, "SELECT feature, importance FROM tree_importance('m')"))
    expected = [importances.get(name, 0) for name in estimator.feature_names_in_]
    assert estimator.feature_importances_ == pytest.approx(expected)


@pytest.mark.parametrize("convert_table", CONVERTERS.values(), ids=CONVERTERS)
def test_each_library_gives_the_same_predictions(connection, orders, convert_table):
    amounts = fetch_target(connection, "amount")
    reference = BoostedTreesRegressor(trees=20).fit(orders, amounts)
    expected = reference.predict(orders)
    frame = convert_table(orders)
    assert np.array_equal(reference.predict(frame), expected)
    assert np.array_equal(BoostedTreesRegressor(trees=20).fit(frame, amounts).predict(orders), expected)
    for index in range(12):  # some have only a missing value, of whatever type the library chooses
        assert reference.predict(convert_table(orders.slice(index, 1))) == expected[index]


def test_columns_are_matched_by_name_or_else_by_position():
    matrix = create_matrix()
    frame = pd.DataFrame(matrix, columns=["a", "b", "c"])
    estimator = TreeRegressor().fit(frame, matrix[:, 0] - 2 * matrix[:, 2])
    expected = estimator.predict(frame)
    assert np.array_equal(estimator.predict(frame[["c", "b", "a"]].assign(unused=object())), expected)
    for unnamed in matrix, np.asfortranarray(matrix), matrix.astype(object), matrix.tolist(), pd.DataFrame(matrix):
        assert np.array_equal(estimator.predict(unnamed), expected)
    with pytest.raises(ValueError, match="TreeRegressor: the row has no column 'c'"):
        estimator.predict(frame[["a", "b"]])
    assert not hasattr(estimator.fit(matrix, expected), "feature_names_in_")


@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "int8", "uint64", "bool", "U1", "datetime64[D]", "timedelta64[s]"]
)
def test_matrices_of_each_dtype(dtype):
    values = np.arange(100) % 2
    matrix = (np.array(["a", "b"])[values] if dtype == "U1" else values.astype(dtype))[:, None]
    assert np.array_equal(TreeClassifier().fit(matrix, values).predict(matrix), values)


def test_calendar_features_are_in_the_time_zone_of_the_column():
    times = pd.Series(pd.date_range("2024-01-01", periods=1500, freq="7h", tz="America/New_York"))
    frame = times.to_frame("sold_at")
    is_weekend = times.dt.day_of_week >= 5
    estimator = TreeClassifier(max_depth=1).fit(frame, is_weekend)
    assert np.array_equal(estimator.predict(frame), is_weekend)
    assert np.array_equal(estimator.predict(times.dt.tz_convert("Asia/Tokyo").to_frame("sold_at")), is_weekend)
    with pytest.raises(ValueError, match="column 'sold_at' has no time zone here"):
        estimator.predict(times.dt.tz_localize(None).to_frame("sold_at"))


def test_list_of_rows_keeps_numbers_beside_text():
    rows = [[index / 10, "ab"[index % 2], None] for index in range(100)]
    estimator = TreeClassifier().fit(rows, [index >= 50 for index in range(100)])
    assert estimator.predict([[0.25, "a", None], [9.95, "z", None]]).tolist() == [False, True]


@pytest.mark.parametrize(
    "classes",
    [[-1, 2, 10], [False, True], [0.0, 1.0, 1e6], ["b", "it's", "Ä"], [datetime.date(2024, 1, 1), datetime.date.max]],
    ids=str,
)
def test_labels_keep_their_type_and_order(classes):
    indices = np.arange(120) % len(classes)
    labels = np.array(classes)[indices]
    estimator = TreeClassifier().fit(indices[:, None], labels)
    assert estimator.classes_.tolist() == classes
    assert estimator.predict(indices[:, None]).dtype == labels.dtype
    assert np.array_equal(estimator.predict(indices[:, None]), labels)
    assert np.array_equal(estimator.predict_proba(indices[:, None]).argmax(axis=1), indices)


def test_class_without_weight_keeps_its_column():
    labels = np.arange(90) % 3
    estimator = TreeClassifier(smoothing=0).fit(labels[:, None], labels, sample_weight=labels != 1)
    assert estimator.predict_proba([[0], [2]]).tolist() == [[1, 0, 0], [0, 0, 1]]


def test_pandas_categories_of_numbers_are_categorical():
    codes = np.arange(200) % 4
    frame = pd.DataFrame({"code": pd.Categorical(codes), "rank": pd.Categorical(codes // 2, ordered=True)})
    estimator = TreeClassifier(max_depth=1).fit(frame, codes % 2)
    assert np.array_equal(estimator.predict(frame), codes % 2)  # no threshold separates odd from even
    reordered = frame.assign(code=frame["code"].cat.reorder_categories([3, 2, 1, 0]))
    assert np.array_equal(estimator.predict(reordered), codes % 2)


def test_target_and_weights_never_replace_a_feature(connection):
    matrix = create_matrix()
    frame = pd.DataFrame(matrix, columns=["Price", "sample_weight", 'it\'s "x"'])
    estimator = TreeClassifier().fit(frame, frame["Price"].rename("price") > 0, sample_weight=np.ones(200))
    connection.register("m", estimator.node_table_)
    assert [feature["name"] for feature in fetch_info(connection, "m")["features"]] == list(frame)


def test_excluded_column_can_have_any_type():
    frame = pd.DataFrame({"a": np.arange(40) % 2, "mixed": [1, "b"] * 20})
    assert TreeClassifier(exclude=frame.columns[1:]).fit(frame, frame["a"]).score(frame, frame["a"]) == 1
    with pytest.raises(TypeError, match="column 'mixed' of X cannot be converted"):
        TreeClassifier().fit(frame, frame["a"])


def test_groups_with_different_classes():
    frame = pd.DataFrame({"shop": ["a"] * 40 + ["b"] * 40, "x": np.arange(80) % 2})
    labels = frame["x"] + (frame["shop"] == "b")
    rows = pd.DataFrame({"shop": ["b", "new", "a"], "x": [1, 0, 0]})
    classifier = TreeClassifier(group_by="shop", smoothing=0).fit(frame, labels)
    np.testing.assert_array_equal(classifier.predict_proba(rows), [[0, 0, 1], [np.nan] * 3, [1, 0, 0]])
    assert np.array_equal(classifier.predict(frame), labels)
    assert classifier.feature_importances_.tolist() == [0, 1]
    with pytest.raises(ValueError, match="group_by that has no model"):
        classifier.predict(rows)
    regressor = TreeRegressor(group_by="shop", smoothing=0).fit(frame, labels)
    np.testing.assert_allclose(regressor.predict(rows), [2, np.nan, 0], atol=1e-9)


def test_exposure_is_a_column_in_fit_and_in_prediction():
    frame = pd.DataFrame({"x": np.arange(200) % 2, "years": 1.0 + np.arange(200) % 5})
    estimator = BoostedTreesRegressor(loss="poisson", exposure="years", trees=5).fit(frame, 3 * frame["years"])
    assert estimator.predict(pd.DataFrame({"years": [1, 10], "x": 0})) == pytest.approx([3, 30])


def test_chunks_and_threads_keep_the_row_order(connection):
    matrix = create_matrix(70_000)
    estimator = TreeRegressor(max_depth=5, n_jobs=3).fit(matrix[:500], matrix[:500].sum(axis=1))
    table = pa.table(list(matrix.T), names=["x0", "x1", "x2"])
    connection.register("m", estimator.node_table_).register("t", table)
    expected = fetch_column(connection, "SELECT predict('m', t) FROM t")
    uneven_table = pa.concat_tables([table[:3], table[:0], table[3:]])
    with ThreadPoolExecutor(2) as executor:
        for predictions in executor.map(estimator.predict, [matrix, uneven_table]):
            assert predictions.tolist() == expected


@pytest.mark.parametrize("estimator_class", [BoostedTreesClassifier, BoostedTreesRegressor])
def test_parameters_are_the_options(estimator_class):
    parameters = inspect.signature(estimator_class).parameters
    assert set(parameters) - set(LEARNERS["boosted"].option_names) == {"random_state", "n_jobs"}
    assert ("class_weight" in parameters) != ("quantile" in parameters)
    assert "learning_rate : default=None\n    The factor by which" in estimator_class.__doc__
    with pytest.raises(TypeError, match="no parameter 'n_estimators'; did you mean 'trees'"):
        estimator_class(n_estimators=5)


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"max_depth": -1}, {}, "TreeClassifier: max_depth cannot be -1; pass an integer"),
        ({"random_state": "a"}, {}, "random_state cannot be 'a'"),
        ({"prune": "mdl", "complexity": 0.1}, {}, "complexity does not apply to prune='mdl'"),
        ({"n_jobs": 0}, {}, "n_jobs cannot be 0"),
        ({"features": ["x9"]}, {}, r"^train_tree: the source has no column 'x9' \(in features\)"),
        ({"weight": "x0"}, {"sample_weight": [1, 1]}, "sample_weight and weight='x0' exclude each other"),
        ({}, {"sample_weight": [1]}, "X has 2 rows, but the weight has 1"),
        ({}, {"sample_weight": [1, -1]}, "'sample_weight' must be 0 or in"),
        ({}, {"y": ["a", None]}, "y has 1 missing values"),
        ({}, {"y": [0.5, 1]}, "y is continuous"),
        ({}, {"X": pd.DataFrame({"a": [1, 2], "A": [1, 2]})}, "names 'a', 'A' of X are empty, or equal"),
        ({}, {"X": pd.DataFrame({"a": [1, 2], 0: [1, 2]})}, "only some column names of X are strings"),
    ],
)
def test_invalid_input_is_a_value_error(parameters, arguments, message):
    with pytest.raises(ValueError, match=message):
        TreeClassifier(**parameters).fit(**{"X": [[1.0], [2.0]], "y": [0, 1]} | arguments)
