"""From a stream tree's state to a Model that holds everything needed to resume learning."""

from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.learners.stream.naive_bayes import fill_likelihoods
from duckdb_tree.learners.stream.state import (
    BIN_STRIDE,
    LOWER,
    MAX_NAIVE_BAYES_FEATURES,
    UPPER,
    StreamMetadata,
    StreamTreeState,
)
from duckdb_tree.learners.tempering import select_exponents
from duckdb_tree.model.conditions import format_conditions
from duckdb_tree.model.model import Model
from duckdb_tree.model.naive_bayes import NaiveBayesLeaves
from duckdb_tree.model.output import create_tree_output
from duckdb_tree.model.tree import CATEGORICAL, LEAF, THRESHOLD, Tree
from duckdb_tree.runtime.arrays import concatenate_ranges, create_list_array
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.column_checks import ROW_NUMBER_REASON
from duckdb_tree.training.growth.tree_builder import compute_value_arrays
from duckdb_tree.training.objective.target import Target

_MIN_PRIOR = 1e-300  # of a class that a leaf has not observed, since log priors must be finite
_POOLED_ROW_COUNT = 1_000  # the weight of the whole tree in each leaf's exponent


def build_stream_model(metadata: StreamMetadata, state: StreamTreeState, extra_info: dict[str, Any]) -> Model:
    # The state indexes labels in order of appearance, and a Model in sorted order.
    label_orders = list(map(_argsort_labels, metadata.columns, metadata.labels, strict=True))
    labels_and_orders = zip(metadata.labels, label_orders, strict=True)
    *categories, classes = ([labels[index] for index in order] for labels, order in labels_and_orders)
    node_order = _sort_breadth_first(state)
    tree = _build_tree(state, node_order, label_orders, Target(metadata.target, classes))
    tree = tree.apply_smoothing(metadata.options.get("smoothing", 0))
    nodes = state.nodes[node_order]
    nan_names = metadata.nan_feature_names
    nan_features = [index for index, column in enumerate(metadata.features) if column.name in nan_names]
    id_ranges = dict(sorted(metadata.identifier_ranges.items()))
    training_info = {
        "options": metadata.options,
        "rows_used": metadata.row_count,
        "rows_skipped": metadata.skipped_row_count,
        "skipped_columns": metadata.skipped_columns | dict.fromkeys(id_ranges, ROW_NUMBER_REASON),
        "stream": {"labels": metadata.labels, "identifier_ranges": id_ranges, "with_nan": sorted(nan_names)},
    }
    return Model(
        kind="stream",
        target=metadata.target,
        classes=classes,
        features=metadata.features,
        categories=categories,
        nodes=tree,
        conditions=format_conditions(tree, metadata.features, categories, nan_features),
        training_info=training_info | extra_info,
        output=create_tree_output(_build_naive_bayes_leaves(metadata, state, nodes, tree, label_orders[-1])),
        learner_state=_build_state_columns(state, nodes),
    )


def _sort_breadth_first(state: StreamTreeState) -> Array:
    levels: list[Array] = [np.zeros(1, np.int64)]
    while len(levels[-1]):
        left_children = state.nodes["left_child"][levels[-1]].astype(np.int64)
        levels.append((left_children[left_children > 0, None] + np.arange(2)).ravel())
    return np.concatenate(levels)


def _argsort_labels(column: Column, labels: list[str]) -> Array:
    keys: list = list(map(float, labels)) if column.type_category is TypeCategory.NUMBER else labels
    return np.array(sorted(range(len(labels)), key=keys.__getitem__), np.int64)


def _build_tree(state: StreamTreeState, node_order: Array, label_orders: list[Array], target: Target) -> Tree:
    """In breadth-first order, the i-th internal node has the children 2i + 1 and 2i + 2."""
    nodes = state.nodes[node_order]
    internal_nodes = nodes["left_child"].nonzero()[0]
    counts = (state.inherited_counts + state.observed_counts)[nodes["leaf"]][:, label_orders[-1]]
    for depth in reversed(range(nodes["depth"][-1])):
        splits = (nodes["depth"][internal_nodes] == depth).nonzero()[0]
        counts[internal_nodes[splits]] = counts[2 * splits + 1] + counts[2 * splits + 2]

    categories = []
    category_counts = np.full(len(nodes), -1)
    for split in (nodes["kind"][internal_nodes] == CATEGORICAL).nonzero()[0]:
        node = node_order[internal_nodes[split]]
        goes_left = np.unpackbits(state.left_categories[node].view(np.uint8), bitorder="little")
        left_categories = goes_left[label_orders[state.nodes["feature"][node]]].nonzero()[0].tolist()
        categories += left_categories
        category_counts[2 * split + 1] = len(left_categories)
    missing_goes_right = nodes["missing_goes_right"][internal_nodes] != 0
    return Tree(
        parent=np.append(-1, internal_nodes.repeat(2)).astype(np.int32),
        depth=nodes["depth"].astype(np.int32),
        split_kind=nodes["kind"].astype(np.int8),
        feature=np.where(nodes["kind"] == LEAF, -1, nodes["feature"].astype(np.int32)),
        threshold=np.where(nodes["kind"] == THRESHOLD, nodes["threshold"], np.nan),
        saw_missing=nodes["saw_missing"] != 0,
        takes_missing=np.append(False, np.column_stack([~missing_goes_right, missing_goes_right])),
        categories=create_list_array(pa.array(categories, pa.int32()), category_counts),
        **compute_value_arrays(target, np.column_stack([counts, counts.sum(axis=1)]), counts, is_entropy=False),
    )


def _build_naive_bayes_leaves(
    metadata: StreamMetadata, state: StreamTreeState, nodes: Array, tree: Tree, class_order: Array
) -> NaiveBayesLeaves:
    records = state.leaves[nodes["leaf"]]
    # With no features, naive Bayes predicts the majority of the observed rows, which is better after concept drift.
    has_advantage = records["naive_bayes_advantage"] >= (records["naive_bayes_feature_count"] == 0)
    if tree.smoothing:  # tempering falls back on the priors where the features do not help
        has_advantage |= records["naive_bayes_feature_count"] > 0
    node_indices = ((nodes["kind"] == LEAF) & has_advantage & (records["row_count"] > 0)).nonzero()[0]
    leaves = nodes["leaf"][node_indices].astype(np.int64)
    records = records[node_indices]
    is_selected = np.arange(MAX_NAIVE_BAYES_FEATURES) < records["naive_bayes_feature_count"][:, None]
    table_leaves, ranks = is_selected.nonzero()
    features = state.naive_bayes_features[leaves[table_leaves], ranks]

    # A table has an entry for each non-empty bin, except the infrequent and missing bins.
    layout = state.feature_layout[features]
    bin_counts = np.where(layout["infrequent_bin"] < 0, layout["missing_bin"], layout["infrequent_bin"])
    tables = np.arange(len(features)).repeat(bin_counts)
    bins = concatenate_ranges(0 * bin_counts, bin_counts)
    has_rows = state.histograms[leaves[table_leaves[tables]], :, layout["bin_offset"][tables] + bins].any(axis=1)
    tables = tables[has_rows]
    bins = bins[has_rows]
    entry_leaves = leaves[table_leaves[tables]]
    entry_counts = np.bincount(tables, minlength=len(features))
    likelihoods = np.empty((len(tables), state.observed_counts.shape[1]))
    fill_likelihoods(state, entry_leaves, features[tables], bins, likelihoods)

    is_numerical = layout["infrequent_bin"][tables] < 0
    has_threshold = is_numerical & (bins + 1 < entry_counts[tables])
    numerical_indices = layout["bin_offset"][tables[has_threshold]] // BIN_STRIDE
    label_offsets = np.cumsum([0, *map(len, metadata.labels)])
    all_labels = pa.array([label for labels in metadata.labels for label in labels], pa.string())
    priors = state.observed_counts[leaves][:, class_order] / records["row_count"][:, None]
    if tree.smoothing:
        outputs = tree.take_outputs(node_indices)
        recent_priors = priors + (outputs - priors) / (records["row_count"][:, None] + 1)
        priors = np.where(records["naive_bayes_feature_count"][:, None] > 0, outputs, recent_priors)
    naive_bayes = NaiveBayesLeaves(
        nodes=node_indices,
        log_priors=np.log(np.maximum(priors, _MIN_PRIOR)),
        table_counts=np.bincount(table_leaves[entry_counts > 0], minlength=len(leaves)),
        feature=features[entry_counts > 0],
        entry_counts=entry_counts[entry_counts > 0],
        thresholds=state.bin_edges[entry_leaves[has_threshold], numerical_indices, UPPER, bins[has_threshold]],
        categories=all_labels.take((label_offsets[features[tables]] + bins)[~is_numerical]),
        log_likelihoods=np.log(likelihoods[:, class_order]),
    )
    exponents = select_exponents(state.tempering_losses[leaves], _POOLED_ROW_COUNT / metadata.row_count)
    return naive_bayes.temper_likelihoods(exponents) if tree.smoothing else naive_bayes


def _build_state_columns(state: StreamTreeState, nodes: Array) -> dict[str, pa.Array]:
    """Return the columns of STREAM_STATE_SCHEMA. They store only non-empty bins and observed classes."""
    is_leaf = nodes["kind"] == LEAF
    layout = state.feature_layout
    leaves = nodes["leaf"][is_leaf]

    def create_leaf_lists(values: Array, lengths: Array | int) -> pa.Array:
        node_lengths = np.full(len(nodes), -1)
        node_lengths[is_leaf] = lengths
        return create_list_array(pa.array(values), node_lengths)

    histograms = state.histograms[leaves]
    is_observed = state.observed_counts[leaves] > 0
    is_nonempty = histograms.any(axis=1)
    feature_order = np.concatenate([state.numerical_features, state.categorical_features])
    bin_features = feature_order.repeat(layout["bin_count"][feature_order]).astype(np.int32)
    # Both edges of a category's bin are its index.
    bin_indices = np.arange(len(bin_features), dtype=np.float64) - layout["bin_offset"][bin_features]
    edges = np.tile(bin_indices, (2, len(leaves), 1))
    numerical_bin_count = BIN_STRIDE * len(state.numerical_features)
    for side in (UPPER, LOWER):
        edges[side, :, :numerical_bin_count] = state.bin_edges[leaves, :, side].reshape(len(leaves), -1)
    edges[:, :, layout["bin_offset"] + layout["missing_bin"]] = np.nan

    bin_counts = is_nonempty.sum(axis=1)
    class_counts = is_observed.sum(axis=1)
    counts = histograms[is_observed[:, :, None] & is_nonempty[:, None, :]]
    feature_counts = state.leaves["naive_bayes_feature_count"][leaves]
    features = state.naive_bayes_features[leaves][np.arange(MAX_NAIVE_BAYES_FEATURES) < feature_counts[:, None]]
    return {
        "saw_missing": pa.array(nodes["saw_missing"] != 0, mask=is_leaf),
        "seen_classes": create_leaf_lists(is_observed.nonzero()[1].astype(np.int32), class_counts),
        "bin_features": create_leaf_lists(np.broadcast_to(bin_features, is_nonempty.shape)[is_nonempty], bin_counts),
        "bin_least": create_leaf_lists(edges[LOWER][is_nonempty], bin_counts),
        "bin_greatest": create_leaf_lists(edges[UPPER][is_nonempty], bin_counts),
        "bin_counts": create_leaf_lists(counts, class_counts * bin_counts),
        "bayes_features": create_leaf_lists(features.astype(np.int32), feature_counts),
        "bayes_lead": pa.array(state.leaves["naive_bayes_advantage"][nodes["leaf"]], mask=~is_leaf),
        "bayes_losses": create_leaf_lists(state.tempering_losses[leaves].ravel(), state.tempering_losses.shape[1]),
        "rank_sums": create_leaf_lists(state.rank_sums[leaves].ravel(), state.rank_sums.shape[1]),
    }
