"""The trees of many small groups at once, which share the fixed cost of binning, growth, pruning and formatting.

A small table's splits are exact, so they do not depend on its bins. Groups with the same classes and columns can
therefore be binned as one dataset, and grown as its trees. Only what a model records of its bins is fitted for each.
It saves 85% of the CPU time of 200 groups of 250 rows.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np

from duckdb_tree.data.column_roles import ColumnRoles
from duckdb_tree.data.grouped_rows import GroupedRowStore
from duckdb_tree.features.base import Feature
from duckdb_tree.learners.cart import CartLearner, build_cart_model, create_grower, smooth_tree
from duckdb_tree.model.model import Model
from duckdb_tree.model.tree import Tree, concatenate_trees
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning import column_checks
from duckdb_tree.training.binning.bin_mapper import BinMapper
from duckdb_tree.training.binning.categorical import HIGH_CARDINALITY
from duckdb_tree.training.binning.partitioned_store import PartitionedColumnStore
from duckdb_tree.training.dataset import BinnedDataset, DatasetMetadata, DatasetRequirements, create_dataset
from duckdb_tree.training.derivation.planning import find_unused_features
from duckdb_tree.training.feature_summary import list_summary_entries
from duckdb_tree.training.growth.histogram_splitter import HistogramSplitter
from duckdb_tree.training.growth.presorted_splitter import sort_presorted_features
from duckdb_tree.training.growth.small_table import MAX_SMALL_CELLS, grow_small_trees
from duckdb_tree.training.model_builder import format_node_conditions
from duckdb_tree.training.objective.builder import RowStatisticsBuilder, quantize_target
from duckdb_tree.training.objective.target import RowStatistics
from duckdb_tree.training.observations.planner import MIN_CHANGED_FRACTION
from duckdb_tree.training.pruning.pruner import apply_size_limits, prune_by_evidence
from duckdb_tree.training.row_ranges import RowRanges

_MAX_BATCH_CELLS = 1 << 20
_BYTES_PER_CELL = 128  # of a batch, with a margin
_MAX_BATCH_GROUPS = 1024


class _Signature(NamedTuple):
    """What the groups of a batch have in common."""

    class_bits: int
    nan_flags: bytes  # whether each column has NaN
    row_number_features: tuple[int, ...]
    unused_features: frozenset[int]  # derived ones, such as the day of the year in a group of one month


class GroupBatch(NamedTuple):
    groups: list[int]
    row_counts: list[int]  # of the rows that have a target
    skipped_row_counts: list[int]
    roles: ColumnRoles


def plan_batches(
    store: GroupedRowStore, roles: ColumnRoles, options: Options, row_counts: Array, context: ExecutionContext
) -> list[GroupBatch]:
    """Return batches of the groups that can be in one. `row_counts` is the result of `index_groups`."""
    assert roles.target
    category_counts = store.dictionary.category_counts[: len(roles.columns)]
    class_count = category_counts.item(roles.target_index)
    # Each of these makes the search of a group depend on more than its rows.
    has_own_search = options.weight or options.class_weight or options.monotone or options.cross_validates_complexity
    has_many_values = category_counts.max() > HIGH_CARDINALITY or class_count > column_checks.MAX_UNIQUE_CLASS_ROWS
    if options.algorithm != "auto" or options.requests_lookahead or has_own_search or has_many_values:
        return []
    for column, category_count in zip(roles.features, category_counts, strict=False):
        if category_count >= column_checks.MIN_IDENTIFIER_COUNT and column_checks.has_identifier_name(column):
            return []  # some groups may skip it
    is_small = (row_counts > 0) & (row_counts * (len(roles.features) + class_count + 2) <= MAX_SMALL_CELLS)
    max_cells = min(_MAX_BATCH_CELLS, context.allocator.limit / (_BYTES_PER_CELL * context.thread_count))
    max_rows = max_cells / (len(roles.columns) + class_count)

    def divide_groups(groups: list[int]) -> list[list[int]]:
        """The batches are about equal, and at least as many as the threads."""
        stops = row_counts[groups].cumsum()
        count = max(np.ceil(stops[-1] / max_rows), np.ceil(len(groups) / _MAX_BATCH_GROUPS))
        count = -(-int(count) // context.thread_count) * context.thread_count if count > 1 else 1
        edges = np.unique(stops.searchsorted(np.linspace(0, stops[-1], count + 1), side="right"))
        return [groups[start:stop] for start, stop in pairwise(edges.tolist())]

    def compute_signatures(groups: list[int]) -> list[tuple[int, int, _Signature]]:
        return _compute_signatures(store, roles, options, groups, row_counts[groups])

    parts = divide_groups(is_small.nonzero()[0].tolist()) if is_small.any() else []
    row_count_by_group_by_signature: dict[_Signature, dict[int, int]] = defaultdict(dict)
    for results in context.parallel_map(compute_signatures, parts, max_cells * len(parts)):
        for group, row_count, signature in results:
            row_count_by_group_by_signature[signature][group] = row_count
    batches = []
    for signature, row_count_by_group in row_count_by_group_by_signature.items():
        skipped = {
            roles.features[index].name: column_checks.ROW_NUMBER_REASON for index in signature.row_number_features
        }
        features = [
            column
            for index, column in enumerate(roles.features)
            if column.name not in skipped and index not in signature.unused_features
        ]
        own_roles = replace(roles, features=features, skipped_columns=roles.skipped_columns | skipped)
        for groups in divide_groups(list(row_count_by_group)) if features and len(row_count_by_group) > 1 else ():
            counts = [row_count_by_group[group] for group in groups]
            batches.append(GroupBatch(groups, counts, (row_counts[groups] - counts).tolist(), own_roles))
    return batches


def _compute_signatures(
    store: GroupedRowStore, roles: ColumnRoles, options: Options, groups: list[int], row_counts: Array
) -> list[tuple[int, int, _Signature]]:
    """Return the index, the number of rows with a target and the signature of each group that has such rows."""
    assert roles.target
    may_be_skipped = roles.numerical_indices if options.features is None else []
    identifiers = [index for index in may_be_skipped if column_checks.has_identifier_name(roles.features[index])]
    values, is_nan = store.gather_values(groups, [roles.target_index, *identifiers, *store.has_nan.nonzero()[0]])
    has_target = ~np.isnan(values[0])
    starts = row_counts.cumsum() - row_counts
    ranges = RowRanges(np.add.reduceat(has_target, starts, dtype=np.int64))
    nan_flags = np.logical_or.reduceat(is_nan, starts, axis=1)
    labels = np.where(has_target & roles.target.is_categorical, values[0], 0).astype(np.int64)
    class_bits = np.bitwise_or.reduceat(has_target << labels, starts).tolist()
    identifier_values = values[1 : 1 + len(identifiers), has_target]
    statistics = [ranges.describe_values(column) for column in identifier_values]

    unused_features = _list_unused_features(store, roles, groups, has_target, starts)

    def is_row_number(position: int, index: int) -> bool:
        own_values = identifier_values[position, ranges.get_slice(index)]
        column = roles.features[identifiers[position]]
        record = statistics[position][index]
        return column_checks.is_row_number(
            column, record, len(own_values), lambda _: (np.unique(own_values), len(own_values))
        )

    results = []
    for index in ranges.row_counts.nonzero()[0].tolist():
        skipped = tuple(identifiers[position] for position in range(len(statistics)) if is_row_number(position, index))
        signature = _Signature(class_bits[index], nan_flags[:, index].tobytes(), skipped, unused_features[index])
        results.append((groups[index], ranges.row_counts.item(index), signature))
    return results


def _list_unused_features(
    store: GroupedRowStore, roles: ColumnRoles, groups: list[int], has_target: Array, starts: Array
) -> list[frozenset[int]]:
    """`has_target` has an entry for each row of `groups`, and `starts` the first row of each."""
    if not any(isinstance(column, Feature) for column in roles.features):
        return [frozenset()] * len(groups)
    values, _ = store.gather_values(groups, range(len(roles.features)))
    values[:, ~has_target] = np.nan
    bounds = np.stack([np.fmin.reduceat(values, starts, axis=1).T, np.fmax.reduceat(values, starts, axis=1).T], axis=-1)
    return [find_unused_features(roles.features, own_bounds) for own_bounds in bounds.tolist()]


def fit_batch(
    store: GroupedRowStore, batch: GroupBatch, options: Options, context: ExecutionContext
) -> dict[int, Model]:
    """Return the model that `CartLearner` would give each group, except for those that may have copies to merge."""
    roles = batch.roles
    ranges = RowRanges(np.array(batch.row_counts))
    rows = PartitionedColumnStore([store.read_groups(batch.groups, roles, context)], context)
    # `roles` already has the derived features that each of these groups would choose.
    bin_mapper = BinMapper.fit_bins(rows, roles, replace(options, derived_features=False), context, presorts_all=True)
    dataset = create_dataset(rows, bin_mapper, options, context, DatasetRequirements())
    is_unchanged = np.ones(len(batch.groups), bool)
    if CartLearner(options).needs_observations:
        is_unchanged = ranges.count_repeated_rows(dataset, context) < MIN_CHANGED_FRACTION * ranges.row_counts
    if not is_unchanged.any():
        return {}
    options = CartLearner(options).resolve_defaults(dataset)
    metadata = _describe_groups(dataset, batch, ranges, options)

    splitter = HistogramSplitter(dataset, context, by_level=True)
    sort_keys = sort_presorted_features(dataset, context)
    bin_counts, category_counts = ranges.count_bins(dataset, sort_keys, options.max_bins)
    targets = [own.target for own in metadata if own.target]
    grower = create_grower(dataset, options, context)
    partition = np.arange(dataset.row_count, dtype=np.uint32)
    nodes = grow_small_trees(grower, splitter, sort_keys, partition, ranges.offsets, targets, category_counts)
    nodes = prune_by_evidence(nodes, options.prune, bin_counts)

    trees = [smooth_tree(apply_size_limits(tree, options)[0], options) for tree in nodes.split_trees()]
    if options.max_leaves is not None or options.complexity is not None:
        nodes = concatenate_trees(trees)
    conditions = format_node_conditions(nodes, dataset.binnings)
    bounds = pairwise([*nodes.roots.tolist(), nodes.node_count])
    summaries = _summarize_groups(nodes, dataset, ranges, options.max_bins)
    models = [
        build_cart_model(tree, own, options, is_exact=True, conditions=conditions[start:stop], feature_summary=summary)
        for tree, own, (start, stop), summary in zip(trees, metadata, bounds, summaries, strict=True)
    ]
    return dict(compress(zip(batch.groups, models, strict=True), is_unchanged))


def _describe_groups(
    dataset: BinnedDataset, batch: GroupBatch, ranges: RowRanges, options: Options
) -> list[DatasetMetadata]:
    """This also quantizes each group's target on a scale of its own."""
    assert dataset.target
    labels, quantized_values, target_values = dataset.row_statistics
    metadata = []
    statistics = ranges.describe_values(target_values) if dataset.target.is_regression else np.empty(0)
    for index, row_count in enumerate(batch.row_counts):
        rows = ranges.get_slice(index)
        builder = RowStatisticsBuilder(
            RowStatistics(labels[rows], quantized_values[rows], target_values[rows]),
            dataset.weights,
            dataset.source_row_counts,
        )
        target, summary = quantize_target(
            dataset.target, None, statistics[index : index + 1], row_count, options, builder.apply_step
        )
        metadata.append(
            DatasetMetadata(
                binnings=dataset.binnings,
                target=target,
                target_summary=summary,
                row_count=row_count,
                source_row_count=row_count,
                skipped_row_count=batch.skipped_row_counts[index],
                skipped_columns=dataset.skipped_columns,
            )
        )
    return metadata


def _summarize_groups(
    nodes: Tree, dataset: BinnedDataset, ranges: RowRanges, max_bins: int
) -> Sequence[dict[str, Any]]:
    """Return each tree's feature summary, from its own bins of the features that it uses."""
    is_used = np.zeros((len(nodes.roots), len(dataset.binnings) + 1), bool)
    is_used[nodes.tree_index, nodes.feature] = True
    trees, features = is_used[:, :-1].nonzero()
    binnings = ranges.fit_bins(dataset, trees, features, max_bins)
    entries = list_summary_entries(binnings, ranges.row_counts[trees].tolist())
    summaries: list[dict[str, Any]] = [{} for _ in nodes.roots]
    for tree, binning, entry in zip(trees.tolist(), binnings, entries, strict=True):
        summaries[tree][binning.column.name] = entry
    return summaries
