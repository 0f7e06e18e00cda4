"""The `info` column: JSON that describes the whole model, stored at each root, or at the first if it is boosted."""

import functools
import json
import math
from collections.abc import Collection
from typing import Any

from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.errors import TreeError
from duckdb_tree.limits import MAX_CLASSES, MAX_COLUMNS, MAX_SMOOTHING
from duckdb_tree.losses.registry import create_loss
from duckdb_tree.model.boosting import REGRESSION_LINKS, UNBOUNDED, Boosting
from duckdb_tree.model.feature_summary import SUMMARY_KEY
from duckdb_tree.model.model import Model
from duckdb_tree.model.node_table.schema import FORMAT_VERSION
from duckdb_tree.model.node_table.validation import InvalidModelError

_HEADER_KEYS = ("format_version", "kind", "model_id", "task", "target", "target_type", "classes", "features")
_BOOSTING_KEYS = ("link", "baseline", "tree_count", "bounds")
_NUMBER = (int, float)
# The JSON types of the keys that are present. A list holds the type of its elements, and a dict those of its keys.
_INFO_TYPES = {
    **dict.fromkeys(("kind", "task", "target", "target_type", "group_by", "group_by_type"), str),
    **dict.fromkeys(("format_version", "rows_used", "rows_skipped", "tree_count"), int),
    "classes": [str],
    "features": [{"name": str, "type": str, "categorical": bool}],
    "options": {"smoothing": _NUMBER},
    "skipped_columns": {},
    "class_counts": [_NUMBER],
    "prior": [_NUMBER],
    "zero_as_missing": [str],
    "csv": {"nullstr": [str], "decimal_separator": str, "thousands": str},
    "stream": {"labels": [[str]], "with_nan": [str]},
}
_get_column = functools.lru_cache(MAX_COLUMNS, typed=True)(Column)  # the infos of a model's groups repeat the features


def create_info(model: Model) -> dict[str, Any]:
    """Return a model's info, with None for the `model_id`."""
    task = "regression" if model.is_regression else "classification"
    features = [{"name": c.name, "type": c.sql_type, "categorical": c.is_categorical} for c in model.features]
    header = FORMAT_VERSION, model.kind, None, task, model.target.name, model.target.sql_type, model.classes, features
    info: dict[str, Any] = dict(zip(_HEADER_KEYS, header, strict=True))
    if boosting := model.boosting:
        baseline = list(map(float, boosting.baseline)) if boosting.link == "softmax" else float(boosting.baseline[0])
        info |= {"link": boosting.link, "baseline": baseline, "tree_count": model.tree_count}
        if boosting.bounds != UNBOUNDED:
            info["bounds"] = boosting.bounds
    return info | model.training_info


def format_root_infos(info: dict[str, Any]) -> tuple[str, str | None]:
    """Return the `info` of the first root, and that of every other.

    The others omit the feature summary, which is most of its size. A boosted model's info grows with its tree count, so
    a copy at each root would take quadratic space.
    """
    if info["kind"] != "forest":
        return json.dumps(info), None
    return json.dumps(info), json.dumps({key: value for key, value in info.items() if key != SUMMARY_KEY})


def read_info(texts: Collection[str]) -> dict[str, Any]:
    """Return the tree_count, and the `Model` fields that the distinct `texts` describe."""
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
    classes = list(info["classes"])
    target = Column(info["target"], info["target_type"], info["task"] == "classification")
    features = [_get_column(feature["name"], feature["type"], feature["categorical"]) for feature in info["features"]]
    tree_count = info["tree_count"] if kind == "boosted" else info["options"]["trees"] if kind == "forest" else 1
    prior = info.get("prior", [0] * max(len(classes), 1))
    class_counts = info.get("class_counts", [0] * len(classes))
    if len(class_counts) != len(classes) or not all(count >= 0 for count in class_counts):
        raise InvalidModelError("its info does not have class_counts for its classes")
    if not (
        kind in ("tree", "forest", "boosted", "nbtree", "stream")
        and info["task"] in ("classification", "regression")
        and type(tree_count) is int
        and tree_count >= 1
        and (kind == "nbtree") == ("utility" in info["options"])
        and (kind == "stream") == ("stream" in info)
        and 0 <= info["options"].get("smoothing", 0) <= MAX_SMOOTHING
        and len(features) <= MAX_COLUMNS
        and len(set(classes)) == len(classes) <= MAX_CLASSES
        and set(info.get("zero_as_missing", ())) <= {column.name for column in features if not column.is_categorical}
        and math.isfinite(info.get("missing_value", 0))
        and bool(classes) == target.is_categorical
        and info["rows_skipped"] >= 0
        and len(prior) == max(len(classes), 1)
        and all(map(math.isfinite, prior))
        and all(isinstance(reason, str) for reason in info["skipped_columns"].values())
        and all(column.type_category is not TypeCategory.OTHER for column in (target, *features))
    ):
        raise ValueError
    if info["options"].get("loss"):
        create_loss(info["options"], len(classes))  # rejects an unknown loss
    return {
        "kind": kind,
        "target": target,
        "classes": classes,
        "features": features,
        "training_info": {key: value for key, value in info.items() if key not in (*_HEADER_KEYS, *_BOOSTING_KEYS)},
        "boosting": _parse_boosting(info, len(classes)) if kind == "boosted" else None,
        "tree_count": tree_count,
    }


def _parse_boosting(info: dict[str, Any], class_count: int) -> Boosting:
    link = info["link"]
    baseline = info["baseline"] if isinstance(info["baseline"], list) else [info["baseline"]]
    links = REGRESSION_LINKS if not class_count else ("logit", "softmax") if class_count == 2 else ("softmax",)
    if link not in links:
        raise InvalidModelError(f"its info has the link {link!r}, which does not apply to {class_count} classes")
    score_count = class_count if link == "softmax" else 1
    if len(baseline) != score_count or not all(map(math.isfinite, baseline)):
        raise InvalidModelError(f"its info does not have a finite baseline of length {score_count}")
    lower, upper = map(float, info.get("bounds", UNBOUNDED))
    if not lower <= upper or ("bounds" in info and (link != "identity" or not math.isfinite(upper - lower))):
        raise InvalidModelError("its info has bounds that are not a finite range of the identity link")
    return Boosting(link=link, baseline=tuple(map(float, baseline)), bounds=(lower, upper))
