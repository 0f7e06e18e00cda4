"""The rows that one process holds for boosting, and the learner's queries on them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from duckdb_tree.data.column_roles import FOLD, ORDER
from duckdb_tree.learners.boosting.order_statistics import SortedColumn
from duckdb_tree.learners.boosting.row_phases import run_block
from duckdb_tree.learners.boosting.row_state import BoostingRowState
from duckdb_tree.learners.boosting.run_setup import RunRows, RunSpec, Validation, create_row_state
from duckdb_tree.learners.boosting.saved_scores import SavedScores, WeightedScores
from duckdb_tree.learners.boosting.state import LEAVES, MAX_ROW_LOSS, ROOT, SPLIT, BlockSums, TreeState
from duckdb_tree.learners.calibration.held_out import HeldOutRows, select_sampled_rows
from duckdb_tree.losses.base import MAX_KERNEL_ROWS
from duckdb_tree.losses.links import Link
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.cpus import get_cpu_count
from duckdb_tree.runtime.hashing import update_hashes
from duckdb_tree.runtime.jit import Array, jit_kernel
from duckdb_tree.runtime.sorting import to_sort_key
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.derivation.target_sums import ALL_FOLDS, FOLD_COUNT, CodeIndices, RowIds, TargetSums
from duckdb_tree.training.growth.sampling import compute_row_seeds, find_selected_rows
from duckdb_tree.training.objective.target import accumulate_node_sums
from duckdb_tree.training.splitting.types import count_global_bins


class Shards(Protocol):
    """Calls a method of `BoostingShard` on every shard, and returns the sum of the results."""

    def query_shards(self, method: Callable[..., Any], *arguments: Any) -> Any: ...

    def update_shards(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """For a method that changes the shard."""


@dataclass(frozen=True)
class PhaseResult:
    """The used corner of each array of `BlockSums`, summed over the blocks."""

    arrays: list[Array]

    def __add__(self, other: PhaseResult) -> PhaseResult:
        return PhaseResult(list(map(np.add, self.arrays, other.arrays, strict=True)))


class _ShardRun(NamedTuple):
    spec: RunSpec
    order: Array  # as in `RunRows`
    rows: BoostingRowState
    sums: BlockSums


class BoostingShard:
    """Each row has two int64 keys, and the validation rows of a run are a range of either.

    A fold key is a hash of the value of `fold_by`, or is random. A time key sorts as `order_by`, or as the time axis.
    """

    def __init__(self, dataset: BinnedDataset, seed: int, time_feature: int | None, context: ExecutionContext) -> None:
        self._dataset = dataset
        self._context = context
        self._runs: dict[int, _ShardRun] = {}
        self._row_ids: dict[CodeIndices, RowIds] = {}
        self._saved_scores = SavedScores(context)
        statistics = dataset.row_statistics
        row_hashes = context.copy_array(dataset.row_hashes)
        update_hashes(statistics.target_values, row_hashes)
        for values in dataset.auxiliary_values.values():
            update_hashes(values, row_hashes)
        self._row_seeds = compute_row_seeds(replace(dataset, row_hashes=row_hashes), seed, context)
        self._fold_keys = self._row_seeds
        if FOLD in dataset.auxiliary_roles:
            self._fold_keys = row_hashes
            self._fold_keys[:] = seed
            update_hashes(dataset.auxiliary_values[FOLD], self._fold_keys)
        self._time_keys = self._compute_time_keys(time_feature)
        self._weights = np.empty(0, np.int64)
        if statistics.quantized_values.shape[1] > 1:
            self._weights = context.copy_array(statistics.quantized_values[:, 1])

    def query_shards(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return method(self, *arguments)

    update_shards = query_shards

    def count_keys(self, is_by_time: bool, max_keys: Array) -> Array:
        return (self._sorted_time_keys if is_by_time else self._sorted_fold_keys).count_rows(max_keys)

    def count_targets(self, max_keys: Array) -> Array:
        return self._sorted_targets.count_rows(max_keys)

    def weigh_targets(self, max_keys: Array) -> Array:
        return self._sorted_targets.sum_weights(max_keys)

    def count_weights(self, max_weights: Array) -> Array:
        return self._sorted_weights.count_rows(max_weights)

    def get_target_ranges(self) -> list[tuple[float, float]]:
        values = self._dataset.row_statistics.target_values
        return [(float(values.min()), float(values.max()))] if len(values) else []

    def sum_statistics(self, validation: Validation, max_weight: int) -> Array:
        """Return int64 (role, statistic_count + 1) sums. The last is that of the weights, clipped to `max_weight`."""
        assert self._dataset.target
        sums = np.zeros((2, self._dataset.target.statistic_count + 1), np.int64)
        for role_sums, rows in zip(sums, self._find_rows_by_role(validation), strict=True):
            accumulate_node_sums(self._dataset.row_statistics, rows, role_sums[:-1])
            role_sums[-1] = _sum_clipped_weights(self._weights, rows, max_weight) if len(self._weights) else len(rows)
        return sums

    def sum_targets(self, code_indices: CodeIndices, validation: Validation, score_by_label: Array) -> TargetSums:
        folds = self._assign_folds(validation)
        return self._get_row_ids(code_indices).sum_targets(self._dataset.row_statistics, folds, score_by_label)

    def start_run(self, spec: RunSpec) -> int:
        self._runs = {slot: run for slot, run in self._runs.items() if slot < spec.slot}
        training_rows, validation_rows = self._find_rows_by_role(spec.validation)
        order = self._context.allocate_array(self._dataset.row_count, np.uint32)
        np.concatenate([training_rows, validation_rows], out=order)
        rows = RunRows(
            dataset=self._dataset,
            order=order,
            training_count=len(training_rows),
            weights=self._weights,
            row_seeds=self._row_seeds,
            folds=self._assign_folds(spec.validation) if spec.features.learned else np.empty(0, np.uint8),
            row_ids=[self._get_row_ids(values.code_indices) for values in spec.features.learned],
            initial_scores=self._saved_scores.compute_average(spec.initial_scores) if spec.initial_scores else None,
        )
        # Idle threads spin, so there are no more of them than cores.
        thread_count = min(self._context.thread_count // spec.concurrent_run_count, get_cpu_count())
        self._runs[spec.slot] = _ShardRun(spec, order, *create_row_state(spec, rows, thread_count, self._context))
        return 0

    def get_run_state(self, slot: int) -> tuple[BoostingRowState, BlockSums]:
        return self._runs[slot].rows, self._runs[slot].sums

    def run_phase(self, slot: int, tree: TreeState) -> PhaseResult:
        rows, sums = self.get_run_state(slot)
        tree = TreeState(*map(np.copy, tree))  # a deserialized array can be read-only
        blocks = range(len(sums.totals))
        self._context.parallel_map(lambda block: run_block(rows, tree, sums, block), blocks, 1e6 * len(blocks))

        status = tree.status[0]
        histogram_count = status["pending_count"] if status["phase"] in (ROOT, SPLIT) else 0
        leaf_count = status["split_count"] + 1 if status["phase"] == LEAVES else 0
        bin_count = count_global_bins(rows.feature_layout)
        histograms = sums.histograms[:, :histogram_count, : status["word_count"], :bin_count]
        return PhaseResult([array.sum(axis=0) for array in (sums.totals, histograms, sums.leaf_sums[:, :leaf_count])])

    def save_scores(self, slot: int, scores_id: int) -> int:
        spec, order, rows, _ = self._runs[slot]
        saved = self._saved_scores.allocate_scores(scores_id, rows.loss_rows.scores.shape)
        saved[:, order] = rows.loss_rows.scores
        spec.scaling.restore_raw_scores(saved)
        return 0

    def sum_validation_losses(self, slot: int, terms: WeightedScores) -> int:
        """Return the loss of an average of scores on a finished run's validation rows, in arbitrary units."""
        spec, order, rows, _ = self._runs[slot]
        loss_rows = rows.loss_rows
        first_row = loss_rows.residuals.shape[1]
        scores = self._saved_scores.compute_average(terms, order[first_row:])
        spec.scaling.convert_raw_scores(scores)
        loss_rows.scores[:, first_row:] = scores
        for start in range(first_row, len(order), MAX_KERNEL_ROWS):
            spec.loss.kernels.compute_losses(start, min(start + MAX_KERNEL_ROWS, len(order)), loss_rows)
        fractions = np.minimum(loss_rows.losses[first_row:] * (spec.scales.derivative / MAX_ROW_LOSS), 1)
        weights = rows.weights[first_row:] * spec.scales.weight if len(rows.weights) else 1.0
        return int((fractions * weights * spec.scales.integer).astype(np.int64).sum())

    def release_scores(self, kept_ids: Sequence[int]) -> int:
        self._saved_scores.release_scores(kept_ids)
        return 0

    def sum_predictions(self, terms: WeightedScores, shifts: Array, link: Link, max_mean: float, scale: float) -> Array:
        """Return int64 (output_count,): the weighted sum of the predictions times `scale`, if each score is shifted."""
        sums = np.zeros(len(shifts), np.int64)
        for rows, scores in self._saved_scores.iter_averages(terms):
            means = link.compute_means(scores + shifts[:, None]).clip(-max_mean, max_mean)
            sums += self._sum_weighted(rows, means * scale)
        return sums

    def count_validation_rows(self, validations: Sequence[Validation]) -> int:
        return sum(int(self._select_validation_rows(validation).sum()) for validation in validations)

    def sample_validation_rows(
        self, terms_by_validation: dict[Validation, WeightedScores], fraction: float, shift: float, link: Link
    ) -> HeldOutRows:
        """Return a fraction of the rows of disjoint folds, each predicted by its fold's scores plus `shift`."""
        rows = select_sampled_rows(self._row_seeds, fraction)
        scores = np.full(len(rows), np.nan)
        for validation, terms in terms_by_validation.items():
            is_selected = self._select_validation_rows(validation)[rows]
            scores[is_selected] = self._saved_scores.compute_average(terms, rows[is_selected])[0]
        has_score = ~np.isnan(scores)
        predictions = link.compute_means(scores[has_score] + shift)
        return HeldOutRows.from_dataset(self._dataset, rows[has_score], self._row_seeds, predictions)

    def _sum_weighted(self, rows: slice | Array, values: Array) -> Array:
        """Round each term to an integer, so that the sum does not depend on the order of the rows."""
        terms = values * self._weights[rows] if len(self._weights) else values
        return terms.astype(np.int64).sum(axis=-1)

    @functools.cached_property
    def _sorted_fold_keys(self) -> SortedColumn:
        return SortedColumn.from_integers(self._fold_keys, self._context)

    @functools.cached_property
    def _sorted_time_keys(self) -> SortedColumn:
        return SortedColumn.from_integers(self._time_keys, self._context)

    @functools.cached_property
    def _cross_fitting_folds(self) -> Array:
        """The low bits of the fold keys keep the rows of one `fold_by` value together."""
        return (self._fold_keys.view(np.uint8)[::8] % FOLD_COUNT).astype(np.uint8)

    @functools.cached_property
    def _sorted_targets(self) -> SortedColumn:
        return SortedColumn.from_doubles(self._dataset.row_statistics.target_values, self._weights, self._context)

    @functools.cached_property
    def _sorted_weights(self) -> SortedColumn:
        return SortedColumn.from_integers(self._weights, self._context)

    def _compute_time_keys(self, time_feature: int | None) -> Array:
        dataset = self._dataset
        if ORDER not in dataset.auxiliary_roles and time_feature is None:
            return np.empty(0, np.int64)
        keys = self._context.allocate_array(dataset.row_count, np.int64)
        if ORDER in dataset.auxiliary_roles:
            _convert_to_sort_keys(dataset.auxiliary_values[ORDER], keys)
        elif time_feature is not None:
            keys[:] = dataset.binned_features[time_feature, : dataset.row_count]
            keys[keys == len(dataset.binnings[time_feature].max_values)] = -1  # a missing time is the earliest
        return keys

    def _get_row_ids(self, code_indices: CodeIndices) -> RowIds:
        if code_indices not in self._row_ids:
            self._row_ids[code_indices] = RowIds.from_codes(self._dataset.codes, code_indices)
        return self._row_ids[code_indices]

    def _assign_folds(self, validation: Validation) -> Array:
        return np.where(self._select_validation_rows(validation), np.uint8(ALL_FOLDS), self._cross_fitting_folds)

    def _select_validation_rows(self, validation: Validation) -> Array:
        keys = self._time_keys if validation.is_by_time else self._fold_keys
        return (keys >= validation.first_key) & (keys <= validation.last_key)

    def _find_rows_by_role(self, validation: Validation) -> tuple[Array, Array]:
        is_validation_row = self._select_validation_rows(validation)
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
