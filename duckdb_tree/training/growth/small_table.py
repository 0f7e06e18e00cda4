"""The loop of `TreeGrower` inside one kernel, for a table so small that a level's Python would outweigh its search.

It gives the same tree, from the same functions. Nodes are taken one at a time in breadth-first order, and the lists of
presorted features are partitioned as in SPRINT.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckdb_tree.model.tree import LEAF, Tree
from duckdb_tree.runtime.jit import FALSE, Array, jit_inline, jit_internal, jit_kernel, to_int64, to_uint64
from duckdb_tree.runtime.numba_internals import BoundKernel, call_bound_kernel
from duckdb_tree.runtime.sorting import MISSING_RANK, ROW_INDEX_MASK
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.growth.grower import (
    NODE_DTYPE,
    NodeBatch,
    TreeGrower,
    initialize_children,
    initialize_roots,
    mark_splittable,
    narrow_bounds,
)
from duckdb_tree.training.growth.histogram_splitter import HistogramSplitter
from duckdb_tree.training.growth.node_statistics import (
    Moments,
    compute_node_moments,
    count_node_statistics,
    describe_targets,
    fill_node_statistics,
)
from duckdb_tree.training.growth.partition import PartitionColumns, partition_rows
from duckdb_tree.training.growth.presorted_splitter import AttributeList, AttributeListScratch, ListSearch, search_list
from duckdb_tree.training.growth.tree_builder import arrange_nodes, compute_value_arrays
from duckdb_tree.training.objective.target import RowStatistics, Target, accumulate_node_sums, accumulate_row
from duckdb_tree.training.splitting.gain import NO_GAIN, create_search_node, find_best_candidate
from duckdb_tree.training.splitting.monotone import constrain_node, get_direction
from duckdb_tree.training.splitting.types import SPLIT_INFO_DTYPE, Constraint, SplitBatch

MAX_SMALL_CELLS = 1 << 16  # rows times features and statistics; from about here on, threads gain more
_MIN_CANDIDATE_COUNT = 256  # that are evaluated together, to share the fixed cost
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


class _Lists(NamedTuple):
    keys: Array  # int64 (2, list_count, max_sample_size): those of the nodes at even depths, and at odd ones
    terms: Array  # int64 (stored_count, row_count): what each row adds to each statistic
    goes_left: Array  # uint8 (row_count,)
    has_ties: Array  # bool (list_count,): whether two of the current tree's rows have the same value
    candidate_sums: Array  # as in SplitScratch, for whole lists of a node
    candidate_stops: Array  # int64 (list_count,): where each list's candidates end
    scratch: AttributeListScratch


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
    sums, left_sums = np.empty((2, capacity, statistic_count), np.int64)
    left_categories = np.empty(len(sample_rows) * splitter.max_category_count, np.uint16)
    splits = SplitBatch(np.zeros(capacity, SPLIT_INFO_DTYPE), left_sums, left_categories)
    node_statistics = np.empty((capacity, count_node_statistics(target) * target.has_quantized_values), np.int64)
    out = _Outputs(node_statistics, Moments(*np.empty((2, capacity))))

    features = (splitter.feature_layout["presorted_index"] >= 0).nonzero()[0]
    values = dataset.presorted_values
    search = ListSearch(features, values, nodes, sums, layout, grower.parameters, grower.directions, splits)
    keys = np.empty((len(features), len(sample_rows) + 1), np.int64)
    samples = _Samples(sample_rows, offsets, keys, describe_targets(targets), category_counts)
    _distribute_keys(sort_keys, samples, np.full(dataset.row_count, len(targets), np.uint32), np.empty_like(offsets))
    columns = PartitionColumns.from_dataset(dataset, splitter.feature_layout)
    rows = _Rows(dataset.row_statistics, columns, *np.empty((2, max_size), np.uint32))
    lists = _Lists(
        keys=np.empty((2, len(features), max_size), np.int64),
        terms=np.zeros((layout.stored_count, dataset.row_count), np.int64),
        goes_left=np.empty(dataset.row_count, np.uint8),
        has_ties=np.empty(len(features), np.bool_),
        candidate_sums=np.empty((statistic_count + 1, _MIN_CANDIDATE_COUNT + max_size)),
        candidate_stops=np.empty(len(features), np.int64),
        scratch=AttributeListScratch.allocate_buffers(splitter),
    )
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
            own_tree = tree_by_row[to_uint64(key & ROW_INDEX_MASK)]
            out[to_uint64(cursors[own_tree])] = key
            cursors[own_tree] += own_tree < tree_count


@jit_kernel
def _grow_trees(
    search: ListSearch,
    search_bins: BoundKernel,
    samples: _Samples,
    rows: _Rows,
    lists: _Lists,
    max_depth: int,
    out: _Outputs,
) -> tuple[int, int]:
    """Fill the arrays of `search` and `out`. Return the numbers of nodes and of left categories."""
    nodes = search.nodes
    sums = search.node_sums
    layout = search.layout
    splits = search.splits
    index = node_count = level_stop = depth = category_count = tree = 0
    while index < node_count or tree < len(samples.scales):
        if index == node_count:
            _start_tree(samples, tree, rows, lists, nodes[index : index + 1], sums[index : index + 1])
            tree = tree + 1
            node_count = index + 1
            level_stop = index + 1
            depth = 0
        elif index == level_stop:
            level_stop = node_count
            depth = depth + 1
        node = nodes[index]
        split = splits.best_splits[index]
        scales = samples.scales[tree - 1]
        own = _select_node(search, index)
        if not depth:
            mark_splittable(own.nodes, own.node_sums, layout, search.parameters.min_leaf_rows, max_depth > 0)
        split.penalized_gain = -np.inf
        split.category_offset = category_count
        node_rows = rows.partition[node.start : node.start + node.row_count]
        if out.node_statistics.shape[1]:
            fill_node_statistics(scales, rows.statistics, node_rows, sums[index], out.node_statistics[index])
        if layout.is_regression:
            mean, variance = compute_node_moments(scales, sums[index], out.node_statistics[index])
            out.moments.mean[index] = mean
            out.moments.variance[index] = variance
            node.is_splittable &= variance > 0
            split.sum_squared_error = variance / scales.scale / scales.scale * sums[index, layout.weight_index]
        if node.is_splittable:
            if search_bins.address:
                call_bound_kernel(search_bins, index, index + 1)
            _search_lists(own, lists.keys[depth % 2], rows.statistics, lists)
        if split.kind != LEAF:
            children = nodes[node_count : node_count + 2]
            child_sums = sums[node_count : node_count + 2]
            best_splits, left_sums, left_categories = own.splits
            initialize_children(own.nodes, own.node_sums, best_splits, left_sums, children, child_sums)
            if len(search.directions):
                narrow_bounds(best_splits, search.directions, layout, child_sums, children)
            mark_splittable(children, child_sums, layout, search.parameters.min_leaf_rows, depth + 1 < max_depth)
            children[0].parent = children[1].parent = index
            cursors = to_int64(0), children[0].row_count, to_int64(1)
            partition_rows(node_rows, split, left_categories, rows.columns, rows.scratch, cursors)
            for position in range(len(node_rows)):
                node_rows[position] = rows.scratch[position]
                lists.goes_left[node_rows[position]] = position < children[0].row_count
            if children[0].is_splittable or children[1].is_splittable:
                _partition_lists(lists, depth % 2, node.start, children[1].start, node.start + node.row_count)
            node_count = node_count + 2
            category_count = category_count + split.category_count
        index += 1
    return node_count, category_count


@jit_inline
def _start_tree(samples: _Samples, tree: int, rows: _Rows, lists: _Lists, root: Array, root_sums: Array) -> None:
    start = samples.offsets[tree]
    stop = samples.offsets[tree + 1]
    statistics = rows.statistics
    for position in range(stop - start):
        row = rows.partition[position] = samples.rows[start + position]
        accumulate_row(statistics.quantized_values, row, statistics.labels[row], lists.terms, row)
    for list_index in range(len(samples.keys)):
        source = samples.keys[list_index, start:stop]
        keys = lists.keys[0, list_index]
        previous_rank = MISSING_RANK
        lists.has_ties[list_index] = False
        for position in range(len(source)):
            keys[position], rank = source[position], source[position] >> 32
            if rank == previous_rank and rank != MISSING_RANK:
                lists.has_ties[list_index] = True
            previous_rank = rank
    for feature in range(len(rows.columns.feature_layout)):
        rows.columns.feature_layout[feature].category_count = samples.category_counts[tree, feature]
    for statistic in range(root_sums.shape[1]):
        root_sums[0, statistic] = 0
    accumulate_node_sums(statistics, rows.partition[: stop - start], root_sums[0])
    initialize_roots(root, root_sums, to_int64(0), tree)  # no seed is read, since all features are searched


@jit_inline
def _select_node(search: ListSearch, index: int) -> ListSearch:
    features, values, nodes, sums, layout, parameters, directions, (best_splits, left_sums, left_categories) = search
    splits = SplitBatch(best_splits[index : index + 1], left_sums[index : index + 1], left_categories)
    return ListSearch(
        features, values, nodes[index : index + 1], sums[index : index + 1], layout, parameters, directions, splits
    )


@jit_inline
def _search_lists(search: ListSearch, keys: Array, statistics: RowStatistics, lists: _Lists) -> None:
    """Search one node's lists that have missing values and, of the others, only the first with the greatest gain.

    To find that one, the candidates of consecutive lists are evaluated together.
    """
    node = search.nodes[0]
    buffer = lists.scratch.split_scratch.active_statistics
    stops = lists.candidate_stops
    search_node = create_search_node(search.node_sums[0], search.layout, search.parameters, buffer)
    # Without constraints, the best threshold lies between rows of different classes (Fayyad and Irani, 1992).
    is_convex = not (
        statistics.quantized_values.shape[1] or len(search.directions) or search.parameters.min_leaf_rows > 1
    )
    best_gain = NO_GAIN
    best_list = -1
    first_list = 0
    count = 0
    for list_index in range(len(keys)):
        node_keys = keys[list_index, node.start : node.start + node.row_count]
        if node_keys[-1] >> 32 == MISSING_RANK:
            _search_list(search, keys, list_index, statistics, lists.scratch)
        else:
            by_class = is_convex and not lists.has_ties[list_index]
            count = _append_candidates(
                node_keys, search_node.active_statistics, statistics.labels, by_class, lists, count
            )
        stops[list_index] = count
        if count >= _MIN_CANDIDATE_COUNT or len(search.directions) or list_index == len(keys) - 1:
            constraint = Constraint(
                get_direction(search.directions, search.features[list_index]), node.lower, node.upper
            )
            gain, position = find_best_candidate(
                lists.candidate_sums, count, constrain_node(search_node, constraint, 0), FALSE
            )
            if gain > best_gain:
                best_gain = gain
                best_list = first_list
                while stops[best_list] <= position:
                    best_list += 1
            first_list = list_index + 1
            count = 0
    if best_list >= 0:
        _search_list(search, keys, best_list, statistics, lists.scratch)


@jit_inline
def _append_candidates(keys: Array, statistics: Array, labels: Array, by_class: bool, lists: _Lists, start: int) -> int:
    """Write the left sums at each change of the rank, or `by_class` of the label, from `start` on. Return their end."""
    count = to_uint64(start)
    for index in range(0, len(statistics), 2):  # two at a time, which is all that most targets have
        first = statistics[index]
        second = statistics[min(index + 1, len(statistics) - 1)]
        first_terms = lists.terms[first]
        second_terms = lists.terms[second]
        first_total = 0
        second_total = 0
        first_sums = lists.candidate_sums[first]
        second_sums = lists.candidate_sums[second]
        count = to_uint64(start)
        previous = to_int64(labels[keys[0] & ROW_INDEX_MASK]) if by_class else keys[0] >> 32
        for position in range(len(keys)):
            row = to_uint64(keys[position] & ROW_INDEX_MASK)
            current = to_int64(labels[row]) if by_class else keys[position] >> 32
            first_sums[count] = first_total
            second_sums[count] = second_total
            count = count + to_uint64(current != previous)
            previous = current
            first_total = first_total + first_terms[row]
            second_total = second_total + second_terms[row]
    return to_int64(count)


@jit_internal
def _search_list(
    search: ListSearch, keys: Array, list_index: int, statistics: RowStatistics, scratch: AttributeListScratch
) -> None:
    node = search.nodes[0]
    _, labels, quantized_values = scratch.entries
    for position in range(node.start, node.start + node.row_count):
        row = keys[list_index, position] & ROW_INDEX_MASK
        labels[position] = statistics.labels[row]
        for column in range(quantized_values.shape[1]):
            quantized_values[position, column] = statistics.quantized_values[row, column]
    search_list(AttributeList(keys[list_index], labels, quantized_values), list_index, search, scratch, None)


@jit_inline
def _partition_lists(lists: _Lists, parity: int, start: int, boundary: int, stop: int) -> None:
    for list_index in range(lists.keys.shape[1]):
        out = lists.keys[1 - parity, list_index]
        left = start
        right = boundary
        for key in lists.keys[parity, list_index, start:stop]:
            goes_left = to_int64(lists.goes_left[to_uint64(key & ROW_INDEX_MASK)])
            out[to_uint64(right ^ ((left ^ right) & -goes_left))] = key
            left = left + goes_left
            right = right + 1 - goes_left
