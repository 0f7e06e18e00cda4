"""Chooses the hyperparameters and the number of rounds, boosts on all rows, and assembles the model."""

from dataclasses import replace
from typing import Any

from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.learners.base import DistributedLearner
from duckdb_tree.learners.boosting.assembly import Member, assemble_model
from duckdb_tree.learners.boosting.intervals import calibrate_ensemble
from duckdb_tree.learners.boosting.problem import Problem
from duckdb_tree.learners.boosting.shard import BoostingShard, Shards
from duckdb_tree.learners.boosting.time_axis import find_time_axis
from duckdb_tree.learners.boosting.training import Ensemble, train_ensemble
from duckdb_tree.losses.registry import LOSSES, create_loss, get_default_loss_name
from duckdb_tree.model.calibration import CALIBRATION_KEY
from duckdb_tree.model.model import Model
from duckdb_tree.model.raw_scores import RawScores
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.training.dataset import BinnedDataset, DatasetMetadata

_RECORDED_OPTIONS = (
    *("loss", "seed", "max_bins", "weight", "class_weight", "fold_by", "order_by", "monotone", "label"),
    "derived_features",
)


class BoostingLearner(DistributedLearner[Any]):
    needs_row_hashes = True
    needs_codes = True
    max_indicator_count = 48  # a learned score has all words, so more indicators cost time and gain little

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
        time_axis = find_time_axis(dataset.binnings, dataset.source_row_count, self.options)
        return BoostingShard(dataset, self.options.seed, time_axis.main_feature if time_axis else None, context)

    def fit_from_sampler(self, sampler: Shards, metadata: DatasetMetadata, context: ExecutionContext) -> Model:
        assert metadata.target
        options = self.resolve_defaults(metadata)
        loss = create_loss(vars(options), len(metadata.target.classes))
        problem = Problem(
            shards=sampler, metadata=metadata, target=metadata.target, loss=loss, options=options, context=context
        )

        ensemble = train_ensemble(problem)
        first = ensemble.members[0]
        baseline = tuple(ensemble.baseline.tolist())
        output = RawScores(link=loss.link.name, baseline=baseline, bounds=first.scaling.bounds)
        loss_option = LOSSES[str(options.loss)].option_name
        recorded = options.select_values([*_RECORDED_OPTIONS, *filter(None, [loss_option])]) | _list_settings(first)
        extra_info = _describe_validation(ensemble)
        if calibration := calibrate_ensemble(problem, ensemble):
            extra_info[CALIBRATION_KEY] = calibration.format_info()
        return assemble_model(problem, ensemble.members, output, recorded, extra_info)


def _list_settings(member: Member) -> dict[str, Any]:
    return {"trees": member.round_count} | vars(member.parameters)


def _describe_validation(ensemble: Ensemble) -> dict[str, Any]:
    if not ensemble.validation_losses:
        return {}
    members = [{"weight": member.weight} | _list_settings(member) for member in ensemble.members]
    return {"validation_loss": ensemble.validation_losses, "members": members}
