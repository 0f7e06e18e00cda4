"""Exact order statistics of a column that is divided among shards, from counts that can be summed."""

from collections.abc import Callable

import numpy as np

from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.runtime.sorting import ROW_INDEX_MASK, flip_negative_bits, sort_rows

MIN_KEY = -(2**63)
MAX_KEY = 2**63 - 1
_DIGIT_BITS = 8
_DIGITS = np.arange(1 << _DIGIT_BITS)


class SortedColumn:
    """One shard's int64 keys of a column, in ascending order."""

    def __init__(self, sorted_keys: Array, cumulative_weights: Array | None = None) -> None:
        self._keys = sorted_keys
        self._cumulative_weights = cumulative_weights

    @classmethod
    def from_integers(cls, values: Array, context: ExecutionContext) -> SortedColumn:
        keys = context.copy_array(values)
        keys.sort()
        return cls(keys)

    @classmethod
    def from_doubles(cls, values: Array, weights: Array, context: ExecutionContext) -> SortedColumn:
        """`weights` is int64, or empty."""
        order = context.allocate_array(len(values), np.int64)
        sort_rows(values, order)
        order &= ROW_INDEX_MASK
        keys = values.take(order, out=context.allocate_array(len(values), np.float64), mode="clip").view(np.int64)
        negative_keys = keys[: np.count_nonzero(values < 0)]
        negative_keys ^= MAX_KEY  # as `encode_doubles`, in place
        np.maximum(keys[len(negative_keys) :], 0, out=keys[len(negative_keys) :])  # -0.0
        if not len(weights):
            return cls(keys)
        cumulative_weights = context.allocate_array(len(values) + 1, np.int64)
        cumulative_weights[0] = 0
        weights.take(order, out=cumulative_weights[1:], mode="clip")
        return cls(keys, cumulative_weights.cumsum(out=cumulative_weights))

    def count_rows(self, max_keys: Array) -> Array:
        """Return the number of rows whose key is at most each of `max_keys`."""
        return self._keys.searchsorted(max_keys, side="right")

    def sum_weights(self, max_keys: Array) -> Array:
        """As `count_rows`, with each row counted by its weight."""
        counts = self.count_rows(max_keys)
        return counts if self._cumulative_weights is None else self._cumulative_weights[counts]


def find_keys_at_ranks(compute_counts: Callable[[Array], Array], ranks: Array) -> Array:
    """Return the least int64 key at which the monotonic `compute_counts` reaches each rank, one digit after another."""
    keys = np.full(len(ranks), MIN_KEY)
    for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        first_keys = keys[:, None] + (_DIGITS << shift)  # the first digit wraps around, from negative to positive
        is_reached = compute_counts(first_keys + ((1 << shift) - 1)) >= ranks[:, None]
        keys = first_keys[np.arange(len(ranks)), is_reached.argmax(axis=1)]
    return keys


def encode_doubles(values: Array) -> Array:
    """Return int64 keys that sort as the float64 `values` do."""
    return flip_negative_bits(values.view(np.int64))


def decode_doubles(keys: Array) -> Array:
    return flip_negative_bits(keys).view(np.float64)
