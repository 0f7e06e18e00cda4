"""Reading the JSON that XGBoost's `save_model` writes."""

import json
from itertools import pairwise
from typing import Any

import numpy as np

from duckdb_tree.conversion.foreign_model import (
    ForeignModel,
    ForeignTree,
    UnsupportedModelError,
    require_supported_size,
    require_valid,
)
from duckdb_tree.errors import TreeError
from duckdb_tree.runtime.jit import Array

_OBJECTIVES_BY_LINK = {
    "identity": (
        *("reg:squarederror", "reg:linear", "reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror"),
        *("reg:quantileerror", "reg:expectileerror", "binary:logitraw", "rank:pairwise", "rank:ndcg", "rank:map"),
    ),
    "log": ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft"),
    "logit": ("binary:logistic", "reg:logistic"),
    "softmax": ("multi:softprob", "multi:softmax"),
}
_LINK_BY_OBJECTIVE = {name: link for link, names in _OBJECTIVES_BY_LINK.items() for name in names}
_MIN_BASE_PROBABILITY = np.float32(1e-6)
_FLOAT_OVERFLOW = 2.0**128  # where the next float32 after the largest would be


def read_xgboost_model(text: str) -> ForeignModel:
    document = json.loads(text)
    if "learner" not in document:
        hint = "write it with save_model, and not with dump_model, whose output lacks the objective or the base score"
        raise TreeError("the file is JSON, but not an XGBoost model", hint)
    learner = document["learner"]
    parameters, booster = learner["learner_model_param"], learner["gradient_booster"]
    objective = learner["objective"]["name"]
    if booster["name"] not in ("gbtree", "dart"):
        raise UnsupportedModelError(f"the booster {booster['name']!r}", "train it with booster='gbtree'")
    if objective not in _LINK_BY_OBJECTIVE:
        raise UnsupportedModelError(f"the objective {objective!r}", "use one such as 'binary:logistic'")
    if (target_count := int(parameters.get("num_target", 1))) > 1:
        raise UnsupportedModelError(f"{target_count} targets", "train a model for each")
    link, feature_count = _LINK_BY_OBJECTIVE[objective], int(parameters["num_feature"])
    score_count = max(int(parameters["num_class"]), 1)
    require_supported_size(feature_count, score_count)
    require_valid((link == "softmax") == (score_count > 1), f"the objective {objective!r} has {score_count} outputs")

    model = booster.get("gbtree", booster)["model"]
    tree_weights = booster.get("weight_drop") or model.get("weight_drop") or []  # of DART
    tree_weights = tree_weights + [1] * (len(model["trees"]) - len(tree_weights))
    entries = list(zip(model["trees"], model["tree_info"], tree_weights, strict=True))
    # After early stopping, the scikit-learn estimators predict with the best rounds, and a Booster with all.
    if {"scikit_learn", "best_iteration"} <= (attributes := learner.get("attributes", {})).keys():
        trees_per_round = score_count * int(model["gbtree_model_param"].get("num_parallel_tree", 1))
        entries = entries[: (int(attributes["best_iteration"]) + 1) * trees_per_round]

    encodings, feature_types = model.get("cats", {}).get("enc", []), learner.get("feature_types", [])
    value_lists = (_read_category_values(encoding, document["version"]) for encoding in encodings)
    category_values = {index: values for index, values in enumerate(value_lists) if values}
    category_values |= {index: [False, True] for index, name in enumerate(feature_types) if name == "i"}
    return ForeignModel(
        library="XGBoost",
        objective=objective,
        link=link,
        baseline=np.broadcast_to(_read_baseline(parameters["base_score"], link), score_count).tolist(),
        feature_names=learner.get("feature_names") or [f"f{index}" for index in range(feature_count)],
        trees=[_read_tree(*entry) for entry in entries],
        category_values=category_values,
    )


def _read_baseline(text: str, link: str) -> Array:
    """`base_score` is a number or a list. It is a prediction, except that it is a raw score with many classes."""
    scores = np.array(text.strip("[]").split(","), np.float32)
    if link == "logit":  # in float32, as in XGBoost, which is far from the exact value for a probability near 1
        return -np.log(1 / scores.clip(_MIN_BASE_PROBABILITY, 1 - _MIN_BASE_PROBABILITY) - 1)
    return np.log(scores) if link == "log" else scores


def _read_category_values(encoding: dict[str, Any], version: list[int]) -> list[Any]:
    if "offsets" not in encoding:
        return encoding["values"]
    # Earlier releases write signed bytes, under another key.
    text = bytes(value & 0xFF for value in encoding["utf8_bytes" if "utf8_bytes" in encoding else "values"])
    if version < [3, 4] and not text.isascii():  # the offsets count characters, and the last bytes are lost
        reason = "the model has non-ASCII category names, which XGBoost corrupts before release 3.4"
        raise TreeError(reason, "train it with a later release, or on integer codes")
    return [text[start:stop].decode() for start, stop in pairwise(encoding["offsets"])]


def _read_tree(fields: dict[str, Any], score_index: int, tree_weight: float) -> ForeignTree:
    if int(fields["tree_param"].get("size_leaf_vector", 1)) > 1:
        raise UnsupportedModelError("vector leaves", "train it with multi_strategy='one_output_per_tree'")
    conditions = np.array(fields["split_conditions"], np.float32)  # at a leaf, its value
    tree = ForeignTree(
        children=np.array([fields["left_children"], fields["right_children"]], np.int64).T,
        feature=np.array(fields["split_indices"], np.int64),
        threshold=_convert_conditions(conditions),
        missing_goes_first=np.array(fields["default_left"], bool),
        category_codes={},
        value=conditions.astype(np.float64) * np.float32(tree_weight),
        cover=np.array(fields["sum_hessian"], np.float32).astype(np.float64),
        score_index=score_index,
    )
    segments = (fields.get(f"categories_{name}", []) for name in ("nodes", "segments", "sizes"))
    for node, start, size in zip(*segments, strict=True):
        if tree.children[node, 0] != -1:  # a pruned split keeps its categories
            tree.category_codes[node] = np.array(fields["categories"][start : start + size], np.int64)
            tree.swap_children(node)  # the listed categories go right
    for node in np.isneginf(conditions).nonzero()[0].tolist():  # no value is less, so all go right
        if tree.children[node, 0] != -1 and node not in tree.category_codes:
            tree.threshold[node] = np.inf
            tree.swap_children(node)
    return tree


def _convert_conditions(conditions: Array) -> Array:
    """XGBoost rounds a value to float32 and tests `value < condition`. Return the largest double that passes."""
    neighbors = np.array([np.nextafter(conditions, -np.inf), conditions], np.float64)
    midpoints = neighbors.clip(-_FLOAT_OVERFLOW, _FLOAT_OVERFLOW).mean(axis=0)
    return np.where(midpoints.astype(np.float32) < conditions, midpoints, np.nextafter(midpoints, -np.inf))
