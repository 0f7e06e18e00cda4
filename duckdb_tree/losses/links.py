"""Link functions, between means and raw scores. Both are float64 arrays whose first axis is the output."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from duckdb_tree.runtime.jit import Array


class Link(NamedTuple):
    name: str  # as a model's info has it
    compute_scores: Callable[[Array], Array]
    compute_means: Callable[[Array], Array]


def _compute_log_odds(probabilities: Array) -> Array:
    return np.log(probabilities / (1 - probabilities))


def _compute_sigmoid(scores: Array) -> Array:
    return (1 + np.tanh(scores / 2)) / 2


def _compute_softmax(scores: Array) -> Array:
    terms = np.exp(scores - scores.max(axis=0))
    return terms / terms.sum(axis=0)


IDENTITY = Link("identity", np.copy, np.copy)
LOG = Link("log", np.log, np.exp)
LOGIT = Link("logit", _compute_log_odds, _compute_sigmoid)
SOFTMAX = Link("softmax", np.log, _compute_softmax)
