"""The rows that the search sees: all of a small table, and otherwise a systematic sample in the order of a hash.

Identical rows are adjacent in that order, so the sample depends neither on row order nor on the shards.
"""

from dataclasses import dataclass

import numpy as np

from duckdb_tree.learners.lookahead.bitmaps import (
    MAX_VALUE_BITS,
    MEAN,
    ROW_COUNT,
    STATISTIC_DTYPE,
    TARGET,
    WEIGHT,
    SampleBitmaps,
    create_terms,
    pack_words,
)
from duckdb_tree.learners.lookahead.conditions import Condition
from duckdb_tree.learners.lookahead.rows import LookaheadRows, RowQuery, get_class_shift
from duckdb_tree.runtime.arrays import concatenate_records
from duckdb_tree.runtime.elementary import LN_2
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.objective.target import Target
from duckdb_tree.training.splitting.gain import compute_impurities
from duckdb_tree.training.splitting.types import SplitParameters

_MIN_CLASS_FRACTION = 0.25  # of the sample's mean class size, which a rare class gets if it has that many rows


@dataclass(frozen=True)
class Sample:
    """Its arrays have an element for each row, and are sorted by class and weight, and then by target."""

    target: Target
    bins: dict[int, Array]  # by feature
    labels: Array  # int64: zeros for regression
    row_counts: Array  # float64: how many of the table's rows the row represents
    weights: Array  # float64: those rows' weight, on a scale where its mean is 1
    targets: Array  # float64: `weights`, for regression times the target's deviation in standard deviations

    @classmethod
    def draw_rows(cls, query: RowQuery, target: Target, features: list[int], size: int) -> Sample:
        """Draw about `size` rows, and only `features` of them."""
        shift = get_class_shift(target.target_count)
        offsets = query(LookaheadRows.count_smaller_keys, np.arange(target.target_count + 1) << shift)
        class_counts = np.diff(offsets)
        fractions = np.maximum(class_counts / offsets[-1], _MIN_CLASS_FRACTION / len(class_counts))
        sizes = np.minimum(np.ceil(size * fractions).astype(np.int64), class_counts)
        labels = np.arange(len(sizes)).repeat(sizes)
        indices = np.arange(len(labels)) - (sizes.cumsum() - sizes)[labels]
        ranks = offsets[labels] + (2 * indices + 1) * class_counts[labels] // (2 * sizes[labels])
        keys = labels << shift
        for bit in reversed(range(shift)):  # a binary search for the key of each rank
            keys |= (query(LookaheadRows.count_smaller_keys, keys | 1 << bit) <= ranks) << bit
        columns = query(LookaheadRows.fetch_rows, keys, features)
        if columns[0].max() > 1:  # identical rows are in several shards
            columns = columns // columns[0]

        values = columns[1 + len(features) :]
        row_counts = class_counts[labels] / sizes[labels]
        weights = row_counts * (values[1] if target.is_weighted else 1)
        weights = weights / weights.mean()
        targets = weights
        if target.is_regression:
            deviations = values[0] / (values[1] if target.is_weighted else 1)
            deviations -= np.average(deviations, weights=weights)
            targets = weights * deviations / (np.sqrt(np.average(deviations**2, weights=weights)) or 1)
        order = np.lexsort([targets, weights, labels])
        bins = {feature: column[order].astype(np.int32) for feature, column in zip(features, columns[1:], strict=False)}
        return cls(target, bins, labels[order], row_counts[order], weights[order], targets[order])

    def compute_loss(self, is_entropy: bool) -> float:
        """Return the loss of a single leaf, in the units of the bitmaps' scores."""
        if self.target.is_regression:
            return len(self.labels)
        frequencies = np.bincount(self.labels, self.weights) / len(self.labels)
        return len(self.labels) * compute_impurities(frequencies[None], is_entropy)[0] * (LN_2 if is_entropy else 1)

    def build_bitmaps(
        self, conditions: list[Condition], parameters: SplitParameters, error_weight: float, precision: int
    ) -> SampleBitmaps:
        """Condition i becomes the bitmaps' i + 1. Values are rounded to `precision` bits below their mean magnitude."""
        target = self.target
        row_count = len(self.labels)
        bits = [np.ones(row_count, np.bool_)]
        bits += [condition.test_bins(self.bins[condition.feature]) for condition in conditions]
        # Each statistic's first row, values and roles.
        if target.is_regression:
            sources = [(0, self.targets, 1 << TARGET | 1 << MEAN), (0, self.weights, 1 << WEIGHT)]
        else:
            labels, starts = np.unique(self.labels, return_index=True)
            roles = np.full(len(labels), 1 << TARGET | 1 << WEIGHT)
            if len(target.classes) == 2:  # a mean is the frequency of the second class
                roles[labels == 1] |= 1 << MEAN
            sources = list(zip(starts, np.split(self.weights, starts[1:]), roles, strict=True))
        if target.is_weighted:
            sources.append((0, self.row_counts, 1 << ROW_COUNT))

        precision = min(precision, MAX_VALUE_BITS - 1 - row_count.bit_length())
        terms = []
        statistics = []
        offset = 0
        for first_row, values, statistic_roles in sources:
            scale = (np.abs(values).mean() or 1) / 2**precision
            integers = np.rint(values / scale).astype(np.int64)
            integers[(integers == 0) & (values > 0)] = 1  # no row may be left without weight
            terms.append(create_terms(integers, first_row))
            stop = offset + len(terms[-1])
            statistics.append((offset, stop, statistic_roles, scale))
            offset = stop
        # Unweighted rows are counted by their weights.
        rows_per_unit = 1.0 if target.is_weighted else self.row_counts.mean()
        return SampleBitmaps(
            np.ascontiguousarray(pack_words(np.array(bits)).T),
            concatenate_records(terms),
            np.array(statistics, STATISTIC_DTYPE),
            ROW_COUNT if target.is_weighted else WEIGHT,
            float((parameters.min_leaf_rows - 0.5) / rows_per_unit),
            parameters.is_entropy,
            error_weight,
        )
