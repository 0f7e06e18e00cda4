"""The target and the row weights as integers, which histograms sum exactly and in any order."""

from dataclasses import dataclass
from typing import NamedTuple

from duckdb_tree.data.column_types import Column
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel, to_int64, to_uint64

VALUE_BITS = 40  # of a regression target, so that the sums of small nodes are exact as doubles


@dataclass(frozen=True)
class Target:
    """The layout of a node's statistics, and the scales that convert them back to weights and means.

    The statistics are, in order: one for each class, or the sum of the values for regression; the weight, only if
    `is_weighted`; and the row count.
    """

    column: Column
    classes: list[str]  # empty for regression
    is_weighted: bool = False
    weight_scale: float = 1.0  # the real weight of one quantized unit
    max_weight: int = 1  # of a row, in quantized units
    offset: float = 0.0  # with `scale`, for regression: mean = offset + scale × sum / weight
    scale: float = 1.0
    value_range: float = 1.0  # a power of two above the distance between any two values

    @property
    def is_regression(self) -> bool:
        return not self.classes

    @property
    def target_count(self) -> int:
        """The number of leading statistics that describe the target."""
        return max(len(self.classes), 1)

    @property
    def weight_index(self) -> int:
        """Equals `row_count_index` if the rows are unweighted."""
        return self.target_count

    @property
    def row_count_index(self) -> int:
        return self.target_count + self.is_weighted

    @property
    def statistic_count(self) -> int:
        return self.row_count_index + 1

    @property
    def quantized_count(self) -> int:
        """The number of columns of `RowStatistics.quantized_values`."""
        return 2 if self.is_weighted else int(self.is_regression)

    @property
    def has_quantized_values(self) -> bool:
        return self.is_weighted or self.is_regression


class RowStatistics(NamedTuple):
    """The terms that each row adds to a node's statistics.

    Without quantized values, a row adds 1 to its class. Otherwise it adds the first of them to its class (or to the
    sum), the second, if any, to the weight, and 1 to the row count.
    """

    labels: Array  # class indices, or zeros for regression; dtype and padding as in `BinnedDataset.binned_features`
    quantized_values: Array  # int64 (row_count, target.quantized_count)
    target_values: Array  # float64 (row_count,) for regression, else empty

    @property
    def row_count(self) -> int:
        return len(self.quantized_values)

    @property
    def has_quantized_values(self) -> bool:
        return has_quantized_values(self.quantized_values)


# Kernels read the layout through these functions, from the row stride that they already hold in a register.


@jit_inline
def has_quantized_values(quantized_values: Array) -> bool:
    return quantized_values.shape[1] != 0


@jit_inline
def has_row_weights(quantized_values: Array) -> bool:
    return quantized_values.shape[1] > 1


@jit_inline
def get_row_weight(quantized_values: Array, row: int) -> int:
    return quantized_values[row, 1] if has_row_weights(quantized_values) else 1


@jit_inline
def count_row_terms(quantized_values: Array) -> int:
    return quantized_values.shape[1] + 1


@jit_inline
def get_row_term(quantized_values: Array, row: int, label: int, term: int, stored_count: int) -> tuple[int, int]:
    """Return the statistic index and the increment of one of a row's terms, in a histogram of `stored_count` rows."""
    quantized_count = quantized_values.shape[1]
    statistic = to_int64(label) if term == 0 else stored_count - 1 - quantized_count + term
    return statistic, quantized_values[row, term] if term < quantized_count else 1


@jit_inline
def accumulate_row(quantized_values: Array, row: int, label: int, histogram: Array, bin_index: int) -> None:
    """Add the terms of `row` to `histogram[:, bin_index]`. Unweighted classification takes a fast path."""
    if not has_quantized_values(quantized_values):
        histogram[to_uint64(label), to_uint64(bin_index)] += 1
        return
    for term in range(count_row_terms(quantized_values)):
        statistic, increment = get_row_term(quantized_values, row, label, term, len(histogram))
        histogram[to_uint64(statistic), to_uint64(bin_index)] += increment


@jit_kernel
def accumulate_node_sums(row_statistics: RowStatistics, rows: Array, node_sums: Array) -> None:
    """Add the terms of the row indices `rows` to int64 (statistic_count,) `node_sums`."""
    labels = row_statistics.labels
    quantized_values = row_statistics.quantized_values
    for row in rows:
        for term in range(max(quantized_values.shape[1], 1)):  # all but the row count
            statistic, increment = get_row_term(quantized_values, row, labels[row], term, len(node_sums))
            node_sums[statistic] += increment
    node_sums[-1] += len(rows)
