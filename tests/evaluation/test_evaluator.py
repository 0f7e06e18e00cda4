import numpy as np
import pytest
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.dummy import DummyClassifier

from duckdb_tree.interfaces.sql import jobs
from tests.support.sql import (
    assert_query_error,
    fetch_column,
    fetch_rows,
    fetch_value,
    train_on_values,
    train_unpruned_tree,
)
from tests.support.tables import create_mixed_table


def fetch_metrics(connection, arguments="", source="t"):
    """Return the metrics that are not NULL."""
    [row] = connection.sql(f"FROM tree_evaluate('m', '{source}'{arguments})").to_arrow_table().to_pylist()
    return {name: value for name, value in row.items() if value is not None}


def compute_calibration_error(is_positive, scores, weights):
    """calibration_curve takes no weights, so each row is repeated."""
    is_positive, scores = (np.repeat(values, (2 * weights).astype(int)) for values in (is_positive, scores))
    frequencies, mean_scores = calibration_curve(is_positive, scores, n_bins=10, strategy="uniform")
    _, bin_sizes = np.unique(np.linspace(0, 1, 11)[1:-1].searchsorted(scores), return_counts=True)
    return np.average(abs(frequencies - mean_scores), weights=bin_sizes)


def compute_sklearn_metrics(actual, predicted, probabilities, weights, training_labels):
    """Return the metrics of the label 'class 1'."""
    is_positive, scores, options = actual == "class 1", probabilities[:, 1], {"sample_weight": weights}
    prior = DummyClassifier().fit(training_labels, training_labels).predict_proba(actual)
    return {
        "row_count": len(actual),
        "accuracy": metrics.accuracy_score(actual, predicted, **options),
        "baseline_accuracy": max(np.average(actual == label, weights=weights) for label in set(actual)),
        "balanced_accuracy": metrics.balanced_accuracy_score(actual, predicted, **options),
        "macro_f1": metrics.f1_score(actual, predicted, average="macro", **options),
        "log_loss": metrics.log_loss(actual, probabilities, **options),
        "auc": metrics.roc_auc_score(is_positive, scores, **options),
        "precision": metrics.precision_score(is_positive, predicted == "class 1", **options),
        "recall": metrics.recall_score(is_positive, predicted == "class 1", **options),
        "average_precision": metrics.average_precision_score(is_positive, scores, **options),
        "loss": metrics.log_loss(actual, probabilities, **options),
        "baseline_loss": metrics.log_loss(actual, prior, **options),
        "bias": np.average(scores - is_positive, weights=weights),
        "label": "class 1",
        "brier_score": metrics.brier_score_loss(actual, probabilities, **options),
        "calibration_error": compute_calibration_error(is_positive, scores, weights),
        "baseline_log_loss": metrics.log_loss(actual, prior, **options),
    }


@pytest.mark.parametrize(("class_count", "weight"), [(2, None), (4, "w")])
def test_metrics_match_scikit_learn(any_connection, class_count, weight):
    create_mixed_table(any_connection, 5000, "mixed", class_count)
    any_connection.execute("""CREATE VIEW training_rows AS FROM mixed LIMIT 2000;
        CREATE TABLE t AS SELECT *, nullif(small, 5) / 2 AS w FROM mixed""")
    train_unpruned_tree(any_connection, "max_depth := 7", source="training_rows")
    training_labels = np.array(fetch_column(any_connection, "SELECT y FROM training_rows"))
    columns = f"y, predict('m', t) AS predicted, map_values(predict_proba('m', t)), {weight or 1} AS weight"
    any_connection.execute(f"CREATE TABLE scored AS SELECT {columns} FROM t WHERE weight > 0")
    actual, predicted, probabilities, weights = map(
        np.array, zip(*fetch_rows(any_connection, "FROM scored"), strict=True)
    )
    classes, weight_argument = np.unique(actual), f", weight := '{weight}'" * bool(weight)

    thresholded = classes[[1 if row[1] >= 0.25 else np.argmax([row[0], -1, *row[2:]]) for row in probabilities]]
    for decisions, threshold in ((predicted, "NULL"), (thresholded, 0.25)):
        arguments = f", label := 'class 1', threshold := {threshold}{weight_argument}"
        expected = compute_sklearn_metrics(actual, decisions, probabilities, weights, training_labels)
        assert fetch_metrics(any_connection, arguments) == pytest.approx(expected)
        counts, sums = (metrics.confusion_matrix(actual, decisions, sample_weight=item) for item in (None, weights))
        cells = [(*classes[cell], counts[*cell], sums[*cell])[: 3 + bool(weight)] for cell in np.argwhere(counts)]
        assert fetch_rows(any_connection, f"FROM tree_confusion('m', 't'{arguments})") == cells

    if class_count > 2:
        expected = compute_calibration_error(actual == predicted, probabilities.max(axis=1), weights)
        assert fetch_metrics(any_connection, weight_argument)["calibration_error"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "call",
    [
        "train_tree('u', 'y', weight := 'w', class_weight := MAP {'class 1': 9})",
        "train_forest('u', 'amount', weight := 'w', trees := 2)",
        "train_boosted_trees('u', 'y', weight := 'w', class_weight := 'balanced', trees := 2)",
        "train_boosted_trees('u', 'amount', weight := 'w', loss := 'quantile', trees := 2)",
    ],
)
def test_baseline_has_the_training_rows_weights_but_not_their_class_weights(connection, call):
    create_mixed_table(connection, 600)
    connection.execute("CREATE VIEW u AS SELECT *, 0.3 + small AS w FROM t LIMIT 300")
    connection.execute(f"CREATE TABLE m AS FROM {call}")
    metric, query = "baseline_rmse", "SELECT sqrt(avg((amount - (SELECT weighted_avg(amount, w) FROM u)) ** 2)) FROM t"
    if "'y'" in call:
        frequencies = "SELECT y, sum(w) / (SELECT sum(w) FROM u) AS frequency FROM u GROUP BY y"
        metric, query = "baseline_log_loss", f"SELECT -avg(ln(frequency)) FROM t JOIN ({frequencies}) USING (y)"
    assert fetch_metrics(connection)[metric] == pytest.approx(fetch_value(connection, query))


@pytest.mark.parametrize(("target", "metric"), [("y", "baseline_log_loss"), ("amount", "baseline_rmse")])
def test_baseline_of_a_model_without_a_prior_comes_from_its_root(connection, target, metric):
    create_mixed_table(connection, 300)
    connection.execute(f"CREATE TABLE m AS FROM train_tree('t', '{target}')")
    expected = fetch_metrics(connection)[metric]
    connection.execute("""UPDATE m SET info = json_merge_patch(info, '{"prior": null}') WHERE info IS NOT NULL""")
    assert fetch_metrics(connection)[metric] == pytest.approx(expected)


def test_invalid_weights_are_rejected(connection):
    train_on_values(connection, "(1, 'a'), (2, 'b')")
    query = (
        "WITH u AS (SELECT *, x - 2 AS negative, x / 0 AS infinite FROM t) FROM tree_evaluate('m', 'u', weight := {})"
    )
    assert_query_error(connection, query.format("'w'"), "no column 'w' (the weight)")
    assert_query_error(connection, query.format(2), "weight cannot be 2")
    assert_query_error(connection, query.format("'y'"), "is text", "cast it to a number")
    assert_query_error(connection, query.format("'negative'"), "from 0 to 1e+100, but is -1")
    assert_query_error(connection, query.format("'infinite'"), "but is inf")


def test_default_label_is_rarer_of_two_training_classes(connection):
    train_on_values(connection, "(1, 'a'), (2, 'b'), (2, 'b')")
    connection.execute("CREATE VIEW only_a AS FROM t WHERE y = 'a'")
    assert fetch_metrics(connection)["label"] == fetch_metrics(connection, source="only_a")["label"] == "a"
    assert "auc" not in fetch_metrics(connection, source="only_a")
    train_on_values(connection, "(1, false), (2, true)")
    assert fetch_metrics(connection)["label"] == "true"
    train_on_values(connection, "(1, 'a'), (2, 'b'), (3, 'c')")
    assert not fetch_metrics(connection).keys() & {"label", "auc", "precision", "recall", "average_precision", "rmse"}


def test_unseen_classes_count_as_errors_and_missing_targets_are_skipped(any_connection):
    train_on_values(any_connection, "(1, 1), (2, 2)")
    values = "(1, 1::DOUBLE), (1, 9), (2, 7), (2, NULL), (2, 'nan')"
    any_connection.execute(f"CREATE TABLE u AS FROM (VALUES {values}) v(x, Y)")
    actual = fetch_metrics(any_connection, source="u")
    assert (actual["row_count"], actual["accuracy"], actual["balanced_accuracy"]) == (3, 1 / 3, 1 / 3)
    assert actual["macro_f1"] == pytest.approx(metrics.f1_score([1, 9, 7], [1, 1, 2], average="macro"))
    assert actual["log_loss"] == pytest.approx(-2 / 3 * np.log(2.0**-52))
    assert actual["brier_score"] == pytest.approx(2 / 3)
    assert fetch_rows(any_connection, "FROM tree_confusion('m', 'u')") == [(1, 1, 1), (7, 2, 1), (9, 1, 1)]


@pytest.mark.parametrize(
    "values",
    [
        "(1, true), (2, false)",
        "(1, 'a'::ENUM('b', 'a')), (2, 'b'::ENUM('b', 'a'))",
        "(1, DATE '2024-01-01'), (2, DATE '2025-01-01')",
        "(1, TIMESTAMPTZ '2024-01-01 00:00:00+02'), (2, TIMESTAMPTZ '2025-01-01')",
        "(1, 0.1::FLOAT), (2, 0.2::FLOAT)",
        "(1, 1.50), (2, 2.25)",
        "(1, uuid()), (2, uuid())",
    ],
)
def test_classes_of_every_type_are_recognized(any_connection, values):
    train_on_values(any_connection, values, "task := 'classification'")
    query = "SELECT actual = predicted, row_count FROM tree_confusion('m', 't')"
    assert fetch_rows(any_connection, query) == [(True, 1)] * 2


def test_source_without_targets_has_null_metrics(any_connection):
    train_on_values(any_connection, "(1, 'a'), (2, 'b')")
    any_connection.execute("CREATE VIEW no_rows AS FROM t LIMIT 0")
    any_connection.execute("CREATE VIEW null_targets AS SELECT x, NULL AS y FROM t")
    for source in ("no_rows", "null_targets"):
        assert fetch_metrics(any_connection, source=source) == {"row_count": 0, "label": "b"}
        assert fetch_rows(any_connection, f"FROM tree_confusion('m', '{source}')") == []


def test_metrics_are_independent_of_row_order_and_threads(connection):
    create_mixed_table(connection, 300_000, class_count=2)
    connection.execute(
        "CREATE VIEW training_rows AS FROM t LIMIT 3000; CREATE TABLE shuffled AS FROM t ORDER BY amount"
    )
    train_unpruned_tree(connection, "max_depth := 9", source="training_rows")
    connection.execute("SET threads = 4")
    expected = fetch_metrics(connection)
    connection.execute("SET threads = 1")
    assert fetch_metrics(connection, source="shuffled") == pytest.approx(expected)


def test_model_and_source_can_be_ctes_named_like_parameters(any_connection):
    query = """WITH source AS (SELECT i AS label, i AS threshold, i > 4 AS model FROM range(9) r(i)),
        model AS (FROM train_tree('source', 'model', prune := 'none', min_leaf_rows := 1))
        SELECT row_count, accuracy FROM tree_evaluate('model', 'source', label := true, threshold := 0.5)"""
    assert fetch_rows(any_connection, query) == [(9, 1)]


@pytest.mark.parametrize(
    ("source", "arguments", "phrases"),
    [
        ("SELECT x, y AS yy FROM t", "", ["no column 'y'", "rename 'yy'"]),
        ("SELECT y FROM t", "", ["no column 'x'"]),
        ("SELECT x, true AS y FROM t", "", ["is a boolean here", "'maybe', 'no', 'yes'"]),
        ("SELECT x, [y] AS y FROM t", "", ["trees cannot use"]),
        ("SELECT i AS x, i::VARCHAR AS y FROM range(1000000000000) r(i)", "", ["over 2,000 values"]),
        ("FROM t", ", label := 'perhaps'", ["no class 'perhaps'"]),
        ("FROM t", ", threshold := 0.5", ["select it with label"]),
        ("FROM t", ", label := 'no', threshold := 50", ["from 0 to 1"]),
        ("FROM t", ", label := 'no', threshold := 'high'", ["from 0 to 1"]),
    ],
)
def test_invalid_input_is_rejected(connection, source, arguments, phrases):
    train_on_values(connection, "(1, 'yes'), (2, 'no'), (3, 'maybe')")
    query = f"WITH u AS ({source}) FROM tree_evaluate('m', 'u'{arguments})"
    assert_query_error(connection, query, "tree_evaluate: ", *phrases)
    assert not jobs._jobs
