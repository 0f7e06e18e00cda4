"""What an explanation divides among the features: a sum of leaf values, over some of a model's trees."""

import numpy as np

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
        signature = predictor.signature
        self.node_values = predictor.dense_node_values
        self._class_count = signature.output_count
        keys = list[int]()
        records = list[tuple[float, ...]]()
        trees = []
        first_tree = 0
        first_node = 0
        first_value = 0
        for group, model in enumerate(predictor.group_models):
            width = max(model.nodes.class_count, 1)
            node_count = model.nodes.node_count
            classes = [signature.class_index_by_label[label] for label in model.classes] or [0]
            keys += [group * self._class_count + class_index for class_index in classes]
            value_offset = first_value - first_node * width
            for leaf_sum in model.output.list_leaf_sums(model):
                tree_fields = first_tree, first_tree + leaf_sum.tree_start, first_tree + leaf_sum.tree_stop
                value_fields = value_offset, width, leaf_sum.column
                scale_fields = leaf_sum.initial_score, leaf_sum.divisor, *model.output.bounds
                records.append(tree_fields + value_fields + scale_fields)
            trees.append(first_tree + model.tree_scores.argsort(kind="stable"))
            first_tree += model.tree_count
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
