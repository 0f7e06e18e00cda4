"""The doubles that pass XGBoost's comparisons, which first round a value to float32."""

import numpy as np

from duckdb_tree.runtime.jit import Array

_FLOAT_OVERFLOW = 2.0**128  # where the next float32 after the largest would be


def find_largest_doubles_below(bounds: Array) -> Array:
    """For each float32 in `bounds`, return the largest double that rounds to a smaller float32."""
    with np.errstate(over="ignore", under="ignore"):
        neighbors = np.array([np.nextafter(bounds, -np.inf), bounds], np.float64)
        midpoints = neighbors.clip(-_FLOAT_OVERFLOW, _FLOAT_OVERFLOW).mean(axis=0)
        return np.where(midpoints.astype(np.float32) < bounds, midpoints, np.nextafter(midpoints, -np.inf))


def find_rounding_range(value: float) -> tuple[float, float]:
    """Return the smallest and the largest double that round to the same float32 as `value`."""
    below, negated_above = find_largest_doubles_below(np.array([value, -value], np.float32))
    return float(np.nextafter(below, np.inf)), float(np.nextafter(-negated_above, -np.inf))
