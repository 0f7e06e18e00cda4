"""Small boosted models against a plain NumPy booster, which searches every split of the raw rows."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit, softmax

from tests.support.sql import fetch_column, fetch_info, fetch_nodes

ROUND_COUNT, LEARNING_RATE, MIN_LEAF_ROWS, ROW_COUNT = 4, 0.3, 15, 900


def list_left_masks(values, is_categorical):
    distinct, is_missing = np.unique(values[~np.isnan(values)]), np.isnan(values)
    if is_categorical:
        subsets = (subset for size in range(len(distinct)) for subset in itertools.combinations(distinct, size + 1))
        return [np.isin(values, subset) for subset in subsets]
    return [(values <= value) | (is_missing & side) for value in distinct for side in (False, True)]


def fit_reference_tree(features, residuals, hessians, is_log_loss, l2, max_depth, max_leaves):
    """Grow best-first, and return each row's leaf value."""

    def compute_score(rows):
        return residuals[rows].sum() ** 2 / (hessians[rows].sum() + l2)

    def find_split(rows, depth):
        masks = [mask for name in features for mask in list_left_masks(features[name][rows], name == "color")]
        sides = [
            (rows[mask], rows[~mask]) for mask in masks if MIN_LEAF_ROWS <= mask.sum() <= len(rows) - MIN_LEAF_ROWS
        ]
        gains = [(sum(map(compute_score, pair)) - compute_score(rows), pair) for pair in sides if depth < max_depth]
        return *max(gains, key=lambda gain: gain[0], default=(0, ())), rows, depth

    leaves, values = [find_split(np.arange(ROW_COUNT), 0)], np.empty(ROW_COUNT)
    while len(leaves) < max_leaves and leaves[-1][0] > 0:
        _, children, _, depth = leaves.pop()
        leaves = sorted(leaves + [find_split(rows, depth + 1) for rows in children], key=lambda leaf: leaf[0])
    for _, _, rows, _ in leaves:
        positive, negative = residuals[rows].clip(min=0).sum(), -residuals[rows].clip(max=0).sum()
        if is_log_loss:
            values[rows] = np.log((positive + l2 + 1e-30) / (negative + l2 + 1e-30)).clip(-10, 10)
        else:
            values[rows] = (positive - negative) / (hessians[rows].sum() + l2)
    return values


def fit_reference(features, target, weights, loss, baseline_shifts, **tree_options):
    """Return the predictions on the training rows, as (output_count, row_count).

    `baseline_shifts` is what training adds to keep the total of the target, which test_defaults.py checks.
    """
    indicators = np.array([target == label for label in np.unique(target)], float)
    expected = {"binary": indicators[1:], "multiclass": indicators}.get(
        loss, target[None] / np.average(target, 0, weights)
    )
    means = np.average(expected, 1, weights)[:, None] + np.zeros(ROW_COUNT)
    scores = {"binary": lambda: np.log(means / (1 - means)), "squared_error": lambda: means}.get(
        loss, lambda: np.log(means)
    )()
    invert_link = {"binary": expit, "multiclass": lambda x: softmax(x, 0), "squared_error": np.copy}.get(loss, np.exp)
    is_log_loss = loss in ("binary", "multiclass")
    for _ in range(ROUND_COUNT):
        means = invert_link(scores)
        residuals = (expected - means) / (np.sqrt(means) if loss == "tweedie" else 1)
        hessians = {"squared_error": np.ones_like(means), "poisson": means}.get(loss, means * (1 - means))
        if loss == "tweedie":
            hessians = (expected + means) / np.sqrt(means) / 2
        for score, residual, hessian in zip(scores, residuals * weights, hessians * weights, strict=True):
            score += LEARNING_RATE * fit_reference_tree(features, residual, hessian, is_log_loss, **tree_options)
    scores += baseline_shifts
    return invert_link(scores) * (1 if is_log_loss else np.average(target, 0, weights))


def create_table(connection, loss, has_categories):
    generator = np.random.default_rng(1)
    sizes = {"a": 12, "b": 2, "c": 3, "d": 7} | ({"color": 5} if has_categories else {})
    features = {name: generator.integers(size, size=ROW_COUNT).astype(float) for name, size in sizes.items()}
    signal = (
        np.sin(features["a"]) + features["b"] * (features["c"] - 1) + features["d"] / 7 + features.get("color", 0) % 2
    )
    features["d"][generator.random(ROW_COUNT) < 0.2] = np.nan
    noisy = signal + generator.normal(size=ROW_COUNT)
    targets = {
        "binary": (noisy > 0.5).astype(int),
        "multiclass": np.digitize(noisy, [0, 1]),
        "squared_error": noisy + 3,
    }
    target = targets.get(loss, generator.poisson(np.exp(signal / 2)) * generator.uniform(0.9, 1.1, ROW_COUNT))
    weights = generator.uniform(0.5, 2, ROW_COUNT)
    connection.register("t", pa.table(features | {"y": target, "w": weights}))
    return features, target, weights


@pytest.mark.parametrize(
    ("loss", "is_weighted", "l2", "max_depth", "max_leaves"),
    [
        ("binary", False, 0, 3, 8),
        ("binary", True, 5, 5, 6),
        ("multiclass", True, 2, 2, 4),
        ("squared_error", False, 10, 3, 8),
        ("squared_error", True, 0, 6, 7),
        ("poisson", True, 0, 2, 4),
        ("tweedie", False, 3, 3, 8),
    ],
)
def test_predictions_match(connection, loss, is_weighted, l2, max_depth, max_leaves):
    features, target, weights = create_table(connection, loss, has_categories=not l2)  # those are penalized differently
    is_classifier = loss in ("binary", "multiclass")
    weight_option = "weight := 'w'" if is_weighted else "exclude := ['w']"
    connection.execute(
        f"""CREATE TABLE m AS FROM train_boosted_trees('t', 'y', trees := {ROUND_COUNT}, max_depth := {max_depth},
            learning_rate := {LEARNING_RATE}, min_leaf_rows := {MIN_LEAF_ROWS}, l2_regularization := {l2},
            max_leaves := {max_leaves}, row_fraction := 1, feature_fraction := 1, categorical := {["color"] * (not l2)},
            loss := '{"log_loss" if is_classifier else loss}', {weight_option})"""
    )
    weights = weights / weights.mean() if is_weighted else np.ones(ROW_COUNT)
    info = fetch_info(connection)
    prior = np.array(info["prior"])
    initial_scores = {"binary": np.diff(np.log(prior)), "squared_error": prior}.get(loss, np.log(prior))
    shifts = (info["baseline"] - initial_scores)[:, None]
    expected = fit_reference(features, target, weights, loss, shifts, l2=l2, max_depth=max_depth, max_leaves=max_leaves)
    prediction = "map_values(predict_proba('m', t))" if is_classifier else "[predict('m', t)]"
    actual = np.array(fetch_column(connection, f"SELECT {prediction} FROM t")).T
    assert actual[-len(expected) :] == pytest.approx(expected, rel=1e-5)
    assert sum(node["parent_id"] is None for node in fetch_nodes(connection)) == ROUND_COUNT * len(expected)


def test_one_full_step_reaches_the_class_frequencies(connection):
    create_table(connection, "binary", has_categories=False)
    options = "trees := 1, learning_rate := 1, l2_regularization := 0, row_fraction := 1, feature_fraction := 1"
    options += ", features := ['b', 'c']"
    connection.execute(f"CREATE TABLE m AS FROM train_boosted_trees('t', 'y', {options})")
    errors = fetch_column(connection, "SELECT avg(predict_proba('m', t, 1) - y) FROM t GROUP BY b, c")
    assert errors == pytest.approx([0] * 6, abs=1e-6)
