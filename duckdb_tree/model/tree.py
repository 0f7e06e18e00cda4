"""The one tree structure: the nodes of one or more trees as parallel arrays."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.model.class_statistics import ClassStatistics
from duckdb_tree.model.smoothing import (
    ClassFrequencies,
    compute_uniform_fraction,
    fill_all_probabilities,
    fill_node_probabilities,
    smooth_means,
)
from duckdb_tree.runtime.arrays import concatenate_ranges, create_list_array, to_numpy
from duckdb_tree.runtime.heap import release_free_memory
from duckdb_tree.runtime.jit import Array

# The values of `Tree.split_kind`. THRESHOLD sends `value <= threshold` to the first child, and IS_MISSING every
# non-missing value. CATEGORICAL sends each category to the child that lists it, and any other to the last child.
LEAF, THRESHOLD, CATEGORICAL, IS_MISSING = range(4)
_MAX_DENSE_CELLS = 1 << 24
_SCALAR_FIELDS = ("smoothing", "has_stored_probabilities")


@dataclass(frozen=True, kw_only=True)
class Tree:
    """Nodes are stored tree by tree in breadth-first order, so a node's children are adjacent and follow it.

    Every array has `node_count` rows. Only a CATEGORICAL split can have more than two children.
    """

    parent: Array  # int32: -1 at a root
    depth: Array  # int32: 0 at a root

    # The split of the node itself.
    split_kind: Array  # int8
    feature: Array  # int32: index into `Model.features`; -1 at a leaf
    threshold: Array  # float64: NaN unless the split is THRESHOLD
    saw_missing: Array  # bool: whether a training row at the split had a missing value

    # The branch that leads to the node from its parent.
    takes_missing: Array  # bool: true for exactly one child of each split
    # list<int32>: indices into `Model.categories[feature]` for a child of a CATEGORICAL split, and NULL elsewhere.
    # The last child's list is never used for routing: it is NULL, or its training rows' categories for its condition.
    categories: pa.ListArray

    # The node's training rows and its output. A boosted tree has no classes, and boosting.py defines its fields.
    row_count: Array  # int64
    weight: Array  # float64
    impurity: Array  # float64: Gini impurity, entropy in bits, or variance
    class_statistics: ClassStatistics
    value: Array  # float64: the prediction of a regression tree; see also `has_stored_probabilities`
    predicted_class: Array  # uint16: the most probable class; not read for regression
    smoothing: float = 0.0  # see smoothing.py; `value` and `predicted_class` already reflect it
    # Whether `value` is the probability of the second of two classes, which monotone constraints have adjusted.
    has_stored_probabilities: bool = False

    @property
    def node_count(self) -> int:
        return len(self.parent)

    @property
    def class_count(self) -> int:
        return self.class_statistics.class_count

    @functools.cached_property
    def roots(self) -> Array:
        """int64 (tree_count,): the index of each tree's root."""
        return (self.parent < 0).nonzero()[0]

    @functools.cached_property
    def tree_index(self) -> Array:
        """int32 (node_count,): the index of each node's tree."""
        return (self.parent < 0).cumsum(dtype=np.int32) - 1

    @functools.cached_property
    def child_count(self) -> Array:
        """int32 (node_count,)."""
        return np.bincount(self.parent + 1, minlength=self.node_count + 1)[1:].astype(np.int32)

    @functools.cached_property
    def first_child(self) -> Array:
        """int32 (node_count,): 0 at a leaf."""
        # Before a node's first child come the children of all earlier nodes, and the roots up to its own tree's.
        preceding_count = (self.child_count + (self.parent < 0)).cumsum(dtype=np.int32) - self.child_count
        return preceding_count * (self.child_count > 0)

    @functools.cached_property
    def missing_child(self) -> Array:
        """int32 (node_count,): the child that receives missing values; 0 at a leaf."""
        missing_child = np.zeros(self.node_count, np.int32)
        children = self.takes_missing.nonzero()[0]
        missing_child[self.parent[children]] = children
        return missing_child

    @functools.cached_property
    def is_last_child(self) -> Array:
        """bool (node_count,): false at a root."""
        return (self.parent >= 0) & (self.parent != np.append(self.parent[1:], np.int32(-1)))

    @property
    def uniform_fraction(self) -> float:
        """The weight of the uniform distribution in the probabilities of the first tree."""
        return compute_uniform_fraction(self.row_count.item(0), self.smoothing)

    @property
    def has_dense_outputs(self) -> bool:
        """Whether `outputs` is small, either absolutely or relative to the class statistics."""
        return self.node_count * self.class_count <= max(_MAX_DENSE_CELLS, 8 * len(self.class_statistics.counts))

    @functools.cached_property
    def outputs(self) -> Array:
        """float64 (node_count, max(class_count, 1)), C-contiguous: the smoothed probabilities, or `value`."""
        if not self.class_count:
            return self.value[:, None].copy()
        if self.has_stored_probabilities:
            return np.column_stack([1 - self.value, self.value])
        probabilities = np.empty((self.node_count, self.class_count))
        fill_all_probabilities(self.compute_class_frequencies(), probabilities)
        return probabilities

    @functools.cached_property
    def class_frequencies(self) -> ClassFrequencies:
        """What the probabilities are computed from on demand, unless the tree `has_dense_outputs`."""
        return self.compute_class_frequencies()

    def compute_class_frequencies(self) -> ClassFrequencies:
        statistics = self.class_statistics
        entries = statistics.offsets, statistics.class_indices, statistics.compute_frequencies()
        return ClassFrequencies(self.parent, self.row_count, *entries, float(self.smoothing))

    def take_outputs(self, nodes: Array) -> Array:
        """Return `outputs[nodes]`, without computing `outputs` if it is large."""
        if self.has_dense_outputs:
            return self.outputs.take(nodes, axis=0)
        probabilities = np.empty((len(nodes), self.class_count))
        fill_node_probabilities(self.class_frequencies, nodes.astype(np.int64), probabilities)
        return probabilities

    def take_frequencies(self, nodes: Any) -> Array:
        """Return float64 (len(nodes), class_count): each class's fraction of the training weight, unsmoothed."""
        statistics = self.class_statistics[nodes]
        return statistics.to_dense(statistics.compute_frequencies())

    def iter_output_blocks(self) -> Iterator[tuple[slice, Array]]:
        """Yield a classifier's `outputs` for one range of nodes after another."""
        nodes = np.arange(self.node_count)
        for block in self.class_statistics.split_into_blocks():
            yield block, self.outputs[block] if self.has_dense_outputs else self.take_outputs(nodes[block])

    def apply_smoothing(self, smoothing: float, *, update_classes: bool = True) -> Tree:
        """Return a smoothed copy of an unsmoothed tree. Without `update_classes`, `predicted_class` is stale."""
        tree = replace(self, smoothing=smoothing)
        if not smoothing or (self.class_count and not update_classes):
            return tree
        if self.class_count:
            classes = [block.argmax(axis=1).astype(np.uint16) for _, block in tree.iter_output_blocks()]
            return replace(tree, predicted_class=np.concatenate(classes))
        value = np.empty(self.node_count)
        smooth_means(self.parent, self.row_count, self.value, float(smoothing), value)
        return replace(tree, value=value)

    def get_children(self, node: int) -> range:
        first_child = self.first_child.item(node)
        return range(first_child, first_child + self.child_count.item(node))

    def iter_preorder(self, root: int) -> Iterator[int]:
        """Yield `root` and its descendants in depth-first preorder."""
        stack = [root]
        while stack:
            node = stack.pop()
            yield node
            stack += reversed(self.get_children(node))

    def take_category_lists(self, children: Array, use_siblings: Array) -> pa.ListArray:
        """Return each child's `categories` or, where bool `use_siblings` is true, those of all its earlier siblings."""
        offsets = to_numpy(self.categories.offsets)
        starts = offsets[np.where(use_siblings, self.first_child[self.parent[children]], children)]
        lengths = offsets[children + ~use_siblings] - starts
        return create_list_array(self.categories.values.take(concatenate_ranges(starts, lengths)), lengths)

    def prune_splits(self, is_internal: Array) -> Tree:
        """Keep the splits where the bool (node_count,) mask is true. It must be true for their ancestors too."""
        retained_nodes, parent = find_subtree(self.parent, is_internal)
        arrays = take_nodes(self._get_arrays(), retained_nodes)
        is_leaf = ~is_internal[retained_nodes]
        for name, leaf_value in (("split_kind", LEAF), ("feature", -1), ("threshold", np.nan), ("saw_missing", False)):
            arrays[name][is_leaf] = leaf_value
        arrays["parent"] = parent
        return replace(self, **arrays)

    def slice_nodes(self, start: int, stop: int) -> Tree:
        """Return a view of the trees in the node range [start, stop), which must not divide a tree."""
        arrays = {name: array[start:stop] for name, array in self._get_arrays().items()}
        return replace(self, **arrays | {"parent": np.maximum(arrays["parent"] - start, -1)})

    def split_trees(self) -> list[Tree]:
        """Return a view of each tree."""
        if len(self.roots) == 1:
            return [self]
        return [self.slice_nodes(*bounds) for bounds in pairwise([*self.roots.tolist(), self.node_count])]

    def _get_arrays(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name not in _SCALAR_FIELDS}


def concatenate_trees(trees: Sequence[Tree]) -> Tree:
    """The trees must have the same `smoothing`."""
    if len(trees) == 1:
        return trees[0]
    arrays = concatenate_nodes([tree._get_arrays() for tree in trees])
    node_counts = np.array([tree.node_count for tree in trees], np.int32)
    arrays["parent"] += (node_counts.cumsum(dtype=np.int32) - node_counts).repeat(node_counts) * (arrays["parent"] >= 0)
    return replace(trees[0], **arrays)


def concatenate_nodes(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Concatenate dictionaries of per-node arrays. They are emptied key by key, which frees the arrays early."""
    arrays = {}
    for name, first in list(parts[0].items()):
        concatenate: Any = np.concatenate if isinstance(first, np.ndarray) else pa.concat_arrays
        if isinstance(first, ClassStatistics):
            concatenate = ClassStatistics.concatenate_nodes
        arrays[name] = concatenate([part.pop(name) for part in parts]) if len(parts) > 1 else first
        release_free_memory(len(arrays[name]) if isinstance(first, np.ndarray) else 0)
    return arrays


def take_nodes(arrays: dict[str, Any], nodes: Array) -> dict[str, Any]:
    """Select nodes from a dictionary of per-node arrays, in place, which frees the arrays early."""
    for name, array in arrays.items():
        arrays[name] = array[nodes] if isinstance(array, ClassStatistics) else array.take(nodes)
    return arrays


def find_subtree(parent: Array, is_internal: Array) -> tuple[Array, Array]:
    """Return the int64 roots and children of internal nodes, and each one's parent as an int32 index among them."""
    is_retained = is_internal[parent] | (parent < 0)
    retained_nodes = is_retained.nonzero()[0]
    parents = parent[retained_nodes]
    return retained_nodes, np.where(parents < 0, -1, is_retained.cumsum(dtype=np.int32)[parents] - 1)
