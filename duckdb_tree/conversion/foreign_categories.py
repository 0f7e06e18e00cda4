"""From another library's category codes to the values that rows have."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from duckdb_tree.conversion.foreign_model import (
    ForeignModel,
    ForeignTree,
    UnsupportedModelError,
    require_valid,
    require_within_limit,
)
from duckdb_tree.data.casts import format_values
from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import Argument, TreeError, format_list, suggest_name
from duckdb_tree.limits import MAX_IMPORTED_CATEGORIES
from duckdb_tree.runtime.jit import Array

_SQL_TYPE_BY_PYTHON_TYPE = {str: "VARCHAR", int: "BIGINT", float: "DOUBLE", bool: "BOOLEAN"}

# By feature name, the value of each code. With 'codes', rows hold the codes themselves.
type CategoriesArgument = Mapping[str, list[Any]] | Literal["codes"] | None


def choose_category_values(
    model: ForeignModel, names: list[str], categories: CategoriesArgument
) -> dict[int, list[Any]]:
    """Return the file's `category_values`, completed with the caller's."""
    if categories == "codes":
        if recorded := [feature for feature, values in model.category_values.items() if values != [False, True]]:
            reason = t"{Argument('categories')} is 'codes', but the file has the values of {names[recorded[0]]!r}"
            raise TreeError(reason, "omit it")
        return model.category_values
    passed_values = _match_passed_values(model, names, categories) if categories else {}
    if undecoded_names := [names[feature] for feature in sorted(model.undecoded_features - passed_values.keys())]:
        raise TreeError(
            f"the file has the category codes of {format_list(undecoded_names)}, but not their values",
            t"pass each one's values in {Argument('categories')}, in the order of their codes (cat.categories), "
            t"as in {{{undecoded_names[0]!r}: [1, 2, 3]}}, or pass 'codes' if the rows hold the codes",
        )
    return model.category_values | passed_values


def _match_passed_values(
    model: ForeignModel, names: list[str], categories: Mapping[str, list[Any]]
) -> dict[int, list[Any]]:
    feature_by_name = {fold_case(name): feature for feature, name in enumerate(names)}
    max_codes: dict[int, int] = {}
    for tree in model.trees:
        for node, codes in tree.category_codes.items():
            feature = tree.feature.item(node)
            max_codes[feature] = max(max_codes.get(feature, -1), codes.max(initial=-1))
    passed_values = {}
    for name, values in categories.items():
        if fold_case(name) not in feature_by_name:
            raise TreeError(t"{Argument('categories')} has {name!r}, which is not a feature", suggest_name(name, names))
        feature = feature_by_name[fold_case(name)]
        if model.category_values.get(feature, values) != values:
            raise TreeError(t"{Argument('categories')} has other values for {name!r} than the file", "omit them")
        if len(values) <= (max_code := max_codes.get(feature, -1)):
            reason = t"{Argument('categories')} has {len(values)} values for {name!r}, which has the code {max_code}"
            raise TreeError(reason, "pass all the values of training, in the order of their codes")
        passed_values[feature] = values
    return passed_values


def convert_code_comparisons(trees: list[ForeignTree], category_values: dict[int, list[Any]]) -> None:
    """Booleans and ordered categories are compared by their codes. Replace those comparisons with subsets."""
    category_count = sum(len(codes) for tree in trees for codes in tree.category_codes.values())
    require_within_limit(category_count, MAX_IMPORTED_CATEGORIES, "categories in all splits")
    if not category_values:
        return
    for tree in trees:
        for node in tree.find_numerical_splits().tolist():
            values = category_values.get(tree.feature.item(node))
            if values is None:
                continue
            goes_first = np.arange(len(values)) <= tree.threshold[node]
            if tree.missing_goes_first[node]:  # an unseen category has no code, so it must follow missing values
                tree.swap_children(node)
                goes_first = ~goes_first
            tree.category_codes[node] = goes_first.nonzero()[0]
            category_count += len(tree.category_codes[node])
            require_within_limit(category_count, MAX_IMPORTED_CATEGORIES, "or more categories in all splits")


def route_missing_code(trees: list[ForeignTree], category_values: dict[int, list[Any]], missing_value: float) -> None:
    """XGBoost compares codes with its missing value too. Send the code that equals it where missing values go."""
    if not float(missing_value).is_integer() or abs(missing_value) > np.iinfo(np.int32).max:
        return
    code = int(missing_value)
    for tree in trees:
        for node, codes in tree.category_codes.items():
            values = category_values.get(tree.feature.item(node))
            if values is not None and code not in range(len(values)):
                continue
            if tree.missing_goes_first[node]:
                tree.category_codes[node] = np.union1d(codes, [code])
            else:
                tree.category_codes[node] = codes[codes != code]


def decode_categories(name: str, codes: Array, values: list[Any] | None) -> tuple[Column, list[str]]:
    """Return a categorical feature and the texts of `codes`. Without `values`, the codes are the categories."""
    if values is None:
        return Column(name, "BIGINT", True), list(map(str, codes.tolist()))
    require_valid(np.isin(codes, np.arange(len(values))).all(), f"a category of {name!r} has no name")
    sql_types = {_SQL_TYPE_BY_PYTHON_TYPE.get(type(value), "") for value in values} or {"VARCHAR"}
    if len(sql_types) > 1 or "" in sql_types:
        raise UnsupportedModelError(f"categories of mixed or nested types in {name!r}", "train it on their texts")
    column = Column(name, sql_types.pop(), True)
    return column, format_values(pa.array(values).take(codes), column) if len(codes) else []
