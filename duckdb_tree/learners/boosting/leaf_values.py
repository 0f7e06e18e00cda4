"""The values of a tree's leaves, from all training rows, whether they were sampled or not."""

from typing import NamedTuple

from duckdb_tree.learners.boosting.state import (
    LEAF_BUCKETS,
    LEAF_CURVATURE,
    LEAF_RESIDUAL,
    TreeState,
    count_nodes,
    get_left_child,
    get_output_index,
)
from duckdb_tree.losses.base import LossLeaves
from duckdb_tree.model.tree import THRESHOLD
from duckdb_tree.runtime.jit import Array, jit_inline, to_int64
from duckdb_tree.runtime.numba_internals import BoundKernel, call_bound_kernel
from duckdb_tree.training.splitting.monotone import get_direction, split_bounds
from duckdb_tree.training.splitting.types import Constraint


class LeafSolver(NamedTuple):
    compute_steps: BoundKernel  # the loss's, bound to `leaves`
    leaves: LossLeaves
    learning_rate: float
    max_step: float
    directions: Array  # from `resolve_monotone`


@jit_inline
def compute_leaf_values(solver: LeafSolver, tree: TreeState, block_leaf_sums: Array) -> None:
    """Fill the tree's row of `leaf_values`. Leave the totals of all blocks in `block_leaf_sums[0]`."""
    leaf_count = tree.status[0].split_count + 1
    leaves = solver.leaves
    for leaf in range(leaf_count):
        sums = block_leaf_sums[0, leaf]
        for block in range(1, len(block_leaf_sums)):
            for column in range(len(sums)):
                sums[column] += block_leaf_sums[block, leaf, column]
        leaves.sums[leaf].residual = sums[LEAF_RESIDUAL]
        leaves.sums[leaf].curvature = sums[LEAF_CURVATURE]
        for bucket in range(leaves.bucket_weights.shape[1]):
            leaves.bucket_weights[leaf, bucket] = sums[LEAF_BUCKETS + bucket]

    call_bound_kernel(solver.compute_steps, to_int64(0), leaf_count)
    values = tree.leaf_values[get_output_index(tree)]
    for leaf in range(leaf_count):
        values[leaf] = solver.learning_rate * min(max(leaves.sums[leaf].step, -solver.max_step), solver.max_step)
    if len(solver.directions):
        _clip_to_monotone(solver, tree, values)


@jit_inline
def get_child_bounds(directions: Array, tree: TreeState, parent_index: int, side: int) -> tuple[float, float]:
    """Return the least and the greatest value that monotone constraints allow below the left (0) or right (1) child."""
    parent = tree.nodes[parent_index]
    split = tree.splits[parent_index]
    direction = get_direction(directions, split.feature) if split.kind == THRESHOLD else 0
    constraint = Constraint(direction, parent.lower, parent.upper)
    return split_bounds(constraint, parent.left_value, parent.right_value, side)


@jit_inline
def _clip_to_monotone(solver: LeafSolver, tree: TreeState, values: Array) -> None:
    """Derive the bounds again from the leaves' final values, which differ from those on the sample, and apply them."""
    nodes = tree.nodes
    split_count = tree.status[0].split_count
    for node in nodes[: count_nodes(tree)]:
        node.value = values[node.leaf]
        node.weight = solver.leaves.sums[node.leaf].curvature + 1.0

    for split_index in range(split_count - 1, -1, -1):
        left = nodes[get_left_child(split_index)]
        right = nodes[get_left_child(split_index) + 1]
        parent = nodes[left.parent]
        parent.weight = left.weight + right.weight
        parent.value = (left.weight * left.value + right.weight * right.value) / parent.weight

    for split_index in range(split_count):
        left_index = get_left_child(split_index)
        parent = nodes[nodes[left_index].parent]
        parent.left_value = nodes[left_index].value
        parent.right_value = nodes[left_index + 1].value
        for side in range(2):
            child = nodes[left_index + side]
            child.lower, child.upper = get_child_bounds(solver.directions, tree, child.parent, side)
            if not child.is_split:
                values[child.leaf] = min(max(child.value, child.lower), child.upper)
