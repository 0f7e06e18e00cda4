"""A dataset of some rows of another. It shares the bins, and nothing that depends on the target."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from duckdb_tree.data.casts import canonicalize_label
from duckdb_tree.data.column_store import COLUMN_STATISTICS_DTYPE
from duckdb_tree.data.column_types import Column
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.objective.builder import RowStatisticsBuilder, quantize_target
from duckdb_tree.training.objective.target import RowStatistics, Target


def select_rows(dataset: BinnedDataset, rows: Array, options: Options, context: ExecutionContext) -> BinnedDataset:
    """Return the dataset of the uint32 `rows`, with their own classes, class weights and fixed-point scales."""
    assert dataset.target
    row_count, statistics = len(rows), dataset.row_statistics

    def take_rows(array: Array) -> Array:
        if not array.shape[-1]:
            return array
        return array.take(rows, -1, context.allocate_array((*array.shape[:-1], row_count), array.dtype), "clip")

    columns = [*dataset.binned_features, statistics.labels]
    bins = context.allocate_array((len(columns), -(-row_count // 64) * 64), statistics.labels.dtype)
    bins[:, row_count:] = 0
    context.parallel_map(
        lambda index: columns[index].take(rows, 0, bins[index, :row_count], "clip"), range(len(columns)), bins.size
    )
    classes = _remove_absent_classes(dataset.target.classes, bins[-1, :row_count])
    target = Target(dataset.target.column, classes, dataset.target.is_weighted)
    quantized_values = context.allocate_array((row_count, target.quantized_count), np.int64)
    row_statistics = RowStatistics(bins[-1], quantized_values, take_rows(statistics.target_values))
    builder = RowStatisticsBuilder(row_statistics, take_rows(dataset.weights))
    target, target_summary = _quantize_target(target, builder, options)
    source_row_counts = take_rows(dataset.source_row_counts)
    return replace(
        dataset,
        target=target,
        target_summary=target_summary,
        row_count=row_count,
        source_row_count=int(source_row_counts.sum()) if len(source_row_counts) else row_count,
        source_row_counts=source_row_counts,
        binned_features=bins[:-1],
        presorted_values=take_rows(dataset.presorted_values),
        row_statistics=row_statistics,
        weights=builder.weights,
        group_hashes=take_rows(dataset.group_hashes),
        row_hashes=take_rows(dataset.row_hashes),
    )


def _remove_absent_classes(classes: list[str], labels: Array) -> list[str]:
    """Return the classes that occur in `labels`, and renumber `labels` in place."""
    if not classes:
        return classes
    is_present = np.zeros(len(classes), bool)
    is_present[labels] = True
    if not is_present.all():
        labels[:] = (is_present.cumsum() - 1).astype(labels.dtype)[labels]
    return [label for label, is_kept in zip(classes, is_present, strict=True) if is_kept]


def _quantize_target(target: Target, builder: RowStatisticsBuilder, options: Options) -> tuple[Target, dict]:
    """The whole dataset has settled the task, and has validated the labels in `class_weight`."""
    class_weight = options.class_weight
    if isinstance(class_weight, Mapping):
        class_weight = {
            label: factor
            for label, factor in class_weight.items()
            if canonicalize_label(label, target.column) in target.classes
        }
    options = replace(options, class_weight=class_weight, task="classification" if target.classes else "regression")
    statistics = np.zeros(2, COLUMN_STATISTICS_DTYPE)
    for record, values in zip(statistics, (builder.rows.target_values, builder.weights), strict=True):
        record["min_value"], record["max_value"] = values.min(initial=np.inf), values.max(initial=-np.inf)
    blocks = np.array_split(builder.weights, len(builder.weights) // 2**20 + 1)
    statistics["non_integer_count"][-1] = sum(np.count_nonzero(np.floor(block) != block) for block in blocks)
    weight_column = Column(options.weight, "DOUBLE") if options.weight else None
    return quantize_target(
        target, weight_column, statistics, builder.rows.row_count, options, lambda step, *rest: [step(builder, *rest)]
    )
