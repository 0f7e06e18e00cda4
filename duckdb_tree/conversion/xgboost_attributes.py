"""The attributes that XGBoost's Python and R packages add to a file, and that change how they score it."""

import json
import math
from dataclasses import dataclass
from typing import Any

from duckdb_tree.conversion.foreign_model import require_valid
from duckdb_tree.errors import Argument, TreeError


@dataclass(frozen=True, kw_only=True)
class EstimatorAttributes:
    """What a scikit-learn estimator saved. From 2.0 on, that is only its type."""

    type: str | None  # 'classifier', 'regressor' or 'ranker'
    missing_value: float | None  # None for the default, NaN, with which a sparse matrix is trained too
    labels: list[Any] | None


def read_estimator_attributes(attributes: dict[str, str]) -> EstimatorAttributes:
    fields = json.loads(attributes.get("scikit_learn", "{}"))
    missing_value = fields.get("missing")
    if missing_value is not None and math.isnan(missing_value):
        missing_value = None
    labels = fields.get("classes_")
    require_valid(isinstance(labels, list | None), "classes_ is not a list")
    return EstimatorAttributes(type=fields.get("_estimator_type"), missing_value=missing_value, labels=labels)


def count_scored_trees(attributes: dict[str, str], model: dict[str, Any], score_count: int, rounds: str | None) -> int:
    """Return how many of the first trees predict. Early stopping leaves further ones after the best round."""
    tree_count = len(model["trees"])
    if rounds == "all" or "best_iteration" not in attributes:
        return tree_count
    if "best_ntree_limit" in attributes and "best_score" not in attributes:  # Python before 2.0, not stopped early
        return tree_count
    best_round_count = int(attributes["best_iteration"]) + 1
    require_valid(best_round_count > 0, "best_iteration is negative")
    best_tree_count = _count_trees_in_rounds(best_round_count, attributes, model, score_count)
    if best_tree_count >= tree_count:
        return tree_count
    is_from_r = "niter" in attributes  # which R writes up to 1.7
    if rounds == "best" or is_from_r or "scikit_learn" in attributes:
        return best_tree_count
    if "best_ntree_limit" in attributes:  # which only Python writes, up to 1.7
        return tree_count
    raise TreeError(
        f"the model has trees after its best_iteration {best_round_count - 1}, and the file does not say if they count",
        t"pass 'best' as {Argument('rounds')} to predict as R and the scikit-learn estimators do, "
        t"or 'all' to predict as Python's Booster does",
    )


def _count_trees_in_rounds(
    round_count: int, attributes: dict[str, str], model: dict[str, Any], score_count: int
) -> int:
    if round_offsets := model.get("iteration_indptr"):  # from 2.0 on
        return int(round_offsets[min(round_count, len(round_offsets) - 1)])
    if forest_size := model["gbtree_model_param"].get("num_parallel_tree"):  # from 1.6 on
        return round_count * int(forest_size) * score_count
    if "niter" in attributes:
        return round_count * len(model["trees"]) // (int(attributes["niter"]) + 1)
    if "best_ntree_limit" in attributes:  # from 1.4 on
        return int(attributes["best_ntree_limit"]) * score_count
    raise TreeError(
        "the model was stopped early by XGBoost before 1.4, whose file does not say how many trees a round has",
        t"pass 'all' as {Argument('rounds')}, or train it for the best number of rounds",
    )
