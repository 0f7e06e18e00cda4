"""The estimators in scikit-learn's own checks, and in the tools that take an estimator."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from duckdb_tree.sklearn import (
    BoostedTreesClassifier,
    BoostedTreesRegressor,
    ForestClassifier,
    ForestRegressor,
    TreeClassifier,
    TreeRegressor,
)

# docs/scikit-learn.md lists these too.
EXPECTED_FAILURES = {
    TreeClassifier: {"check_sample_weight_equivalence_on_dense_data": "Smoothing counts rows, not weights."},
    ForestClassifier: {"check_class_weight_classifiers": "A leaf can consist of rows with negligible weight."},
}


def create_rows(row_count):
    """Return features with text and missing values, and a noisy target that depends on both columns."""
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"x": generator.normal(size=row_count), "plan": generator.choice(["a", "b", None], row_count)})
    return frame, frame["x"] + 2 * (frame["plan"] == "b") + generator.normal(0, 0.3, row_count)


@pytest.mark.parametrize(
    "estimator",
    [
        TreeClassifier(),
        TreeRegressor(),
        ForestClassifier(trees=5),
        ForestRegressor(trees=5),
        BoostedTreesClassifier(trees=10),
        BoostedTreesRegressor(trees=10),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_estimator_checks(estimator):
    expected_failures = EXPECTED_FAILURES.get(type(estimator), {})
    results = check_estimator(estimator, expected_failed_checks=expected_failures, on_skip=None)
    assert {result["check_name"] for result in results if result["status"] == "xfail"} == set(expected_failures)


def test_grid_search_in_worker_processes_equals_a_serial_one():
    frame, target = create_rows(300)
    transformer = make_column_transformer((StandardScaler(), ["x"]), remainder="passthrough")
    pipeline = make_pipeline(transformer.set_output(transform="pandas"), TreeRegressor())
    search = GridSearchCV(pipeline, {"treeregressor__max_depth": np.array([1, 5])}, cv=2, error_score="raise")
    serial_scores = clone(search).fit(frame, target).cv_results_["mean_test_score"]
    search.set_params(n_jobs=2).fit(frame, target)
    assert np.array_equal(search.cv_results_["mean_test_score"], serial_scores)
    assert search.best_params_ == {"treeregressor__max_depth": 5}
    assert search.score(frame, target) > 0.85


def test_metadata_routing_passes_sample_weight():
    frame, target = create_rows(100)
    weights = (frame["plan"] == "b").to_numpy()
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(TreeRegressor(max_depth=0).set_fit_request(sample_weight=True))
        pipeline.fit(frame, target, sample_weight=weights)
    assert pipeline.predict(frame[:1]) == pytest.approx([target[weights].mean()])


def test_pickle_holds_the_node_table_and_no_loaded_model():
    frame, target = create_rows(200)
    estimator = BoostedTreesClassifier(trees=5).fit(frame, target > 1)
    expected = estimator.predict_proba(frame)
    pickled = pickle.dumps(estimator)
    assert b"duckdb_tree.model" not in pickled
    assert len(pickled) < len(pickle.dumps(estimator.node_table_)) + 3000
    assert np.array_equal(pickle.loads(pickled).predict_proba(frame), expected)


def test_concurrent_fits_equal_serial_ones():
    """Optuna runs its trials on threads."""
    frame, target = create_rows(200)

    def fit_depth(max_depth):
        return TreeRegressor(max_depth=max_depth).fit(frame[max_depth:], target[max_depth:]).node_table_

    depths = [0, 1, 5, 6]
    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(fit_depth, depths)) == list(map(fit_depth, depths))


def test_only_a_single_row_of_zeros_may_have_numbers_for_text():
    frame, target = create_rows(200)
    estimator = TreeRegressor().fit(frame, target)
    assert estimator.predict(np.zeros((1, 2))) == estimator.predict([[0.0, None]])
    for matrix in np.zeros((2, 2)), np.array([[1.0, 0.0]]):
        with pytest.raises(ValueError, match="column 'plan' is a number here but was text"):
            estimator.predict(matrix)


def test_mapie_reaches_its_coverage():
    frame, target = create_rows(2400)
    train, calibration, test = np.s_[:400], np.s_[400:1400], np.s_[1400:]
    regressor = SplitConformalRegressor(BoostedTreesRegressor(trees=20), confidence_level=0.8, prefit=False)
    regressor.fit(frame[train], target[train]).conformalize(frame[calibration], target[calibration])
    lower, upper = regressor.predict_interval(frame[test])[1][:, :, 0].T
    assert target[test].between(lower, upper).mean() == pytest.approx(0.8, abs=0.05)

    labels = (target > 1).to_numpy(int)
    classifier = SplitConformalClassifier(BoostedTreesClassifier(trees=20), confidence_level=0.9, prefit=False)
    classifier.fit(frame[train], labels[train]).conformalize(frame[calibration], labels[calibration])
    label_sets = classifier.predict_set(frame[test])[1][:, :, 0]
    assert label_sets[np.arange(1000), labels[test]].mean() == pytest.approx(0.9, abs=0.05)
