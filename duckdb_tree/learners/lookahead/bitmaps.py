"""A sample as bitmaps, on which one pass of AND and popcount scores every condition for any set of rows.

A branch is one side of a condition: branch c has the rows that satisfy condition c, and branch c + condition_count has
the others. A leaf's score is a constant less its loss, so the best tree has the greatest sum of scores.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.runtime.elementary import compute_log
from duckdb_tree.runtime.intrinsics import count_set_bits
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, to_uint64

# The rows in `mask`, a part of one word, each add `multiplier` to a statistic.
TERM_DTYPE = np.dtype([("mask", np.uint64), ("word", np.int32), ("multiplier", np.int32)])
# A statistic is `scale` times the sum of a range of terms. Bit i of `roles` adds it to row i of the sums.
STATISTIC_DTYPE = np.dtype([("start", np.int64), ("stop", np.int64), ("roles", np.int64), ("scale", np.float64)])
WEIGHT, ROW_COUNT, MEAN, TARGET = range(4)
_MAJORITY, _VALUE, SUM_COUNT = range(4, 7)  # further rows of the sums
EMPTY_SCORE = 1e-300  # of a branch without rows: it adds nothing, and differs from every other score
MAX_VALUE_BITS = 30  # of a term's multiplier

# Work is counted in operations on one condition. These are the costs relative to one term.
_STATISTIC_WORK = 5
_LOGARITHM_WORK = 16
_PASS_WORK = 16


class SampleBitmaps(NamedTuple):
    words: Array  # uint64 (word_count, condition_count): the sample's rows in each condition; condition 0 has all
    terms: Array  # TERM_DTYPE
    statistics: Array  # STATISTIC_DTYPE
    row_count_role: int  # WEIGHT if the rows are unweighted
    min_leaf_rows: float
    is_entropy: bool
    error_weight: float  # the loss also has this multiple of the misclassified weight


def pack_words(bits: Array) -> Array:
    """Convert bool (..., row_count) to uint64 (..., word_count)."""
    packed = np.zeros((*bits.shape[:-1], -(-bits.shape[-1] // 64) * 8), np.uint8)
    packed[..., : -(-bits.shape[-1] // 8)] = np.packbits(bits, axis=-1, bitorder="little")
    return packed.view(np.uint64)


def create_terms(values: Array, first_row: int) -> Array:
    """Return the terms of a statistic to which the rows from `first_row` on add the int64 `values`.

    A word has a term for its minimum, and one for each bit plane of the excess. So sorted values need few terms.
    """
    padding = first_row % 64, -(first_row + len(values)) % 64
    is_member = np.pad(np.ones(len(values), np.bool_), padding)
    values = np.pad(values, padding, "edge").reshape(-1, 64)
    minimums = values.min(axis=1)
    excess = (values - minimums[:, None]).ravel()
    bit_planes = 1 << np.arange(int(excess.max()).bit_length())
    terms = np.empty((len(bit_planes) + 1, len(minimums)), TERM_DTYPE)
    terms["mask"] = pack_words(np.vstack([is_member, is_member & (excess & bit_planes[:, None] != 0)]))
    terms["word"] = first_row // 64 + np.arange(len(minimums))
    terms["multiplier"][0] = minimums
    terms["multiplier"][1:] = bit_planes[:, None]
    return terms.T[(terms["mask"] != 0).T & (terms["multiplier"] != 0).T]


@jit_internal
def score_branches(sample: SampleBitmaps, path: Array, counts: Array, sums: Array, scores: Array) -> int:
    """Write the score of each branch within the rows that are in all branches of `path`, and return the work done.

    A branch with too few rows scores -inf. `counts` is int64 (condition_count,) scratch, and `sums` is float64
    (SUM_COUNT, branch_count).
    """
    words = sample.words
    condition_count = len(counts)
    work = _PASS_WORK
    for role in range(_VALUE):
        for branch in range(len(scores)):
            sums[role, branch] = 0.0
    targets = sums[TARGET]
    weights = sums[WEIGHT]
    row_counts = sums[sample.row_count_role]
    majorities = sums[_MAJORITY]
    values = sums[_VALUE]
    right_values = sums[_VALUE, condition_count:]
    for statistic in sample.statistics:
        term_count = 0
        for index in range(statistic.start, statistic.stop):
            term = sample.terms[index]
            mask = term.mask
            multiplier = term.multiplier
            word = words[term.word]
            for branch in path:
                mask &= word[branch] if branch < condition_count else ~word[branch - condition_count]
            if mask:
                if not term_count:
                    for condition in range(condition_count):
                        counts[condition] = 0
                for condition in range(condition_count):
                    counts[condition] += count_set_bits(mask & word[condition]) * multiplier
                term_count += 1
        if not term_count:
            continue
        work += term_count + _STATISTIC_WORK
        if sample.is_entropy:
            work += _LOGARITHM_WORK
        total = counts[0]
        scale = statistic.scale
        for condition in range(condition_count):
            count = counts[condition]
            values[condition] = count * scale
            right_values[condition] = (total - count) * scale
        if _has_role(statistic, TARGET) and sample.error_weight:
            for branch in range(len(scores)):
                majorities[branch] = max(majorities[branch], values[branch])
        for role in range(TARGET + 1):
            if _has_role(statistic, role):
                _accumulate_values(values, role == TARGET, sample.is_entropy, sums[to_uint64(role)])
    # The loss is Σy² − (Σy)² / weight over the class indicators or the target, or else weight × entropy.
    for branch in range(len(scores)):
        weight = weights[branch]
        score = targets[branch] - weight * compute_log(weight) if sample.is_entropy else targets[branch] / weight
        score += sample.error_weight * majorities[branch]
        score = score if row_counts[branch] >= sample.min_leaf_rows else -np.inf
        scores[branch] = score if weight else EMPTY_SCORE
    return work * condition_count


@jit_inline
def _has_role(statistic: Record, role: int) -> bool:
    return (statistic.roles >> role) & 1 != 0


@jit_inline
def _accumulate_values(values: Array, is_target: bool, is_entropy: bool, out: Array) -> None:
    if is_target and is_entropy:
        for index in range(len(out)):
            out[index] += values[index] * compute_log(values[index])
    else:
        for index in range(len(out)):
            out[index] += values[index] * (values[index] if is_target else 1.0)
