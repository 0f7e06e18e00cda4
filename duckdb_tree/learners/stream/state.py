"""A stream tree's state, as arrays that kernels update in place.

Classes and categories are indexed in order of first appearance. The learned tree must not depend on the capacity of
the arrays, which varies with the batch sizes.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.learners.stream.parameters import MAX_STREAM_CATEGORIES, MAX_STREAM_COUNTS
from duckdb_tree.learners.tempering import EXPONENT_GRID
from duckdb_tree.runtime.jit import Array
from duckdb_tree.runtime.simd import allocate_aligned
from duckdb_tree.training.splitting.types import FEATURE_LAYOUT_DTYPE

BIN_STRIDE = 32  # histogram width of a numerical feature: its value bins, then the missing bin
MAX_VALUE_BINS = BIN_STRIDE - 1
UPPER, LOWER = range(2)  # a bin's edges, both inclusive
MAX_NAIVE_BAYES_FEATURES = 8
END_OF_STREAM = 2**62  # a row position that is never reached

NODE_DTYPE = np.dtype(
    [
        ("threshold", np.float64),  # infinity in an IS_MISSING split
        ("left_child", np.uint32),  # 0 at a leaf; the right child is the next node
        ("leaf", np.uint32),
        ("feature", np.uint16),
        ("depth", np.uint16),
        ("kind", np.uint8),
        ("missing_goes_right", np.uint8),
        ("saw_missing", np.uint16),
    ]
)
LEAF_DTYPE = np.dtype(
    [
        ("node", np.int64),
        ("row_count", np.int64),  # observed by the leaf itself
        ("naive_bayes_advantage", np.int64),  # correct prequential predictions of naive Bayes, minus the majority's
        ("naive_bayes_feature_count", np.int64),
    ]
)
_CATEGORY_WORD_COUNT = MAX_STREAM_CATEGORIES // 64 + 1


@dataclass(kw_only=True)
class StreamMetadata:
    features: list[Column]
    target: Column
    options: dict[str, Any]
    skipped_columns: dict[str, str]
    labels: list[list[str]]  # each feature's categories, then the classes
    # The minimum and maximum of each feature that is named like an identifier and has shown no repeated value so far.
    identifier_ranges: dict[str, tuple[float, float]]
    nan_feature_names: set[str] = field(default_factory=set)
    row_count: int = 0
    skipped_row_count: int = 0

    @property
    def columns(self) -> list[Column]:
        return [*self.features, self.target]


class StreamTreeState(NamedTuple):
    """Arrays are int64 unless stated. Those indexed by node or leaf have unused capacity."""

    leaf_count: Array  # (1,)
    nodes: Array  # NODE_DTYPE, in order of creation
    left_categories: Array  # (node, word): bitset of the categories that go left
    leaves: Array  # LEAF_DTYPE
    inherited_counts: Array  # (leaf, class): the leaf's estimated part of the rows that its ancestors observed
    observed_counts: Array  # (leaf, class)
    histograms: Array  # (leaf, class, global bin) of the observed rows
    used_bin_counts: Array  # (leaf, numerical feature)
    bin_edges: Array  # float64 (leaf, numerical feature, UPPER or LOWER, bin): infinity and NaN in unused bins
    naive_bayes_features: Array  # (leaf, MAX_NAIVE_BAYES_FEATURES)
    tempering_losses: Array  # (leaf, len(EXPONENT_GRID)): prequential losses of naive Bayes
    rank_sums: Array  # float64 (leaf, class): the sum of the observed rows' arrival ranks in the leaf, from 0
    # FEATURE_LAYOUT_DTYPE (feature,). Numerical features have the first global bins. A categorical feature's bins are
    # its categories, the infrequent bin and the missing bin.
    feature_layout: Array
    numerical_features: Array
    categorical_features: Array
    excluded_until_row: Array  # (feature,): the stream position at which a suspected identifier stopped increasing


def create_state(
    features: list[Column], leaf_capacity: int, class_capacity: int, category_capacities: Array
) -> StreamTreeState:
    """Return a tree with one empty leaf."""
    is_categorical = np.array([column.is_categorical for column in features])
    numerical = (~is_categorical).nonzero()[0]
    categorical = is_categorical.nonzero()[0]
    layout = np.zeros(len(features), FEATURE_LAYOUT_DTYPE)
    bin_order = np.concatenate([numerical, categorical])
    bin_counts = np.where(is_categorical, category_capacities + 2, BIN_STRIDE)
    layout["bin_offset"][bin_order] = bin_counts[bin_order].cumsum() - bin_counts[bin_order]
    layout["bin_count"] = bin_counts
    layout["missing_bin"] = bin_counts - 1
    layout["presorted_index"] = -1
    layout["infrequent_bin"] = np.where(is_categorical, bin_counts - 2, -1)
    histogram_shape = (int(leaf_capacity), int(class_capacity), int(bin_counts.sum()))
    if math.prod(histogram_shape) > MAX_STREAM_COUNTS:
        raise TreeError(
            f"the leaf histograms need {math.prod(histogram_shape):,} counts, over the limit of {MAX_STREAM_COUNTS:,}",
            t"train with a lower {Argument('max_leaves')} or fewer features",
        )
    edge_shape = leaf_capacity, len(numerical), 2, BIN_STRIDE
    state = StreamTreeState(
        leaf_count=np.ones(1, np.int64),
        nodes=np.zeros(2 * leaf_capacity, NODE_DTYPE),
        left_categories=np.zeros((2 * leaf_capacity, _CATEGORY_WORD_COUNT), np.int64),
        leaves=np.zeros(leaf_capacity, LEAF_DTYPE),
        inherited_counts=np.zeros((leaf_capacity, class_capacity), np.int64),
        observed_counts=np.zeros((leaf_capacity, class_capacity), np.int64),
        histograms=np.zeros(histogram_shape, np.int64),
        used_bin_counts=np.zeros((leaf_capacity, len(numerical)), np.int64),
        bin_edges=allocate_aligned(math.prod(edge_shape), np.dtype(np.float64)).reshape(edge_shape),
        naive_bayes_features=np.zeros((leaf_capacity, MAX_NAIVE_BAYES_FEATURES), np.int64),
        tempering_losses=np.zeros((leaf_capacity, len(EXPONENT_GRID)), np.int64),
        rank_sums=np.zeros((leaf_capacity, class_capacity)),
        feature_layout=layout,
        numerical_features=numerical,
        categorical_features=categorical,
        excluded_until_row=np.zeros(len(features), np.int64),
    )
    state.bin_edges[0, :, UPPER] = np.inf
    state.bin_edges[0, :, LOWER] = np.nan
    return state


def reserve_capacity(
    old: StreamTreeState, metadata: StreamMetadata, min_leaf_capacity: int, label_counts: Array
) -> StreamTreeState:
    """Return `old`, or a larger copy. `label_counts` has each feature's category count, then the class count."""
    leaf_capacity, class_count, _ = old.histograms.shape
    category_capacities = np.maximum(old.feature_layout["infrequent_bin"], 0)
    is_too_small = label_counts[:-1] > category_capacities
    if min_leaf_capacity <= leaf_capacity and label_counts[-1] <= class_count and not is_too_small.any():
        return old
    grown_capacities = np.minimum(label_counts[:-1] + label_counts[:-1] // 2, MAX_STREAM_CATEGORIES)
    category_capacities = np.where(is_too_small, grown_capacities, category_capacities)
    if min_leaf_capacity > leaf_capacity:
        leaf_capacity = min(2 * min_leaf_capacity, metadata.options["max_leaves"])
    new = create_state(metadata.features, leaf_capacity, max(label_counts[-1], class_count), category_capacities)

    leaf_count = old.leaf_count[0]
    new.leaf_count[0] = leaf_count
    new.excluded_until_row[:] = old.excluded_until_row
    for name in ("nodes", "left_categories"):
        getattr(new, name)[: 2 * leaf_count] = getattr(old, name)[: 2 * leaf_count]
    for name in ("leaves", "used_bin_counts", "bin_edges", "naive_bayes_features", "tempering_losses"):
        getattr(new, name)[:leaf_count] = getattr(old, name)[:leaf_count]
    for name in ("inherited_counts", "observed_counts", "rank_sums"):
        getattr(new, name)[:leaf_count, :class_count] = getattr(old, name)[:leaf_count]
    source = old.histograms[:leaf_count]
    destination = new.histograms[:leaf_count, :class_count]
    numerical_bin_count = BIN_STRIDE * len(old.numerical_features)
    destination[..., :numerical_bin_count] = source[..., :numerical_bin_count]
    for feature in old.categorical_features:
        # The infrequent bin is copied to its old index: it is empty until the capacity is MAX_STREAM_CATEGORIES.
        old_layout = old.feature_layout[feature]
        new_layout = new.feature_layout[feature]
        old_bins = source[..., old_layout["bin_offset"] :]
        new_bins = destination[..., new_layout["bin_offset"] :]
        new_bins[..., : old_layout["missing_bin"]] = old_bins[..., : old_layout["missing_bin"]]
        new_bins[..., new_layout["missing_bin"]] = old_bins[..., old_layout["missing_bin"]]
    return new
