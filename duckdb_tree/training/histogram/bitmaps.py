"""Class-count histograms by AND and population count.

Each bin of a feature, each class and each node has a bitmap with one bit per row. The count of a class in a bin of a
node is the number of set bits in the AND of the three.
"""

import functools

import llvmlite.binding
import numpy as np

from duckdb_tree.runtime.arrays import concatenate_ranges
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.intrinsics import compare_equal_64, count_set_bits
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel
from duckdb_tree.training.histogram.bundles import Bundles

# Bitmaps are stored and counted in blocks of rows, so that all bitmaps of a block stay in the cache.
_BLOCK_WORDS = 256
_BLOCK_ROWS = 64 * _BLOCK_WORDS
_MASK_BATCH_SIZE = 16
_NODE_BITMAP_COST = 2  # of setting one row's bit, relative to one increment of a row scan


def build_bin_bitmaps(binned_features: Array, features: Array, bin_counts: Array, context: ExecutionContext) -> Array:
    """Return uint64 (block, bitmap, word): a bitmap for each of the first `bin_counts[i]` bins of `features[i]`."""
    bins = np.stack([features.repeat(bin_counts), concatenate_ranges(np.zeros_like(bin_counts), bin_counts)], axis=1)
    bitmaps = context.allocate_array((-(-binned_features.shape[1] // _BLOCK_ROWS), len(bins), _BLOCK_WORDS), np.uint64)
    fill_blocks = functools.partial(_fill_bitmaps, binned_features, bins, bitmaps)
    context.parallel_map_ranges(fill_blocks, len(bitmaps), bitmaps.size)
    return bitmaps


def count_bitmap_columns(bundles: Bundles, class_count: int, row_count: int) -> int:
    """Return how many of the first columns are cheaper to count by bitmaps in a node with a quarter of the rows."""
    members = bundles.members
    if row_count < _BLOCK_ROWS or not len(members):
        return 0
    bitmap_counts = np.bincount(members["column"], members["bin_count"] - 1)
    savings = (1 / 4 - bitmap_counts * class_count * _get_word_cost() / 64).cumsum() - _NODE_BITMAP_COST / 4
    return int(savings.argmax()) + 1 if savings.max() > 0 else 0


class BitmapIndex:
    """The bitmaps of the classes and of some features. Each feature's last bin is counted by subtraction."""

    def __init__(
        self, binned: Array, labels: Array, class_count: int, features: Array, layout: Array, context: ExecutionContext
    ) -> None:
        """`binned` and `layout` are the binned features and the feature layout of the whole dataset."""
        self._layout = layout[features]
        self._context = context
        self._bins = build_bin_bitmaps(binned, features, self._layout["bin_count"] - 1, context)
        self._classes = build_bin_bitmaps(labels[None], np.zeros(1, np.int64), np.array([class_count]), context)
        self._words_per_node = self._bins.size * class_count

    def is_cheaper(self, row_counts: Array, column_count: int) -> Array:
        """Return whether the bitmaps beat a row scan of `column_count` columns, for nodes with `row_counts`."""
        return row_counts * (column_count - _NODE_BITMAP_COST) >= self._words_per_node * _get_word_cost()

    def fill_histograms(self, partition: Array, starts: Array, node_sums: Array, out: Array, indices: Array) -> None:
        """Fill the features' bins of `out[indices[i]]` for node i, whose rows ascend from `partition[starts[i]]`."""
        node_count = len(starts)
        class_count = self._classes.shape[1]
        bitmap_count = self._bins.shape[1]

        def count_blocks(start: int, stop: int) -> Array:
            counts = np.zeros((node_count * class_count, bitmap_count), np.int64)
            ranges = np.stack([starts, starts + node_sums[:, -1]], axis=1)
            for row_range in ranges:
                row_range[0] += partition[row_range[0] : row_range[1]].searchsorted(np.uint32(start * _BLOCK_ROWS))
            masks = np.empty((_MASK_BATCH_SIZE + 1, _BLOCK_WORDS), np.uint64)
            _count_blocks(self._bins, self._classes, start, stop, partition, ranges, masks, counts)
            return counts.reshape(node_count, class_count, bitmap_count)

        cost = node_count * self._words_per_node / 8 + node_sums[:, -1].sum()
        counts = functools.reduce(np.add, self._context.parallel_map_ranges(count_blocks, len(self._bins), cost))
        _write_histograms(counts, self._layout, node_sums, out, indices)


@functools.cache
def _get_word_cost() -> float:
    """Return the time to count one word of a bitmap, relative to one increment of a row scan."""
    return 0.2 if llvmlite.binding.get_host_cpu_features().get("avx512vpopcntdq") else 0.7


@jit_kernel
def _fill_bitmaps(binned_features: Array, bins: Array, bitmaps: Array, start: int, stop: int) -> None:
    """Fill the blocks [start, stop) for each (feature, bin index) pair in `bins`."""
    for block in range(start, stop):
        first_row = block * _BLOCK_ROWS
        word_count = min(_BLOCK_WORDS, binned_features.shape[1] // 64 - block * _BLOCK_WORDS)
        for index in range(len(bins)):
            column = binned_features[bins[index, 0]]
            bin_index = bins[index, 1]
            bitmap = bitmaps[block, index]
            for word in range(_BLOCK_WORDS):
                bitmap[word] = compare_equal_64(column, first_row + 64 * word, bin_index) if word < word_count else 0


@jit_kernel
def _count_blocks(
    bins: Array, classes: Array, start: int, stop: int, partition: Array, ranges: Array, masks: Array, counts: Array
) -> None:
    """Add to `counts`, (node × class, bin). Each mask, node AND class, is computed once and reused for every bin."""
    node_bitmap = masks[-1]
    class_count = classes.shape[1]
    for block in range(start, stop):
        for first_mask in range(0, len(counts), _MASK_BATCH_SIZE):
            batch_counts = counts[first_mask : first_mask + _MASK_BATCH_SIZE]
            for mask in range(len(batch_counts)):
                node, class_index = divmod(first_mask + mask, class_count)
                if class_index == 0:
                    _fill_node_bitmap(partition, ranges[node], block, node_bitmap)
                for word in range(_BLOCK_WORDS):
                    masks[mask, word] = node_bitmap[word] & classes[block, class_index, word]
            for bin_index in range(bins.shape[1]):
                for mask in range(len(batch_counts)):
                    row_count = 0
                    for word in range(_BLOCK_WORDS):
                        row_count += count_set_bits(masks[mask, word] & bins[block, bin_index, word])
                    batch_counts[mask, bin_index] += row_count


@jit_inline
def _fill_node_bitmap(partition: Array, row_range: Array, block: int, bitmap: Array) -> None:
    """Write one block of a node's bitmap, and advance the start of `row_range` past the block's rows."""
    for word in range(_BLOCK_WORDS):
        bitmap[word] = 0
    rows = partition[row_range[0] : row_range[1]]
    row_count = 0
    bits = np.uint64(0)
    previous_word = -1
    for row in rows:
        word = (row >> 6) - block * _BLOCK_WORDS
        if word >= _BLOCK_WORDS:
            break
        # The word stays in a register, so that no row waits for the store of the one before it.
        bits = bits if word == previous_word else np.uint64(0)
        bits |= np.uint64(1) << np.uint64(row & 63)
        bitmap[np.uint64(word)] = bits
        previous_word = word
        row_count += 1
    row_range[0] += row_count


@jit_kernel
def _write_histograms(counts: Array, feature_layout: Array, node_sums: Array, out: Array, indices: Array) -> None:
    for node in range(len(counts)):
        for class_index in range(counts.shape[1]):
            class_histogram = out[indices[node], class_index]
            bitmap_index = 0
            for feature in feature_layout:
                remainder = node_sums[node, class_index]
                for bin_index in range(feature.bin_count - 1):
                    class_histogram[feature.bin_offset + bin_index] = counts[node, class_index, bitmap_index]
                    remainder -= counts[node, class_index, bitmap_index]
                    bitmap_index += 1
                class_histogram[feature.bin_offset + feature.bin_count - 1] = remainder
