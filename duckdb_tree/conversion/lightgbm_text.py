"""Reading the text that LightGBM's `save_model` writes."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from duckdb_tree.conversion.foreign_model import (
    ForeignModel,
    ForeignTree,
    UnsupportedModelError,
    get_tweedie_options,
    require_supported_size,
    require_valid,
    require_within_limit,
)
from duckdb_tree.conversion.lightgbm_categories import assign_category_lists
from duckdb_tree.limits import MAX_IMPORTED_CATEGORIES
from duckdb_tree.model.model import ZERO_TOLERANCE
from duckdb_tree.runtime.jit import Array

_RATE_OBJECTIVES = ("cross_entropy", "xentropy")  # the second is its name in early releases
_OBJECTIVES_BY_LINK = {
    "identity": (
        *("regression", "regression_l1", "huber", "fair", "quantile", "mape"),
        *("lambdarank", "rank_xendcg", "custom"),
    ),
    "log": ("poisson", "gamma", "tweedie"),
    "logit": ("binary", *_RATE_OBJECTIVES),
    "softmax": ("multiclass",),
}
_LINK_BY_OBJECTIVE = {name: link for link, names in _OBJECTIVES_BY_LINK.items() for name in names}
# The bits of `decision_type`: two flags, and then the missing type.
_IS_CATEGORICAL = 1
_DEFAULT_LEFT = 2
_MISSING_TYPE_SHIFT = 2
_MISSING_NONE, _MISSING_ZERO, _MISSING_NAN = range(3)
_PANDAS_KEY = "pandas_categorical:"
_END_OF_TREES_PATTERN = re.compile(r"\n(?:end of trees|feature importances:)\n")  # early releases have only the second


def read_lightgbm_model(text: str, categorical_names: Sequence[str] | None) -> ForeignModel:
    """`categorical_names` are the features that had pandas' category dtype, if the caller knows them."""
    body, *trailers = _END_OF_TREES_PATTERN.split(text.replace("\r\n", "\n"), maxsplit=1)
    require_valid(trailers, "it lacks the line 'end of trees'")
    trailer = trailers[0]
    category_lists = _read_category_lists(trailer)
    header, *tree_sections = map(_parse_fields, re.split(r"\nTree=\d+\n", body))
    objective, *objective_options = header.get("objective", "custom").split()
    feature_names = header["feature_names"].split(" ")
    score_count = int(header["num_tree_per_iteration"])
    link = _LINK_BY_OBJECTIVE.get(objective)
    if link is None or (link == "softmax") != (score_count > 1):
        raise UnsupportedModelError(f"the objective {objective!r}", "use one such as 'binary' or 'multiclass'")
    if "sqrt" in objective_options:
        raise UnsupportedModelError("the option reg_sqrt", "train it on the target's square root instead")
    require_supported_size(len(feature_names), score_count)
    if "tree_sizes" in header:  # LightGBM needs it only to load trees in parallel
        require_valid(len(header["tree_sizes"].split()) == len(tree_sections), "tree_sizes has another tree count")
    category_count = sum(int(np.bitwise_count(_parse_bitset_words(fields)).sum()) for fields in tree_sections)
    require_within_limit(category_count, MAX_IMPORTED_CATEGORIES, "categories in all splits")

    is_forest = "average_output" in header
    scale = float(dict(option.split(":") for option in objective_options).get("sigmoid", 1))
    scale /= len(tree_sections) // score_count if is_forest else 1
    trees = [_read_tree(fields, index % score_count, scale) for index, fields in enumerate(tree_sections)]
    # LightGBM adds the initial score to the leaves of the first round or, in a forest, of every round.
    baseline = [0.0] * score_count
    for tree in trees if is_forest else trees[:score_count]:
        mean = np.average(tree.value, weights=tree.cover) if tree.cover.any() else tree.value[0]
        tree.value[:] -= mean
        baseline[tree.score_index] += float(mean)
    return ForeignModel(
        library="LightGBM",
        objective=objective,
        link=link,
        loss_options=_read_loss_options(objective, trailer),
        baseline=baseline,
        feature_names=feature_names,
        trees=trees,
        category_values=assign_category_lists(category_lists, header, trailer, trees, categorical_names),
        zero_as_missing_features=_find_zero_as_missing_features(tree_sections, trees),
        covers_are_row_counts=True,
        predicts_rate=objective in _RATE_OBJECTIVES,
    )


def _read_loss_options(objective: str, trailer: str) -> dict[str, Any]:
    parameters = dict(re.findall(r"^\[(\w+): (.*)\]$", trailer, re.MULTILINE))
    match objective:
        case "poisson":
            return {"loss": "poisson"}
        case "gamma":
            return {"loss": "gamma"}
        case "regression_l1":
            return {"loss": "quantile", "quantile": 0.5}
        case "quantile" if "alpha" in parameters:
            return {"loss": "quantile", "quantile": float(parameters["alpha"])}
        case "tweedie" if "tweedie_variance_power" in parameters:
            return get_tweedie_options(float(parameters["tweedie_variance_power"]))
    return {}


def _parse_fields(section: str) -> dict[str, str]:
    return {name: value for name, _, value in (line.partition("=") for line in section.split("\n"))}


def _parse_array(fields: dict[str, str], name: str, dtype: Any) -> Array:
    return np.array(fields[name].split(), dtype)


def _read_tree(fields: dict[str, str], score_index: int, scale: float) -> ForeignTree:
    """The file numbers splits and leaves separately. Here the leaves follow the splits."""
    if fields.get("is_linear", "0") != "0":
        raise UnsupportedModelError("linear leaves", "train it without linear_tree")
    leaf_values, threshold = (_parse_array(fields, name, np.float64) for name in ("leaf_value", "threshold"))
    names = "left_child", "right_child", "split_feature", "decision_type", "leaf_count"
    left, right, feature, decision_type, leaf_counts = (_parse_array(fields, name, np.int64) for name in names)
    split_count = len(left)
    leaf_count = int(fields["num_leaves"])
    require_valid(len(leaf_values) == leaf_count == split_count + 1, "a tree does not have num_leaves leaves")

    is_categorical = decision_type & _IS_CATEGORICAL != 0
    category_codes = _read_bitsets(fields, is_categorical.nonzero()[0], threshold)
    # LightGBM reads any value within ZERO_TOLERANCE as 0, and a missing value too unless the split has a missing type.
    zero_threshold = np.where(threshold < 0, np.nextafter(-ZERO_TOLERANCE, -1), ZERO_TOLERANCE)
    threshold = np.where(abs(threshold) <= ZERO_TOLERANCE, zero_threshold, threshold)
    has_default = decision_type >> _MISSING_TYPE_SHIFT != _MISSING_NONE
    missing_goes_left = np.where(has_default, decision_type & _DEFAULT_LEFT != 0, threshold >= 0) & ~is_categorical
    children = np.stack([left, right], axis=1)
    return ForeignTree(
        children=np.append(np.where(children < 0, split_count + ~children, children), [[-1, -1]] * leaf_count, axis=0),
        feature=np.append(feature, np.full(leaf_count, -1)),
        threshold=np.append(threshold, np.full(leaf_count, np.nan)),
        missing_goes_first=np.append(missing_goes_left, np.zeros(leaf_count, bool)),
        category_codes=category_codes,
        value=np.append(np.zeros(split_count), scale * leaf_values),
        cover=np.append(np.zeros(split_count), leaf_counts if len(leaf_counts) else 0),  # a one-leaf tree may omit it
        score_index=score_index,
    )


def _parse_bitset_words(fields: dict[str, str]) -> Array:
    return np.array(fields.get("cat_threshold", "").split(), "<u4")


def _read_bitsets(fields: dict[str, str], splits: Array, threshold: Array) -> dict[int, Array]:
    """Return the codes of each categorical split, whose `threshold` is the index of its bitset."""
    if not len(splits):
        return {}
    offsets = _parse_array(fields, "cat_boundaries", np.int64)
    words = _parse_bitset_words(fields)
    bitset_indices = threshold[splits].astype(np.int64)
    # LightGBM writes a bitset for each split. Shared ones would expand to far more than the file's size.
    require_valid(len(np.unique(bitset_indices)) == len(splits), "several splits share one bitset of categories")
    require_valid(bitset_indices.min() >= 0 and (np.diff(offsets, prepend=0) >= 0).all(), "bitsets overlap")
    category_codes = {}
    for node, index in zip(splits.tolist(), bitset_indices.tolist(), strict=True):
        bitset = words[offsets[index] : offsets[index + 1]]
        category_codes[node] = np.unpackbits(bitset.view(np.uint8), bitorder="little").nonzero()[0]
    return category_codes


def _find_zero_as_missing_features(tree_sections: list[dict[str, str]], trees: list[ForeignTree]) -> set[int]:
    """The missing type belongs to a split. A feature's splits differ in it only if training was continued."""
    features: set[int] = set()
    separating_features: set[int] = set()  # those with a split that sends zero and missing values different ways
    for fields, tree in zip(tree_sections, trees, strict=True):
        decision_type = _parse_array(fields, "decision_type", np.int64)
        splits = (decision_type & _IS_CATEGORICAL == 0).nonzero()[0]
        missing_type = decision_type[splits] >> _MISSING_TYPE_SHIFT
        feature = tree.feature[splits]
        separates = tree.missing_goes_first[splits] != (tree.threshold[splits] >= 0)
        features.update(feature[separates & (missing_type == _MISSING_ZERO)].tolist())
        separating_features.update(feature[separates & (missing_type == _MISSING_NAN)].tolist())
    if features & separating_features:
        raise UnsupportedModelError("trees both with and without zero_as_missing", "train all with the same setting")
    return features


def _read_category_lists(trailer: str) -> list[list[Any]]:
    """`trailer` follows the trees. Only the Python package writes its last line, and early releases no parameters."""
    last_line = trailer.strip().rpartition("\n")[2]
    if last_line in ("end of parameters", "end of parser"):
        return []
    require_valid(last_line.startswith(_PANDAS_KEY), "it lacks the line 'end of parameters', or a whole line after it")
    return json.loads(last_line.removeprefix(_PANDAS_KEY)) or []
