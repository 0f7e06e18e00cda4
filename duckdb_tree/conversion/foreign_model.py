"""Another library's boosted trees, between its file format and a Model."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from duckdb_tree.errors import TreeError
from duckdb_tree.limits import MAX_CLASSES, MAX_COLUMNS, MAX_DEPTH
from duckdb_tree.runtime.jit import Array


class UnsupportedModelError(TreeError):
    def __init__(self, property_name: str, hint: str) -> None:
        super().__init__(f"the model has {property_name}, which a node table cannot represent", hint)


@dataclass(frozen=True, kw_only=True)
class ForeignTree:
    """Node 0 is the root. The other nodes are in any order, and may be unreachable. Arrays have `node_count` rows."""

    children: Array  # int64 (node_count, 2): -1 at a leaf
    feature: Array  # int64
    threshold: Array  # float64: a value that is at most this goes to the first child
    missing_goes_first: Array  # bool
    # For each categorical split, the int64 codes that go to its first child. Any other goes to the second.
    category_codes: dict[int, Array]
    value: Array  # float64: a leaf's addition to the raw score
    cover: Array  # float64: a leaf's weight in the library's own Shapley values
    score_index: int  # the raw score that the tree adds to

    def find_numerical_splits(self) -> Array:
        """Return the int64 nodes that compare with a threshold."""
        is_numerical_split = self.children[:, 0] != -1
        is_numerical_split[list(self.category_codes)] = False
        return is_numerical_split.nonzero()[0]

    def swap_children(self, node: int) -> None:
        self.children[node] = self.children[node, 1], self.children[node, 0]
        self.missing_goes_first[node] ^= True

    def sort_nodes(self) -> tuple[ForeignTree, Array, Array]:
        """Return the reachable nodes in breadth-first order, and the int32 parent and depth of each."""
        children = self.children.tolist()
        order = [0]
        parent = [-1]
        depth = [0]
        is_visited = [True] + [False] * (len(children) - 1)
        for index, node in enumerate(order):
            for child in children[node] if children[node][0] != -1 else ():
                require_valid(child >= 0 and not is_visited[child], "a tree has a cycle or a node with two parents")
                is_visited[child] = True
                order.append(child)
                parent.append(index)
                depth.append(depth[index] + 1)
        require_within_limit(depth[-1], MAX_DEPTH, "levels in a tree")
        is_internal = self.children[order, 0] != -1
        new_children = np.where(is_internal[:, None], 2 * is_internal.cumsum()[:, None] + [-1, 0], -1)
        codes = {index: self.category_codes[node] for index, node in enumerate(order) if node in self.category_codes}
        names = "feature", "threshold", "missing_goes_first", "value", "cover"
        arrays = {name: getattr(self, name)[order] for name in names}
        tree = replace(self, children=new_children, category_codes=codes, **arrays)
        return tree, np.array(parent, np.int32), np.array(depth, np.int32)


@dataclass(frozen=True, kw_only=True)
class ForeignModel:
    library: str
    objective: str
    link: str  # as in `RawScores`
    loss_options: dict[str, Any]  # the training options of the same loss, or none if there is no such loss
    baseline: list[float]
    feature_names: list[str]
    trees: list[ForeignTree]
    category_values: dict[int, list[Any]]  # by feature: the value of each code, where the file records it
    zero_as_missing_features: set[int] = field(default_factory=set)
    covers_are_row_counts: bool = False
    missing_value: float | None = None  # a number that is missing in every feature, after rounding to float32
    predicts_rate: bool = False  # with the logit link: a regression model, unless the caller passes labels
    saved_labels: list[Any] | None = None
    # The categorical features whose codes may stand for values that the file does not record.
    undecoded_features: set[int] = field(default_factory=set)


def get_tweedie_options(power: float) -> dict[str, Any]:
    return {"loss": "poisson"} if power == 1 else {"loss": "tweedie", "tweedie_power": power}


def require_valid(condition: Any, reason: str) -> None:
    """The importer reports a ValueError as a corrupt file."""
    if not condition:
        raise ValueError(reason)


def require_supported_size(feature_count: int, score_count: int) -> None:
    require_within_limit(feature_count, MAX_COLUMNS, "features")
    require_within_limit(score_count, MAX_CLASSES, "classes")


def require_within_limit(count: int, limit: int, noun: str) -> None:
    if count > limit:
        raise TreeError(f"the model has {count:,} {noun}, and the limit is {limit:,}", "train it with fewer")
