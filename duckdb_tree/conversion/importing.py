"""From the content of an XGBoost or LightGBM model file to a Model."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.conversion.foreign_model import ForeignModel, ForeignTree, UnsupportedModelError, require_valid
from duckdb_tree.conversion.lightgbm_text import read_lightgbm_model
from duckdb_tree.conversion.xgboost_json import read_xgboost_model
from duckdb_tree.data.casts import canonicalize_label, format_values
from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.errors import Argument, TreeError, format_list
from duckdb_tree.model.boosting import Boosting, create_boosted_tree
from duckdb_tree.model.conditions import format_conditions
from duckdb_tree.model.model import Model
from duckdb_tree.model.tree import CATEGORICAL, IS_MISSING, LEAF, THRESHOLD, Tree
from duckdb_tree.runtime.arrays import create_list_array
from duckdb_tree.runtime.jit import Array

_SAVE_HINT = "write it with XGBoost's save_model('model.json') or LightGBM's save_model('model.txt')"
_OTHER_FORMATS = {
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\{[LiUIl#]": "in XGBoost's UBJSON format",
    rb"\x1f\x8b": "gzipped",
}
_SQL_TYPE_BY_PYTHON_TYPE = {str: "VARCHAR", int: "BIGINT", float: "DOUBLE", bool: "BOOLEAN"}


def import_model(
    content: bytes,
    *,
    labels: Sequence[str | None] | None = None,
    label_type: str = "INTEGER",
    target: str = "target",
    features: Sequence[str] | None = None,
    categorical: Sequence[str] | None = None,
) -> Model:
    """`labels` are the text forms of values of the SQL type `label_type`. `features` replaces the file's names."""
    try:
        with np.errstate(all="ignore"):  # the numbers that matter are validated afterwards
            foreign_model = _read_foreign_model(content, categorical)
            names = _choose_feature_names(foreign_model.feature_names, features)
            columns, categories, nodes = _convert_trees(foreign_model, names)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise TreeError(f"the file is truncated or corrupt: {detail[:200]}", _SAVE_HINT) from None
    class_count = {"logit": 2, "softmax": len(foreign_model.baseline)}.get(foreign_model.link, 0)
    sql_type = Column.from_description(target, label_type).sql_type if class_count else "DOUBLE"
    target_column = Column(target, sql_type, is_categorical=bool(class_count))
    info = {
        "options": {},
        "rows_skipped": 0,
        "skipped_columns": {},
        "imported_from": {"library": foreign_model.library, "objective": foreign_model.objective},
        "zero_as_missing": [names[feature] for feature in sorted(foreign_model.zero_as_missing_features)],
    }
    return Model(
        kind="boosted",
        target=target_column,
        classes=_choose_classes(labels, target_column, class_count),
        features=columns,
        categories=categories,
        nodes=nodes,
        conditions=format_conditions(nodes, columns, categories, ()),
        training_info=info,
        boosting=Boosting(link=foreign_model.link, baseline=tuple(foreign_model.baseline)),
    )


def _read_foreign_model(content: bytes, categorical: Sequence[str] | None) -> ForeignModel:
    if re.match(rb"tree\r?\n", content):
        return read_lightgbm_model(content.decode(), categorical)
    if not re.match(rb'\s*(\{\s*"|\[\s*\{)', content):
        formats = (name for pattern, name in _OTHER_FORMATS.items() if re.match(pattern, content))
        raise TreeError(f"the file is {next(formats, 'neither XGBoost JSON nor LightGBM text')}", _SAVE_HINT)
    if categorical is not None:
        raise TreeError(t"{Argument('categorical')} applies only to LightGBM models", "omit it")
    return read_xgboost_model(content.decode())


def _choose_feature_names(file_names: list[str], features: Sequence[str] | None) -> list[str]:
    require_valid(all(isinstance(name, str) for name in file_names), "a feature name is not text")
    names = list(file_names if features is None else features)
    if len(names) != len(file_names) or len(set(map(fold_case, names))) != len(names):
        reason = f"the model has {len(file_names)} features, but their names are {format_list(names)}"
        raise TreeError(reason, t"pass that many distinct names in {Argument('features')}, in the order of training")
    return names


def _choose_classes(labels: Sequence[str | None] | None, target: Column, class_count: int) -> list[str]:
    if labels is None:
        return list(map(str, range(class_count)))
    if not class_count:
        raise TreeError(t"{Argument('labels')} is {list(labels)}, but the model is for regression", "omit it")
    if target.type_category is TypeCategory.OTHER:
        raise TreeError(t"{Argument('labels')} has the type {target.sql_type}[]", "pass a list of texts or numbers")
    classes = [
        text for label in labels if label is not None and (text := canonicalize_label(label, target)) is not None
    ]
    if not len(labels) == len(set(classes)) == class_count:
        reason = t"{Argument('labels')} is [{format_list(labels)}], but the model has {class_count} classes"
        raise TreeError(reason, "pass that many distinct labels, without NULL, in the order of the library's classes")
    return classes


def _convert_trees(model: ForeignModel, names: list[str]) -> tuple[list[Column], list[list[str]], Tree]:
    """Return `Model.features`, `Model.categories` and `Model.nodes`."""
    if not model.trees:
        raise TreeError("the model has no trees", "train it for at least one round")
    for tree in model.trees:
        arrays = tree.children, tree.feature, tree.threshold, tree.missing_goes_first, tree.value, tree.cover
        require_valid(len(set(map(len, arrays))) == 1, "a tree's arrays differ in length")
        require_valid(tree.score_index in range(len(model.baseline)), "a tree belongs to no class")
        _convert_code_comparisons(tree, model.category_values)
    trees, parents, depths = zip(*(tree.sort_nodes() for tree in model.trees), strict=True)
    roots = np.cumsum([0, *map(len, parents[:-1])]).tolist()
    parent = np.concatenate([np.where(item < 0, -1, item + root) for item, root in zip(parents, roots, strict=True)])
    children, feature, threshold, missing_goes_first, value, cover = (
        np.concatenate([getattr(tree, name) for tree in trees])
        for name in ("children", "feature", "threshold", "missing_goes_first", "value", "cover")
    )
    codes_by_split = {
        root + node: codes
        for root, tree in zip(roots, trees, strict=True)
        for node, codes in tree.category_codes.items()
    }

    is_leaf = children[:, 0] == -1
    split_kind = np.select([is_leaf, np.isposinf(threshold) & ~missing_goes_first], [LEAF, IS_MISSING], THRESHOLD)
    split_kind[list(codes_by_split)] = CATEGORICAL
    require_valid(np.isin(feature[~is_leaf], np.arange(len(names))).all(), "a split has an unknown feature")
    require_valid(not np.isnan(threshold[split_kind == THRESHOLD]).any(), "a threshold is NaN")
    require_valid(np.isfinite(model.baseline).all(), "the base score is out of range")
    require_valid((cover[is_leaf] >= 0).all(), "a leaf has a negative cover")
    if mixed := np.intersect1d(feature[split_kind == CATEGORICAL], feature[split_kind == THRESHOLD]).tolist():
        name = names[mixed[0]]
        raise UnsupportedModelError(f"numerical and categorical splits on {name!r}", "train it with one kind")

    first_children, last_children = (parent >= 0).nonzero()[0].reshape(-1, 2).T
    takes_missing, list_lengths = np.zeros(len(parent), bool), np.full(len(parent), -1)
    takes_missing[np.where(missing_goes_first[~is_leaf], first_children, last_children)] = True
    list_lengths[first_children[split_kind[~is_leaf] == CATEGORICAL]] = list(map(len, codes_by_split.values()))
    codes = np.concatenate([np.empty(0, np.int64), *codes_by_split.values()])
    code_features = feature[parent].repeat(list_lengths.clip(0))
    columns, categories = [Column(name, "DOUBLE") for name in names], [list[str]() for _ in names]
    for index in {*model.category_values, *feature[split_kind == CATEGORICAL].tolist()}:
        is_selected = code_features == index
        distinct_codes, codes[is_selected] = np.unique(codes[is_selected], return_inverse=True)
        category_values = model.category_values.get(index)
        columns[index], categories[index] = _decode_categories(names[index], distinct_codes, category_values)
    nodes = create_boosted_tree(
        parent=parent.astype(np.int32),
        depth=np.concatenate(depths),
        split_kind=split_kind.astype(np.int8),
        feature=np.where(is_leaf, -1, feature).astype(np.int32),
        threshold=np.where(split_kind == THRESHOLD, threshold, np.nan),
        saw_missing=~is_leaf,  # the file does not say, so every condition states where missing values go
        takes_missing=takes_missing,
        categories=create_list_array(pa.array(codes, pa.int32()), list_lengths),
        value=value,
        weight=cover,
        row_count=cover if model.covers_are_row_counts else None,
        tree_classes=np.array([tree.score_index + (model.link == "logit") for tree in trees]),
    )
    is_finite = np.isfinite([nodes.value, nodes.weight, nodes.impurity])
    require_valid(is_finite.all(), "a leaf's value or cover is not finite")
    return columns, categories, nodes


def _convert_code_comparisons(tree: ForeignTree, category_values: dict[int, list[Any]]) -> None:
    """Booleans and ordered categories are compared by their codes. Replace those comparisons with subsets."""
    for node in (np.isin(tree.feature, list(category_values)) & (tree.children[:, 0] != -1)).nonzero()[0].tolist():
        if node not in tree.category_codes:
            goes_first = np.arange(len(category_values[tree.feature.item(node)])) <= tree.threshold[node]
            if tree.missing_goes_first[node]:  # an unseen category has no code, so it must follow missing values
                tree.swap_children(node)
                goes_first = ~goes_first
            tree.category_codes[node] = goes_first.nonzero()[0]


def _decode_categories(name: str, codes: Array, values: list[Any] | None) -> tuple[Column, list[str]]:
    """Return a categorical feature and the texts of `codes`. Without `values`, the codes are the categories."""
    if values is None:
        return Column(name, "BIGINT", True), list(map(str, codes.tolist()))
    require_valid(np.isin(codes, np.arange(len(values))).all(), f"a category of {name!r} has no name")
    sql_types = {_SQL_TYPE_BY_PYTHON_TYPE.get(type(value), "") for value in values} or {"VARCHAR"}
    if len(sql_types) > 1 or "" in sql_types:
        raise UnsupportedModelError(f"categories of mixed or nested types in {name!r}", "train it on their texts")
    column = Column(name, sql_types.pop(), True)
    return column, format_values(pa.array(values).take(codes), column) if len(codes) else []
