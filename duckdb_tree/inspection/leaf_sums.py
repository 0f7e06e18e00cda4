"""What an explanation divides among the features: a sum of leaf values, over some of a model's trees."""

from collections.abc import Iterator

import numpy as np

from duckdb_tree.model.boosting import UNBOUNDED
from duckdb_tree.model.grouped import GroupedModel
from duckdb_tree.model.model import Model
from duckdb_tree.prediction.grouped import GroupedPredictor
from duckdb_tree.prediction.predictor import Predictor
from duckdb_tree.runtime.jit import Array, Record, jit_inline, to_int64, to_uint64

# The sum is over `trees[tree_start:tree_stop]`, whose group starts at `first_tree`. The next three fields are for
# `get_node_value`. The prediction is (`initial_score` + the sum) / `divisor`, clipped to the last two.
SUM_DTYPE = np.dtype(
    [(name, np.int64) for name in ("first_tree", "tree_start", "tree_stop", "value_offset", "value_width", "column")]
    + [(name, np.float64) for name in ("initial_score", "divisor", "min_value", "max_value")]
)


class LeafSums:
    """A sum for each class of each group, or for its value. A model without `group_by` is one group."""

    def __init__(self, predictor: Predictor) -> None:
        model = predictor.model
        self.models = model.models if isinstance(model, GroupedModel) else [model]
        self.node_values: Array | None = None  # float64, unless it would be too large
        if isinstance(predictor, GroupedPredictor):
            self.node_values = predictor.compiled_groups.node_values
        elif model.nodes.has_dense_outputs:
            self.node_values = model.nodes.outputs.ravel()

        self._class_count = max(len(model.classes), 1)
        keys = list[int]()
        records = list[tuple[float, ...]]()
        trees = []
        first_tree = first_node = first_value = 0
        for group, own in enumerate(self.models):
            width = max(own.nodes.class_count, 1)
            node_count = own.nodes.node_count
            classes = [model.class_index_by_label[label] for label in own.classes] or [0]
            keys += [group * self._class_count + class_index for class_index in classes]
            bounds = own.boosting.bounds if own.boosting else UNBOUNDED
            for start, stop, *fields in _iter_sums(own):
                value_offset = first_value - first_node * width
                records.append(
                    (first_tree, first_tree + start, first_tree + stop, value_offset, width, *fields, *bounds)
                )
            trees.append(first_tree + own.tree_scores.argsort(kind="stable"))
            first_tree += own.tree_count
            first_node += node_count
            first_value += node_count * width
        order = np.argsort(keys)
        self._keys = np.array(keys)[order]
        self._records = np.array(records, SUM_DTYPE)[order]
        self.trees = np.concatenate(trees)  # int64 (tree_count,)

    def find_sums(self, groups: Array, classes: Array) -> tuple[Array, Array]:
        """Return SUM_DTYPE (row_count,), and bool (row_count,): whether the row's group has a model with its class."""
        keys = groups * self._class_count + classes
        indices = self._keys.searchsorted(keys).clip(max=len(self._keys) - 1)
        return self._records.take(indices), self._keys[indices] == keys


@jit_inline
def get_node_value(leaf_sum: Record, node_values: Array, node: int) -> float:
    return node_values[to_uint64(leaf_sum.value_offset + to_int64(node) * leaf_sum.value_width + leaf_sum.column)]


def _iter_sums(model: Model) -> Iterator[tuple[float, ...]]:
    """Yield each class's range among the trees sorted by raw score, its column, initial score and divisor."""
    if not (boosting := model.boosting):
        for column in range(max(len(model.classes), 1)):
            yield 0, model.tree_count, column, 0.0, model.tree_count
    elif boosting.link == "logit" and model.classes:  # the log odds of the first class are minus the second's
        for divisor in (-1, 1):
            yield 0, model.tree_count, 0, boosting.baseline[0], divisor
    else:
        offsets = [0, *np.bincount(model.tree_scores, minlength=len(boosting.baseline)).cumsum().tolist()]
        for score, initial_score in enumerate(boosting.baseline):
            yield offsets[score], offsets[score + 1], 0, initial_score, 1
