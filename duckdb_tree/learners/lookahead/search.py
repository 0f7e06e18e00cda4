"""Iterated local search for the tree with the greatest score on a sample.

A trial removes a split, moves one, or replaces one by the candidate that leads to the best two-level subtree. It then
regrows the tree greedily, and optimizes each split with the rest of the tree fixed.
"""

import numpy as np

from duckdb_tree.learners.lookahead.bitmaps import EMPTY_SCORE, STATISTIC_DTYPE, TERM_DTYPE, WEIGHT, SampleBitmaps
from duckdb_tree.learners.lookahead.working_tree import (
    ACCEPTED_TREE,
    BEST_TREE,
    CONDITION_DTYPE,
    LEAF_NODE,
    NO_NODE,
    WORKING_TREE,
    Search,
    SearchSettings,
    compute_gain,
    copy_nodes,
    find_entry,
    find_subtree_stop,
    index_tree,
    insert_split,
    is_full,
    keep_descendant,
    remove_split,
)
from duckdb_tree.runtime.hashing import combine_hash, reduce_to_range
from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal, jit_kernel, to_int64

_SCAN_WORK = 8
_MIN_SCORE = -1e300  # above that of a tree that violates a constraint
# Arguments of internal functions are NumPy integers, which numba does not specialize on.
_SIDE_COUNT = to_int64(2)
# A move is drawn from the ranges between these.
_INSERT_MOVE = to_int64(2)
_REGROW_MOVE = to_int64(5)
_MOVE_COUNT = to_int64(8)
# A random count is a power of two with fewer bits than these.
_CANDIDATE_BITS = to_int64(3)
_DRAW_BITS = to_int64(7)


def run_chain(
    sample: SampleBitmaps, conditions: Array, settings: SearchSettings, initial_tree: list[int], seed: int
) -> list[int]:
    """Return the best tree of a chain of trials. At a `max_depth` of 2, two trials find the best tree of all."""
    search = Search.from_tree(sample, conditions, settings, initial_tree, seed)
    _run_trials(search)
    return search.trees[WORKING_TREE, : search.state["node_count"][0]].tolist()


def search_empty_sample() -> None:
    """Compile the search without the kernels that build a dataset."""
    terms = np.empty(0, TERM_DTYPE)
    statistics = np.empty(0, STATISTIC_DTYPE)
    sample = SampleBitmaps(np.empty((0, 1), np.uint64), terms, statistics, WEIGHT, 0.5, False, 0.0)
    run_chain(sample, np.zeros(1, CONDITION_DTYPE), SearchSettings(1, 2, 1, 1, 0.0, False), [], 0)


@jit_kernel
def _run_trials(search: Search) -> None:
    """Threshold accepting (Dueck and Scheuer, 1990). The best tree becomes the working tree."""
    settings = search.settings
    state = search.state[0]
    tree = search.trees[WORKING_TREE]
    accepted_tree = search.trees[ACCEPTED_TREE]
    best_tree = search.trees[BEST_TREE]
    accepted_score = _MIN_SCORE
    best_score = _MIN_SCORE
    for trial in range(settings.max_trials):
        index_tree(search)
        if trial:
            _perturb_tree(search, settings.max_depth == 2)
        while True:
            _grow_greedily(search)
            _optimize_splits(search)
            if not _remove_empty_leaves(search) or state.work >= settings.max_work:
                break
        score = index_tree(search)
        progress = max(trial / settings.max_trials, state.work / settings.max_work)
        if score >= accepted_score - settings.temperature * (1 - progress):
            accepted_score = score
            copy_nodes(tree, accepted_tree)
        if score > best_score:
            best_score = score
            copy_nodes(tree, best_tree)
        if progress >= 1:
            break
        copy_nodes(accepted_tree, tree)
    copy_nodes(best_tree, tree)
    index_tree(search)


@jit_inline
def _perturb_tree(search: Search, is_exhaustive: bool) -> None:
    tree = search.trees[WORKING_TREE]
    nodes = search.nodes
    state = search.state[0]
    count = len(search.conditions)
    node = _draw_integer(search, state.node_count)
    if is_exhaustive:
        node = to_int64(0)
    move = _draw_integer(search, _MOVE_COUNT)
    if not node or move >= _REGROW_MOVE:
        if tree[node] == LEAF_NODE:
            node = max(nodes[node].parent, 0)
        keep_descendant(search, node, find_subtree_stop(search, node) - 1)
        _split_by_lookahead(search, node, is_exhaustive)
        return
    remove_split(search, node)
    if move >= _INSERT_MOVE:
        node = _draw_integer(search, state.node_count)
        # With condition 0 the new leaf is empty, until `_optimize_splits` finds the best rows for it.
        condition = _draw_condition(search, node)
        if _draw_integer(search, _SIDE_COUNT) == 0:
            condition = to_int64(0)
        side = _draw_integer(search, _SIDE_COUNT) if condition else 1
        insert_split(search, node, side * count + condition)
        for node in range(state.node_count - 1, -1, -1):
            if tree[node] != LEAF_NODE and nodes[node].depth == search.settings.max_depth:
                remove_split(search, node + 1)


@jit_inline
def _split_by_lookahead(search: Search, node: int, is_exhaustive: bool) -> None:
    """Split a leaf on the candidate that gains most together with its children's best splits."""
    settings = search.settings
    conditions = search.conditions
    best_condition = to_int64(LEAF_NODE)
    best_gain = 0.0
    candidate_count = len(conditions) if is_exhaustive else 1 << _draw_integer(search, _CANDIDATE_BITS)
    for candidate in range(candidate_count):
        condition = candidate if is_exhaustive else _draw_condition(search, node)
        gain = compute_gain(search.cached[find_entry(search, node, NO_NODE)], conditions, condition)
        if gain == -np.inf or search.state[0].work >= settings.max_work:
            continue
        insert_split(search, node, condition)
        if search.nodes[node].depth + 1 < settings.max_depth and not is_full(search):
            left_gain = search.entries[find_entry(search, node + 1, NO_NODE)].gain
            right_gain = search.entries[find_entry(search, node + 2, NO_NODE)].gain
            can_split_both = search.state[0].node_count + 4 < 2 * settings.max_leaves
            gain += left_gain + right_gain if can_split_both else max(left_gain, right_gain)
        if gain > best_gain:
            best_condition = condition
            best_gain = gain
        keep_descendant(search, node, node + 1)
    if best_condition != LEAF_NODE:
        insert_split(search, node, best_condition)


@jit_internal
def _draw_condition(search: Search, node: int) -> int:
    """Return the best of a random number of random conditions, so that both strong and weak splits are tried."""
    scores = search.cached[find_entry(search, node, NO_NODE)]
    best_condition = to_int64(0)
    best_gain = -np.inf
    for _ in range(1 << _draw_integer(search, _DRAW_BITS)):
        condition = _draw_integer(search, len(search.conditions))
        gain = compute_gain(scores, search.conditions, condition)
        if gain > best_gain:
            best_condition = condition
            best_gain = gain
    return best_condition


@jit_inline
def _remove_empty_leaves(search: Search) -> bool:
    """Return whether there were any."""
    node = to_int64(1)
    old_count = search.state[0].node_count
    while node < search.state[0].node_count:
        parent = search.nodes[node].parent
        branch = search.nodes[node].branch
        if (
            search.trees[WORKING_TREE, node] == LEAF_NODE
            and search.cached[find_entry(search, parent, NO_NODE), branch] == EMPTY_SCORE
        ):
            remove_split(search, node)
            node = max(parent - 1, 0)
        node += 1
    return search.state[0].node_count < old_count


@jit_inline
def _grow_greedily(search: Search) -> None:
    """Split the leaf with the greatest gain until there is none, or the tree is full."""
    while index_tree(search) > -np.inf and not is_full(search):
        best_node = NO_NODE
        best_condition = NO_NODE
        best_gain = 0.0
        for node in range(search.state[0].node_count):
            if search.trees[WORKING_TREE, node] == LEAF_NODE and search.nodes[node].depth < search.settings.max_depth:
                entry = search.entries[find_entry(search, node, NO_NODE)]
                if entry.gain > best_gain:
                    best_node = node
                    best_condition = entry.condition
                    best_gain = entry.gain
        if not best_gain:
            break
        insert_split(search, best_node, best_condition)


@jit_inline
def _optimize_splits(search: Search) -> None:
    """Give each split in turn the best branch for its two subtrees, until none changes."""
    tree = search.trees[WORKING_TREE]
    conditions = search.conditions
    totals = search.sums[-1]
    score = index_tree(search)
    count = len(conditions)
    node_count = search.state[0].node_count
    node = to_int64(0)
    unchanged_count = 0
    while unchanged_count < node_count and score > -np.inf:
        node = node - 1 if node > 0 else node_count - 1  # cycles backward through the nodes
        unchanged_count = unchanged_count + 1
        old_branch = tree[node]
        if old_branch == LEAF_NODE:
            continue
        second_child = find_subtree_stop(search, node + 1)
        stop = find_subtree_stop(search, node)
        for branch in range(len(totals)):
            totals[branch] = 0.0
        for leaf in range(node + 1, stop):
            if tree[leaf] == LEAF_NODE:
                # Without the split, the leaf would have these rows. The second child takes the opposite branch.
                scores = search.cached[find_entry(search, leaf, node)]
                is_second = leaf >= second_child
                for side in range(2):
                    leaf_side = 1 - side if is_second else side
                    source = scores[leaf_side * count :]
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
            new_score = index_tree(search)
            if new_score > score:
                score = new_score
                unchanged_count = 1
            else:  # a monotone constraint is violated
                tree[node] = old_branch
                index_tree(search)


@jit_inline
def _draw_integer(search: Search, stop: int) -> int:
    state = search.state[0]
    state.random = combine_hash(state.random, stop)
    return reduce_to_range(state.random, stop)
