"""The best split of a node on one feature of either kind."""

from duckdb_tree.runtime.jit import Record, jit_inline
from duckdb_tree.training.splitting.categorical import search_subsets
from duckdb_tree.training.splitting.numerical import scan_thresholds, set_threshold_bins, start_threshold_scan
from duckdb_tree.training.splitting.types import BestSplit, FeatureHistogram, SearchNode, SplitScratch


@jit_inline
def search_feature(
    source: FeatureHistogram, layout: Record, bin_offset: int, node: SearchNode, scratch: SplitScratch, best: BestSplit
) -> None:
    """Replace `best` if the feature, which must have two or more non-empty bins, has a better split.

    `layout` is its FEATURE_LAYOUT_DTYPE record, and `bin_offset` the index of its bin 0 in `source.histogram`.
    """
    if layout.category_count:
        search_subsets(source, layout, bin_offset, node, scratch, best)
        return
    histogram = source.histogram
    bins = source.bins
    has_missing = bins[-1] - bin_offset == layout.missing_bin
    start_threshold_scan(histogram, bins[-1] if has_missing else -1, node, scratch)
    if has_missing:
        bins = bins[:-1]
    position = scan_thresholds(FeatureHistogram(source.feature, histogram, bins), has_missing, node, scratch, best)
    if position >= 0:
        right_bin = bins[position + 1] - bin_offset if position + 1 < len(bins) else -1
        set_threshold_bins(best.split, bins[position] - bin_offset, right_bin)
