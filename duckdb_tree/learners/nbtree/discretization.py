"""Discretization of a numerical feature by recursive entropy splits under the MDL criterion (Fayyad and Irani, 1993).

`bins` are the feature's non-empty, non-missing bins in the node, and a position is an index into them.
"""

import numpy as np

from duckdb_tree.runtime.jit import FALSE, Array, jit_inline, jit_internal, to_uint64
from duckdb_tree.training.splitting.gain import create_search_node
from duckdb_tree.training.splitting.numerical import find_best_prefix
from duckdb_tree.training.splitting.types import SearchNode, SplitScratch

_MIN_ROWS_FOR_QUARTILES = 200


@jit_internal
def mark_mdl_cuts(
    histogram: Array, bins: Array, node: SearchNode, scratch: SplitScratch, sum_buffers: Array, starts_entry: Array
) -> bool:
    """Set `starts_entry` at each position that follows a cut. Return whether there is any cut."""
    start = 0
    stop = len(bins)
    cut_count = 0
    while start < len(bins):
        cut = _find_best_cut(histogram, bins[start:stop], node, scratch, sum_buffers) if stop - start > 1 else 0
        if cut:
            stop = start + cut
            cut_count = cut_count + 1
            starts_entry[stop] = True
            continue
        start = stop
        stop = stop + 1
        while stop < len(bins) and not starts_entry[stop]:
            stop += 1
    return cut_count > 0


@jit_internal
def mark_quartiles(histogram: Array, bins: Array, node: SearchNode, buffer: Array, starts_entry: Array) -> None:
    """Set `starts_entry` at the first position of each quartile, unless there are too few rows for four entries."""
    row_count = count_rows(histogram, bins, node, buffer)
    if row_count < _MIN_ROWS_FOR_QUARTILES:
        return
    preceding_rows = 0
    quartile = 0
    for position in range(len(bins)):
        bin_rows = count_rows(histogram, bins[position : position + 1], node, buffer)
        previous_quartile = quartile
        quartile = (4 * preceding_rows + 2 * bin_rows) // row_count  # of the middle row
        starts_entry[position] = position == 0 or quartile > previous_quartile
        preceding_rows += bin_rows


@jit_internal
def _find_best_cut(histogram: Array, bins: Array, node: SearchNode, scratch: SplitScratch, sum_buffers: Array) -> int:
    """Return the number of bins left of the best cut, or 0 if the cut does not shorten the description.

    Encoding the cut costs ln(len(bins) − 1), for a choice among the gaps between bins.
    """
    layout = node.layout
    statistics = scratch.active_statistics
    prefix_sums = scratch.running_sums[0]
    for statistic in range(layout.stored_count):
        statistics[statistic] = statistic
        prefix_sums[statistic] = 0
    interval = SearchNode(sum_buffers[0], statistics[: layout.stored_count], layout, node.parameters)
    sums = sum_bins(histogram, bins, interval, sum_buffers[0])
    interval = create_search_node(sums, layout, node.parameters, statistics)
    entropy, class_count = compute_entropy(sums, interval)
    if class_count == 1:
        return 0
    gain, position = find_best_prefix(histogram, bins, prefix_sums, scratch.candidate_sums, interval, FALSE)
    cut = position + 1
    buffer = sum_buffers[1]
    left_entropy, left_class_count = compute_entropy(sum_bins(histogram, bins[:cut], interval, buffer), interval)
    right_entropy, right_class_count = compute_entropy(sum_bins(histogram, bins[cut:], interval, buffer), interval)
    class_cost = class_count * np.log(3.0) + np.log(1 - 2 * np.exp(-class_count * np.log(3.0)))  # ln(3ᵏ − 2)
    cost = np.log(len(bins) - 1.0) + class_cost - class_count * entropy
    cost += left_class_count * left_entropy + right_class_count * right_entropy
    return cut if gain * sums[layout.row_count_index] / sums[layout.weight_index] > cost else 0


@jit_internal
def sum_bins(histogram: Array, bins: Array, node: SearchNode, out: Array) -> Array:
    """Set the node's active statistics, the weight and the row count in `out` to their sums over `bins`."""
    grand_total = 0
    for statistic in node.active_statistics:
        total = 0
        for bin_index in bins:
            total += histogram[statistic, to_uint64(bin_index)]
        out[statistic] = total
        grand_total = grand_total + total
    if node.layout.stored_count == node.layout.target_count:
        out[node.layout.row_count_index] = grand_total
    return out


@jit_inline
def count_rows(histogram: Array, bins: Array, node: SearchNode, buffer: Array) -> int:
    return sum_bins(histogram, bins, node, buffer)[node.layout.row_count_index]


@jit_internal
def compute_entropy(sums: Array, node: SearchNode) -> tuple[float, int]:
    """Return the entropy in nats, and the number of classes present, of the `sums` of some of the node's rows."""
    entropy = 0.0
    class_count = 0
    for statistic in node.active_statistics:
        if statistic < node.layout.target_count and sums[statistic]:
            probability = sums[statistic] / sums[node.layout.weight_index]
            entropy = entropy - probability * np.log(probability)
            class_count = class_count + 1
    return entropy, class_count
