"""Reading the JSON that XGBoost's `save_model` writes."""

import json
import math
from itertools import pairwise
from typing import Any

import numpy as np

from duckdb_tree.conversion.foreign_model import (
    ForeignModel,
    ForeignTree,
    UnsupportedModelError,
    get_tweedie_options,
    require_supported_size,
    require_valid,
)
from duckdb_tree.conversion.xgboost_attributes import count_scored_trees, read_estimator_attributes
from duckdb_tree.conversion.xgboost_sparsity import require_dense_training
from duckdb_tree.errors import TreeError
from duckdb_tree.model.float32 import find_largest_doubles_below
from duckdb_tree.runtime.jit import Array

_OBJECTIVES_BY_LINK = {
    "identity": (
        *("reg:squarederror", "reg:linear", "reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror"),
        *("reg:quantileerror", "reg:expectileerror", "binary:logitraw", "rank:pairwise", "rank:ndcg", "rank:map"),
    ),
    "log": ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft"),
    "log1p": ("reg:squaredlog1perror",),
    "logit": ("binary:logistic", "reg:logistic"),
    "softmax": ("multi:softprob", "multi:softmax"),
}
_LINK_BY_OBJECTIVE = {name: link for link, names in _OBJECTIVES_BY_LINK.items() for name in names}
_MIN_BASE_PROBABILITY = np.float32(1e-6)
_DATA_FRAME_TYPES = {"int", "float", "i"}  # XGBoost derives these feature types from the columns of a data frame


def read_xgboost_model(text: str, missing: float | None, rounds: str | None) -> ForeignModel:
    """`missing` and `rounds` are the arguments of import_model."""
    document = json.loads(text)
    if "learner" not in document:
        hint = "write it with save_model, and not with dump_model, whose output lacks the objective or the base score"
        raise TreeError("the file is JSON, but not an XGBoost model", hint)
    learner = document["learner"]
    parameters = learner["learner_model_param"]
    booster = learner["gradient_booster"]
    objective = learner["objective"]["name"]
    if booster["name"] not in ("gbtree", "dart"):
        raise UnsupportedModelError(f"the booster {booster['name']!r}", "train it with booster='gbtree'")
    if objective not in _LINK_BY_OBJECTIVE:
        raise UnsupportedModelError(f"the objective {objective!r}", "use one such as 'binary:logistic'")
    if (target_count := int(parameters.get("num_target", 1))) > 1:
        raise UnsupportedModelError(f"{target_count} targets", "train a model for each")
    link = _LINK_BY_OBJECTIVE[objective]
    feature_count = int(parameters["num_feature"])
    score_count = max(int(parameters["num_class"]), 1)
    require_supported_size(feature_count, score_count)
    require_valid((link == "softmax") == (score_count > 1), f"the objective {objective!r} has {score_count} outputs")

    model = booster.get("gbtree", booster)["model"]
    tree_weights = booster.get("weight_drop") or model.get("weight_drop") or []  # of DART
    tree_weights = tree_weights + [1] * (len(model["trees"]) - len(tree_weights))
    entries = list(zip(model["trees"], model["tree_info"], tree_weights, strict=True))
    scored_tree_count = count_scored_trees(learner.get("attributes", {}), model, score_count, rounds)
    trees = [_read_tree(*entry) for entry in entries[:scored_tree_count]]

    encodings = model.get("cats", {}).get("enc", [])
    feature_types = learner.get("feature_types", [])
    value_lists = (_read_category_values(encoding, document["version"]) for encoding in encodings)
    category_values = {index: values for index, values in enumerate(value_lists) if values}
    category_values |= {index: [False, True] for index, name in enumerate(feature_types) if name == "i"}
    undecoded_features: set[int] = set()
    if _may_have_lost_encodings(learner, document["version"]):
        categorical_features = {tree.feature.item(node) for tree in trees for node in tree.category_codes}
        undecoded_features = categorical_features - category_values.keys()

    estimator = read_estimator_attributes(learner.get("attributes", {}))
    if missing is None:
        missing = estimator.missing_value
    feature_names = learner.get("feature_names") or [f"f{index}" for index in range(feature_count)]
    if missing is None:
        has_typed_columns = any(name != "q" for name in feature_types)
        require_dense_training(trees, feature_names, has_typed_columns)
    return ForeignModel(
        library="XGBoost",
        objective=objective,
        link=link,
        loss_options=_read_loss_options(learner["objective"]),
        baseline=np.broadcast_to(_read_baseline(parameters["base_score"], link), score_count).tolist(),
        feature_names=feature_names,
        trees=trees,
        category_values=category_values,
        missing_value=None if missing is None or math.isnan(missing) else missing,
        predicts_rate=estimator.type == "regressor" if estimator.type else objective == "reg:logistic",
        saved_labels=estimator.labels,
        undecoded_features=undecoded_features,
    )


def _may_have_lost_encodings(learner: dict[str, Any], version: list[int]) -> bool:
    """A data frame's categories are saved from 3.1 on, but slicing a model drops them before 3.4.

    An array holds the codes themselves. A file that was loaded and saved again has the later release's version.
    """
    feature_types = learner.get("feature_types", [])
    if not _DATA_FRAME_TYPES.isdisjoint(feature_types):
        return True
    if not learner.get("feature_names"):
        return False
    has_declared_types = "q" in feature_types
    return version < [3, 4] or not has_declared_types


def _read_loss_options(objective: dict[str, Any]) -> dict[str, Any]:
    match objective:
        case {"name": "count:poisson"}:
            return {"loss": "poisson"}
        case {"name": "reg:gamma"}:
            return {"loss": "gamma"}
        case {"name": "reg:absoluteerror"}:
            return {"loss": "quantile", "quantile": 0.5}
        case {"name": "reg:quantileerror", "quantile_loss_param": {"quantile_alpha": alpha}}:
            return {"loss": "quantile", "quantile": float(alpha.strip("[()]"))}
        case {"name": "reg:tweedie", "tweedie_regression_param": {"tweedie_variance_power": power}}:
            return get_tweedie_options(float(power))
    return {}


def _read_baseline(text: str, link: str) -> Array:
    """`base_score` is a number or a list. It is a prediction, except that it is a raw score with many classes."""
    scores = np.array(text.strip("[]").split(","), np.float32)
    if link == "logit":  # in float32, as in XGBoost, which is far from the exact value for a probability near 1
        return -np.log(1 / scores.clip(_MIN_BASE_PROBABILITY, 1 - _MIN_BASE_PROBABILITY) - 1)
    if link == "log1p":
        return np.log1p(scores)
    return np.log(scores) if link == "log" else scores


def _read_category_values(encoding: dict[str, Any], version: list[int]) -> list[Any]:
    if "offsets" not in encoding:
        return encoding["values"]
    # Earlier releases write signed bytes, under another key.
    text = bytes(value & 0xFF for value in encoding["utf8_bytes" if "utf8_bytes" in encoding else "values"])
    if version < [3, 4] and not text.isascii():  # the offsets count characters, and the last bytes are lost
        reason = "the model has non-ASCII category names, which XGBoost corrupts before release 3.4"
        raise TreeError(reason, "train it with a later release, or on integer codes")
    require_valid(sorted([0, *encoding["offsets"]])[1:] == encoding["offsets"], "category names overlap")
    return [text[start:stop].decode() for start, stop in pairwise(encoding["offsets"])]


def _read_tree(fields: dict[str, Any], score_index: int, tree_weight: float) -> ForeignTree:
    if int(fields["tree_param"].get("size_leaf_vector", 1)) > 1:
        raise UnsupportedModelError("vector leaves", "train it with multi_strategy='one_output_per_tree'")
    conditions = np.array(fields["split_conditions"], np.float32)  # at a leaf, its value
    tree = ForeignTree(
        children=np.array([fields["left_children"], fields["right_children"]], np.int64).T,
        feature=np.array(fields["split_indices"], np.int64),
        threshold=find_largest_doubles_below(conditions),  # XGBoost tests `value < condition`
        missing_goes_first=np.array(fields["default_left"], bool),
        category_codes={},
        value=conditions.astype(np.float64) * np.float32(tree_weight),
        cover=np.array(fields["sum_hessian"], np.float32).astype(np.float64),
        score_index=score_index,
    )
    nodes, starts, sizes = (fields.get(f"categories_{name}", []) for name in ("nodes", "segments", "sizes"))
    require_valid(min([0, *starts, *sizes]) == 0, "a list of categories has a negative offset or size")
    require_valid(sum(sizes) <= len(fields.get("categories", [])), "several splits share one list of categories")
    for node, start, size in zip(nodes, starts, sizes, strict=True):
        if tree.children[node, 0] != -1:  # a pruned split keeps its categories
            tree.category_codes[node] = np.array(fields["categories"][start : start + size], np.int64)
            tree.swap_children(node)  # the listed categories go right
    for node in np.isneginf(conditions).nonzero()[0].tolist():  # no value is less, so all go right
        if tree.children[node, 0] != -1 and node not in tree.category_codes:
            tree.threshold[node] = np.inf
            tree.swap_children(node)
    return tree
