"""Out-of-bag (OOB) evaluation of a forest: each row is predicted by the trees whose bootstrap sample excludes it.

Results are integer sums, or samples by row hash, so they depend neither on the order of the rows nor on their division
among machines.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from typing import Any

import numpy as np

from duckdb_tree.evaluation.metrics import compute_log_loss
from duckdb_tree.evaluation.score_histogram import ScoreHistogram
from duckdb_tree.learners.calibration.held_out import HeldOutRows, select_sampled_rows
from duckdb_tree.learners.calibration.latest_period import LatestPeriod
from duckdb_tree.limits import MAX_DEPTH
from duckdb_tree.model.smoothing import ClassFrequencies, compute_step_factor, compute_uniform_fraction
from duckdb_tree.model.tree import Tree
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.intrinsics import allocate_stack, view_array
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel, to_int64
from duckdb_tree.training.dataset import BinnedDataset, DatasetMetadata
from duckdb_tree.training.growth.routing import RowRouter
from duckdb_tree.training.growth.sampling import draw_bootstrap_counts, find_selected_rows
from duckdb_tree.training.isotonic import enforce_monotone
from duckdb_tree.training.objective.influence import Extremes, InfluenceLimits
from duckdb_tree.training.objective.target import RowStatistics, get_row_weight

# The least keeps every probability strictly between 0 and 1.
SMOOTHING_GRID = np.array([1 / 16, *2.0 ** np.arange(-2, 13)])
_LIMB_BASE = 2.0**28  # the final losses are summed in three fixed-point limbs
_LOG_LOSS_BOUND = 64.0
# For sums over fewer than 2¹⁷ rows.
_LOG_LOSS_SCALE = 2.0**36
_SQUARED_ERROR_SCALE = 2.0**45
_OUTPUTS_PER_BLOCK = 1 << 18
_MAX_BATCH_CELLS = 1 << 24  # nodes times classes, of the trees whose outputs are in memory together
_PATH_BYTES = 8 * (MAX_DEPTH + 1)
# A direct-mapped cache of nodes' estimates, since rows share most of their paths.
_CACHE_SIZE = 2048
_CACHE_DTYPE = np.dtype([("node", "i4"), ("label", "i4"), ("mean", "f8"), ("estimates", "f8", SMOOTHING_GRID.shape)])


@dataclass(frozen=True)
class OutOfBagSums:
    totals: Array  # int64 (5,): the numbers of predicted rows and of correct ones, then the limbs of the loss
    scores: ScoreHistogram  # of the second of two classes
    held_out: list[HeldOutRows]  # for regression, a sample of each partition

    def __add__(self, other: OutOfBagSums) -> OutOfBagSums:
        return OutOfBagSums(self.totals + other.totals, self.scores + other.scores, self.held_out + other.held_out)


class OutOfBagEvaluator:
    def __init__(self, dataset: BinnedDataset, row_seeds: Array, directions: Array, context: ExecutionContext) -> None:
        assert dataset.target
        self._dataset = dataset
        self._target = dataset.target
        self._row_seeds = row_seeds
        self._directions = directions  # from `resolve_monotone`
        self._context = context
        self._router = RowRouter(dataset, context)
        self._trees: list[tuple[int, Tree]] = []

    def store_trees(self, first_tree: int, sample_ids: Sequence[int], trees: Tree) -> None:
        """Replace the trees from the index `first_tree` on with unsmoothed ones, grown on those bootstrap samples."""
        self._trees[first_tree:] = zip(sample_ids, trees.split_trees(), strict=True)

    def find_extremes(self) -> list[Extremes]:
        return [Extremes.from_rows(self._dataset.row_statistics)]

    def compute_smoothing_losses(self, row_fraction: float, limits: InfluenceLimits) -> Array:
        """Return int64: the weighted log loss or squared error for each of SMOOTHING_GRID, on a sample of the rows."""
        is_sampled = self._context.allocate_array(self._dataset.row_count, np.bool_)
        np.less_equal(self._row_seeds.view(np.uint64), int(row_fraction * (2**64 - 2048)), out=is_sampled)
        sampled_rows = find_selected_rows(is_sampled, self._context)
        statistics = self._dataset.row_statistics
        # Rows with the same label are then adjacent, and find each other's estimates in the cache.
        sampled_rows = sampled_rows[statistics.labels[sampled_rows].argsort(kind="stable")]
        row_seeds = self._row_seeds[sampled_rows]
        labels = statistics.labels[sampled_rows].astype(np.int64)

        def estimate_rows(sample_id: int, tree: Tree) -> tuple[Array, Array]:
            positions = self._find_oob_indices(row_seeds, sample_id)
            leaves = self._router.find_leaves(tree, sampled_rows[positions])
            estimates = np.empty((len(leaves), len(SMOOTHING_GRID)))
            cache = np.empty(_CACHE_SIZE, _CACHE_DTYPE)
            cache["node"] = -1
            _fill_estimates(_get_path_means(tree), tree.class_count, leaves, labels[positions], cache, estimates)
            return positions, estimates

        sums = np.zeros((len(sampled_rows), len(SMOOTHING_GRID) + 1))  # the last column counts the trees
        for positions, estimates in chain.from_iterable(self._map_trees(estimate_rows, len(sampled_rows))):
            _accumulate_outputs(estimates, positions, sums)
        losses = np.zeros(len(SMOOTHING_GRID), np.int64)
        _accumulate_losses(sums, sampled_rows, statistics, limits, losses)
        return losses

    def compute_score_sums(self, smoothing: float, sample_fraction: float) -> OutOfBagSums:
        dataset = self._dataset
        output_count = self._target.target_count
        # For each row, the sum of its leaves' outputs, followed by the number of trees.
        output_sums = self._context.allocate_array((dataset.row_count, output_count + 1), np.float64)
        output_sums[:] = 0
        step = _OUTPUTS_PER_BLOCK // output_count

        def route_oob_rows(sample_id: int, tree: Tree) -> tuple[Tree, Array, Array]:
            rows = self._find_oob_indices(self._row_seeds, sample_id)
            leaves = self._router.find_leaves(tree, rows)
            tree = enforce_monotone(tree.apply_smoothing(smoothing, update_classes=False), self._directions)
            tree.take_outputs(leaves[:0])  # fills the tree's caches on this thread
            return tree, rows, leaves

        def add_outputs(routed_trees: list[tuple[Tree, Array, Array]], first_row: int, stop_row: int) -> None:
            for tree, rows, leaves in routed_trees:  # in order, since floating-point addition is not associative
                first, stop = rows.searchsorted(np.array([first_row, stop_row], np.uint32))
                for block in (np.s_[start : min(start + step, stop)] for start in range(first, stop, step)):
                    _accumulate_outputs(tree.take_outputs(leaves[block]), rows[block], output_sums)

        for routed_trees in self._map_trees(route_oob_rows, dataset.row_count):
            cost = output_sums.size * len(routed_trees) / 2
            self._context.parallel_map_ranges(partial(add_outputs, routed_trees), dataset.row_count, cost)
            routed_trees.clear()  # before the next batch is allocated
        sums = OutOfBagSums(np.zeros(5, np.int64), ScoreHistogram(), [])
        labels = dataset.row_statistics.labels
        targets = dataset.row_statistics.target_values
        _accumulate_scores(output_sums, labels, targets, self._target.value_range, sums.totals)
        if self._target.is_regression:
            rows = select_sampled_rows(self._row_seeds, sample_fraction)
            rows = rows[output_sums[rows, -1] > 0]
            predictions = output_sums[rows, 0] / output_sums[rows, -1]
            sums.held_out.append(HeldOutRows.from_dataset(dataset, rows, self._row_seeds, predictions))
        if output_count == 2:
            for start in range(0, dataset.row_count, _OUTPUTS_PER_BLOCK):
                rows = start + output_sums[start : start + _OUTPUTS_PER_BLOCK, -1].nonzero()[0]
                sums.scores.add_batch(
                    output_sums[rows, 1] / output_sums[rows, -1], labels[rows] == 1, np.ones(len(rows))
                )
        return sums

    def predict_latest_rows(self, period: LatestPeriod, smoothing: float, sample_fraction: float) -> HeldOutRows:
        """Return a sample of the rows of `period`, which no stored tree was grown on."""
        rows = select_sampled_rows(self._row_seeds, sample_fraction)
        rows = rows[period.select_rows(self._dataset)[rows]]
        trees = (enforce_monotone(tree.apply_smoothing(smoothing), self._directions) for _, tree in self._trees)
        values = [tree.value[self._router.find_leaves(tree, rows)] for tree in trees]
        return HeldOutRows.from_dataset(self._dataset, rows, self._row_seeds, np.mean(values, axis=0))

    def _find_oob_indices(self, row_seeds: Array, sample_id: int) -> Array:
        counts = draw_bootstrap_counts(row_seeds, sample_id, self._context)
        return find_selected_rows(np.equal(counts, 0, out=counts.view(np.bool_)), self._context)

    def _map_trees[Result](self, function: Callable[[int, Tree], Result], row_count: int) -> Iterator[list[Result]]:
        """Yield `function(sample_id, tree)` for one batch of trees after another. It routes up to `row_count` rows."""
        context = self._context
        cell_count = max(tree.node_count for _, tree in self._trees) * self._target.target_count
        batch_size = min(2 * context.thread_count, max(_MAX_BATCH_CELLS // cell_count, 1))
        for trees in batched(self._trees, batch_size, strict=False):
            yield context.parallel_map(lambda item: function(*item), trees, 20 * row_count * len(trees))


def compute_oob_score(metadata: DatasetMetadata, sums: OutOfBagSums) -> dict[str, Any]:
    """Return the `out_of_bag` entry of the model's info. It ignores row weights."""
    assert metadata.target
    row_count, correct_count, high, middle, low = sums.totals.tolist()
    mean_loss = (high + (middle + low / _LIMB_BASE) / _LIMB_BASE) / _LIMB_BASE / max(row_count, 1)
    metrics: dict[str, Any] = {"rmse": mean_loss**0.5 * metadata.target.value_range}
    if metadata.target.classes:
        metrics = {"accuracy": correct_count / max(row_count, 1), "log_loss": mean_loss * _LOG_LOSS_BOUND}
    if len(metadata.target.classes) == 2:
        metrics["auc"] = sums.scores.compute_curve().compute_auc()
    return {"rows": row_count} | (metrics if row_count else dict.fromkeys(metrics))


def _get_path_means(tree: Tree) -> ClassFrequencies:
    """A regression tree's means take the form of the frequencies of a single class."""
    if tree.class_count:
        return tree.compute_class_frequencies()
    offsets = np.arange(tree.node_count + 1, dtype=np.int32)
    class_indices = np.zeros(tree.node_count, np.uint16)
    return ClassFrequencies(tree.parent, tree.row_count, offsets, class_indices, tree.value, 0.0)


@jit_inline
def _find_frequency(tree: ClassFrequencies, node: int, label: int) -> float:
    low = tree.offsets[node]
    high = tree.offsets[node + 1] - 1
    while low < high:
        middle = (low + high) >> 1
        if tree.class_indices[middle] < label:
            low = middle + 1
        else:
            high = middle
    return tree.frequencies[low] if tree.class_indices[low] == label else 0.0


@jit_kernel
def _fill_estimates(
    tree: ClassFrequencies, class_count: int, leaves: Array, labels: Array, cache: Array, out: Array
) -> None:
    """Write each row's smoothed mean, or the smoothed probability of its label, for every value of the grid."""
    path = view_array(np.int64, allocate_stack(_PATH_BYTES), MAX_DEPTH + 1)
    for index in range(len(leaves)):
        node = to_int64(leaves[index])
        label = labels[index]
        length = 0
        entry = cache[node % _CACHE_SIZE]
        while node >= 0 and (entry.node != node or entry.label != label):
            path[length] = node
            node = to_int64(tree.parent[node])
            length = length + 1
            entry = cache[node % _CACHE_SIZE]
        for step in range(length - 1, -1, -1):
            parent = node
            parent_entry = entry
            node = path[step]
            entry = cache[node % _CACHE_SIZE]
            mean = _find_frequency(tree, node, label)
            if parent < 0:
                # The uniform term scales down the root's frequency alone, which differs by under a row's weight.
                distance = 1 / class_count - mean if class_count else 0.0
                for column in range(len(SMOOTHING_GRID)):
                    uniform_fraction = compute_uniform_fraction(tree.row_count[node], SMOOTHING_GRID[column])
                    entry.estimates[column] = mean + uniform_fraction * distance
            else:
                difference = mean - parent_entry.mean
                row_count = tree.row_count[parent]
                for column in range(len(SMOOTHING_GRID)):
                    factor = compute_step_factor(row_count, SMOOTHING_GRID[column])
                    entry.estimates[column] = parent_entry.estimates[column] + difference * factor
            entry.node = node
            entry.label = label
            entry.mean = mean
        for column in range(len(SMOOTHING_GRID)):
            out[index, column] = entry.estimates[column]


@jit_kernel
def _accumulate_losses(
    sums: Array, rows: Array, statistics: RowStatistics, limits: InfluenceLimits, losses: Array
) -> None:
    for index in range(len(rows)):
        if not sums[index, -1]:  # the row is in every tree's sample
            continue
        weight = min(get_row_weight(statistics.quantized_values, rows[index]) / limits.weight, 1.0)
        for grid_index in range(len(losses)):
            estimate = sums[index, grid_index] / sums[index, -1]
            if len(statistics.target_values):
                residual = abs(estimate - statistics.target_values[rows[index]])
                loss = min(residual / limits.residual, 1.0) ** 2 * _SQUARED_ERROR_SCALE
            else:
                loss = -np.log(max(estimate, 1e-15)) * _LOG_LOSS_SCALE
            losses[grid_index] += int(weight * loss)


@jit_kernel
def _accumulate_outputs(outputs: Array, rows: Array, output_sums: Array) -> None:
    for index in range(len(rows)):
        row_sums = output_sums[rows[index]]
        for label in range(outputs.shape[1]):
            row_sums[label] += outputs[index, label]
        row_sums[outputs.shape[1]] += 1


@jit_kernel
def _accumulate_scores(output_sums: Array, labels: Array, targets: Array, value_range: float, sums: Array) -> None:
    for row in range(len(output_sums)):
        if not output_sums[row, -1]:
            continue
        sums[0] += 1
        if len(targets):
            term = ((output_sums[row, 0] / output_sums[row, -1] - targets[row]) / value_range) ** 2
        else:
            predicted = 0
            for label in range(output_sums.shape[1] - 1):
                if output_sums[row, label] > output_sums[row, predicted]:
                    predicted = label
            if predicted == labels[row]:
                sums[1] += 1
            term = compute_log_loss(output_sums[row, labels[row]] / output_sums[row, -1]) / _LOG_LOSS_BOUND
        for limb in range(2, 5):
            term = (term - np.trunc(term)) * _LIMB_BASE
            sums[limb] += int(term)
