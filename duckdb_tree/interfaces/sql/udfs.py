"""The Python UDFs that the macros call. A chunk's rows may belong to several jobs, one for each outer row.

They are module-level functions, because DuckDB crashes on a closure whose connection has been closed. They import the
modules that need numba on first use, because numba is slow to import.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckdb_tree.errors import RowTypeError, TreeError
from duckdb_tree.inspection.schemas import EXPLANATION_TYPE
from duckdb_tree.interfaces.sql import jobs
from duckdb_tree.interfaces.sql.jobs import Job, use_job
from duckdb_tree.interfaces.sql.result_types import (
    INTERVAL_TYPE,
    PREDICTION_TYPE,
    PROBABILITIES_TYPE,
    ROW_TYPE_BY_FETCH_UDF,
    choose_prediction_field,
    choose_target_field,
)
from duckdb_tree.interfaces.sql.source_columns import format_column_pattern, parse_row_type
from duckdb_tree.interfaces.sql.tasks import Call, create_task

if TYPE_CHECKING:
    from duckdb_tree.data.arrow import ArrowChunk

_ANY = pa.null()
_BIGINT = pa.int64()
_VARCHAR = pa.string()


class Udf(NamedTuple):
    function: Callable[..., Any]
    return_type: pa.DataType
    # With these, it is also a native function, whose errors DuckDB does not prefix. The others raise no TreeError.
    parameter_types: Sequence[pa.DataType] = ()
    takes_arrow: bool = True  # whole chunks as Arrow arrays, instead of one row as Python values


def _prepare_scope(scope_id: int, thread_count: int) -> jobs.Scope:
    """Return a scope whose context has `thread_count` threads."""
    scope = jobs.get_scope(scope_id)
    with scope.lock:
        if not scope.job_id_by_key and scope.context.thread_count != thread_count:
            scope.context = jobs.QueryContext(thread_count)
    return scope


def _open_job(
    scope_id: int,
    function: str,
    arguments: dict[str, Any] | None,
    model_job_id: int | None,
    target: Any,
    row_type: str,
    thread_count: int,
    memory_limit: str,
    temp_directory: str,
    time_zone: str,
) -> int:
    scope = _prepare_scope(scope_id, thread_count)
    call = Call(
        function=function,
        arguments=arguments or {},
        target=target,
        columns=parse_row_type(row_type),
        model_job_id=model_job_id,
        context=scope.context,
        memory_limit=memory_limit,
        temp_directory=temp_directory,
        time_zone=time_zone,
    )
    job = Job(scope, function)
    try:
        job.task = create_task(call)
    except TreeError as error:
        job.error = error
    scope.source_jobs.append(job)
    return scope.add_job(job)


def _open_model(
    scope_id: int, function: str, node_type: str, checksum: str | None, time_zone: str, thread_count: int
) -> int:
    """Return a job's id, negated if the caller must append the nodes. Outer rows with equal models share a job."""
    from duckdb_tree.interfaces.sql.model_cache import ModelKey
    from duckdb_tree.interfaces.sql.model_tasks import ModelTask

    scope = _prepare_scope(scope_id, thread_count)
    key = ModelKey(node_type, int(checksum or 0) % 2**64, time_zone)
    with scope.lock:
        if key in scope.job_id_by_key:
            return scope.job_id_by_key[key]
        job = Job(scope, function)
        job.task = ModelTask(key, scope.context)
        job_id = scope.add_job(job, key)
    return job_id if job.task.is_loaded else -job_id


def _map_jobs(function: Callable[..., pa.Array], job_ids: pa.Array, *arguments: pa.Array) -> pa.Array:
    """Call `function(job, *arguments)` on the rows of each job, and return the results in the order of the rows."""
    arrays = [_get_array(argument) for argument in arguments]
    groups = jobs.group_rows_by_job(np.asarray(job_ids))
    results = []
    for job_id, rows in groups:
        with use_job(job_id) as job:
            results.append(function(job, *(array if rows is None else array.take(rows) for array in arrays)))
    if len(results) == 1:
        return results[0]
    return pa.concat_arrays(results).take(np.concatenate([rows for _, rows in groups if rows is not None]).argsort())


def _get_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def _create_chunk(rows: pa.Array) -> ArrowChunk:
    from duckdb_tree.data.arrow import ArrowChunk

    if not pa.types.is_struct(rows.type):
        raise RowTypeError
    return ArrowChunk(rows)


def _append_chunk(job_ids: pa.ChunkedArray, rows: pa.ChunkedArray) -> pa.Table:
    jobs.append_chunk(np.asarray(job_ids), _create_chunk(_get_array(rows)))
    return _create_zero_column(len(rows))


@functools.lru_cache(maxsize=8)
def _create_zero_column(row_count: int) -> pa.Table:
    return pa.table([np.zeros(row_count, np.int64)], names=["zero"])


def _append_nodes(job: Job, nodes: pa.Array, hashes: pa.Array) -> pa.Array:
    job.task.append_nodes(_create_chunk(nodes), hashes.to_numpy())
    return pa.nulls(len(nodes), _BIGINT)


def _poll_jobs(job_ids: pa.Array, appended_row_counts: pa.Array) -> pa.Array:
    """Return the row count of each job's result, or NULL until it is ready. Only a first poll has appended counts."""
    ids = job_ids.to_pylist()
    row_counts = []
    for job_id, expected_count in zip(ids, appended_row_counts.to_pylist(), strict=True):
        with use_job(job_id) as job:
            if expected_count not in (None, job.appended_row_count):
                reason = f"DuckDB passed {job.appended_row_count:,} rows of a source of {expected_count:,}"
                raise TreeError(reason, "copy the source into a table")
    with use_job(ids[0]) as job:
        job.scope.poll_jobs(list(map(jobs.get_job, ids)))
    for job_id in ids:
        with use_job(job_id) as job:
            row_counts.append(None if job.result is None else len(job.result))
    return pa.array(row_counts, _BIGINT)


def _fetch_rows(row_type: pa.DataType, job: Job, row_indices: pa.Array) -> pa.Array:
    indices = row_indices.to_numpy()
    start = int(indices.min())
    rows = _get_array(job.result.slice(start, int(indices.max()) + 1 - start).to_struct_array())
    if rows.type.num_fields < row_type.num_fields:  # of the kinds that train_model returns, only one has `lookups`
        rows = rows.cast(row_type)
    return rows if (np.diff(indices) == 1).all() else rows.take(indices - start)


def _fetch_group_keys(job: Job, row_indices: pa.Array) -> pa.Array:
    """An ungrouped model gives NULL, which the macros discard unless its table has a column `group_key`."""
    if not hasattr(job.result, "take_keys"):
        return pa.nulls(len(row_indices), _VARCHAR)
    return job.result.take_keys(row_indices.to_numpy())


def _call_model_method(method_name: str, job: Job, rows: pa.Array, *arguments: pa.Array) -> pa.Array:
    return getattr(job.task, method_name)(_create_chunk(rows), *arguments)


def _explain_rows(job: Job, rows: pa.Array, *arguments: pa.Array) -> pa.Array:
    try:
        with job.scope.context.allow_interrupt():
            return _call_model_method("explain_chunk", job, rows, *arguments)
    except jobs.QueryInterruptedError:
        # DuckDB raises InterruptException before any operator takes these. An error from here would have another type.
        return pa.nulls(len(rows), EXPLANATION_TYPE)


def _export_texts(job: Job, arguments: pa.Array) -> pa.Array:
    return pa.array([job.task.export_text(job.function, row) for row in arguments.to_pylist()], _VARCHAR)


def _export_onnx(job: Job, placeholders: pa.Array) -> pa.Array:
    return pa.array([job.task.export_onnx()] * len(placeholders), _VARCHAR)


def _create_job_udf(function: Callable[..., pa.Array], return_type: pa.DataType, *types: pa.DataType) -> Udf:
    """The UDF takes a job's id, and then the arguments of `function` after the job."""

    def run_function(job_ids: pa.Array, *arguments: pa.Array) -> pa.Array:
        return _map_jobs(function, job_ids, *arguments)

    return Udf(run_function, return_type, (_BIGINT, *types) if types else ())


def _create_row_udf(method_name: str, return_type: pa.DataType, *types: pa.DataType) -> Udf:
    """The UDF takes a loaded model, a row and arguments of `types`, and calls a method of ModelTask."""
    return _create_job_udf(functools.partial(_call_model_method, method_name), return_type, _ANY, *types)


UDFS = {
    # DuckDB calls these three while it binds a query, which is faster than binding the same logic in SQL.
    "__tree_match_columns": Udf(format_column_pattern, _VARCHAR, takes_arrow=False),
    "__tree_choose_field": Udf(choose_prediction_field, _VARCHAR, takes_arrow=False),
    "__tree_choose_target_field": Udf(choose_target_field, _VARCHAR, takes_arrow=False),
    "__tree_open_job": Udf(_open_job, _BIGINT, takes_arrow=False),
    "__tree_open_model": Udf(_open_model, _BIGINT, takes_arrow=False),
    "__tree_append_chunk": Udf(_append_chunk, _BIGINT, (_BIGINT, _ANY)),
    "__tree_append_nodes": _create_job_udf(_append_nodes, _BIGINT, _ANY, pa.uint64()),
    "__tree_poll_job": Udf(_poll_jobs, _BIGINT, (_BIGINT, _BIGINT)),
    "__tree_predict": _create_row_udf("predict_labels", PREDICTION_TYPE),
    "__tree_predict_probabilities": _create_row_udf("predict_probabilities", PROBABILITIES_TYPE),
    "__tree_predict_probability": _create_row_udf("predict_probability", pa.float64(), _VARCHAR),
    "__tree_predict_interval": _create_row_udf("predict_intervals", INTERVAL_TYPE, pa.float64()),
    "__tree_explain": _create_job_udf(_explain_rows, EXPLANATION_TYPE, _ANY, _VARCHAR, _VARCHAR, _VARCHAR),
    "__tree_export_text": _create_job_udf(_export_texts, _VARCHAR, _ANY),
    "__tree_export_onnx": _create_job_udf(_export_onnx, _VARCHAR, _BIGINT),
    "__tree_fetch_group_key": _create_job_udf(_fetch_group_keys, _VARCHAR, _BIGINT),
    **{
        name: _create_job_udf(functools.partial(_fetch_rows, row_type), row_type, _BIGINT)
        for name, row_type in ROW_TYPE_BY_FETCH_UDF.items()
    },
}
