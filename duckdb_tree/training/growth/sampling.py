"""The rows that a tree is grown on: all of them, those outside a fold, or a bootstrap sample.

Random numbers come from hashes of the rows' values, so the samples do not depend on the order of the rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from duckdb_tree.data.column_roles import FOLD
from duckdb_tree.evaluation.folds import assign_group_folds, assign_stratified_folds
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.hashing import combine_hash, combine_hash_float
from duckdb_tree.runtime.intrinsics import bits_to_float, float_to_bits
from duckdb_tree.runtime.jit import Array, jit_kernel
from duckdb_tree.runtime.sorting import ROW_INDEX_MASK, sort_rows
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.objective.target import accumulate_node_sums

# The distribution function of Poisson(1), scaled to 32 bits.
_POISSON_CDF = tuple(int(2**32 * sum(1 / math.factorial(k) for k in range(count + 1)) / math.e) for count in range(8))
_TILE_ROWS = 2048


@dataclass(frozen=True)
class RowSample:
    """The rows of trees that are grown together."""

    partition: Array  # uint32: each tree's row indices, ascending, tree by tree; growing the trees overwrites it
    root_sums: Array  # int64 (tree_count, statistic_count)

    @classmethod
    def from_all_rows(cls, dataset: BinnedDataset, context: ExecutionContext) -> RowSample:
        assert dataset.target
        partition = context.allocate_array(dataset.row_count, np.uint32)
        _fill_range(partition)
        root_sums = np.zeros((1, dataset.target.statistic_count), np.int64)
        accumulate_node_sums(dataset.row_statistics, partition, root_sums[0])
        return cls(partition, root_sums)

    @classmethod
    def from_counts(cls, dataset: BinnedDataset, row_counts: Sequence[Array], context: ExecutionContext) -> RowSample:
        """`row_counts` has, for each tree, uint8 or bool (row_count,): how often its sample contains each row."""
        assert dataset.target
        offsets = np.cumsum([0, *(counts.sum(dtype=np.int64) for counts in row_counts)])
        partition = context.allocate_array(int(offsets[-1]), np.uint32)
        root_sums = np.zeros((len(row_counts), dataset.target.statistic_count), np.int64)

        def fill_sample(tree: int) -> None:
            rows = partition[offsets[tree] : offsets[tree + 1]]
            _repeat_indices(row_counts[tree].view(np.uint8), rows)
            accumulate_node_sums(dataset.row_statistics, rows, root_sums[tree])

        context.parallel_map(fill_sample, range(len(row_counts)), 3 * len(partition))
        return cls(partition, root_sums)


def find_selected_rows(row_mask: Array, context: ExecutionContext) -> Array:
    """Return the uint32 indices at which the bool mask is true."""
    rows = context.allocate_array(int(np.count_nonzero(row_mask)), np.uint32)
    _repeat_indices(row_mask.view(np.uint8), rows)
    return rows


def compute_row_seeds(dataset: BinnedDataset, seed: int, context: ExecutionContext) -> Array:
    """Return int64 (row_count,): a hash of each row's values and of its index among identical rows."""
    hashes, sort_keys = _hash_and_sort_rows(dataset, seed, context)
    row_seeds = hashes.view(np.int64)
    _distinguish_duplicates(sort_keys, row_seeds)
    return row_seeds


def draw_bootstrap_counts(row_seeds: Array, tree_index: int, context: ExecutionContext) -> Array:
    """Return uint8 (row_count,): each row's count in a Poisson bootstrap (Oza and Russell, 2001)."""
    counts = context.allocate_array(len(row_seeds), np.uint8)
    _draw_poisson_counts(row_seeds, tree_index, counts)
    return counts


def assign_folds(
    dataset: BinnedDataset, fold_count: int, seed: int, context: ExecutionContext, *, by_group: bool = False
) -> Array:
    """Return uint8 (row_count,): each row's fold, stratified by class unless `by_group` keeps groups together."""
    assert dataset.target
    row_count = dataset.row_count
    class_count = dataset.target.target_count
    folds = context.allocate_array(row_count, np.uint8)
    if by_group:
        hashes = context.allocate_array(row_count, np.float64)
        sort_keys = context.allocate_array(row_count, np.int64)
        hashes[:] = 0
        _hash_values(dataset.auxiliary_values[FOLD][None], np.empty((row_count, 0), np.int64), seed, 0, hashes)
        sort_rows(hashes, sort_keys)
        assign_group_folds(sort_keys, fold_count, folds)
    else:
        # Identical rows are shuffled too. If they were adjacent, each fold would get an equal share of them, and the
        # training folds would predict the held-out labels.
        hashes = compute_row_seeds(dataset, seed, context)
        sort_keys = context.allocate_array(row_count, np.int64)
        hashes &= 2**62 - 1  # the bits of a finite double
        sort_rows(hashes.view(np.float64), sort_keys)
        assign_stratified_folds(sort_keys, dataset.row_statistics.labels, class_count, fold_count, folds)
    return folds


def _hash_and_sort_rows(dataset: BinnedDataset, seed: int, context: ExecutionContext) -> tuple[Array, Array]:
    """Return each row's hash as a float64, and the result of `sort_rows` on them."""
    row_count = dataset.row_count
    statistics = dataset.row_statistics
    hashes = context.allocate_array(row_count, np.float64)
    sort_keys = context.allocate_array(row_count, np.int64)
    features = np.array([index for index, binning in enumerate(dataset.binnings) if binning.bin_count], np.int64)

    def hash_rows(start: int, stop: int) -> None:
        hash_bits = hashes[start:stop].view(np.int64)
        hash_bits[:] = dataset.row_hashes[start:stop] if len(dataset.row_hashes) else 0
        _hash_bins(dataset.binned_features, features, statistics.labels, start, hash_bits)
        _hash_values(dataset.presorted_values, statistics.quantized_values, seed, start, hashes[start:stop])

    context.parallel_map_ranges(hash_rows, row_count, dataset.binned_features.size)
    sort_rows(hashes, sort_keys)
    return hashes, sort_keys


@jit_kernel
def _fill_range(out: Array) -> None:
    for row in range(len(out)):
        out[row] = row


@jit_kernel
def _repeat_indices(counts: Array, out: Array) -> None:
    offset = 0
    for row in range(len(counts)):
        if offset + 4 <= len(out) and counts[row] <= 4:  # excess writes are cheaper than an unpredictable branch
            out[offset] = out[offset + 1] = out[offset + 2] = out[offset + 3] = row
        else:
            for position in range(offset, offset + counts[row]):
                out[position] = row
        offset += counts[row]


@jit_kernel
def _hash_bins(binned_features: Array, features: Array, labels: Array, start: int, hashes: Array) -> None:
    """Combine the bins and the label of the rows from `start` on into the int64 `hashes`."""
    for tile_start in range(0, len(hashes), _TILE_ROWS):
        tile = hashes[tile_start : tile_start + _TILE_ROWS]
        for index in range(len(features) + 1):
            column = (binned_features[features[index]] if index < len(features) else labels)[start + tile_start :]
            for row in range(len(tile)):
                tile[row] = combine_hash(tile[row], column[row])


@jit_kernel
def _hash_values(values: Array, quantized_values: Array, seed: int, start: int, hashes: Array) -> None:
    """Combine `seed` and the rows from `start` on into the bits of `hashes`, leaving finite, sortable doubles."""
    for row in range(len(hashes)):
        row_hash = combine_hash(float_to_bits(hashes[row]), seed)
        for value in values[:, start + row]:
            row_hash = combine_hash_float(row_hash, value)
        for quantized_value in quantized_values[start + row]:
            row_hash = combine_hash(row_hash, quantized_value)
        hashes[row] = bits_to_float(row_hash & (2**62 - 1))


@jit_kernel
def _distinguish_duplicates(sort_keys: Array, hashes: Array) -> None:
    for position in range(len(sort_keys)):
        row = sort_keys[position] & ROW_INDEX_MASK
        hashes[row] = combine_hash(hashes[row], (position - (sort_keys[position] >> 32)) & ROW_INDEX_MASK)


@jit_kernel
def _draw_poisson_counts(row_seeds: Array, tree_index: int, counts: Array) -> None:
    for row in range(len(row_seeds)):
        uniform = combine_hash(row_seeds[row], tree_index) & 0xFFFFFFFF
        count = 0
        for index in range(len(_POISSON_CDF)):  # a sum of comparisons, since branches would be mispredicted
            count += uniform >= _POISSON_CDF[index]
        counts[row] = count
