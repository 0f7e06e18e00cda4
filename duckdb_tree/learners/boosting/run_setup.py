"""The description of a run that a shard receives, and the allocation of its row state."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.boosting.leaf_assignment import LEAF_PADDING, LeafRules
from duckdb_tree.learners.boosting.packed_histogram import create_packed_rows
from duckdb_tree.learners.boosting.row_state import TILE_ROWS, BoostingRowState, Sample
from duckdb_tree.learners.boosting.saved_scores import WeightedScores
from duckdb_tree.learners.boosting.state import LEAF_BUCKETS, TOTAL_COUNT, BlockSums, SumScales
from duckdb_tree.losses.base import Loss, LossRows, Scaling
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.runtime.numba_internals import bind_kernel
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.derivation.cross_fitting import LearnedValues
from duckdb_tree.training.derivation.target_sums import RowIds
from duckdb_tree.training.histogram.bundles import Bundles
from duckdb_tree.training.splitting.types import create_feature_layout

_MIN_CELLS_PER_BLOCK = 40_000


class Validation(NamedTuple):
    """The validation rows of a run: those whose fold key, or time key, is in a closed range."""

    is_by_time: bool
    first_key: int
    last_key: int


NO_VALIDATION = Validation(False, 1, 0)


class RunFeatures(NamedTuple):
    """A run has some of the dataset's features, and then the learned ones."""

    indices: list[int]
    max_bins: dict[int, int]  # by index; the higher bins of values are merged into this one
    learned: list[LearnedValues]

    def list_binnings(self, dataset_binnings: list[FeatureBinning]) -> list[FeatureBinning]:
        learned_binnings = [binning for values in self.learned for binning in values.binnings]
        return [*(dataset_binnings[index] for index in self.indices), *learned_binnings]


class OutlierLimits(NamedTuple):
    """Validation clips its rows to these, so that no single target or weight decides when to stop."""

    min_target: float
    max_target: float
    max_weight: int  # quantized


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    slot: int  # a run replaces those in the same or a higher slot
    validation: Validation
    features: RunFeatures
    initial_scores: WeightedScores  # from which the run continues, if there are any
    limits: OutlierLimits
    loss: Loss
    scaling: Scaling
    scales: SumScales
    seed: int
    max_leaves: int
    max_pending_count: int
    word_count: int  # of a packed histogram
    concurrent_run_count: int  # the runs that share the threads

    @property
    def output_count(self) -> int:
        return len(self.scaling.baseline)

    def allocate_sums(self, block_count: int, histogram_width: int, context: ExecutionContext) -> BlockSums:
        histogram_shape = block_count, self.max_pending_count, self.word_count, histogram_width
        leaf_shape = block_count, self.max_leaves, LEAF_BUCKETS + self.loss.bucket_count
        return BlockSums(
            totals=np.zeros((block_count, TOTAL_COUNT), np.int64),
            histograms=context.allocate_array(histogram_shape, np.int64, random_access=True),
            leaf_sums=context.allocate_array(leaf_shape, np.int64, random_access=True),
        )


class RunRows(NamedTuple):
    """A shard's rows, in the order of its dataset."""

    dataset: BinnedDataset
    order: Array  # uint32 (row_count,): the training rows, and then the validation rows
    training_count: int
    weights: Array  # int64 (row_count,), or empty
    row_seeds: Array  # int64 (row_count,)
    folds: Array  # uint8 (row_count,): for cross-fitting, if there are learned features
    row_ids: list[RowIds]  # for each of the learned values
    initial_scores: Array | None  # float64 (output_count, row_count): raw scores


def create_row_state(
    spec: RunSpec, rows: RunRows, thread_count: int, context: ExecutionContext
) -> tuple[BoostingRowState, BlockSums]:
    dataset = rows.dataset
    allocate = context.allocate_array
    row_count = dataset.row_count
    training_count = rows.training_count
    order = rows.order

    def reorder_rows(array: Array) -> Array:
        if training_count == row_count or not array.size:
            return array
        return array.take(order, -1, allocate((*array.shape[:-1], row_count), array.dtype), "clip")

    layout = create_feature_layout(spec.features.list_binnings(dataset.binnings))
    max_bin_count = int(layout["bin_count"].max(initial=1))
    block_count = max(1, min(thread_count, training_count * len(layout) // _MIN_CELLS_PER_BLOCK))
    bundles = Bundles.from_layout(layout, training_count // block_count)
    binned_features = _gather_features(spec.features, rows, order, context)
    row_major = create_packed_rows(bundles, binned_features, training_count, context)

    weights = reorder_rows(rows.weights)
    np.minimum(weights[training_count:], spec.limits.max_weight, out=weights[training_count:])
    row_seeds = allocate(training_count, np.uint32)
    row_seeds[:] = reorder_rows(rows.row_seeds)[:training_count]
    statistics = dataset.row_statistics
    labels = reorder_rows(statistics.labels)[:row_count]
    loss_rows = _create_loss_rows(spec, labels, reorder_rows(statistics.target_values), training_count, context)
    if rows.initial_scores is not None:
        loss_rows.scores[:] = reorder_rows(rows.initial_scores)
        spec.scaling.convert_raw_scores(loss_rows.scores)
    leaf_dtype = np.uint8 if spec.max_leaves <= 256 else np.uint16
    state = BoostingRowState(
        scales=spec.scales,
        seed=spec.seed,
        block_ranges=_divide_into_blocks(training_count, row_count, block_count),
        feature_layout=layout,
        binned_features=binned_features,
        bundles=bundles,
        row_major=row_major.view(np.uint64),
        weights=weights,
        source_row_counts=reorder_rows(dataset.source_row_counts),
        row_seeds=row_seeds,
        loss_rows=loss_rows,
        curvatures=spec.loss.select_curvatures(loss_rows),
        compute_derivatives=bind_kernel(spec.loss.kernels.compute_derivatives, loss_rows),
        compute_losses=bind_kernel(spec.loss.kernels.compute_losses, loss_rows),
        leaves=allocate((spec.output_count, row_count + LEAF_PADDING), leaf_dtype),
        sample=_allocate_sample(row_major, training_count, block_count, spec.max_leaves, context),
        leaf_rules=LeafRules.allocate_buffers(block_count, spec.max_leaves - 1, max_bin_count, binned_features.dtype),
        probability_scratch=np.empty((block_count, TILE_ROWS), np.float32),
        flag_scratch=np.empty((block_count, max(TILE_ROWS, max_bin_count)), np.uint8),
    )
    return state, spec.allocate_sums(block_count, bundles.histogram_width, context)


def _gather_features(features: RunFeatures, rows: RunRows, order: Array, context: ExecutionContext) -> Array:
    """Return the bins of the run's features, with the rows in `order`."""
    dataset = rows.dataset
    feature_count = len(features.indices) + sum(len(values.binnings) for values in features.learned)
    is_whole_dataset = feature_count == len(features.indices) == len(dataset.binnings) and not features.max_bins
    if is_whole_dataset and rows.training_count == len(order):
        return dataset.binned_features
    out = context.allocate_array((feature_count, len(order)), dataset.binned_features.dtype)

    def gather_feature(position: int) -> None:
        index = features.indices[position]
        bins = dataset.binned_features[index].take(order, out=out[position], mode="clip")
        if index in features.max_bins:
            is_value = bins < len(dataset.binnings[index].max_values)
            np.minimum(bins, features.max_bins[index], out=bins, where=is_value)

    context.parallel_map(gather_feature, range(len(features.indices)), out.size)
    first_position = len(features.indices)
    for values, row_ids in zip(features.learned, rows.row_ids, strict=True):
        values.bin_rows(row_ids, order, rows.folds, out[first_position : first_position + len(values.binnings)])
        first_position += len(values.binnings)
    return out


def _divide_into_blocks(training_count: int, row_count: int, block_count: int) -> Array:
    """Return `BoostingRowState.block_ranges`."""
    role_starts = np.array([0, training_count])
    role_counts = np.array([training_count, row_count - training_count])
    edges = role_starts + np.arange(block_count + 1)[:, None] * role_counts // block_count
    return np.stack([edges[:-1], edges[1:]], axis=-1)


def _create_loss_rows(
    spec: RunSpec, labels: Array, target_values: Array, training_count: int, context: ExecutionContext
) -> LossRows:
    allocate = context.allocate_array
    row_count = len(labels)
    wide_labels = allocate(0 if len(target_values) else row_count, np.uint16)
    wide_labels[:] = labels[: len(wide_labels)]
    targets = context.copy_array(target_values)
    targets[training_count:].clip(spec.limits.min_target, spec.limits.max_target, out=targets[training_count:])
    targets -= spec.scaling.target_offset
    targets /= spec.scaling.target_unit
    scores = allocate((spec.output_count, row_count), np.float64)
    scores[:] = spec.scaling.initial_scores[:, None]
    return LossRows(
        parameter=spec.loss.parameter,
        labels=wide_labels,
        targets=targets,
        scores=scores,
        residuals=allocate((spec.output_count, training_count), np.float32),
        hessians=allocate((spec.output_count, training_count), np.float32),
        buckets=allocate(training_count if spec.loss.bucket_count else 0, np.uint16),
        losses=allocate(row_count if training_count < row_count else 0, np.float64),
    )


def _allocate_sample(
    row_major: Array, training_count: int, block_count: int, max_leaves: int, context: ExecutionContext
) -> Sample:
    allocate = context.allocate_array
    sampled_rows = allocate(row_major.shape, row_major.dtype, random_access=True)
    return Sample(
        row_major=sampled_rows,
        row_major_words=sampled_rows.view(np.uint64),
        residuals=allocate(training_count, np.float32),
        hessians=allocate(training_count, np.float32),
        packed_words=allocate(training_count, np.int64, random_access=True),
        partitions=allocate((2, training_count), np.uint32),
        node_ranges=np.empty((block_count, 2 * max_leaves - 1, 2), np.int64),
    )
