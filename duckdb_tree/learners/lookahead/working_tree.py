"""The tree that a chain of the search edits, with its score and a cache of the scores of its nodes' branches.

A tree is an int64 array in preorder, with the first child's branch for a split, and LEAF_NODE for a leaf.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.lookahead.bitmaps import MEAN, SUM_COUNT, WEIGHT, SampleBitmaps, score_branches
from duckdb_tree.runtime.hashing import combine_hash, reduce_to_range
from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal, to_int64
from duckdb_tree.training.splitting.monotone import is_split_allowed

LEAF_NODE = -1
CONDITION_DTYPE = np.dtype([("cost", np.float64), ("direction", np.int64)])  # a split subtracts its cost from the score
NO_NODE = to_int64(-1)  # a NumPy integer, which numba does not specialize an internal function on
WORKING_TREE, ACCEPTED_TREE, BEST_TREE, _PATH = range(4)  # the rows of `Search.trees`

_CACHE_SIZE = 1 << 19  # scores
_LOOKUP_WORK = 200
# `branch` leads to the node from its parent, and `key` is a sum of hashes of the branches on its path.
_NODE_DTYPE = np.dtype([(name, np.int64) for name in ("parent", "branch", "depth", "key")])
# The best split of a cached set of rows.
_ENTRY_DTYPE = np.dtype([("key", np.int64), ("condition", np.int64), ("gain", np.float64)])
_STATE_DTYPE = np.dtype([(name, np.int64) for name in ("node_count", "work", "random")])


class SearchSettings(NamedTuple):
    max_depth: int
    max_leaves: int
    max_work: int  # of one chain of trials, as `score_branches` counts it
    max_trials: int  # of one chain
    temperature: float  # by how much a trial may at first lower the score, and still be accepted
    is_monotone: bool


class Search(NamedTuple):
    """The inputs and buffers of one chain."""

    sample: SampleBitmaps
    conditions: Array  # CONDITION_DTYPE
    settings: SearchSettings
    state: Array  # _STATE_DTYPE (1,)
    trees: Array  # int64 (4, capacity)
    nodes: Array  # _NODE_DTYPE (capacity,), of the working tree
    entries: Array  # _ENTRY_DTYPE (entry_count,): a direct-mapped cache
    cached: Array  # float64 (entry_count, branch_count): the scores
    counts: Array
    sums: Array  # those of `score_branches`, and a further row

    @classmethod
    def from_tree(
        cls, sample: SampleBitmaps, conditions: Array, settings: SearchSettings, initial_tree: list[int], seed: int
    ) -> Search:
        capacity = 2 * settings.max_leaves + 1
        branch_count = 2 * len(conditions)
        entry_count = _CACHE_SIZE // branch_count
        trees = np.full((4, capacity), LEAF_NODE)
        trees[WORKING_TREE, : len(initial_tree)] = initial_tree
        return cls(
            sample=sample,
            conditions=conditions,
            settings=settings,
            state=np.array([(0, 0, seed)], _STATE_DTYPE),
            trees=trees,
            nodes=np.empty(capacity, _NODE_DTYPE),
            entries=np.zeros(entry_count, _ENTRY_DTYPE),
            cached=np.empty((entry_count, branch_count)),
            counts=np.empty(len(conditions), np.int64),
            sums=np.empty((SUM_COUNT + 1, branch_count)),
        )


@jit_internal
def index_tree(search: Search) -> float:
    """Fill `search.nodes`. Return the working tree's score, or -inf if it violates a constraint."""
    tree = search.trees[WORKING_TREE]
    nodes = search.nodes
    conditions = search.conditions
    state = search.state[0]
    root = nodes[0]
    count = len(conditions)
    is_monotone = search.settings.is_monotone
    root.parent = -1
    root.depth = 0
    root.key = 1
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
        if tree[index] == LEAF_NODE or is_monotone:
            cached = search.cached[find_entry(search, parent, NO_NODE)]
            if tree[index] == LEAF_NODE or cached[branch] == -np.inf:
                score += cached[branch]
    state.node_count = index + 1
    return score if index else search.cached[find_entry(search, index, NO_NODE), 0]


@jit_internal
def find_entry(search: Search, node: int, omitted_split: int) -> int:
    """Return the index of the cache entry for a node's rows, which is valid until the next call.

    With an `omitted_split`, an ancestor, they are the rows that the node would have without it, and are unconstrained.
    """
    nodes = search.nodes
    conditions = search.conditions
    path = search.trees[_PATH]
    length = to_int64(0)
    key = nodes[node].key
    count = len(conditions)
    while node:
        if nodes[node].parent == omitted_split:
            key -= combine_hash(count, nodes[node].branch)
        else:
            path[length] = nodes[node].branch
            length = length + 1
        node = nodes[node].parent
    is_constrained = search.settings.is_monotone and omitted_split == NO_NODE
    if is_constrained:
        key = combine_hash(key, count)  # the same rows have another entry without constraints
    index = reduce_to_range(key, len(search.entries))
    entry = search.entries[index]
    sums = search.sums
    scores = search.cached[index]
    search.state[0].work += _LOOKUP_WORK
    if entry.key == key:
        return index

    search.state[0].work += score_branches(search.sample, path[:length], search.counts, sums[:-1], scores)
    if is_constrained:
        for left in range(1, count):
            right = count + left
            left_mean = sums[MEAN, left] / sums[WEIGHT, left]
            right_mean = sums[MEAN, right] / sums[WEIGHT, right]
            if not is_split_allowed(conditions[left].direction, left_mean, right_mean):
                scores[left] = scores[right] = -np.inf
    best_condition = 0
    best_gain = 0.0
    for condition in range(count):
        gain = compute_gain(scores, conditions, condition)
        if gain > best_gain:
            best_condition = condition
            best_gain = gain
    entry.key = key
    entry.condition = best_condition
    entry.gain = best_gain
    return index


@jit_inline
def compute_gain(scores: Array, conditions: Array, condition: int) -> float:
    return scores[condition] + scores[len(conditions) + condition] - scores[0] - conditions[condition].cost


@jit_internal
def insert_split(search: Search, node: int, branch: int) -> None:
    """Put a split above `node`. Its first child is a new leaf, and its second is the node."""
    tree = search.trees[WORKING_TREE]
    for index in range(len(tree) - 1, node + 1, -1):
        tree[index] = tree[index - 2]
    tree[node] = branch
    tree[node + 1] = LEAF_NODE
    index_tree(search)


@jit_internal
def remove_split(search: Search, node: int) -> None:
    """Remove a node's subtree and its parent's split, so that its sibling takes all their rows."""
    parent = search.nodes[node].parent
    keep_descendant(search, parent, find_subtree_stop(search, node) if node == parent + 1 else parent + 1)


@jit_internal
def keep_descendant(search: Search, node: int, descendant: int) -> None:
    """Replace the subtree of `node` by that of `descendant`."""
    tree = search.trees[WORKING_TREE]
    length = find_subtree_stop(search, descendant) - descendant
    stop = find_subtree_stop(search, node)
    copy_nodes(tree[descendant : descendant + length], tree[node:])
    copy_nodes(tree[stop:], tree[node + length :])
    index_tree(search)


@jit_inline
def find_subtree_stop(search: Search, node: int) -> int:
    tree = search.trees[WORKING_TREE]
    open_count = 1
    while open_count:
        open_count += -1 if tree[node] == LEAF_NODE else 1
        node += 1
    return node


@jit_inline
def is_full(search: Search) -> bool:
    return search.state[0].node_count + 1 == 2 * search.settings.max_leaves


@jit_inline
def copy_nodes(source: Array, out: Array) -> None:
    for index in range(len(source)):
        out[index] = source[index]
