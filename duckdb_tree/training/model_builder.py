"""Assembles a `Model` from grown trees and the metadata of their dataset."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.features.base import Feature, LearnedTransform
from duckdb_tree.model.conditions import format_conditions
from duckdb_tree.model.feature_summary import SUMMARY_KEY
from duckdb_tree.model.model import Model
from duckdb_tree.model.output import LEAF_MEAN, Output
from duckdb_tree.model.tree import Tree
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.dataset import DatasetMetadata
from duckdb_tree.training.feature_summary import summarize_features


def build_model(
    *,
    kind: str,
    metadata: DatasetMetadata,
    nodes: Tree,
    options: dict[str, Any],
    extra_info: dict[str, Any] | None = None,
    output: Output = LEAF_MEAN,
    conditions: pa.Array | None = None,
    feature_summary: dict[str, Any] | None = None,
) -> Model:
    """`options` are the recorded training options, and `extra_info` the learner's own keys of the model's `info`.

    `conditions` and `feature_summary` are computed unless they are passed.
    """
    assert metadata.target
    binnings = metadata.binnings
    nodes, binnings = _remove_unused_derived_features(nodes, binnings)
    features = [binning.column for binning in binnings]
    categories = [binning.categories for binning in binnings]
    if conditions is None:
        conditions = format_node_conditions(nodes, binnings)
    info = {"options": options, "rows_used": metadata.source_row_count, "rows_skipped": metadata.skipped_row_count}
    info |= metadata.target_summary
    model = Model(
        kind=kind,
        target=metadata.target.column,
        classes=metadata.target.classes,
        features=features,
        categories=categories,
        nodes=nodes,
        conditions=conditions,
        training_info=info | {"skipped_columns": metadata.skipped_columns} | (extra_info or {}),
        output=output,
    )
    if feature_summary is None:
        used_binnings = [binnings[feature] for feature in model.used_features.tolist()]
        used_binnings = _select_summarized_binnings(used_binnings, metadata.binnings)
        feature_summary = summarize_features(used_binnings, metadata.source_row_count)
    model.training_info[SUMMARY_KEY] = feature_summary
    return model


def _remove_unused_derived_features(nodes: Tree, binnings: list[FeatureBinning]) -> tuple[Tree, list[FeatureBinning]]:
    is_kept = np.array([not isinstance(binning.column, Feature) for binning in binnings], bool)
    if is_kept.all():
        return nodes, binnings
    is_kept[nodes.feature[nodes.feature >= 0]] = True
    new_indices = np.append(is_kept.cumsum() - 1, -1).astype(nodes.feature.dtype)
    return replace(nodes, feature=new_indices[nodes.feature]), list(compress(binnings, is_kept))


def _select_summarized_binnings(used: list[FeatureBinning], binnings: list[FeatureBinning]) -> list[FeatureBinning]:
    """A learned feature has other values in training than later, so drift is measured on its inputs instead."""
    names = set()
    for column in (binning.column for binning in used):
        is_learned = isinstance(column, Feature) and isinstance(column.transform, LearnedTransform)
        names.update(
            item.name for item in (column.transform.inputs if isinstance(column, Feature) and is_learned else [column])
        )
    return [binning for binning in binnings if binning.column.name in names]


def format_node_conditions(nodes: Tree, binnings: Sequence[FeatureBinning]) -> pa.Array:
    features = [binning.column for binning in binnings]
    categories = [binning.categories for binning in binnings]
    nan_features = {feature for feature, binning in enumerate(binnings) if binning.has_nan}
    return format_conditions(nodes, features, categories, nan_features)
