"""A stream tree's feature summary, which is also the state from which it resumes.

Numbers are rounded up to the most significant bits that leave at most _MAX_BIN_COUNT distinct values, and counted
exactly. Rounding twice equals rounding once, so the result depends on neither the row order nor the batch sizes.
"""

from typing import Any, NamedTuple

import numpy as np

from duckdb_tree.data.column_types import Column
from duckdb_tree.learners.stream.parameters import MAX_STREAM_CATEGORIES
from duckdb_tree.model.feature_summary import SUMMARY_KEY, FeatureSummary
from duckdb_tree.model.model import Model
from duckdb_tree.model.node_table.validation import InvalidModelError
from duckdb_tree.runtime.intrinsics import float_to_bits
from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal, jit_kernel, to_int64, to_uint64
from duckdb_tree.runtime.sorting import MAGNITUDE_MASK

_MAX_BIN_COUNT = 128
_SLOT_BITS = 9
_SLOT_COUNT = 1 << _SLOT_BITS
_MISSING_SLOT = MAX_STREAM_CATEGORIES + 1
_HASH_MULTIPLIER = to_uint64(0x9E3779B97F4A7C15)
_MAX_DROPPED_BITS = 58  # which leaves at most 63 values
_MAX_MAGNITUDE = 0x7C0 << 52  # the bits of 2⁹⁶¹, to which values are clamped, since it never rounds up to infinity
_TILE_ROW_COUNT = 128


class _Tables(NamedTuple):
    """int64 arrays. A numerical feature's slots are a hash table with linear probing, in which 0 counts are empty."""

    is_categorical: Array  # (feature,)
    dropped_bits: Array  # (feature,)
    bin_counts: Array  # (feature,)
    keys: Array  # (feature, _SLOT_COUNT): a rounded value's signed magnitude, without the dropped bits
    counts: Array  # (feature, _MISSING_SLOT + 1): by slot, or by category index
    scratch: Array  # (2, _SLOT_COUNT)


class StreamSummary:
    def __init__(self, features: list[Column]) -> None:
        self._features = features
        self._tables = _Tables(
            is_categorical=np.array([column.is_categorical for column in features], np.int64),
            dropped_bits=np.zeros(len(features), np.int64),
            bin_counts=np.zeros(len(features), np.int64),
            keys=np.zeros((len(features), _SLOT_COUNT), np.int64),
            counts=np.zeros((len(features), _MISSING_SLOT + 1), np.int64),
            scratch=np.zeros((2, _SLOT_COUNT), np.int64),
        )

    def load_counts(self, model: Model, labels: list[list[str]]) -> None:
        """Resume from the summary of `model`, whose categories are `labels`. Format 1 has none."""
        if SUMMARY_KEY not in model.training_info:
            return
        entries = model.training_info[SUMMARY_KEY]
        tables = self._tables
        for index, column in enumerate(self._features):
            keys, counts, tables.counts[index, _MISSING_SLOT] = FeatureSummary.parse_entry(entries, column)
            if column.is_categorical and keys == labels[index]:
                tables.counts[index, : len(keys)] = counts[:-1]
                tables.counts[index, MAX_STREAM_CATEGORIES] = counts[-1]
                continue
            dropped_bits = entries[column.name].get("dropped_bits")
            if column.is_categorical or dropped_bits not in range(_MAX_DROPPED_BITS + 1):
                raise InvalidModelError(f"its stream state has an inconsistent {SUMMARY_KEY} for {column.name!r}")
            tables.dropped_bits[index] = dropped_bits
            _add_weighted_values(tables, index, np.array([*keys, np.inf]), np.array(counts, np.int64))

    def add_rows(self, rows: Array) -> None:
        """Count float64 (row_count, column_count) rows."""
        _add_rows(self._tables, rows)

    def format_info(self, labels: list[list[str]]) -> dict[str, Any]:
        """Return the summary as a part of info, which is empty if no row has been counted."""
        tables = self._tables
        entries = {}
        if not tables.counts[:1].any():
            return {}
        for index, column in enumerate(self._features):
            counts = tables.counts[index]
            missing_count = tables.counts.item(index, _MISSING_SLOT)
            if column.is_categorical:
                listed_counts = [*counts[: len(labels[index])].tolist(), counts.item(MAX_STREAM_CATEGORIES)]
                entries[column.name] = FeatureSummary(labels[index], listed_counts, missing_count).format_entry(column)
                continue
            slots = counts[:_SLOT_COUNT].nonzero()[0]
            dropped_bits = tables.dropped_bits.item(index)
            slots = slots[tables.keys[index, slots].argsort()]
            keys = tables.keys[index, slots]
            thresholds = np.copysign((np.abs(keys) << dropped_bits).view(np.float64), keys)
            thresholds = thresholds[thresholds.view(np.int64) < _MAX_MAGNITUDE].tolist()  # clamped values are unbounded
            bin_counts = counts[slots].tolist()
            if len(bin_counts) == len(thresholds):  # no value is above the last threshold
                bin_counts.append(0)
            summary = FeatureSummary(thresholds, bin_counts[: len(thresholds) + 1], missing_count)
            entries[column.name] = summary.format_entry(column) | {"dropped_bits": dropped_bits}
        return {SUMMARY_KEY: entries}


@jit_kernel
def _add_rows(tables: _Tables, rows: Array) -> None:
    for start in range(0, len(rows), _TILE_ROW_COUNT):
        tile = rows[start : start + _TILE_ROW_COUNT]
        for feature in range(len(tables.counts)):
            keys = tables.keys[feature]
            counts = tables.counts[feature]
            dropped_bits = tables.dropped_bits[feature]
            if tables.is_categorical[feature]:
                for row in range(len(tile)):
                    value = tile[row, feature]
                    counts[to_uint64(to_int64(value if value <= MAX_STREAM_CATEGORIES else _MISSING_SLOT))] += 1
                continue
            for row in range(len(tile)):
                if np.isnan(tile[row, feature]):
                    counts[_MISSING_SLOT] += 1
                elif _add_key(keys, counts, _compute_key(tile[row, feature], dropped_bits), 1):
                    dropped_bits = _register_bin(tables, feature)


@jit_kernel
def _add_weighted_values(tables: _Tables, feature: int, values: Array, row_counts: Array) -> None:
    for index in range(len(values)):
        key = _compute_key(values[index], tables.dropped_bits[feature])
        if row_counts[index] and _add_key(tables.keys[feature], tables.counts[feature], key, row_counts[index]):
            _register_bin(tables, feature)


@jit_inline
def _compute_key(value: float, dropped_bits: int) -> int:
    """Round toward infinity, so that the rounded value is an inclusive upper bound."""
    bits = float_to_bits(value)
    magnitude = min(bits & MAGNITUDE_MASK, _MAX_MAGNITUDE)
    sign_mask = bits >> 63
    negated = sign_mask - (magnitude ^ sign_mask)  # the signed magnitude, negated without a branch
    return -(negated >> dropped_bits)  # a shift rounds down, so between two negations it rounds up


@jit_inline
def _add_key(keys: Array, counts: Array, key: int, row_count: int) -> bool:
    """Return whether the key is new."""
    slot = (to_uint64(key) * _HASH_MULTIPLIER) >> to_uint64(64 - _SLOT_BITS)
    while keys[slot] != key and counts[slot]:
        slot = (slot + to_uint64(1)) & to_uint64(_SLOT_COUNT - 1)
    keys[slot] = key
    counts[slot] += row_count
    return counts[slot] == row_count


@jit_internal
def _register_bin(tables: _Tables, feature: int) -> int:
    """Count a new bin, drop bits while there are too many, and return the number of dropped bits."""
    keys = tables.keys[feature]
    counts = tables.counts[feature]
    old_keys = tables.scratch[0]
    old_counts = tables.scratch[1]
    tables.bin_counts[feature] += 1
    while tables.bin_counts[feature] > _MAX_BIN_COUNT:
        for slot in range(_SLOT_COUNT):
            old_keys[slot] = keys[slot]
            old_counts[slot] = counts[slot]
            counts[slot] = 0
        tables.dropped_bits[feature] += 1
        tables.bin_counts[feature] = 0
        for slot in range(_SLOT_COUNT):
            halved_key = (old_keys[slot] + 1) >> 1  # rounded up
            if old_counts[slot] and _add_key(keys, counts, halved_key, old_counts[slot]):
                tables.bin_counts[feature] += 1
    return tables.dropped_bits[feature]
