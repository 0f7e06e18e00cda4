"""The exponential and the logarithm by series, since libm's are neither vectorized nor the same on every machine."""

import numpy as np

from duckdb_tree.runtime.intrinsics import bits_to_float, float_to_bits
from duckdb_tree.runtime.jit import jit_inline

LN_2 = float(np.log(2))
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_ROUNDING_OFFSET = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits


@jit_inline
def compute_log(x: float) -> float:
    """Use ln m = 2 artanh((m − 1) / (m + 1)). The result for 0 is finite."""
    exponent = (float_to_bits(x) - _SQRT_HALF_BITS) >> 52
    mantissa = bits_to_float(float_to_bits(x) - (exponent << 52))
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    series = 1 / 11 + square * (1 / 13 + square * (1 / 15 + square * (1 / 17 + square * (1 / 19))))
    series = 1 + square * (1 / 3 + square * (1 / 5 + square * (1 / 7 + square * (1 / 9 + square * series))))
    return np.int32(exponent) * LN_2 + 2 * ratio * series


@jit_inline
def compute_exp(x: float) -> float:
    """The relative error is below 1e-8. `x` is clipped to [-700, 700]."""
    x = min(max(x, -700.0), 700.0)
    shifted = x * (1 / LN_2) + _ROUNDING_OFFSET
    rest = x - (shifted - _ROUNDING_OFFSET) * LN_2
    square = rest * rest
    high_terms = 1 / 24 + rest * (1 / 120) + square * (1 / 720 + rest * (1 / 5040))
    series = 1 + rest + square * (1 / 2 + rest * (1 / 6) + square * high_terms)
    return bits_to_float(float_to_bits(series) + (float_to_bits(shifted) << 52))


@jit_inline
def compute_exp_float32(x: float) -> np.float32:
    """As `compute_exp`, for twice the vector lanes. `x` must not be positive, and is clipped to -80."""
    single = np.float32
    clipped = max(single(x), single(-80))
    offset = single(1.5 * 2.0**23)
    shifted = clipped * single(1 / LN_2) + offset
    rest = clipped - (shifted - offset) * single(LN_2)
    square = rest * rest
    high_terms = single(1 / 24) + rest * single(1 / 120) + square * single(1 / 720)
    series = single(1) + rest + square * (single(1 / 2) + rest * single(1 / 6) + square * high_terms)
    return np.int32(single(series).view(np.int32) + (single(shifted).view(np.int32) << 23)).view(np.float32)
