"""The arrays that one run of boosting keeps for the rows of one shard."""

from typing import NamedTuple

from duckdb_tree.learners.boosting.leaf_assignment import LeafRules
from duckdb_tree.learners.boosting.state import SumScales
from duckdb_tree.losses.base import MAX_KERNEL_ROWS, LossRows
from duckdb_tree.runtime.jit import Array, jit_inline
from duckdb_tree.runtime.numba_internals import BoundKernel
from duckdb_tree.training.histogram.bundles import Bundles

TILE_ROWS = MAX_KERNEL_ROWS  # that go through several loops together, while they are in the cache
TRAINING, VALIDATION = range(2)  # the roles of rows; both get scores


class Sample(NamedTuple):
    """A compact copy of one tree's rows. Each thread block uses the positions of its own training rows."""

    row_major: Array  # as `BoostingRowState.row_major`, in the dtype of the bins
    row_major_words: Array  # the same memory as uint64
    residuals: Array  # float32 (training_count,): divided by the sampling probability
    hessians: Array
    packed_words: Array  # int64 (training_count,): both, as the increment of a histogram's bin
    partitions: Array  # uint32 (2, training_count): positions by node, alternating with the depth
    node_ranges: Array  # int64 (block, node, 2): start and stop in the partition


class BoostingRowState(NamedTuple):
    """The training rows come first, and then the validation rows."""

    scales: SumScales
    seed: int
    block_ranges: Array  # int64 (block, role, 2): start and stop
    feature_layout: Array
    binned_features: Array
    bundles: Bundles
    row_major: Array  # uint64 (training_count, word_count): see `create_packed_rows`
    weights: Array  # int64 (row_count,), or empty
    source_row_counts: Array  # int64 (row_count,), or empty; see `BinnedDataset`
    row_seeds: Array  # uint32 (training_count,)
    loss_rows: LossRows  # its residuals and hessians are weighted and scaled
    curvatures: Array  # from `Loss.select_curvatures`
    compute_derivatives: BoundKernel  # the loss's, bound to `loss_rows`
    compute_losses: BoundKernel
    leaves: Array  # uint8 or uint16 (output_count, row_count + 64): in the latest round's trees
    sample: Sample
    leaf_rules: LeafRules
    probability_scratch: Array  # float32 (block, TILE_ROWS)
    flag_scratch: Array  # uint8 (block, at least TILE_ROWS and the size of any column)


@jit_inline
def get_block_range(rows: BoostingRowState, block: int, role: int) -> tuple[int, int]:
    return rows.block_ranges[block, role, 0], rows.block_ranges[block, role, 1]
