"""From the nodes of a compiled ensemble to its `BitmapPlan`."""

import math
from typing import NamedTuple

import numpy as np

from duckdb_tree.prediction import bitmap_traversal
from duckdb_tree.prediction.bitmap_traversal import (
    CATEGORY_OFFSET,
    FIRST_MISSING_BITMAP,
    INPUT_DTYPE,
    SETS_PER_GROUP,
    SPLIT_DTYPE,
    TREE_DTYPE,
    BitmapPlan,
)
from duckdb_tree.prediction.traversal import ALL_LEVELS, COMPARISON, SORTED_SET, TERMINAL, CompiledModel
from duckdb_tree.runtime.arrays import concatenate_ranges
from duckdb_tree.runtime.bitmaps import BITMAP_BITS
from duckdb_tree.runtime.jit import Array

_MAX_SPLITS_PER_TREE = 2**bitmap_traversal.MAX_EXIT_BITS - 1
_MAX_BYTES = 32 << 20  # of a thread's bitmaps, and of the category words

# Approximate CPU cycles. Without bitmaps, for a row at a split; and with them, for a row and then for a tile.
_STEP_COST = 3
_CATEGORICAL_STEP_COST = 10
_SEARCH_STEP_COST = 2
_INPUT_COST = 8
_GROUP_COST = 2
_SPLIT_COST = 8
_THRESHOLD_COST = 4
_SET_COST = 16
_TREE_COST = 300


class _PlannedTrees(NamedTuple):
    trees: Array  # as in `BitmapPlan`, as are the next three, except that the splits lack their conditions
    splits: Array
    exit_nodes: Array
    exit_depths: Array
    split_nodes: Array  # int64 (split_count,)


def plan_bitmap_traversal(model: CompiledModel, weights: Array) -> BitmapPlan | None:
    """Return None unless bitmaps are faster. `weights` is `Tree.weight`."""
    nodes = model.nodes
    roots = model.roots.astype(np.int64)
    category_counts = model.dictionary.category_counts
    if len(roots) == 1:  # no other tree shares the cost of its conditions
        return None
    trees, splits, exit_nodes, exit_depths, split_nodes = _plan_trees(nodes, roots)
    planned_nodes = nodes.take(split_nodes)
    input_count = len(category_counts)
    split_inputs = planned_nodes["input"].astype(np.int64)
    is_comparison = planned_nodes["kind"] == COMPARISON
    inputs = np.zeros(input_count, INPUT_DTYPE)

    # Infinity ends each input's thresholds, so that every value has a rank.
    threshold_inputs = np.append(split_inputs[is_comparison], np.arange(input_count))
    thresholds = np.append(planned_nodes["threshold"][is_comparison], np.full(input_count, np.inf))
    distinct_thresholds, threshold_indices = _find_distinct_pairs(threshold_inputs, thresholds)
    inputs["threshold_count"] = np.bincount(threshold_inputs[distinct_thresholds])
    inputs["first_threshold"] = _compute_starts(inputs["threshold_count"])

    set_nodes = planned_nodes[~is_comparison]
    set_keys = 2 * split_inputs[~is_comparison] + (set_nodes["kind"] == SORTED_SET)
    distinct_sets, set_indices = _find_distinct_pairs(set_keys, set_nodes["threshold"].view(np.int64))
    sets = set_nodes[distinct_sets]
    set_counts = np.bincount(sets["input"], minlength=input_count)
    inputs["group_count"] = group_counts = -(-set_counts // SETS_PER_GROUP)
    inputs["first_set"] = FIRST_MISSING_BITMAP + input_count + SETS_PER_GROUP * _compute_starts(group_counts)
    inputs["words_per_group"] = category_counts + CATEGORY_OFFSET
    inputs["first_word"] = _compute_starts(word_counts := group_counts * inputs["words_per_group"])
    set_offsets = concatenate_ranges(np.zeros(input_count, np.int64), set_counts)  # among the sets of its input

    set_stop = int(FIRST_MISSING_BITMAP + input_count + SETS_PER_GROUP * group_counts.sum())
    rank_bitmap_counts = np.minimum(inputs["threshold_count"], BITMAP_BITS) + 1
    inputs["first_rank_bitmap"] = set_stop + _compute_starts(rank_bitmap_counts)
    bitmap_count = set_stop + int(rank_bitmap_counts.sum())
    root_weights = weights[roots].repeat(trees["split_count"])
    step_count = (weights[split_nodes] / np.where(root_weights > 0, root_weights, np.inf)).clip(max=1).sum()
    min_row_count = _estimate_min_row_count(inputs, trees, step_count)
    if min_row_count > BITMAP_BITS or max(bitmap_count * BITMAP_BITS // 8, 8 * word_counts.sum()) > _MAX_BYTES:
        return None

    splits["condition"][is_comparison] = set_stop + threshold_indices[: is_comparison.sum()]
    splits["condition"][~is_comparison] = (inputs["first_set"][sets["input"]] + set_offsets)[set_indices]
    splits["missing_bitmap"] = np.where(
        planned_nodes["missing_right"], FIRST_MISSING_BITMAP + split_inputs, bitmap_traversal.EMPTY_BITMAP
    )
    words = _compile_category_words(inputs, sets, set_offsets, model.left_categories)
    thresholds = thresholds[distinct_thresholds]
    return BitmapPlan(
        min_row_count, bitmap_count, set_stop, inputs, thresholds, words, trees, splits, exit_nodes, exit_depths
    )


def _plan_trees(nodes: Array, roots: Array) -> _PlannedTrees:
    """Take as many of each tree's top levels as have at most _MAX_SPLITS_PER_TREE splits in all."""
    trees = np.zeros(len(roots), TREE_DTYPE)
    levels = list[tuple[Array, Array, Array]]()
    level = roots
    tree_indices = np.arange(len(roots))
    exit_depths = np.full(len(roots), ALL_LEVELS)
    while len(level):
        is_internal = nodes["kind"][level] != TERMINAL
        split_counts = np.bincount(tree_indices[is_internal], minlength=len(roots))
        fits = trees["split_count"] + split_counts <= _MAX_SPLITS_PER_TREE
        trees["split_count"] += split_counts * fits
        exit_depths[~fits] = len(levels)
        levels.append((level, tree_indices, is_split := is_internal & fits[tree_indices]))
        level = (nodes["left_child"][level[is_split], None] + np.arange(2)).ravel()
        tree_indices = tree_indices[is_split].repeat(2)
    trees["first_split"] = _compute_starts(trees["split_count"])
    trees["exit_bits"] = np.frexp(trees["split_count"])[1]

    exit_counts = [np.empty(0, np.int64)]  # below each node, for each level from the last to the first
    for level, _, is_split in reversed(levels):
        counts = np.ones(len(level), np.int64)
        counts[is_split] = exit_counts[-1][::2] + exit_counts[-1][1::2]
        exit_counts.append(counts)
    exit_nodes = np.empty(trees["split_count"].sum() + len(roots), np.uint32)
    first_exits = np.zeros(len(roots), np.int64)
    tree_offsets = _compute_starts(trees["split_count"] + 1)
    parts = []
    for level, tree_indices, is_split in levels:
        exit_nodes[(tree_offsets[tree_indices] + first_exits)[~is_split]] = level[~is_split]
        starts = first_exits[is_split]
        counts = exit_counts.pop()[is_split]
        right_exits = starts + exit_counts[-1][::2]
        parts.append((tree_indices[is_split], level[is_split], starts, right_exits, starts + counts))
        first_exits = np.stack([starts, right_exits], axis=1).ravel()
    tree_indices, split_nodes, *exit_ranges = map(np.concatenate, zip(*parts, strict=True))
    order = tree_indices.argsort(kind="stable")
    splits = np.zeros(len(split_nodes), SPLIT_DTYPE)
    splits["first_exit"], splits["right_exit"], splits["stop_exit"] = (exits[order] for exits in exit_ranges)
    return _PlannedTrees(trees, splits, exit_nodes, exit_depths, split_nodes[order])


def _estimate_min_row_count(inputs: Array, trees: Array, step_count: float) -> int:
    """Return the rows of a tile whose savings pay for its fixed cost. A row passes `step_count` planned splits."""
    threshold_counts = inputs["threshold_count"]
    group_count = inputs["group_count"].sum()
    row_cost = (_INPUT_COST + _SEARCH_STEP_COST * np.log2(threshold_counts)).sum() + _GROUP_COST * group_count
    tile_cost = _SPLIT_COST * trees["split_count"].sum() + _TREE_COST * (len(trees) + len(inputs))
    tile_cost += _THRESHOLD_COST * threshold_counts.sum() + _SET_COST * SETS_PER_GROUP * group_count
    savings = (_CATEGORICAL_STEP_COST if group_count else _STEP_COST) * step_count - row_cost
    return math.ceil(tile_cost / savings) if savings > 0 else BITMAP_BITS + 1


def _compile_category_words(inputs: Array, sets: Array, set_offsets: Array, left_categories: Array) -> Array:
    """`sets` are BITMASK and SORTED_SET nodes, and `set_offsets` their indices among those of their input."""
    word_counts = inputs["words_per_group"].repeat(inputs["group_count"])
    words = np.full(word_counts.sum(), ~np.uint64(0))
    words[_compute_starts(word_counts)] = 0  # a missing value goes right only by a split's `missing_bitmap`

    operands = sets["threshold"].view(np.int64)
    is_sorted = sets["kind"] == SORTED_SET
    mask_sets, mask_ids = ((operands * ~is_sorted)[:, None] >> np.arange(64) & 1).nonzero()
    lengths = (operands & 0xFFFFFFFF) * is_sorted
    ids = np.append(mask_ids, left_categories[concatenate_ranges(operands >> 32, lengths)])
    set_indices = np.append(mask_sets, np.arange(len(sets)).repeat(lengths))[is_known := np.isfinite(ids)]
    layouts = inputs[sets["input"]]
    groups, bits = np.divmod(set_offsets, SETS_PER_GROUP)
    first_words = layouts["first_word"] + groups * layouts["words_per_group"] + CATEGORY_OFFSET
    masks = ~(np.uint64(1) << bits.astype(np.uint64))
    np.bitwise_and.at(words, first_words[set_indices] + ids[is_known].astype(np.int64), masks[set_indices])
    return words


def _find_distinct_pairs(keys: Array, values: Array) -> tuple[Array, Array]:
    """Return an index for each distinct (key, value) in ascending order, and each pair's position in that order."""
    distinct_values, value_ranks = np.unique(values, return_inverse=True)
    distinct_pairs, positions = np.unique(keys * len(distinct_values) + value_ranks, return_inverse=True)
    indices = np.empty(len(distinct_pairs), np.int64)
    indices[positions] = np.arange(len(positions))
    return indices, positions


def _compute_starts(lengths: Array) -> Array:
    return lengths.cumsum() - lengths
