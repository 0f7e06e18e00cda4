"""The one prediction kernel: from column views to leaves, classes and probabilities."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.data.dictionary import HashTable, read_column
from duckdb_tree.data.numbers import count_missing
from duckdb_tree.model.smoothing import ClassFrequencies, fill_path_probabilities
from duckdb_tree.prediction.boosting import CompiledScores, add_leaf_scores, apply_inverse_link, start_raw_scores
from duckdb_tree.prediction.naive_bayes import (
    LikelihoodTables,
    MultiwaySplits,
    compute_joint_log_likelihood,
    find_multiway_child,
)
from duckdb_tree.runtime.intrinsics import call_function_pointer, float_to_bits, get_address, prefetch_address
from duckdb_tree.runtime.jit import (
    FALSE,
    TRUE,
    Array,
    Record,
    jit_inline,
    jit_internal,
    jit_kernel,
    to_int64,
    to_uint64,
)

# A categorical split reuses the bits of `threshold`: BITMASK has one for each category id that goes left, and
# SORTED_SET the start and length of its ids in `left_categories`. MULTIWAY has its split's index in `left_child`.
# A leaf is its own `left_child`, with an infinite threshold.
PREDICTOR_NODE_DTYPE = np.dtype(
    [("threshold", "f8"), ("left_child", "u4"), ("input", "u2"), ("missing_right", "u1"), ("kind", "u1")]
)
TERMINAL, COMPARISON, BITMASK, SORTED_SET, MULTIWAY = range(5)
BITMASK_WIDTH = 63  # the last bit stays clear, for all other ids
ALL_LEVELS = -1
_BLOCK_SIZE = 8  # rows that descend in one unrolled loop. It divides the tile size.


class CompiledModel(NamedTuple):
    """A model, specialized for rows of one type. Its inputs are the features that it uses."""

    nodes: Array  # PREDICTOR_NODE_DTYPE (node_count,)
    roots: Array  # uint32 (tree_count,)
    branchless_depths: Array  # int64 (tree_count,): number of top levels traversed without testing for a leaf
    left_categories: Array  # float64: category ids, ascending in each SORTED_SET split
    dictionary: HashTable
    missing_ranges: Array  # float64 (input_count, 2): as in `Model`, or NaN
    node_classes: Array  # uint16 (node_count,)
    node_values: Array  # float64 (node_count, output_count), or no rows with `class_frequencies` or boosting
    value_divisor: int
    raw_scores: CompiledScores
    # numba compiles no code for a field that is None, so models without these do not pay for them.
    class_frequencies: ClassFrequencies | None
    multiway_splits: MultiwaySplits | None
    likelihood_tables: LikelihoodTables | None


class BitmapKernel(NamedTuple):
    """The C function of bitmap_traversal.py. It is called by address, so that only ensembles wait for it to compile.

    It takes `arguments`, a tree's index and a row count, and moves `row_nodes` down that tree. It starts with tree 0.
    """

    min_row_count: int  # of a tile, below which a traversal row by row is faster
    address: int
    arguments: Array  # uint8
    exit_depths: Array  # int64 (tree_count,): the levels that it descends, or ALL_LEVELS


class PredictionScratch(NamedTuple):
    """One thread's buffers. A tile of rows traverses a tree together, so that their cache misses overlap."""

    column_views: Array  # COLUMN_VIEW_DTYPE (input_count,)
    inputs: Array  # float64 (input_count, at least tile_size)
    active_rows: Array  # uint32 (tile_size,): the rows that are not yet at a leaf
    row_nodes: Array  # uint32 (tile_size,): valid nodes even after the last row, since whole blocks descend
    sums: Array  # float64 (tile_size + 1, output_count); the last row is for one leaf's probabilities
    bitmap_kernel: BitmapKernel


class PredictionOutputs(NamedTuple):
    """Flat output buffers. Those that are empty are not computed."""

    leaves: Array  # uint32 (row_count * tree_count,)
    classes: Array  # uint32 (row_count,)
    requested_classes: Array  # uint32 (row_count,), an input: `values` gets only these classes' probabilities
    values: Array  # float64 (row_count * output_count,), or (row_count,)
    likelihood_entries: Array  # int64 (row_count * input_count,): set where a naive Bayes leaf has an entry


@jit_kernel
def run_prediction(model: CompiledModel, scratch: PredictionScratch, row_count: int, out: PredictionOutputs) -> None:
    predict_rows(model, scratch, row_count, out)


@jit_internal
def predict_rows(model: CompiledModel, scratch: PredictionScratch, row_count: int, out: PredictionOutputs) -> None:
    output_count = model.node_values.shape[1]
    tree_count = len(model.roots)
    tile_size = len(scratch.row_nodes)
    for start in range(0, row_count, tile_size):
        row_nodes = scratch.row_nodes[: min(tile_size, row_count - start)]
        has_missing, has_categories = read_inputs(model, scratch.column_views, start, len(row_nodes), scratch.inputs)
        sums = scratch.sums[: len(row_nodes)]
        is_boosted = len(model.raw_scores.baselines) > 0
        needs_sums = (tree_count > 1 or is_boosted) and len(out.classes) + len(out.values) > 0
        needs_sums |= len(model.node_values) == 0 and len(out.values) > 0
        start_raw_scores(model.raw_scores, sums)
        step = to_int64(0)
        for tree in range(tree_count):
            depth = _enter_tree(scratch.bitmap_kernel, tree, model.roots[tree], row_nodes)
            if depth != ALL_LEVELS:
                for _ in range(depth, model.branchless_depths[tree]):
                    descend_level(model.nodes, scratch, start, len(row_nodes), step, has_missing, has_categories)
                    step += 1
                traverse_tree(model.nodes, model.left_categories, model.multiway_splits, scratch, row_nodes)
            if len(out.leaves):
                for row in range(len(row_nodes)):
                    out.leaves[(start + row) * tree_count + tree] = row_nodes[row]
            if is_boosted:
                add_leaf_scores(model.raw_scores, tree, row_nodes, sums)
            elif needs_sums:
                _add_leaf_values(model.class_frequencies, model.node_values, row_nodes, tree == 0, scratch.sums)
        has_sums = _apply_naive_bayes(model.likelihood_tables, model, scratch, start, row_nodes, out) or needs_sums
        if len(out.classes):
            classes = out.classes[start:]
            for row in range(len(row_nodes)):
                classes[row] = find_argmax(sums[row]) if has_sums else model.node_classes[row_nodes[row]]
        if is_boosted and len(out.values):
            apply_inverse_link(model.raw_scores.link, model.raw_scores.bounds, sums)
        if not len(out.values):
            continue
        for row in range(len(row_nodes)):
            values = sums[row] if has_sums else model.node_values[row_nodes[row]]
            if len(out.requested_classes):
                out.values[start + row] = values[out.requested_classes[start + row]] / model.value_divisor
            else:
                for output in range(output_count):
                    out.values[(start + row) * output_count + output] = values[output] / model.value_divisor


@jit_inline
def read_inputs(model: CompiledModel, column_views: Array, start: int, count: int, inputs: Array) -> tuple[bool, bool]:
    """Read `count` rows from `start` on into `inputs`. Return whether any value is missing, and any is categorical."""
    has_missing = has_categories = FALSE
    for index in range(len(column_views)):
        tile = inputs[index, :count]
        read_column(column_views[index], index, start, model.dictionary, FALSE, tile)
        min_missing = model.missing_ranges[index, 0]
        max_missing = model.missing_ranges[index, 1]
        if not np.isnan(min_missing):
            for row in range(count):
                tile[row] = np.nan if min_missing <= tile[row] <= max_missing else tile[row]
        has_categories |= column_views[index].is_categorical != 0
        has_missing |= count_missing(tile) > 0
    return has_missing, has_categories


@jit_inline
def _enter_tree(kernel: BitmapKernel, tree: int, root: int, row_nodes: Array) -> int:
    """Put each row at the root or, with bitmaps, further down. Return the depth of those that are not at a leaf."""
    if len(row_nodes) >= kernel.min_row_count:
        call_function_pointer(kernel.address, get_address(kernel.arguments), tree, len(row_nodes))
        return kernel.exit_depths[tree]
    for row in range(len(row_nodes)):
        row_nodes[row] = root
    return 0


@jit_inline
def _apply_naive_bayes(
    tables: LikelihoodTables | None,
    model: CompiledModel,
    scratch: PredictionScratch,
    start: int,
    row_nodes: Array,
    out: PredictionOutputs,
) -> bool:
    """Return whether `scratch.sums` now has each row's probabilities or, if `out` needs none, its class scores."""
    if tables is None:
        return FALSE
    normalize = len(out.values) > 0
    input_count = len(scratch.column_views)
    needs_scores = normalize or len(out.classes) > 0 or len(out.likelihood_entries) > 0
    if not needs_scores:
        return TRUE
    for row in range(len(row_nodes)):
        node = row_nodes[row]
        sums = scratch.sums[row]
        leaf = tables.leaf_index_by_node[node]
        if leaf >= 0:
            entries = out.likelihood_entries[(start + row) * input_count :]
            compute_joint_log_likelihood(tables, leaf, scratch.inputs[:, row], normalize, sums, entries)
        else:
            for output in range(len(sums)):
                sums[output] = model.node_values[node, output] if normalize else output == model.node_classes[node]
    return TRUE


@jit_inline
def _add_leaf_values(
    frequencies: ClassFrequencies | None, node_values: Array, row_nodes: Array, is_first_tree: bool, sums: Array
) -> None:
    if is_first_tree:
        for row in range(len(row_nodes)):
            for output in range(sums.shape[1]):
                sums[row, output] = 0.0
    if frequencies is not None:
        for row in range(len(row_nodes)):
            fill_path_probabilities(frequencies, to_int64(row_nodes[row]), sums[-1])
            for output in range(sums.shape[1]):
                sums[row, output] += sums[-1, output]
        return
    if sums.shape[1] == 2:  # the most common width, which is twice as fast without the inner loop
        for row in range(len(row_nodes)):
            first = node_values[row_nodes[row], 0]
            second = node_values[row_nodes[row], 1]
            sums[row, 0], sums[row, 1] = sums[row, 0] + first, sums[row, 1] + second
        return
    for row in range(len(row_nodes)):
        for output in range(sums.shape[1]):
            sums[row, output] += node_values[row_nodes[row], output]


@jit_inline
def find_argmax(values: Array) -> int:
    best = 0
    for index in range(len(values)):
        best = index if values[index] > values[best] else best
    return best


@jit_inline
def descend_level(
    nodes: Array,
    scratch: PredictionScratch,
    start: int,
    row_count: int,
    step: int,
    has_missing: bool,
    has_categories: bool,
) -> None:
    """Move a tile's rows down one level. Without branches or an active list, it is several times faster per step.

    Reading the inputs waits for memory and this does not, so each `step` prefetches two columns of the next tile.
    """
    inputs = scratch.inputs
    row_nodes = scratch.row_nodes
    first_address, first_width = _locate_values(scratch.column_views, 2 * step, start + row_count)
    second_address, second_width = _locate_values(scratch.column_views, 2 * step + 1, start + row_count)
    for block in range(0, row_count, _BLOCK_SIZE):
        prefetch_address(first_address + first_width * block)
        prefetch_address(second_address + second_width * block)
        if has_categories:
            for offset in range(_BLOCK_SIZE):
                row = to_uint64(block + offset)
                node = nodes[row_nodes[row]]
                value = inputs[node.input, row]
                row_nodes[row] = _select_child(node, value, _evaluate_split(node, value))
        elif has_missing:
            for offset in range(_BLOCK_SIZE):
                row = to_uint64(block + offset)
                node = nodes[row_nodes[row]]
                row_nodes[row] = _select_child(node, inputs[node.input, row], inputs[node.input, row] > node.threshold)
        else:
            for offset in range(_BLOCK_SIZE):
                row = to_uint64(block + offset)
                node = nodes[row_nodes[row]]
                row_nodes[row] = node.left_child + np.uint32(inputs[node.input, row] > node.threshold)


@jit_inline
def _locate_values(column_views: Array, index: int, row: int) -> tuple[int, int]:
    """Return the address and the width of a value, or a constant address if there is no such column."""
    if index >= len(column_views):
        return get_address(column_views), to_int64(0)
    view = column_views[index]
    return view.values_address + (view.row_offset + row) * view.width, view.width


@jit_inline
def _evaluate_split(node: Record, value: float) -> bool:
    """Return whether `value` goes right at a COMPARISON or a BITMASK. NaN gives false."""
    # Adding 2⁵² leaves an integer value in the low bits. Unlike a cast, it is defined for NaN.
    bit = min(to_uint64(float_to_bits(value + 2.0**52) - float_to_bits(2.0**52)), to_uint64(BITMASK_WIDTH))
    is_unlisted = (to_uint64(float_to_bits(node.threshold)) >> bit & to_uint64(1) == 0) & (value == value)
    return (node.kind == BITMASK) & is_unlisted | (node.kind != BITMASK) & (value > node.threshold)


@jit_inline
def _select_child(node: Record, value: float, goes_right: bool) -> int:
    return node.left_child + np.uint32(goes_right | (np.isnan(value) & (node.missing_right != 0)))


@jit_inline
def traverse_tree(
    nodes: Array, left_categories: Array, multiway: MultiwaySplits | None, scratch: PredictionScratch, row_nodes: Array
) -> None:
    """Move every row down to its leaf, dropping each from the active list as it arrives."""
    active_rows = scratch.active_rows
    active_count = 0
    for row in range(len(row_nodes)):
        active_rows[to_uint64(active_count)] = row
        active_count += nodes[row_nodes[row]].kind != TERMINAL
    while active_count:
        next_count = np.uint64(0)
        for index in range(active_count):
            row = active_rows[index]
            node = nodes[row_nodes[row]]
            value = scratch.inputs[node.input, row]
            goes_right = _evaluate_split(node, value)
            if node.kind == SORTED_SET:
                goes_right = not _is_in_set(value, left_categories, float_to_bits(node.threshold)) and value == value
            child = _select_child(node, value, goes_right)
            if multiway is not None and node.kind == MULTIWAY:
                child = find_multiway_child(multiway, node.left_child, value)
            row_nodes[row] = child
            active_rows[next_count] = row
            next_count += np.uint64(nodes[child].kind != TERMINAL)
        active_count = to_int64(next_count)


@jit_inline
def _is_in_set(value: float, sorted_sets: Array, start_and_length: int) -> bool:
    """A branchless binary search. The set's start and length are the high and low 32 bits of the last argument."""
    index = np.uint64(start_and_length >> 32)
    remaining = np.uint64(start_and_length & 0xFFFFFFFF)
    while remaining > 1:
        half = remaining >> np.uint64(1)
        index += half * np.uint64(sorted_sets[index + half] <= value)
        remaining -= half
    return sorted_sets[index] == value
