"""The binning of all features, fitted from statistics that do not depend on how the rows are partitioned."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.data.column_roles import ColumnRoles
from duckdb_tree.data.column_types import NumericTextError
from duckdb_tree.limits import MAX_BINS
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning import column_checks
from duckdb_tree.training.binning.categorical import fit_categorical_bins
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.binning.numerical import fit_numerical_bins, fit_short_columns
from duckdb_tree.training.binning.partitioned_store import PartitionedColumnStore, StatisticsSource

MAX_AUTO_PRESORTED_VALUES = 3_000_000  # rows times features, above which algorithm 'auto' uses bins only
_MAX_SHORT_CELLS = 1 << 17  # rows times features, up to which one thread bins them all in one step
_MAX_FEATURE_HISTOGRAM_SIZE = 1 << 23  # one feature's categories times the classes


@dataclass(frozen=True)
class BinMapper:
    roles: ColumnRoles
    binnings: dict[int, FeatureBinning]  # by index in `roles.columns`; skipped features are absent
    class_binning: FeatureBinning | None  # of the target, for classification
    skipped_columns: dict[str, str]  # column name to reason

    @classmethod
    def fit_bins(
        cls,
        source: StatisticsSource,
        roles: ColumnRoles,
        options: Options,
        context: ExecutionContext,
        *,
        presorts_all: bool = False,
    ) -> BinMapper:
        """With `presorts_all`, every numerical feature is presorted, and gets no bins and no check."""
        column_checks.check_row_count(source.row_count, source.skipped_row_count, roles)
        columns, statistics, target = roles.columns, source.get_column_statistics(), roles.target
        row_count, declared_names = source.row_count, set(map(fold_case, options.categorical))
        short_binnings = {} if presorts_all else _fit_short_columns(source, roles, statistics, options.max_bins)
        skip_reasons: dict[int, str] = {}
        numeric_text_samples: dict[int, str] = {}

        def fit_column(index: int, max_categories: int | None) -> FeatureBinning | None:
            column = columns[index]
            if not column.is_categorical and presorts_all:
                counts = {
                    "has_nan": statistics[index]["nan_count"] > 0,
                    "missing_count": statistics[index]["missing_count"],
                }
                return FeatureBinning(column=column, row_counts=np.empty(0, np.int64), is_presorted=True, **counts)
            if not column.is_categorical:
                sample_values, may_skip = partial(source.sample_values, index), options.features is None
                if may_skip and column_checks.is_row_number(column, statistics[index], row_count, sample_values):
                    skip_reasons[index] = column_checks.ROW_NUMBER_REASON
                    return None
                if index in short_binnings:
                    return short_binnings[index]
                count_values = partial(source.count_values, index)
                return fit_numerical_bins(column, statistics[index], row_count, options.max_bins, count_values)
            values, row_counts = source.count_categories(index)
            is_declared = fold_case(column.name) in declared_names or (column is target and options.task)
            may_be_numeric = column.sql_type == "VARCHAR" and not is_declared
            if may_be_numeric and (sample := column_checks.find_numeric_text_sample(values)):
                numeric_text_samples[index] = sample
            elif column is target:
                column_checks.check_classes_repeat(column, len(values), row_count)
                column_checks.check_class_count(column, len(values), options)
            binning = fit_categorical_bins(column, statistics[index], values, row_counts, max_categories)
            if binning.has_infrequent and binning.bin_count == 1:
                skip_reasons[index] = column_checks.IDENTIFIER_REASON
                return None
            return binning

        def key_by_name(texts: dict[int, str]) -> dict[str, str]:
            return {columns[index].name: texts[index] for index in sorted(texts)}  # threads finish in any order

        class_binning = fit_column(roles.target_index, None) if target and target.is_categorical else None
        class_count, features = class_binning.bin_count if class_binning else 1, range(len(roles.features))
        max_categories = min(MAX_BINS - 1, _MAX_FEATURE_HISTOGRAM_SIZE // class_count)
        results = context.parallel_map(lambda i: fit_column(i, max_categories), features, row_count * len(features))
        if numeric_text_samples:
            raise NumericTextError(key_by_name(numeric_text_samples))
        binnings = {index: binning for index, binning in enumerate(results) if binning}
        return cls(roles, binnings, class_binning, roles.skipped_columns | key_by_name(skip_reasons))

    def select_presorted_features(self, row_count: int, algorithm: str) -> BinMapper:
        """Return a mapper that marks the features whose bins would hide thresholds that `algorithm` searches."""
        if algorithm == "bitmap":
            return self
        inexact = {index: binning for index, binning in self.binnings.items() if binning.has_merged_values}
        if algorithm == "auto" and row_count * len(inexact) > MAX_AUTO_PRESORTED_VALUES:
            return self
        presorted = {index: replace(binning, is_presorted=True) for index, binning in inexact.items()}
        return replace(self, binnings=self.binnings | presorted)

    def transform_rows(self, store: PartitionedColumnStore, context: ExecutionContext) -> tuple[Array, Array, Array]:
        """Bin rows that were fitted on. Return `binned_features`, `presorted_values` and `labels` of the dataset."""
        column_indices = [*self.binnings, self.roles.target_index]
        binnings = [*self.binnings.values(), self.class_binning]
        dtype = np.uint8 if all(binning.bin_count <= 256 for binning in binnings if binning) else np.uint16
        bins = context.allocate_array((len(binnings), -(-store.row_count // 64) * 64), dtype)
        bins[:, store.row_count :] = 0
        presorted_values = store.read_columns(
            [index for index, binning in self.binnings.items() if binning.is_presorted]
        )

        def transform_column(index: int) -> None:
            if not (binning := binnings[index]):
                bins[index] = 0
            elif not binning.is_presorted:
                store.bin_column(column_indices[index], binning, bins[index])

        context.parallel_map(transform_column, range(len(binnings)), bins.size)
        return bins[:-1], presorted_values, bins[-1]


def _fit_short_columns(
    source: StatisticsSource, roles: ColumnRoles, statistics: Array, max_bins: int
) -> dict[int, FeatureBinning]:
    indices = roles.numerical_indices
    if not isinstance(source, PartitionedColumnStore) or not 0 < source.row_count * len(indices) <= _MAX_SHORT_CELLS:
        return {}
    columns, segments = [roles.features[index] for index in indices], source.segments.take(indices, axis=0)
    binnings = fit_short_columns(columns, statistics.take(indices), segments, max_bins)
    return dict(zip(indices, binnings, strict=True))
