"""The tasks of the SQL functions that learn from a source."""

from collections.abc import Callable
from functools import partial
from typing import Any

from duckdb_tree.errors import TreeError
from duckdb_tree.evaluation.folds import TooFewRowsError
from duckdb_tree.evaluation.schemas import FOLD_METRICS_SCHEMA
from duckdb_tree.interfaces.sql.grouped_tasks import GroupedResult
from duckdb_tree.interfaces.sql.jobs import CallbackTask, Task
from duckdb_tree.interfaces.sql.ordered_task import OrderedTask
from duckdb_tree.interfaces.sql.tasks import Call
from duckdb_tree.learners.base import BatchLearner, StreamLearner
from duckdb_tree.learners.grouped import GroupedSource
from duckdb_tree.learners.registry import DEFAULT_MODEL_KIND, LEARNERS, MODEL_LEARNERS, LearnerSpec, parse_learner
from duckdb_tree.model.node_table.writer import LazyNodeTable
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.training.dataset import BinnedDataset, DatasetBuilder, DatasetRequirements
from duckdb_tree.training.histogram.reports import build_bitmap_table, build_count_table
from duckdb_tree.training.row_sample import RowSample

_LEARNER_BY_FUNCTION = {
    function: spec for spec in LEARNERS.values() for function in (spec.train_function, spec.update_function) if function
}


def create_training_task(call: Call) -> Task:
    spec = _LEARNER_BY_FUNCTION[call.function]
    options = spec.parse_options(call.arguments, call.time_zone)
    if spec.is_stream:
        return _create_stream_task(
            spec.load_class().start_model(call.columns, _get_target(call), options, call.context)
        )
    return _create_fitting_task(call, spec, options)


def create_model_task(call: Call) -> Task:
    spec, options = parse_learner(call.arguments, MODEL_LEARNERS, DEFAULT_MODEL_KIND, call.time_zone)
    return _create_fitting_task(call, spec, options)


def _create_fitting_task(call: Call, spec: LearnerSpec, options: Options) -> Task:
    learner: BatchLearner = spec.load_class()(options)
    target_name = _get_target(call) if spec.is_supervised else None
    if options.group_by is not None:
        source = _create_grouped_source(call, target_name, learner.options, learner)
        return CallbackTask(source.append_chunk, lambda: GroupedResult.from_models(source.fit_models(learner)))
    if learner.max_source_rows:
        return _create_sampling_task(call, target_name, learner, learner.max_source_rows)
    return _create_batch_task(
        call, options, learner, learner.requirements, lambda data: LazyNodeTable(learner.fit_model(data, call.context))
    )


def create_update_task(call: Call) -> Task:
    learner_class = _LEARNER_BY_FUNCTION[call.function].load_class()
    # No kind that resumes has groups, so the learner rejects a group's model by its kind.
    model = call.load_model().bind_function(lambda model: model, lambda model_set: model_set.get_group(0))()
    return _create_stream_task(learner_class.resume_model(model, call.columns, call.context))


def create_cross_validation_task(call: Call) -> Task:
    from duckdb_tree.learners.cross_validation import CrossValidator  # training alone does not need prediction

    validator = CrossValidator(call.arguments, call.time_zone)
    if validator.options.group_by is not None:
        source = _create_grouped_source(call, _get_target(call), validator.options, validator.learner)

        def validate_group(options: Options, dataset: BinnedDataset, context: ExecutionContext) -> Any:
            arguments = call.arguments | options.select_values(["class_weight", "task"])
            try:
                return CrossValidator(arguments, call.time_zone).validate_dataset(dataset, context, source.class_counts)
            except TooFewRowsError:
                return FOLD_METRICS_SCHEMA.empty_table()

        map_groups = partial(source.map_groups, validate_group, validator.requirements)
        return CallbackTask(source.append_chunk, lambda: GroupedResult.from_results(map_groups()))
    validate_dataset = partial(validator.validate_dataset, context=call.context)
    return _create_batch_task(call, validator.options, validator.learner, validator.requirements, validate_dataset)


def create_bitmap_task(call: Call) -> Task:
    builder = _create_builder(call, None, Options.parse_arguments(call.arguments))
    task = CallbackTask(builder.append_chunk, lambda: build_bitmap_table(builder.build_dataset(), call.context))
    return OrderedTask(task)


def create_count_task(call: Call) -> Task:
    builder = _create_builder(call, _get_target(call), Options.parse_arguments(call.arguments))
    return CallbackTask(builder.append_chunk, lambda: build_count_table(builder.build_dataset(), call.context))


def _create_batch_task(
    call: Call,
    options: Options,
    learner: BatchLearner,
    requirements: DatasetRequirements,
    compute_result: Callable[[BinnedDataset], Any],
) -> Task:
    builder = _create_builder(call, _get_target(call), options)
    assert builder.roles.target is not None
    learner.validate_target(builder.roles.target)
    return CallbackTask(builder.append_chunk, lambda: compute_result(builder.build_dataset(requirements)))


def _create_sampling_task(call: Call, target_name: str | None, learner: BatchLearner, capacity: int) -> Task:
    builder = _create_builder(call, target_name, learner.options)
    sample = RowSample(builder.roles.columns, capacity, learner.options.seed)

    def fit_sample() -> LazyNodeTable:
        for chunk in sample.iter_chunks():
            builder.append_chunk(chunk)
        model = learner.fit_model(builder.build_dataset(learner.requirements), call.context)
        model.training_info["rows_used"] = sample.source_row_count
        return LazyNodeTable(model)

    return CallbackTask(sample.append_chunk, fit_sample)


def _create_stream_task(learner: StreamLearner) -> Task:
    return OrderedTask(CallbackTask(learner.append_chunk, lambda: LazyNodeTable(learner.finish_model())))


def _create_builder(call: Call, target_name: str | None, options: Options) -> DatasetBuilder:
    """This also sets the memory limit of the call's context."""
    call.limit_memory(options.memory_limit)
    return DatasetBuilder(call.columns, target_name, options, call.context)


def _create_grouped_source(
    call: Call, target_name: str | None, options: Options, learner: BatchLearner
) -> GroupedSource:
    call.limit_memory(options.memory_limit)
    source = GroupedSource(call.columns, target_name, options, call.context)
    if source.target:
        learner.validate_target(source.target)
    return source


def _get_target(call: Call) -> str:
    if not isinstance(call.target, str):
        raise TreeError(f"target cannot be {call.target!r}", "pass a column's name in single quotes")
    return call.target
