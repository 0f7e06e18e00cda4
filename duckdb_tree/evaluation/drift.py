"""Comparison of rows with a model's feature summary. Chunks may be appended from several threads at once."""

import threading
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckdb_tree.data.casts import parse_values
from duckdb_tree.data.column_binding import ColumnBinding
from duckdb_tree.data.column_matching import find_column, fold_case
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.column_views import Chunk, Field
from duckdb_tree.data.dictionary import CategoryDictionary, HashTable, read_column
from duckdb_tree.data.floats import convert_thresholds
from duckdb_tree.data.numbers import count_missing
from duckdb_tree.errors import TreeError
from duckdb_tree.evaluation.schemas import DRIFT_SCHEMA
from duckdb_tree.features.base import Feature, is_learned, list_sources
from duckdb_tree.features.chunks import FeaturePlan
from duckdb_tree.model.feature_summary import NUMERICAL_BIN_COUNT, SUMMARY_KEY, FeatureSummary, merge_bins
from duckdb_tree.model.model import Model
from duckdb_tree.model.model_set import ModelSet
from duckdb_tree.model.signature import ModelSignature
from duckdb_tree.options import Options
from duckdb_tree.runtime.jit import FALSE, Array, jit_inline, jit_kernel, to_int64, to_uint64
from duckdb_tree.runtime.scratch import ScratchPool

_CATEGORICAL_BIN_COUNT = 20
_MIN_FRACTION = 1e-4  # of the rows in a bin, so that an empty bin has a finite logarithm
_TILE_SIZE = 1024
# A feature's slots in the kernel's counts. The others are for its thresholds, or for its categories' ids.
_MISSING_SLOT, _UNSEEN_SLOT, _FIRST_SLOT = range(3)


class DriftDetector:
    def __init__(
        self, model: ModelSignature, sources: list[Column], columns: list[Column], entries: Any, exclude: Any
    ) -> None:
        """`columns` are features of `sources`, and `entries` is a value of SUMMARY_KEY that covers them."""
        time_zone = model.session_time_zone
        names = Options.parse_arguments({"exclude": exclude}).exclude
        excluded_names = set(map(fold_case, names))
        model_names = set(map(fold_case, model.source_names))
        self._unverified_names = [name for name in names if fold_case(name) not in model_names]
        self._sources = [source for source in sources if fold_case(source.name) not in excluded_names]
        columns = [column for column in columns if fold_case(list_sources(column)[0].name) not in excluded_names]
        self._plan = FeaturePlan(columns, time_zone)
        self._columns = columns
        self._time_zone = time_zone
        self._summaries = [_read_summary(entries, column) for column in columns]
        self._counter: _RowCounter | None = None
        self._row_count = 0
        self._lock = threading.Lock()

    @classmethod
    def from_model(cls, model: Model, exclude: Any = None) -> DriftDetector:
        if SUMMARY_KEY not in model.training_info:
            reason = f"the model's info has no {SUMMARY_KEY}, as in an imported model or one of format version 1"
            raise TreeError(reason, "train it again, or pass a model that was trained on the reference rows")
        entries = model.training_info[SUMMARY_KEY]
        return cls(model, model.used_sources, _select_compared_features(model, entries), entries, exclude)

    @classmethod
    def from_group_column(cls, model_set: ModelSet, exclude: Any = None) -> DriftDetector:
        """The column's categories are the group keys, so a row without a model is unseen or missing."""
        row_counts = (group.training_info.get("rows_used", 0) for group in model_set.models)
        counts = dict(zip(model_set.keys, row_counts, strict=True))
        missing_count = counts.pop(None, 0)
        column = model_set.key_column
        entry = FeatureSummary(list(counts), [*counts.values(), 0], missing_count).format_entry(column)
        return cls(model_set, [column], [column], {column.name: entry}, exclude)

    def append_chunk(self, chunk: Chunk) -> None:
        chunk = self._plan.extend_chunk(chunk)
        with self._lock:
            if not self._counter:
                for name in self._unverified_names:  # a name that is not the source's either is a mistake
                    find_column(name, chunk.get_fields(), role="in exclude")
                binding = ColumnBinding(self._columns, chunk.get_fields(), "the source", self._time_zone)
                self._counter = _RowCounter(self._columns, self._summaries, binding)
            self._row_count += len(chunk)
        self._counter.count_chunk(chunk)

    def compute_result(self) -> pa.RecordBatch:
        """Return a row for each used source column, in descending order of `psi`."""
        actuals = self._counter.summarize_rows(self._row_count) if self._counter else [None] * len(self._columns)
        rows_by_source: dict[str, list[dict[str, Any]]] = {source.name: [] for source in self._sources}
        for column, training, actual in zip(self._columns, self._summaries, actuals, strict=True):
            rows_by_source[list_sources(column)[0].name].append(_compare_summaries(column, training, actual))
        rows = [_merge_rows(name, own_rows) for name, own_rows in rows_by_source.items()]
        rows.sort(key=lambda row: -row.get("psi", 0))
        return pa.RecordBatch.from_pylist([row | {"row_count": self._row_count} for row in rows], DRIFT_SCHEMA)


def _select_compared_features(model: Model, entries: Any) -> list[Column]:
    """Training summarizes further features of a column in the place of its learned ones."""
    names = {column.name for column in model.used_columns}
    if model.has_derived_features and isinstance(entries, dict):
        sources = {column.name for column in model.used_sources}
        names.update(
            item.name for item in model.features if item.name in entries and list_sources(item)[0].name in sources
        )
    return [column for column in model.features if column.name in names and not is_learned(column)]


def _merge_rows(source_name: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """A column has the greatest `psi` of its features. The rates are its own if it is one, and else that feature's."""
    most_drifted = max(rows, key=lambda row: row.get("psi", 0), default={})
    own_row = next((row for row in rows if row["feature"] == source_name), most_drifted)
    psi = {"psi": most_drifted["psi"]} if "psi" in most_drifted else {}
    return own_row | psi | {"feature": source_name}


def _read_summary(entries: Any, column: Column) -> FeatureSummary:
    summary = FeatureSummary.parse_entry(entries, column)
    if column.is_categorical:
        return _sort_categories(summary)
    is_from_stream = "dropped_bits" in entries[column.name]  # only a stream tree stores finer bins
    return _merge_into_deciles(summary) if is_from_stream else summary


def _sort_categories(summary: FeatureSummary) -> FeatureSummary:
    order = sorted(range(len(summary.keys)), key=summary.keys.__getitem__)
    counts = [summary.counts[index] for index in (*order, -1)]
    return FeatureSummary([summary.keys[index] for index in order], counts, summary.missing_count)


def _merge_into_deciles(summary: FeatureSummary) -> FeatureSummary:
    counts = np.array(summary.counts, np.int64)
    starts, _ = merge_bins(counts, [len(counts)], NUMERICAL_BIN_COUNT)
    thresholds = [summary.keys[start - 1] for start in starts[1:]]
    return FeatureSummary(thresholds, np.add.reduceat(counts, starts).tolist(), summary.missing_count)


def _compare_summaries(column: Column, training: FeatureSummary, actual: FeatureSummary | None) -> dict[str, Any]:
    """Return a row of DRIFT_SCHEMA. `actual` is None if the source has no rows."""
    counts = np.array([[*summary.counts, summary.missing_count] for summary in (training, actual or training)])
    if column.is_categorical and (category_count := len(training.keys)) > _CATEGORICAL_BIN_COUNT:
        starts, _ = merge_bins(counts[0, :category_count], [category_count], _CATEGORICAL_BIN_COUNT)
        counts = np.add.reduceat(counts, [*starts, category_count, category_count + 1], axis=1)
    fractions = counts / counts.sum(axis=1, keepdims=True)
    (training_unseen_rate, unseen_rate), missing_rates = fractions[:, -2:].T.tolist()
    row = {"feature": column.name, "training_missing_rate": missing_rates[0]}
    is_computed = isinstance(column, Feature) and not column.transform.is_projection
    has_open_categories = column.is_categorical and not is_computed
    if has_open_categories:
        row["training_unseen_rate"] = training_unseen_rate
    if actual:
        expected, observed = np.maximum(fractions, _MIN_FRACTION)
        row |= {"psi": float((observed - expected) @ np.log(observed / expected)), "missing_rate": missing_rates[1]}
        row["unseen_rate"] = unseen_rate if has_open_categories else None
    return row


class _Scratch(NamedTuple):
    column_views: Array  # COLUMN_VIEW_DTYPE (feature_count,)
    counts: Array  # int64 (slot_count,); a threshold's slot has the rows at or below it
    tile: Array  # float64 (tile_size,)


class _RowCounter:
    """Counts rows of one type in the bins of `summaries`. It reads values exactly as prediction does."""

    def __init__(self, columns: list[Column], summaries: list[FeatureSummary], binding: ColumnBinding) -> None:
        self._columns = columns
        self._summaries = summaries
        self._binding = binding
        self._dictionary = CategoryDictionary(len(columns))
        self._offsets = np.cumsum([0, *(_FIRST_SLOT + len(summary.keys) for summary in summaries)])
        # By slot: a threshold, or the id of a category, which is NaN if the rows' type has no such value.
        self._keys = keys = np.full(self._offsets[-1], np.nan)
        for index, field in enumerate(binding.fields):
            if summaries[index].keys and not field.is_null_type:
                keys[self._offsets[index] + _FIRST_SLOT : self._offsets[index + 1]] = self._convert_keys(index, field)
        self._scratch_pool = ScratchPool(
            lambda: _Scratch(binding.column_views.copy(), np.zeros(len(keys), np.int64), np.empty(_TILE_SIZE))
        )

    def count_chunk(self, chunk: Chunk) -> None:
        self._binding.check_chunk(chunk)
        with self._scratch_pool.borrow_item() as scratch:
            chunk.bind_column_views(scratch.column_views)
            _count_rows(len(chunk), self._dictionary.hash_table, self._offsets, self._keys, *scratch)

    def summarize_rows(self, row_count: int) -> list[FeatureSummary]:
        all_counts = np.sum([scratch.counts for scratch in self._scratch_pool.items], axis=0)
        summaries = []
        for index, column in enumerate(self._columns):
            slots = slice(*self._offsets[index : index + 2])
            counts = all_counts[slots]
            keys = self._keys[slots][_FIRST_SLOT:]
            if column.is_categorical:
                listed = np.where(np.isnan(keys), 0, counts[_FIRST_SLOT + np.nan_to_num(keys).astype(np.int64)])
                bin_counts = np.append(listed, counts[_UNSEEN_SLOT])
            else:
                bin_counts = np.diff([0, *counts[_FIRST_SLOT:], row_count - counts[_MISSING_SLOT]])
            summaries.append(FeatureSummary(self._summaries[index].keys, bin_counts.tolist(), counts[_MISSING_SLOT]))
        return summaries

    def _convert_keys(self, index: int, field: Field) -> Array:
        column = self._columns[index]
        keys = self._summaries[index].keys
        if column.is_categorical:
            values = parse_values(pa.array(keys, pa.string()), column, field.arrow_type)
            return self._dictionary.encode_array(index, values)
        thresholds = np.array(keys, np.float64)
        is_float = pa.types.is_float32(field.arrow_type)
        return thresholds if is_float == (column.sql_type == "FLOAT") else convert_thresholds(thresholds, is_float)


@jit_kernel
def _count_rows(
    row_count: int, dictionary: HashTable, offsets: Array, keys: Array, views: Array, counts: Array, tile: Array
) -> None:
    for index in range(len(views)):
        offset = offsets[index]
        for start in range(0, row_count, len(tile)):
            values = tile[: min(len(tile), row_count - start)]
            read_column(views[index], index, start, dictionary, FALSE, values)
            if views[index].is_categorical:
                for row in range(len(values)):  # an unknown category's id is −1
                    slot = _MISSING_SLOT if np.isnan(values[row]) else _FIRST_SLOT + to_int64(values[row])
                    counts[to_uint64(offset + slot)] += 1
            else:
                counts[offset + _MISSING_SLOT] += count_missing(values)
                for slot in range(offset + _FIRST_SLOT, offsets[index + 1]):
                    counts[slot] += _count_at_most(values, keys[slot])


@jit_inline
def _count_at_most(values: Array, threshold: float) -> int:
    """A vectorized pass for each of a few thresholds is faster than a search for each value."""
    count = 0
    for row in range(len(values)):
        count += values[row] <= threshold
    return count
