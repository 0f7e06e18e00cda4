"""Iterated local search for the tree with the greatest score on a sample.

A trial removes a split, moves one, or replaces one by the candidate that leads to the best two-level subtree. It then
regrows the tree greedily, and optimizes each split with the rest of the tree fixed.

A tree is an int64 array in preorder, with the first child's branch for a split, and LEAF_NODE for a leaf.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.lookahead.bitmaps import (
    EMPTY_SCORE,
    MEAN,
    STATISTIC_DTYPE,
    SUM_COUNT,
    TERM_DTYPE,
    WEIGHT,
    SampleBitmaps,
    score_branches,
)
from duckdb_tree.runtime.hashing import combine_hash, combine_hash_float, reduce_to_range
from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal, jit_kernel, to_int64
from duckdb_tree.training.splitting.monotone import is_split_allowed, split_bounds
from duckdb_tree.training.splitting.types import Constraint

LEAF_NODE = -1
CONDITION_DTYPE = np.dtype([("cost", np.float64), ("direction", np.int64)])  # a split subtracts its cost from the score

_CACHE_SIZE = 1 << 19  # scores
_LOOKUP_WORK = 200
_SCAN_WORK = 8
_MARGIN = 1e-9  # of monotone constraints, on means of about 1
# `branch` leads to the node from its parent, and `key` is a sum of hashes of the branches on its path.
_NODE_DTYPE = np.dtype(
    [(name, np.int64) for name in ("parent", "branch", "depth", "key")] + [("lower", np.float64), ("upper", np.float64)]
)
# The best split of a cached set of rows.
_ENTRY_DTYPE = np.dtype([("key", np.int64), ("condition", np.int64), ("gain", np.float64)])
_STATE_DTYPE = np.dtype([(name, np.int64) for name in ("node_count", "work", "random")])
_MIN_SCORE = -1e300  # above that of a tree that violates a constraint
# Arguments of internal functions are NumPy integers, which numba does not specialize on.
_NO_NODE, _SIDE_COUNT = np.array([-1, 2])
_INSERT_MOVE, _REGROW_MOVE, _MOVE_COUNT = np.array([2, 5, 8])  # a move is drawn from the ranges between these
_CANDIDATE_BITS, _DRAW_BITS = np.array([3, 7])  # a random count is a power of two with fewer bits


class SearchSettings(NamedTuple):
    max_depth: int
    max_leaves: int
    max_work: int  # of one chain of trials, as `score_branches` counts it
    max_trials: int  # of one chain
    temperature: float  # by how much a trial may at first lower the score, and still be accepted
    is_monotone: bool


class _Search(NamedTuple):
    """The inputs and buffers of one chain."""

    sample: SampleBitmaps
    conditions: Array  # CONDITION_DTYPE
    settings: SearchSettings
    state: Array  # _STATE_DTYPE (1,)
    trees: Array  # int64 (4, capacity): the working tree, the last accepted one, the best one, and a scratch path
    nodes: Array  # _NODE_DTYPE (capacity,), of the working tree
    entries: Array  # _ENTRY_DTYPE (entry_count,): a direct-mapped cache
    cached: Array  # float64 (entry_count, 1 + is_monotone, branch_count): the scores, and the means
    counts: Array
    sums: Array  # those of `score_branches`, and a further row


def run_chain(
    sample: SampleBitmaps, conditions: Array, settings: SearchSettings, initial_tree: list[int], seed: int
) -> list[int]:
    """Return the best tree of a chain of trials. At a `max_depth` of 2, two trials find the best tree of all."""
    capacity = 2 * settings.max_leaves + 1
    branch_count = 2 * len(conditions)
    state = np.array([(0, 0, seed)], _STATE_DTYPE)
    trees = np.full((4, capacity), LEAF_NODE)
    trees[0, : len(initial_tree)] = initial_tree
    entry_count = _CACHE_SIZE // branch_count
    cache = np.zeros(entry_count, _ENTRY_DTYPE), np.empty((entry_count, 1 + settings.is_monotone, branch_count))
    scratch = np.empty(len(conditions), np.int64), np.empty((SUM_COUNT + 1, branch_count))
    search = _Search(sample, conditions, settings, state, trees, np.empty(capacity, _NODE_DTYPE), *cache, *scratch)
    _run_trials(search)
    return trees[0, : state["node_count"][0]].tolist()


def search_empty_sample() -> None:
    """Compile the search without the kernels that build a dataset."""
    terms = np.empty(0, TERM_DTYPE)
    statistics = np.empty(0, STATISTIC_DTYPE)
    sample = SampleBitmaps(np.empty((0, 1), np.uint64), terms, statistics, WEIGHT, 0.5, False, 0.0)
    run_chain(sample, np.zeros(1, CONDITION_DTYPE), SearchSettings(1, 2, 1, 1, 0.0, False), [], 0)


@jit_kernel
def _run_trials(search: _Search) -> None:
    """Threshold accepting (Dueck and Scheuer, 1990). The best tree becomes the working tree."""
    settings = search.settings
    state = search.state[0]
    tree = search.trees[0]
    accepted_tree = search.trees[1]
    best_tree = search.trees[2]
    accepted_score = best_score = _MIN_SCORE
    for trial in range(settings.max_trials):
        _index_tree(search)
        if trial:
            _perturb_tree(search, settings.max_depth == 2)
        while True:
            _grow_greedily(search)
            _optimize_splits(search)
            if not _remove_empty_leaves(search) or state.work >= settings.max_work:
                break
        score = _index_tree(search)
        progress = max(trial / settings.max_trials, state.work / settings.max_work)
        if score >= accepted_score - settings.temperature * (1 - progress):
            accepted_score = score
            _copy_nodes(tree, accepted_tree)
        if score > best_score:
            best_score = score
            _copy_nodes(tree, best_tree)
        if progress >= 1:
            break
        _copy_nodes(accepted_tree, tree)
    _copy_nodes(best_tree, tree)
    _index_tree(search)


@jit_inline
def _perturb_tree(search: _Search, is_exhaustive: bool) -> None:
    tree = search.trees[0]
    nodes = search.nodes
    state = search.state[0]
    count = len(search.conditions)
    node = _draw_integer(search, state.node_count) * (not is_exhaustive)
    move = _draw_integer(search, _MOVE_COUNT)
    if not node or move >= _REGROW_MOVE:
        node = node if tree[node] != LEAF_NODE else max(nodes[node].parent, 0)
        _keep_descendant(search, node, _find_subtree_stop(search, node) - 1)
        _split_by_lookahead(search, node, is_exhaustive)
        return
    _remove_split(search, node)
    if move >= _INSERT_MOVE:
        node = _draw_integer(search, state.node_count)
        # With condition 0 the new leaf is empty, until `_optimize_splits` finds the best rows for it.
        condition = _draw_condition(search, node) * _draw_integer(search, _SIDE_COUNT)
        _insert_split(search, node, condition + count * (_draw_integer(search, _SIDE_COUNT) if condition else 1))
        for node in range(state.node_count - 1, -1, -1):
            if tree[node] != LEAF_NODE and nodes[node].depth == search.settings.max_depth:
                _remove_split(search, node + 1)


@jit_inline
def _split_by_lookahead(search: _Search, node: int, is_exhaustive: bool) -> None:
    """Split a leaf on the candidate that gains most together with its children's best splits."""
    settings = search.settings
    conditions = search.conditions
    best_condition = to_int64(LEAF_NODE)
    best_gain = 0.0
    candidate_count = len(conditions) if is_exhaustive else 1 << _draw_integer(search, _CANDIDATE_BITS)
    for candidate in range(candidate_count):
        condition = candidate if is_exhaustive else _draw_condition(search, node)
        gain = _compute_gain(search.cached[_find_entry(search, node, _NO_NODE), 0], conditions, condition)
        if gain == -np.inf or search.state[0].work >= settings.max_work:
            continue
        _insert_split(search, node, condition)
        if search.nodes[node].depth + 1 < settings.max_depth and not _is_full(search):
            left_gain = search.entries[_find_entry(search, node + 1, _NO_NODE)].gain
            right_gain = search.entries[_find_entry(search, node + 2, _NO_NODE)].gain
            can_split_both = search.state[0].node_count + 4 < 2 * settings.max_leaves
            gain += left_gain + right_gain if can_split_both else max(left_gain, right_gain)
        if gain > best_gain:
            best_condition = condition
            best_gain = gain
        _keep_descendant(search, node, node + 1)
    if best_condition != LEAF_NODE:
        _insert_split(search, node, best_condition)


@jit_internal
def _draw_condition(search: _Search, node: int) -> int:
    """Return the best of a random number of random conditions, so that both strong and weak splits are tried."""
    scores = search.cached[_find_entry(search, node, _NO_NODE), 0]
    best_condition = to_int64(0)
    best_gain = -np.inf
    for _ in range(1 << _draw_integer(search, _DRAW_BITS)):
        condition = _draw_integer(search, len(search.conditions))
        gain = _compute_gain(scores, search.conditions, condition)
        if gain > best_gain:
            best_condition = condition
            best_gain = gain
    return best_condition


@jit_inline
def _remove_empty_leaves(search: _Search) -> bool:
    """Return whether there were any."""
    node = to_int64(1)
    old_count = search.state[0].node_count
    while node < search.state[0].node_count:
        parent = search.nodes[node].parent
        branch = search.nodes[node].branch
        if (
            search.trees[0, node] == LEAF_NODE
            and search.cached[_find_entry(search, parent, _NO_NODE), 0, branch] == EMPTY_SCORE
        ):
            _remove_split(search, node)
            node = max(parent - 1, 0)
        node += 1
    return search.state[0].node_count < old_count


@jit_internal
def _remove_split(search: _Search, node: int) -> None:
    """Remove a node's subtree and its parent's split, so that its sibling takes all their rows."""
    parent = search.nodes[node].parent
    _keep_descendant(search, parent, _find_subtree_stop(search, node) if node == parent + 1 else parent + 1)


@jit_inline
def _grow_greedily(search: _Search) -> None:
    """Split the leaf with the greatest gain until there is none, or the tree is full."""
    while _index_tree(search) > -np.inf and not _is_full(search):
        best_node = _NO_NODE
        best_condition = _NO_NODE
        best_gain = 0.0
        for node in range(search.state[0].node_count):
            if search.trees[0, node] == LEAF_NODE and search.nodes[node].depth < search.settings.max_depth:
                entry = search.entries[_find_entry(search, node, _NO_NODE)]
                if entry.gain > best_gain:
                    best_node = node
                    best_condition = entry.condition
                    best_gain = entry.gain
        if not best_gain:
            break
        _insert_split(search, best_node, best_condition)


@jit_inline
def _optimize_splits(search: _Search) -> None:
    """Give each split in turn the best branch for its two subtrees, until none changes."""
    tree = search.trees[0]
    conditions = search.conditions
    totals = search.sums[-1]
    score = _index_tree(search)
    count = len(conditions)
    node_count = search.state[0].node_count
    node = to_int64(0)
    unchanged_count = 0
    while unchanged_count < node_count and score > -np.inf:
        node = (node or node_count) - 1
        unchanged_count = unchanged_count + 1
        old_branch = tree[node]
        if old_branch == LEAF_NODE:
            continue
        second_child = _find_subtree_stop(search, node + 1)
        stop = _find_subtree_stop(search, node)
        for branch in range(len(totals)):
            totals[branch] = 0.0
        for leaf in range(node + 1, stop):
            if tree[leaf] == LEAF_NODE:
                # Without the split, the leaf would have these rows. The second child takes the opposite branch.
                scores = search.cached[_find_entry(search, leaf, node), 0]
                is_second = leaf >= second_child
                for side in range(2):
                    source = scores[(side ^ is_second) * count :]
                    out = totals[side * count :]
                    for condition in range(count):
                        out[condition] += source[condition]
        search.state[0].work += (stop - node + _SCAN_WORK) * count
        best_total = totals[old_branch] - conditions[old_branch % count].cost
        for side in range(2):
            for condition in range(count):
                total = totals[side * count + condition] - conditions[condition].cost
                if total > best_total:
                    tree[node] = side * count + condition
                    best_total = total
        if tree[node] != old_branch:
            new_score = _index_tree(search)
            if new_score > score:
                score = new_score
                unchanged_count = 1
            else:  # a monotone constraint is violated
                tree[node] = old_branch
                _index_tree(search)


@jit_internal
def _index_tree(search: _Search) -> float:
    """Fill `search.nodes`. Return the working tree's score, or -inf if it violates a constraint."""
    tree = search.trees[0]
    nodes = search.nodes
    conditions = search.conditions
    state = search.state[0]
    root = nodes[0]
    count = len(conditions)
    is_monotone = search.settings.is_monotone
    root.parent = -1
    root.depth = 0
    root.key = 1
    root.lower = -np.inf
    root.upper = np.inf
    score = 0.0
    index = to_int64(0)
    parent = to_int64(0)
    branch = tree[0]
    while True:
        if tree[index] != LEAF_NODE:
            parent = index
            branch = tree[index]
            score -= conditions[branch % count].cost
        else:  # the next node is the second child of the nearest ancestor that has only its first
            child = index
            while child and child != nodes[child].parent + 1:
                child = nodes[child].parent
            if not child:
                break
            parent = child - 1
            branch = (nodes[child].branch + count) % (2 * count)
        index += 1
        node = nodes[index]
        source = nodes[parent]
        node.parent = parent
        node.branch = branch
        node.depth = source.depth + 1
        node.key = source.key + combine_hash(count, branch)
        node.lower = source.lower
        node.upper = source.upper
        if tree[index] == LEAF_NODE or is_monotone:
            cached = search.cached[_find_entry(search, parent, _NO_NODE)]
            if tree[index] == LEAF_NODE or cached[0, branch] == -np.inf:
                score += cached[0, branch]
            if is_monotone:
                condition = branch % count
                side = branch // count
                constraint = Constraint(conditions[condition].direction, source.lower, source.upper)
                left_mean = cached[1, condition]
                right_mean = cached[1, count + condition]
                node.lower, node.upper = split_bounds(constraint, left_mean, right_mean, side)
    state.node_count = index + 1
    return score if index else search.cached[_find_entry(search, index, _NO_NODE), 0, 0]


@jit_internal
def _find_entry(search: _Search, node: int, omitted_split: int) -> int:
    """Return the index of the cache entry for a node's rows, which is valid until the next call.

    With an `omitted_split`, an ancestor, they are the rows that the node would have without it, and are unconstrained.
    """
    nodes = search.nodes
    conditions = search.conditions
    path = search.trees[3]
    length = to_int64(0)
    key = nodes[node].key
    lower = nodes[node].lower
    upper = nodes[node].upper
    count = len(conditions)
    while node:
        if nodes[node].parent == omitted_split:
            key -= combine_hash(count, nodes[node].branch)
        else:
            path[length] = nodes[node].branch
            length = length + 1
        node = nodes[node].parent
    is_constrained = search.settings.is_monotone and omitted_split == _NO_NODE
    if is_constrained:
        key = combine_hash_float(combine_hash_float(key, lower), upper)
    index = reduce_to_range(key, len(search.entries))
    entry = search.entries[index]
    sums = search.sums
    scores = search.cached[index, 0]
    search.state[0].work += _LOOKUP_WORK
    if entry.key == key:
        return index

    search.state[0].work += score_branches(search.sample, path[:length], search.counts, sums[:-1], scores)
    if is_constrained:
        means = search.cached[index, 1]
        for left in range(1, count):
            right = count + left
            constraint = Constraint(conditions[left].direction, lower, upper)
            means[left], means[right] = sums[MEAN, left] / sums[WEIGHT, left], sums[MEAN, right] / sums[WEIGHT, right]
            if not is_split_allowed(constraint, means[left], means[right], _MARGIN):
                scores[left] = scores[right] = -np.inf
    best_condition = 0
    best_gain = 0.0
    for condition in range(count):
        gain = _compute_gain(scores, conditions, condition)
        if gain > best_gain:
            best_condition = condition
            best_gain = gain
    entry.key = key
    entry.condition = best_condition
    entry.gain = best_gain
    return index


@jit_inline
def _compute_gain(scores: Array, conditions: Array, condition: int) -> float:
    return scores[condition] + scores[len(conditions) + condition] - scores[0] - conditions[condition].cost


@jit_internal
def _insert_split(search: _Search, node: int, branch: int) -> None:
    """Put a split above `node`. Its first child is a new leaf, and its second is the node."""
    tree = search.trees[0]
    for index in range(len(tree) - 1, node + 1, -1):
        tree[index] = tree[index - 2]
    tree[node] = branch
    tree[node + 1] = LEAF_NODE
    _index_tree(search)


@jit_internal
def _keep_descendant(search: _Search, node: int, descendant: int) -> None:
    """Replace the subtree of `node` by that of `descendant`."""
    tree = search.trees[0]
    length = _find_subtree_stop(search, descendant) - descendant
    stop = _find_subtree_stop(search, node)
    _copy_nodes(tree[descendant : descendant + length], tree[node:])
    _copy_nodes(tree[stop:], tree[node + length :])
    _index_tree(search)


@jit_inline
def _find_subtree_stop(search: _Search, node: int) -> int:
    tree = search.trees[0]
    open_count = 1
    while open_count:
        node, open_count = node + 1, open_count + (-1 if tree[node] == LEAF_NODE else 1)
    return node


@jit_inline
def _is_full(search: _Search) -> bool:
    return search.state[0].node_count + 1 == 2 * search.settings.max_leaves


@jit_inline
def _copy_nodes(source: Array, out: Array) -> None:
    for index in range(len(source)):
        out[index] = source[index]


@jit_inline
def _draw_integer(search: _Search, stop: int) -> int:
    state = search.state[0]
    state.random = combine_hash(state.random, stop)
    return reduce_to_range(state.random, stop)
