"""Ordinal encoding of a categorical column, in the order of its values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.casts import format_values
from duckdb_tree.data.column_types import Column
from duckdb_tree.runtime.jit import Array, Record
from duckdb_tree.training.binning.feature_binning import FeatureBinning

HIGH_CARDINALITY = 100  # with more categories, one that occurs once is treated as a row identifier


def fit_categorical_bins(
    column: Column,
    statistics: Record,
    values: pa.Array,
    row_counts: Array,
    max_categories: int | None,
    is_storable: Array | bool = True,
) -> FeatureBinning:
    """Keep at most `max_categories` of the distinct `values`, by `row_counts`, and pool the rest as infrequent.

    Those that are not `is_storable` are pooled too.
    """
    category_count = int(np.count_nonzero(row_counts))
    min_rows = 2 if max_categories is not None and category_count > HIGH_CARDINALITY else 1
    candidates = ((row_counts >= min_rows) & is_storable).nonzero()[0]
    sort_keys = values if len(candidates) == len(values) else values.take(candidates)
    if pa.types.is_interval(values.type):
        sort_keys = pa.array(format_values(sort_keys, column), pa.string())
    candidates = candidates[pc.sort_indices(sort_keys).to_numpy()]
    # Ties in the row count go to the lower value, so the result does not depend on which was read first.
    most_frequent = np.argsort(-row_counts[candidates], kind="stable")[:max_categories]
    frequent = candidates[np.sort(most_frequent)]
    frequent_values = values.take(frequent)
    return FeatureBinning(
        column=column,
        has_nan=bool(statistics["nan_count"]),
        row_counts=row_counts[frequent],
        missing_count=int(statistics["missing_count"]),
        categories=format_values(frequent_values, column),
        category_values=frequent_values,
        has_infrequent=len(frequent_values) < category_count,
    )
