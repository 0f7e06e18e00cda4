"""Tempering of naive Bayes: the exponent on a leaf's likelihoods, selected by held-out log loss.

Naive Bayes counts the evidence of correlated features repeatedly, so its probabilities are too extreme.
"""

import numpy as np

from duckdb_tree.runtime.jit import Array, jit_inline

EXPONENT_GRID = np.array([0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85, 1])
_EXPONENT_PRIOR = np.gradient(EXPONENT_GRID)  # uniform on [0, 1]
_LOSS_SCALE = 2**20  # losses are summed in fixed point, so that row order cannot change them
_MIN_PROBABILITY = 1e-4  # bounds the influence of one row


@jit_inline
def accumulate_losses(priors: Array, log_likelihoods: Array, label: int, weight: float, losses: Array) -> None:
    """Add one held-out row's log loss under each of EXPONENT_GRID to int64 `losses`.

    `priors` and `log_likelihoods` are finite float64 (class_count,), and need not be normalized.
    """
    if priors[label] <= 0:
        return  # the loss is the same for every exponent
    for index in range(len(losses)):
        total = 0.0
        for other in range(len(priors)):
            if priors[other] > 0 and other != label:
                log_ratio = log_likelihoods[other] - log_likelihoods[label]
                total += priors[other] * np.exp(EXPONENT_GRID[index] * log_ratio)
        probability = priors[label] / (priors[label] + total)
        losses[index] -= int(_LOSS_SCALE * weight * np.log(probability + _MIN_PROBABILITY))


def select_exponents(losses: Array, pooled_fraction: float) -> Array:
    """Return each leaf's posterior mean exponent, from int64 (leaf_count, len(EXPONENT_GRID)) `losses`.

    `pooled_fraction` of all leaves' losses is the prior, which decides for a leaf that has few rows.
    """
    totals = (losses + min(pooled_fraction, 1) * losses.sum(axis=0)) / _LOSS_SCALE
    posterior = np.exp(totals.min(axis=1, keepdims=True) - totals) * _EXPONENT_PRIOR
    return (posterior * EXPONENT_GRID).sum(axis=1) / posterior.sum(axis=1)
