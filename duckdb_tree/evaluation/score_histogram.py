"""The weight of the negative and the positive rows at each distinct probability, for curves over all thresholds."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.runtime.hashing import combine_hash
from duckdb_tree.runtime.intrinsics import bits_to_float, float_to_bits, get_address, prefetch_address
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel, to_uint64

MAX_DISTINCT_SCORES = 250_000
# The precisions that are tried in turn. At the last, all doubles in [0, 1] together are within the limit.
_MANTISSA_BITS = (52, 24, 16, 14, 12, 10, 7)
_EMPTY_SLOT = (-1.0, 0.0, 0.0)  # score, negative weight, positive weight
_PREFETCH_DISTANCE = 16
_MAX_CACHED_SLOT_COUNT = 8192


class Curve(NamedTuple):
    """Float64 arrays: the weight of the rows whose score is at least each threshold, from infinity downwards."""

    thresholds: Array
    false_positives: Array
    true_positives: Array

    def compute_auc(self) -> float | None:
        """Return the area under the ROC curve, or None unless there are both positive and negative rows."""
        _, false_positives, true_positives = self
        area = (np.diff(false_positives) * (true_positives[1:] + true_positives[:-1])).sum() / 2
        return divide_or_none(area, true_positives[-1] * false_positives[-1])

    def compute_average_precision(self) -> float | None:
        precisions = self.true_positives[1:] / (self.true_positives + self.false_positives)[1:]
        return divide_or_none((np.diff(self.true_positives) * precisions).sum(), self.true_positives[-1])


class ScoreHistogram:
    """A hash table that is not thread-safe.

    A tree has few distinct scores, but an ensemble can have one for each row. Beyond MAX_DISTINCT_SCORES they are
    rounded down, so the weights at the remaining thresholds stay exact. Row order does not affect the precision.
    """

    def __init__(self) -> None:
        self._slots = np.full((16, 3), _EMPTY_SLOT)
        self._score_count = 0
        self._precision_index = 0

    def __add__(self, other: ScoreHistogram) -> ScoreHistogram:
        merged = ScoreHistogram()
        merged._precision_index = max(self._precision_index, other._precision_index)
        merged._add_slots(self._slots)
        merged._add_slots(other._slots)
        return merged

    def add_batch(self, scores: Array, is_positive: Array, weights: Array) -> None:
        """Add contiguous (row_count,) arrays: float64 probabilities, bool and float64."""
        start = 0
        while start < len(scores):
            max_count = min(len(self._slots) // 2, MAX_DISTINCT_SCORES)
            dropped_bits = _MANTISSA_BITS[0] - _MANTISSA_BITS[self._precision_index]
            start, self._score_count = _insert_scores(
                scores, is_positive, weights, start, dropped_bits, self._slots, self._score_count, max_count
            )
            if start < len(scores):
                slots = self._slots
                is_at_limit = max_count == MAX_DISTINCT_SCORES
                self._slots = np.full((len(slots) * (1 if is_at_limit else 8), 3), _EMPTY_SLOT)
                self._score_count = 0
                self._precision_index += is_at_limit
                self._add_slots(slots)

    def compute_curve(self) -> Curve:
        slots = self._slots.compress(self._slots[:, 0] >= 0, axis=0)
        slots = np.vstack([(np.inf, 0, 0), slots.take(slots[:, 0].argsort()[::-1], axis=0)])
        return Curve(slots[:, 0], slots[:, 1].cumsum(), slots[:, 2].cumsum())

    def _add_slots(self, slots: Array) -> None:
        slots = slots.compress(slots[:, 0] >= 0, axis=0)
        self.add_batch(slots[:, 0].repeat(2), np.tile([False, True], len(slots)), slots[:, 1:].flatten())


def divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


@jit_inline
def _round_down(score: float, dropped_bits: int) -> float:
    """Round the distance from 0 or from 1, whichever is nearer, so that confident predictions keep their order."""
    mask = (1 << dropped_bits) - 1
    score = score + 0.0 if score <= 1 else 1.0
    if not dropped_bits:
        return score
    lower_half = bits_to_float(float_to_bits(score) & ~mask)
    upper_half = 1 - bits_to_float((float_to_bits(1 - score) + mask) & ~mask)
    return lower_half if score < 0.5 else upper_half


@jit_inline
def _find_first_slot(score: float, slots: Array) -> int:
    return combine_hash(0, float_to_bits(score)) & (len(slots) - 1)


@jit_kernel
def _insert_scores(
    scores: Array,
    is_positive: Array,
    weights: Array,
    start: int,
    dropped_bits: int,
    slots: Array,
    score_count: int,
    max_count: int,
) -> tuple[int, int]:
    """Add the rows from `start` on, until one would exceed `max_count`. Return that row and the new score count."""
    for row in range(start, len(scores)):
        if len(slots) > _MAX_CACHED_SLOT_COUNT:
            later_score = _round_down(scores[min(row + _PREFETCH_DISTANCE, len(scores) - 1)], dropped_bits)
            prefetch_address(get_address(slots) + slots.strides[0] * _find_first_slot(later_score, slots))
        score = _round_down(scores[row], dropped_bits)
        slot = _find_first_slot(score, slots)
        while slots[to_uint64(slot), 0] != score:
            if slots[slot, 0] >= 0:
                slot = (slot + 1) & (len(slots) - 1)
            elif score_count == max_count:
                return row, score_count
            else:
                slots[slot, 0] = score
                score_count = score_count + 1
        slots[to_uint64(slot), 1 + is_positive[row]] += weights[row]
    return len(scores), score_count
