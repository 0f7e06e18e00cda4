"""What held-out rows showed about a model's errors. It is stored under a key of `info`, and no tree depends on it."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.model.node_table.validation import InvalidModelError
from duckdb_tree.runtime.jit import Array

CALIBRATION_KEY = "calibration"
DEFAULT_COVERAGE = 0.8
MAX_SCALE_DEPTH = 6
MIN_PROBABILITY = 1e-16  # whose logarithm stands for that of 0
_ROUNDING_TOLERANCE = 1e-9


class ScaleSplit(NamedTuple):
    """A row goes left if its value is in `categories`, is missing or at most `threshold`, or else is not missing."""

    feature: str | None  # None stands for the model's prediction
    threshold: float | None = None
    categories: list[str] | None = None


class ScaleTree(NamedTuple):
    """An oblivious tree: all nodes of a level have the same split."""

    splits: list[ScaleSplit]
    values: list[float]  # of the leaves, from left to right


@dataclass(frozen=True, kw_only=True)
class IntervalCalibration:
    """A bound is the prediction plus a quantile times the row's scale, clipped to `bounds`.

    The scale is the exponential of the sum of the row's leaves in `scale_trees`.
    """

    row_count: int
    coverages: Array  # float64, ascending from 0 to the greatest that the rows support
    lower_quantiles: Array  # float64, one for each of `coverages`
    upper_quantiles: Array
    bounds: tuple[float, float]
    scale_trees: list[ScaleTree]

    @classmethod
    def parse_info(cls, info: dict[str, Any], features: list[Column]) -> Self:
        coverages, lower, upper = _parse_numbers([info["coverages"], info["lower_quantiles"], info["upper_quantiles"]])
        bounds = float(info.get("minimum", -math.inf)), float(info.get("maximum", math.inf))
        is_nested = (np.diff([coverages, -lower, upper]) >= 0).all() and lower[0] <= upper[0]
        if not (is_nested and bounds[0] <= bounds[1]):
            raise ValueError
        is_categorical: dict[str | None, bool] = {column.name: column.is_categorical for column in features}
        is_categorical[None] = False
        return cls(
            row_count=int(info["rows"]),
            coverages=coverages,
            lower_quantiles=lower,
            upper_quantiles=upper,
            bounds=bounds,
            scale_trees=[_parse_tree(tree, is_categorical) for tree in info["scale_trees"]],
        )

    def format_info(self) -> dict[str, Any]:
        bounds = zip(("minimum", "maximum"), self.bounds, strict=True)
        return {
            "rows": self.row_count,
            "coverages": self.coverages.tolist(),
            "lower_quantiles": self.lower_quantiles.tolist(),
            "upper_quantiles": self.upper_quantiles.tolist(),
            **{name: bound for name, bound in bounds if math.isfinite(bound)},
            "scale_trees": list(map(_format_tree, self.scale_trees)),
        }

    @property
    def feature_names(self) -> set[str]:
        return {split.feature for tree in self.scale_trees for split in tree.splits if split.feature is not None}

    def supports_coverage(self, coverage: float) -> bool:
        return coverage <= self.coverages[-1] + _ROUNDING_TOLERANCE

    def find_quantiles(self, coverages: Array) -> tuple[Array, Array]:
        """Return the lower and the upper quantile for each of float64 `coverages`, which are between 0 and 1."""
        if not self.supports_coverage(coverage := float(coverages.max())):
            reason = (
                t"{Argument('coverage', coverage)} needs at least {count_required_rows(coverage):,} held-out rows of "
                t"equal weight, but the model's {self.row_count:,} support at most {self.coverages[-1]:.4g}"
            )
            raise TreeError(reason, "pass a lower coverage, or call tree_calibrate with more rows")
        lower = np.interp(coverages, self.coverages, self.lower_quantiles)
        return lower, np.interp(coverages, self.coverages, self.upper_quantiles)


@dataclass(frozen=True, kw_only=True)
class ProbabilityCalibration:
    """The probabilities are the softmax of `exponents` × ln(the trees' probabilities) + `offsets`."""

    row_count: int
    exponents: Array  # float64 (class_count,), above 0
    offsets: Array  # float64 (class_count,)

    @classmethod
    def parse_info(cls, info: dict[str, Any], class_count: int) -> Self:
        exponents, offsets = _parse_numbers([info["exponents"], info["offsets"]])
        if len(exponents) != class_count or exponents.min() <= 0:
            raise ValueError
        return cls(row_count=int(info["rows"]), exponents=exponents, offsets=offsets)

    def format_info(self) -> dict[str, Any]:
        return {"rows": self.row_count, "exponents": self.exponents.tolist(), "offsets": self.offsets.tolist()}


@contextlib.contextmanager
def reject_invalid_calibration() -> Iterator[None]:
    """Convert the errors of `parse_info`."""
    try:
        yield
    except TypeError, LookupError, AttributeError, ValueError, OverflowError:
        raise InvalidModelError(f"its info.{CALIBRATION_KEY} is not what training or tree_calibrate wrote") from None


def list_scale_features(training_info: dict[str, Any]) -> set[str]:
    """Return the names of the features that the scale trees of a model in training read."""
    trees = training_info.get(CALIBRATION_KEY, {}).get("scale_trees", ())
    return {split["feature"] for tree in trees for split in tree["splits"]} - {None}


def count_required_rows(coverage: float) -> int:
    """A new row is below the least of n rows with the probability 1 / (n + 1), and as often above the greatest."""
    return math.ceil(2 / (1 - coverage) - 1 - 1e3 * _ROUNDING_TOLERANCE)


def parse_coverage(value: Any) -> float:
    try:
        coverage = DEFAULT_COVERAGE if value is None else float(value)
    except TypeError, ValueError:
        raise create_coverage_error(repr(value)) from None
    check_coverages(np.array([coverage]))
    return coverage


def check_coverages(coverages: Array) -> None:
    is_valid = (coverages > 0) & (coverages < 1)
    if not is_valid.all():
        raise create_coverage_error(f"{coverages[~is_valid][0]:g}")


def create_coverage_error(value: str) -> TreeError:
    return TreeError(t"{Argument('coverage')} cannot be {value}", "pass a fraction between 0 and 1, such as 0.95")


def _parse_numbers(lists: list[Any]) -> Array:
    """Return float64 (len(lists), length) finite numbers."""
    numbers = np.array(lists, np.float64)
    if numbers.ndim != 2 or not np.isfinite(numbers).all():
        raise ValueError
    return numbers


def _format_tree(tree: ScaleTree) -> dict[str, Any]:
    splits = [
        {name: value for name, value in split._asdict().items() if value is not None or name == "feature"}
        for split in tree.splits
    ]
    return {"splits": splits, "values": tree.values}


def _parse_tree(info: dict[str, Any], is_categorical: dict[str | None, bool]) -> ScaleTree:
    splits = [ScaleSplit(**split) for split in info["splits"]]
    [values] = _parse_numbers([info["values"]])
    if len(splits) > MAX_SCALE_DEPTH or len(values) != 2 ** len(splits):
        raise ValueError
    for feature, threshold, categories in splits:
        if is_categorical[feature] != (categories is not None):
            raise ValueError
        if threshold is not None and not math.isfinite(threshold):
            raise ValueError
        if categories is not None and not (categories and all(isinstance(text, str) for text in categories)):
            raise ValueError
    return ScaleTree(splits, values.tolist())
