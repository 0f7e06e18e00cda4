"""A row's exposure, such as a duration: its expected target is the model's rate times the exposure."""

import math

from duckdb_tree.errors import TreeError
from duckdb_tree.runtime.jit import Array


def check_exposures(exposures: Array, column_name: str) -> None:
    """`exposures` is float64 (row_count,), with NaN for NULL."""
    # NaN propagates to both extremes.
    for value in (exposures.min(initial=1), exposures.max(initial=1)):
        if not 0 < value < math.inf:
            text = "NULL or NaN" if math.isnan(value) else f"{value:g}"
            reason = f"the exposure {column_name!r} must be finite and above 0, but is {text} in a row"
            raise TreeError(reason, "correct or filter out those rows")
