"""The scores and counts of keys and documents, which each run fits to its own training rows."""

import functools
from itertools import combinations

import numpy as np

from duckdb_tree.learners.boosting.run_setup import NO_VALIDATION, Validation
from duckdb_tree.learners.boosting.shard import BoostingShard, Shards
from duckdb_tree.limits import MAX_LOOKUP_KEYS, MAX_TOTAL_LOOKUP_KEYS
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.dataset import DatasetMetadata
from duckdb_tree.training.derivation.cross_fitting import (
    LearnedValues,
    ScoredTarget,
    fit_key_statistics,
    fit_list_scores,
)
from duckdb_tree.training.derivation.target_sums import ROW_COUNT, CodeIndices, TargetSums

_MAX_SCORED_CLASSES = 4  # the most frequent ones
_MAX_PAIRED_KEYS = 10
_MAX_PAIR_COUNT = 24
_MAX_PAIR_ROWS = 2_000_000  # pairs times rows
_MIN_REPEATED_FRACTION = 0.3  # of the rows, whose pair must occur in another row
_MIN_REFINEMENT = 1.2  # a pair with fewer values than this times a key's own tells nothing beyond that key


class LearnedFeatures:
    def __init__(self, shards: Shards, metadata: DatasetMetadata, context: ExecutionContext) -> None:
        assert metadata.target
        self._shards = shards
        self._metadata = metadata
        self._target = metadata.target
        self._context = context
        self._values_by_validation: dict[Validation, list[LearnedValues]] = {}
        self._scored_classes = np.zeros(1, np.int64)
        if len(self._target.classes) == 2:
            self._scored_classes = np.ones(1, np.int64)
        elif self._target.classes:
            by_frequency = np.argsort(-np.array(metadata.target_summary["class_counts"]), kind="stable")
            self._scored_classes = np.sort(by_frequency[:_MAX_SCORED_CLASSES])

    def fit_values(self, validation: Validation, training_sums: Array) -> list[LearnedValues]:
        """`training_sums` has the statistics of the rows outside `validation`."""
        if validation not in self._values_by_validation:
            fit_one = functools.partial(self._fit_transform, validation, self._describe_target(training_sums))
            cost = 100 * self._metadata.row_count * len(self._code_indices)
            self._values_by_validation[validation] = self._context.parallel_map(fit_one, self._code_indices, cost)
        return self._values_by_validation[validation]

    def get_final_values(self) -> list[LearnedValues]:
        """Return those that were fitted to all rows."""
        return self._values_by_validation[NO_VALIDATION]

    def _fit_transform(self, validation: Validation, target: ScoredTarget, indices: CodeIndices) -> LearnedValues:
        columns = [self._metadata.coded_columns[index] for index in indices]
        sums = self._sum_targets(indices, validation)
        if columns[0].documents:
            return fit_list_scores(columns[0], indices, sums, target, self._context)
        max_entry_count = min(MAX_LOOKUP_KEYS, MAX_TOTAL_LOOKUP_KEYS // len(self._code_indices))
        return fit_key_statistics(columns, indices, sums, target, max_entry_count)

    def _describe_target(self, training_sums: Array) -> ScoredTarget:
        target = self._target
        weight = training_sums.item(target.weight_index)
        return ScoredTarget(
            labels=tuple(target.classes[index] for index in self._scored_classes) if target.classes else ("",),
            means=training_sums[self._scored_classes] / weight,
            mean_weight=weight / training_sums.item(target.row_count_index),
            unit=target.scale,
        )

    def _sum_targets(self, indices: CodeIndices, validation: Validation) -> TargetSums:
        score_by_label = np.full(self._target.target_count, -1)
        score_by_label[self._scored_classes] = np.arange(len(self._scored_classes))
        return self._shards.query_shards(BoostingShard.sum_targets, indices, validation, score_by_label)

    @functools.cached_property
    def _code_indices(self) -> list[CodeIndices]:
        """Each column, and the pairs of keys that have the most repeated values. The target has no part in this."""
        columns = self._metadata.coded_columns
        row_count = self._metadata.row_count
        max_pair_count = min(_MAX_PAIR_COUNT, _MAX_PAIR_ROWS // row_count)
        keys = [index for index, column in enumerate(columns) if not column.documents]
        keys = sorted(keys, key=lambda index: len(columns[index].values))[: min(_MAX_PAIRED_KEYS, 1 + max_pair_count)]
        repeated_counts = {}
        for pair in combinations(sorted(keys), 2):
            row_counts = self._sum_targets(pair, NO_VALIDATION).sums[:, :, ROW_COUNT].sum(axis=1)
            repeats = row_counts[row_counts > 1].sum() >= _MIN_REPEATED_FRACTION * row_count
            refines = len(row_counts) >= _MIN_REFINEMENT * max(len(columns[index].values) for index in pair)
            if repeats and refines:
                repeated_counts[pair] = np.count_nonzero(row_counts > 1)
        pairs = sorted(repeated_counts, key=lambda pair: -repeated_counts[pair])[:max_pair_count]
        return [*((index,) for index in range(len(columns))), *sorted(pairs)]
