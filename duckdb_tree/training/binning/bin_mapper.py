"""The binning of all features, fitted from statistics that do not depend on how the rows are partitioned."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_roles import ColumnRoles
from duckdb_tree.data.column_types import Column
from duckdb_tree.features.base import list_sources
from duckdb_tree.limits import MAX_BINS, MAX_INDICATORS
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning import column_checks
from duckdb_tree.training.binning.categorical import fit_categorical_bins
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.binning.numerical import fit_numerical_bins
from duckdb_tree.training.binning.partitioned_store import PartitionedColumnStore, StatisticsSource
from duckdb_tree.training.binning.text_checks import check_text_columns
from duckdb_tree.training.derivation.planning import CategoryCounts, DerivationPlan, plan_derivation

_NO_FEATURES_REASON = "none of its elements is frequent"
MAX_AUTO_PRESORTED_VALUES = 3_000_000  # rows times features, above which algorithm 'auto' uses bins only
_MAX_FEATURE_HISTOGRAM_SIZE = 1 << 23  # one feature's categories times the classes


@dataclass(frozen=True)
class BinMapper:
    roles: ColumnRoles
    # By index in `roles.columns`; skipped features are absent. The indicators of `derivation` follow those indices.
    binnings: dict[int, FeatureBinning]
    class_binning: FeatureBinning | None  # of the target, for classification
    skipped_columns: dict[str, str]  # column name to reason
    derivation: DerivationPlan

    @classmethod
    def fit_bins(
        cls,
        source: StatisticsSource,
        roles: ColumnRoles,
        options: Options,
        context: ExecutionContext,
        *,
        presorts_all: bool = False,
        is_group: bool = False,
        needs_codes: bool = False,
        max_indicator_count: int = MAX_INDICATORS,
    ) -> BinMapper:
        """With `presorts_all`, every numerical feature is presorted, and gets no bins and no check."""
        column_checks.check_row_count(source.row_count, source.skipped_row_count, roles)
        fitter = _ColumnFitter(source, roles, options, presorts_all)
        class_binning = fitter.fit_classes() if roles.target and roles.target.is_categorical else None
        class_count = class_binning.bin_count if class_binning else 1
        max_categories = min(MAX_BINS - 1, _MAX_FEATURE_HISTOGRAM_SIZE // class_count)
        fitter.count_categories(context)
        derivation = plan_derivation(
            source, roles, fitter.category_counts, options, needs_codes, max_indicator_count, context
        )
        features = [index for index in range(len(roles.features)) if index not in derivation.unused_indices]
        fit_feature = partial(fitter.fit_feature, max_categories=max_categories, derivation=derivation)
        results = context.parallel_map(fit_feature, features, source.row_count * len(features))

        categories = {fitter.columns[index]: fitter.categories[index] for index in sorted(fitter.categories)}
        check_text_columns(categories, roles.target, options)
        if class_binning and not is_group:  # a group's table has passed these checks as a whole
            _check_classes(class_binning, source.row_count, options)
        binnings = {}
        skip_reasons = dict.fromkeys(derivation.unused_indices, _NO_FEATURES_REASON)
        for index, result in zip(features, results, strict=True):
            if isinstance(result, FeatureBinning):
                binnings[index] = result
            else:
                skip_reasons[index] = result
        indicators = [binning for group in derivation.indicators.values() for binning in group.binnings]
        binnings.update(enumerate(indicators, start=len(roles.columns)))
        used_columns = [binning.column for binning in binnings.values()]
        used_columns += [coded.column for _, coded in derivation.coded_columns]
        skipped = _describe_skipped_sources(roles, skip_reasons, used_columns)
        return cls(roles, binnings, class_binning, roles.skipped_columns | skipped, derivation)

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
            binning = binnings[index]
            if not binning:
                bins[index] = 0
            elif not binning.is_presorted and column_indices[index] < len(self.roles.columns):
                store.bin_column(column_indices[index], binning, bins[index])

        context.parallel_map(transform_column, range(len(binnings)), bins.size)
        first_indicator = sum(index < len(self.roles.columns) for index in self.binnings)
        for column_index, indicators in self.derivation.indicators.items():
            out = bins[first_indicator : first_indicator + len(indicators.binnings)]
            indicators.bin_rows(store, column_index, out, context)
            first_indicator += len(out)
        return bins[:-1], presorted_values, bins[-1]

    def encode_rows(self, store: PartitionedColumnStore, context: ExecutionContext) -> Array:
        """Return `codes` of the dataset."""
        coded_columns = self.derivation.coded_columns
        codes = context.allocate_array((len(coded_columns), store.row_count), np.int32)

        def encode_column(position: int) -> None:
            index, coded = coded_columns[position]
            store.encode_column(index, self.roles.features[index].is_categorical, coded.values, codes[position])

        context.parallel_map(encode_column, range(len(codes)), 10 * codes.size)
        return codes


class _ColumnFitter:
    """Fits the bins of one column at a time, from any thread."""

    def __init__(self, source: StatisticsSource, roles: ColumnRoles, options: Options, presorts_all: bool) -> None:
        self.columns = roles.columns
        self.categories: dict[int, pa.Array] = {}  # the distinct values of each fitted column, by its index
        self.category_counts: dict[int, CategoryCounts] = {}  # of the categorical features
        self._source = source
        self._feature_count = len(roles.features)
        self._target_index = roles.target_index
        self._max_bins = options.max_bins
        self._may_skip_identifiers = options.features is None
        self._presorts_all = presorts_all
        self._statistics = source.get_column_statistics()

    def fit_classes(self) -> FeatureBinning:
        index = self._target_index
        values, row_counts = self._source.count_categories(index)
        self.categories[index] = values.filter(row_counts > 0)
        return fit_categorical_bins(self.columns[index], self._statistics[index], values, row_counts, None)

    def count_categories(self, context: ExecutionContext) -> None:
        indices = [index for index in range(self._feature_count) if self.columns[index].is_categorical]
        counts = context.parallel_map(self._source.count_categories, indices, self._source.row_count * len(indices))
        self.category_counts = dict(zip(indices, counts, strict=True))

    def fit_feature(self, index: int, max_categories: int, derivation: DerivationPlan) -> FeatureBinning | str:
        """Return the feature's binning, or the reason to skip it."""
        if self.columns[index].is_categorical:
            return self._fit_categorical_feature(index, max_categories, derivation.storable_masks.get(index, True))
        return self._fit_numerical_feature(index)

    def _fit_categorical_feature(
        self, index: int, max_categories: int, is_storable: Array | bool
    ) -> FeatureBinning | str:
        column = self.columns[index]
        values, row_counts = self.category_counts[index]
        if self._may_skip_identifiers and column_checks.is_categorical_identifier(column, row_counts):
            return column_checks.IDENTIFIER_REASON
        self.categories[index] = values
        binning = fit_categorical_bins(column, self._statistics[index], values, row_counts, max_categories, is_storable)
        if binning.has_infrequent and binning.bin_count == 1:
            return column_checks.IDENTIFIER_REASON
        return binning

    def _fit_numerical_feature(self, index: int) -> FeatureBinning | str:
        column = self.columns[index]
        statistics = self._statistics[index]
        if self._presorts_all:
            return FeatureBinning(
                column=column,
                has_nan=statistics["nan_count"] > 0,
                row_counts=np.empty(0, np.int64),
                missing_count=statistics["missing_count"],
                is_presorted=True,
            )
        row_count = self._source.row_count
        sample_values = partial(self._source.sample_values, index)
        if self._may_skip_identifiers and column_checks.is_row_number(column, statistics, row_count, sample_values):
            return column_checks.ROW_NUMBER_REASON
        count_values = partial(self._source.count_values, index)
        return fit_numerical_bins(column, statistics, row_count, self._max_bins, count_values)


def _describe_skipped_sources(
    roles: ColumnRoles, reason_by_index: dict[int, str], used_columns: list[Column]
) -> dict[str, str]:
    """A column of the source is skipped if none of its features is used."""
    if not reason_by_index:
        return {}
    used_names = {source.name for column in used_columns for source in list_sources(column)}
    reasons: dict[str, str] = {}
    for index, reason in sorted(reason_by_index.items()):
        name = list_sources(roles.features[index])[0].name
        if name not in used_names:
            reasons.setdefault(name, reason)
    return reasons


def _check_classes(binning: FeatureBinning, row_count: int, options: Options) -> None:
    column_checks.check_classes_repeat(binning.column, len(binning.categories), row_count)
    column_checks.check_class_count(binning.column, len(binning.categories), options)
    column_checks.check_count_target(binning.column, binning.categories, binning.row_counts.tolist(), options)
