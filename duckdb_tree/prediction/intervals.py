"""Prediction intervals of a Model or a ModelSet. conversion/calibration_sql.py repeats the arithmetic."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.data.column_matching import find_column_indices
from duckdb_tree.data.column_views import Chunk, Field
from duckdb_tree.features.chunks import ExtendedChunk
from duckdb_tree.model.calibration import DEFAULT_COVERAGE, check_coverages
from duckdb_tree.model.model import Model
from duckdb_tree.model.model_set import ModelSet, name_group_in_errors
from duckdb_tree.model.scale_model import PREDICTION_COLUMN, create_scale_model, create_scale_model_set
from duckdb_tree.prediction.group_router import NO_GROUP
from duckdb_tree.prediction.grouped import GroupedPredictor
from duckdb_tree.prediction.predictor import Predictor
from duckdb_tree.runtime.jit import Array


class Intervals(NamedTuple):
    """Both are float64 (row_count,), and NaN for a row whose group has no model."""

    lower: Array
    upper: Array


class IntervalPredictor:
    """Turns the predictions of chunks that have the given `fields` into intervals. It is thread-safe."""

    def __init__(self, model: Model | ModelSet, fields: list[Field]) -> None:
        model.require_regression()
        self._model = model
        self._fields = fields
        fields = fields + _create_prediction_chunk(np.empty(0)).get_fields()
        if isinstance(model, ModelSet):
            self._models = model.models
            self._scale_predictor: Predictor = GroupedPredictor(create_scale_model_set(model), fields)
        else:
            model.require_intervals()
            self._models = [model]
            self._scale_predictor = Predictor(create_scale_model(model), fields)
        self._last_parameters: tuple[float, Array] | None = None

    @classmethod
    def for_evaluation(cls, model: Model, fields: list[Field]) -> IntervalPredictor | None:
        """Return None if there are no intervals of DEFAULT_COVERAGE, or the rows lack a column that they need."""
        calibration = model.interval_calibration
        if not calibration or not calibration.supports_coverage(DEFAULT_COVERAGE):
            return None
        if None in find_column_indices([column.name for column in model.interval_sources], fields):
            return None
        return cls(model, fields)

    def compute_intervals(
        self, chunk: Chunk, predictions: Array, coverage: float | Array = DEFAULT_COVERAGE
    ) -> Intervals:
        """`predictions` and a `coverage` for each row are float64 (row_count,)."""
        coverages = np.atleast_1d(coverage)
        check_coverages(coverages)
        chunk = ExtendedChunk(chunk, self._fields, _create_prediction_chunk(predictions))
        scales = self._scale_predictor.predict_values(chunk)[:, 0]
        groups = self._scale_predictor.find_groups(chunk)
        if len(coverages) and coverages.min() == coverages.max():
            parameters = self._look_up_parameters(groups, coverages.item(0))
        else:
            parameters = np.full((4, len(groups)), np.nan)
            for group in np.unique(groups[groups != NO_GROUP]).tolist():
                parameters[:, groups == group] = self._compute_parameters(group, coverages[groups == group])
        lower_quantiles, upper_quantiles, minimum, maximum = parameters
        lower = predictions + lower_quantiles * scales
        upper = predictions + upper_quantiles * scales
        return Intervals(lower.clip(minimum, maximum), upper.clip(minimum, maximum))

    def _look_up_parameters(self, groups: Array, coverage: float) -> Array:
        """A group's are computed when it first has a row, since a small one may not support the coverage."""
        last_parameters = self._last_parameters
        if last_parameters and last_parameters[0] == coverage:
            table = last_parameters[1]
        else:
            table = np.full((4, len(self._models) + 1), np.nan)  # the last column is for NO_GROUP
        is_unknown = np.isnan(table[0, groups]) & (groups != NO_GROUP)
        if is_unknown.any():
            table = table.copy()  # other threads may be reading it
            for group in np.unique(groups[is_unknown]).tolist():
                table[:, [group]] = self._compute_parameters(group, np.array([coverage]))
            self._last_parameters = coverage, table
        return table.take(groups, axis=1) if isinstance(self._model, ModelSet) else table[:, :1]

    def _compute_parameters(self, group: int, coverages: Array) -> Array:
        """Return float64 (4, len(coverages)): the lower and upper quantiles, and the least and greatest bound."""
        if not isinstance(self._model, ModelSet):
            return _compute_parameters(self._model, coverages)
        with name_group_in_errors(self._model.key_column, self._model.keys[group]):
            return _compute_parameters(self._models[group], coverages)


def _compute_parameters(model: Model, coverages: Array) -> Array:
    calibration = model.require_intervals()
    return np.array(np.broadcast_arrays(*calibration.find_quantiles(coverages), *calibration.bounds))


def _create_prediction_chunk(predictions: Array) -> ArrowChunk:
    return ArrowChunk(pa.StructArray.from_arrays([pa.array(predictions)], names=[PREDICTION_COLUMN.name]))
