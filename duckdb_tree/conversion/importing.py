"""From the content of an XGBoost or LightGBM model file to a Model."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from duckdb_tree.conversion.foreign_categories import CategoriesArgument, choose_category_values
from duckdb_tree.conversion.foreign_model import ForeignModel, require_valid
from duckdb_tree.conversion.foreign_trees import convert_trees
from duckdb_tree.conversion.lightgbm_text import read_lightgbm_model
from duckdb_tree.conversion.xgboost_json import read_xgboost_model
from duckdb_tree.data.casts import canonicalize_label
from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.errors import Argument, TreeError, format_list
from duckdb_tree.model.conditions import format_conditions
from duckdb_tree.model.model import Model
from duckdb_tree.model.raw_scores import RawScores

_SAVE_HINT = "write it with XGBoost's save_model('model.json') or LightGBM's save_model('model.txt')"
_OTHER_FORMATS = {
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\{[LiUIl#]": "in XGBoost's UBJSON format",
    rb"\x1f\x8b": "gzipped",
}
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def import_model(
    content: bytes,
    *,
    labels: Sequence[str | None] | None = None,
    label_type: str = "INTEGER",
    target: str = "target",
    features: Sequence[str] | None = None,
    categorical: Sequence[str] | None = None,
    missing: float | None = None,
    categories: CategoriesArgument = None,
    rounds: str | None = None,
) -> Model:
    """`labels` are the text forms of values of the SQL type `label_type`. `features` replaces the file's names."""
    try:
        with np.errstate(all="ignore"):  # the numbers that matter are validated afterwards
            foreign_model = _read_foreign_model(content, categorical, missing, rounds)
            names = _choose_feature_names(foreign_model.feature_names, features)
            category_values = choose_category_values(foreign_model, names, categories)
            foreign_model = replace(foreign_model, category_values=category_values)
            class_count = _count_classes(foreign_model, has_labels=labels is not None)
            columns, category_texts, nodes = convert_trees(foreign_model, names, class_count)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise TreeError(f"the file is truncated or corrupt: {detail[:200]}", _SAVE_HINT) from None
    if class_count and foreign_model.saved_labels:
        labels, label_type = _apply_saved_labels(foreign_model.saved_labels, labels, label_type)
    sql_type = Column.from_description(target, label_type).sql_type if class_count else "DOUBLE"
    target_column = Column(target, sql_type, is_categorical=bool(class_count))
    info: dict[str, Any] = {
        "options": foreign_model.loss_options,
        "rows_skipped": 0,
        "skipped_columns": {},
        "imported_from": {"library": foreign_model.library, "objective": foreign_model.objective},
        "zero_as_missing": [names[feature] for feature in sorted(foreign_model.zero_as_missing_features)],
    }
    if foreign_model.missing_value is not None:
        info["missing_value"] = foreign_model.missing_value
    return Model(
        kind="boosted",
        target=target_column,
        classes=_choose_classes(labels, target_column, class_count),
        features=columns,
        categories=category_texts,
        nodes=nodes,
        conditions=format_conditions(nodes, columns, category_texts, ()),
        training_info=info,
        output=RawScores(link=foreign_model.link, baseline=tuple(foreign_model.baseline)),
    )


def _read_foreign_model(
    content: bytes, categorical: Sequence[str] | None, missing: float | None, rounds: str | None
) -> ForeignModel:
    if re.match(rb"tree\r?\n", content):
        if missing is not None and not math.isnan(missing):
            reason = t"{Argument('missing')} is {missing}, but a LightGBM file records which values are missing"
            raise TreeError(reason, "omit it")
        if rounds is not None:
            raise TreeError(t"{Argument('rounds')} applies only to XGBoost models", "omit it")
        return read_lightgbm_model(content.decode(), categorical)
    if not re.match(rb'\s*(\{\s*"|\[\s*\{)', content):
        formats = (name for pattern, name in _OTHER_FORMATS.items() if re.match(pattern, content))
        raise TreeError(f"the file is {next(formats, 'neither XGBoost JSON nor LightGBM text')}", _SAVE_HINT)
    if categorical is not None:
        raise TreeError(t"{Argument('categorical')} applies only to LightGBM models", "omit it")
    model = read_xgboost_model(content.decode(), missing, rounds)
    if model.missing_value is not None and abs(model.missing_value) > _MAX_FLOAT32:
        reason = t"the missing value {model.missing_value} is not a finite 32-bit float"
        raise TreeError(reason, t"pass 'nan' as {Argument('missing')}, and apply nullif to the columns")
    return model


def _choose_feature_names(file_names: list[str], features: Sequence[str] | None) -> list[str]:
    require_valid(all(isinstance(name, str) for name in file_names), "a feature name is not text")
    names = list(file_names if features is None else features)
    if len(names) != len(file_names) or len(set(map(fold_case, names))) != len(names):
        reason = f"the model has {len(file_names)} features, but their names are {format_list(names)}"
        raise TreeError(reason, t"pass that many distinct names in {Argument('features')}, in the order of training")
    return names


def _count_classes(model: ForeignModel, has_labels: bool) -> int:
    if model.link == "softmax":
        return len(model.baseline)
    if model.link == "logit" and (has_labels or not model.predicts_rate):
        return 2
    return 0


def _apply_saved_labels(
    saved_labels: list[Any], labels: Sequence[str | None] | None, label_type: str
) -> tuple[Sequence[str | None] | None, str]:
    """Return the labels and their type. Without the argument `labels`, the macro can return only numbers."""
    saved_texts = list(map(str, saved_labels))
    if labels is not None:
        if set(labels) == set(saved_texts) and list(labels) != saved_texts:
            reason = t"{Argument('labels')} has another order than the file's classes, [{format_list(saved_labels)}]"
            raise TreeError(reason, "pass them in the file's order")
        return labels, label_type
    if saved_labels == list(range(len(saved_labels))):
        return None, label_type
    if all(isinstance(label, int) for label in saved_labels):
        return saved_texts, "BIGINT"
    if all(isinstance(label, float) for label in saved_labels):
        return saved_texts, "DOUBLE"
    reason = t"the file's classes are [{format_list(saved_labels)}], and their type must be known before it is read"
    raise TreeError(reason, t"pass them in {Argument('labels')}, in that order")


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
