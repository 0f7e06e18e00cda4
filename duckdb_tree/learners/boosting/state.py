"""The state that the kernels of boosting share.

A tree is grown in phases. In a row phase, each thread reads the `TreeState`, and writes integer `BlockSums` over its
block of the rows. The coordinator then adds those up and advances the state, so the result does not depend on how the
rows are divided.

    SAMPLE → ROOT → SEARCH → (SPLIT → SEARCH)* → LEAVES → SAMPLE of the next tree
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.boosting.packed_histogram import Packing
from duckdb_tree.runtime.jit import Array, jit_inline

SAMPLE = 0  # draw the tree's rows, after updating the scores and derivatives if it is the first tree of a round
ROOT = 1  # quantize the sample, and build its histogram
SPLIT = 2  # partition the nodes that were split, and build the histogram of each one's smaller child
LEAVES = 3  # assign all rows to leaves, and sum them
SEARCH = 4  # find the new nodes' best splits; this phase reads no rows

# The columns of `BlockSums.totals`. The validation loss is summed in two limbs, for precision.
SAMPLE_COUNT, SAMPLE_RESIDUAL, SAMPLE_HESSIAN, SQUARED_RESIDUAL, LOSS_HIGH, LOSS_LOW = range(6)
TOTAL_COUNT = LOSS_LOW + 1
MAX_ROW_LOSS = 64.0

# The columns of `BlockSums.leaf_sums`. From LEAF_BUCKETS on, they have the weight in each of the loss's buckets.
LEAF_RESIDUAL, LEAF_CURVATURE, LEAF_ROW_COUNT, LEAF_WEIGHT, LEAF_SOURCE_ROW_COUNT, LEAF_BUCKETS = range(6)

STATUS_DTYPE = np.dtype(
    [
        ("phase", np.int64),
        ("tree_index", np.int64),
        ("split_count", np.int64),
        ("pending_count", np.int64),
        # The fields of the tree's `Packing`.
        ("word_count", np.int64),
        ("hessian_shift", np.int64),
        ("gradient_shift", np.int64),
        ("gradient_scale", np.float64),
        ("hessian_scale", np.float64),
        ("dispersion", np.float64),  # the mean gain of one split of pure noise
        # A row is sampled with the probability |residual| × residual_factor + hessian × hessian_factor.
        ("residual_factor", np.float64),
        ("hessian_factor", np.float64),
        ("min_probability", np.float64),
    ]
)

NODE_DTYPE = np.dtype(
    [
        ("parent", np.int32),
        ("depth", np.int32),
        ("leaf", np.int32),  # its index among the leaves, which its right child inherits; see leaf_assignment.py
        ("histogram_index", np.int32),
        ("is_splittable", np.int32),
        ("is_split", np.int32),
        ("seed", np.int64),
        ("sample_count", np.int64),
        ("left_sample_count", np.int64),
        # For monotone constraints.
        ("lower", np.float64),
        ("upper", np.float64),
        ("left_value", np.float64),
        ("right_value", np.float64),
        ("value", np.float64),
        ("weight", np.float64),
    ]
)


class SumScales(NamedTuple):
    """The factors that turn a row's terms into integers."""

    weight: float  # brings the quantized weights into (0, 1]
    derivative: float  # brings residuals and hessians into [-1, 1]
    integer: float  # converts such a value to an integer whose sum over all rows fits in int64


class TreeState(NamedTuple):
    """The tree that is being grown. The children of its j-th split are the nodes 2j + 1 and 2j + 2."""

    status: Array  # STATUS_DTYPE (1,)
    nodes: Array  # NODE_DTYPE (max_node_count,)
    splits: Array  # SPLIT_INFO_DTYPE (max_node_count,)
    left_categories: Array  # uint16
    pending_nodes: Array  # int64: the first `pending_count` are the nodes whose histograms are built from rows
    leaf_values: Array  # float64 (output_count, max_leaves): of the latest round


class BlockSums(NamedTuple):
    """The int64 results of a row phase. The first axis is the thread block."""

    totals: Array  # (block, TOTAL_COUNT)
    histograms: Array  # (block, pending node, packed word, bin)
    leaf_sums: Array  # (block, leaf, column)


@jit_inline
def get_left_child(split_index: int) -> int:
    return 2 * split_index + 1


@jit_inline
def get_split_index(child: int) -> int:
    return (child - 1) // 2


@jit_inline
def get_sibling_index(child: int) -> int:
    return child + 1 if child % 2 else child - 1


@jit_inline
def count_nodes(tree: TreeState) -> int:
    return 2 * tree.status[0].split_count + 1


@jit_inline
def get_output_index(tree: TreeState) -> int:
    """Return the raw score that the tree adds to. A round has a tree for each."""
    return tree.status[0].tree_index % len(tree.leaf_values)


@jit_inline
def get_packing(tree: TreeState) -> Packing:
    status = tree.status[0]
    return Packing(
        status.word_count, status.hessian_shift, status.gradient_shift, status.gradient_scale, status.hessian_scale
    )


@jit_inline
def set_packing(tree: TreeState, packing: Packing) -> None:
    status = tree.status[0]
    status.word_count = packing.word_count
    status.hessian_shift = packing.hessian_shift
    status.gradient_shift = packing.gradient_shift
    status.gradient_scale = packing.gradient_scale
    status.hessian_scale = packing.hessian_scale
