"""Pseudorandom numbers that depend on values alone, and therefore not on row order or thread count."""

import numpy as np

from duckdb_tree.runtime.intrinsics import float_to_bits
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel, to_int64

_INCREMENT, _MULTIPLIER_1, _MULTIPLIER_2 = np.array(
    [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64
)


@jit_inline
def combine_hash(seed: int, value: int) -> int:
    """Return a hash in which every bit depends on both arguments: SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = np.uint64(seed) + (np.uint64(value) + np.uint64(1)) * _INCREMENT
    bits = (bits ^ (bits >> np.uint64(30))) * _MULTIPLIER_1
    bits = (bits ^ (bits >> np.uint64(27))) * _MULTIPLIER_2
    return to_int64(bits ^ (bits >> np.uint64(31)))


@jit_inline
def combine_hash_float(seed: int, value: float) -> int:
    """Every NaN has the same hash, and so have 0.0 and -0.0."""
    return combine_hash(seed, -1 if np.isnan(value) else float_to_bits(value + 0.0))


@jit_kernel
def update_hashes(values: Array, hashes: Array) -> None:
    """Combine each of the float64 `values`, if there are any, into the int64 hash at the same index."""
    for row in range(len(values)):
        hashes[row] = combine_hash_float(hashes[row], values[row])


@jit_inline
def reduce_to_range(hash_value: int, stop: int) -> int:
    """Map a hash to [0, stop) by multiplication (Lemire, 2019). `stop` must be below 2³¹."""
    return ((hash_value & 0xFFFFFFFF) * stop) >> 32
