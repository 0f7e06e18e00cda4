"""tree_calibrate: the calibration of any supervised model on the rows of a source."""

import threading
import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import Any

import numpy as np

from duckdb_tree.data.casts import format_values
from duckdb_tree.data.column_binding import ColumnBinding
from duckdb_tree.data.column_matching import find_column_indices
from duckdb_tree.data.column_views import Chunk, Field
from duckdb_tree.data.dictionary import CategoryDictionary
from duckdb_tree.errors import TreeError, format_list
from duckdb_tree.evaluation.evaluator import Evaluator
from duckdb_tree.features.base import is_learned, list_sources
from duckdb_tree.features.chunks import FeaturePlan
from duckdb_tree.learners.calibration.held_out import HeldOutRows, SampleFeature, choose_sample_size
from duckdb_tree.learners.calibration.intervals import calibrate_intervals
from duckdb_tree.learners.calibration.probabilities import calibrate_probabilities
from duckdb_tree.model.calibration import (
    CALIBRATION_KEY,
    DEFAULT_COVERAGE,
    IntervalCalibration,
    ProbabilityCalibration,
    count_required_rows,
)
from duckdb_tree.model.model import Model
from duckdb_tree.model.raw_scores import RawScores
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.hashing import update_hashes
from duckdb_tree.runtime.jit import Array

_MIN_ROWS = count_required_rows(DEFAULT_COVERAGE)
_MAX_CLASSES = 200
_MAX_PROBABILITY_CELLS = 2_000_000  # rows times classes
_BLOCK_CELLS = 1 << 22
# The first fields of a stored row. Its prediction or probabilities follow, and then its features.
_TARGET, _WEIGHT, _FIRST_OUTPUT = range(3)


class SourceCalibrator(Evaluator):
    """It keeps every row, in memory that can spill, because a sample of a stream would depend on the row order."""

    def __init__(self, model: Model, weight: Any, context: ExecutionContext) -> None:
        super().__init__(model.remove_calibration(), weight)
        if len(model.classes) > _MAX_CLASSES:
            reason = f"the model has {len(model.classes):,} classes, over the limit of {_MAX_CLASSES:,}"
            raise TreeError(reason, "merge rare classes")
        self._context = context
        self._feature_reader: _FeatureReader | None = None
        self._rows = _RowStore(context)

    def append_chunk(self, chunk: Chunk) -> None:
        predictor, targets, rows = self._prepare_chunk(chunk)
        with self._reader_lock:
            reader = self._feature_reader = self._feature_reader or _FeatureReader(self._model, chunk.get_fields())
        outputs = predictor.predict_values(chunk)[rows].T
        values, hashes = reader.read_features(chunk)
        fields = np.vstack([targets.actual, targets.weights, outputs, values[:, rows]])
        hashes = hashes[rows]
        for numbers in fields[: _FIRST_OUTPUT + len(outputs)]:
            update_hashes(np.ascontiguousarray(numbers), hashes)
        is_predicted = np.isfinite(outputs[0])
        with self._lock:
            self._rows.append_rows(fields[:, is_predicted], hashes[is_predicted])

    def compute_result(self) -> Any:
        """Return the calibrated Model."""
        model = self._model
        if self._rows.row_count < _MIN_ROWS:
            reason = (
                f"calibration needs at least {_MIN_ROWS} rows with a target, but the source has {self._rows.row_count}"
            )
            hint = "pass more held-out rows"
            raise TreeError(
                reason, f"{hint}, or a model without this group" if "group_by" in model.training_info else hint
            )
        calibration = self._calibrate_intervals() if model.is_regression else self._calibrate_probabilities()
        return replace(model, training_info=model.training_info | {CALIBRATION_KEY: calibration.format_info()})

    def _calibrate_intervals(self) -> IntervalCalibration:
        assert self._feature_reader
        features = self._feature_reader.list_features()
        fields, hashes = self._rows.draw_sample(choose_sample_size(features))
        rows = HeldOutRows(
            keys=hashes,
            values=fields[_FIRST_OUTPUT + 1 :],
            predictions=fields[_FIRST_OUTPUT],
            targets=fields[_TARGET],
            weights=fields[_WEIGHT],
        )
        output = self._model.output
        link = output.link if isinstance(output, RawScores) else "identity"
        return calibrate_intervals(rows, features, link, self._context)

    def _calibrate_probabilities(self) -> ProbabilityCalibration:
        classes = self._model.classes
        self._target_reader.check_label_overlap()
        if unseen_labels := sorted(self._target_reader.labels[len(classes) :]):
            reason = f"the source has the labels {format_list(unseen_labels)}, which the model cannot predict"
            raise TreeError(reason, "filter out those rows, or train with them")
        fields, _ = self._rows.draw_sample(_MAX_PROBABILITY_CELLS // len(classes))
        labels = fields[_TARGET].astype(np.int64)
        if len(classes) > 1 and labels.min() == labels.max():
            raise TreeError(f"every row of the source has the label {classes[labels[0]]!r}", "pass rows of all classes")
        return calibrate_probabilities(fields[_FIRST_OUTPUT:].T.copy(), labels, fields[_WEIGHT], self._context)


class _FeatureReader:
    """Reads the features that a scale may depend on: the model's, used or not, whose columns the source has."""

    def __init__(self, model: Model, fields: list[Field]) -> None:
        candidates = filterfalse(is_learned, model.features) if model.is_regression else ()
        self._columns = [
            column
            for column in candidates
            if None not in find_column_indices([source.name for source in list_sources(column)], fields)
        ]
        self._plan = FeaturePlan(self._columns, model.session_time_zone)
        fields = self._plan.extend_fields(fields, "the source")
        self._binding = ColumnBinding(self._columns, fields, "the source", model.session_time_zone)
        self._dictionary = CategoryDictionary(len(self._columns))
        self._categories: list[list[str]] = [[] for _ in self._columns]
        self._category_hashes = [np.empty(0) for _ in self._columns]
        self._lock = threading.Lock()

    def read_features(self, chunk: Chunk) -> tuple[Array, Array]:
        """Return float64 (feature_count, row_count) values as in `HeldOutRows`, and an int64 hash of each row."""
        chunk = self._plan.extend_chunk(chunk)
        self._binding.check_chunk(chunk)
        views = self._binding.column_views.copy()
        chunk.bind_column_views(views)
        values = np.empty((len(views), len(chunk)))
        hashes = np.zeros(len(chunk), np.int64)
        with self._lock:
            for index, column in enumerate(self._columns):
                values[index] = self._dictionary.encode_view(index, views[index : index + 1], len(chunk))
                update_hashes(
                    self._hash_categories(index, values[index]) if column.is_categorical else values[index], hashes
                )
        return values, hashes

    def list_features(self) -> list[SampleFeature]:
        return list(map(SampleFeature, self._columns, self._categories, strict=True))

    def _hash_categories(self, index: int, codes: Array) -> Array:
        """The codes depend on the row order, so a row's hash takes those of the texts."""
        known_texts = self._categories[index]
        if self._dictionary.category_counts[index] > len(known_texts):
            new_values = self._dictionary.get_categories(index, self._binding.fields[index])[len(known_texts) :]
            new_texts = format_values(new_values, self._columns[index])
            known_texts += new_texts
            new_hashes = [zlib.crc32(text.encode()) for text in new_texts]
            self._category_hashes[index] = np.append(self._category_hashes[index], new_hashes)
        hashes = np.full(len(codes), np.nan)
        has_value = ~np.isnan(codes)
        hashes[has_value] = self._category_hashes[index][codes[has_value].astype(np.int64)]
        return hashes


class _RowStore:
    """Rows of float64 fields with their hashes, in blocks that are large enough to spill."""

    def __init__(self, context: ExecutionContext) -> None:
        self._context = context
        self._blocks: list[Array] = []
        self._pending: list[Array] = []
        self._hashes: list[Array] = []
        self.row_count = 0

    def append_rows(self, fields: Array, hashes: Array) -> None:
        """`fields` is (field_count, row_count)."""
        self._pending.append(fields)
        self._hashes.append(hashes)
        self.row_count += len(hashes)
        if sum(part.size for part in self._pending) > _BLOCK_CELLS:
            self._blocks.append(self._context.copy_array(np.hstack(self._pending)))
            self._pending = []

    def draw_sample(self, max_row_count: int) -> tuple[Array, Array]:
        """Return evenly spaced rows in the order of their hashes, so that copies of a row keep their share."""
        hashes = np.concatenate(self._hashes)
        sample_size = min(max_row_count, self.row_count)
        rows = hashes.argsort()[np.arange(sample_size) * self.row_count // sample_size]
        return _take_columns([*self._blocks, *self._pending], rows), hashes[rows]


def _take_columns(blocks: Sequence[Array], columns: Array) -> Array:
    """As `np.hstack(blocks)[:, columns]`, without a copy of the blocks."""
    result = np.empty((len(blocks[0]), len(columns)))
    start = 0
    for block in blocks:
        is_inside = (columns >= start) & (columns < start + block.shape[1])
        result[:, is_inside] = block[:, columns[is_inside] - start]
        start += block.shape[1]
    return result
