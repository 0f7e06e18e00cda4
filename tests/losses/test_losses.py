"""The losses against scikit-learn's metrics, and their derivatives against finite differences."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics

from duckdb_tree.losses.base import LossRows
from duckdb_tree.losses.links import LOGIT
from duckdb_tree.losses.registry import LOSSES, create_loss

ROW_COUNT = 200
STEP = 1e-2

# The options, the class count, the metric, and the ratio of the metric to the kernel's loss.
CASES = {
    "logistic": ({"loss": "log_loss"}, 2, metrics.log_loss, 1),
    "softmax": ({"loss": "log_loss"}, 3, metrics.log_loss, 1),
    "squared_error": ({"loss": "squared_error"}, 0, metrics.mean_squared_error, 2),
    "quantile": ({"loss": "quantile", "quantile": 0.8}, 0, partial(metrics.mean_pinball_loss, alpha=0.8), 1),
    "poisson": ({"loss": "poisson"}, 0, metrics.mean_poisson_deviance, 2),
    "tweedie": ({"loss": "tweedie", "tweedie_power": 1.3}, 0, partial(metrics.mean_tweedie_deviance, power=1.3), 2),
    "gamma": ({"loss": "gamma"}, 0, metrics.mean_gamma_deviance, 2),
}


def run_kernels(loss, actual, scores):
    rows = LossRows(
        parameter=loss.parameter,
        labels=actual.astype(np.uint16),
        targets=actual.astype(np.float64),
        scores=scores,
        residuals=np.empty(scores.shape, np.float32),
        hessians=np.empty(scores.shape, np.float32),
        buckets=np.empty(ROW_COUNT, np.uint16),
        losses=np.empty(ROW_COUNT),
    )
    loss.kernels.compute_derivatives(0, ROW_COUNT, rows)
    loss.kernels.compute_losses(0, ROW_COUNT, rows)
    return rows


def test_every_loss_has_a_case():
    assert {options["loss"] for options, *_ in CASES.values()} == set(LOSSES)


@pytest.mark.parametrize("name", CASES)
def test_loss_and_derivatives(name):
    options, class_count, compute_expected, metric_ratio = CASES[name]
    loss = create_loss(options, class_count)
    generator = np.random.default_rng(0)
    scores = generator.normal(size=(class_count if class_count > 2 else 1, ROW_COUNT))
    actual = generator.integers(class_count, size=ROW_COUNT) if class_count else generator.poisson(1.5, ROW_COUNT)
    if name == "gamma":
        actual = generator.gamma(2, 0.5, ROW_COUNT)
    scores += 3 * STEP * (abs(scores - actual) < STEP)  # away from the quantile loss's kink
    predictions = loss.link.compute_means(scores).T
    if loss.link is LOGIT:
        predictions = np.hstack([1 - predictions, predictions])

    rows = run_kernels(loss, actual, scores)
    expected = compute_expected(actual, predictions.squeeze())
    assert rows.losses.mean() * metric_ratio == pytest.approx(expected)
    assert loss.compute_metric(actual, predictions).mean() == pytest.approx(expected)
    for output, shift in enumerate(STEP * np.eye(len(scores))[:, :, None]):
        above = run_kernels(loss, actual, scores + shift)
        below = run_kernels(loss, actual, scores - shift)
        assert rows.residuals[output] == pytest.approx((below.losses - above.losses) / (2 * STEP), abs=1e-3)
        if name != "quantile":
            slopes = (below.residuals - above.residuals)[output] / (2 * STEP)
            assert rows.hessians[output] == pytest.approx(slopes, abs=1e-3)
