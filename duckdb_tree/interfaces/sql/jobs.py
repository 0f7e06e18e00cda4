"""Jobs: the state of one SQL function call, which lives exactly as long as its query.

DuckDB does not notify a UDF when a query ends, fails or is interrupted. It does close the Arrow streams that the query
reads, so each call site reads a scope id from a stream, and closing the stream closes the jobs of that scope.
DuckDB cannot copy that scan, unlike a native table function's, so it never duplicates a CTE that trains.
"""

import atexit
import contextlib
import itertools
import secrets
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, override

import duckdb
import numpy as np
import pyarrow as pa

from duckdb_tree.errors import InternalFunctionError, TreeError
from duckdb_tree.interfaces.progress import ProgressBar
from duckdb_tree.interfaces.sql import client_context, sigint
from duckdb_tree.interfaces.sql.udf_errors import create_udf_error
from duckdb_tree.runtime.context import ExecutionContext

_SCOPE_SCHEMA = pa.schema({"__tree_scope_id": pa.int64()})
_POLL_TIMEOUT_SECONDS = 0.05  # DuckDB detects an interrupt only between polls
_MAX_POLLS_AT_EXIT = 40

type _ConnectionReference = weakref.ref[duckdb.DuckDBPyConnection]

_scopes: dict[int, Scope] = {}
_jobs: dict[int, Job] = {}
_context_by_thread: weakref.WeakKeyDictionary[threading.Thread, ExecutionContext] = weakref.WeakKeyDictionary()


class Task(Protocol):
    """What a SQL function computes from its input table. With an attribute `takes_arrow`, it gets ArrowChunks."""

    def append_chunk(self, chunk: Any, /) -> None: ...

    def compute_result(self) -> Any:
        """A table function's result has the `__len__` and `slice` of a pyarrow.Table."""


class CallbackTask(NamedTuple):
    append_chunk: Callable[[Any], None]
    compute_result: Callable[[], Any]


class QueryInterruptedError(Exception):
    """DuckDB has been told to interrupt the query, and will raise InterruptException once the function returns."""


class QueryContext(ExecutionContext):
    """Also stops a scalar function in the middle of a chunk, where DuckDB does not check for an interrupt."""

    def __init__(self, thread_count: int = 1) -> None:
        super().__init__(thread_count)
        self.is_interrupted = False
        self.interruptible_threads: set[int] = set()

    @contextlib.contextmanager
    def allow_interrupt(self) -> Iterator[None]:
        """During the block, `raise_if_cancelled` may raise QueryInterruptedError."""
        self.interruptible_threads.add(threading.get_ident())
        try:
            yield
        finally:
            self.interruptible_threads.discard(threading.get_ident())

    @override
    def raise_if_cancelled(self) -> None:
        super().raise_if_cancelled()
        if not self.interruptible_threads:
            return
        if client_context.is_query_interrupted():
            self.is_interrupted = True  # for the executor's threads, which have no client context
        if self.is_interrupted:
            raise QueryInterruptedError


class Job:
    def __init__(self, scope: Scope, function: str) -> None:
        self.scope = scope
        self.function = function  # the SQL function that the user called
        self.task: Any = None
        self.result: Any = None
        self.error: BaseException | None = None  # raised by `use_job`
        self.appended_row_count = 0
        self._lock = threading.Lock()

    def append_chunk(self, chunk: Any) -> None:
        self.scope.context.raise_if_cancelled()
        with self._lock:
            self.appended_row_count += len(chunk)
        self.task.append_chunk(chunk)

    def run_task(self) -> None:
        try:
            self.result = self.task.compute_result()
        except BaseException as error:
            self.error = error if not self.scope.context.is_cancelled else None
            # The frames' variables would keep the dataset's arrays alive until the next garbage collection.
            traceback.clear_frames(error.__traceback__)
        finally:
            self.task = None


class Scope:
    """One execution of a call site. It has a job for each outer row, and they share its threads and memory limit."""

    def __init__(self, connection: _ConnectionReference, is_main_thread_query: bool) -> None:
        self.is_main_thread_query = is_main_thread_query
        self.context = QueryContext()
        self.source_jobs: list[Job] = []  # the jobs that read a source and are polled, unlike those that hold a model
        self._connection = connection
        self.job_id_by_key: dict[object, int] = {}
        self.lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._progress_bar: ProgressBar | None = None

    @property
    def is_busy(self) -> bool:
        """False for a query whose result is merely open, so that the application's own code may be running."""
        return bool(self.context.interruptible_threads) or any(job.task is not None for job in self.source_jobs)

    def interrupt_query(self) -> bool:
        """Cancel the jobs instead, and return False, if the connection is gone or has been interrupted before."""
        connection = self._connection()
        if connection is not None and not self.context.is_interrupted:
            with contextlib.suppress(duckdb.ConnectionException):
                connection.interrupt()
                self.context.is_interrupted = True
                return True
        self.context.close()
        return False

    def add_job(self, job: Job, key: object = None) -> int:
        """Return the id under which `job` is available until the scope closes."""
        job_id = _generate_id()
        _jobs[job_id] = job
        self.job_id_by_key[key or job_id] = job_id
        return job_id

    def poll_jobs(self, jobs: list[Job]) -> None:
        """Run the tasks of `jobs` one after another on a background thread, and wait a short time for them."""
        with self.lock:
            self._progress_bar = progress_bar = self._progress_bar or ProgressBar(jobs[0].function)
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=_run_tasks, args=[jobs], name="duckdb-tree", daemon=True)
                _context_by_thread[self._thread] = self.context
                self._thread.start()
        self._thread.join(_POLL_TIMEOUT_SECONDS)
        self.context.raise_if_cancelled()
        if self._thread.is_alive():
            progress_bar.show_progress(self.context.progress)
        else:
            progress_bar.close()

    def close(self) -> None:
        self.context.close()
        if self._progress_bar:
            self._progress_bar.close()
        for job_id in self.job_id_by_key.values():
            _jobs.pop(job_id).error = None
        self.source_jobs.clear()  # they refer to this scope


def _run_tasks(jobs: list[Job]) -> None:
    for job in jobs:
        if job.task is not None and not job.scope.context.is_cancelled:
            job.run_task()


class QueryScopeSource:
    """An Arrow source whose every scan opens a new scope, and repeats its id for as long as it is read."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = weakref.ref(connection)  # the connection owns this object
        self._is_main_thread_query = False

    def __arrow_c_schema__(self) -> object:
        """DuckDB calls this on the thread that sent the query."""
        self._is_main_thread_query = sigint.is_main_thread()
        sigint.install_handler(_interrupt_main_thread_queries)
        return _SCOPE_SCHEMA.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        batches = _generate_scope_batches(self._connection, self._is_main_thread_query)
        return pa.RecordBatchReader.from_batches(_SCOPE_SCHEMA, batches).__arrow_c_stream__()


def _generate_scope_batches(connection: _ConnectionReference, is_main_thread_query: bool) -> Iterator[pa.RecordBatch]:
    scope_id = _generate_id()
    _scopes[scope_id] = Scope(connection, is_main_thread_query)
    try:
        yield from itertools.repeat(pa.record_batch([pa.array([scope_id], pa.int64())], schema=_SCOPE_SCHEMA))
    finally:
        _scopes.pop(scope_id).close()
        if not any(scope.is_main_thread_query for scope in _scopes.copy().values()):
            sigint.restore_handler()


def _interrupt_main_thread_queries() -> bool:
    scopes = [scope for scope in _scopes.copy().values() if scope.is_main_thread_query and scope.is_busy]
    results = [scope.interrupt_query() for scope in scopes]
    return any(results)


def get_scope(scope_id: int) -> Scope:
    if (scope := _scopes.get(scope_id)) is None:
        raise create_udf_error(InternalFunctionError(), None)
    return scope


def get_job(job_id: int) -> Job:
    if (job := _jobs.get(job_id)) is None:
        raise create_udf_error(InternalFunctionError(), None)
    return job


@contextlib.contextmanager
def use_job(job_id: int) -> Iterator[Job]:
    """Look a job up, and report its error, or a TreeError of the block, as an error of the job's SQL function."""
    job = get_job(job_id)
    try:
        if job.error:
            raise job.error
        yield job
    except TreeError as error:
        raise create_udf_error(error, job.function) from None


def group_rows_by_job(job_ids: np.ndarray) -> list[tuple[int, np.ndarray | None]]:
    """Return each job's id with the indices of its rows, or with None if it has all rows of the chunk."""
    id_bytes = job_ids.tobytes()  # NumPy's comparison would release the GIL, and then wait for it
    if id_bytes[job_ids.itemsize :] == id_bytes[: -job_ids.itemsize]:
        return [(int(job_ids[0]), None)]
    order = job_ids.argsort(kind="stable")
    return [(int(job_ids[rows[0]]), rows) for rows in np.split(order, np.diff(job_ids[order]).nonzero()[0] + 1)]


def append_chunk(job_ids: np.ndarray, chunk: Any) -> None:
    for job_id, row_indices in group_rows_by_job(job_ids):
        with use_job(job_id) as job:
            job.append_chunk(chunk if row_indices is None else chunk.take_rows(row_indices))


def _generate_id() -> int:
    """Ids are unguessable, so that one user of a shared database cannot reach another's job."""
    return secrets.randbits(63)


@atexit.register
def _cancel_running_jobs() -> None:
    """Python must not shut down while a kernel runs, or while DuckDB still polls a job."""
    running = {thread: context for thread, context in list(_context_by_thread.items()) if thread.is_alive()}
    for context in running.values():
        context.close()
    for thread, context in running.items():
        thread.join()
        for _ in range(_MAX_POLLS_AT_EXIT):
            has_query_ended = all(scope.context is not context for scope in _scopes.copy().values())
            time.sleep(_POLL_TIMEOUT_SECONDS)  # once more after the query ends, for its thread to return from DuckDB
            if has_query_ended:
                break
