"""Sums of figures of features by source column."""

from collections.abc import Sequence

import numpy as np

from duckdb_tree.data.column_types import Column
from duckdb_tree.features.base import list_sources
from duckdb_tree.runtime.jit import Array


def sum_by_source(values: Array, features: Sequence[Column], source_names: Sequence[str]) -> Array:
    """Convert float64 (..., feature_count) to (..., source_count). Each column of a pair gets half of its value."""
    if [feature.name for feature in features] == list(source_names):
        return values
    index_by_name = {name: index for index, name in enumerate(source_names)}
    sums = np.zeros((*values.shape[:-1], len(source_names)))
    for feature_index, feature in enumerate(features):
        sources = list_sources(feature)
        for source in sources:
            sums[..., index_by_name[source.name]] += values[..., feature_index] / len(sources)
    return sums
