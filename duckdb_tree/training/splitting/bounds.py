"""An upper bound on the Gini gain of a numerical feature's thresholds, from blocks of its bins.

The bound costs a fraction of a search, and shows for most features that they cannot beat a node's best split so far.
Within a block, each class's left sum lies between its values at the two ends, which bounds each term of the gain.
"""

from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, to_uint64
from duckdb_tree.training.splitting.gain import count_targets
from duckdb_tree.training.splitting.types import CANDIDATE_BLOCK_SIZE, SearchNode

BLOCK_BINS = 8
GAIN_TOLERANCE = 1e-9  # relative; far above the rounding error of a gain
_MIN_BLOCK_COUNT = 6
_MAX_EXACT_WEIGHT = 2**52  # so that all sums are exact as doubles
_PRODUCT_TOLERANCE = 2.0**-48  # the rounding error of a difference of products, relative to the squared node weight


@jit_inline
def is_gini_threshold_search(layout: Record, node: SearchNode) -> bool:
    """`layout` is a FEATURE_LAYOUT_DTYPE record."""
    return not (node.layout.is_regression | node.parameters.is_entropy | (layout.category_count > 0))


@jit_inline
def has_exact_weights(node: SearchNode) -> bool:
    return node.sums[node.layout.weight_index] <= _MAX_EXACT_WEIGHT


@jit_inline
def count_value_bins(layout: Record) -> int:
    return layout.bin_count - (layout.missing_bin >= 0)


@jit_inline
def count_blocks(layout: Record, node: SearchNode) -> int:
    """Return the number of blocks that cover the non-missing bins, or 0 if a bound is invalid or would not pay off."""
    block_count = (count_value_bins(layout) + BLOCK_BINS - 1) // BLOCK_BINS
    max_block_count = min(node.sums[node.layout.row_count_index], CANDIDATE_BLOCK_SIZE - 1)
    is_useful = (block_count >= _MIN_BLOCK_COUNT) & (block_count <= max_block_count)
    return block_count * (is_gini_threshold_search(layout, node) & has_exact_weights(node) & is_useful)


@jit_inline
def sum_blocks(histogram: Array, offset: int, bin_count: int, node: SearchNode, left_sums: Array) -> None:
    """Write each class's sum over the first j blocks of `bin_count` bins from `offset` to `left_sums[class, j]`."""
    for statistic in node.active_statistics[: count_targets(node)]:
        sums = histogram[statistic, offset:]
        out = left_sums[statistic]
        total = 0
        full_count = bin_count // BLOCK_BINS
        for block in range(full_count):
            out[block] = total
            block_sum = 0
            for index in range(BLOCK_BINS):
                block_sum += sums[to_uint64(block * BLOCK_BINS + index)]
            total += block_sum
        out[full_count] = total
        for bin_index in range(full_count * BLOCK_BINS, bin_count):
            total += sums[bin_index]
        out[full_count + 1] = total


@jit_internal
def can_reach_gain(left_sums: Array, block_count: int, node: SearchNode, gain: float) -> bool:
    """Return False only if every threshold has less than `gain`, with the missing values on either side.

    `left_sums` is `SplitScratch.candidate_sums`, filled as by `sum_blocks`.
    """
    classes = node.active_statistics[: count_targets(node)]
    total_weight = float(node.sums[node.layout.weight_index])
    weights = left_sums[node.layout.weight_index]
    numerators = left_sums[-1]
    for block in range(block_count + 1):
        weights[block] = 0.0
    for statistic in classes:
        sums = left_sums[statistic]
        for block in range(block_count + 1):
            weights[block] += sums[block]
    is_weighted = node.layout.weight_index != node.layout.row_count_index
    min_weight = 1.0 if is_weighted else float(node.parameters.min_leaf_rows)
    slack = _PRODUCT_TOLERANCE * total_weight * total_weight
    scale = gain * (1 - GAIN_TOLERANCE) * total_weight
    for side in range(1 + (weights[block_count] < total_weight)):
        missing_weight = side * (total_weight - weights[block_count])
        for block in range(block_count):
            numerators[block] = 0.0
        for statistic in classes:
            sums = left_sums[statistic]
            total = float(node.sums[statistic])
            missing_sum = side * (total - sums[block_count])
            for block in range(block_count):
                class_step = sums[block + 1] - sums[block]
                step = weights[block + 1] - weights[block]
                difference = (sums[block] + missing_sum) * total_weight - total * (weights[block] + missing_weight)
                high = difference + class_step * (total_weight - total)
                low = difference - (step - class_step) * total
                magnitude = _select_max(high, -low) + slack
                numerators[block] += magnitude * magnitude
        reaching_count = 0
        for block in range(block_count):
            low = _select_max(weights[block] + missing_weight, min_weight)
            high = -_select_max(-weights[block + 1] - missing_weight, min_weight - total_weight)
            denominator = -_select_max(low * (low - total_weight), high * (high - total_weight))
            reaching_count += (low <= high) & (numerators[block] >= scale * denominator)
        if reaching_count:
            return True
    return False


@jit_inline
def _select_max(first: float, second: float) -> float:
    """One instruction, unlike `max`, which has to handle NaN."""
    return first if first > second else second
