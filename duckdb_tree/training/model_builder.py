"""Assembles a `Model` from grown trees and the metadata of their dataset."""

from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_types import Column
from duckdb_tree.features.base import Feature, is_learned, list_all_sources
from duckdb_tree.features.lists import ListElements
from duckdb_tree.features.words import Words
from duckdb_tree.model.calibration import list_scale_features
from duckdb_tree.model.conditions import format_conditions
from duckdb_tree.model.feature_summary import SUMMARY_KEY
from duckdb_tree.model.model import Model
from duckdb_tree.model.output import LEAF_MEAN, Output
from duckdb_tree.model.tree import Tree
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.dataset import DatasetMetadata
from duckdb_tree.training.feature_summary import summarize_features

_MAX_DRIFT_INDICATORS = 10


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
    substitute_names = _select_drift_substitutes(nodes, binnings)
    kept_names = substitute_names | list_scale_features(extra_info or {})
    all_columns = [binning.column for binning in binnings]
    nodes, is_kept = remove_unused_derived_features(nodes, all_columns, kept_names)
    binnings = list(compress(binnings, is_kept))
    features = [binning.column for binning in binnings]
    categories = [binning.categories for binning in binnings]
    if conditions is None:
        conditions = format_node_conditions(nodes, binnings)
    if metadata.exposure_column:  # in the source's spelling, since PostgreSQL's quoted names are case-sensitive
        options = options | {"exposure": metadata.exposure_column.name}
    info = {"options": options, "rows_used": metadata.source_row_count, "rows_skipped": metadata.skipped_row_count}
    info |= metadata.target_summary
    if any(isinstance(column, Feature) for column in all_columns):  # `features` omits the unused ones
        info["sources"] = [column.name for column in list_all_sources(all_columns)]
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
        names = substitute_names | {column.name for column in model.used_columns if not is_learned(column)}
        summarized = [binning for binning in binnings if binning.column.name in names]
        feature_summary = summarize_features(summarized, metadata.source_row_count)
    model.training_info[SUMMARY_KEY] = feature_summary
    return model


def remove_unused_derived_features(
    nodes: Tree, columns: Sequence[Column], kept_names: Container[str] = ()
) -> tuple[Tree, Array]:
    """Return the nodes with new feature indices, and bool (column_count,): whether each column remains."""
    is_kept = np.array([not isinstance(column, Feature) or column.name in kept_names for column in columns], bool)
    if is_kept.all():
        return nodes, is_kept
    is_kept[nodes.feature[nodes.feature >= 0]] = True
    new_indices = np.append(is_kept.cumsum() - 1, -1).astype(nodes.feature.dtype)
    return replace(nodes, feature=new_indices[nodes.feature]), is_kept


def _select_drift_substitutes(nodes: Tree, binnings: list[FeatureBinning]) -> set[str]:
    """A learned feature has other values in training than later, so drift is measured on these features instead.

    They are its keys, or the first indicators of its words or elements. A text without indicators stands for itself.
    """
    columns = [binning.column for binning in binnings]
    learned = {index: column for index, column in enumerate(columns) if is_learned(column)}
    if not learned:
        return set()
    used = (learned[index] for index in np.unique(nodes.feature).tolist() if index in learned)
    indicators = [item for item in columns if isinstance(item, Feature) and isinstance(item.transform, ListElements)]
    names = set()
    for column in {item for feature in used if isinstance(feature, Feature) for item in feature.transform.inputs}:
        names.add(column.name)
        own_names = [indicator.name for indicator in indicators if indicator.transform.inputs == (column,)]
        names.update(own_names[:_MAX_DRIFT_INDICATORS])
        if not own_names and isinstance(column, Feature) and isinstance(column.transform, Words):
            names.add(column.transform.inputs[0].name)
    return names


def format_node_conditions(nodes: Tree, binnings: Sequence[FeatureBinning]) -> pa.Array:
    features = [binning.column for binning in binnings]
    categories = [binning.categories for binning in binnings]
    nan_features = {feature for feature, binning in enumerate(binnings) if binning.has_nan}
    return format_conditions(nodes, features, categories, nan_features)
