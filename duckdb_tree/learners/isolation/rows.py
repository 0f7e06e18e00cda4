"""The training rows as the kernels read them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckdb_tree.runtime.hashing import update_hashes
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.dataset import BinnedDataset

# A category's value is its bin index. A missing value is NaN.
BIN_DTYPE = np.dtype([("min_value", np.float64), ("max_value", np.float64), ("row_count", np.float64)])
FEATURE_DTYPE = np.dtype(
    [
        ("bin_start", np.int64),  # its range of `TrainingRows.bins`, of which the last is the missing-value bin
        ("bin_stop", np.int64),
        ("is_categorical", np.int64),
        ("category_count", np.int64),  # without the bin of infrequent categories, which no split can list
    ]
)


class TrainingRows(NamedTuple):
    """The rows are ordered by their hashes, so that their indices do not depend on the source's order."""

    values: Array  # float64 (feature_count, row_count)
    bin_indices: Array  # uint16 (feature_count, row_count): relative to the feature's `bin_start`
    features: Array  # FEATURE_DTYPE (feature_count,)
    bins: Array  # BIN_DTYPE (global_bin_count,)


def decode_rows(dataset: BinnedDataset, feature_indices: Sequence[int], max_row_count: int) -> TrainingRows:
    """Return some features of at most `max_row_count` rows. Features with merged values must be presorted."""
    presorted_indices = [index for index, binning in enumerate(dataset.binnings) if binning.is_presorted]
    presorted_values = dict(zip(presorted_indices, dataset.presorted_values, strict=True))
    bin_tables = [_describe_bins(dataset.binnings[index]) for index in feature_indices]
    columns = [
        presorted_values[index]
        if index in presorted_values
        else bins["min_value"][dataset.binned_features[index, : dataset.row_count]]
        for index, bins in zip(feature_indices, bin_tables, strict=True)
    ]
    hashes = np.zeros(dataset.row_count, np.int64)
    for column in columns:
        update_hashes(column, hashes)
    row_count = min(dataset.row_count, max_row_count)
    rows = hashes.argsort()[np.arange(row_count) * dataset.row_count // row_count]

    values = np.empty((len(columns), row_count))
    bin_indices = np.empty(values.shape, np.uint16)
    features = np.zeros(len(columns), FEATURE_DTYPE)
    bin_start = 0
    for feature, (index, bins) in enumerate(zip(feature_indices, bin_tables, strict=True)):
        binning = dataset.binnings[index]
        values[feature] = columns[feature][rows]
        if binning.is_presorted:
            bin_indices[feature] = bins["max_value"].searchsorted(values[feature])  # NaN sorts last
        else:
            bin_indices[feature] = dataset.binned_features[index, rows]
        bins["row_count"] = np.bincount(bin_indices[feature], minlength=len(bins))
        features[feature] = bin_start, bin_start + len(bins), binning.column.is_categorical, len(binning.categories)
        bin_start += len(bins)
    return TrainingRows(values, bin_indices, features, np.concatenate([np.empty(0, BIN_DTYPE), *bin_tables]))


def _describe_bins(binning: FeatureBinning) -> Array:
    """Return BIN_DTYPE records without row counts. There is a missing-value bin even if no row is in it."""
    min_values = binning.min_values
    max_values = binning.max_values
    if binning.column.is_categorical:
        min_values = max_values = np.arange(len(binning.categories) + binning.has_infrequent, dtype=np.float64)
    bins = np.empty(len(min_values) + 1, BIN_DTYPE)
    bins["min_value"] = np.append(min_values, np.nan)
    bins["max_value"] = np.append(max_values, np.nan)
    return bins
