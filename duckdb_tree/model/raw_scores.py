"""The output of a boosted model: its trees add to raw scores, which a link function turns into a prediction."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from duckdb_tree.losses.base import Loss
from duckdb_tree.losses.registry import create_loss
from duckdb_tree.model.node_table.validation import InvalidModelError
from duckdb_tree.model.output import UNBOUNDED, LeafSum, Output
from duckdb_tree.model.tree import Tree
from duckdb_tree.runtime.jit import Array

if TYPE_CHECKING:
    from duckdb_tree.model.model import Model

LINKS = ("identity", "log", "logit", "softmax", "log1p")
_REGRESSION_LINKS = ("identity", "log", "log1p", "logit")
# Log odds are clamped to this magnitude, the largest integer at which no probability rounds to 1.
MAX_LOG_ODDS = 36.0


@dataclass(frozen=True, kw_only=True)
class RawScores(Output):
    """A raw score is its baseline plus, in tree order, the `value` of the row's leaf in each of its trees.

    Only the link 'identity' has `bounds`.
    """

    ensemble_name = "boosted model"
    info_keys = ("link", "baseline", "tree_count", "bounds")
    has_score_terms = True

    link: str  # one of _REGRESSION_LINKS, 'logit' for the second of two classes, or 'softmax'
    baseline: tuple[float, ...]  # one for each class with 'softmax', and otherwise one in all

    @classmethod
    def parse_info(cls, info: dict[str, Any]) -> Self:
        class_count = len(info["classes"])
        link = info["link"]
        if link not in _list_links(class_count):
            raise InvalidModelError(f"its info has the link {link!r}, which does not apply to {class_count} classes")
        baseline = info["baseline"] if isinstance(info["baseline"], list) else [info["baseline"]]
        score_count = class_count if link == "softmax" else 1
        if len(baseline) != score_count or not all(map(math.isfinite, baseline)):
            raise InvalidModelError(f"its info does not have a finite baseline of length {score_count}")
        lower, upper = map(float, info.get("bounds", UNBOUNDED))
        if not lower <= upper or ("bounds" in info and (link != "identity" or not math.isfinite(upper - lower))):
            raise InvalidModelError("its info has bounds that are not a finite range of the identity link")
        return cls(link=link, baseline=tuple(map(float, baseline)), bounds=(lower, upper))

    def format_info(self, model: Model) -> dict[str, Any]:
        baseline = list(map(float, self.baseline)) if self.link == "softmax" else float(self.baseline[0])
        info: dict[str, Any] = {"link": self.link, "baseline": baseline, "tree_count": model.tree_count}
        if self.bounds != UNBOUNDED:
            info["bounds"] = self.bounds
        return info

    def list_hashed_values(self, model: Model) -> list[Any]:
        info = self.format_info(model)
        return [info["link"], info["baseline"], info.get("bounds"), model.tree_scores.tolist()]

    def find_tree_scores(self, nodes: Tree) -> Array:
        if self.link == "softmax":
            return nodes.predicted_class[nodes.roots].astype(np.int64)
        return super().find_tree_scores(nodes)

    def create_loss(self, model: Model) -> Loss:
        return create_loss(model.training_info["options"], len(model.classes))

    def compute_baseline_prediction(self, model: Model) -> float | None:
        if not model.loss.predicts_mean and not model.is_imported:
            return self.baseline[0]
        return super().compute_baseline_prediction(model)

    def get_scale(self, model: Model) -> str:
        return "value" if self.link == "identity" else "raw_score"

    def get_divisor(self, model: Model) -> int:
        return 1

    def list_leaf_sums(self, model: Model) -> list[LeafSum]:
        if self.is_binary(len(model.classes)):  # the log odds of the first class are minus the second's
            return [LeafSum(0, model.tree_count, 0, self.baseline[0], divisor) for divisor in (-1, 1)]
        offsets = [0, *np.bincount(model.tree_scores, minlength=len(self.baseline)).cumsum().tolist()]
        return [
            LeafSum(offsets[score], offsets[score + 1], 0, initial_score, divisor=1)
            for score, initial_score in enumerate(self.baseline)
        ]

    def estimate_prior(self, model: Model) -> None:
        """Only an imported model lacks a prior, and its nodes do not describe the target."""

    def estimate_class_counts(self, model: Model) -> Array:
        if model.is_regression:
            return np.empty(0)
        scores = self.list_output_baselines(len(model.classes))
        return np.exp(scores - scores.max())

    def is_binary(self, class_count: int) -> bool:
        """Return whether one raw score, the log odds of the second class, serves two classes."""
        return self.link == "logit" and class_count > 0

    def list_output_baselines(self, class_count: int) -> Array:
        """Return float64 (output_count,). The first of two classes that share a raw score has 0."""
        if self.is_binary(class_count):
            return np.array([0.0, *self.baseline])
        return np.array(self.baseline)


@dataclass(frozen=True, kw_only=True)
class AnomalyScores(RawScores):
    """The raw score is the log odds of an anomaly score, which no column of a source holds."""

    ensemble_name = "forest"
    is_supervised = False


def _list_links(class_count: int) -> tuple[str, ...]:
    if not class_count:
        return _REGRESSION_LINKS
    return ("logit", "softmax") if class_count == 2 else ("softmax",)
