"""Every option, declared once. Macro signatures, command-line flags and docs/options.md derive from this module."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from duckdb_tree.errors import Argument, TreeError, format_list
from duckdb_tree.limits import MAX_BINS, MAX_DEPTH, MAX_FOLDS, MAX_SAMPLE_ROWS, MAX_SMOOTHING, MAX_TREES
from duckdb_tree.losses.registry import EXPOSURE_LOSS_NAMES, LOSSES

PARSE_ERRORS = (ValueError, TypeError, LookupError, OverflowError)
COLUMN_OPTIONS = ("features", "exclude", "categorical", "max_bins")


class OptionDomain(NamedTuple):
    """The values that an option accepts. `parse_value` raises one of PARSE_ERRORS for any other."""

    description: str
    parse_value: Callable[[Any], Any]
    choices: tuple[str, ...] = ()


class OptionSpec(NamedTuple):
    domain: OptionDomain
    description: str
    default_text: str  # the effective default, also where the learner or the task determines it
    sklearn_equivalent: str  # empty if there is none
    lightgbm_equivalent: str


def _accept_choices(*choices: str) -> OptionDomain:
    description = f"one of {format_list(choices)}"
    return OptionDomain(description, lambda value: choices[choices.index(str(value).lower())], choices)


def _accept_integers(min_value: int, max_value: int | None = None) -> OptionDomain:
    def parse_integer(value: Any) -> int:
        if isinstance(value, bool | str) or value != int(value) or not min_value <= value <= (max_value or value):
            raise ValueError
        return int(value)

    bounds = f"from {min_value} to {max_value:,}" if max_value else f"of {min_value} or more"
    return OptionDomain(f"an integer {bounds}", parse_integer)


def _accept_numbers(min_value: float, max_value: float) -> OptionDomain:
    def parse_number(value: Any) -> float:
        if isinstance(value, bool | str) or not min_value <= float(value) <= max_value:
            raise ValueError
        return float(value)

    return OptionDomain(f"a number from {min_value} to {max_value:,}", parse_number)


def _parse_boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError
    return value


def _parse_column_name(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError
    return value


def _parse_column_names(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError
    return tuple(map(_parse_column_name, value))


def _parse_label(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        raise ValueError
    return str(value).lower() if isinstance(value, bool) else str(value)


def _parse_class_weights(value: Any) -> str | dict[str, float]:
    if isinstance(value, str):
        return _accept_choices("balanced").parse_value(value)
    weights = {_parse_label(label): float(value[label]) for label in value}
    if not isinstance(value, dict) or not all(0 < weight < math.inf for weight in weights.values()):
        raise ValueError
    return weights


def _parse_directions(value: Any) -> dict[str, int]:
    if not isinstance(value, dict):
        raise ValueError
    return {_parse_column_name(name): _accept_integers(-1, 1).parse_value(value[name]) for name in value}


def parse_size(value: Any) -> int:
    """Convert a size with one of DuckDB's units, such as '500MB' or '2 GiB', to bytes."""
    match = re.fullmatch(r"\s*([\d.]+)\s*(?:([kmgtp])(i?)b?|b|bytes?)\s*", value, re.IGNORECASE)
    if not match:
        raise ValueError
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgtp".index((match[2] or " ").lower()))


_BOOLEAN = OptionDomain("true or false", _parse_boolean)
COLUMN_NAME = OptionDomain("a column name", _parse_column_name)
COLUMN_NAMES = OptionDomain("a list of column names, such as ['a', 'b']", _parse_column_names)


def _declare_option(
    default: Any, domain: OptionDomain, description: str, default_text: str = "", sklearn: str = "", lightgbm: str = ""
) -> Any:
    spec = OptionSpec(domain, description, default_text or repr(default), sklearn, lightgbm)
    return field(default=default, metadata={"spec": spec})


@dataclass(frozen=True)
class Options:
    """A default of None is resolved by the learner, as the option's `default_text` says."""

    # One layout for every declaration: default, domain and description; then default text and equivalents.
    # fmt: off
    features: tuple[str, ...] | None = _declare_option(
        None, COLUMN_NAMES, "The feature columns.", "all other columns")
    exclude: tuple[str, ...] = _declare_option(
        (), COLUMN_NAMES, "Columns to exclude. They are not read.", "none", lightgbm="ignore_column")
    categorical: tuple[str, ...] = _declare_option(
        (), COLUMN_NAMES, "Columns to treat as categorical, whatever their type.",
        "none", sklearn="categorical_features", lightgbm="categorical_feature")
    max_bins: int = _declare_option(
        255, _accept_integers(2, MAX_BINS), "A numerical feature with more distinct values than this is binned.",
        sklearn="max_bins (HistGradientBoosting)", lightgbm="max_bin")
    derived_features: bool | None = _declare_option(
        None, _BOOLEAN, "Whether dates, text, keys, lists, structs and arrays get derived features.", "true")
    task: str | None = _declare_option(
        None, _accept_choices("classification", "regression"), "Whether the model predicts classes or numbers.",
        "regression for a FLOAT, DOUBLE or DECIMAL target, else classification", lightgbm="objective")
    weight: str | None = _declare_option(
        None, COLUMN_NAME, "The column of row weights.", "none", sklearn="sample_weight", lightgbm="weight_column")
    class_weight: str | Mapping[str, float] | None = _declare_option(
        None, OptionDomain("'balanced', or a map from label to a positive weight", _parse_class_weights),
        "A multiplier of the row weights in each class.", "none", sklearn="class_weight", lightgbm="class_weight")
    memory_limit: int | None = _declare_option(
        None, OptionDomain("a size, such as '500MB'", parse_size), "Allocations beyond this size spill to disk.",
        "half of DuckDB's memory_limit, or of a Dask worker's")
    algorithm: str = _declare_option(
        "auto", _accept_choices("auto", "bitmap", "sliq", "sprint", "lookahead"),
        "The algorithm of the split search. In a single pruned tree with max_depth ≤ 4 or max_leaves ≤ 16, 'auto' is "
        "'lookahead'.")
    criterion: str = _declare_option(
        "gini", _accept_choices("gini", "entropy"), "The impurity measure for classification.", sklearn="criterion")
    max_depth: int = _declare_option(
        MAX_DEPTH, _accept_integers(0, MAX_DEPTH), "The maximum depth. The root has depth 0.",
        "1000, or chosen from the data in boosting", sklearn="max_depth", lightgbm="max_depth")
    min_leaf_rows: int | None = _declare_option(
        None, _accept_integers(1), "The minimum number of rows in a leaf.",
        "1, or 5 in a single pruned regression tree, 3 in boosting, or chosen from the data in a forest",
        sklearn="min_samples_leaf", lightgbm="min_data_in_leaf")
    prune: str | None = _declare_option(
        None, _accept_choices("pessimistic", "mdl", "cost_complexity", "none"), "The pruning method.",
        "'cost_complexity' if complexity is given, else 'pessimistic', or 'none' in a forest")
    complexity: float | None = _declare_option(
        None, _accept_numbers(0, 1), "The fraction of the root's impurity that each additional leaf must remove.",
        "none, or cross-validated if prune is 'cost_complexity'", sklearn="ccp_alpha (complexity × root impurity)")
    max_leaves: int | None = _declare_option(
        None, _accept_integers(1), "The maximum number of leaves in a tree.",
        "no limit, or min(2000, 100000 / feature count) in a stream tree",
        sklearn="max_leaf_nodes", lightgbm="num_leaves")
    smoothing: float | None = _declare_option(
        None, _accept_numbers(0, MAX_SMOOTHING),
        "How far probabilities or means are shrunk towards those of a node's ancestors. 0 gives raw frequencies.",
        "chosen from the data, or 0 in a single tree if prune is 'none'; 32 in an NBTree or a stream tree",
        lightgbm="path_smooth")
    monotone: Mapping[str, int] | None = _declare_option(
        None, OptionDomain("a map from feature name to 1, -1 or 0", _parse_directions),
        "The predicted value, or the probability of label, never falls (1) or never rises (-1) with a feature.",
        "none", sklearn="monotonic_cst", lightgbm="monotone_constraints")
    label: str | None = _declare_option(
        None, OptionDomain("a class of the target", _parse_label),
        "The class whose probability monotone constrains, and the default label of the model's metrics.",
        "true or 1 for such a target; monotone requires it for other labels")
    seed: int = _declare_option(
        0, _accept_integers(0, 2**63 - 1), "The random seed for folds, bootstraps and feature sampling.",
        sklearn="random_state", lightgbm="seed")
    folds: int = _declare_option(
        5, _accept_integers(2, MAX_FOLDS), "The number of cross-validation folds.", sklearn="cv", lightgbm="nfold")
    fold_by: str | None = _declare_option(
        None, COLUMN_NAME, "Rows with the same value in this column stay in one fold.",
        "none", sklearn="groups (GroupKFold)")
    order_by: str | None = _declare_option(
        None, COLUMN_NAME, "Validation uses rows with later values in this column than training does.",
        "none", sklearn="TimeSeriesSplit")
    weighted_metrics: bool = _declare_option(
        False, _BOOLEAN,
        "Whether the column in weight also weights each fold's metrics.", "false", sklearn="score_params")
    group_by: str | None = _declare_option(
        None, COLUMN_NAME, "Each value of this column gets a model of its own rows.", "none")
    trees: int = _declare_option(
        100, _accept_integers(1, MAX_TREES), "The number of trees in a forest, or of rounds of boosting.",
        "in a forest, the row count, from 20 to 100; 100 in an isolation forest; or chosen by early stopping",
        sklearn="n_estimators", lightgbm="num_iterations")
    sample_rows: int = _declare_option(
        256, _accept_integers(2, MAX_SAMPLE_ROWS),
        "The number of rows that an isolation tree samples. A dependence tree samples 8 times as many.",
        sklearn="max_samples")
    features_per_split: int | None = _declare_option(
        None, _accept_integers(1), "The number of features that each node samples.",
        "the square root of the feature count, or half of that count for regression, rounded up",
        sklearn="max_features", lightgbm="feature_fraction_bynode (a fraction)")
    loss: str | None = _declare_option(
        None, _accept_choices(*LOSSES),
        "The loss that boosting minimizes. It settles the task.",
        "'log_loss' for classification, 'squared_error' for regression", sklearn="loss", lightgbm="objective")
    quantile: float = _declare_option(
        0.5, _accept_numbers(0.001, 0.999), "The quantile that the loss 'quantile' predicts.",
        sklearn="quantile", lightgbm="alpha")
    tweedie_power: float = _declare_option(
        1.5, _accept_numbers(1.01, 1.99), "The variance of the loss 'tweedie' grows with this power of the mean.",
        lightgbm="tweedie_variance_power")
    exposure: str | None = _declare_option(
        None, COLUMN_NAME, "The column, such as a duration, by which the predicted rate is multiplied.",
        "none", lightgbm="init_score (its logarithm)")
    learning_rate: float | None = _declare_option(
        None, _accept_numbers(1e-6, 1), "The factor by which boosting shrinks each tree.",
        "chosen from the data", sklearn="learning_rate", lightgbm="learning_rate")
    l2_regularization: float | None = _declare_option(
        None, _accept_numbers(0, 10**9), "The penalty on squared leaf values, in units of the mean row weight.",
        "chosen from the data", sklearn="l2_regularization", lightgbm="lambda_l2")
    row_fraction: float | None = _declare_option(
        None, _accept_numbers(1e-6, 1), "The fraction of the rows on which a boosted tree's splits are chosen.",
        "chosen from the data", sklearn="subsample", lightgbm="bagging_fraction")
    feature_fraction: float | None = _declare_option(
        None, _accept_numbers(1e-6, 1), "The fraction of the features that each node of a boosted tree samples.",
        "chosen from the data", sklearn="max_features", lightgbm="feature_fraction_bynode")
    random_thresholds: bool | None = _declare_option(
        None, _BOOLEAN, "Whether a boosted tree tries only two random thresholds of a feature, which resists noise.",
        "chosen from the data", sklearn="splitter", lightgbm="extra_trees")
    effort: str = _declare_option(
        "medium", _accept_choices("low", "medium", "high"),
        "How many settings boosting validates and averages. With `trees`, it trains one model.")
    early_stopping_rounds: int | None = _declare_option(
        None, _accept_integers(1, MAX_TREES), "Boosting stops after this many rounds without improvement.",
        "chosen from the learning rate", sklearn="n_iter_no_change", lightgbm="early_stopping_round")
    utility: str = _declare_option(
        "cross_validation", _accept_choices("cross_validation", "holdout", "bootstrap"),
        "How NBTree estimates the accuracy of a node.")
    min_error_cut: float = _declare_option(
        0.05, _accept_numbers(0, 1), "The minimum relative error reduction of an NBTree split.")
    min_split_rows: int = _declare_option(
        30, _accept_integers(2), "The minimum number of rows in a node that is split.", sklearn="min_samples_split")
    bound: str = _declare_option(
        "observed", _accept_choices("observed", "gaussian", "mcdiarmid", "hoeffding"),
        "The confidence bound by which a stream tree's best split must exceed the second best.")
    alpha: float | None = _declare_option(
        None, _accept_numbers(1e-15, 0.5), "The probability of splitting on the wrong feature.",
        "0.05 if bound is 'observed', else 1e-7")
    tie: float | None = _declare_option(
        None, _accept_numbers(0, 1), "The tie threshold: once the bound is below it, the best split is accepted.",
        "0.2 if bound is 'observed', else 0.05")
    check_every: int | None = _declare_option(
        None, _accept_integers(1, 10**9), "The number of rows that a leaf receives between split attempts.", "200")
    leaves: str = _declare_option(
        "adaptive", _accept_choices("adaptive", "majority"),
        "Whether a leaf predicts with naive Bayes where that has been more accurate than its majority class.")
    # fmt: on
    explicit_names: frozenset[str] = field(default=frozenset(), compare=False)  # the options that the user passed
    session_time_zone: str = "UTC"  # not an option, but a setting of the caller's connection

    def __post_init__(self) -> None:
        if self.complexity is not None and self.prune not in (None, "cost_complexity"):
            reason = t"{Argument('complexity')} does not apply to {Argument('prune', self.prune)}"
            raise TreeError(reason, "omit one of them")
        if self.fold_by and self.order_by:
            raise TreeError(t"{Argument('fold_by')} and {Argument('order_by')} exclude each other", "omit one of them")
        if self.weighted_metrics and not self.weight:
            raise TreeError(t"{Argument('weighted_metrics')} needs {Argument('weight')}", "pass a column, or omit it")
        if self.exposure is not None and self.loss not in EXPOSURE_LOSS_NAMES:
            reason = t"{Argument('exposure', self.exposure)} needs a loss with a log link"
            raise TreeError(reason, t"set {Argument('loss')} to one of {format_list(EXPOSURE_LOSS_NAMES)}")
        if self.loss and self.task not in (None, LOSSES[self.loss].task):
            reason = t"{Argument('loss', self.loss)} does not apply to {Argument('task', self.task)}"
            raise TreeError(reason, "omit one of them")

    @classmethod
    def parse_arguments(cls, arguments: Mapping[str, Any]) -> Options:
        """Validate a user's arguments. None (NULL) selects the default."""
        values = {name: _parse_argument(name, value) for name, value in arguments.items() if value is not None}
        if loss := values.get("loss"):
            values.setdefault("task", LOSSES[loss].task)
        return cls(**values, explicit_names=frozenset(values))

    @property
    def cross_validates_complexity(self) -> bool:
        return self.prune == "cost_complexity" and self.complexity is None

    @property
    def requests_lookahead(self) -> bool:
        """Whether a single tree is grown by lookahead."""
        is_small = self.max_depth <= 4 or (self.max_leaves or math.inf) <= 16
        return self.algorithm == "lookahead" or (self.algorithm == "auto" and is_small and self.prune != "none")

    def get_pruning_method(self, default: str) -> str:
        return self.prune or (default if self.complexity is None else "cost_complexity")

    def select_values(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


OPTION_SPECS: dict[str, OptionSpec] = {
    option.name: option.metadata["spec"] for option in fields(Options) if option.metadata
}


def _parse_argument(name: str, value: Any) -> Any:
    domain = OPTION_SPECS[name].domain
    try:
        return domain.parse_value(value)
    except PARSE_ERRORS:
        raise TreeError(t"{Argument(name)} cannot be {value!r}", f"pass {domain.description}") from None
