"""What all runs of one training call share."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from duckdb_tree.learners.boosting.learned_features import LearnedFeatures
from duckdb_tree.learners.boosting.order_statistics import MAX_KEY, decode_doubles, encode_doubles, find_keys_at_ranks
from duckdb_tree.learners.boosting.run_setup import NO_VALIDATION, OutlierLimits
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

_SUM_BITS = 60
_MAX_SMALL_KEY_CATEGORIES = 250
_ABSENT_CLASS_ROWS = 0.5  # what a class counts as in a fold without it
_TYPICAL_ROUND_COUNT = 1000  # of all runs together, for the progress


@dataclass(frozen=True, kw_only=True)
class Problem:
    shards: Shards
    metadata: DatasetMetadata
    target: Target
    loss: Loss
    options: Options
    context: ExecutionContext
    scores_ids: Iterator[int] = field(default_factory=itertools.count)

    @functools.cached_property
    def outlier_limits(self) -> OutlierLimits:
        return find_outlier_limits(self.shards, self.target, self.metadata.row_count)

    @property
    def integer_scale(self) -> float:
        """Converts a value in [-1, 1] to an integer whose sum over all rows fits in int64."""
        return 2.0 ** (_SUM_BITS - self.metadata.row_count.bit_length())

    @property
    def output_count(self) -> int:
        return len(self.output_classes)

    @property
    def output_classes(self) -> Array:
        """The class index of each raw score. It is 0 for regression."""
        return self.loss.select_output_means(np.arange(self.target.target_count))

    @functools.cached_property
    def total_sums(self) -> Array:
        """The statistics of all rows."""
        return self.shards.query_shards(BoostingShard.sum_statistics, NO_VALIDATION, self.target.max_weight)[0]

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
    def large_keys(self) -> list[int]:
        """The indices of the features with learned scores and so many categories that their subsets overfit."""
        scored_columns = {coded.column for coded in self.metadata.coded_columns}
        return [
            index
            for index, binning in enumerate(self.metadata.binnings)
            if binning.column in scored_columns and len(binning.categories or ()) > _MAX_SMALL_KEY_CATEGORIES
        ]

    @functools.cached_property
    def directions(self) -> Array:
        """int8: the monotone direction of each of the dataset's features, or none."""
        return resolve_monotone(self.options, self.metadata)

    def select_directions(self, features: list[int], learned_count: int) -> Array:
        if not len(self.directions):
            return self.directions
        return np.append(self.directions[features], np.zeros(learned_count, np.int8))

    def describe_targets(self, training_sums: Array) -> TrainingTargets:
        return TrainingTargets(self, training_sums)

    def report_rounds(self, added_count: float) -> None:
        """Advance the progress. Without `trees` the total is unknown, so it only approaches 1."""
        context = self.context
        if "trees" in self.options.explicit_names:
            context.progress = min(context.progress + added_count / self.options.trees, 1.0)
        else:
            context.progress += (1 - context.progress) * added_count / (added_count + _TYPICAL_ROUND_COUNT)


class TrainingTargets:
    """A `TargetDistribution`. Its means are those of a run's training rows, and its order statistics of all rows."""

    def __init__(self, problem: Problem, training_sums: Array) -> None:
        self._problem = problem
        target = problem.target
        self.name = target.column.name
        self.minimum, self.maximum = problem.target_range
        totals = training_sums[: target.target_count]
        weight = training_sums.item(target.weight_index)
        if target.classes:
            mean_weight = weight / training_sums.item(target.row_count_index)
            self.means = np.where(totals > 0, totals, _ABSENT_CLASS_ROWS * mean_weight) / weight
        else:
            self.means = np.clip(target.offset + target.scale * (totals / weight), self.minimum, self.maximum)

    @property
    def is_constant(self) -> bool:
        return len(self.means) == 1 and self.minimum == self.maximum

    @property
    def robust_range(self) -> float:
        limits = self._problem.outlier_limits
        return limits.max_target - limits.min_target

    def find_quantile(self, fraction: float, above: float = -np.inf) -> float:
        sum_weights = partial(self._problem.shards.query_shards, BoostingShard.weigh_targets)
        low_weight, total_weight = sum_weights(np.append(encode_doubles(np.array([above])), MAX_KEY))
        rank = low_weight + fraction * (total_weight - low_weight)
        return decode_doubles(find_keys_at_ranks(sum_weights, np.array([rank]))).item()
