"""Replaces a tree's counts of observations with those of the source rows that they represent."""

from dataclasses import replace

import numpy as np

from duckdb_tree.model.tree import Tree
from duckdb_tree.runtime.jit import Array, jit_kernel
from duckdb_tree.training.dataset import BinnedDataset


def count_source_rows(tree: Tree, dataset: BinnedDataset, rows: Array, leaves: Array) -> Array:
    """Return int64 (node_count, max(class_count, 1)), for the uint32 observations `rows` and their uint32 `leaves`."""
    counts = np.zeros((tree.node_count, max(tree.class_count, 1)), np.int64)
    _count_source_rows(tree.parent, rows, leaves, dataset.row_statistics.labels, dataset.source_row_counts, counts)
    return counts


def replace_row_counts(tree: Tree, counts: Array) -> Tree:
    """`counts` is the sum of `count_source_rows` over all partitions."""
    statistics = tree.class_statistics
    nodes = np.arange(tree.node_count).repeat(np.diff(statistics.offsets))
    statistics = replace(statistics, counts=counts[nodes, statistics.class_indices])
    return replace(tree, row_count=counts.sum(axis=1), class_statistics=statistics)


@jit_kernel
def _count_source_rows(
    parent: Array, rows: Array, leaves: Array, labels: Array, source_row_counts: Array, out: Array
) -> None:
    for index in range(len(rows)):
        out[leaves[index], labels[rows[index]]] += source_row_counts[rows[index]]
    for node in range(len(parent) - 1, 0, -1):
        for label in range(out.shape[1]):
            out[parent[node], label] += out[node, label]
