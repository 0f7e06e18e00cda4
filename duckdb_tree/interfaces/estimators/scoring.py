"""Scoring of Arrow tables with a loaded model. No query runs, because binding one takes milliseconds."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.data.column_types import TypeCategory
from duckdb_tree.data.column_views import Chunk
from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.sql.model_cache import LoadedModel
from duckdb_tree.model.node_table.reader import read_node_table
from duckdb_tree.prediction.predictor import Predictor
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array

_MAX_CHUNK_ROWS = 32_768
_MIN_PARALLEL_ROWS = 2_048
_COST_PER_VALUE = 20  # in the units of ExecutionContext

type ChunkFunction = Callable[[Predictor, Chunk], Array]


class TableScorer:
    """It is thread-safe, and pickles as its node table, which later releases can read."""

    def __init__(self, node_table: pa.Table) -> None:
        self._node_table = node_table
        self._model = LoadedModel(read_node_table(node_table), node_table.nbytes)
        self.signature = self._model.signature
        self._input_by_name = {fold_case(column.name): column for column in self.signature.input_columns}
        self._last_predictor: tuple[pa.DataType, Predictor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._node_table,)

    def is_input(self, column_name: str) -> bool:
        return fold_case(column_name) in self._input_by_name

    def is_numeric_input(self, column_name: str) -> bool:
        column = self._input_by_name.get(fold_case(column_name))
        return column is not None and column.type_category is TypeCategory.NUMBER

    def score_table(self, function: ChunkFunction, table: pa.Table, thread_count: int) -> Array:
        """Concatenate the results of `function` for each chunk of a table that has rows."""

        def score_batch(batch: pa.RecordBatch) -> Array:
            chunk = ArrowChunk(batch.to_struct_array())
            return function(self._get_predictor(chunk), chunk)

        chunk_rows = min(max(-(-len(table) // thread_count), _MIN_PARALLEL_ROWS), _MAX_CHUNK_ROWS)
        batches = [batch for batch in table.to_batches(chunk_rows) if len(batch)]
        if len(batches) == 1:
            return score_batch(batches[0])
        cost = len(table) * len(self._input_by_name) * _COST_PER_VALUE
        with contextlib.closing(ExecutionContext(thread_count)) as context:
            return np.concatenate(context.parallel_map(score_batch, batches, cost))

    def _get_predictor(self, chunk: ArrowChunk) -> Predictor:
        """Comparing Arrow types is far cheaper than listing a chunk's fields."""
        last_predictor = self._last_predictor
        if last_predictor is None or last_predictor[0] != chunk.rows.type:
            last_predictor = chunk.rows.type, self._model.get_predictor(chunk.get_fields())
            self._last_predictor = last_predictor
        return last_predictor[1]


def predict_numbers(predictor: Predictor, chunk: Chunk) -> Array:
    """Return float64 (row_count,), with NaN for a row whose group has no model."""
    values = predictor.predict_values(chunk)[:, 0]
    if (is_unmodeled := predictor.find_unmodeled_rows(chunk)) is not None:
        values[is_unmodeled] = np.nan
    return values


def predict_probabilities(predictor: Predictor, chunk: Chunk) -> Array:
    """Return float64 (row_count, class_count), with NaN for a row whose group has no model."""
    is_unmodeled = predictor.find_unmodeled_rows(chunk)
    if is_unmodeled is None:
        return predictor.predict_values(chunk)
    entries = predictor.predict_class_entries(chunk)  # a group can lack classes
    probabilities = np.zeros((len(chunk), len(predictor.signature.classes)))
    entry_rows = np.arange(len(chunk)).repeat(np.diff(entries.offsets))
    probabilities[entry_rows, entries.classes] = entries.probabilities
    probabilities[is_unmodeled] = np.nan
    return probabilities


def predict_class_indices(predictor: Predictor, chunk: Chunk) -> Array:
    """Return uint32 (row_count,). An array of labels has no NULL, so a row whose group has no model is an error."""
    is_unmodeled = predictor.find_unmodeled_rows(chunk)
    if is_unmodeled is not None and is_unmodeled.any():
        reason = "X has a value of the column in group_by that has no model"
        raise TreeError(reason, "omit those rows, for which predict_proba returns NaN")
    return predictor.predict_classes(chunk)
