"""Permutation importance (Breiman, 2001): how much the loss rises when one feature's values are shuffled."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.casts import format_values
from duckdb_tree.data.column_views import Chunk
from duckdb_tree.data.dictionary import CategoryDictionary
from duckdb_tree.evaluation.decoded_rows import accept_decoded_numbers, create_chunk, encode_numbers, split_into_batches
from duckdb_tree.evaluation.evaluator import Evaluator
from duckdb_tree.inspection.schemas import IMPORTANCE_SCHEMA
from duckdb_tree.model.model import Model
from duckdb_tree.options import Options
from duckdb_tree.prediction.predictor import Predictor
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.hashing import combine_hash_float
from duckdb_tree.runtime.jit import Array, jit_kernel
from duckdb_tree.runtime.sorting import ROW_INDEX_MASK, sort_rows

_MIN_SHUFFLED_ROWS = 100_000  # fewer rows are shuffled repeatedly, to average out chance
_MAX_PERMUTATION_COUNT = 20
# The stored columns that follow the model's inputs.
_ACTUAL = -2
_WEIGHT = -1


class PermutationImportance(Evaluator):
    """Stores the rows, because a permutation pairs any two of them."""

    def __init__(self, model: Model, context: ExecutionContext, weight: Any, seed: Any) -> None:
        super().__init__(model, weight)
        self._context = context
        self._seed = Options.parse_arguments({"seed": seed}).seed
        self._inputs = model.input_columns
        self._dictionary = CategoryDictionary(len(self._inputs), context.allocate_array)
        # float64 (column_count, capacity), with categories as their indices in the dictionary
        self._columns = np.empty((len(self._inputs) + 2, 0))
        self._row_count = 0

    def append_chunk(self, chunk: Chunk) -> None:
        predictor, targets, rows = self._prepare_chunk(chunk)
        views = predictor.bind_input_views(chunk)
        with self._lock:
            columns = self._append_rows(len(targets.actual))
            for index in range(len(views)):
                columns[index] = self._dictionary.encode_view(index, views[index:], len(chunk))[rows]
            # The indices of unseen classes depend on row order, and their loss does not.
            columns[_ACTUAL] = np.minimum(targets.actual, len(self._model.classes) or np.inf)
            columns[_WEIGHT] = targets.weights

    def compute_result(self) -> pa.RecordBatch:
        """Return importances in descending order, or NULLs if there are no rows."""
        importances = np.full(len(self._model.features), 0.0 if self._row_count else np.nan)
        if self._row_count:
            importances[self._model.used_features] = self._compute_loss_increases()
        order = np.argsort(-importances, kind="stable")
        names = pa.array([feature.name for feature in self._model.features], pa.string()).take(order)
        return pa.record_batch([names, pa.array(importances[order], from_pandas=True)], schema=IMPORTANCE_SCHEMA)

    def _append_rows(self, row_count: int) -> Array:
        """Return an uninitialized view of the new rows."""
        start = self._row_count
        self._row_count = self._row_count + row_count
        if self._row_count > self._columns.shape[1]:
            stored = self._columns[:, :start]
            self._columns = self._context.allocate_array((len(stored), self._row_count + start), np.float64)
            self._columns[:, :start] = stored
        return self._columns[:, start : self._row_count]

    def _compute_loss_increases(self) -> Array:
        """Return float64 (input_count,)."""
        assert self._predictor
        model = accept_decoded_numbers(self._model)
        fields = self._predictor.binding.fields
        context = self._context
        columns = self._columns[:, : self._row_count]
        row_count = self._row_count
        categories = {
            index: self._dictionary.get_categories(index, fields[index])
            for index, feature in enumerate(self._inputs)
            if feature.is_categorical
        }

        def take_input(index: int, rows: Array) -> pa.Array:
            values = columns[index].take(rows)
            if index in categories:
                return categories[index].take(pa.array(values, from_pandas=True).cast(pa.int64()))
            return encode_numbers(values, pa.types.is_float32(fields[index].arrow_type))

        order = self._sort_rows(categories)
        generator = np.random.default_rng(self._seed)
        permutation_count = min(math.ceil(_MIN_SHUFFLED_ROWS / row_count), _MAX_PERMUTATION_COUNT)
        permutations = context.copy_array(np.broadcast_to(order, (permutation_count, row_count)))
        generator.permuted(permutations, axis=1, out=permutations)
        empty_chunk = create_chunk(model, [take_input(index, order[:0]) for index in range(len(fields))], 0)
        predictor = Predictor(model, empty_chunk.get_fields())
        batches = split_into_batches(model, permutations.size)

        def sum_increases(batch_index: int) -> Array:
            donors = permutations.reshape(-1)[batches[batch_index]]
            rows = order[np.arange(*batches[batch_index].indices(permutations.size)) % row_count]
            inputs = [take_input(index, rows) for index in range(len(fields))]
            actual = columns[_ACTUAL].take(rows)
            weights = columns[_WEIGHT].take(rows)
            increases = np.empty(len(inputs))
            losses = _compute_losses(model, predictor, inputs, actual)
            for index in range(len(inputs)):
                context.raise_if_cancelled()
                shuffled = [*inputs[:index], take_input(index, donors), *inputs[index + 1 :]]
                increases[index] = (weights * (_compute_losses(model, predictor, shuffled, actual) - losses)).sum()
            context.progress = batch_index / len(batches)
            return increases

        sums = context.parallel_map(sum_increases, range(len(batches)), 50 * permutations.size * len(fields))
        return np.sum(sums, axis=0) / permutation_count / math.fsum(columns[_WEIGHT])

    def _sort_rows(self, categories: dict[int, pa.Array]) -> Array:
        """Return the int64 row indices in an order that depends only on the rows' values."""
        hashes, order = (self._context.allocate_array(self._row_count, np.int64) for _ in range(2))
        hashes[:] = 0
        for index, values in enumerate(self._columns):
            texts = format_values(categories[index], self._inputs[index]) if len(categories.get(index, ())) else []
            _update_hashes(values, pc.rank(pa.array(texts, pa.large_string())).to_numpy().astype(np.float64), hashes)
        hashes &= 2**62 - 1  # the bits of a finite double
        sort_rows(hashes.view(np.float64), order)
        order &= ROW_INDEX_MASK
        return order


def _compute_losses(model: Model, predictor: Predictor, inputs: list[pa.Array], actual: Array) -> Array:
    values = predictor.predict_values(create_chunk(model, inputs, len(actual)))
    return model.loss.compute_metric(actual, values)


@jit_kernel
def _update_hashes(values: Array, category_ranks: Array, hashes: Array) -> None:
    """A category's index depends on row order, so its rank is hashed instead."""
    for row in range(len(hashes)):
        is_category = len(category_ranks) > 0 and not np.isnan(values[row])
        hashes[row] = combine_hash_float(hashes[row], category_ranks[int(values[row])] if is_category else values[row])
