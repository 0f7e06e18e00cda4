"""The task of a report, for one model or for each group of a ModelSet."""

from typing import Any, NoReturn

import pyarrow as pa

from duckdb_tree.errors import InternalFunctionError
from duckdb_tree.evaluation.metrics import choose_positive_class
from duckdb_tree.interfaces.sql.grouped_tasks import GroupedLeafTask, GroupedRowTask
from duckdb_tree.interfaces.sql.jobs import CallbackTask, Task
from duckdb_tree.interfaces.sql.reports import GroupLabel, ReportSpec, find_report, load_factory
from duckdb_tree.interfaces.sql.tasks import Call
from duckdb_tree.model.calibration import CALIBRATION_KEY
from duckdb_tree.model.model import Model
from duckdb_tree.model.model_set import ModelSet
from duckdb_tree.model.node_table.writer import LazyNodeTable, write_node_table
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.training.pruning.pruner import prune_model

type Arguments = dict[str, Any]


def create_report_task(call: Call) -> Task:
    call.limit_memory()
    spec = find_report(call.function, call.arguments)
    create_task = call.load_model().bind_function(_create_task, _create_grouped_task)
    return create_task(spec, call.arguments, call.context)


def create_pruned_node_table(model: Model, **arguments: Any) -> pa.Table:
    return write_node_table(prune_model(model, **arguments))


class _PaddedNodeTable(LazyNodeTable):
    """It has NULLs in the columns of `schema` that belong to other kinds of model."""

    def __init__(self, model: Model, schema: pa.Schema) -> None:
        super().__init__(model)
        self._schema = schema

    def slice(self, offset: int, length: int) -> pa.Table:
        return pa.concat_tables([self._schema.empty_table(), super().slice(offset, length)], promote_options="default")


def _create_task(model: Model, spec: ReportSpec, arguments: Arguments, context: ExecutionContext) -> Task:
    factory = load_factory(spec.factory_path)
    if spec.takes_context:
        arguments = arguments | {"context": context}
    if spec.returns_model:
        task = factory(model, **arguments)
        return CallbackTask(task.append_chunk, lambda: _PaddedNodeTable(task.compute_result(), spec.schema))
    if spec.takes_source:
        return factory(model, **arguments)
    return CallbackTask(_reject_chunk, lambda: factory(model, **arguments))


def _create_grouped_task(
    model_set: ModelSet, spec: ReportSpec, arguments: Arguments, context: ExecutionContext
) -> Task:
    arguments_by_group = _assign_group_arguments(model_set, spec, arguments)

    def create_task(group: int) -> Task:
        return _create_task(model_set.get_group(group), spec, arguments_by_group[group], context)

    if _can_share_traversal(model_set, spec, arguments):
        return GroupedLeafTask(model_set, arguments_by_group, create_task, context, arguments["weight"])
    needs_rows = spec.takes_source and not spec.returns_model
    task = GroupedRowTask(model_set, arguments_by_group, create_task, context, needs_rows=needs_rows)
    if spec.key_factory_path and len(model_set.keys) > 1:  # a single group needs no group column
        task.ungrouped_task = load_factory(spec.key_factory_path)(model_set, **arguments)
    return task


def _can_share_traversal(model_set: ModelSet, spec: ReportSpec, arguments: Arguments) -> bool:
    """One traversal for all groups saves 57% of the CPU time of evaluating 120 small trees."""
    is_ensemble = bool(model_set.kind_spec.tree_count_path)
    needs_rows = any(item.needs_rows and isinstance(arguments[item.name], str) for item in spec.parameters)
    if is_ensemble or needs_rows or not spec.takes_leaves:
        return False
    return not any(CALIBRATION_KEY in model.training_info for model in model_set.models)


def _assign_group_arguments(model_set: ModelSet, spec: ReportSpec, arguments: Arguments) -> dict[int, Arguments]:
    """Return the arguments of each group that has a result. The first group's task validates the user's."""
    if spec.group_label is not GroupLabel.SELECTS_GROUPS and arguments["label"] is None:
        arguments = arguments | {"label": _choose_default_label(model_set)}
    label = arguments.get("label")
    groups = model_set.select_groups(label, arguments.get("tree_id"))
    needs_label = spec.group_label is GroupLabel.REQUIRED or arguments.get("threshold") is not None
    if needs_label and label is None:  # each group then takes its own default, which one of a single class lacks
        groups = [group for group in groups if len(model_set.models[group].classes) != 1] or groups
    arguments_by_group = dict.fromkeys(groups, arguments)
    if spec.group_label is GroupLabel.OPTIONAL:
        unlabeled_arguments = arguments | {name: None for name in ("label", "threshold") if name in arguments}
        for group in range(len(model_set.keys)):
            arguments_by_group.setdefault(group, unlabeled_arguments)
    return arguments_by_group


def _choose_default_label(model_set: ModelSet) -> str | None:
    """Return the rarer of two classes in all groups together, so that a threshold or a cost means the same in each."""
    row_counts = dict.fromkeys(model_set.classes, 0)
    for model in model_set.models:
        for label, row_count in zip(model.classes, model.count_training_classes().tolist(), strict=True):
            row_counts[label] += row_count
    positive_class = choose_positive_class([*row_counts.values()])
    return None if positive_class is None else model_set.classes[positive_class]


def _reject_chunk(chunk: Any) -> NoReturn:
    raise InternalFunctionError
