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
    # In the order of the names, so that a group's sums do not depend on the other groups' features.
    for feature_index, feature in sorted(enumerate(features), key=lambda item: item[1].name):
        sources = list_sources(feature)
        for source in sources:
            sums[..., index_by_name[source.name]] += values[..., feature_index] / len(sources)
    return sums
