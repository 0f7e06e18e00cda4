"""Chooses the derived features of a dataset from its columns' statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from duckdb_tree.data.column_roles import ColumnRoles
from duckdb_tree.data.column_types import Column
from duckdb_tree.features.base import ColumnRange, Feature
from duckdb_tree.features.expansion import may_derive_features
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.partitioned_store import StatisticsSource
from duckdb_tree.training.derivation.coded_columns import (
    CodedColumn,
    create_document_codes,
    find_key_column,
    may_be_key,
)
from duckdb_tree.training.derivation.documents import DocumentColumn, find_document_column, is_joined_list
from duckdb_tree.training.derivation.indicators import Indicators, select_indicators

type CategoryCounts = tuple[pa.Array, Array]


@dataclass(frozen=True)
class DerivationPlan:
    """Each index is that of a column in `ColumnRoles.columns`."""

    unused_indices: frozenset[int] = frozenset()  # of the derived features that get no bins
    storable_masks: dict[int, Array] = field(default_factory=dict)  # of the categories of a text of several words
    indicators: dict[int, Indicators] = field(default_factory=dict)
    coded_columns: list[tuple[int, CodedColumn]] = field(default_factory=list)


def plan_derivation(
    source: StatisticsSource,
    roles: ColumnRoles,
    categories: Mapping[int, CategoryCounts],
    options: Options,
    needs_codes: bool,
    max_indicator_count: int,
    context: ExecutionContext,
) -> DerivationPlan:
    """`categories` has the result of `count_categories` for each categorical feature."""
    if not options.derived_features:
        return DerivationPlan()
    features = roles.features
    statistics = source.get_column_statistics()

    def find_documents(index: int) -> DocumentColumn | None:
        return find_document_column(features[index], *categories[index], context)

    cost = 50 * sum(values.nbytes for values, _ in categories.values())
    results = context.parallel_map(find_documents, list(categories), cost)
    documents_by_index = {index: result for index, result in zip(categories, results, strict=True) if result}
    storable_masks = {
        index: documents.find_storable_texts(*categories[index])
        for index, documents in documents_by_index.items()
        if not is_joined_list(features[index])
    }

    coded_columns: list[tuple[int, CodedColumn | None]] = []
    if needs_codes:
        for index, column in enumerate(features):
            if index in documents_by_index:
                values, row_counts = categories[index]
                texts = values.filter(row_counts > 0)
                coded_columns.append((index, create_document_codes(documents_by_index[index], texts)))
            if may_be_key(column) and may_derive_features(column, options) and not is_joined_list(column):
                values, row_counts = categories[index] if column.is_categorical else source.count_numbers(index)
                row_counts = row_counts * storable_masks.get(index, True)
                coded_columns.append((index, find_key_column(column, values, row_counts, source.row_count)))
    return DerivationPlan(
        unused_indices=find_unused_features(roles.features, statistics[["min_value", "max_value"]].tolist()),
        storable_masks=storable_masks,
        indicators=select_indicators(
            documents_by_index, statistics["missing_count"], source.row_count, max_indicator_count
        ),
        coded_columns=[(index, coded) for index, coded in coded_columns if coded],
    )


def find_unused_features(features: Sequence[Column], bounds: Sequence[Sequence[float]]) -> frozenset[int]:
    """`bounds` has each feature's minimum and maximum."""
    derived = {index: column for index, column in enumerate(features) if isinstance(column, Feature)}
    if not derived:
        return frozenset()
    ranges = {column: ColumnRange(*bounds[index]) for index, column in enumerate(features)}
    return frozenset(
        index
        for index, feature in derived.items()
        if is_joined_list(feature) or not feature.transform.is_informative(feature.part, ranges)
    )
