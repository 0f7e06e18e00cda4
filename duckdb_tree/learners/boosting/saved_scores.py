"""The raw scores that runs have reached on one shard's rows, which outlive the runs."""

from collections.abc import Iterator, Sequence

import numpy as np

from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array

_SCORES_PER_BATCH = 1 << 18
_ALL_ROWS = slice(None)

type WeightedScores = Sequence[tuple[int, float]]  # the ids of saved scores, and their weights in an average


class SavedScores:
    """Each is float64 (output_count, row_count), in the order of the dataset."""

    def __init__(self, context: ExecutionContext) -> None:
        self._context = context
        self._scores_by_id: dict[int, Array] = {}

    def get_scores(self, scores_id: int) -> Array:
        return self._scores_by_id[scores_id]

    def allocate_scores(self, scores_id: int, shape: tuple[int, ...]) -> Array:
        if scores_id not in self._scores_by_id:
            self._scores_by_id[scores_id] = self._context.allocate_array(shape, np.float64)
        return self._scores_by_id[scores_id]

    def release_scores(self, kept_ids: Sequence[int]) -> None:
        self._scores_by_id = {scores_id: self._scores_by_id[scores_id] for scores_id in kept_ids}

    def compute_average(self, terms: WeightedScores, rows: slice | Array = _ALL_ROWS) -> Array:
        return np.sum([weight * self._scores_by_id[scores_id][:, rows] for scores_id, weight in terms], axis=0)

    def iter_averages(self, terms: WeightedScores) -> Iterator[tuple[slice, Array]]:
        """Yield the average for one batch of rows after another."""
        output_count, row_count = self._scores_by_id[terms[0][0]].shape
        batch_size = _SCORES_PER_BATCH // output_count
        for start in range(0, row_count, batch_size):
            rows = slice(start, start + batch_size)
            yield rows, self.compute_average(terms, rows)
