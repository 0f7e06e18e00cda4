"""The choice of validation rows, from counts that can be summed over partitions."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.learners.boosting.partition import BoostingPartition, KeyRange, PartitionAccess
from duckdb_tree.options import Options
from duckdb_tree.runtime.jit import Array

_MIN_KEY, _MAX_KEY = -(2**63), 2**63 - 1
_FOLD_COUNT = 5
_MAX_VALIDATION_ROWS = 100_000
_SUFFICIENT_VALIDATION_ROWS = 4_000  # below this, further folds are validated too


def find_keys_at_ranks(compute_counts: Callable[[Array], Array], ranks: Array) -> Array:
    """Return the minimum int64 key at which the monotonic `compute_counts` reaches each rank, by bisection."""
    low, high = np.full(len(ranks), _MIN_KEY), np.full(len(ranks), _MAX_KEY)
    while (low < high).any():
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        is_reached = compute_counts(middle) >= ranks
        low, high = np.where(is_reached, low, middle + 1), np.where(is_reached, middle, high)
    return low


def choose_validation_keys(partitions: PartitionAccess, row_count: int, options: Options) -> list[KeyRange]:
    """Return the validation rows of each fold. Equal keys stay together, and no fold has all rows."""
    fold_size = min(row_count / _FOLD_COUNT, _MAX_VALIDATION_ROWS)
    fold_count = 1 if options.order_by else min(max(round(_SUFFICIENT_VALIDATION_ROWS / fold_size), 1), _FOLD_COUNT)
    ranks = row_count - fold_size * np.arange(1, min(fold_count, _FOLD_COUNT - 1) + 1)
    compute_counts = partial(partitions.query_partitions, BoostingPartition.compute_cumulative_counts)
    keys = find_keys_at_ranks(compute_counts, ranks.round())
    keys -= compute_counts(keys) == row_count  # the last group is then a fold
    last_keys = np.append(keys, [_MAX_KEY, _MIN_KEY][: 1 + (fold_count == _FOLD_COUNT)])
    key_by_count = dict(sorted(zip(compute_counts(last_keys).tolist(), last_keys.tolist(), strict=True)))
    folds = [
        (key_by_count[low] + 1, key_by_count[high]) for low, high in pairwise(key_by_count) if high - low < row_count
    ]
    if not folds:
        name = "order_by" if options.order_by else "fold_by"
        reason = t"early stopping needs at least 2 distinct values in {Argument(name)}, but there is 1"
        raise TreeError(reason, t"omit {Argument(name)}, or pass {Argument('trees')}")
    return folds
