"""The latest rows of a table with a time axis, which stand in for the rows after training."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.boosting.time_axis import find_time_axis
from duckdb_tree.options import Options
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.dataset import BinnedDataset, DatasetMetadata

_EARLIER_FRACTION = 0.8  # of the rows
_MIN_ROWS = 50


class LatestPeriod(NamedTuple):
    feature: int
    first_bin: int

    @classmethod
    def from_metadata(cls, metadata: DatasetMetadata, options: Options) -> LatestPeriod | None:
        """Return None if the rows have no order in time, or are too few to divide."""
        time_axis = find_time_axis(metadata.binnings, metadata.source_row_count, options)
        if not time_axis or time_axis.main_feature is None or metadata.row_count < _MIN_ROWS:
            return None
        row_counts = metadata.binnings[time_axis.main_feature].row_counts
        last_earlier_bin = int(np.searchsorted(row_counts.cumsum(), _EARLIER_FRACTION * row_counts.sum()))
        return cls(time_axis.main_feature, min(last_earlier_bin + 1, len(row_counts) - 1))

    def select_rows(self, dataset: BinnedDataset) -> Array:
        """Return bool (row_count,). A row without a time is an earlier one."""
        bins = dataset.binned_features[self.feature, : dataset.row_count]
        return (bins >= self.first_bin) & (bins < len(dataset.binnings[self.feature].max_values))
