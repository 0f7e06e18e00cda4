"""NBTree training data, with each row's entry indices into its node's likelihood tables.

A node has a likelihood table for some of the features. An entry of a table is a category or an interval of bins.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.nbtree.duplicate_features import find_duplicate_features
from duckdb_tree.learners.nbtree.resampling import ResamplingPlan, create_resampling_plan
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array, Record, jit_inline
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.growth.sampling import RowSample
from duckdb_tree.training.histogram.row_major import RowMajorBins
from duckdb_tree.training.splitting.types import StatisticsLayout, create_feature_layout

SMOOTHING = 0.1  # the additive smoothing of every count, in rows of the class's mean weight

# `start` is an offset in the partition, and `entry_offset` one in `NodeCandidates.entries`.
NODE_DTYPE = np.dtype(
    [(name, np.int64) for name in ("start", "row_count", "entry_offset", "entry_count", "table_count")]
)
# `min_bin` and `max_bin` are the entry's first and last non-empty bins in the node.
ENTRY_DTYPE = np.dtype([("feature", np.int32), ("min_bin", np.uint16), ("max_bin", np.uint16)])
# Every node has an entry for missing and infrequent values, one for the prior, and then those of its tables.
IGNORED_ENTRY, PRIOR_ENTRY, FIRST_TABLE_ENTRY = range(3)

# The fields of an encoded row. Its entries are PRIOR_ENTRY, and then one for each of the node's tables.
LABEL_FIELD, FOLD_FIELD, FIRST_ENTRY_FIELD = range(3)

_BINCOUNT_BATCH_SIZE = 1 << 17  # np.bincount copies its input to int64


class NBTreeTrainingData(NamedTuple):
    row_major: RowMajorBins  # the features in their own order, and then the label
    feature_layout: Array  # FEATURE_LAYOUT_DTYPE (feature_count,)
    is_duplicate: Array  # bool (feature_count,): true if another feature represents it in the likelihood tables
    layout: StatisticsLayout
    inverse_mean_class_weight: Array  # float64 (class_count,)
    partition: Array  # uint32 (row_count,): row indices grouped by node, and sorted by fold within each node
    plan: ResamplingPlan
    encoded_rows: Array  # flat, with capacity for an encoded row of maximum width at each offset of `partition`

    @classmethod
    def from_dataset(cls, dataset: BinnedDataset, options: Options, context: ExecutionContext) -> NBTreeTrainingData:
        assert dataset.target
        feature_layout = create_feature_layout(dataset.binnings)
        class_count = len(dataset.target.classes)
        row_count = dataset.row_count
        statistics = dataset.row_statistics
        sample = RowSample.from_all_rows(dataset, context)
        partition = sample.partition
        root_sums = sample.root_sums
        row_major = RowMajorBins.from_features(dataset.binned_features, statistics, feature_layout, context)
        label_batches = np.array_split(statistics.labels[:row_count], row_count // _BINCOUNT_BATCH_SIZE + 1)
        class_counts = sum(np.bincount(labels, minlength=class_count) for labels in label_batches)
        plan = create_resampling_plan(dataset, options, partition, context)
        entry_dtype = np.uint16 if feature_layout["bin_count"].sum() + FIRST_TABLE_ENTRY <= 1 << 16 else np.uint32
        encoded_rows = context.allocate_array(row_count * (len(feature_layout) + FIRST_ENTRY_FIELD + 1), entry_dtype)
        is_duplicate = np.zeros(len(feature_layout), bool)
        if options.max_depth:
            is_duplicate = find_duplicate_features(dataset, feature_layout, context)
        layout = StatisticsLayout.from_target(dataset.target)
        inverse_weight = class_counts / root_sums[0, :class_count]
        return cls(row_major, feature_layout, is_duplicate, layout, inverse_weight, partition, plan, encoded_rows)


@jit_inline
def get_encoded_rows(data: NBTreeTrainingData, node: Record) -> tuple[Array, int]:
    """Return a flat view that starts with the node's encoded rows, and the width of each."""
    max_width = len(data.feature_layout) + FIRST_ENTRY_FIELD + 1
    return data.encoded_rows[node.start * max_width :], node.table_count + FIRST_ENTRY_FIELD + 1
