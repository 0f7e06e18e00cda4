"""SQL for the bounds of intervals and for calibrated probabilities. The arithmetic is that of prediction/."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from duckdb_tree.conversion.dialect import Dialect
from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.model.calibration import MIN_PROBABILITY, ProbabilityCalibration, parse_coverage
from duckdb_tree.model.model import Model
from duckdb_tree.model.scale_model import PREDICTION_COLUMN, create_scale_model

_BOUND_NAMES = ("lower", "upper")


class Bound(NamedTuple):
    """One end of the intervals of a coverage."""

    name: str
    coverage: float


def parse_bound(name: Any, coverage: Any, label: str | None) -> Bound | None:
    """The arguments are the user's."""
    if name is None and coverage is None:
        return None
    if str(name).lower() not in _BOUND_NAMES:
        raise TreeError(
            t"{Argument('bound')} cannot be {'NULL' if name is None else repr(name)}", "pass 'lower' or 'upper'"
        )
    if label is not None:
        raise TreeError(t"{Argument('bound')} and {Argument('label')} exclude each other", "omit one of them")
    return Bound(str(name).lower(), parse_coverage(coverage))


def format_bound(model: Model, bound: Bound, dialect: Dialect, format_prediction: Callable[[Model], str]) -> str:
    calibration = model.require_intervals()
    quantile = calibration.find_quantiles(np.array([bound.coverage]))[_BOUND_NAMES.index(bound.name)].item()
    prediction = PREDICTION_COLUMN.name
    sql = f"{prediction} + {dialect.format_double(quantile)} * {format_prediction(create_scale_model(model))}"
    for function, limit in zip(("greatest", "least"), calibration.bounds, strict=True):
        if math.isfinite(limit):
            sql = f"{function}({sql}, {dialect.format_double(limit)})"
    sql = f"CASE WHEN {prediction} IS NOT NULL THEN {sql} END"  # greatest and least ignore NULL
    return dialect.format_binding(prediction, format_prediction(model), sql)


def format_calibrated_scores(
    calibration: ProbabilityCalibration, probabilities: Sequence[str], dialect: Dialect
) -> str:
    """Return an array whose softmax is the calibrated probabilities."""
    format_double = dialect.format_double
    terms = zip(calibration.exponents.tolist(), probabilities, calibration.offsets.tolist(), strict=True)
    scores = [
        f"{format_double(exponent)} * ln(greatest({sql}, {format_double(MIN_PROBABILITY)})) + {format_double(offset)}"
        for exponent, sql, offset in terms
    ]
    return dialect.format_array(scores)
