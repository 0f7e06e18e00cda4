"""The derived features of a ModelSet, whose groups have their own lookup tables under the same names."""

import functools

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_views import Chunk
from duckdb_tree.features.base import is_learned
from duckdb_tree.features.chunks import FeaturePlan
from duckdb_tree.model.model_set import ModelSet
from duckdb_tree.prediction.group_router import NO_GROUP, GroupRouter


class GroupedFeaturePlan(FeaturePlan):
    """A learned feature is NULL in the rows of a group that lacks it. The other features are computed for all rows."""

    def __init__(self, model_set: ModelSet, router: GroupRouter) -> None:
        super().__init__(model_set.used_columns, model_set.session_time_zone)
        self._model_set = model_set
        self._router = router
        self._shared_plan = FeaturePlan([item for item in self.features if not is_learned(item)], self._time_zone)
        self._learned_names = [feature.name for feature in self.features if is_learned(feature)]

    @functools.cached_property
    def _group_plans(self) -> list[FeaturePlan]:
        return [
            FeaturePlan(filter(is_learned, model.used_columns), self._time_zone) for model in self._model_set.models
        ]

    def _compute_chunk_arrays(self, chunk: Chunk, sources: dict[str, pa.Array]) -> list[pa.Array]:
        shared_arrays = self._shared_plan.compute_arrays(lambda column: sources[column.name])
        arrays = {feature.name: array for feature, array in zip(self._shared_plan.features, shared_arrays, strict=True)}
        if self._learned_names:
            arrays |= self._compute_learned_arrays(chunk, sources)
        return [arrays[feature.name] for feature in self.features]

    def _compute_learned_arrays(self, chunk: Chunk, sources: dict[str, pa.Array]) -> dict[str, pa.Array]:
        values_by_name = {name: np.full(len(chunk), np.nan) for name in self._learned_names}

        def fill_group(plan: FeaturePlan, rows: np.ndarray) -> None:
            arrays = plan.compute_arrays(lambda column: sources[column.name].take(rows))
            for feature, array in zip(plan.features, arrays, strict=True):
                values_by_name[feature.name][rows] = array.to_numpy(zero_copy_only=False)

        groups = self._router.find_groups(chunk)
        for group in np.unique(groups[groups != NO_GROUP]).tolist():
            fill_group(self._group_plans[group], np.flatnonzero(groups == group))
        return {name: pa.array(values) for name, values in values_by_name.items()}
