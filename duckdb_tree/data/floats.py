"""Comparison of FLOAT values with other numbers. A FLOAT also stands for its shortest decimal, such as 0.1."""

import numpy as np
import pyarrow as pa

from duckdb_tree.runtime.jit import Array


def round_to_float(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def widen_floats(values: Array) -> Array:
    """Round `values` to float32, and return the shortest decimal of each as float64."""
    return pa.array(round_to_float(values)).cast(pa.string()).cast(pa.float64()).to_numpy()


def convert_thresholds(thresholds: Array, to_float: bool) -> Array:
    """Return float64 thresholds for FLOAT values of a feature that had another type in training, or for the reverse.

    Each is raised by less than one FLOAT step, where a value at or below it would be above it in its other type.
    """
    floats = round_to_float(thresholds)
    decimals = widen_floats(thresholds)
    if to_float:
        return np.where(decimals <= thresholds, np.maximum(floats, thresholds), thresholds)
    return np.where(floats == thresholds, np.maximum(decimals, thresholds), thresholds)
