"""The minimum-cost subtree, by dynamic programming. The pruning methods differ only in the costs that they assign.

`first_child` is int32 (node_count,): a node's left child, which its right child follows; 0 at a leaf.
"""

import numpy as np

from duckdb_tree.runtime.jit import Array, jit_kernel


def find_min_cost_subtree(first_child: Array, leaf_cost: Array, split_cost: Array | float) -> Array:
    """Return `is_internal`. `split_cost` excludes the costs of the children. A tie prunes."""
    is_internal = np.empty(len(first_child), np.bool_)
    _minimize_cost(first_child, leaf_cost.astype(np.float64), np.zeros(len(first_child)) + split_cost, is_internal)
    return is_internal


def find_subtree_leaves(first_child: Array, is_internal: Array) -> Array:
    """Return a bool (node_count,) mask of the subtree's leaves."""
    is_retained = np.ones(len(first_child), np.bool_)
    pruned_children = first_child[~is_internal & (first_child > 0)]
    is_retained[pruned_children] = is_retained[pruned_children + 1] = False
    return is_retained & ~is_internal


def find_retained_ancestors(first_child: Array, is_internal: Array) -> Array:
    """Map each pruned node to the subtree's leaf above it, and every other node to itself."""
    ancestors = np.arange(len(first_child))
    _propagate_ancestors(first_child, is_internal, ancestors)
    return ancestors


@jit_kernel
def _propagate_ancestors(first_child: Array, is_internal: Array, ancestors: Array) -> None:
    for node in range(len(first_child)):
        if first_child[node] and not is_internal[node]:
            ancestors[first_child[node]] = ancestors[first_child[node] + 1] = ancestors[node]


@jit_kernel
def _minimize_cost(first_child: Array, cost: Array, split_cost: Array, is_internal: Array) -> None:
    for node in range(len(cost) - 1, -1, -1):
        left = first_child[node]
        subtree_cost = split_cost[node] + cost[left] + cost[left + 1] if left else np.inf
        is_internal[node] = subtree_cost < cost[node] - 1e-12 * abs(cost[node])
        cost[node] = min(cost[node], subtree_cost)
    for node in range(len(cost)):
        if first_child[node] and not is_internal[node]:
            is_internal[first_child[node]] = is_internal[first_child[node] + 1] = False
