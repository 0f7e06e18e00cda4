"""The `info` column: JSON that describes the whole model, stored at each root, or at the first if it is boosted."""

import functools
import json
import math
import operator
from collections.abc import Collection
from typing import Any

from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.errors import TreeError
from duckdb_tree.limits import MAX_CLASSES, MAX_COLUMNS, MAX_SMOOTHING
from duckdb_tree.losses.registry import create_loss
from duckdb_tree.model.calibration import CALIBRATION_KEY
from duckdb_tree.model.feature_summary import SUMMARY_KEY
from duckdb_tree.model.kinds import KINDS, KindSpec
from duckdb_tree.model.model import Model
from duckdb_tree.model.node_table.derived_features import StoredFeatures, format_features
from duckdb_tree.model.node_table.schema import DIRECTIONS_KEY, FORMAT_VERSION
from duckdb_tree.model.node_table.validation import InvalidModelError

_HEADER_KEYS = ("format_version", "kind", "model_id", "task", "target", "target_type", "classes", "features")
_FIRST_ROOT_KEYS = (SUMMARY_KEY, CALIBRATION_KEY)
_NUMBER = (int, float)
# The JSON types of the keys that are present. A list holds the type of its elements, and a dict those of its keys.
_INFO_TYPES = {
    **dict.fromkeys(("kind", "task", "target", "target_type", "group_by", "group_by_type"), str),
    **dict.fromkeys(("format_version", "rows_used", "rows_skipped", "tree_count"), int),
    "classes": [str],
    "features": [{"name": str, "type": str, "categorical": bool}],
    "options": {"smoothing": _NUMBER, "exposure": str},
    "skipped_columns": {},
    DIRECTIONS_KEY: {},
    "class_counts": [_NUMBER],
    "prior": [_NUMBER],
    "zero_as_missing": [str],
    "sources": [str],
    "csv": {"nullstr": [str], "decimal_separator": str, "thousands": str},
    "stream": {"labels": [[str]], "with_nan": [str]},
}
_get_column = functools.lru_cache(MAX_COLUMNS, typed=True)(Column)  # the infos of a model's groups repeat the features


def create_info(model: Model) -> dict[str, Any]:
    """Return a model's info, with None for the `model_id`."""
    task = "regression" if model.is_regression else "classification"
    features, transforms = format_features(model.features)
    header = {
        "format_version": FORMAT_VERSION,
        "kind": model.kind,
        "model_id": None,
        "task": task,
        "target": model.target.name,
        "target_type": model.target.sql_type,
        "classes": model.classes,
        "features": features,
    }
    if transforms:
        header["transforms"] = transforms
    return header | model.output.format_info(model) | model.training_info


def format_root_infos(info: dict[str, Any]) -> tuple[str, str | None]:
    """Return the `info` of the first root, and that of every other.

    The others omit the feature summary and the calibration, which are most of its size. A boosted model's info
    grows with its tree count, so a copy at each root would take quadratic space.
    """
    if not KINDS[info["kind"]].has_info_at_every_root:
        return json.dumps(info), None
    return json.dumps(info), json.dumps({key: value for key, value in info.items() if key not in _FIRST_ROOT_KEYS})


def read_info(texts: Collection[str]) -> dict[str, Any]:
    """Return the `Model` fields that the distinct `texts` describe, with the tree_count and the stored_features.

    The features are plain columns. If some are derived, `read_features` completes them from stored_features.
    """
    try:
        infos = [json.loads(text) for text in texts]
        versions = {int(info["format_version"]) for info in infos}
        model_ids = {info["model_id"] for info in infos}
    except ValueError, TypeError, KeyError, OverflowError, RecursionError:
        raise InvalidModelError("its info is not the JSON that training wrote") from None
    if not infos:
        raise InvalidModelError("its root, which holds the info, is missing")
    if max(versions) > FORMAT_VERSION:
        reason = f"the model has format version {max(versions)}, which is newer than this release's {FORMAT_VERSION}"
        raise TreeError(reason, "upgrade duckdb-tree")
    if len(model_ids) > 1:
        raise TreeError(f"the table holds {len(model_ids)} models", "select the rows of one")
    try:
        return _parse_info(max(infos, key=len))  # the first root's
    except TypeError, KeyError, AttributeError, ValueError, OverflowError:
        raise InvalidModelError("its info does not describe a model of its kind, with a target and features") from None


def _check_types(value: Any, expected: Any, path: str) -> None:
    """`expected` is a part of _INFO_TYPES, and `path` names `value` in the error."""
    if isinstance(expected, dict) and isinstance(value, dict):
        for key in expected:
            if key in value:
                _check_types(value[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(value, list):
        for element in value:
            _check_types(element, expected[0], path)
    elif type(value) not in (expected if isinstance(expected, tuple) else (expected,)):
        raise InvalidModelError(f"its {path} has a value of the wrong type, {json.dumps(value):.40}")


def _parse_info(info: dict[str, Any]) -> dict[str, Any]:
    _check_types(info, _INFO_TYPES, "info")
    kind = info["kind"]
    kind_spec = KINDS[kind]
    classes = list(info["classes"])
    target = Column(info["target"], info["target_type"], info["task"] == "classification")
    features = [_get_column(feature["name"], feature["type"], feature["categorical"]) for feature in info["features"]]
    tree_count = _get_tree_count(info, kind_spec)
    prior = info.get("prior", [0] * max(len(classes), 1))
    class_counts = info.get("class_counts", [0] * len(classes))
    if len(class_counts) != len(classes) or not all(count >= 0 for count in class_counts):
        raise InvalidModelError("its info does not have class_counts for its classes")
    if not (
        info["task"] in ("classification", "regression")
        and type(tree_count) is int
        and tree_count >= 1
        and kind_spec.splits_for_naive_bayes == ("utility" in info["options"])
        and kind_spec.has_learner_state == ("stream" in info)
        and 0 <= info["options"].get("smoothing", 0) <= MAX_SMOOTHING
        and len(features) <= MAX_COLUMNS
        and len(set(classes)) == len(classes) <= MAX_CLASSES
        and set(info.get("zero_as_missing", ())) <= {column.name for column in features if not column.is_categorical}
        and math.isfinite(info.get("missing_value", 0))
        and ("exposure" not in info["options"] or info.get("link") == "log")
        and bool(classes) == target.is_categorical
        and info["rows_skipped"] >= 0
        and all(direction in (1, -1) for direction in info.get(DIRECTIONS_KEY, {}).values())
        and len(prior) == max(len(classes), 1)
        and all(map(math.isfinite, prior))
        and all(isinstance(reason, str) for reason in info["skipped_columns"].values())
        and all(column.type_category is not TypeCategory.OTHER for column in (target, *features))
    ):
        raise ValueError
    if info["options"].get("loss"):
        create_loss(info["options"], len(classes))  # rejects an unknown loss
    parsed_keys = (*_HEADER_KEYS, "transforms", *kind_spec.output_class.info_keys)
    has_derived_features = any("transform" in feature for feature in info["features"])
    return {
        "kind": kind,
        "target": target,
        "classes": classes,
        "features": features,
        "training_info": {key: value for key, value in info.items() if key not in parsed_keys},
        "output": kind_spec.output_class.parse_info(info),
        "tree_count": tree_count,
        "stored_features": StoredFeatures(info["features"], info["transforms"]) if has_derived_features else None,
    }


def _get_tree_count(info: dict[str, Any], kind_spec: KindSpec) -> Any:
    if not kind_spec.tree_count_path:
        return 1
    return functools.reduce(operator.getitem, kind_spec.tree_count_path, info)
