"""Threshold splits of a numerical feature: one scan over its non-empty bins, whichever splitter summed them."""

from duckdb_tree.model.tree import IS_MISSING, THRESHOLD
from duckdb_tree.runtime.jit import FALSE, Array, Record, jit_inline, jit_internal, to_uint64
from duckdb_tree.training.splitting.gain import NO_GAIN, find_best_candidate, is_better_split
from duckdb_tree.training.splitting.monotone import constrain_node
from duckdb_tree.training.splitting.types import (
    CANDIDATE_BLOCK_SIZE,
    BestSplit,
    FeatureHistogram,
    SearchNode,
    SplitScratch,
)

# The rows of `SplitScratch.running_sums` during a scan: the left sums so far, if missing values go right or left.
MISSING_RIGHT = 0
MISSING_LEFT = 1


@jit_inline
def count_missing_sides(has_missing: bool) -> int:
    """Return how many of MISSING_RIGHT and MISSING_LEFT a scan must try. Without missing values they are the same."""
    return 2 if has_missing else 1


@jit_internal
def find_best_prefix(
    histogram: Array, bins: Array, prefix_sums: Array, candidate_sums: Array, node: SearchNode, require_lighter: bool
) -> tuple[float, int]:
    """Return the gain and position of the best split that sends `prefix_sums` and `bins[: position + 1]` left.

    Adds all of `bins` to `prefix_sums`, so that a later call can continue the scan.
    """
    best_gain = NO_GAIN
    best_position = -1
    for block_start in range(0, len(bins), CANDIDATE_BLOCK_SIZE):
        block = bins[block_start : block_start + CANDIDATE_BLOCK_SIZE]
        for statistic in node.active_statistics:
            bin_sums = histogram[statistic]
            left_sums = candidate_sums[statistic]
            total = prefix_sums[statistic]
            for index in range(len(block)):
                total += bin_sums[to_uint64(block[index])]
                left_sums[index] = total
            prefix_sums[statistic] = total
        gain, index = find_best_candidate(candidate_sums, len(block), node, require_lighter)
        if gain > best_gain:
            best_gain = gain
            best_position = block_start + index
    return best_gain, best_position


@jit_inline
def start_threshold_scan(histogram: Array, missing_bin: int, node: SearchNode, scratch: SplitScratch) -> None:
    """`missing_bin` is -1 if the node has no missing values."""
    for statistic in node.active_statistics:
        scratch.running_sums[MISSING_RIGHT, statistic] = 0
        scratch.running_sums[MISSING_LEFT, statistic] = histogram[statistic, missing_bin] if missing_bin >= 0 else 0


@jit_inline
def scan_thresholds(
    source: FeatureHistogram, has_missing: bool, node: SearchNode, scratch: SplitScratch, best: BestSplit
) -> int:
    """Evaluate a threshold after each of `source.bins`, the next non-missing bins, with missing values on either side.

    If one replaces `best`, return its position, for which the caller must call `set_threshold_bins`; otherwise -1.
    """
    feature = source.feature
    histogram = source.histogram
    bins = source.bins
    split = best.split
    left_sums = best.left_sums
    running_sums = scratch.running_sums
    best_gain = NO_GAIN
    best_position = -1
    best_side = MISSING_RIGHT
    missing_row_count = 0
    if has_missing and node.parameters.constraint.direction != 0:
        missing_row_count = _count_missing_rows(node, running_sums)
    for side in range(count_missing_sides(has_missing)):
        node = constrain_node(node, node.parameters.constraint, missing_row_count if side == MISSING_RIGHT else 0)
        gain, position = find_best_prefix(histogram, bins, running_sums[side], scratch.candidate_sums, node, FALSE)
        if gain > best_gain or (gain == best_gain and position < best_position):
            best_gain = gain
            best_position = position
            best_side = side
    if best_position < 0 or not is_better_split(split, best_gain, feature):
        return -1
    subtract_bins(running_sums[best_side], histogram, bins[best_position + 1 :], node, left_sums)
    split.gain = best_gain
    split.penalized_gain = best_gain
    split.feature = feature
    split.category_count = 0
    split.saw_missing = has_missing
    is_left_heavier = 2 * left_sums[node.layout.weight_index] > node.sums[node.layout.weight_index]
    split.missing_goes_left = best_side == MISSING_LEFT if has_missing else is_left_heavier
    return best_position


@jit_inline
def _count_missing_rows(node: SearchNode, running_sums: Array) -> int:
    row_count = 0
    for statistic in node.active_statistics:
        if statistic == node.layout.row_count_index or node.layout.stored_count == node.layout.target_count:
            row_count += running_sums[MISSING_LEFT, statistic] - running_sums[MISSING_RIGHT, statistic]
    return row_count


@jit_inline
def set_threshold_bins(split: Record, left_bin: int, right_bin: int) -> None:
    """`right_bin` is -1 if only missing values go right."""
    split.kind = THRESHOLD if right_bin >= 0 else IS_MISSING
    split.left_bin = left_bin
    split.right_bin = right_bin


@jit_internal
def subtract_bins(sums: Array, histogram: Array, bins: Array, node: SearchNode, out: Array) -> None:
    """Set every statistic of `out`, stored or not, to `sums` less the sums of `bins`."""
    for statistic in range(len(out)):
        out[statistic] = 0
    for statistic in node.active_statistics:
        remainder = sums[statistic]
        for bin_index in bins:
            remainder -= histogram[statistic, bin_index]
        out[statistic] = remainder
        if node.layout.stored_count == node.layout.target_count:
            out[node.layout.row_count_index] += remainder
