"""The prediction kernel's support for boosted models. conversion/sql.py repeats its arithmetic exactly."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.model.model import Model
from duckdb_tree.model.raw_scores import LINKS, MAX_LOG_ODDS, RawScores
from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal

_IDENTITY, _LOG, _LOG1P, _LOGIT, _SOFTMAX = map(LINKS.index, ("identity", "log", "log1p", "logit", "softmax"))


class CompiledScores(NamedTuple):
    """A score for each class, or one for regression. With the logit link, the first class's is always 0."""

    link: int  # an index into LINKS
    bounds: tuple[float, float]
    baselines: Array  # float64 (output_count,); empty unless the model is boosted
    tree_outputs: Array  # uint16 (tree_count,): the score that each tree adds to
    node_values: Array  # float64 (node_count,)

    @classmethod
    def from_model(cls, model: Model) -> CompiledScores:
        output = model.output
        if not isinstance(output, RawScores):
            return cls(_IDENTITY, output.bounds, np.empty(0), np.empty(0, np.uint16), np.empty(0))
        nodes = model.nodes
        return cls(
            link=LINKS.index(output.link),
            bounds=output.bounds,
            baselines=output.list_output_baselines(len(model.classes)),
            tree_outputs=nodes.predicted_class[nodes.roots],
            node_values=nodes.outputs.ravel(),
        )


@jit_inline
def start_raw_scores(scores: CompiledScores, sums: Array) -> None:
    for output in range(len(scores.baselines)):
        for row in range(len(sums)):
            sums[row, output] = scores.baselines[output]


@jit_inline
def add_leaf_scores(scores: CompiledScores, tree: int, row_nodes: Array, sums: Array) -> None:
    output = scores.tree_outputs[tree]
    for row in range(len(row_nodes)):
        sums[row, output] += scores.node_values[row_nodes[row]]


@jit_internal
def apply_inverse_link(link: int, bounds: tuple[float, float], sums: Array) -> None:
    """Replace float64 (row_count, output_count) raw scores with probabilities or predicted values."""
    for row in range(len(sums)):
        scores = sums[row]
        if link == _IDENTITY:
            scores[0] = min(max(scores[0], bounds[0]), bounds[1])
        elif link == _LOG:
            scores[0] = np.exp(scores[0])
        elif link == _LOG1P:
            scores[0] = np.exp(scores[0]) - 1  # SQL has no expm1
        elif link == _LOGIT:
            log_odds = min(max(scores[-1], -MAX_LOG_ODDS), MAX_LOG_ODDS)
            scores[-1] = 1 / (1 + np.exp(-log_odds))
            if len(scores) == 2:  # a rate has one output
                scores[0] = 1 / (1 + np.exp(log_odds))
        elif link == _SOFTMAX:
            max_score = -np.inf
            total = 0.0
            for score in scores:
                max_score = max(max_score, score)
            for output in range(len(scores)):
                scores[output] = np.exp(max(scores[output] - max_score, -MAX_LOG_ODDS))
                total += scores[output]
            for output in range(len(scores)):
                scores[output] /= total
