"""The parameters of naive Bayes leaves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_types import Column
from duckdb_tree.runtime.jit import Array


@dataclass(frozen=True, kw_only=True)
class NaiveBayesLeaves:
    """The leaves that predict with naive Bayes. Each has a likelihood table for some of the features.

    A table has an entry for each of its categories, or for each of its bins: one up to and including each threshold,
    and one above the last. Tables are stored in the order of their leaves, and so are their entries.
    """

    nodes: Array  # int64 (leaf_count,): node indices, ascending
    log_priors: Array  # float64 (leaf_count, class_count)
    table_counts: Array  # int64 (leaf_count,)
    feature: Array  # int64 (table_count,): index into `Model.features`
    entry_counts: Array  # int64 (table_count,): at least 1
    thresholds: Array  # float64: of the numerical features' tables, `entry_count - 1` for each
    categories: pa.StringArray  # of the categorical features' tables, `entry_count` for each
    log_likelihoods: Array  # float64 (entry_count, class_count)

    def is_categorical(self, features: Sequence[Column]) -> Array:
        """Return a bool (table_count,) mask."""
        return np.array([column.is_categorical for column in features], bool)[self.feature]

    def temper_likelihoods(self, exponents: Array) -> NaiveBayesLeaves:
        """Raise each leaf's likelihoods to its power in float64 (leaf_count,) `exponents`."""
        entry_exponents = exponents.repeat(self.table_counts).repeat(self.entry_counts)
        return replace(self, log_likelihoods=self.log_likelihoods * entry_exponents[:, None])
