"""Assignment of a source's columns to the roles of feature, target, weight and auxiliary column."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from duckdb_tree.data.column_matching import find_column_indices
from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.errors import TreeError, suggest_name
from duckdb_tree.limits import MAX_COLUMNS
from duckdb_tree.options import Options

# The roles of the auxiliary columns, which are numbers that training reads beside the features.
FOLD = "fold"  # a hash of the column in fold_by
ORDER = "order"  # a copy of the column in order_by
EXPOSURE = "exposure"
# The macro __tree_add_fold_columns adds these to the source.
FOLD_COLUMN = Column("__tree_fold", "DOUBLE")
ORDER_COLUMN_NAME = "__tree_order"


@dataclass(frozen=True)
class ColumnRoles:
    features: list[Column]
    auxiliary_columns: dict[str, Column]  # by role
    target: Column | None  # categorical, unless the task is regression
    weight: Column | None
    skipped_columns: dict[str, str]  # column name to reason

    @property
    def columns(self) -> list[Column]:
        """All columns that are read. A row is skipped unless it has values in the last `required_count` of them."""
        return [*self.features, *self.auxiliary_columns.values(), *filter(None, (self.target, self.weight))]

    @property
    def exposure(self) -> Column | None:
        return self.auxiliary_columns.get(EXPOSURE)

    @property
    def required_count(self) -> int:
        return bool(self.target) + bool(self.weight)

    @property
    def numerical_indices(self) -> list[int]:
        return [index for index, column in enumerate(self.features) if not column.is_categorical]

    @property
    def auxiliary_indices(self) -> list[int]:
        return list(range(len(self.features), self.target_index))

    @property
    def target_index(self) -> int:
        return len(self.features) + len(self.auxiliary_columns)


def _keep_usable_column(column: Column, options: Options) -> list[Column]:
    return [] if column.type_category is TypeCategory.OTHER else [column]


def assign_column_roles(
    source_columns: Sequence[Column],
    target_name: str | None,
    options: Options,
    expand_column: Callable[[Column, Options], list[Column]] = _keep_usable_column,
) -> ColumnRoles:
    """`expand_column` returns the features that a column of the source stands for."""

    def find_columns(names: Sequence[str], role: str) -> list[Column]:
        columns = []
        for name, index in zip(names, find_column_indices(names, source_columns) if names else [], strict=True):
            if index is None:
                hint = suggest_name(name, [column.name for column in source_columns])
                if any(column.name in ("column1", "column01") for column in source_columns):
                    hint = f"some columns are unnamed, so check the CSV settings skip and header; {hint}"
                raise TreeError(f"the source has no column {name!r} ({role})", hint)
            columns.append(source_columns[index])
        return columns

    target = None if target_name is None else find_columns([target_name], "the target")[0]
    excluded = set(find_columns(options.exclude, "in exclude"))
    categorical = set(find_columns(options.categorical, "in categorical"))
    requested = set(find_columns(options.features or (), "in features"))
    if target in requested:
        raise TreeError(f"the target {target_name!r} cannot also be a feature", "remove it from features")

    def find_number_column(name: str, role: str) -> Column:
        [column] = find_columns([name], role)
        if column.type_category is not TypeCategory.NUMBER:
            raise TreeError(f"{role} {column.name!r} is {column.sql_type}", "cast it to a number")
        if column == target or column in requested:
            raise TreeError(f"{role} {column.name!r} cannot also be the target or a feature", "pass a copy of it")
        return column

    weight = None if options.weight is None else find_number_column(options.weight, "the weight")
    exposure = None if options.exposure is None else find_number_column(options.exposure, "the exposure")
    if exposure and exposure == weight:
        reason = f"the exposure {exposure.name!r} cannot also be the weight"
        raise TreeError(reason, "omit weight, since a row already counts in proportion to its exposure")
    fold_by = None if options.fold_by is None else find_columns([options.fold_by], "in fold_by")[0]
    order_by = None if options.order_by is None else find_columns([options.order_by], "in order_by")[0]
    if order_by and (order_by.is_categorical or order_by.type_category is TypeCategory.OTHER):
        raise TreeError(f"order_by {order_by.name!r} is {order_by.sql_type}", "cast it to a number, a date or a time")
    auxiliary_columns = {}
    if fold_by:
        auxiliary_columns[FOLD] = FOLD_COLUMN
    if order_by:
        auxiliary_columns[ORDER] = replace(order_by, name=ORDER_COLUMN_NAME)
    if exposure:
        auxiliary_columns[EXPOSURE] = exposure
    excluded |= {column for column in (weight, fold_by, exposure) if column and column not in requested}

    features = []
    skipped_columns = {}
    for column in source_columns:
        if column == target or column in excluded or (options.features is not None and column not in requested):
            continue
        own_features = expand_column(replace(column, is_categorical=True) if column in categorical else column, options)
        if own_features:
            features += own_features
        elif column in requested:
            raise _create_type_error(column)
        else:
            skipped_columns[column.name] = f"its type is {column.sql_type}"
    features = list(
        {feature.name: feature for feature in features}.values()
    )  # a column may be named like a derived one
    if len(features) > MAX_COLUMNS:
        reason = f"there are {len(features):,} features, over the limit of {MAX_COLUMNS:,}"
        raise TreeError(reason, "select a subset with features")
    if not features:
        raise TreeError("no usable column is left as a feature", "check the source, features and exclude")
    if target:
        target = _resolve_target(target, options.task or ("classification" if target in categorical else None))
        if options.class_weight and not target.is_categorical:
            raise TreeError("class_weight does not apply to regression", "omit it, or name a column in weight")
    return ColumnRoles(features, auxiliary_columns, target, weight, skipped_columns)


def _resolve_target(column: Column, task: str | None) -> Column:
    """Mark the target as categorical or not. Without a `task`, a number of a non-integer type means regression."""
    if column.type_category is TypeCategory.OTHER:
        raise _create_type_error(column)
    is_number = column.type_category is TypeCategory.NUMBER
    if task == "regression" and not is_number:
        reason = f"the target {column.name!r} is {column.sql_type}, but regression needs a number"
        raise TreeError(reason, "cast it to a number")
    is_regression = task == "regression" if task else is_number and not column.is_integer
    return replace(column, is_categorical=not is_regression)


def _create_type_error(column: Column) -> TreeError:
    reason = f"column {column.name!r} is {column.sql_type}, which trees cannot use"
    return TreeError(reason, "cast it to a number, a date or text")
