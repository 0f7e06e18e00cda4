"""The tasks of the table functions that take a model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import pyarrow as pa

from duckdb_tree.errors import InternalFunctionError
from duckdb_tree.evaluation.confusion import ConfusionEvaluator
from duckdb_tree.evaluation.drift import DriftDetector
from duckdb_tree.evaluation.metrics import choose_positive_class
from duckdb_tree.evaluation.metrics_evaluator import create_metrics_evaluator
from duckdb_tree.evaluation.threshold_sweep import ThresholdSweep
from duckdb_tree.inspection.importance import compute_feature_importance
from duckdb_tree.inspection.permutation_importance import PermutationImportance
from duckdb_tree.inspection.rules import extract_rules
from duckdb_tree.interfaces.sql.grouped_tasks import GroupedLeafTask, GroupedRowTask
from duckdb_tree.interfaces.sql.jobs import CallbackTask, Task
from duckdb_tree.interfaces.sql.tasks import Call
from duckdb_tree.model.grouped import GroupedModel
from duckdb_tree.model.model import Model
from duckdb_tree.model.node_table.writer import write_node_table
from duckdb_tree.training.pruning.pruner import prune_model

_EVALUATORS: dict[str, Callable[..., Task]] = {
    "tree_evaluate": create_metrics_evaluator,
    "tree_confusion": ConfusionEvaluator,
    "tree_detect_drift": DriftDetector.from_model,
    "tree_sweep_thresholds": ThresholdSweep,
}
_LABEL_EVALUATORS = ("tree_evaluate", "tree_confusion", "tree_sweep_thresholds")
_MODEL_FUNCTIONS: dict[str, Callable[..., pa.RecordBatch | pa.Table]] = {
    "tree_rules": extract_rules,
    "tree_importance": compute_feature_importance,
    "tree_prune": lambda model, **arguments: write_node_table(prune_model(model, **arguments)),
}


def create_report_task(call: Call) -> Task:
    call.limit_memory()
    model = call.get_model()
    return _create_grouped_task(call, model) if isinstance(model, GroupedModel) else _create_task(call, model)


def _create_task(call: Call, model: Model) -> Task:
    if not _takes_source(call):
        return CallbackTask(_reject_chunk, lambda: _MODEL_FUNCTIONS[call.function](model, **call.arguments))
    if call.function == "tree_importance":
        return PermutationImportance(model, call.context, **call.arguments)
    return _EVALUATORS[call.function](model, **call.arguments)


def _takes_source(call: Call) -> bool:
    """Of the overloads of tree_importance, only the one with a source has arguments."""
    return call.function in _EVALUATORS or (call.function == "tree_importance" and bool(call.arguments))


def _create_grouped_task(call: Call, model: GroupedModel) -> Task:
    """A group that lacks the requested class or tree has no result, unless it has one without those arguments."""
    label = call.arguments.get("label")
    if label is None and call.function in _LABEL_EVALUATORS and (label := _choose_default_label(model)) is not None:
        call = replace(call, arguments=call.arguments | {"label": label})
    groups = model.select_groups(label, call.arguments.get("tree_id"))
    if label is None and (call.function == "tree_sweep_thresholds" or call.arguments.get("threshold") is not None):
        groups = [group for group in groups if len(model.models[group].classes) != 1] or groups  # no default label
    calls = dict.fromkeys(groups, call)
    if call.function in ("tree_evaluate", "tree_confusion"):
        plain_call = replace(call, arguments=call.arguments | {"label": None, "threshold": None})
        calls = {group: calls.get(group, plain_call) for group in (*groups, *range(len(model.keys)))}

    def create_task(group: int) -> Task:
        return _create_task(calls[group], model.get_group(group))

    if model.kind == "tree" and call.function in ("tree_evaluate", "tree_confusion", "tree_sweep_thresholds"):
        return GroupedLeafTask(model, calls, create_task, call.context, call.arguments["weight"])
    task = GroupedRowTask(model, calls, create_task, call.context, needs_rows=_takes_source(call))
    if call.function == "tree_detect_drift" and len(model.keys) > 1:  # a single group needs no group column
        task.ungrouped_task = DriftDetector.from_group_column(model)
    return task


def _choose_default_label(model: GroupedModel) -> str | None:
    """Return the rarer of two classes in all groups together, so that a threshold or a cost means the same in each."""
    row_counts = dict.fromkeys(model.classes, 0)
    for group_model in model.models:
        for label, row_count in zip(group_model.classes, group_model.count_training_classes().tolist(), strict=True):
            row_counts[label] += row_count
    positive_class = choose_positive_class([*row_counts.values()])
    return None if positive_class is None else model.classes[positive_class]


def _reject_chunk(chunk: Any) -> NoReturn:
    raise InternalFunctionError
