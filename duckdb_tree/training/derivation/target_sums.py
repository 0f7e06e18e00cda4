"""Sums of the target for each key, pair of keys or document, by cross-fitting fold. Shards can add them up."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from duckdb_tree.features.key_statistics import combine_codes
from duckdb_tree.runtime.jit import Array, jit_kernel
from duckdb_tree.training.objective.target import RowStatistics, get_row_weight, has_quantized_values

# A training row's score comes from the rows of the other folds, so it never includes the row's own target.
FOLD_COUNT = 5
ALL_FOLDS = FOLD_COUNT  # the "fold" of the other rows, whose score comes from all training rows
ROW_COUNT, WEIGHT, FIRST_TARGET = range(3)

type CodeIndices = tuple[int, ...]  # one or two indices into a dataset's `coded_columns`


@dataclass(frozen=True)
class TargetSums:
    ids: Array  # int64 (id_count,), ascending: results of `combine_codes`
    sums: Array  # int64 (id_count, FOLD_COUNT, FIRST_TARGET + score_count), in quantized units

    def __add__(self, other: TargetSums) -> TargetSums:
        ids = np.union1d(self.ids, other.ids)
        sums = np.zeros((len(ids), *self.sums.shape[1:]), np.int64)
        for addend in (self, other):
            sums[ids.searchsorted(addend.ids)] += addend.sums
        return TargetSums(ids, sums)


class RowIds(NamedTuple):
    """The ids of one shard's rows. All rows with an unknown code have the id -1, which is then the first."""

    ids: Array  # int64 (id_count,), ascending
    id_indices: Array  # int32 (row_count,)

    @classmethod
    def from_codes(cls, codes: Array, code_indices: CodeIndices) -> RowIds:
        row_ids = np.maximum(combine_codes([codes[index] for index in code_indices]), -1)
        ids, id_indices = np.unique(row_ids, return_inverse=True)
        return cls(ids, id_indices.astype(np.int32))

    def sum_targets(self, statistics: RowStatistics, folds: Array, score_by_label: Array) -> TargetSums:
        """`folds` is uint8 (row_count,). `score_by_label` is int64: the score that each class adds to, or -1."""
        sums = np.zeros((len(self.ids), FOLD_COUNT, FIRST_TARGET + score_by_label.max() + 1), np.int64)
        _accumulate_targets(statistics, self.id_indices, folds, score_by_label, sums)
        is_known = self.ids >= 0
        return TargetSums(self.ids[is_known], sums[is_known])


@jit_kernel
def _accumulate_targets(
    statistics: RowStatistics, id_indices: Array, folds: Array, score_by_label: Array, out: Array
) -> None:
    values = statistics.quantized_values
    for row in range(len(id_indices)):
        if folds[row] == ALL_FOLDS:
            continue
        sums = out[id_indices[row], folds[row]]
        sums[ROW_COUNT] += 1
        sums[WEIGHT] += get_row_weight(values, row)
        score = score_by_label[statistics.labels[row]]
        if score >= 0:
            sums[FIRST_TARGET + score] += values[row, 0] if has_quantized_values(values) else 1
