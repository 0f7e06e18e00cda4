"""Cost-complexity pruning (Breiman, Friedman, Olshen and Stone, 1984). It needs only node weights and impurities."""

import heapq

import numpy as np

from duckdb_tree.model.tree import Tree
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.pruning.subtree import find_min_cost_subtree

_BISECTION_COUNT = 50


def find_complexity_subtree(tree: Tree, complexity: float) -> Array:
    return find_min_cost_subtree(tree.first_child, normalize_impurity(tree), complexity)


def normalize_impurity(tree: Tree) -> Array:
    """Return each node's weighted impurity as a fraction of the root's."""
    return tree.weight / tree.weight[0] * (tree.impurity / (tree.impurity[0] or 1))


def find_max_leaves_subtree(tree: Tree, max_leaves: int) -> Array:
    """Find the largest cost-complexity subtree within `max_leaves`, and add the best splits up to that limit."""
    first_child = tree.first_child
    impurity = normalize_impurity(tree)
    if np.count_nonzero(first_child) < max_leaves:
        return first_child > 0
    # Base-2 logarithms of the complexity.
    lower = -80.0
    upper = 0.0
    for _ in range(_BISECTION_COUNT):
        middle = (lower + upper) / 2
        is_within_limit = np.count_nonzero(find_min_cost_subtree(first_child, impurity, 2**middle)) < max_leaves
        if is_within_limit:
            upper = middle
        else:
            lower = middle
    is_internal = find_min_cost_subtree(first_child, impurity, 2**upper)
    candidates: list[tuple[float, int]] = []  # a heap of (change in impurity, node)

    def push_candidates(*nodes: int) -> None:
        for node in nodes:
            if (left := first_child[node]) and not is_internal[node]:
                heapq.heappush(candidates, (impurity[left : left + 2].sum() - impurity[node], node))

    push_candidates(0, *first_child[is_internal].tolist(), *(first_child[is_internal] + 1).tolist())
    for _ in range(max_leaves - 1 - np.count_nonzero(is_internal)):
        _, node = heapq.heappop(candidates)
        is_internal[node] = True
        push_candidates(first_child[node], first_child[node] + 1)
    return is_internal
