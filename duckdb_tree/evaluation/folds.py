"""Assigns rows to cross-validation folds.

`sort_keys` is the int64 (row_count,) result of `sort_rows` on hashes, which shuffles the rows independently of their
input order. `out` is uint8 (row_count,), and receives each row's fold.
"""

import numpy as np

from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.runtime.jit import Array, jit_kernel
from duckdb_tree.runtime.sorting import ROW_INDEX_MASK

_HINT = t"lower {Argument('folds')} or use more data"


class TooFewRowsError(TreeError):
    """There are fewer rows, groups or periods than the folds need."""


def assign_stratified_folds(sort_keys: Array, labels: Array, class_count: int, fold_count: int, out: Array) -> None:
    """Distribute each class evenly. `labels` has each row's class index; regression has one class."""
    if len(out) < fold_count:
        raise TooFewRowsError(f"{len(out)} rows are too few for {fold_count} folds", _HINT)
    _assign_round_robin(sort_keys, labels, fold_count, np.zeros(class_count, np.int64), out)


def assign_group_folds(sort_keys: Array, fold_count: int, out: Array) -> None:
    """Keep the rows with equal hashes, which form a group, in one fold."""
    if (count := _assign_to_smallest_fold(sort_keys, np.zeros(fold_count, np.int64), out)) < fold_count:
        raise TooFewRowsError(
            t"{count} distinct values in {Argument('fold_by')} are too few for {fold_count} folds", _HINT
        )


def assign_periods(sorted_values: Array, values: Array, fold_count: int, out: Array) -> None:
    """Divide the rows into `fold_count + 1` periods of about equal size, in the order of float64 `values`.

    `sorted_values` is a scratch buffer of the same shape. Equal values stay together, and NaN is the earliest.
    """
    np.fmax(values, -np.inf, out=sorted_values).sort()
    row_count = len(values)
    last_starts = [row_count]  # the starts of the last runs of equal values, descending
    while len(last_starts) <= fold_count:
        last_starts.append(int(sorted_values.searchsorted(sorted_values[last_starts[-1] - 1])))
        if not last_starts[-1]:
            count = len(last_starts) - 1
            reason = t"{count} distinct values in {Argument('order_by')} are too few for {fold_count} folds"
            raise TooFewRowsError(reason + t", which need {fold_count + 1}", _HINT)
    out[:] = min_start = 0
    for later_count in range(fold_count, 0, -1):
        min_start = int(sorted_values.searchsorted(sorted_values[min_start], "right"))
        ideal_start = row_count - later_count * (row_count // (fold_count + 1))  # as in TimeSeriesSplit
        low, high = (int(sorted_values.searchsorted(sorted_values[ideal_start], side)) for side in ("left", "right"))
        nearest_start = low if ideal_start - low <= high - ideal_start else high
        min_start = min(max(nearest_start, min_start), last_starts[later_count])
        out += values >= sorted_values[min_start]


@jit_kernel
def _assign_round_robin(sort_keys: Array, labels: Array, fold_count: int, next_folds: Array, out: Array) -> None:
    """`next_folds`, zeroed, first counts each class's rows and then holds the fold of its next row."""
    for row in range(len(out)):
        next_folds[labels[row]] += 1
    offset = 0
    for label in range(len(next_folds)):  # each class starts where the previous one ends, to balance the fold sizes
        class_size = next_folds[label]
        next_folds[label] = offset % fold_count
        offset += class_size
    for key in sort_keys:
        label = labels[key & ROW_INDEX_MASK]
        out[key & ROW_INDEX_MASK] = next_folds[label]
        next_folds[label] = next_folds[label] + 1 if next_folds[label] + 1 < fold_count else 0


@jit_kernel
def _assign_to_smallest_fold(sort_keys: Array, fold_sizes: Array, out: Array) -> int:
    """Assign each group to the fold that is smallest so far, and return the group count."""
    group_count = 0
    fold = 0
    for position in range(len(sort_keys)):
        if position == 0 or sort_keys[position] >> 32 != sort_keys[position - 1] >> 32:
            group_count += 1
            for other in range(len(fold_sizes)):
                fold = other if (fold_sizes[other], other) < (fold_sizes[fold], fold) else fold
        out[sort_keys[position] & ROW_INDEX_MASK] = fold
        fold_sizes[fold] += 1
    return group_count
