"""Fits the learned features to one set of training rows, by cross-fitting (see target_sums.py)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from duckdb_tree.features import key_statistics, list_scores
from duckdb_tree.features.base import Feature
from duckdb_tree.features.key_statistics import KeyStatistics
from duckdb_tree.features.list_scores import ListScores, compute_scores
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.derivation.coded_columns import CodedColumn
from duckdb_tree.training.derivation.ridge import fit_element_weights
from duckdb_tree.training.derivation.target_sums import (
    ALL_FOLDS,
    FIRST_TARGET,
    FOLD_COUNT,
    ROW_COUNT,
    WEIGHT,
    CodeIndices,
    RowIds,
    TargetSums,
)

_PRIOR_ROWS = 5  # a key's mean is shrunk as if it had this many further rows at the overall mean
_KEY_BIN_COUNT = 64
_DOCUMENT_BIN_COUNT = 250
_SAMPLE_SIZE = 2048  # of the values from which bins are chosen
_SCORE_BITS = 20


@dataclass(frozen=True, kw_only=True)
class ScoredTarget:
    """What scores predict: the target's value, or the indicators of some classes. Sums are in quantized units."""

    labels: tuple[str, ...]  # as in `KeyStatistics`
    means: Array  # float64 (score_count,): the training rows' sum over their weight
    mean_weight: float
    unit: float  # converts a difference of such means to the target's own unit


class LearnedValues(NamedTuple):
    """The features of one transform for every id, from which a shard bins its rows."""

    code_indices: CodeIndices
    ids: Array  # int64 (id_count,), ascending
    values: Array  # float32 (feature_count, id_count + 1, FOLD_COUNT + 1); the last id stands for all others
    binnings: list[FeatureBinning]

    def bin_rows(self, row_ids: RowIds, rows: Array, folds: Array, out: Array) -> None:
        """Fill (feature_count, row_count) `out`, for the indices `rows` into `row_ids` and `folds`."""
        positions = self.ids.searchsorted(row_ids.ids)
        positions[np.append(self.ids, -2)[positions] != row_ids.ids] = len(self.ids)
        cells = positions[row_ids.id_indices[rows]] * (FOLD_COUNT + 1) + folds[rows]
        for values, binning, bins in zip(self.values, self.binnings, out, strict=True):
            bins[:] = binning.max_values.astype(np.float32).searchsorted(values.take(cells))  # NaN is last


def fit_key_statistics(
    columns: list[CodedColumn], code_indices: CodeIndices, sums: TargetSums, target: ScoredTarget, max_entry_count: int
) -> LearnedValues:
    row_counts = sums.sums[:, :, ROW_COUNT].sum(axis=1)
    kept = np.sort(np.argsort(-row_counts, kind="stable")[: min(max_entry_count, np.count_nonzero(row_counts))])
    ids = sums.ids[kept]
    row_counts = row_counts[kept]
    weights, residuals = _sum_other_folds(sums.sums[kept], target)
    scores = _round_scores(residuals / (weights + _PRIOR_ROWS)[:, :, None])

    values = np.zeros((1 + len(target.labels), len(ids) + 1, FOLD_COUNT + 1), np.float32)
    values[0, :-1] = row_counts[:, None]
    values[0, :-1, :ALL_FOLDS] -= 1  # a new row does not count itself either
    values[1:, :-1] = scores.transpose(2, 0, 1)
    codes = [ids] if len(code_indices) == 1 else [ids >> 32, ids & 0xFFFFFFFF]
    transform = KeyStatistics(
        inputs=tuple(column.column for column in columns),
        score_labels=target.labels,
        keys=tuple(column.values.take(own_codes) for column, own_codes in zip(columns, codes, strict=True)),
        row_counts=row_counts,
        scores=np.ascontiguousarray(scores[:, ALL_FOLDS].T),
    )
    features = [transform.create_feature(part) for part in (key_statistics.COUNT, *range(len(target.labels)))]
    return LearnedValues(code_indices, ids, values, _fit_bins(features, values, row_counts, _KEY_BIN_COUNT))


def fit_list_scores(
    column: CodedColumn, code_indices: CodeIndices, sums: TargetSums, target: ScoredTarget, context: ExecutionContext
) -> LearnedValues:
    assert column.documents
    lists, lengths = column.encoded_documents
    document_count = len(lengths)
    score_count = len(target.labels)
    document_sums = np.zeros((document_count, *sums.sums.shape[1:]), np.int64)
    document_sums[sums.ids] = sums.sums
    weights, residuals = _sum_other_folds(document_sums, target)
    element_count = len(column.documents.elements)
    element_weights = fit_element_weights(
        lists, element_count, weights.repeat(score_count, axis=1), residuals.reshape(document_count, -1), context
    )
    element_weights = _round_scores(element_weights)

    values = np.full((1 + score_count, document_count + 1, FOLD_COUNT + 1), np.nan, np.float32)
    values[0, :-1] = lengths[:, None]
    values[1:, :-1] = compute_scores(lists, element_weights).reshape(residuals.shape).transpose(2, 0, 1)
    transform = ListScores(
        inputs=(column.column,),
        score_labels=target.labels,
        elements=column.documents.elements,
        row_counts=column.documents.row_counts,
        weights=np.ascontiguousarray(element_weights[:, ALL_FOLDS * score_count :]),
    )
    features = [transform.create_feature(part) for part in (list_scores.COUNT, *range(score_count))]
    row_counts = document_sums[:, :, ROW_COUNT].sum(axis=1)
    binnings = _fit_bins(features, values, row_counts, _DOCUMENT_BIN_COUNT)
    return LearnedValues(code_indices, np.arange(document_count), values, binnings)


def _sum_other_folds(sums: Array, target: ScoredTarget) -> tuple[Array, Array]:
    """Return the weight, in rows, and the centered target that each fold's scores come from.

    They are float64 (id_count, FOLD_COUNT + 1) and (id_count, FOLD_COUNT + 1, score_count). All folds are centered on
    the same mean, since a fold's own mean would reveal its targets.
    """
    totals = sums.sum(axis=1, keepdims=True)
    other_sums = np.concatenate([totals - sums, totals], axis=1)
    weights = other_sums[:, :, WEIGHT]
    residuals = other_sums[:, :, FIRST_TARGET:] - weights[:, :, None] * target.means
    return weights / target.mean_weight, residuals * (target.unit / target.mean_weight)


def _round_scores(scores: Array) -> Array:
    """Round to multiples of a power of two, so that a float32 holds each, and their sums are exact."""
    step = math.ldexp(1, math.frexp(np.abs(scores).max(initial=0))[1] - _SCORE_BITS)
    return np.rint(scores / step) * step + 0.0


def _fit_bins(features: list[Feature], values: Array, row_counts: Array, bin_count: int) -> list[FeatureBinning]:
    """Return quantile bins from a systematic sample of the rows. They cover all numbers, as any may occur."""
    ranks = (np.arange(_SAMPLE_SIZE) + 0.5) * (row_counts.sum() / _SAMPLE_SIZE)
    sampled_ids = row_counts.cumsum().searchsorted(ranks)
    sampled_folds = np.arange(_SAMPLE_SIZE) % FOLD_COUNT
    binnings = []
    for feature, feature_values in zip(features, values, strict=True):
        sample = np.sort(np.append(feature_values[sampled_ids, sampled_folds], feature_values[-1, 0]))
        quantiles = sample[np.linspace(0, _SAMPLE_SIZE, bin_count).astype(np.int64)[:-1]]
        upper_bounds = np.unique(np.append(quantiles[~np.isnan(quantiles)], np.inf))
        lower_bounds = np.nextafter(np.append(-np.inf, upper_bounds[:-1]), np.inf)
        binning = FeatureBinning(
            column=feature,
            has_nan=False,
            row_counts=np.zeros(len(upper_bounds), np.int64),
            missing_count=int(np.isnan(feature_values[-1, 0])),
            min_values=lower_bounds,
            max_values=upper_bounds,
        )
        binnings.append(binning)
    return binnings
