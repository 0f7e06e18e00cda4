"""The loop of `TreeGrower` inside one kernel, for a table so small that a level's Python would outweigh its search.

It gives the same tree, from the same functions. Nodes are taken one at a time in breadth-first order. It saves 45% of
the CPU time of `train_tree` on 1,000 rows × 23.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckdb_tree.model.tree import LEAF, Tree
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_kernel, to_int64, to_uint64
from duckdb_tree.runtime.numba_internals import BoundKernel, call_bound_kernel
from duckdb_tree.runtime.sorting import ROW_INDEX_MASK
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.growth.grower import (
    NODE_DTYPE,
    NodeBatch,
    TreeGrower,
    initialize_children,
    initialize_roots,
    mark_splittable,
)
from duckdb_tree.training.growth.histogram_splitter import HistogramSplitter
from duckdb_tree.training.growth.node_statistics import (
    Moments,
    compute_node_moments,
    count_node_statistics,
    describe_targets,
    fill_node_statistics,
)
from duckdb_tree.training.growth.partition import Cursors, PartitionColumns, partition_rows
from duckdb_tree.training.growth.presorted_splitter import ListSearch
from duckdb_tree.training.growth.small_lists import SmallLists, initialize_list, partition_lists, search_node_lists
from duckdb_tree.training.growth.tree_builder import arrange_nodes, compute_value_arrays
from duckdb_tree.training.objective.target import RowStatistics, Target, accumulate_node_sums, accumulate_row
from duckdb_tree.training.splitting.types import SPLIT_INFO_DTYPE, SplitBatch

MAX_SMALL_CELLS = 1 << 16  # rows times features and statistics; from about here on, threads gain more
_MAX_CATEGORY_CELLS = 1 << 20  # rows times the categories of a feature


class _Samples(NamedTuple):
    """The rows of each tree, and what depends on them."""

    rows: Array  # uint32, tree by tree
    offsets: Array  # int64 (tree_count + 1,)
    keys: Array  # int64 (list_count, len(rows) + 1): the sort keys, tree by tree
    scales: Array  # (tree_count,), from `describe_targets`
    category_counts: Array  # int64 (tree_count, feature_count)


class _Rows(NamedTuple):
    statistics: RowStatistics
    columns: PartitionColumns
    partition: Array  # uint32 (max_sample_size,): the rows of the current tree
    scratch: Array  # uint32 (max_sample_size,)


class _Outputs(NamedTuple):
    node_statistics: Array  # int64 (node_count, statistic count), as in node_statistics.py
    moments: Moments


def is_small_table(dataset: BinnedDataset) -> bool:
    assert dataset.target
    category_count = max((len(binning.categories) for binning in dataset.binnings), default=0)
    cell_count = dataset.row_count * (len(dataset.binnings) + dataset.target.statistic_count)
    return cell_count <= MAX_SMALL_CELLS and dataset.row_count * category_count <= _MAX_CATEGORY_CELLS


def grow_small_tree(grower: TreeGrower, splitter: HistogramSplitter, sort_keys: Array) -> Tree:
    """Grow a tree on the rows of the splitter's partition."""
    assert splitter.dataset.target
    targets = [splitter.dataset.target]
    rows = splitter.get_partition(0)
    category_counts = splitter.feature_layout["category_count"][None].copy()
    offsets = np.array([0, len(rows)])
    return grow_small_trees(grower, splitter, sort_keys, rows, offsets, targets, category_counts)


def grow_small_trees(
    grower: TreeGrower,
    splitter: HistogramSplitter,
    sort_keys: Array,
    sample_rows: Array,
    offsets: Array,
    targets: Sequence[Target],
    category_counts: Array,
) -> Tree:
    """Grow a tree on each range of uint32 `sample_rows`, in which no row occurs twice. `sort_keys` is only read.

    Each tree has its own scales in `targets`, and its own `category_count` of each feature, which is written to the
    splitter's `feature_layout`.
    """
    dataset = splitter.dataset
    layout = splitter.layout
    target = targets[0]
    capacity = 2 * len(sample_rows)
    max_size = np.diff(offsets).max()
    statistic_count = target.statistic_count
    nodes = np.empty(capacity, NODE_DTYPE)
    sums = np.empty((capacity, statistic_count), np.int64)
    left_sums = np.empty_like(sums)
    left_categories = np.empty(len(sample_rows) * splitter.max_category_count, np.uint16)
    splits = SplitBatch(np.zeros(capacity, SPLIT_INFO_DTYPE), left_sums, left_categories)
    node_statistic_count = count_node_statistics(target) if target.has_quantized_values else 0
    node_statistics = np.empty((capacity, node_statistic_count), np.int64)
    out = _Outputs(node_statistics, Moments(np.empty(capacity), np.empty(capacity)))

    features = (splitter.feature_layout["presorted_index"] >= 0).nonzero()[0]
    values = dataset.presorted_values
    search = ListSearch(features, values, nodes, sums, layout, grower.parameters, grower.directions, splits)
    keys = np.empty((len(features), len(sample_rows) + 1), np.int64)
    samples = _Samples(sample_rows, offsets, keys, describe_targets(targets), category_counts)
    _distribute_keys(sort_keys, samples, np.full(dataset.row_count, len(targets), np.uint32), np.empty_like(offsets))
    columns = PartitionColumns.from_dataset(dataset, splitter.feature_layout)
    rows = _Rows(dataset.row_statistics, columns, np.empty(max_size, np.uint32), np.empty(max_size, np.uint32))
    lists = SmallLists.allocate_buffers(splitter, len(features), max_size)
    batch = NodeBatch(grower.parameters, grower.directions, 0, nodes, sums)
    search_bins = splitter.bind_search(batch, splits, rows.partition)
    count, category_count = _grow_trees(search, search_bins, samples, rows, lists, grower.max_depth, out)

    # The nodes are in the order of `Tree` already.
    parents = nodes["parent"][:count]
    best_splits = splits.best_splits[:count]
    _, split_arrays = arrange_nodes(parents, best_splits, left_categories[:category_count], dataset.binnings)
    moments = Moments(*(array[:count].copy() for array in out.moments))
    is_entropy = grower.parameters.is_entropy
    value_arrays = compute_value_arrays(target, sums[:count], node_statistics[:count], is_entropy, moments)
    return Tree(**split_arrays, **value_arrays)


@jit_kernel
def _distribute_keys(sort_keys: Array, samples: _Samples, tree_by_row: Array, cursors: Array) -> None:
    """Fill `samples.keys`. `tree_by_row` is filled with the tree count, and those rows overwrite the extra last key."""
    tree_count = len(samples.offsets) - 1
    for tree in range(tree_count):
        for row in samples.rows[samples.offsets[tree] : samples.offsets[tree + 1]]:
            tree_by_row[row] = tree
    for list_index in range(len(sort_keys)):
        for tree in range(tree_count + 1):
            cursors[tree] = samples.offsets[tree]
        out = samples.keys[list_index]
        for key in sort_keys[list_index]:
            row_tree = tree_by_row[to_uint64(key & ROW_INDEX_MASK)]
            out[to_uint64(cursors[row_tree])] = key
            cursors[row_tree] += row_tree < tree_count  # without a branch, which would be mispredicted


@jit_kernel
def _grow_trees(
    search: ListSearch,
    search_bins: BoundKernel,
    samples: _Samples,
    rows: _Rows,
    lists: SmallLists,
    max_depth: int,
    out: _Outputs,
) -> tuple[int, int]:
    """Fill the arrays of `search` and `out`. Return the numbers of nodes and of left categories."""
    nodes = search.nodes
    sums = search.node_sums
    node_count = 0
    category_count = 0
    for tree in range(len(samples.scales)):
        index = node_count
        _start_tree(samples, tree, rows, lists, nodes[index : index + 1], sums[index : index + 1])
        node_count += 1
        level_stop = node_count
        depth = 0
        while index < node_count:
            if index == level_stop:
                level_stop = node_count
                depth += 1
            node = nodes[index]
            split = search.splits.best_splits[index]
            node_search = _select_node(search, index)
            if not depth:
                min_leaf_rows = search.parameters.min_leaf_rows
                mark_splittable(node_search.nodes, node_search.node_sums, search.layout, min_leaf_rows, max_depth > 0)
            split.penalized_gain = -np.inf
            split.category_offset = category_count
            _describe_node(search, index, samples.scales[tree], rows, out)
            if node.is_splittable:
                if search_bins.address:
                    call_bound_kernel(search_bins, index, index + 1)
                search_node_lists(node_search, lists.keys[depth % 2], rows.statistics, lists)
            if split.kind != LEAF:
                children = nodes[node_count : node_count + 2]
                child_sums = sums[node_count : node_count + 2]
                _apply_split(node_search, depth, max_depth, rows, lists, children, child_sums)
                for child in children:
                    child.parent = index
                node_count += 2
                category_count += split.category_count
            index += 1
    return node_count, category_count


@jit_inline
def _describe_node(search: ListSearch, index: int, scales: Record, rows: _Rows, out: _Outputs) -> None:
    """Fill the node's entries of `out`. For regression, a node without variance becomes unsplittable."""
    node = search.nodes[index]
    sums = search.node_sums[index]
    if out.node_statistics.shape[1]:
        node_rows = rows.partition[node.start : node.start + node.row_count]
        fill_node_statistics(scales, rows.statistics, node_rows, sums, out.node_statistics[index])
    if search.layout.is_regression:
        mean, variance = compute_node_moments(scales, sums, out.node_statistics[index])
        out.moments.mean[index] = mean
        out.moments.variance[index] = variance
        node.is_splittable &= variance > 0
        weight = sums[search.layout.weight_index]
        search.splits.best_splits[index].sum_squared_error = variance / scales.scale / scales.scale * weight


@jit_inline
def _apply_split(
    search: ListSearch, depth: int, max_depth: int, rows: _Rows, lists: SmallLists, children: Array, child_sums: Array
) -> None:
    """Initialize the two `children` of the one node of `search`, and partition its rows and lists between them."""
    node = search.nodes[0]
    splits = search.splits
    initialize_children(search.nodes, search.node_sums, splits.best_splits, splits.left_sums, children, child_sums)
    mark_splittable(children, child_sums, search.layout, search.parameters.min_leaf_rows, depth + 1 < max_depth)
    node_rows = rows.partition[node.start : node.start + node.row_count]
    left_row_count = children[0].row_count
    cursors = Cursors(to_int64(0), left_row_count, to_int64(1))
    partition_rows(node_rows, splits.best_splits[0], splits.left_categories, rows.columns, rows.scratch, cursors)
    for position in range(len(node_rows)):
        node_rows[position] = rows.scratch[position]
        lists.goes_left[node_rows[position]] = position < left_row_count
    if children[0].is_splittable or children[1].is_splittable:
        partition_lists(lists, depth % 2, node.start, children[1].start, node.start + node.row_count)


@jit_inline
def _start_tree(samples: _Samples, tree: int, rows: _Rows, lists: SmallLists, root: Array, root_sums: Array) -> None:
    start = samples.offsets[tree]
    stop = samples.offsets[tree + 1]
    statistics = rows.statistics
    for position in range(stop - start):
        row = samples.rows[start + position]
        rows.partition[position] = row
        accumulate_row(statistics.quantized_values, row, statistics.labels[row], lists.terms, row)
    for list_index in range(len(samples.keys)):
        initialize_list(lists, list_index, samples.keys[list_index, start:stop])
    for feature in range(len(rows.columns.feature_layout)):
        rows.columns.feature_layout[feature].category_count = samples.category_counts[tree, feature]
    for statistic in range(root_sums.shape[1]):
        root_sums[0, statistic] = 0
    accumulate_node_sums(statistics, rows.partition[: stop - start], root_sums[0])
    initialize_roots(root, root_sums, to_int64(0), tree)  # no seed is read, since all features are searched


@jit_inline
def _select_node(search: ListSearch, index: int) -> ListSearch:
    """Return the search of the one node at `index`."""
    stop = index + 1
    splits = search.splits
    return ListSearch(
        search.features,
        search.values,
        search.nodes[index:stop],
        search.node_sums[index:stop],
        search.layout,
        search.parameters,
        search.directions,
        SplitBatch(splits.best_splits[index:stop], splits.left_sums[index:stop], splits.left_categories),
    )
