"""How the leaves that a row reaches become its prediction. An output's methods take the model that it belongs to."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from duckdb_tree.losses.base import Loss
from duckdb_tree.losses.registry import create_loss
from duckdb_tree.model.naive_bayes import NaiveBayesLeaves
from duckdb_tree.model.tree import Tree
from duckdb_tree.runtime.jit import Array

if TYPE_CHECKING:
    from duckdb_tree.model.model import Model

UNBOUNDED = -np.inf, np.inf


class LeafSum(NamedTuple):
    """One class's score, or the predicted value, on the output's scale: (`initial_score` + the sum) / `divisor`."""

    tree_start: int  # the sum is over this range of the trees, sorted by `Model.tree_scores`
    tree_stop: int
    column: int  # of `Tree.outputs`
    initial_score: float
    divisor: int


@dataclass(frozen=True, kw_only=True)
class Output(ABC):
    ensemble_name: ClassVar[str]
    info_keys: ClassVar[tuple[str, ...]] = ()  # those that `format_info` may write
    # Whether a node's `value` is a term of a raw score. Otherwise the node has statistics of the target.
    has_score_terms: ClassVar[bool] = False
    # If false, `Model.target` only describes the predicted score, and no source has such a column.
    is_supervised: ClassVar[bool] = True

    bounds: tuple[float, float] = UNBOUNDED  # the range to which a predicted value is clipped

    @classmethod
    def parse_info(cls, info: dict[str, Any]) -> Self:
        """The inverse of `format_info`. It raises InvalidModelError."""
        return cls()

    def format_info(self, model: Model) -> dict[str, Any]:
        """Return the output's own keys of the node table's `info`."""
        return {}

    def list_hashed_values(self, model: Model) -> list[Any]:
        """Return what the `model_id` must cover besides the nodes, as JSON values."""
        return []

    def find_tree_scores(self, nodes: Tree) -> Array:
        """Return int64 (tree_count,): the index of the score that each tree adds to."""
        return np.zeros(len(nodes.roots), np.int64)

    def create_loss(self, model: Model) -> Loss:
        return create_loss({}, len(model.classes))

    def compute_baseline_prediction(self, model: Model) -> float | None:
        """Return the best constant prediction of a regression model's training rows, under its own loss."""
        prior = model.compute_prior()
        return None if prior is None else prior.item()

    @abstractmethod
    def get_scale(self, model: Model) -> str:
        """Return the unit in which trees add up: 'value', 'probability' or 'raw_score'."""

    @abstractmethod
    def get_divisor(self, model: Model) -> int:
        """Return the number by which prediction divides the sum over the trees."""

    @abstractmethod
    def list_leaf_sums(self, model: Model) -> list[LeafSum]:
        """Return a sum for each class, or one for regression."""

    @abstractmethod
    def estimate_prior(self, model: Model) -> Array | None:
        """`Model.compute_prior` for a model whose info has no `prior`."""

    @abstractmethod
    def estimate_class_counts(self, model: Model) -> Array:
        """`Model.count_training_classes` for a model whose info has no `class_counts`."""


@dataclass(frozen=True, kw_only=True)
class LeafMean(Output):
    """A prediction is the mean, over the trees, of the `Tree.outputs` of the row's leaf."""

    ensemble_name = "forest"

    def get_scale(self, model: Model) -> str:
        return "value" if model.is_regression else "probability"

    def get_divisor(self, model: Model) -> int:
        return model.tree_count

    def list_leaf_sums(self, model: Model) -> list[LeafSum]:
        tree_count = model.tree_count
        return [LeafSum(0, tree_count, column, 0.0, divisor=tree_count) for column in range(model.output_count)]

    def estimate_prior(self, model: Model) -> Array:
        nodes = model.nodes
        if model.is_regression:
            return nodes.value[nodes.roots].mean(keepdims=True)
        if model.training_info["options"].get("class_weight"):
            return model.count_training_classes() / nodes.row_count[nodes.roots].sum()
        return nodes.take_frequencies(nodes.roots).mean(axis=0)

    def estimate_class_counts(self, model: Model) -> Array:
        return model.nodes.class_statistics.get_dense_counts(model.nodes.roots).sum(axis=0)


@dataclass(frozen=True, kw_only=True)
class NaiveBayes(LeafMean):
    """One tree, in which `leaves` predict with naive Bayes instead of their `Tree.outputs`."""

    leaves: NaiveBayesLeaves


LEAF_MEAN = LeafMean()


def create_tree_output(leaves: NaiveBayesLeaves | None) -> Output:
    """Return the output of a tree that may have naive Bayes leaves."""
    return NaiveBayes(leaves=leaves) if leaves else LEAF_MEAN
