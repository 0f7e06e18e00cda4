"""A run: one sequence of boosting rounds, with fixed hyperparameters and fixed training rows."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.boosting.booster import Booster
from duckdb_tree.learners.boosting.coordinator import TreeSettings
from duckdb_tree.learners.boosting.hyperparameters import Hyperparameters
from duckdb_tree.learners.boosting.leaf_values import LeafSolver
from duckdb_tree.learners.boosting.order_statistics import MAX_KEY, decode_doubles, encode_doubles, find_keys_at_ranks
from duckdb_tree.learners.boosting.packed_histogram import count_packed_words
from duckdb_tree.learners.boosting.problem import Problem
from duckdb_tree.learners.boosting.run_setup import NO_VALIDATION, RunFeatures, RunSpec, Validation
from duckdb_tree.learners.boosting.shard import BoostingShard
from duckdb_tree.learners.boosting.split_search import GradientSearch
from duckdb_tree.learners.boosting.state import SumScales
from duckdb_tree.learners.boosting.time_axis import TimeUse, find_last_period
from duckdb_tree.losses.base import LEAF_DTYPE, LossLeaves
from duckdb_tree.runtime.jit import Array
from duckdb_tree.runtime.numba_internals import bind_kernel
from duckdb_tree.training.splitting.types import SplitParameters, create_feature_layout

_SUM_BITS = 60
_ABSENT_CLASS_ROWS = 0.5  # what a class counts as in a fold without it
_MAX_PENDING_COUNT = 32
_THRESHOLD_CANDIDATE_COUNT = 24
_RANDOM_THRESHOLD_COUNT = 2
_TOTAL_TOLERANCE = 0.002
_MAX_TOTAL_ITERATIONS = 20


class FeatureView(NamedTuple):
    """Which features a run may split on."""

    time_use: TimeUse = TimeUse.FULL
    has_learned: bool = True
    has_raw_keys: bool = True


class _TrainingTargets:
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


class Run:
    def __init__(
        self,
        problem: Problem,
        parameters: Hyperparameters,
        view: FeatureView,
        validation: Validation = NO_VALIDATION,
        *,
        initial_scores_name: str | None = None,
        run_id: int = 0,
        concurrent_run_count: int = 1,
    ) -> None:
        self._problem = problem
        target = problem.target
        limits = problem.outlier_limits
        sums = problem.shards.query_shards(BoostingShard.sum_statistics, validation, limits.max_weight)
        self._training_sums = sums[0]
        self._targets = _TrainingTargets(problem, self._training_sums)
        self.scaling = problem.loss.fit_scaling(self._targets)
        self.validation_weight = sums[1, -1].item() / target.max_weight

        row_count = self._training_sums.item(target.row_count_index)
        features = self._select_features(view, validation)
        self.binnings = features.list_binnings(problem.metadata.binnings)
        self.learned_binnings = self.binnings[len(features.indices) :]
        max_leaves = max(min(parameters.max_leaves, row_count // parameters.min_leaf_rows), 1) if self.binnings else 1
        settings = TreeSettings(
            max_depth=parameters.max_depth,
            max_leaves=max_leaves,
            is_best_first=parameters.max_leaves < 2**parameters.max_depth,
            row_fraction=parameters.row_fraction,
            training_count=row_count,
            seed=problem.options.seed,
        )
        integer_scale = 2.0 ** (_SUM_BITS - problem.metadata.row_count.bit_length())
        self._spec = RunSpec(
            run_id=run_id,
            validation=validation,
            features=features,
            initial_scores_name=initial_scores_name,
            limits=limits,
            loss=problem.loss,
            scaling=self.scaling,
            scales=SumScales(1 / target.max_weight, self.scaling.derivative_scale, integer_scale),
            seed=settings.seed,
            max_leaves=max_leaves,
            max_pending_count=1 if settings.is_best_first else min(max(max_leaves // 2, 1), _MAX_PENDING_COUNT),
            word_count=count_packed_words(row_count),
            concurrent_run_count=concurrent_run_count,
        )
        search = self._create_search(parameters, mean_weight=self._training_sums.item(-1) / row_count)
        solver = self._create_solver(parameters, search)
        self.booster = Booster(problem.shards, self._spec, settings, search, solver, problem.context)

    def get_loss_sums(self) -> Array:
        """Return the validation rows' weighted loss after each number of rounds, from 0."""
        return self.booster.loss_sums * (self.scaling.loss_unit / self.scaling.derivative_scale)

    def save_scores(self, name: str) -> None:
        """Keep the raw scores of all rows, for a later run to continue from."""
        self._problem.shards.update_shards(BoostingShard.save_scores, self._spec.run_id, name)

    def fit_baseline(self) -> Array:
        """Return the baseline at which the predictions of the training rows have the total of their targets.

        Shrunken steps through a link function do not keep that total by themselves.
        """
        loss = self._problem.loss
        scaling = self.scaling
        shifts = np.zeros(len(scaling.baseline))
        if not loss.predicts_mean or self._targets.is_constant:
            return scaling.baseline
        expected = loss.select_output_means(self._targets.means)
        for _ in range(_MAX_TOTAL_ITERATIONS):
            predicted = self._compute_mean_prediction(shifts)
            if _are_close(predicted, expected):
                break
            steps = loss.link.compute_scores(expected) - loss.link.compute_scores(predicted)
            # NumPy's exponential differs between processors in its last digits, which the model must not.
            shifts += [float(f"{step:.4g}") / scaling.score_unit for step in steps]
        return scaling.baseline + shifts * scaling.score_unit

    def _compute_mean_prediction(self, score_shifts: Array) -> Array:
        scales = self._spec.scales
        sums = self._problem.shards.query_shards(BoostingShard.sum_predictions, self._spec.run_id, score_shifts)
        total_weight = self._training_sums.item(self._problem.target.weight_index) * scales.weight
        scaled_means = sums / (scales.integer * scales.derivative * total_weight)
        return self.scaling.target_offset + self.scaling.target_unit * scaled_means

    def _select_features(self, view: FeatureView, validation: Validation) -> RunFeatures:
        problem = self._problem
        binnings = problem.metadata.binnings
        times = problem.time_axis.features if problem.time_axis else ()
        omitted = set(times) if view.time_use == TimeUse.NONE else set()
        if not view.has_raw_keys:
            keys = {coded.column for coded in problem.metadata.coded_columns}
            omitted.update(
                index for index, binning in enumerate(binnings) if binning.categories and binning.column in keys
            )
        max_bins = {}
        if view.time_use == TimeUse.LAST_PERIOD:
            row_count = self._training_sums.item(problem.target.row_count_index)
            fraction = row_count / problem.metadata.row_count if validation.is_by_time else 1.0
            max_bins = {index: find_last_period(binnings[index], fraction) for index in times}
        learned = problem.learned_features.fit_values(validation, self._training_sums) if view.has_learned else []
        return RunFeatures([index for index in range(len(binnings)) if index not in omitted], max_bins, learned)

    def _create_search(self, parameters: Hyperparameters, mean_weight: float) -> GradientSearch:
        problem = self._problem
        layout = create_feature_layout(self.binnings)
        indices = self._spec.features.indices
        scales = self._spec.scales
        penalty_unit = self.scaling.penalty_unit * mean_weight * scales.weight * scales.derivative
        return GradientSearch(
            parameters=SplitParameters.from_options(problem.target, min_leaf_rows=parameters.min_leaf_rows),
            feature_layout=layout,
            directions=problem.select_directions(indices, len(layout) - len(indices)),
            features_per_split=math.ceil(parameters.feature_fraction * len(layout)),
            l2_regularization=parameters.l2_regularization * penalty_unit,
            candidate_count=_RANDOM_THRESHOLD_COUNT if parameters.random_thresholds else _THRESHOLD_CANDIDATE_COUNT,
            refines_threshold=not parameters.random_thresholds,
        )

    def _create_solver(self, parameters: Hyperparameters, search: GradientSearch) -> LeafSolver:
        loss = self._problem.loss
        leaves = LossLeaves(
            parameter=loss.parameter,
            sums=np.zeros(self._spec.max_leaves, LEAF_DTYPE),
            bucket_weights=np.zeros((self._spec.max_leaves, loss.bucket_count), np.int64),
        )
        leaves.sums["penalty"] = max(search.l2_regularization * self._spec.scales.integer, 1.0)
        compute_steps = bind_kernel(loss.kernels.compute_steps, leaves)
        return LeafSolver(compute_steps, leaves, parameters.learning_rate, loss.max_step, search.directions)


def _are_close(predicted_means: Array, expected_means: Array) -> bool:
    """A mean near 1 may be a probability, whose complement must be close too."""
    magnitudes = np.minimum(abs(expected_means), np.maximum(abs(1 - expected_means), _TOTAL_TOLERANCE))
    return bool((abs(predicted_means - expected_means) <= _TOTAL_TOLERANCE * magnitudes).all())
