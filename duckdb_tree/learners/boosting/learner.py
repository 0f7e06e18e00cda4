"""Selects the number of rounds by early stopping, and then boosts on all rows."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.learners.base import DistributedLearner
from duckdb_tree.learners.boosting.booster import Booster
from duckdb_tree.learners.boosting.coordinator import TreeSettings
from duckdb_tree.learners.boosting.defaults import MIN_VALIDATED_ROWS, Hyperparameters, list_candidates
from duckdb_tree.learners.boosting.objective import ScaledObjective, fit_objective
from duckdb_tree.learners.boosting.partition import NO_VALIDATION, BoostingPartition, KeyRange, PartitionAccess, RunSpec
from duckdb_tree.learners.boosting.validation import choose_validation_keys
from duckdb_tree.limits import MAX_SELECTED_TREES
from duckdb_tree.model.boosting import create_boosted_tree
from duckdb_tree.model.model import Model
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.dataset import BinnedDataset, DatasetMetadata
from duckdb_tree.training.growth.tree_builder import arrange_nodes
from duckdb_tree.training.histogram.packed import MAX_SINGLE_PLANE_ROWS
from duckdb_tree.training.model_builder import build_model
from duckdb_tree.training.splitting.gradient import GradientSearch
from duckdb_tree.training.splitting.monotone import resolve_monotone
from duckdb_tree.training.splitting.types import SplitParameters, create_feature_layout

_RECORDED_OPTIONS = ("loss", "seed", "max_bins", "weight", "class_weight", "fold_by", "order_by", "monotone")
_LOSS_OPTIONS = {"quantile": "quantile", "tweedie": "tweedie_power"}
_MAX_PENDING_COUNT = 32
_THRESHOLD_CANDIDATE_COUNT = 24
_MIN_ROUND_LIMIT = 200  # however many classes share MAX_SELECTED_TREES
_MIN_RELATIVE_IMPROVEMENT = 1e-4  # of the baseline's loss


class BoostingLearner(DistributedLearner[Any]):
    needs_row_hashes = True

    def __init__(self, options: Options) -> None:
        for loss, name in _LOSS_OPTIONS.items():
            if name in options.explicit_names and options.loss != loss:
                raise TreeError(
                    t"{Argument(name)} applies only to {Argument('loss', loss)}", "pass that loss, or omit it"
                )
        super().__init__(options)

    def resolve_defaults(self, metadata: DatasetMetadata) -> Options:
        assert metadata.target
        default_loss = "log_loss" if metadata.target.classes else "squared_error"
        return replace(self.options, loss=self.options.loss or default_loss)

    def create_sampler(self, dataset: BinnedDataset, context: ExecutionContext) -> BoostingPartition:
        return BoostingPartition(dataset, self.options.seed, bool(self.options.order_by), context)

    def fit_from_sampler(self, sampler: PartitionAccess, metadata: DatasetMetadata, context: ExecutionContext) -> Model:
        assert metadata.target
        options, target = self.resolve_defaults(metadata), metadata.target
        run, selection = _Trainer(sampler, metadata, options, context).fit_booster()
        records, splits, left_categories = run.booster.collect_trees()
        order, split_arrays = arrange_nodes(records["parent"], splits, left_categories, metadata.binnings)
        boosting = run.scaled.boosting
        classes = np.tile(np.arange(len(boosting.baseline)) + (boosting.link == "logit"), selection.round_count)
        nodes = create_boosted_tree(
            value=records["value"][order] * run.scaled.score_unit,
            weight=records["weight"][order] * target.weight_scale,
            row_count=records["row_count"][order],
            tree_classes=classes if target.classes else None,
            **split_arrays,
        )
        loss_options = [name for loss, name in _LOSS_OPTIONS.items() if loss == options.loss]
        recorded = options.select_values((*_RECORDED_OPTIONS, *loss_options)) | {"trees": selection.round_count}
        recorded |= {name: value for name, value in vars(selection.parameters).items() if hasattr(options, name)}
        extra_info = {"validation_loss": selection.losses[1:].tolist()} if len(selection.losses) else {}
        return build_model(
            kind="boosted", metadata=metadata, nodes=nodes, options=recorded, extra_info=extra_info, boosting=boosting
        )


@dataclass(frozen=True)
class _Run:
    booster: Booster
    scaled: ScaledObjective
    validation_weight: int


@dataclass(frozen=True)
class _Selection:
    parameters: Hyperparameters
    round_count: int
    losses: Array  # float64: the mean validation loss after each number of rounds, from 0; empty without validation


@dataclass(frozen=True)
class _Trainer:
    partitions: PartitionAccess
    metadata: DatasetMetadata
    options: Options
    context: ExecutionContext

    def fit_booster(self) -> tuple[_Run, _Selection]:
        options, row_count = self.options, self.metadata.row_count
        candidates = list_candidates(options, row_count, len(self.metadata.binnings))
        selection = _Selection(candidates[0], options.trees, np.empty(0))
        stage_count = 1  # for the progress: each candidate, and then the final run
        if "trees" not in options.explicit_names and row_count >= MIN_VALIDATED_ROWS:
            folds = choose_validation_keys(self.partitions, row_count, options)
            stage_count += len(candidates)
            selections = (self._select_rounds(item, folds, stage, stage_count) for stage, item in enumerate(candidates))
            selection = min(selections, key=lambda selection: selection.losses[selection.round_count])

        def report_rounds(rounds: float) -> None:
            self._report_progress((stage_count - 1 + rounds / selection.round_count) / stage_count)

        run = self._start_run(selection.parameters, 0, NO_VALIDATION, concurrent_run_count=1)
        run.booster.grow_rounds(selection.round_count, report_rounds)
        return run, selection

    def _select_rounds(
        self, parameters: Hyperparameters, folds: list[KeyRange], stage: int, stage_count: int
    ) -> _Selection:
        """Boost on all folds in lockstep, until their total validation loss stops falling."""
        assert self.metadata.target
        is_local = isinstance(self.partitions, BoostingPartition)  # a cluster takes one command at a time
        concurrent_run_count = len(folds) if is_local else 1
        runs = [self._start_run(parameters, index, keys, concurrent_run_count) for index, keys in enumerate(folds)]
        total_weight = sum(run.validation_weight for run in runs) / self.metadata.target.max_weight
        units = [run.scaled.loss_unit / run.scaled.objective.derivative_scale / total_weight for run in runs]
        max_round_count = max(MAX_SELECTED_TREES // len(runs[0].scaled.initial_scores), _MIN_ROUND_LIMIT)
        round_count = last_improvement = 0

        def report_rounds(rounds: float) -> None:
            self._report_progress((stage + rounds / (rounds + 200)) / stage_count)

        def grow_fold(run: _Run) -> None:
            run.booster.grow_rounds(round_count, report_rounds)

        while round_count < (stop := min(last_improvement + parameters.early_stopping_rounds, max_round_count)):
            first_round, round_count = round_count + 1, stop
            self.context.parallel_map(grow_fold, runs, 1e6 * len(runs) if is_local else 0)
            fold_losses = [unit * run.booster.loss_sums[: stop + 1] for unit, run in zip(units, runs, strict=True)]
            losses = np.sum(fold_losses, axis=0)
            for index in range(first_round, stop + 1):
                if losses[index] < losses[last_improvement] - _MIN_RELATIVE_IMPROVEMENT * losses[0]:
                    last_improvement = index
        return _Selection(parameters, 1 + int(losses[1:].argmin()), losses)

    def _start_run(
        self, parameters: Hyperparameters, run_id: int, validation_keys: KeyRange, concurrent_run_count: int
    ) -> _Run:
        assert self.metadata.target
        target, layout = self.metadata.target, create_feature_layout(self.metadata.binnings)
        sums, validation_sums = self.partitions.query_partitions(BoostingPartition.sum_statistics, validation_keys)
        scaled = fit_objective(self.partitions, self.metadata, self.options, validation_keys, sums)
        row_count, max_depth = sums[-1].item(), parameters.max_depth
        max_leaves = max(min(parameters.max_leaves, row_count // parameters.min_leaf_rows), 1)
        is_best_first = parameters.max_leaves < 2**max_depth
        mean_weight = sums[target.weight_index].item() / row_count / target.max_weight
        search = GradientSearch(
            parameters=SplitParameters.from_options(target, min_leaf_rows=parameters.min_leaf_rows),
            feature_layout=layout,
            directions=resolve_monotone(self.options.monotone, self.metadata),
            features_per_split=math.ceil(parameters.feature_fraction * len(layout)),
            l2_regularization=parameters.l2_regularization * mean_weight * scaled.objective.derivative_scale,
            candidate_count=2 if parameters.has_random_thresholds else _THRESHOLD_CANDIDATE_COUNT,
            refines_threshold=not parameters.has_random_thresholds,
        )
        settings = TreeSettings(
            learning_rate=parameters.learning_rate,
            max_step=scaled.max_step,
            max_depth=max_depth,
            max_leaves=max_leaves,
            is_best_first=is_best_first,
            row_fraction=parameters.row_fraction,
            training_count=row_count,
        )
        spec = RunSpec(
            run_id=run_id,
            validation_keys=validation_keys,
            objective=scaled.objective,
            target_offset=scaled.target_offset,
            target_unit=scaled.target_unit,
            initial_scores=scaled.initial_scores,
            max_leaves=max_leaves,
            max_pending_count=1 if is_best_first else min(max(max_leaves // 2, 1), _MAX_PENDING_COUNT),
            plane_count=1 + (row_count > MAX_SINGLE_PLANE_ROWS),
            concurrent_run_count=concurrent_run_count,
        )
        booster = Booster(self.partitions, spec, settings, search, self.context)
        return _Run(booster, scaled, validation_sums[target.weight_index].item())

    def _report_progress(self, fraction: float) -> None:
        self.context.progress = max(self.context.progress, fraction)
