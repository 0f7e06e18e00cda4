"""The arrays that have an entry for each row of a dataset, and the selection of rows from them."""

from collections.abc import Container
from typing import NamedTuple

from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array


class SourceRows(NamedTuple):
    """Fields of `BinnedDataset` and `RowStatistics`."""

    binned_features: Array
    presorted_values: Array
    auxiliary_values: Array  # float64 (auxiliary_count, row_count)
    codes: Array
    labels: Array
    target_values: Array
    weights: Array

    def take_rows(self, rows: Array, context: ExecutionContext, omitted_features: Container[int] = ()) -> SourceRows:
        """Return a copy of the uint32 `rows`. `omitted_features` must not be presorted."""
        row_count = len(rows)
        columns = [bins for feature, bins in enumerate(self.binned_features) if feature not in omitted_features]
        columns.append(self.labels)
        bins = context.allocate_array((len(columns), -(-row_count // 64) * 64), self.labels.dtype)
        bins[:, row_count:] = 0
        context.parallel_map(
            lambda index: columns[index].take(rows, 0, bins[index, :row_count], "clip"), range(len(columns)), bins.size
        )
        return SourceRows(
            binned_features=bins[:-1],
            presorted_values=take_values(self.presorted_values, rows, context),
            auxiliary_values=take_values(self.auxiliary_values, rows, context),
            codes=take_values(self.codes, rows, context),
            labels=bins[-1],
            target_values=take_values(self.target_values, rows, context),
            weights=take_values(self.weights, rows, context),
        )


def take_values(array: Array, rows: Array, context: ExecutionContext) -> Array:
    """Return `array[..., rows]`. An empty array, which stands for an absent column, stays empty."""
    if not array.shape[-1]:
        return array
    return array.take(rows, -1, context.allocate_array((*array.shape[:-1], len(rows)), array.dtype), "clip")
