"""Joins the trees of several runs into one boosted model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from duckdb_tree.learners.boosting.hyperparameters import Hyperparameters
from duckdb_tree.learners.boosting.problem import Problem
from duckdb_tree.learners.boosting.recorder import RecordedTrees
from duckdb_tree.learners.boosting.run import Run
from duckdb_tree.losses.base import Scaling
from duckdb_tree.model.boosting import create_boosted_tree
from duckdb_tree.model.model import Model
from duckdb_tree.model.raw_scores import RawScores
from duckdb_tree.model.tree import LEAF, THRESHOLD, Tree, concatenate_trees
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.growth.tree_builder import arrange_nodes
from duckdb_tree.training.model_builder import build_model


@dataclass(frozen=True)
class Member:
    """The trees of one run, without its rows."""

    trees: RecordedTrees
    binnings: list[FeatureBinning]  # of the run's features
    scaling: Scaling
    parameters: Hyperparameters
    round_count: int
    scores_id: int  # of its saved scores
    weight: float  # in the average of the members
    time_limit: FeatureBinning | None = None  # its trees add nothing for a row that is later than all of these bins

    @classmethod
    def from_run(cls, run: Run, weight: float) -> Member:
        return cls(
            trees=run.booster.collect_trees(),
            binnings=run.binnings,
            scaling=run.scaling,
            parameters=run.candidate.parameters,
            round_count=run.booster.round_count,
            scores_id=run.scores_id,
            weight=weight,
        )


def assemble_model(
    problem: Problem, members: Sequence[Member], output: RawScores, options: dict[str, Any], extra_info: dict[str, Any]
) -> Model:
    # All members have the same learned features, because they have the same rows.
    learned = [binning for values in problem.learned_features.get_final_values() for binning in values.binnings]
    binnings = [*problem.metadata.binnings, *learned]
    index_by_name = {binning.column.name: index for index, binning in enumerate(binnings)}
    nodes = concatenate_trees([_create_trees(problem, member, index_by_name) for member in members])
    metadata = replace(problem.metadata, binnings=binnings)
    return build_model(
        kind="boosted", metadata=metadata, nodes=nodes, options=options, extra_info=extra_info, output=output
    )


def _create_trees(problem: Problem, member: Member, index_by_name: dict[str, int]) -> Tree:
    trees = member.trees
    if member.time_limit:
        time_feature = [binning.column for binning in member.binnings].index(member.time_limit.column)
        trees = _prepend_time_splits(trees, time_feature)
    records, splits, left_categories = trees
    order, split_arrays = arrange_nodes(records["parent"], splits, left_categories, member.binnings)
    is_root = split_arrays["parent"] < 0
    if member.time_limit:
        split_arrays["threshold"][is_root] = member.time_limit.max_values[-1]
    model_features = np.array([*(index_by_name[binning.column.name] for binning in member.binnings), -1], np.int32)
    split_arrays["feature"] = model_features[split_arrays["feature"]]
    return create_boosted_tree(
        value=records["value"][order] * (member.weight * member.scaling.score_unit),
        weight=records["weight"][order] * problem.target.weight_scale,
        row_count=records["row_count"][order],
        tree_classes=np.resize(problem.output_classes, np.count_nonzero(is_root)),
        **split_arrays,
    )


def _prepend_time_splits(trees: RecordedTrees, time_feature: int) -> RecordedTrees:
    """Put each tree below a new root, whose other child is an empty leaf. The caller sets the roots' thresholds."""
    is_root = trees.nodes["parent"] < 0
    # A tree's nodes become: the new root, the old root, the empty leaf, and the other nodes.
    new_indices: Array = np.arange(len(is_root)) + 2 * is_root.cumsum() - is_root
    new_roots = new_indices[is_root] - 1
    nodes = np.zeros(len(is_root) + 2 * len(new_roots), trees.nodes.dtype)
    nodes[new_indices] = trees.nodes
    nodes["parent"][new_indices] = new_indices[trees.nodes["parent"]]
    nodes["parent"][new_roots] = -1
    nodes["parent"][new_roots + 1] = new_roots
    nodes["parent"][new_roots + 2] = new_roots

    splits = np.zeros(len(nodes), trees.splits.dtype)
    splits["kind"] = LEAF
    splits[new_indices] = trees.splits
    for name, value in {"kind": THRESHOLD, "feature": time_feature, "right_bin": 1, "missing_goes_left": 1}.items():
        splits[name][new_roots] = value
    return RecordedTrees(nodes, splits, trees.left_categories)
