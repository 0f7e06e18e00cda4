"""Chooses the hyperparameters and the number of rounds, boosts on all rows, and assembles the model."""

from dataclasses import replace
from typing import Any

import numpy as np

from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.learners.base import DistributedLearner
from duckdb_tree.learners.boosting.early_stopping import select_candidate
from duckdb_tree.learners.boosting.hyperparameters import Hyperparameters, list_candidates
from duckdb_tree.learners.boosting.learning_rate import choose_learning_rate
from duckdb_tree.learners.boosting.run import Problem, Run
from duckdb_tree.learners.boosting.shard import BoostingShard, Shards
from duckdb_tree.losses.registry import LOSSES, create_loss, get_default_loss_name
from duckdb_tree.model.boosting import create_boosted_tree
from duckdb_tree.model.model import Model
from duckdb_tree.model.raw_scores import RawScores
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.training.dataset import BinnedDataset, DatasetMetadata
from duckdb_tree.training.growth.tree_builder import arrange_nodes
from duckdb_tree.training.model_builder import build_model

_RECORDED_OPTIONS = ("loss", "seed", "max_bins", "weight", "class_weight", "fold_by", "order_by", "monotone", "label")
_MIN_VALIDATED_ROWS = 10  # fewer rows get the default of `trees`
_VALIDATION_PROGRESS = 0.6  # the part of the time that early stopping takes


class BoostingLearner(DistributedLearner[Any]):
    needs_row_hashes = True

    def __init__(self, options: Options) -> None:
        for name, spec in LOSSES.items():
            if spec.option_name in options.explicit_names and options.loss != name:
                reason = t"{Argument(spec.option_name)} applies only to {Argument('loss', name)}"
                raise TreeError(reason, "pass that loss, or omit it")
        super().__init__(options)

    def resolve_defaults(self, metadata: DatasetMetadata) -> Options:
        assert metadata.target
        return replace(self.options, loss=self.options.loss or get_default_loss_name(len(metadata.target.classes)))

    def create_sampler(self, dataset: BinnedDataset, context: ExecutionContext) -> BoostingShard:
        return BoostingShard(dataset, self.options.seed, bool(self.options.order_by), context)

    def fit_from_sampler(self, sampler: Shards, metadata: DatasetMetadata, context: ExecutionContext) -> Model:
        assert metadata.target
        options = self.resolve_defaults(metadata)
        loss = create_loss(vars(options), len(metadata.target.classes))
        problem = Problem(
            shards=sampler, metadata=metadata, target=metadata.target, loss=loss, options=options, context=context
        )

        def report_progress(fraction: float) -> None:
            context.progress = max(context.progress, fraction)

        candidates = list_candidates(options, metadata.row_count, len(metadata.binnings))
        extra_info = {}
        if "trees" in options.explicit_names or metadata.row_count < _MIN_VALIDATED_ROWS:
            round_count = options.trees
            parameters = candidates[0]
            if options.learning_rate is None:
                parameters = replace(parameters, learning_rate=choose_learning_rate(problem, parameters, round_count))
        else:
            selection = select_candidate(problem, candidates, lambda done: report_progress(done * _VALIDATION_PROGRESS))
            round_count = selection.round_count
            parameters = selection.parameters
            extra_info["validation_loss"] = selection.losses[1:].tolist()

        start = context.progress
        run = Run(problem, parameters)
        run.booster.grow_rounds(round_count, lambda rounds: report_progress(start + (1 - start) * rounds / round_count))
        return _build_model(problem, run, parameters, extra_info)


def _build_model(problem: Problem, run: Run, parameters: Hyperparameters, extra_info: dict[str, Any]) -> Model:
    target = problem.target
    options = problem.options
    records, splits, left_categories = run.booster.collect_trees()
    order, split_arrays = arrange_nodes(records["parent"], splits, left_categories, problem.metadata.binnings)
    output_classes = problem.loss.select_output_means(np.arange(target.target_count))
    nodes = create_boosted_tree(
        value=records["value"][order] * run.scaling.score_unit,
        weight=records["weight"][order] * target.weight_scale,
        row_count=records["row_count"][order],
        tree_classes=np.tile(output_classes, run.booster.round_count),
        **split_arrays,
    )
    output = RawScores(
        link=problem.loss.link.name, baseline=tuple(run.fit_baseline().tolist()), bounds=run.scaling.bounds
    )
    loss_option = LOSSES[str(options.loss)].option_name
    recorded = options.select_values([*_RECORDED_OPTIONS, *filter(None, [loss_option])])
    recorded |= {"trees": run.booster.round_count} | vars(parameters)
    return build_model(
        kind="boosted", metadata=problem.metadata, nodes=nodes, options=recorded, extra_info=extra_info, output=output
    )
