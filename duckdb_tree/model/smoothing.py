"""Hierarchical shrinkage (Agarwal and others, 2022): a node's estimate, shrunk towards those of its ancestors.

The estimate is the root's mean plus each step down the path, times n / (n + smoothing), where n is the row count of the
step's parent. That factor falls along the path, so the result is a convex combination of the means on it. Probabilities
are also mixed with a uniform distribution worth up to one row, since a bootstrap sample can lack a class.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.limits import MAX_DEPTH
from duckdb_tree.runtime.intrinsics import allocate_stack, view_array
from duckdb_tree.runtime.jit import FALSE, TRUE, Array, jit_inline, jit_internal, jit_kernel

_PATH_BYTES = 8 * (MAX_DEPTH + 1)


class ClassFrequencies(NamedTuple):
    """The nonzero class frequencies of the nodes of a `Tree`, as compressed sparse rows."""

    parent: Array  # int32 (node_count,)
    row_count: Array  # int64 (node_count,)
    offsets: Array  # int32 (node_count + 1,)
    class_indices: Array  # uint16 (entry_count,)
    frequencies: Array  # float64 (entry_count,)
    smoothing: float


@jit_kernel
def smooth_means(parent: Array, row_count: Array, means: Array, smoothing: float, out: Array) -> None:
    for node in range(len(out)):
        out[node] = means[node]
        if parent[node] >= 0:
            step = means[node] - means[parent[node]]
            out[node] = out[parent[node]] + step * compute_step_factor(row_count[parent[node]], smoothing)


@jit_kernel
def fill_all_probabilities(tree: ClassFrequencies, out: Array) -> None:
    """Fill float64 (node_count, class_count) with the same bits as `fill_path_probabilities`, in linear time."""
    root_factor = 1.0
    for node in range(len(out)):  # first, the terms that a node and its ancestors pass on to its descendants
        if tree.parent[node] < 0:
            root_factor = _start_path(tree, node, out[node])
        else:
            _copy_values(out[tree.parent[node]], out[node])
        _add_frequencies(tree, node, root_factor, FALSE, out[node])
    stop = len(out)
    for root in range(len(out) - 1, -1, -1):
        if tree.parent[root] < 0:
            root_factor = _start_path(tree, root, out[root][:0])
            for node in range(stop - 1, root, -1):
                _copy_values(out[tree.parent[node]], out[node])
                _add_frequencies(tree, node, root_factor, TRUE, out[node])
            _add_frequencies(tree, root, _start_path(tree, root, out[root]), TRUE, out[root])
            stop = root


@jit_kernel
def fill_node_probabilities(tree: ClassFrequencies, nodes: Array, out: Array) -> None:
    for index in range(len(nodes)):
        fill_path_probabilities(tree, nodes[index], out[index])


@jit_internal
def fill_path_probabilities(tree: ClassFrequencies, node: int, out: Array) -> None:
    """Fill float64 (class_count,) with one node's probabilities, from the frequencies on its path."""
    path = view_array(np.int64, allocate_stack(_PATH_BYTES), MAX_DEPTH + 1)
    depth = 0
    path[0] = node
    while tree.parent[path[depth]] >= 0:
        path[depth + 1] = tree.parent[path[depth]]
        depth += 1
    root_factor = _start_path(tree, path[depth], out)
    for index in range(depth, -1, -1):
        _add_frequencies(tree, path[index], root_factor, index == 0, out)


@jit_inline
def compute_step_factor(row_count: int, smoothing: float) -> float:
    return row_count / (row_count + smoothing)


@jit_inline
def compute_uniform_fraction(root_row_count: int, smoothing: float) -> float:
    return min(smoothing, 1.0) / (root_row_count + 1)


@jit_inline
def _start_path(tree: ClassFrequencies, root: int, out: Array) -> float:
    """Set `out` to the uniform term, and return the fraction that is left for the frequencies."""
    uniform_fraction = compute_uniform_fraction(tree.row_count[root], tree.smoothing)
    for class_index in range(len(out)):
        out[class_index] = uniform_fraction / len(out)
    return 1 - uniform_fraction


@jit_inline
def _add_frequencies(tree: ClassFrequencies, node: int, root_factor: float, is_last: bool, out: Array) -> None:
    """A node's frequencies enter with the factor of the step to it, and leave with that of the step from it."""
    parent = tree.parent[node]
    factor = compute_step_factor(tree.row_count[parent], tree.smoothing) if parent >= 0 else 1.0
    if not is_last:
        factor -= compute_step_factor(tree.row_count[node], tree.smoothing)
    for entry in range(tree.offsets[node], tree.offsets[node + 1]):
        out[tree.class_indices[entry]] += root_factor * factor * tree.frequencies[entry]


@jit_inline
def _copy_values(source: Array, out: Array) -> None:
    for index in range(len(out)):
        out[index] = source[index]
