"""The default search, with sampled rows and strided thresholds, against the exact sums of all rows.

The sample is random, so the oracle does not grow the same trees. It replays the model's trees on the raw rows instead,
and checks what each tree must satisfy whatever the sample was.
"""

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit

from tests.support.boosting import train_model
from tests.support.sql import fetch_column, fetch_info

ROW_COUNT, LEARNING_RATE, L2 = 30_000, 0.3, 2


def find_node_rows(nodes, features):
    masks = {}
    for node in nodes:
        if node["parent_id"] is None:
            masks[node["node_id"]] = np.ones(ROW_COUNT, bool)
        else:
            is_left = features[node["feature"]] <= node["threshold"]
            masks[node["node_id"]] = masks[node["parent_id"]] & (is_left if node["operator"] == "<=" else ~is_left)
    return masks


def compute_gain(left, total):
    """Both are (residual, hessian) sums."""
    right = total[0] - left[0], total[1] - left[1]
    return left[0] ** 2 / (left[1] + L2) + right[0] ** 2 / (right[1] + L2) - total[0] ** 2 / (total[1] + L2)


def find_best_gain(features, residuals, hessians, rows):
    gains = []
    for values in features.values():
        left = [np.bincount(values[rows], terms[rows]).cumsum() for terms in (residuals, hessians)]
        gains.append(compute_gain(left, (left[0][-1], left[1][-1])).max())
    return max(gains)


@pytest.mark.parametrize("is_classifier", [False, True])
def test_sampled_trees_have_exact_leaves_and_nearly_the_best_splits(connection, is_classifier):
    generator = np.random.default_rng(0)
    features = {name: generator.integers(200, size=ROW_COUNT) for name in "abcd"}
    signal = 2 * np.sin(features["a"] / 30) + features["b"] / 50 * (features["c"] > 70) - 1
    target = generator.random(ROW_COUNT) < expit(signal) if is_classifier else signal + generator.normal(size=ROW_COUNT)
    connection.register("t", pa.table(features | {"y": target}))
    options = f"learning_rate := {LEARNING_RATE}, l2_regularization := {L2}, row_fraction := 0.3, feature_fraction := 1"
    nodes = train_model(connection, f"trees := 6, max_depth := 3, {options}")

    initial_score = np.log(target.mean() / (1 - target.mean())) if is_classifier else target.mean()
    scores = np.full(ROW_COUNT, initial_score)
    gain = best_gain = 0
    for tree_id in range(6):
        tree = [node for node in nodes if node["tree_id"] == tree_id]
        means = expit(scores) if is_classifier else scores.copy()
        residuals = target - means
        hessians = means * (1 - means) if is_classifier else np.ones(ROW_COUNT)
        masks = find_node_rows(tree, features)
        for node in tree:
            rows = masks[node["node_id"]]
            assert node["row_count"] == rows.sum()
            if node["operator"] == "<=":
                parent_rows = masks[node["parent_id"]]
                total = residuals[parent_rows].sum(), hessians[parent_rows].sum()
                gain += compute_gain((residuals[rows].sum(), hessians[rows].sum()), total)
                best_gain += find_best_gain(features, residuals, hessians, parent_rows)
            if node["is_leaf"]:
                positive, negative = residuals[rows].clip(min=0).sum(), -residuals[rows].clip(max=0).sum()
                step = (
                    np.log((positive + L2) / (negative + L2))
                    if is_classifier
                    else (positive - negative) / (rows.sum() + L2)
                )
                assert node["value"] == pytest.approx(LEARNING_RATE * step, abs=1e-5)
                scores[rows] += node["value"]
    assert 0.97 * best_gain < gain <= best_gain

    scores += fetch_info(connection)["baseline"] - initial_score
    prediction = "predict_proba('m', t, true)" if is_classifier else "predict('m', t)"
    assert fetch_column(connection, f"SELECT {prediction} FROM t") == pytest.approx(
        expit(scores) if is_classifier else scores
    )


def test_a_strided_search_refines_its_best_threshold(connection):
    """Each node is offered every eighth or ninth threshold, and must still find each step exactly."""
    x = np.arange(20_000) % 200
    connection.register("t", pa.table({"x": x, "y": 4.0 * (x > 36) + 2 * (x > 101) + (x > 158)}))
    nodes = train_model(connection, "trees := 1, max_leaves := 4, l2_regularization := 0")
    assert {node["threshold"] for node in nodes[1:]} == {36, 101, 158}
