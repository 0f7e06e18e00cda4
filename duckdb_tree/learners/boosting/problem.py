"""What all runs of one training call share."""

import functools
from dataclasses import dataclass

import numpy as np

from duckdb_tree.learners.boosting.learned_features import LearnedFeatures
from duckdb_tree.learners.boosting.run_setup import OutlierLimits
from duckdb_tree.learners.boosting.shard import BoostingShard, Shards
from duckdb_tree.learners.boosting.time_axis import TimeAxis, find_time_axis
from duckdb_tree.learners.boosting.validation import find_outlier_limits
from duckdb_tree.losses.base import Loss
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.dataset import DatasetMetadata
from duckdb_tree.training.objective.target import Target
from duckdb_tree.training.splitting.monotone import resolve_monotone


@dataclass(frozen=True, kw_only=True)
class Problem:
    shards: Shards
    metadata: DatasetMetadata
    target: Target
    loss: Loss
    options: Options
    context: ExecutionContext

    @functools.cached_property
    def outlier_limits(self) -> OutlierLimits:
        return find_outlier_limits(self.shards, self.target, self.metadata.row_count)

    @functools.cached_property
    def target_range(self) -> tuple[float, float]:
        ranges = self.shards.query_shards(BoostingShard.get_target_ranges) or [(0.0, 0.0)]
        return min(low for low, _ in ranges), max(high for _, high in ranges)

    @functools.cached_property
    def time_axis(self) -> TimeAxis | None:
        return find_time_axis(self.metadata.binnings, self.metadata.source_row_count, self.options)

    @functools.cached_property
    def learned_features(self) -> LearnedFeatures:
        return LearnedFeatures(self.shards, self.metadata, self.context)

    @functools.cached_property
    def directions(self) -> Array:
        """int8: the monotone direction of each of the dataset's features, or none."""
        return resolve_monotone(self.options, self.metadata)

    def select_directions(self, features: list[int], learned_count: int) -> Array:
        if not len(self.directions):
            return self.directions
        return np.append(self.directions[features], np.zeros(learned_count, np.int8))
