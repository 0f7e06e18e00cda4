"""group_by: one read of a source, and then a dataset for each group that equals the dataset of its rows alone."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from duckdb_tree.data.casts import canonicalize_label, format_values
from duckdb_tree.data.column_matching import find_column_indices
from duckdb_tree.data.column_roles import assign_column_roles
from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.data.column_views import Chunk
from duckdb_tree.data.grouped_rows import GroupedRowStore
from duckdb_tree.errors import Argument, TreeError, suggest_name
from duckdb_tree.features.chunks import FeaturePlan
from duckdb_tree.features.expansion import expand_column
from duckdb_tree.learners.base import BatchLearner
from duckdb_tree.learners.cart import CartLearner
from duckdb_tree.learners.cart_batches import GroupBatch, fit_batch, plan_batches
from duckdb_tree.learners.child_context import ChildContext
from duckdb_tree.limits import MAX_GROUPS
from duckdb_tree.model.model import Model
from duckdb_tree.model.model_set import GroupKey, name_group_in_errors, sort_keys
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.training.binning.column_checks import (
    check_class_count,
    check_classes_repeat,
    check_count_target,
    check_regression_target,
    check_row_count,
    may_be_quantity,
)
from duckdb_tree.training.binning.partitioned_store import PartitionedColumnStore
from duckdb_tree.training.binning.text_checks import check_text_columns
from duckdb_tree.training.dataset import BinnedDataset, DatasetRequirements, bin_rows
from duckdb_tree.training.derivation.documents import has_several_words, is_joined_list
from duckdb_tree.training.objective.target import Target
from duckdb_tree.training.objective.weights import compute_class_factors

_MIN_PARALLEL_CELLS = 1 << 20  # a group of this size gets all threads, and smaller ones get one each

type GroupFunction[Result] = Callable[[Options, BinnedDataset, ExecutionContext], Result]


class GroupedSource:
    """Accepts a source's chunks in any order, and from any number of threads at once."""

    def __init__(
        self, source_columns: Sequence[Column], target_name: str | None, options: Options, context: ExecutionContext
    ) -> None:
        self.key_column = _find_key_column(source_columns, target_name, options)
        # Like the weight, the group column is a feature only if `features` lists it.
        if options.features is None:
            options = replace(options, exclude=(*options.exclude, self.key_column.name))
        self.roles = assign_column_roles(source_columns, target_name, options, expand_column)
        self._plan = FeaturePlan(self.roles.features)
        self.target = self.roles.target
        self._options = options
        self._context = context
        self._store = GroupedRowStore(self.roles, self.key_column, context)

    def append_chunk(self, chunk: Chunk) -> None:
        self._store.append_chunk(self._plan.extend_chunk(chunk))
        self._check_group_count(self._store.group_count - 1)
        if self.target:
            class_count = self._store.dictionary.category_counts[self.roles.target_index]
            check_class_count(self.target, class_count, self._options)

    def fit_models(self, learner: BatchLearner) -> dict[GroupKey, Model]:
        """Return the model of each group that has a row to train on, in the order of the keys, with None last."""
        options = self._finish_reading()
        context = self._context
        models: dict[int, Model] = {}
        serial_context = ChildContext(context, 1)

        def fit_group_batch(batch: GroupBatch) -> None:
            with contextlib.suppress(TreeError):  # its groups are then trained one by one, so that the error names one
                batch_models = fit_batch(self._store, batch, options, serial_context)
                models.update(batch_models)
                self._add_progress(list(batch_models))

        def fit_group(options: Options, dataset: BinnedDataset, context: ExecutionContext) -> Model:
            return type(learner)(options).fit_subset(dataset, context)

        if isinstance(learner, CartLearner) and not self._has_documents():
            batches = plan_batches(self._store, self.roles, options, self._row_counts, context)
            context.parallel_map(fit_group_batch, batches, _MIN_PARALLEL_CELLS * len(batches))
        self._complete_results(models, fit_group, options, learner.requirements)
        for model in models.values():
            model.training_info.update(group_by=self.key_column.name, group_by_type=self.key_column.sql_type)
        return self._sort_results(models)

    def map_groups[Result](
        self, function: GroupFunction[Result], requirements: DatasetRequirements
    ) -> dict[GroupKey, Result]:
        """As `fit_models`, for any function of a group's dataset."""
        results: dict[int, Result] = {}
        self._complete_results(results, function, self._finish_reading(), requirements)
        return self._sort_results(results)

    @functools.cached_property
    def class_counts(self) -> list[int]:
        """The rows of each sorted class in all groups, or [] for regression. Read it after the last chunk."""
        if not self.target or not self.target.is_categorical:
            return []
        order, _ = sort_keys(self._store.get_categories(self.roles.target_index), self.target)
        row_counts = np.zeros(len(order), np.int64)
        for values in self._store.get_values(self.roles.target_index):
            row_counts += np.bincount(values[~np.isnan(values)].astype(np.intp), minlength=len(order))
        return row_counts[order].tolist()

    def _has_documents(self) -> bool:
        """Each group then chooses its own words and elements, so groups cannot be batched."""
        if not self._options.derived_features:
            return False
        indices = [index for index, column in enumerate(self.roles.features) if column.sql_type == "VARCHAR"]
        has_text = any(has_several_words(self.roles.features[i], self._store.get_categories(i)) for i in indices)
        return has_text or any(map(is_joined_list, self.roles.features))

    def _finish_reading(self) -> Options:
        """Return the options of the groups."""
        self._row_counts = self._store.index_groups()
        self._total_row_count = int(self._row_counts.sum())
        check_row_count(self._total_row_count, 0, self.roles)
        self._check_group_count(int(np.count_nonzero(self._row_counts)))
        order, texts = sort_keys(self._store.get_keys(), self.key_column)
        self._keys: dict[int, GroupKey] = dict(zip([*(order + 1).tolist(), 0], [*texts, None], strict=True))
        return self._resolve_options()

    def _complete_results[Result](
        self,
        results: dict[int, Result],
        function: GroupFunction[Result],
        options: Options,
        requirements: DatasetRequirements,
    ) -> None:
        def process_group(group: int, context: ExecutionContext) -> None:
            with name_group_in_errors(self.key_column, self._keys[group]):
                rows = PartitionedColumnStore([self._store.read_groups([group], self.roles, context)], context)
                if rows.row_count:
                    own_options = self._select_class_weights(options, rows)
                    dataset = bin_rows(rows, self.roles, own_options, context, requirements, is_group=True)
                    results[group] = function(own_options, dataset, context)
            self._add_progress([group])

        cell_counts = self._row_counts * len(self.roles.columns)
        parent = self._context
        groups = [group for group in self._keys if cell_counts[group] and group not in results]
        for group in groups:
            if cell_counts[group] >= _MIN_PARALLEL_CELLS:
                process_group(group, ChildContext(parent, parent.thread_count))
        small_groups = [group for group in groups if cell_counts[group] < _MIN_PARALLEL_CELLS]
        serial_context = ChildContext(parent, 1)
        parent.parallel_map(
            lambda group: process_group(group, serial_context), small_groups, _MIN_PARALLEL_CELLS * len(small_groups)
        )

    def _sort_results[Result](self, results: dict[int, Result]) -> dict[GroupKey, Result]:
        check_row_count(len(results), self._total_row_count, self.roles)
        return {key: results[group] for group, key in self._keys.items() if group in results}

    def _add_progress(self, groups: list[int]) -> None:
        self._context.progress += int(self._row_counts[groups].sum()) / self._total_row_count

    def _check_group_count(self, group_count: int) -> None:
        if group_count > MAX_GROUPS:
            argument = Argument("group_by", self.key_column.name)
            reason = t"{argument} has more distinct values than the limit of {MAX_GROUPS:,} groups"
            raise TreeError(reason, "group by a coarser column, or train on some of its values at a time")

    def _resolve_options(self) -> Options:
        """Apply to the whole table the checks that one group could fail by chance."""
        options = self._check_text_columns()
        target = self.target
        if not target:
            return options
        target_index = self.roles.target_index
        if target.is_categorical:
            check_classes_repeat(target, len(self.class_counts), sum(self.class_counts))
        if isinstance(options.class_weight, Mapping):
            classes = format_values(self._store.get_categories(target_index), target)
            compute_class_factors(options.class_weight, Target(target, sorted(classes)), np.ones(len(classes)))
            self._canonical_labels = {label: canonicalize_label(label, target) for label in options.class_weight}
        if may_be_quantity(target, options):
            _, labels = sort_keys(self._store.get_categories(target_index), target)
            check_count_target(target, labels, self.class_counts, options)
            return replace(options, task="classification")
        if target.is_categorical or options.task:
            return options
        distinct_values: set[float] = set()
        for values in self._store.get_values(target_index):
            distinct_values.update(np.unique(values[~np.isnan(values)]).tolist())
            if not distinct_values <= {0, 1}:
                break
        if distinct_values == {0, 1}:
            check_regression_target(target, {"min_value": 0, "max_value": 1, "non_integer_count": 0}, options)
        return replace(options, task="regression")

    def _check_text_columns(self) -> Options:
        """Reject ambiguous text. Return options that declare the other text as categorical."""
        values_by_column = {
            column: self._store.get_categories(index)
            for index, column in enumerate(self.roles.columns)
            if column.type_category is TypeCategory.TEXT and not is_joined_list(column)
        }
        check_text_columns(values_by_column, self.target, self._options)
        names = [column.name for column in values_by_column]
        return replace(self._options, categorical=(*self._options.categorical, *names))

    def _select_class_weights(self, options: Options, rows: PartitionedColumnStore) -> Options:
        """Drop the labels that the group has no rows of."""
        if not isinstance(options.class_weight, Mapping):
            return options
        assert self.target
        values, counts = rows.count_categories(self.roles.target_index)
        classes = set(format_values(values.filter(counts > 0), self.target))
        weights = options.class_weight
        own_weights = {label: weights[label] for label in weights if self._canonical_labels[label] in classes}
        return replace(options, class_weight=own_weights or None)


def _find_key_column(source_columns: Sequence[Column], target_name: str | None, options: Options) -> Column:
    assert options.group_by is not None
    [index] = find_column_indices([options.group_by], source_columns)
    if index is None:
        hint = suggest_name(options.group_by, [column.name for column in source_columns])
        raise TreeError(t"the source has no column {options.group_by!r} (in {Argument('group_by')})", hint)
    column = source_columns[index]
    argument = Argument("group_by", options.group_by)
    if target_name is not None and [index] == find_column_indices([target_name], source_columns):
        raise TreeError(t"{argument} is the target", "group by another column")
    if column.type_category is TypeCategory.OTHER:
        raise TreeError(t"{argument} has the type {column.sql_type}", "cast it to a number, a date or text")
    return replace(column, is_categorical=True)
