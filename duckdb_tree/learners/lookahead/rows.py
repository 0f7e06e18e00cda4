"""The lookahead's access to one shard of the rows. Results are integers that can be summed over shards."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel, to_uint64
from duckdb_tree.runtime.sorting import MISSING_RANK, ROW_INDEX_MASK
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.growth.sampling import find_selected_rows
from duckdb_tree.training.objective.target import get_row_weight, has_quantized_values, has_row_weights

_KEY_BITS = 62
# A split's buckets are a window of `bucket_count` bins, whose ends also take the bins beyond, and then the missing bin.
# `stop` is the end of its subtree.
_ROUTE_FIELDS = ("second_child", "stop", "column", "missing_bin", "first_bin", "bucket_count", "offset")
ROUTE_DTYPE = np.dtype([(name, np.int64) for name in _ROUTE_FIELDS])
_CHUNK_ROWS = 1 << 14
_TILE_ROWS = 576  # an odd number of cache lines, so that the nodes' buffers map to different cache sets
_FILTER_SIZE = 1 << 20
_MAX_LOSS_DIFFERENCE = 2.0**30  # of one row, so that sums cannot overflow


class RowQuery(Protocol):
    def __call__(self, method: Callable[..., Any], *arguments: Any) -> Array:
        """Call a method of `LookaheadRows` on every shard, and return the sum of the results."""


class RoutingTable(NamedTuple):
    """A tree in preorder. In a leaf, a row's loss is a factor times its target term plus a factor times its weight."""

    routes: Array  # ROUTE_DTYPE (node_count,); a leaf's `second_child` is 0
    left_masks: Array  # uint8: 255 if a bucket goes left, else 0; a bool would be compiled to a branch
    loss_factors: Array  # float64 (node_count, target_count + 1): by label, and last that of the weight


class _Chunk(NamedTuple):
    bins: Array  # int32 (column_count, at least row_count)
    labels: Array  # uint16 (row_count,)
    quantized_values: Array


class _Scratch(NamedTuple):
    """Buffers for a tile of rows."""

    buckets: Array  # (node_count, _TILE_ROWS)
    leaves: Array  # (node_count, _TILE_ROWS): the leaf that a row would reach from a node
    rows: Array  # those that reach one node

    @classmethod
    def allocate_buffers(cls, node_count: int) -> _Scratch:
        shape = node_count, _TILE_ROWS
        return cls(np.empty(shape, np.uint32), np.empty(shape, np.uint8), np.empty(_TILE_ROWS, np.uint16))


def get_class_shift(class_count: int) -> int:
    """A row's key is its class index, shifted by this many bits, plus a hash of its values."""
    return _KEY_BITS - class_count.bit_length()


class LookaheadRows:
    """Gives each distinct value of a presorted feature a bin, so that later stages know only bins."""

    def __init__(
        self, dataset: BinnedDataset, sort_keys: Array, row_mask: Array | None, seed: int, context: ExecutionContext
    ) -> None:
        """`sort_keys` is from `sort_presorted_features`. Without a bool `row_mask`, all rows are selected."""
        self._dataset = dataset
        self._context = context
        self._rows = None if row_mask is None else find_selected_rows(row_mask, context)
        self._row_count = dataset.row_count if self._rows is None else len(self._rows)
        self._bins = list(dataset.binned_features)
        self._distinct_values = dict[int, Array]()
        presorted_features = [index for index, binning in enumerate(dataset.binnings) if binning.is_presorted]
        for feature, keys, values in zip(presorted_features, sort_keys, dataset.presorted_values, strict=True):
            rows = keys & ROW_INDEX_MASK
            ranks = keys >> 32
            is_first = np.diff(ranks, prepend=MISSING_RANK - 1) != 0
            self._bins[feature] = context.allocate_array(dataset.row_count, np.int32)
            self._bins[feature][rows] = is_first.cumsum() - 1
            distinct_values = values[rows[is_first & (ranks != MISSING_RANK)]] + 0.0
            self._distinct_values[feature] = context.copy_array(distinct_values)
        self._keys = self._compute_keys(seed)
        self._sorted_keys = context.copy_array(self._keys)
        self._sorted_keys.sort()

    def get_distinct_values(self, feature: int) -> Array:
        """Return the value of each bin of a presorted feature. Only a dataset of one shard has such features."""
        return self._distinct_values[feature]

    def count_smaller_keys(self, keys: Array) -> Array:
        return self._sorted_keys.searchsorted(keys)

    def fetch_rows(self, keys: Array, features: list[int]) -> Array:
        """Return an int64 column for each ascending key: 1, the row's bins and its quantized values, or else zeros."""
        quantized_values = self._dataset.row_statistics.quantized_values
        may_match = np.zeros(_FILTER_SIZE, np.bool_)
        row_by_key = np.full(len(keys), -1)
        may_match[keys & (_FILTER_SIZE - 1)] = True
        for start in range(0, self._row_count, _CHUNK_ROWS):
            chunk = self._keys[start : start + _CHUNK_ROWS]
            offsets = may_match[chunk & (_FILTER_SIZE - 1)].nonzero()[0]
            positions = np.minimum(keys.searchsorted(chunk[offsets]), len(keys) - 1)
            is_match = keys[positions] == chunk[offsets]
            row_by_key[positions[is_match]] = start + offsets[is_match]
        row_by_key = row_by_key[keys.searchsorted(keys)]  # keys can repeat
        rows = np.maximum(row_by_key, 0) if self._rows is None else self._rows[row_by_key]
        columns = [np.ones(len(keys), np.int64), *(self._bins[feature][rows] for feature in features)]
        return np.array([*columns, *quantized_values[rows].T]) * (row_by_key >= 0)

    def sum_routes(self, table: RoutingTable, features: list[int]) -> Array:
        """Route every row, where `column` indexes `features`, and return two int64 arrays, flattened and joined.

        The first has the leaves' sums, (node_count, statistic_count). The second, (bucket_count, 2), has the row count
        of each bucket, and how much more loss those rows have in the split's first subtree than in its second.
        """
        assert self._dataset.target
        statistics = self._dataset.row_statistics
        shape = len(table.routes), self._dataset.target.statistic_count

        def sum_range(start: int, stop: int) -> Array:
            leaf_sums = np.zeros(shape, np.int64)
            bucket_sums = np.zeros((len(table.left_masks), 2), np.int64)
            bins = np.empty((len(features), min(stop - start, _CHUNK_ROWS)), np.int32)
            scratch = _Scratch.allocate_buffers(len(table.routes))
            for _, rows in self._iter_chunks(start, stop):
                labels = statistics.labels[rows].astype(np.uint16)
                for column, feature in enumerate(features):
                    bins[column, : len(labels)] = self._bins[feature][rows]
                chunk = _Chunk(bins, labels, statistics.quantized_values[rows])
                _route_rows(table, chunk, scratch, leaf_sums, bucket_sums)
            return np.concatenate([leaf_sums.ravel(), bucket_sums.ravel()])

        return np.sum(self._context.parallel_map_ranges(sum_range, self._row_count, 30 * self._row_count), axis=0)

    def _compute_keys(self, seed: int) -> Array:
        """Return int64 (row_count,), by multiply-shift hashing (Dietzfelbinger, 1996)."""
        assert self._dataset.target
        statistics = self._dataset.row_statistics
        shift = get_class_shift(self._dataset.target.target_count)
        columns = [*self._bins, *statistics.quantized_values.T]
        keys = self._context.allocate_array(self._row_count, np.int64)
        multipliers = (np.random.PCG64(seed).random_raw(len(columns)) | 1).view(np.int64)

        def hash_range(start: int, stop: int) -> None:
            for positions, rows in self._iter_chunks(start, stop):
                hashes = np.zeros(positions.stop - positions.start, np.int64)
                for column, multiplier in zip(columns, multipliers, strict=True):
                    hashes += column[rows] * multiplier
                high_bits = (hashes >> (64 - shift)) & (2**shift - 1)
                keys[positions] = (statistics.labels[rows].astype(np.int64) << shift) | high_bits

        self._context.parallel_map_ranges(hash_range, self._row_count, self._row_count * len(columns))
        return keys

    def _iter_chunks(self, start: int, stop: int) -> Iterator[tuple[slice, Any]]:
        """Yield a range of positions among the selected rows, and the index of those rows in the dataset."""
        for first in range(start, stop, _CHUNK_ROWS):
            positions = slice(first, min(first + _CHUNK_ROWS, stop))
            yield positions, positions if self._rows is None else self._rows[positions]


@jit_kernel
def _route_rows(table: RoutingTable, chunk: _Chunk, scratch: _Scratch, leaf_sums: Array, bucket_sums: Array) -> None:
    """Works node by node, since a traversal for each row would mispredict its branches."""
    routes = table.routes
    loss_factors = table.loss_factors
    leaves = scratch.leaves
    rows = scratch.rows
    for start in range(0, len(chunk.labels), _TILE_ROWS):
        labels = chunk.labels[start : start + _TILE_ROWS]
        values = chunk.quantized_values[start:]
        _find_leaves(table, chunk.bins, start, len(labels), scratch)
        row_leaves = leaves[0]
        for row in range(len(labels)):
            sums = leaf_sums[row_leaves[row]]
            sums[labels[row]] += values[row, 0] if has_quantized_values(values) else 1
            sums[-1] += 1
            if has_row_weights(values):
                sums[-2] += values[row, 1]
        for node in range(len(routes)):
            if not routes[node].second_child:
                continue
            count = to_uint64(0)
            subtree_size = to_uint64(routes[node].stop - node)
            for row in range(len(labels)):  # a branchless filter
                is_in_subtree = to_uint64(row_leaves[row] - node) < subtree_size  # an earlier leaf wraps around
                rows[count] = row
                count += to_uint64(is_in_subtree)
            first_leaves = leaves[node + 1]
            second_leaves = leaves[routes[node].second_child]
            row_buckets = scratch.buckets[node]
            for row in rows[:count]:
                first = loss_factors[first_leaves[row]]
                second = loss_factors[second_leaves[row]]
                difference = first[labels[row]] - second[labels[row]]
                difference *= values[row, 0] if has_quantized_values(values) else 1
                difference += get_row_weight(values, row) * (first[-1] - second[-1])
                sums = bucket_sums[row_buckets[row]]
                sums[0] += 1
                sums[1] += int(min(max(difference, -_MAX_LOSS_DIFFERENCE), _MAX_LOSS_DIFFERENCE))


@jit_inline
def _find_leaves(table: RoutingTable, chunk_bins: Array, start: int, row_count: int, scratch: _Scratch) -> None:
    """Fill `scratch.leaves` for every node and row, whether or not the row reaches the node, from the leaves up."""
    routes = table.routes
    left_masks = table.left_masks
    for node in range(len(routes) - 1, -1, -1):
        route = routes[node]
        buckets = scratch.buckets[node]
        out = scratch.leaves[node]
        if not route.second_child:
            for row in range(row_count):
                out[row] = node
            continue
        bins = chunk_bins[route.column, start:]
        missing_bin = route.missing_bin
        first_bin = route.first_bin
        count = route.bucket_count
        offset = route.offset
        for row in range(row_count):
            bucket = count if bins[row] == missing_bin else min(max(bins[row] - first_bin, 0), count - 1)
            buckets[row] = offset + bucket
        first_leaves = scratch.leaves[node + 1]
        second_leaves = scratch.leaves[route.second_child]
        for row in range(row_count):
            first = first_leaves[row]
            second = second_leaves[row]
            out[row] = second ^ ((first ^ second) & left_masks[buckets[row]])  # `first` where the mask is set
