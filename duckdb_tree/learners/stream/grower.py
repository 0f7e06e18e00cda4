"""Learning a block of rows, with the same result as learning them one at a time.

Leaves are independent, so each consumes its rows of the block on any thread, until it requests a split. They compete
only for `max_leaves`, so the requested splits are then applied in the order of the rows that triggered them.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.stream import drift, naive_bayes
from duckdb_tree.learners.stream.bounds import should_split
from duckdb_tree.learners.stream.histograms import accumulate_row, reset_leaf_statistics
from duckdb_tree.learners.stream.parameters import MAX_STREAM_CATEGORIES, StreamParameters
from duckdb_tree.learners.stream.routing import goes_right, group_by_leaf, route_rows
from duckdb_tree.learners.stream.split_search import LeafScratch, rank_features
from duckdb_tree.learners.stream.state import (
    BIN_STRIDE,
    END_OF_STREAM,
    LOWER,
    UPPER,
    StreamMetadata,
    StreamTreeState,
    reserve_capacity,
)
from duckdb_tree.model.tree import CATEGORICAL, LEAF, THRESHOLD
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.intrinsics import get_address, prefetch_address
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, jit_kernel, to_int64
from duckdb_tree.runtime.scratch import ScratchPool
from duckdb_tree.training.growth.thresholds import PRECISION_DTYPE, choose_threshold, get_column_precision

_PREFETCH_DISTANCE = 6  # rows
_NO_REQUEST = -1
_NO_LEAVES = np.empty(0, np.int64)


class Block(NamedTuple):
    """A block of rows. A leaf's unconsumed rows are `partition[starts[leaf] : stops[leaf]]`."""

    rows: Array  # float64 (row, column), with the class last
    first_position: int  # in the stream
    partition: Array  # uint32 (row,)
    partition_scratch: Array  # uint32 (row,)
    starts: Array  # int64 (leaf,)
    stops: Array  # int64 (leaf,)
    request_rows: Array  # int64 (leaf,): the row at which the leaf requested a split, or _NO_REQUEST
    precisions: Array  # PRECISION_DTYPE (feature,)
    parameters: StreamParameters


class StreamTreeGrower:
    def __init__(self, metadata: StreamMetadata, state: StreamTreeState, context: ExecutionContext) -> None:
        self.state = state
        self._metadata = metadata
        self._context = context
        self._parameters = StreamParameters.from_options(metadata.options)
        self._precisions = np.array([get_column_precision(column) for column in metadata.features], PRECISION_DTYPE)
        self._scratch_pool = ScratchPool(lambda: LeafScratch.allocate_buffers(state))

    def learn_block(self, rows: Array, label_counts: Array) -> None:
        """Learn float64 (row_count, column_count) rows. `label_counts` is as in `reserve_capacity`."""
        state = reserve_capacity(self.state, self._metadata, self._estimate_max_leaf_count(len(rows)), label_counts)
        if state is not self.state:
            self.state = state
            self._scratch_pool = ScratchPool(lambda: LeafScratch.allocate_buffers(state))
        self._track_identifiers(rows)
        leaf_capacity = len(state.leaves)
        leaf_count = int(state.leaf_count[0])
        partition, row_leaves = np.empty((2, len(rows)), np.uint32)
        starts, stops, request_rows = np.zeros((3, leaf_capacity), np.int64)
        position = self._metadata.row_count
        precisions = self._precisions
        parameters = self._parameters
        block = Block(rows, position, partition, row_leaves, starts, stops, request_rows, precisions, parameters)

        def route_range(start: int, stop: int) -> None:
            route_rows(state.nodes, state.left_categories, rows[start:stop], row_leaves[start:stop])

        def grow_leaves(start: int, stop: int, pending: Array = _NO_LEAVES, pending_count: int = 0) -> None:
            with self._scratch_pool.borrow_item() as scratch:
                _grow_leaves(state, start, stop, pending, pending_count, block, scratch)

        self._context.parallel_map_ranges(route_range, len(rows), 16 * len(rows))
        group_by_leaf(row_leaves, partition, starts[:leaf_count], stops[:leaf_count])
        self._context.parallel_map_weighted(grow_leaves, (stops - starts)[:leaf_count] * 2 * rows.shape[1])
        pending = (request_rows[:leaf_count] != _NO_REQUEST).nonzero()[0]
        if len(pending):
            grow_leaves(0, 0, np.concatenate([pending, np.empty(leaf_capacity, np.int64)]), len(pending))
        self._metadata.row_count += len(rows)

    def _estimate_max_leaf_count(self, row_count: int) -> int:
        """Bound the leaf count after `row_count` more rows. Every leaf may be one row short of its next check."""
        leaf_count = int(self.state.leaf_count[0])
        max_split_count = min(row_count, leaf_count + row_count // self._parameters.check_every)
        return max(leaf_count, min(leaf_count + max_split_count, self._parameters.max_leaves))

    def _track_identifiers(self, rows: Array) -> None:
        """Exclude each feature that is named like an identifier until the first row that proves a repeated value.

        The state is only the range, so the proof is a value equal to a bound, or more rows than the range has integers.
        """
        ranges = self._metadata.identifier_ranges
        position = self._metadata.row_count
        if not ranges:
            return
        for feature, column in enumerate(self._metadata.features):
            if column.name in ranges:
                low, high = ranges.pop(column.name)
                values = rows[:, feature]
                lows = np.minimum.accumulate(np.r_[low, values])
                highs = np.maximum.accumulate(np.r_[high, values])
                is_unique = (highs - lows)[1:] >= position + np.arange(len(values))  # false for a missing value
                is_unique &= (values != lows[:-1]) & (values != highs[:-1])
                is_unique &= values == np.floor(values)
                if column.is_categorical:  # categories beyond the limit share an index, so they prove nothing
                    is_unique |= values == MAX_STREAM_CATEGORIES
                self.state.excluded_until_row[feature] = position + is_unique.argmin()
                if is_unique.all():
                    ranges[column.name] = float(lows[-1]), float(highs[-1])
                    self.state.excluded_until_row[feature] = END_OF_STREAM


@jit_kernel
def _grow_leaves(
    state: StreamTreeState, start: int, stop: int, pending: Array, count: int, block: Block, scratch: LeafScratch
) -> None:
    """Consume the rows of the leaves [start, stop), then split the first `count` leaves of `pending`.

    Callers need one step or the other, but two kernels would compile the shared code twice.
    """
    for leaf in range(start, stop):
        _consume_rows(state, leaf, block, scratch)
    _apply_pending_splits(state, pending, count, block, scratch)


@jit_internal
def _consume_rows(state: StreamTreeState, leaf: int, block: Block, scratch: LeafScratch) -> bool:
    """Learn a leaf's rows until it requests a split, and return whether it does."""
    record = state.leaves[leaf]
    parameters = block.parameters
    row_bytes = 8 * block.rows.shape[1]
    depth = state.nodes[record.node].depth
    may_split = state.leaf_count[0] < parameters.max_leaves and depth < parameters.max_depth
    next_check = (record.row_count // parameters.check_every + 1) * parameters.check_every if may_split else 0
    block.request_rows[leaf] = _NO_REQUEST
    for index in range(block.starts[leaf], block.stops[leaf]):
        prefetch_row = to_int64(block.partition[min(index + _PREFETCH_DISTANCE, len(block.partition) - 1)])
        for offset in range(0, min(row_bytes + 56, 512), 64):
            prefetch_address(get_address(block.rows) + row_bytes * prefetch_row + offset)
        row_index = to_int64(block.partition[index])
        row = block.rows[row_index]
        class_index = int(row[-1])
        if parameters.has_adaptive_leaves and naive_bayes.is_prequential_test_due(record.row_count, depth):
            naive_bayes.update_prequential_score(state, leaf, row, class_index, scratch)
        accumulate_row(state, leaf, row, class_index)
        state.rank_sums[leaf, class_index] += record.row_count
        record.row_count += 1

        is_selection_due = parameters.has_adaptive_leaves and naive_bayes.is_feature_selection_due(record.row_count)
        is_check_due = record.row_count == next_check
        if is_selection_due or is_check_due:
            best, second, class_count = rank_features(state, leaf, block.first_position + row_index, scratch)
            if is_selection_due:
                naive_bayes.select_features(state, leaf, scratch)
            if is_check_due:
                next_check += parameters.check_every
            if is_check_due and best >= 0 and should_split(parameters, scratch, best, second, class_count):
                block.starts[leaf] = index + 1
                block.request_rows[leaf] = row_index
                return True
    return False


@jit_inline
def _apply_pending_splits(
    state: StreamTreeState, pending: Array, count: int, block: Block, scratch: LeafScratch
) -> None:
    while count:
        earliest = 0
        for index in range(count):
            if block.request_rows[pending[index]] < block.request_rows[pending[earliest]]:
                earliest = index
        count -= 1
        leaf = pending[earliest]
        pending[earliest] = pending[count]
        sibling = state.leaf_count[0]
        may_split = state.leaf_count[0] < block.parameters.max_leaves
        if may_split:
            node_index = state.leaves[leaf].node
            feature = rank_features(state, leaf, block.first_position + block.request_rows[leaf], scratch)[0]
            _store_split(state, leaf, scratch.splits[feature], scratch.left_categories, block.precisions)
            _create_children(state, leaf, sibling, scratch.left_sums[feature])
            _partition_rows(state, node_index, leaf, sibling, block)
        for child in (leaf, sibling):
            if (may_split or child == leaf) and _consume_rows(state, child, block, scratch):
                pending[count] = child
                count += 1


@jit_inline
def _store_split(state: StreamTreeState, leaf: int, split: Record, categories: Array, precisions: Array) -> None:
    node_index = state.leaves[leaf].node
    node = state.nodes[node_index]
    node.kind = split.kind
    node.feature = split.feature
    node.threshold = np.inf
    node.missing_goes_right = not split.missing_goes_left
    node.saw_missing = split.saw_missing
    if split.kind == THRESHOLD:
        edges = state.bin_edges[leaf, state.feature_layout[split.feature].bin_offset // BIN_STRIDE]
        low = edges[UPPER, split.left_bin]
        high = edges[LOWER, split.right_bin]
        node.threshold = choose_threshold(precisions[split.feature], low, high)
    category_count = split.category_count if split.kind == CATEGORICAL else 0
    for category in categories[split.category_offset : split.category_offset + category_count]:
        state.left_categories[node_index, to_int64(category) >> 6] |= 1 << (to_int64(category) & 63)


@jit_inline
def _create_children(state: StreamTreeState, leaf: int, sibling: int, left_sums: Array) -> None:
    """The left child reuses the leaf index `leaf`, and the right child gets the index `sibling`."""
    parent = state.nodes[state.leaves[leaf].node]
    parent.left_child = 2 * sibling - 1
    state.leaf_count[0] += 1
    keeps_histograms = drift.has_drift(state, leaf)
    for class_index in range(len(left_sums) - 1):
        # Inherited rows are in no histogram, so they are divided in the proportion of the class's observed rows.
        inherited = state.inherited_counts[leaf, class_index]
        observed = state.observed_counts[leaf, class_index]
        left_fraction = left_sums[class_index] / observed if observed else left_sums[-1] / state.leaves[leaf].row_count
        left_count = int(np.rint(inherited * left_fraction))
        if not keeps_histograms:
            inherited = inherited + observed
            left_count = left_count + left_sums[class_index]
        state.inherited_counts[leaf, class_index] = left_count
        state.inherited_counts[sibling, class_index] = inherited - left_count
    for index in range(state.tempering_losses.shape[1]):
        state.tempering_losses[leaf, index] //= 2
        state.tempering_losses[sibling, index] = state.tempering_losses[leaf, index]
    reset_leaf_statistics(state, sibling)
    if keeps_histograms:
        drift.divide_histograms(state, leaf, sibling, left_sums)
    else:
        reset_leaf_statistics(state, leaf)
    for side, child in enumerate((leaf, sibling)):
        state.leaves[child].node = parent.left_child + side
        node = state.nodes[parent.left_child + side]
        node.kind = LEAF
        node.leaf = child
        node.depth = parent.depth + 1


@jit_inline
def _partition_rows(state: StreamTreeState, node_index: int, leaf: int, sibling: int, block: Block) -> None:
    """Divide the unconsumed rows of a split node between its children, in stable order.

    Writing to both sides and advancing one is cheaper than an unpredictable branch.
    """
    boundary = block.starts[leaf]
    right_count = 0
    for row_index in block.partition[boundary : block.stops[leaf]]:
        is_right = goes_right(state.nodes, state.left_categories, node_index, block.rows[row_index])
        block.partition[boundary] = row_index
        block.partition_scratch[right_count] = row_index
        boundary = boundary + 1 - is_right
        right_count = right_count + is_right
    for index in range(right_count):
        block.partition[boundary + index] = block.partition_scratch[index]
    block.starts[sibling] = boundary
    block.stops[sibling] = boundary + right_count
    block.stops[leaf] = boundary
