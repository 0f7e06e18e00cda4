"""IsolationForest against SQL, and against scikit-learn's checks."""

import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import check_estimator

from duckdb_tree.sklearn import IsolationForest
from tests.support.sql import fetch_column


def test_scores_are_those_of_sql_and_contamination_sets_the_outliers(connection):
    frame = pd.DataFrame({"amount": np.random.default_rng(0).normal(size=500), "plan": ["a", "b"] * 250})
    estimator = IsolationForest(trees=10, random_state=3, contamination=0.1).fit(frame)
    connection.register("t", frame)
    connection.execute("CREATE TABLE m AS FROM train_isolation_forest('t', trees := 10, seed := 3)")
    assert (-estimator.score_samples(frame)).tolist() == fetch_column(connection, "SELECT predict('m', t) FROM t")
    assert np.mean(estimator.predict(frame) == -1) == pytest.approx(0.1, abs=0.01)
    new_rows = pd.DataFrame({"amount": [0.0, 50.0, 0.0], "plan": ["a", "a", "z"]})
    assert IsolationForest().fit(frame).predict(new_rows).tolist() == [1, -1, -1]
    with pytest.raises(ValueError, match=r"contamination cannot be 0\.9"):
        IsolationForest(contamination=0.9).fit(frame)


def test_estimator_checks_pass():
    results = check_estimator(IsolationForest(trees=10), on_skip=None, on_fail=None)
    assert [(result["check_name"], result["exception"]) for result in results if result["status"] == "failed"] == []
