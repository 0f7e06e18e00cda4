"""The state that the kernels of boosting share.

A tree is grown in phases. In a row phase, each part (a thread's or a worker's rows) reads the `Plan` and writes integer
`PartSums`. The coordinator adds those up and advances the plan, so the result does not depend on the parts.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.runtime.jit import Array, jit_inline
from duckdb_tree.training.histogram.packed import Packing
from duckdb_tree.training.objective.losses import Loss

# SAMPLE: draw the rows of a tree, after updating scores and derivatives if it is the first of a round.
# ROOT: quantize the sample and build its histogram. SPLIT: partition nodes, and build the histograms of children.
# LEAVES: assign all rows to leaves, and sum them. SEARCH, which reads no rows: find the new nodes' best splits.
SAMPLE, ROOT, SPLIT, LEAVES, SEARCH = range(5)

# The columns of `PartSums.totals`. A loss is summed in two limbs.
SAMPLE_COUNT, SAMPLE_RESIDUAL, SAMPLE_HESSIAN, SQUARED_RESIDUAL, LOSS_HIGH, LOSS_LOW = range(6)
LOSS_HIGH_SCALE, LOSS_LOW_SCALE = 2.0**20, 2.0**28
# The columns of `PartSums.leaf_sums`. For the quantile loss, the weight in each bucket of errors follows.
LEAF_RESIDUAL, LEAF_CURVATURE, LEAF_ROW_COUNT, LEAF_WEIGHT, LEAF_BUCKETS = range(5)

STATUS_DTYPE = np.dtype(
    [(name, np.int64) for name in ("phase", "tree_index", "split_count", "pending_count")]
    + [(name, np.int64) for name in ("plane_count", "hessian_shift", "gradient_shift")]
    + [(name, np.float64) for name in ("gradient_scale", "hessian_scale", "dispersion")]
    # A row is sampled with the probability |residual| × residual_factor + hessian × hessian_factor.
    + [(name, np.float64) for name in ("residual_factor", "hessian_factor", "min_probability")]
)

# The children of the j-th split are the nodes 2j + 1 and 2j + 2. `leaf` is as in leaf_assignment.py.
NODE_DTYPE = np.dtype(
    [(name, np.int32) for name in ("parent", "depth", "leaf", "histogram_index", "is_splittable", "is_split")]
    + [(name, np.int64) for name in ("seed", "sample_count", "left_sample_count")]
    + [(name, np.float64) for name in ("lower", "upper", "left_value", "right_value", "value", "weight")]
)


class Objective(NamedTuple):
    loss: Loss
    weight_scale: float  # brings the quantized weights into (0, 1]
    derivative_scale: float  # brings residuals and hessians into [-1, 1]
    sum_scale: float  # converts those to integers whose sum over all rows fits in int64
    seed: int


class Plan(NamedTuple):
    status: Array  # STATUS_DTYPE (1,)
    nodes: Array  # NODE_DTYPE (max_node_count,): the current tree
    splits: Array  # SPLIT_INFO_DTYPE (max_node_count,)
    left_categories: Array  # uint16
    pending_nodes: Array  # int64: the first `pending_count` are the nodes whose histograms are built from rows
    leaf_values: Array  # float64 (output_count, max_leaves): of the latest round


class PartSums(NamedTuple):
    """The int64 results of a row phase. The first axis is the part."""

    totals: Array
    histograms: Array  # (part, pending node, plane, bin)
    leaf_sums: Array  # (part, leaf, column)


@jit_inline
def get_packing(plan: Plan) -> Packing:
    status = plan.status[0]
    shifts = status.hessian_shift, status.gradient_shift
    return Packing(status.plane_count, shifts[0], shifts[1], status.gradient_scale, status.hessian_scale)


@jit_inline
def set_packing(plan: Plan, packing: Packing) -> None:
    status = plan.status[0]
    status.plane_count = packing.plane_count
    status.hessian_shift, status.gradient_shift = packing.hessian_shift, packing.gradient_shift
    status.gradient_scale, status.hessian_scale = packing.gradient_scale, packing.hessian_scale
