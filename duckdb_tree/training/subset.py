"""A dataset of some rows of another. It shares the bins, and nothing that depends on the target."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from duckdb_tree.data.casts import canonicalize_label
from duckdb_tree.data.column_types import Column
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.objective.builder import RowStatisticsBuilder, describe_values, quantize_target
from duckdb_tree.training.objective.target import RowStatistics, Target
from duckdb_tree.training.objective.weights import MULTIPLICITY_COLUMN
from duckdb_tree.training.source_rows import take_values


def select_rows(dataset: BinnedDataset, rows: Array, options: Options, context: ExecutionContext) -> BinnedDataset:
    """Return the dataset of the uint32 `rows`, with their own classes, class weights and fixed-point scales."""
    assert dataset.target
    row_count = len(rows)
    arrays = dataset.source_arrays.take_rows(rows, context)
    source_row_counts = take_values(dataset.source_row_counts, rows, context)
    classes = _remove_absent_classes(dataset.target.classes, arrays.labels[:row_count])
    target = Target(dataset.target.column, classes, dataset.target.is_weighted)
    quantized_values = context.allocate_array((row_count, target.quantized_count), np.int64)
    row_statistics = RowStatistics(arrays.labels, quantized_values, arrays.target_values)
    builder = RowStatisticsBuilder(row_statistics, arrays.weights, source_row_counts)
    target, target_summary = _quantize_target(target, builder, options)
    return replace(
        dataset,
        target=target,
        target_summary=target_summary,
        row_count=row_count,
        source_row_count=int(source_row_counts.sum()) if len(source_row_counts) else row_count,
        source_row_counts=source_row_counts,
        binned_features=arrays.binned_features,
        presorted_values=arrays.presorted_values,
        row_statistics=row_statistics,
        weights=arrays.weights,
        auxiliary_array=arrays.auxiliary_values,
        codes=arrays.codes,
        row_hashes=take_values(dataset.row_hashes, rows, context),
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
    statistics = np.concatenate([describe_values(builder.rows.target_values), describe_values(builder.weights)])
    weight_column = None
    if len(builder.weights):
        weight_column = Column(options.weight, "DOUBLE") if options.weight else MULTIPLICITY_COLUMN
    return quantize_target(target, weight_column, statistics, builder.rows.row_count, options, builder.apply_step)
