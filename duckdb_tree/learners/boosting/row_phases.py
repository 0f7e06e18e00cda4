"""The phases that read rows, for one thread's block of them. See state.py."""

import numpy as np

from duckdb_tree.learners.boosting.leaf_assignment import assign_leaves, get_block_rules, mark_left_bins, set_rule
from duckdb_tree.learners.boosting.packed_histogram import build_packed_histogram, pack_rows
from duckdb_tree.learners.boosting.row_state import (
    TILE_ROWS,
    TRAINING,
    VALIDATION,
    BoostingRowState,
    Sample,
    get_block_range,
)
from duckdb_tree.learners.boosting.sampling import draw_sample
from duckdb_tree.learners.boosting.state import (
    LEAF_BUCKETS,
    LEAF_CURVATURE,
    LEAF_RESIDUAL,
    LEAF_ROW_COUNT,
    LEAF_SOURCE_ROW_COUNT,
    LEAF_WEIGHT,
    LEAVES,
    ROOT,
    SAMPLE,
    SQUARED_RESIDUAL,
    BlockSums,
    TreeState,
    get_left_child,
    get_output_index,
    get_packing,
    get_split_index,
)
from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal, jit_kernel, to_int64, to_uint64
from duckdb_tree.training.histogram.bundles import expand_to_codes

_LEAF_TILE_ROWS = 2 * TILE_ROWS


@jit_internal
def run_row_phase(rows: BoostingRowState, tree: TreeState, sums: BlockSums, block: int) -> None:
    status = tree.status[0]
    if status.phase == SAMPLE:
        draw_sample(rows, tree, block, sums.totals[block])
    elif status.phase == LEAVES:
        _sum_leaves(rows, tree, block, sums.leaf_sums[block])
    else:
        for index in range(status.pending_count):
            node = tree.pending_nodes[index]
            if status.phase == ROOT:
                sums.totals[block, SQUARED_RESIDUAL] = _pack_sample(rows.sample, tree, block)
            else:
                _partition_sample(rows, tree, block, get_split_index(node))
            _build_histogram(rows, tree, block, node, sums.histograms[block, index])


@jit_kernel
def run_block(rows: BoostingRowState, tree: TreeState, sums: BlockSums, block: int) -> None:
    run_row_phase(rows, tree, sums, block)


@jit_inline
def _get_node_range(sample: Sample, block: int, node: int) -> tuple[int, int]:
    return sample.node_ranges[block, node, 0], sample.node_ranges[block, node, 1]


@jit_inline
def _build_histogram(rows: BoostingRowState, tree: TreeState, block: int, node: int, out: Array) -> None:
    sample = rows.sample
    start, stop = _get_node_range(sample, block, node)
    positions = sample.partitions[tree.nodes[node].depth % 2, start:stop]
    build_packed_histogram(rows.bundles, sample.row_major, sample.packed_words, positions, get_packing(tree), out)


@jit_inline
def _pack_sample(sample: Sample, tree: TreeState, block: int) -> int:
    """Put the whole sample in the root, and return the sum of its squared quantized residuals."""
    start, stop = _get_node_range(sample, block, 0)
    positions = sample.partitions[0, start:stop]
    for index in range(len(positions)):
        positions[index] = start + index
    words = sample.packed_words[start:stop]
    return pack_rows(get_packing(tree), sample.residuals[start:], sample.hessians[start:], words)


@jit_inline
def _partition_sample(rows: BoostingRowState, tree: TreeState, block: int, split_index: int) -> None:
    sample = rows.sample
    left_child = get_left_child(split_index)
    parent = tree.nodes[left_child].parent
    split = tree.splits[parent]
    is_left_bin = rows.leaf_rules.is_left_bin[block, 0]
    is_left_code = rows.flag_scratch[block]
    mark_left_bins(split, tree.left_categories, rows.feature_layout[split.feature], is_left_bin)
    column = to_uint64(expand_to_codes(rows.bundles, split.feature, is_left_bin, is_left_code))

    start, stop = _get_node_range(sample, block, parent)
    positions = sample.partitions[tree.nodes[parent].depth % 2, start:stop]
    out = sample.partitions[tree.nodes[left_child].depth % 2]
    left_cursor = start
    right_cursor = stop - 1
    for index in range(len(positions)):
        # Writing to both ends, and advancing one, avoids an unpredictable branch.
        position = positions[index]
        goes_left = to_int64(is_left_code[sample.row_major[position, column]])
        out[to_uint64(right_cursor)] = position
        out[to_uint64(left_cursor)] = position
        left_cursor += goes_left
        right_cursor -= 1 - goes_left
    ranges = sample.node_ranges[block]
    ranges[left_child, 0] = start
    ranges[left_child, 1] = left_cursor
    ranges[left_child + 1, 0] = left_cursor
    ranges[left_child + 1, 1] = stop


@jit_inline
def _sum_leaves(rows: BoostingRowState, tree: TreeState, block: int, leaf_sums: Array) -> None:
    split_count = tree.status[0].split_count
    output = get_output_index(tree)
    rules = get_block_rules(rows.leaf_rules, block)
    for index in range(split_count):
        parent = tree.nodes[get_left_child(index)].parent
        split = tree.splits[parent]
        set_rule(rules, index, tree.nodes[parent].leaf, split, tree.left_categories, rows.feature_layout[split.feature])
    for leaf in range(split_count + 1):
        for column in range(leaf_sums.shape[1]):
            leaf_sums[leaf, column] = 0
    for role in range(VALIDATION + 1):
        first_row, stop_row = get_block_range(rows, block, role)
        for start in range(first_row, stop_row, _LEAF_TILE_ROWS):
            stop = min(start + _LEAF_TILE_ROWS, stop_row)
            assign_leaves(rules, split_count, rows.binned_features, start, stop, rows.leaves[output])
            if role == TRAINING:
                _accumulate_leaves(rows, output, start, stop, leaf_sums)


@jit_inline
def _accumulate_leaves(rows: BoostingRowState, output: int, start: int, stop: int, leaf_sums: Array) -> None:
    leaves = rows.leaves[output, start:stop]
    residuals = rows.loss_rows.residuals[output, start:stop]
    curvatures = rows.curvatures[output, start:stop]
    scale = np.float32(rows.scales.integer)
    for row in range(len(leaves)):
        sums = leaf_sums[leaves[row]]
        sums[LEAF_RESIDUAL] += int(residuals[row] * scale)
        sums[LEAF_CURVATURE] += int(abs(curvatures[row]) * scale)
        sums[LEAF_ROW_COUNT] += 1

    # Each of these arrays is empty unless it is needed.
    weights = rows.weights[start:stop]
    for row in range(len(weights)):
        leaf_sums[leaves[row], LEAF_WEIGHT] += weights[row]
    source_row_counts = rows.source_row_counts[start:stop]
    for row in range(len(source_row_counts)):
        leaf_sums[leaves[row], LEAF_SOURCE_ROW_COUNT] += source_row_counts[row]
    buckets = rows.loss_rows.buckets[start:stop]
    for row in range(len(buckets)):
        leaf_sums[leaves[row], LEAF_BUCKETS + buckets[row]] += weights[row] if len(weights) else 1
