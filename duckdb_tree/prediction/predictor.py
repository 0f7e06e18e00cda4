"""Predicting chunks of rows with a Model."""

import functools
from collections.abc import Sequence

import numpy as np

from duckdb_tree.data.column_binding import ColumnBinding
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.column_views import Chunk, Field
from duckdb_tree.data.exposure import check_exposures
from duckdb_tree.data.number_reader import NumberReader
from duckdb_tree.features.chunks import FeaturePlan
from duckdb_tree.model.model import Model
from duckdb_tree.model.signature import ModelSignature
from duckdb_tree.prediction.bitmap_planner import plan_bitmap_traversal
from duckdb_tree.prediction.bitmap_traversal import BitmapPlan, bind_bitmap_kernel
from duckdb_tree.prediction.class_entries import ClassEntries, ProbabilityCalibrator
from duckdb_tree.prediction.compiler import compile_model
from duckdb_tree.prediction.grouped_traversal import CompiledGroups
from duckdb_tree.prediction.traversal import BitmapKernel, PredictionOutputs, PredictionScratch, run_prediction
from duckdb_tree.runtime.bitmaps import BITMAP_BITS
from duckdb_tree.runtime.jit import Array

MAX_SMALL_CHUNK_ROWS = 32  # so few rows do not wait for a bitmap plan, which would hardly help them
_TILE_SIZE = 256
_INPUT_PADDING = 8
_NO_BITMAP_KERNEL = BitmapKernel(_TILE_SIZE + 1, 0, np.empty(0, np.uint8), np.empty(0, np.int64))
_NO_OUTPUTS = PredictionOutputs._make(np.empty(0, dtype) for dtype in ("u4", "u4", "u4", "f8", "i8"))


class Predictor:
    """A model, bound to chunks that have the given `fields`. It is thread-safe.

    Its attributes and methods also hold for its subclass for a ModelSet. A Model is one group, which all rows are in.
    """

    compiled_groups: CompiledGroups | None = None

    def __init__(
        self, model: Model, fields: list[Field], key_columns: Sequence[Column] = (), plan: FeaturePlan | None = None
    ) -> None:
        """`key_columns` are bound after the model's inputs. `plan` replaces that of the model's derived features."""
        self.signature: ModelSignature = model
        self.nodes = model.nodes  # what `predict_leaves` indexes
        self._model = model
        self._input_count = len(model.used_features)
        self._output_count = model.output_count
        self._exposure_reader = None
        if exposure := model.exposure_column:
            self._exposure_reader = NumberReader(exposure.name, fields, role="the exposure", container="the row")
        self._plan = plan or FeaturePlan(model.used_columns, model.session_time_zone)
        fields = self._plan.extend_fields(fields, "the row")
        self.binding = ColumnBinding([*model.used_columns, *key_columns], fields, "the row", model.session_time_zone)
        self._column_views = self.binding.column_views
        input_types = [field.arrow_type for field in self.binding.fields[: self._input_count]]
        self.compiled_model = compile_model(model, input_types)

    @property
    def group_models(self) -> list[Model]:
        return [self._model]

    @property
    def dense_node_values(self) -> Array | None:
        """float64: the flattened `Tree.outputs` of each group in turn, unless they would be too large."""
        return self.nodes.outputs.ravel() if self.nodes.has_dense_outputs else None

    def find_groups(self, chunk: Chunk) -> Array:
        """Return int64 (row_count,) indices into `group_models`, or NO_GROUP."""
        return np.zeros(len(chunk), np.int64)

    def find_unmodeled_rows(self, chunk: Chunk) -> Array | None:
        """Return bool (row_count,): whether the row's group has no model. None means that every row has one."""
        return None

    def extend_chunk(self, chunk: Chunk) -> Chunk:
        """Return the chunk with the derived features that the model uses."""
        return self._plan.extend_chunk(chunk)

    def bind_input_views(self, chunk: Chunk) -> Array:
        """Return a column view for each used feature. `chunk` is a result of `extend_chunk`, and owns the values."""
        views = self._column_views.copy()
        self._bind_chunk(chunk, views)
        return views[: self._input_count]

    def read_exposures(self, chunk: Chunk) -> Array | None:
        """Return float64 (row_count,), or None if the model has no exposure."""
        if not self._exposure_reader:
            return None
        exposures = self._exposure_reader.read_values(chunk)
        check_exposures(exposures, self._exposure_reader.name)
        return exposures

    def create_scratch(self, max_row_count: int) -> PredictionScratch:
        """It also serves a chunk of over `max_row_count` rows, but maybe more slowly."""
        plan = self.bitmap_plan if max_row_count > MAX_SMALL_CHUNK_ROWS else None
        if plan and max_row_count < plan.min_row_count:
            plan = None
        tile_size = BITMAP_BITS if plan else _TILE_SIZE
        # Without padding, the inputs of one row would all compete for the same cache sets.
        inputs = np.empty((len(self._column_views), tile_size + _INPUT_PADDING))
        active_rows = np.empty(tile_size, np.uint32)
        row_nodes = np.zeros(tile_size, np.uint32)
        sums = np.empty((tile_size + 1, self._output_count))
        kernel = bind_bitmap_kernel(plan, inputs, row_nodes) if plan else _NO_BITMAP_KERNEL
        return PredictionScratch(self._column_views.copy(), inputs, active_rows, row_nodes, sums, kernel)

    @functools.cached_property
    def bitmap_plan(self) -> BitmapPlan | None:
        return plan_bitmap_traversal(self.compiled_model, self.nodes.weight)

    def predict_leaves(self, chunk: Chunk) -> Array:
        """Return uint32 (row_count, tree_count) node indices."""
        leaves = np.empty((len(chunk), self._model.tree_count), np.uint32)
        self._run_kernel(chunk, leaves=leaves.ravel())
        return leaves

    def predict_classes(self, chunk: Chunk) -> Array:
        """Return uint32 (row_count,) class indices."""
        if self._calibrator:
            return self.predict_class_entries(chunk).find_best_classes()
        return self._run_kernel(chunk, classes=np.empty(len(chunk), np.uint32)).classes

    def predict_values(self, chunk: Chunk) -> Array:
        """Return float64 (row_count, class_count) probabilities or, for regression, (row_count, 1) values.

        The values include the rows' exposures, which the kernel does not read.
        """
        if self._calibrator:
            return self.predict_class_entries(chunk).probabilities.reshape(-1, self._output_count)
        return self._predict_uncalibrated_values(chunk)

    def predict_classes_and_values(self, chunk: Chunk) -> tuple[Array, Array]:
        """Return the results of `predict_classes` and `predict_values`, from one traversal."""
        if self._calibrator:
            values = self.predict_values(chunk)
            return values.argmax(axis=1).astype(np.uint32), values
        classes = np.empty(len(chunk), np.uint32)
        values = np.empty((len(chunk), self._output_count))
        self._run_kernel(chunk, classes=classes, values=values.ravel())
        return classes, values

    def predict_class_entries(self, chunk: Chunk) -> ClassEntries:
        entries = self._predict_uncalibrated_entries(chunk)
        if self._calibrator:
            return self._calibrator.calibrate_entries(entries, self.find_groups(chunk))
        return entries

    def predict_class_probability(self, chunk: Chunk, class_indices: Array) -> Array:
        """Return the float64 (row_count,) probabilities of the uint32 (row_count,) `class_indices`."""
        if self._calibrator:
            return self.predict_class_entries(chunk).take_probabilities(class_indices)
        return self._run_kernel(chunk, requested_classes=class_indices, values=np.empty(len(chunk))).values

    def find_likelihood_entries(self, chunk: Chunk) -> Array:
        """Return int64 (row_count, input_count): each value's entry in its leaf's likelihood table, or -1."""
        entries = np.full((len(chunk), len(self._column_views)), -1)
        self._run_kernel(chunk, likelihood_entries=entries.ravel())
        return entries

    @functools.cached_property
    def _calibrator(self) -> ProbabilityCalibrator | None:
        return ProbabilityCalibrator(self.group_models) if self.signature.has_calibrated_probabilities else None

    def _predict_uncalibrated_values(self, chunk: Chunk) -> Array:
        values = self._run_kernel(chunk, values=np.empty(len(chunk) * self._output_count)).values
        if (exposures := self.read_exposures(chunk)) is not None:
            values *= exposures
        return values.reshape(-1, self._output_count)

    def _predict_uncalibrated_entries(self, chunk: Chunk) -> ClassEntries:
        return ClassEntries.from_matrix(self._predict_uncalibrated_values(chunk))

    def _bind_chunk(self, chunk: Chunk, column_views: Array) -> None:
        self.binding.check_chunk(chunk)
        chunk.bind_column_views(column_views)

    def _run_kernel(self, chunk: Chunk, **buffers: Array) -> PredictionOutputs:
        scratch = self.create_scratch(len(chunk))
        outputs = _NO_OUTPUTS._replace(**buffers)
        chunk = self.extend_chunk(chunk)
        self._bind_chunk(chunk, scratch.column_views)
        self._predict_rows(scratch, len(chunk), outputs)
        return outputs

    def _predict_rows(self, scratch: PredictionScratch, row_count: int, outputs: PredictionOutputs) -> None:
        run_prediction(self.compiled_model, scratch, row_count, outputs)
