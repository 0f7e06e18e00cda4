"""Path contributions: the change in node value along each branch of a row's path goes to the split's feature."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from duckdb_tree.data.column_views import Chunk
from duckdb_tree.inspection.leaf_sums import LeafSums, get_node_value
from duckdb_tree.inspection.naive_bayes_contributions import compute_contributions, log_softmax
from duckdb_tree.prediction.predictor import Predictor
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array, jit_kernel, to_int64


class PathAttribution:
    """Thread-safe."""

    def __init__(self, predictor: Predictor, sums: LeafSums) -> None:
        self._predictor = predictor
        self._sums = sums
        self._signature = predictor.signature
        self._nodes = predictor.nodes
        self._naive_bayes = predictor.group_models[0].naive_bayes  # a model that has them has no groups
        self._split_inputs = self._signature.used_features.searchsorted(
            self._nodes.feature
        )  # indices into used_features

    def attribute_sums(self, chunk: Chunk, sums: Array, context: ExecutionContext) -> tuple[Array, Array]:
        """See `Attribution`. It is too fast to gain from further threads."""
        leaves = self._predictor.predict_leaves(chunk)
        baselines = np.zeros(len(chunk))
        contributions = np.zeros((len(chunk), len(self._signature.used_features)))
        arrays = leaves, self._sums.trees, self._nodes.parent, self._split_inputs, baselines, contributions
        for partial_sums, node_values in self._iter_partial_sums(sums):
            _add_path_contributions(partial_sums, node_values, *arrays)
        tables = self._predictor.compiled_model.likelihood_tables
        if tables and len(tables.keys) and len(self._signature.classes) > 1:
            leaf_indices = tables.leaf_index_by_node[leaves[:, 0]]
            mask = leaf_indices >= 0
            log_priors = tables.log_priors[leaf_indices[mask]]
            entries = self._predictor.find_likelihood_entries(chunk)[mask]
            terms = compute_contributions(log_priors, tables.log_likelihoods, entries, sums["column"][mask])
            contributions[mask] += terms * (1 - tables.uniform_fraction)
        return baselines, contributions

    def _iter_partial_sums(self, sums: Array) -> Iterator[tuple[Array, Array]]:
        """Yield `sums` with the values of all nodes if those are stored, and otherwise restricted to each tree."""
        nodes = self._nodes
        if self._sums.node_values is not None and not self._naive_bayes:
            yield sums, self._sums.node_values
            return
        sums = sums.copy()
        for tree, (start, stop) in enumerate(pairwise([*nodes.roots.tolist(), nodes.node_count])):
            sums["tree_start"] = tree
            sums["tree_stop"] = tree + 1
            sums["value_offset"] = -start * nodes.class_count
            yield sums, self._take_outputs(np.arange(start, stop)).ravel()

    def _take_outputs(self, nodes: Array) -> Array:
        """The path accounts for a naive Bayes leaf's prior, and its likelihood tables for the remainder."""
        outputs = self._nodes.take_outputs(nodes)
        if leaves := self._naive_bayes:
            priors = np.exp(log_softmax(leaves.log_priors[np.isin(leaves.nodes, nodes)]))
            fraction = self._nodes.uniform_fraction
            outputs[np.isin(nodes, leaves.nodes)] = priors * (1 - fraction) + fraction / priors.shape[1]
        return outputs


@jit_kernel
def _add_path_contributions(
    sums: Array,
    node_values: Array,
    leaves: Array,
    trees: Array,
    parent: Array,
    split_inputs: Array,
    baselines: Array,
    out: Array,
) -> None:
    """All rows take their first tree before any takes its second, so that a tree stays in the cache."""
    max_tree_count = 0
    for leaf_sum in sums:
        max_tree_count = max(max_tree_count, leaf_sum.tree_stop - leaf_sum.tree_start)
    for offset in range(max_tree_count):
        for row in range(len(sums)):
            leaf_sum = sums[row]
            if leaf_sum.tree_start + offset < leaf_sum.tree_stop:
                node = to_int64(leaves[row, trees[leaf_sum.tree_start + offset] - leaf_sum.first_tree])
                value = get_node_value(leaf_sum, node_values, node)
                while parent[node] >= 0:
                    node = parent[node]
                    child_value = value
                    value = get_node_value(leaf_sum, node_values, node)
                    out[row, split_inputs[node]] += child_value - value
                baselines[row] += value
