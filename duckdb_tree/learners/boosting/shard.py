"""The rows that one process holds for boosting, and the learner's queries on them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from duckdb_tree.learners.boosting.order_statistics import SortedColumn
from duckdb_tree.learners.boosting.row_phases import run_block
from duckdb_tree.learners.boosting.row_state import BoostingRowState
from duckdb_tree.learners.boosting.run_setup import KeyRange, RunRows, RunSpec, create_row_state
from duckdb_tree.learners.boosting.state import LEAVES, ROOT, SPLIT, BlockSums, TreeState
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.cpus import get_cpu_count
from duckdb_tree.runtime.hashing import update_hashes
from duckdb_tree.runtime.jit import Array, jit_kernel
from duckdb_tree.runtime.sorting import to_sort_key
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.growth.sampling import compute_row_seeds, find_selected_rows
from duckdb_tree.training.objective.target import accumulate_node_sums
from duckdb_tree.training.splitting.types import count_global_bins, create_feature_layout

_SCORES_PER_BATCH = 1 << 18


class Shards(Protocol):
    """Calls a method of `BoostingShard` on every shard, and returns the sum of the results."""

    def query_partitions(self, method: Callable[..., Any], *arguments: Any) -> Any: ...

    def update_partitions(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """For a method that changes the shard."""


@dataclass(frozen=True)
class PhaseResult:
    """The used corner of each array of `BlockSums`, summed over the blocks."""

    arrays: list[Array]

    def __add__(self, other: PhaseResult) -> PhaseResult:
        return PhaseResult(list(map(np.add, self.arrays, other.arrays, strict=True)))


class BoostingShard:
    """Each row has an int64 fold key, and the validation rows of a run are a range of keys.

    The keys sort as the values of `order_by` do, or are hashes of those of `fold_by`, or are random.
    """

    def __init__(self, dataset: BinnedDataset, seed: int, is_ordered: bool, context: ExecutionContext) -> None:
        self._dataset = dataset
        self._context = context
        self._runs: dict[int, tuple[RunSpec, BoostingRowState, BlockSums]] = {}
        statistics = dataset.row_statistics
        row_hashes = context.copy_array(dataset.row_hashes)
        update_hashes(statistics.target_values, row_hashes)
        update_hashes(dataset.group_hashes, row_hashes)
        self._row_seeds = compute_row_seeds(replace(dataset, row_hashes=row_hashes), seed, context)
        self._fold_keys = self._row_seeds
        if len(dataset.group_hashes):
            self._fold_keys = row_hashes
            self._fold_keys[:] = seed
            fill_keys = _convert_to_sort_keys if is_ordered else update_hashes
            fill_keys(dataset.group_hashes, self._fold_keys)
        self._weights = np.empty(0, np.int64)
        if statistics.quantized_values.shape[1] > 1:
            self._weights = context.copy_array(statistics.quantized_values[:, 1])

    def query_partitions(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return method(self, *arguments)

    update_partitions = query_partitions

    def count_fold_keys(self, max_keys: Array) -> Array:
        return self._sorted_fold_keys.count_rows(max_keys)

    def count_targets(self, max_keys: Array) -> Array:
        return self._sorted_targets.count_rows(max_keys)

    def weigh_targets(self, max_keys: Array) -> Array:
        return self._sorted_targets.sum_weights(max_keys)

    def count_weights(self, max_weights: Array) -> Array:
        return self._sorted_weights.count_rows(max_weights)

    def get_target_ranges(self) -> list[tuple[float, float]]:
        values = self._dataset.row_statistics.target_values
        return [(float(values.min()), float(values.max()))] if len(values) else []

    def sum_statistics(self, validation_keys: KeyRange, max_weight: int) -> Array:
        """Return int64 (role, statistic_count + 1) sums. The last is that of the weights, clipped to `max_weight`."""
        assert self._dataset.target
        sums = np.zeros((2, self._dataset.target.statistic_count + 1), np.int64)
        for role_sums, rows in zip(sums, self._find_rows_by_role(validation_keys), strict=True):
            accumulate_node_sums(self._dataset.row_statistics, rows, role_sums[:-1])
            role_sums[-1] = _sum_clipped_weights(self._weights, rows, max_weight) if len(self._weights) else len(rows)
        return sums

    def start_run(self, spec: RunSpec) -> int:
        self._runs = {run_id: run for run_id, run in self._runs.items() if run_id < spec.run_id}
        rows = RunRows(self._dataset, *self._find_rows_by_role(spec.validation_keys), self._weights, self._row_seeds)
        # Idle threads spin, so there are no more of them than cores.
        thread_count = min(self._context.thread_count // spec.concurrent_run_count, get_cpu_count())
        self._runs[spec.run_id] = spec, *create_row_state(spec, rows, thread_count, self._context)
        return 0

    def get_run_state(self, run_id: int) -> tuple[BoostingRowState, BlockSums]:
        return self._runs[run_id][1:]

    def run_phase(self, run_id: int, tree: TreeState) -> PhaseResult:
        rows, sums = self.get_run_state(run_id)
        tree = TreeState(*map(np.copy, tree))  # a deserialized array can be read-only
        blocks = range(len(sums.totals))
        self._context.parallel_map(lambda block: run_block(rows, tree, sums, block), blocks, 1e6 * len(blocks))

        status = tree.status[0]
        histogram_count = status["pending_count"] if status["phase"] in (ROOT, SPLIT) else 0
        leaf_count = status["split_count"] + 1 if status["phase"] == LEAVES else 0
        bin_count = count_global_bins(create_feature_layout(self._dataset.binnings))
        histograms = sums.histograms[:, :histogram_count, : status["word_count"], :bin_count]
        return PhaseResult([array.sum(axis=0) for array in (sums.totals, histograms, sums.leaf_sums[:, :leaf_count])])

    def sum_predictions(self, run_id: int, score_shifts: Array) -> Array:
        """Return int64 (output_count,): the weighted sum of the predictions, if each score were shifted.

        They are in the kernels' units, and scaled as derivatives are. The run must have no validation rows.
        """
        spec, rows, _ = self._runs[run_id]
        scales = rows.scales
        batch_size = _SCORES_PER_BATCH // len(score_shifts)

        def sum_batch(start: int) -> Array:
            batch = slice(start, start + batch_size)
            means = spec.loss.link.compute_means(rows.loss_rows.scores[:, batch] + score_shifts[:, None])
            terms = np.clip(means * scales.derivative, -1, 1) * scales.integer
            if len(rows.weights):
                terms *= rows.weights[batch] * scales.weight
            return terms.astype(np.int64).sum(axis=1)

        starts = range(0, self._dataset.row_count, batch_size)
        return np.sum(self._context.parallel_map(sum_batch, starts, 10 * rows.loss_rows.scores.size), axis=0)

    @functools.cached_property
    def _sorted_fold_keys(self) -> SortedColumn:
        return SortedColumn.from_integers(self._fold_keys, self._context)

    @functools.cached_property
    def _sorted_targets(self) -> SortedColumn:
        return SortedColumn.from_doubles(self._dataset.row_statistics.target_values, self._weights, self._context)

    @functools.cached_property
    def _sorted_weights(self) -> SortedColumn:
        return SortedColumn.from_integers(self._weights, self._context)

    def _find_rows_by_role(self, validation_keys: KeyRange) -> tuple[Array, Array]:
        first_key, last_key = validation_keys
        is_validation_row = (self._fold_keys >= first_key) & (self._fold_keys <= last_key)
        training_rows = find_selected_rows(~is_validation_row, self._context)
        return training_rows, find_selected_rows(is_validation_row, self._context)


@jit_kernel
def _convert_to_sort_keys(values: Array, keys: Array) -> None:
    """A missing value is earlier than any other."""
    for row in range(len(values)):
        keys[row] = to_sort_key(-np.inf if np.isnan(values[row]) else values[row])


@jit_kernel
def _sum_clipped_weights(weights: Array, rows: Array, max_weight: int) -> int:
    total = 0
    for row in rows:
        total += min(weights[row], max_weight)
    return total
