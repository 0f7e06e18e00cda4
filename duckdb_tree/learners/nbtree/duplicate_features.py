"""Features that partition the rows identically, such as a code and its name. Naive Bayes would count them twice."""

import numpy as np

from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.hashing import combine_hash
from duckdb_tree.runtime.jit import Array, jit_kernel
from duckdb_tree.training.dataset import BinnedDataset

_MIN_ROWS_PER_BIN = 10  # with fewer, two features can match merely because their values rarely repeat


def find_duplicate_features(dataset: BinnedDataset, feature_layout: Array, context: ExecutionContext) -> Array:
    """Return a bool (feature_count,) mask of all but one of each set of duplicates.

    The one retained is categorical if any is, since the discretization of a numerical feature loses information.
    """
    bin_counts = feature_layout["bin_count"]
    row_count = dataset.row_count
    is_candidate = (np.bincount(bin_counts)[bin_counts] > 1) & (bin_counts * _MIN_ROWS_PER_BIN <= row_count)
    is_candidate &= feature_layout["infrequent_bin"] < 0
    features = sorted(is_candidate.nonzero()[0].tolist(), key=lambda index: not feature_layout["category_count"][index])

    def hash_feature(feature: int) -> int:
        bins = dataset.binned_features[feature, :row_count]
        first_row_by_bin = np.full(bin_counts[feature], -1)
        return _hash_row_groups(bins, feature_layout["missing_bin"][feature], first_row_by_bin)

    hashes = context.parallel_map(hash_feature, features, row_count * len(features))
    is_candidate[np.array(features, np.int64)[np.unique(hashes, return_index=True)[1]]] = False
    return is_candidate


@jit_kernel
def _hash_row_groups(bins: Array, missing_bin: int, first_row_by_bin: Array) -> int:
    """Each bin is identified by its first row, so the hash is invariant under a permutation of the bin indices."""
    digest = 0
    for row in range(len(bins)):
        bin_index = bins[row]
        if first_row_by_bin[bin_index] < 0 and bin_index != missing_bin:
            first_row_by_bin[bin_index] = row
        digest += combine_hash(row << 32, first_row_by_bin[bin_index])
    return digest
