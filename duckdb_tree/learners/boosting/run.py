"""A run: one sequence of boosting rounds, with fixed hyperparameters and fixed training rows."""

import math
from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.boosting.booster import Booster
from duckdb_tree.learners.boosting.coordinator import TreeSettings
from duckdb_tree.learners.boosting.hyperparameters import Hyperparameters
from duckdb_tree.learners.boosting.leaf_values import LeafSolver
from duckdb_tree.learners.boosting.packed_histogram import count_packed_words
from duckdb_tree.learners.boosting.problem import Problem
from duckdb_tree.learners.boosting.run_setup import NO_VALIDATION, RunFeatures, RunSpec, Validation
from duckdb_tree.learners.boosting.saved_scores import WeightedScores
from duckdb_tree.learners.boosting.shard import BoostingShard
from duckdb_tree.learners.boosting.split_search import GradientSearch
from duckdb_tree.learners.boosting.state import SumScales
from duckdb_tree.learners.boosting.time_axis import TimeUse, find_day_features, find_last_period
from duckdb_tree.losses.base import LEAF_DTYPE, LossLeaves
from duckdb_tree.runtime.jit import Array
from duckdb_tree.runtime.numba_internals import bind_kernel
from duckdb_tree.training.splitting.types import SplitParameters, create_feature_layout

_MAX_PENDING_COUNT = 32
_THRESHOLD_CANDIDATE_COUNT = 24
_RANDOM_THRESHOLD_COUNT = 2


class Candidate(NamedTuple):
    parameters: Hyperparameters
    time_use: TimeUse = TimeUse.FULL
    splits_days: bool = True  # by the day of the month or of the year
    splits_large_keys: bool = True  # by subsets of their categories, as well as by their learned scores
    seed_offset: int = 0  # so that the members of an average sample different rows


class Run:
    def __init__(
        self,
        problem: Problem,
        candidate: Candidate,
        validation: Validation = NO_VALIDATION,
        *,
        initial_scores: WeightedScores = (),
        slot: int = 0,
        concurrent_run_count: int = 1,
    ) -> None:
        self._problem = problem
        self.scores_id = next(problem.scores_ids)
        self.candidate = candidate
        self.validation = validation
        parameters = candidate.parameters
        target = problem.target
        limits = problem.outlier_limits
        sums = problem.shards.query_shards(BoostingShard.sum_statistics, validation, limits.max_weight)
        self._training_sums = sums[0]
        self.scaling = problem.loss.fit_scaling(problem.describe_targets(self._training_sums))
        self.validation_weight = sums[1, -1].item() / target.max_weight

        row_count = self._training_sums.item(target.row_count_index)
        features = self._select_features(candidate, validation)
        self.binnings = features.list_binnings(problem.metadata.binnings)
        max_leaves = max(min(parameters.max_leaves, row_count // parameters.min_leaf_rows), 1) if self.binnings else 1
        settings = TreeSettings(
            max_depth=parameters.max_depth,
            max_leaves=max_leaves,
            is_best_first=parameters.max_leaves < 2**parameters.max_depth,
            row_fraction=parameters.row_fraction,
            training_count=row_count,
            seed=(problem.options.seed + candidate.seed_offset) % 2**63,
        )
        self._spec = RunSpec(
            slot=slot,
            validation=validation,
            features=features,
            initial_scores=initial_scores,
            limits=limits,
            loss=problem.loss,
            scaling=self.scaling,
            scales=SumScales(1 / target.max_weight, self.scaling.derivative_scale, problem.integer_scale),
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

    def grow_rounds(self, round_count: int) -> None:
        self.booster.grow_rounds(round_count, self._problem.report_rounds)

    def save_scores(self) -> None:
        """Keep the raw scores of all rows on the shards, under `scores_id`."""
        self._problem.shards.update_shards(BoostingShard.save_scores, self._spec.slot, self.scores_id)

    def _select_features(self, candidate: Candidate, validation: Validation) -> RunFeatures:
        problem = self._problem
        binnings = problem.metadata.binnings
        times = problem.time_axis.features if problem.time_axis else ()
        omitted = set(times) if candidate.time_use == TimeUse.NONE else set()
        if not candidate.splits_days:
            omitted.update(find_day_features(binnings))
        if not candidate.splits_large_keys:
            omitted.update(problem.large_keys)
        max_bins = {}
        if candidate.time_use == TimeUse.LAST_PERIOD:
            row_count = self._training_sums.item(problem.target.row_count_index)
            fraction = row_count / problem.metadata.row_count if validation.is_by_time else 1.0
            max_bins = {index: find_last_period(binnings[index], fraction) for index in times}
        learned = problem.learned_features.fit_values(validation, self._training_sums)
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
