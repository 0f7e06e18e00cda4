"""An upper bound on the gain of the thresholds within a block of a feature's values, from the sums at its two edges.

Let a target statistic sum to `s` on the left side, of weight `w`, and to `S` in the node, of weight `W`. Its deviation
is `s * W - S * w`, and the gain is the sum of the squared deviations over `w * (W - w) * W`. With `S` for the last `W`,
that sum is Pearson's chi-squared statistic, which is at least the entropy gain.

bin_blocks.py applies the bound to a histogram, and growth/list_intervals.py to an attribute list.
"""

from duckdb_tree.runtime.jit import Array, jit_inline
from duckdb_tree.training.splitting.types import SearchNode

GAIN_TOLERANCE = 1e-9  # relative; far above the rounding error of a gain
BOUND_TOLERANCE = 1e-11  # relative; far above the rounding error of a bound's terms
_MAX_EXACT_WEIGHT = 2**52  # so that all sums are exact as doubles


@jit_inline
def has_exact_weights(node: SearchNode) -> bool:
    return node.sums[node.layout.weight_index] <= _MAX_EXACT_WEIGHT


@jit_inline
def add_class_bounds(
    sums: Array, weights: Array, total: float, total_weight: float, offset: float, scale: float, out: Array
) -> None:
    """Add to `out`, for each block, `scale` times a bound on one class's squared deviation within that block.

    `sums` and `weights` are the left side's at the `len(out) + 1` edges. `offset` is added to every deviation.
    """
    for block in range(len(out)):
        class_weight = sums[block + 1] - sums[block]
        other_weight = weights[block + 1] - weights[block] - class_weight
        deviation = sums[block] * total_weight - total * weights[block] + offset
        rise = class_weight * (total_weight - total)
        fall = other_weight * total
        out[block] += scale * bound_squared_deviation(deviation, rise, fall, total, total_weight)


@jit_inline
def bound_squared_deviation(deviation: float, rise: float, fall: float, total: float, total_weight: float) -> float:
    """The deviation starts at `deviation`. The block's rows raise it by `rise` and lower it by `fall`, in any order."""
    magnitude = select_max(deviation + rise, fall - deviation) + BOUND_TOLERANCE * abs(total) * total_weight
    return magnitude * magnitude


@jit_inline
def find_min_weight_product(low: float, high: float, total_weight: float) -> float:
    """Return the minimum of `w * (W - w)` for `w` from `low` to `high`. It is concave, so that is at an end."""
    return select_min(low * (total_weight - low), high * (total_weight - high))


@jit_inline
def select_max(first: float, second: float) -> float:
    """One instruction, unlike `max`, which has to handle NaN."""
    return first if first > second else second


@jit_inline
def select_min(first: float, second: float) -> float:
    return first if first < second else second
