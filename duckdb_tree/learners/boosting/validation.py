"""The validation rows of early stopping, and the limits that keep a single row from deciding it."""

from functools import partial
from itertools import pairwise

import numpy as np

from duckdb_tree.learners.boosting.order_statistics import MAX_KEY, MIN_KEY, decode_doubles, find_keys_at_ranks
from duckdb_tree.learners.boosting.run_setup import OutlierLimits, Validation
from duckdb_tree.learners.boosting.shard import BoostingShard, Shards
from duckdb_tree.training.objective.target import Target

_MAX_FOLD_COUNT = 5
_MAX_VALIDATION_ROWS = 100_000
_ROWS_PER_OUTLIER = 200
_MAX_OUTLIER_COUNT = 4


def choose_folds(shards: Shards, row_count: int, sufficient_row_count: int, is_by_time: bool) -> list[Validation]:
    """Return the validation rows of each fold. Equal keys stay together, so there is none if all are equal."""
    fold_size = min(row_count / _MAX_FOLD_COUNT, _MAX_VALIDATION_ROWS)
    fold_count = min(max(round(sufficient_row_count / fold_size), 1), _MAX_FOLD_COUNT)
    if is_by_time:
        fold_count = 1  # an earlier fold would be validated by a model of later rows

    # The folds are counted from the last row backwards. A boundary is the last key before a fold.
    count_rows = partial(shards.query_shards, BoostingShard.count_keys, is_by_time)
    ranks = (row_count - fold_size * np.arange(1, fold_count + 1)).round()
    boundaries = find_keys_at_ranks(count_rows, ranks)
    boundaries[ranks == 0] = MIN_KEY
    boundaries[count_rows(boundaries) == row_count] -= 1  # the rows with the last key then form a fold
    boundaries = np.append(boundaries, MAX_KEY)

    boundary_by_rank = dict(zip(count_rows(boundaries).tolist(), boundaries.tolist(), strict=True))
    return [
        Validation(is_by_time, boundary_by_rank[start] + 1, boundary_by_rank[stop])
        for start, stop in pairwise(sorted(boundary_by_rank))
        if stop - start < row_count
    ]


def find_outlier_limits(shards: Shards, target: Target, row_count: int) -> OutlierLimits:
    """Return the extremes that remain without the few most extreme rows."""
    outlier_count = min(1 + row_count // _ROWS_PER_OUTLIER, _MAX_OUTLIER_COUNT, (row_count - 1) // 2)
    ranks = np.array([1 + outlier_count, row_count - outlier_count])
    limits = OutlierLimits(-np.inf, np.inf, target.max_weight)
    if target.is_regression:
        keys = find_keys_at_ranks(partial(shards.query_shards, BoostingShard.count_targets), ranks)
        min_target, max_target = decode_doubles(keys).tolist()
        limits = limits._replace(min_target=min_target, max_target=max_target)
    if target.is_weighted:
        weights = find_keys_at_ranks(partial(shards.query_shards, BoostingShard.count_weights), ranks)
        limits = limits._replace(max_weight=weights.item(1))
    return limits
