"""The registry of learners. It imports a learner's module, and with it numba, only on demand."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from duckdb_tree.errors import Argument, TreeError, format_list
from duckdb_tree.options import COLUMN_OPTIONS, Options

# The order of the names is that of the SQL macros' parameters, which callers may pass by position.
_DATASET_OPTIONS = (*COLUMN_OPTIONS, "task", "weight", "class_weight")
GROWTH_OPTIONS = ("algorithm", "criterion", "max_depth", "min_leaf_rows", "prune", "complexity", "max_leaves", "seed")
_TREE_OPTIONS = (*_DATASET_OPTIONS, *GROWTH_OPTIONS, "memory_limit", "smoothing", "monotone", "group_by")
_NBTREE_OPTIONS = ("max_depth", "utility", "folds", "min_error_cut", "min_split_rows", "seed")
_STREAM_OPTIONS = ("bound", "alpha", "tie", "check_every", "leaves", "max_depth", "max_leaves")
_BOOSTING_OPTIONS = (
    *("trees", "loss", "quantile", "tweedie_power", "learning_rate", "l2_regularization", "row_fraction"),
    *("feature_fraction", "early_stopping_rounds", "fold_by", "order_by", "max_depth", "max_leaves", "min_leaf_rows"),
)
FOLD_OPTIONS = ("folds", "fold_by", "order_by", "weighted_metrics")


@dataclass(frozen=True, kw_only=True)
class LearnerSpec:
    kind: str  # `Model.kind`, and the command line's --kind
    train_function: str  # the SQL function
    class_path: str  # "module:Class", relative to this package; base.py defines the class's interface
    option_names: tuple[str, ...]
    runs_on_cluster: bool = False  # requires a DistributedLearner
    is_stream: bool = False  # its class follows StreamLearner instead of BatchLearner
    is_supervised: bool = True  # whether its function takes a target
    update_function: str | None = None  # the SQL function that resumes training

    def parse_options(self, arguments: Mapping[str, Any], session_time_zone: str) -> Options:
        options = Options.parse_arguments(arguments)
        derives_features = "derived_features" in self.option_names and options.derived_features is not False
        return replace(options, derived_features=derives_features, session_time_zone=session_time_zone)

    def load_class(self) -> Any:
        return pkgutil.resolve_name(f"duckdb_tree.learners.{self.class_path}")


_SPECS = (
    LearnerSpec(
        kind="tree",
        train_function="train_tree",
        class_path="cart:CartLearner",
        option_names=(*_TREE_OPTIONS, "label", "derived_features"),
        runs_on_cluster=True,
    ),
    LearnerSpec(
        kind="forest",
        train_function="train_forest",
        class_path="forest:ForestLearner",
        option_names=("trees", "features_per_split", *_TREE_OPTIONS, "label", "derived_features"),
        runs_on_cluster=True,
    ),
    LearnerSpec(
        kind="boosted",
        train_function="train_boosted_trees",
        class_path="boosting.learner:BoostingLearner",
        option_names=(
            *(*_BOOSTING_OPTIONS, *_DATASET_OPTIONS, "monotone", "seed", "memory_limit", "group_by"),
            *("label", "random_thresholds", "derived_features", "effort", "exposure"),
        ),
        runs_on_cluster=True,
    ),
    LearnerSpec(
        kind="isolation_forest",
        train_function="train_isolation_forest",
        class_path="isolation.learner:IsolationForestLearner",
        option_names=("features", "exclude", "categorical", "trees", "sample_rows", "seed", "group_by"),
        is_supervised=False,
    ),
    LearnerSpec(
        kind="nbtree",
        train_function="train_nbtree",
        class_path="nbtree.learner:NBTreeLearner",
        option_names=(*_DATASET_OPTIONS, *_NBTREE_OPTIONS, "memory_limit", "smoothing"),
    ),
    LearnerSpec(
        kind="stream",
        train_function="train_stream_tree",
        class_path="stream.learner:StreamTreeLearner",
        option_names=(*_STREAM_OPTIONS, "features", "exclude", "categorical", "task", "smoothing"),
        is_stream=True,
        update_function="update_stream_tree",
    ),
)
LEARNERS = {spec.kind: spec for spec in _SPECS}
DEFAULT_KIND = "tree"
BATCH_LEARNERS = {spec.kind: spec for spec in _SPECS if spec.is_supervised and not spec.is_stream}
_BATCH_OPTIONS = [name for spec in BATCH_LEARNERS.values() for name in spec.option_names]
CROSS_VALIDATION_OPTIONS = tuple(
    dict.fromkeys(("folds", "fold_by", *_TREE_OPTIONS, "kind", *FOLD_OPTIONS, *_BATCH_OPTIONS))
)
# Those of train_model. A function has one set of columns, and an NBTree has further ones.
MODEL_LEARNERS = {kind: LEARNERS[kind] for kind in ("tree", "forest", "boosted")}
DEFAULT_MODEL_KIND = "boosted"


def parse_learner(
    arguments: Mapping[str, Any], learners: Mapping[str, LearnerSpec], default_kind: str, session_time_zone: str
) -> tuple[LearnerSpec, Options]:
    """Return the one of `learners` that the argument `kind` names, and its options with those of FOLD_OPTIONS."""
    kind = arguments.get("kind")
    if not (spec := learners.get(default_kind if kind is None else str(kind).lower())):
        raise TreeError(t"{Argument('kind')} cannot be {kind!r}", f"pass one of {format_list([*learners])}")
    options = spec.parse_options({name: arguments[name] for name in arguments if name != "kind"}, session_time_zone)
    for name in sorted(options.explicit_names.difference(spec.option_names, FOLD_OPTIONS)):
        reason = t"{Argument(name)} does not apply to {Argument('kind', spec.kind)}"
        if kinds := [other.kind for other in learners.values() if name in other.option_names]:
            raise TreeError(reason, t"omit it or pass NULL, or use {Argument('kind', kinds[0])}")
        raise TreeError(reason, "omit it or pass NULL")
    return spec, options
