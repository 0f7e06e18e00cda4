"""A model's trees as the operator TreeEnsemble, on doubles."""

import numpy as np

from duckdb_tree.conversion.onnx.features import FeatureTensors
from duckdb_tree.conversion.onnx.graph import Graph, Tensor
from duckdb_tree.model.model import Model
from duckdb_tree.model.tree import CATEGORICAL, LEAF, THRESHOLD
from duckdb_tree.runtime.jit import Array

_BRANCH_LEQ = 0
_BRANCH_MEMBER = 6


class TreeTensors:
    """`row_column` is any tensor of the shape (row_count, 1)."""

    def __init__(self, graph: Graph, features: FeatureTensors, model: Model, row_column: Tensor) -> None:
        self._graph = graph
        self._features = features
        self._model = model
        self._row_column = row_column

    def find_leaves(self) -> Tensor:
        """Return int64 (row_count, tree_count) node indices."""
        nodes = self._model.nodes
        node_indices = np.arange(nodes.node_count, dtype=np.float64)
        leaves = self.sum_leaves(node_indices, nodes.tree_index, self._model.tree_count)
        return self._graph.cast_tensor(leaves, np.int64)

    def sum_leaves(self, node_values: Array, node_targets: Array, target_count: int) -> Tensor:
        """Return (row_count, target_count): the sums of the values of the row's leaves, by their target."""
        nodes = self._model.nodes
        is_leaf = nodes.split_kind == LEAF
        # Each child but the last has a test, whose false branch leads to the next sibling's test or to the last child.
        # A tree of one leaf has a test whose branches both lead to that leaf.
        is_root = nodes.parent < 0
        has_test = np.where(is_root, is_leaf, ~nodes.is_last_child)
        test_indices = has_test.cumsum() - 1
        entry_indices = np.where(is_leaf, is_leaf.cumsum() - 1, test_indices[nodes.first_child])
        children = has_test.nonzero()[0]
        splits = np.where(is_root[children], children, nodes.parent[children])
        siblings = np.where(is_root[children], children, children + 1)
        ends_chain = is_root[children] | nodes.is_last_child[siblings]
        is_membership = nodes.split_kind[splits] == CATEGORICAL
        return self._graph.add_node(
            "TreeEnsemble",
            self._stack_features(),
            n_targets=target_count,
            tree_roots=np.where(is_leaf, test_indices, entry_indices)[nodes.roots].tolist(),
            nodes_featureids=self._model.used_features.searchsorted(nodes.feature[splits]).tolist(),
            nodes_modes=np.where(is_membership, _BRANCH_MEMBER, _BRANCH_LEQ).astype(np.uint8),
            nodes_splits=np.where(nodes.split_kind[splits] == THRESHOLD, nodes.threshold[splits], np.inf),
            nodes_missing_value_tracks_true=nodes.takes_missing[children].astype(int).tolist(),
            nodes_truenodeids=entry_indices[children].tolist(),
            nodes_trueleafs=is_leaf[children].astype(int).tolist(),
            nodes_falsenodeids=np.where(ends_chain, entry_indices[siblings], test_indices[siblings]).tolist(),
            nodes_falseleafs=(ends_chain & is_leaf[siblings]).astype(int).tolist(),
            leaf_targetids=node_targets[is_leaf].tolist(),
            leaf_weights=node_values[is_leaf],
            membership_values=self._list_members(children[is_membership]) if is_membership.any() else None,
        )

    def _list_members(self, children: Array) -> Array:
        """Return the positions of each child's categories, with NaN after each set. No row has the position -1."""
        members = []
        for indices in self._model.nodes.categories.take(children).to_pylist():
            members += [index + 1 for index in indices] if indices else [-1]
            members.append(np.nan)
        return np.array(members, np.float64)

    def _stack_features(self) -> Tensor:
        columns = list(map(self._encode_feature, self._model.used_features.tolist()))
        if not columns:
            return self._graph.add_node("Expand", 0.0, self._graph.add_node("Shape", self._row_column))
        return self._graph.add_node("Concat", *columns, axis=1)

    def _encode_feature(self, feature: int) -> Tensor:
        """Return doubles, with NaN for a missing value."""
        graph = self._graph
        column = self._model.features[feature]
        if column.is_categorical:
            positions = self._features.find_categories(column, self._model.categories[feature])
            is_missing = self._features.find_missing(column)
            return graph.add_node("Where", is_missing, np.nan, graph.cast_tensor(positions, np.float64))
        values = self._features.get_values(column)
        if not (bounds := self._model.missing_ranges.get(feature)):
            return values
        is_above_lower = graph.add_node("GreaterOrEqual", values, float(bounds[0]))
        is_below_upper = graph.add_node("LessOrEqual", values, float(bounds[1]))
        return graph.add_node("Where", graph.add_node("And", is_above_lower, is_below_upper), np.nan, values)
