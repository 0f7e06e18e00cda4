"""The resamples that estimate a node's error: cross-validation, holdout or bootstrap."""

import math
from typing import NamedTuple

import numpy as np

from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.growth import sampling

_HOLDOUT_FOLD_COUNT = 3  # of which only the first is held out


class ResamplingPlan(NamedTuple):
    """Resample i holds out fold i or, if there are `bootstrap_counts`, the rows that bootstrap sample i lacks."""

    resample_count: int
    part_count: int  # the count tables that sum to that of all rows; resample i trains on all but part i
    folds: Array  # uint8 (row_count,): 0 for the bootstrap
    bootstrap_counts: Array  # uint8 (resample_count, row_count) for the bootstrap, otherwise (0, row_count)

    @property
    def tests_per_row(self) -> float:
        """The expected number of resamples that hold out a row, and at least 1."""
        return max(1, len(self.bootstrap_counts) / math.e)


def create_resampling_plan(
    dataset: BinnedDataset, options: Options, partition: Array, context: ExecutionContext
) -> ResamplingPlan:
    """Also sorts the row indices in `partition` by fold."""
    row_count = dataset.row_count
    is_splittable = options.max_depth > 0 and row_count >= options.min_split_rows
    if options.utility == "bootstrap" or not is_splittable:
        resample_count = options.folds if is_splittable else 0
        bootstrap_counts = context.allocate_array((resample_count, row_count), np.uint8)
        folds = context.allocate_array(row_count, np.uint8)
        folds[:] = 0
        if is_splittable:
            row_seeds = sampling.compute_row_seeds(dataset, options.seed, context)
            for resample in range(resample_count):
                bootstrap_counts[resample] = sampling.draw_bootstrap_counts(row_seeds, resample, context)
        return ResamplingPlan(resample_count, resample_count + 1, folds, bootstrap_counts)
    is_holdout = options.utility == "holdout"
    fold_count = min(_HOLDOUT_FOLD_COUNT if is_holdout else options.folds, row_count)
    folds = sampling.assign_folds(dataset, fold_count, options.seed, context)
    row_mask = context.allocate_array(row_count, np.bool_)
    for fold in range(fold_count):
        rows = sampling.find_selected_rows(np.equal(folds, fold, out=row_mask), context)
        partition[: len(rows)] = rows
        partition = partition[len(rows) :]
    return ResamplingPlan(1 if is_holdout else fold_count, fold_count, folds, np.empty((0, row_count), np.uint8))
