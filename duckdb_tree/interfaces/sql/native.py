"""Native functions, which DuckDB's threads call to append rows without Arrow, and to predict without the GIL.

They have the names of Python UDFs in udfs.py, and replace them in every database that is opened after
`register_native_functions`. A thread's first chunk to predict goes to Python, which stores a kernel and its arguments
in the thread's state. The other native functions convert their arguments to Arrow, and call the Python UDF.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import c_void_p
from typing import Any

import numpy as np

from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.sql import arrow_vectors, c_api, client_context, jobs, trampolines
from duckdb_tree.interfaces.sql.c_api import api
from duckdb_tree.interfaces.sql.result_types import LABEL, PROBABILITIES, PROBABILITY
from duckdb_tree.interfaces.sql.udfs import UDFS, Udf

type ChunkHandler = Callable[[int, int, int], None]  # takes the function info, the input chunk and the output vector

_OUTPUT_KIND_BY_NAME = {
    "__tree_predict": LABEL,
    "__tree_predict_probability": PROBABILITY,
    "__tree_predict_probabilities": PROBABILITIES,
}
_LATEST_IMPORT_KEY = "_duckdb_tree_create_functions"

_references_by_state: dict[int, Any] = {}  # keeps alive the objects that the state at an address points into


def register_native_functions() -> None:
    """Do nothing if this release of DuckDB lacks a C function. Its databases get the Python UDFs."""
    if c_api.has_all_functions():
        _register_extension()


@functools.cache
def _get_trampolines() -> trampolines.Trampolines:
    return trampolines.compile_trampolines(release_state=_references_by_state.pop)


@functools.cache
def _get_callback(name: str) -> int:
    """Return the address of a callable for `run_python` that reports errors to DuckDB."""
    handle_chunk: ChunkHandler = functools.partial(_run_udf, UDFS[name])
    if name == "__tree_append_chunk":
        handle_chunk = _append_chunk
    elif name in _OUTPUT_KIND_BY_NAME:
        handle_chunk = functools.partial(_predict_chunk, name)

    def run_callback(function_info: int, chunk: int, output: int) -> None:
        try:
            if api.data_chunk_get_size(chunk):
                handle_chunk(function_info, chunk, output)
        except Exception as error:
            message = str(error) if isinstance(error, TreeError) else f"{type(error).__name__}: {error}"
            api.scalar_function_set_error(function_info, message.encode(errors="replace"))

    return trampolines.pin_object(run_callback)


def _read_job_ids(chunk: int) -> np.ndarray:
    address = api.vector_get_data(api.data_chunk_get_vector(chunk, 0))
    return np.frombuffer(ctypes.string_at(address, 8 * api.data_chunk_get_size(chunk)), np.int64)


def _get_state(function_info: int) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * trampolines.STATE_WORD_COUNT).from_address(api.scalar_function_get_state(function_info))


def _run_udf(udf: Udf, function_info: int, chunk: int, output: int) -> None:
    state = _get_state(function_info)
    with client_context.use_client_context(state[trampolines.CLIENT_CONTEXT_WORD]):
        values = udf.function(*arrow_vectors.read_arguments(chunk))
    arrow_vectors.write_result(values if values.type == udf.return_type else values.cast(udf.return_type), output)


def _append_chunk(function_info: int, chunk: int, output: int) -> None:
    from duckdb_tree.interfaces.sql.vectors import VectorChunk  # numba takes half a second to import

    job_ids = _read_job_ids(chunk)
    if any(hasattr(jobs.get_job(job_id).task, "takes_arrow") for job_id, _ in jobs.group_rows_by_job(job_ids)):
        UDFS["__tree_append_chunk"].function(*arrow_vectors.read_arguments(chunk))
    else:
        jobs.append_chunk(job_ids, VectorChunk(api.data_chunk_get_vector(chunk, 1), len(job_ids)))


def _can_use_kernel(job_ids: np.ndarray) -> bool:
    """Scoring without Python saves 75% of a tree's CPU time."""
    return bool((job_ids == job_ids[0]).all())


def _predict_chunk(name: str, function_info: int, chunk: int, output: int) -> None:
    """Install and run a kernel, which serves one model. The Python UDF takes a chunk that has several."""
    from duckdb_tree.interfaces.sql.native_prediction import prepare_kernel

    job_ids = _read_job_ids(chunk)
    if not _can_use_kernel(job_ids):
        _run_udf(UDFS[name], function_info, chunk, output)
        return
    with jobs.use_job(job_id := int(job_ids[0])) as job:
        signature = job.task.load_model().signature
        if signature.has_derived_features or signature.exposure_column or signature.has_calibrated_probabilities:
            _predict_in_python(job, name, chunk, output)
            return
        kernel_address, arguments_address, references = prepare_kernel(job, _OUTPUT_KIND_BY_NAME[name], chunk)
    state = _get_state(function_info)
    _references_by_state[ctypes.addressof(state)] = references
    state[trampolines.KERNEL_WORD] = kernel_address
    state[trampolines.FALLBACK_WORD] = _get_trampolines().run_python
    state[trampolines.JOB_ID_WORD] = job_id
    state[trampolines.ARGUMENTS_WORD] = arguments_address
    c_api.ExecuteCallback(kernel_address)(function_info, chunk, output)


def _predict_in_python(job: jobs.Job, name: str, chunk: int, output: int) -> None:
    """For what the kernel cannot compute. Unlike the Python UDF, it converts only the sources of derived features."""
    from duckdb_tree.interfaces.sql.vectors import VectorChunk

    rows = VectorChunk(api.data_chunk_get_vector(chunk, 1), api.data_chunk_get_size(chunk))
    output_kind = _OUTPUT_KIND_BY_NAME[name]
    if output_kind == LABEL:
        values = job.task.predict_labels(rows)
    elif output_kind == PROBABILITIES:
        values = job.task.predict_probabilities(rows)
    else:
        [labels] = arrow_vectors.read_vectors([api.data_chunk_get_vector(chunk, 2)], len(rows))
        values = job.task.predict_probability(rows, labels)
    arrow_vectors.write_result(values.cast(UDFS[name].return_type), output)


def _create_scalar_functions(connection: c_void_p) -> None:
    for name, udf in UDFS.items():
        if not udf.parameter_types:
            continue
        function = api.create_scalar_function()
        api.scalar_function_set_name(function, name.encode())
        logical_types = list(map(arrow_vectors.create_logical_type, (udf.return_type, *udf.parameter_types)))
        api.scalar_function_set_return_type(function, logical_types[0])
        for parameter_type in logical_types[1:]:
            api.scalar_function_add_parameter(function, parameter_type)
        api.scalar_function_set_special_handling(function)
        api.scalar_function_set_extra_info(function, _get_callback(name), None)
        api.scalar_function_set_init(function, _get_trampolines().create_state)
        api.scalar_function_set_function(function, _get_trampolines().run_kernel)
        api.register_scalar_function(connection, function)
        api.destroy_scalar_function(c_void_p(function))
        for logical_type in logical_types:
            c_api.destroy_type(logical_type)


def _register_extension() -> None:
    """DuckDB accepts one registration per process, so after `sys.modules` is purged, the first import's is reused."""
    if _LATEST_IMPORT_KEY not in vars(sys):
        trampolines.pin_object(_describe_extension)  # and through its globals, `_load_extension`
        api.register_static_extension(_describe_extension)
    vars(sys)[_LATEST_IMPORT_KEY] = _create_scalar_functions


@c_api.EntryCallback
def _load_extension(extension_info: int, access: Any) -> bool:
    """Always report success: a database that gets no native functions gets the Python UDFs."""
    connection = c_void_p()
    if api.connect(access.contents.get_database(extension_info)[0], connection) == 0:
        vars(sys)[_LATEST_IMPORT_KEY](connection)
        api.disconnect(connection)
    return True


@c_api.DescribeCallback
def _describe_extension(descriptor_pointer: Any) -> int:
    descriptor = descriptor_pointer.contents
    descriptor.version = 1
    descriptor.name = b"duckdb_tree"
    descriptor.extension_version = b""
    descriptor.api_version = b"v1.5.0"
    descriptor.entry_capi_v1 = c_api.get_function_address(_load_extension)
    return 0
