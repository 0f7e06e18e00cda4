"""Permutation importance (Breiman, 2001): how much the loss rises when one source column's values are shuffled."""

import math
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.casts import format_values
from duckdb_tree.data.column_binding import ColumnBinding
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.column_views import Chunk
from duckdb_tree.data.dictionary import CategoryDictionary
from duckdb_tree.evaluation.decoded_rows import accept_decoded_numbers, create_chunk, encode_numbers, split_into_batches
from duckdb_tree.evaluation.evaluator import Evaluator
from duckdb_tree.features.base import Feature, list_sources
from duckdb_tree.features.chunks import FeaturePlan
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
_EXPOSURE = -3  # only if the model has one
_ACTUAL = -2
_WEIGHT = -1


class PermutationImportance(Evaluator):
    """Stores the rows, because a permutation pairs any two of them.

    It stores the features, which have a fixed size, instead of their source columns. Shuffling a column moves all its
    features together. Only the features of a pair of columns are computed again, so their inputs are stored too.
    """

    def __init__(self, model: Model, context: ExecutionContext, weight: Any, seed: Any) -> None:
        super().__init__(model, weight)
        self._context = context
        self._seed = Options.parse_arguments({"seed": seed}).seed
        self._pair_features = [item for item in model.used_columns if _is_pair_feature(item)]
        pair_inputs = [column for feature in self._pair_features for column in feature.transform.inputs]
        self._inputs = list({column.name: column for column in (*model.used_columns, *pair_inputs)}.values())
        self._index_by_name = {column.name: index for index, column in enumerate(self._inputs)}
        self._plan = FeaturePlan(self._inputs, model.session_time_zone)
        self._binding: ColumnBinding | None = None
        self._dictionary = CategoryDictionary(len(self._inputs), context.allocate_array)
        # float64 (column_count, capacity), with categories as their indices in the dictionary
        self._columns = np.empty((len(self._inputs) + (3 if model.exposure_column else 2), 0))
        self._row_count = 0

    def append_chunk(self, chunk: Chunk) -> None:
        predictor, targets, rows = self._prepare_chunk(chunk)
        exposures = predictor.read_exposures(chunk)
        chunk = self._plan.extend_chunk(chunk)
        with self._lock:
            if not self._binding:
                self._binding = ColumnBinding(
                    self._inputs, chunk.get_fields(), "the row", self._model.session_time_zone
                )
            self._binding.check_chunk(chunk)
            views = self._binding.column_views.copy()
            chunk.bind_column_views(views)
            columns = self._append_rows(len(targets.actual))
            for index in range(len(views)):
                columns[index] = self._dictionary.encode_view(index, views[index:], len(chunk))[rows]
            # The indices of unseen classes depend on row order, and their loss does not.
            columns[_ACTUAL] = np.minimum(targets.actual, len(self._model.classes) or np.inf)
            columns[_WEIGHT] = targets.weights
            if exposures is not None:
                columns[_EXPOSURE] = exposures[rows]

    def compute_result(self) -> pa.RecordBatch:
        """Return importances in descending order, or NULLs if there are no rows."""
        source_names = self._model.source_names
        importances = np.full(len(source_names), 0.0 if self._row_count else np.nan)
        if self._row_count:
            used_names = {column.name for column in self._model.used_sources}
            is_used = np.array([name in used_names for name in source_names], bool)
            importances[is_used] = self._compute_loss_increases()
        order = np.argsort(-importances, kind="stable")
        names = pa.array(source_names, pa.string()).take(order)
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
        """Return float64 with an element for each of the model's `used_sources`."""
        assert self._binding
        model = accept_decoded_numbers(self._model)
        fields = self._binding.fields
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

        def create_input_chunk(inputs: list[pa.Array], rows: Array) -> Chunk:
            arrays = inputs[: len(model.used_features)]
            if model.exposure_column:
                arrays.append(pa.array(columns[_EXPOSURE].take(rows)))
            return create_chunk(model, arrays, len(rows))

        def compute_losses(inputs: list[pa.Array], rows: Array, actual: Array) -> Array:
            return model.loss.compute_metric(actual, predictor.predict_values(create_input_chunk(inputs, rows)))

        order = self._sort_rows(categories)
        generator = np.random.default_rng(self._seed)
        permutation_count = min(math.ceil(_MIN_SHUFFLED_ROWS / row_count), _MAX_PERMUTATION_COUNT)
        permutations = context.copy_array(np.broadcast_to(order, (permutation_count, row_count)))
        generator.permuted(permutations, axis=1, out=permutations)
        feature_indices = range(len(model.used_features))
        input_indices_by_source = self._group_inputs_by_source()
        empty_chunk = create_input_chunk([take_input(index, order[:0]) for index in feature_indices], order[:0])
        predictor = Predictor(model, empty_chunk.get_fields())
        batches = split_into_batches(model, permutations.size)

        def sum_increases(batch_index: int) -> Array:
            donors = permutations.reshape(-1)[batches[batch_index]]
            rows = order[np.arange(*batches[batch_index].indices(permutations.size)) % row_count]
            inputs = [take_input(index, rows) for index in range(len(fields))]
            actual = columns[_ACTUAL].take(rows)
            weights = columns[_WEIGHT].take(rows)
            increases = np.empty(len(input_indices_by_source))
            losses = compute_losses(inputs, rows, actual)
            for index, (source_name, input_indices) in enumerate(input_indices_by_source.items()):
                context.raise_if_cancelled()
                shuffled = inputs.copy()
                for input_index in input_indices:
                    shuffled[input_index] = take_input(input_index, donors)
                self._update_pair_features(shuffled, source_name)
                increases[index] = (weights * (compute_losses(shuffled, rows, actual) - losses)).sum()
            context.progress = batch_index / len(batches)
            return increases

        sums = context.parallel_map(sum_increases, range(len(batches)), 50 * permutations.size * len(fields))
        return np.sum(sums, axis=0) / permutation_count / math.fsum(columns[_WEIGHT])

    def _group_inputs_by_source(self) -> dict[str, list[int]]:
        """Return the indices of the stored inputs that depend on each source column alone."""
        indices_by_source: dict[str, list[int]] = {column.name: [] for column in self._model.used_sources}
        for index, column in enumerate(self._inputs):
            if not _is_pair_feature(column):
                indices_by_source[list_sources(column)[0].name].append(index)
        return indices_by_source

    def _update_pair_features(self, inputs: list[pa.Array], source_name: str) -> None:
        for feature in self._pair_features:
            if any(source.name == source_name for source in list_sources(feature)):
                keys = [inputs[self._index_by_name[column.name]] for column in feature.transform.inputs]
                [values] = feature.transform.compute_arrays(keys, [feature.part])
                inputs[self._index_by_name[feature.name]] = values.cast(pa.float64())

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


def _is_pair_feature(column: Column) -> TypeGuard[Feature]:
    return len(list_sources(column)) > 1


@jit_kernel
def _update_hashes(values: Array, category_ranks: Array, hashes: Array) -> None:
    """A category's index depends on row order, so its rank is hashed instead."""
    for row in range(len(hashes)):
        is_category = len(category_ranks) > 0 and not np.isnan(values[row])
        hashes[row] = combine_hash_float(hashes[row], category_ranks[int(values[row])] if is_category else values[row])
