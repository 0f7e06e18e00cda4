"""Partial dependence (Friedman, 2001): the mean prediction if every row had the same value in one source column."""

import math
import threading

import numpy as np
import pyarrow as pa

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.data.casts import format_values
from duckdb_tree.data.column_matching import find_column, find_column_indices, fold_case
from duckdb_tree.data.column_types import TypeCategory
from duckdb_tree.data.column_views import create_column_views
from duckdb_tree.data.dictionary import CategoryDictionary
from duckdb_tree.errors import Argument, TreeError, suggest_name
from duckdb_tree.evaluation.decoded_rows import split_into_batches
from duckdb_tree.evaluation.evaluator import find_positive_class
from duckdb_tree.evaluation.target_reader import choose_format_column
from duckdb_tree.features.base import list_all_sources
from duckdb_tree.inspection.schemas import PARTIAL_DEPENDENCE_SCHEMA
from duckdb_tree.model.model import Model
from duckdb_tree.model.model_set import sort_keys
from duckdb_tree.prediction.predictor import Predictor
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array

_GRID_SIZE = 100


class PartialDependence:
    """Stores the model's source columns, because the grid depends on all rows. It is thread-safe.

    It predicts the rows once for each value, so derived features and the exposure follow as they do in `predict`.
    """

    takes_arrow = True

    def __init__(self, model: Model, context: ExecutionContext, feature: str | None, label: str | None) -> None:
        self._model = model
        self._context = context
        self._feature_name = _find_feature_name(model, feature)
        self._output_index = _find_output_index(model, label)
        self._stored_indices: list[int] | None = None  # among the source's fields; the feature is first
        self._parts: list[pa.StructArray] = []
        self._lock = threading.Lock()

    def append_chunk(self, chunk: ArrowChunk) -> None:
        with self._lock:
            if self._stored_indices is None:
                self._stored_indices = self._select_fields(chunk)
        names = [chunk.rows.type[index].name for index in self._stored_indices]
        self._parts.append(pa.StructArray.from_arrays(chunk.read_arrow_columns(self._stored_indices), names=names))

    def compute_result(self) -> pa.Table:
        """Return a row for each value of the grid, in ascending order, with a missing value last."""
        if not any(map(len, self._parts)):
            return PARTIAL_DEPENDENCE_SCHEMA.empty_table()
        chunk = ArrowChunk(pa.concat_arrays(self._parts))
        self._parts.clear()
        grid_rows, texts = self._choose_grid(chunk)
        means = self._compute_mean_predictions(chunk, grid_rows)
        return pa.table([texts, means], schema=PARTIAL_DEPENDENCE_SCHEMA)

    def _select_fields(self, chunk: ArrowChunk) -> list[int]:
        fields = chunk.get_fields()
        Predictor(self._model, fields)  # reports a missing column, with the names of all fields as suggestions
        feature_index = find_column(self._feature_name, fields, role="the feature")
        field = fields[feature_index]
        if field.type_category is TypeCategory.OTHER and not field.is_null_type:
            reason = t"{Argument('feature', self._feature_name)} has the type {field.arrow_type}, which has no grid"
            raise TreeError(reason, "pass a column of numbers, dates or text")
        input_indices = find_column_indices([column.name for column in self._model.input_columns], fields)
        return [feature_index, *(index for index in input_indices if index not in (None, feature_index))]

    def _choose_grid(self, chunk: ArrowChunk) -> tuple[Array, list[str | None]]:
        """Return the index of a row that has each value of the grid, and the values as text."""
        field = chunk.get_fields()[0]
        column = choose_format_column(field)
        categorical_names = {source.name for source in list_all_sources(self._model.features) if source.is_categorical}
        has_categorical_type = field.type_category in (TypeCategory.TEXT, TypeCategory.BOOLEAN)
        is_categorical = has_categorical_type or self._feature_name in categorical_names
        views = create_column_views([field], [0], [is_categorical])
        chunk.bind_column_views(views)
        dictionary = CategoryDictionary(1)
        keys = dictionary.encode_view(0, views, len(chunk))
        is_missing = np.isnan(keys)

        rows = np.flatnonzero(~is_missing)
        texts: list[str | None] = []
        if len(rows):
            _, first_indices, row_counts = np.unique(keys[rows], return_index=True, return_counts=True)
            rows = rows[first_indices]
            if is_categorical:
                order, sorted_texts = sort_keys(dictionary.get_categories(0, field), column)
                selected = np.sort(np.argsort(-row_counts[order], kind="stable")[:_GRID_SIZE])
                rows = rows[order[selected]]
                texts += [sorted_texts[index] for index in selected]
            else:
                rows = rows[_select_quantiles(row_counts)]
                texts += format_values(chunk.rows.field(0).take(rows), column)
        if is_missing.any():
            return np.append(rows, is_missing.argmax()), [*texts, None]
        return rows, texts

    def _compute_mean_predictions(self, chunk: ArrowChunk, grid_rows: Array) -> list[float]:
        context = self._context
        predictor = Predictor(self._model, chunk.get_fields())
        feature_values = chunk.rows.field(0)
        batches = [chunk.rows[rows] for rows in split_into_batches(self._model, len(chunk))]

        def sum_predictions(batch: pa.StructArray, grid_row: int) -> float:
            context.raise_if_cancelled()
            arrays = batch.flatten()
            arrays[0] = feature_values.take(np.full(len(batch), grid_row))
            modified = ArrowChunk(pa.StructArray.from_arrays(arrays, type=batch.type))
            return predictor.predict_values(modified)[:, self._output_index].sum()

        def compute_mean(grid_row: int) -> float:
            total = math.fsum(sum_predictions(batch, grid_row) for batch in batches)
            context.progress += 1 / len(grid_rows)
            return total / len(chunk)

        context.progress = 0.0
        work = 50 * len(grid_rows) * len(chunk) * self._model.tree_count
        return context.parallel_map(compute_mean, grid_rows.tolist(), work)


def _select_quantiles(row_counts: Array) -> Array:
    """Return indices of sorted distinct values: all of a few, or else the median of each equal share of the rows."""
    if len(row_counts) <= _GRID_SIZE:
        return np.arange(len(row_counts))
    ranks = (np.arange(_GRID_SIZE) + 0.5) / _GRID_SIZE * row_counts.sum()
    return np.unique(row_counts.cumsum().searchsorted(ranks))


def _find_feature_name(model: Model, feature: str | None) -> str:
    """Return the model's spelling. A column that it skipped or never splits on is valid, and has a constant mean."""
    if feature is None:
        raise TreeError(t"{Argument('feature')} cannot be NULL", "pass a column's name in single quotes")
    input_names = [column.name for column in model.input_columns]
    names = [*model.source_names, *input_names, *model.training_info["skipped_columns"]]
    for name in names:
        if fold_case(name) == fold_case(feature):
            return name
    raise TreeError(f"the model has no feature {feature!r}", suggest_name(feature, model.source_names))


def _find_output_index(model: Model, label: str | None) -> int:
    if model.is_regression and label is None:
        return 0
    positive_class = find_positive_class(model, label)
    if positive_class is None and len(model.classes) > 1:
        reason = f"partial dependence applies to one class, and the model has {len(model.classes):,}"
        raise TreeError(reason, t"select it with {Argument('label')}")
    return positive_class or 0
