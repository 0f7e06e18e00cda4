"""Assigns binned rows to the leaves of a small tree, with vectorized passes over a tile instead of a traversal.

All rows start in leaf 0. Split j moves the rows that go left from its node's leaf to the new leaf j + 1.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.model.tree import IS_MISSING
from duckdb_tree.runtime.intrinsics import compare_equal_64, count_trailing_zeros
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, to_uint64

LEAF_PADDING = 64  # rows are compared 64 at a time, also beyond the last
_MAX_RANGES = 8  # a split whose left bins form more ranges looks up each of its rows
_RULE_DTYPE = np.dtype([(name, np.int64) for name in ("feature", "source_leaf", "range_count")])


class LeafRules(NamedTuple):
    rules: Array  # _RULE_DTYPE (max_split_count,)
    is_left_bin: Array  # uint8 (max_split_count, max_bin_count)
    ranges: Array  # in the dtype of the bins (max_split_count, _MAX_RANGES, 2): the first bin, and the last less that

    @classmethod
    def allocate_buffers(
        cls, block_count: int, max_split_count: int, max_bin_count: int, bin_dtype: np.dtype
    ) -> LeafRules:
        """The arrays have an additional first axis, which `get_block_rules` indexes."""
        shape = block_count, max_split_count + 1
        ranges = np.empty((*shape, _MAX_RANGES, 2), bin_dtype)
        return cls(np.empty(shape, _RULE_DTYPE), np.empty((*shape, max_bin_count), np.uint8), ranges)


@jit_inline
def get_block_rules(rules: LeafRules, block: int) -> LeafRules:
    return LeafRules(rules.rules[block], rules.is_left_bin[block], rules.ranges[block])


@jit_internal
def mark_left_bins(split: Record, left_categories: Array, layout: Record, is_left_bin: Array) -> None:
    max_left_bin = layout.bin_count if split.kind == IS_MISSING else split.left_bin
    for bin_index in range(layout.bin_count):
        is_left_bin[bin_index] = bin_index <= max_left_bin
    for bin_index in left_categories[split.category_offset : split.category_offset + split.category_count]:
        is_left_bin[bin_index] = True
    if layout.missing_bin >= 0:
        is_left_bin[layout.missing_bin] = split.missing_goes_left


@jit_inline
def set_rule(rules: LeafRules, index: int, leaf: int, split: Record, left_categories: Array, layout: Record) -> None:
    is_left_bin = rules.is_left_bin[index]
    ranges = rules.ranges[index]
    count = 0
    mark_left_bins(split, left_categories, layout, is_left_bin)
    for bin_index in range(layout.bin_count):
        if is_left_bin[bin_index]:
            if bin_index == 0 or not is_left_bin[bin_index - 1]:
                count += 1
                if count > _MAX_RANGES:
                    break
                ranges[count - 1, 0] = bin_index
            ranges[count - 1, 1] = bin_index - ranges[count - 1, 0]
    rule = rules.rules[index]
    rule.feature = split.feature
    rule.source_leaf = leaf
    rule.range_count = count


@jit_internal
def assign_leaves(
    rules: LeafRules, split_count: int, binned_features: Array, start: int, stop: int, leaf_by_row: Array
) -> None:
    """Fill `leaf_by_row[start:stop]`. It must have LEAF_PADDING more elements than any `stop`."""
    leaves = leaf_by_row[start:stop]
    for offset in range(len(leaves)):
        leaves[offset] = 0
    for index in range(split_count):
        rule = rules.rules[index]
        bins = binned_features[rule.feature, start:]
        source = rule.source_leaf
        left = leaves.dtype.type(index + 1)
        if rule.range_count > _MAX_RANGES:
            is_left_bin = rules.is_left_bin[index]
            for offset in range(0, len(leaves), 64):
                mask = compare_equal_64(leaf_by_row, start + offset, source)
                if offset + 64 > len(leaves):
                    mask &= (1 << (len(leaves) - offset)) - 1
                while mask:
                    row = to_uint64(offset + count_trailing_zeros(mask))
                    mask &= mask - 1
                    leaves[row] = source + (left - source) * is_left_bin[bins[row]]  # without a branch
            continue
        narrow_source = leaves.dtype.type(source)  # so that the vector lanes are as narrow as the arrays
        for range_index in range(rule.range_count):
            first_bin = rules.ranges[index, range_index, 0]
            width = rules.ranges[index, range_index, 1]
            for offset in range(len(leaves)):
                leaf = leaves[offset]
                is_in_range = bins.dtype.type(bins[offset] - first_bin) <= width  # a lower bin wraps around
                goes_left = (leaf == narrow_source) & is_in_range
                leaves[offset] = left if goes_left else leaf
