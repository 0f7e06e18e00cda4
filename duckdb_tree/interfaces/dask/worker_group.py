"""The shards on their workers. Every change of state is logged as a command, so that a lost shard can be rebuilt."""

import functools
import operator
import pkgutil
import threading
import time
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, cast

from distributed import Actor, Client, Future, get_worker

import duckdb_tree
from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.dask.pause_monitor import MEMORY_HINT, PauseMonitor
from duckdb_tree.interfaces.dask.shard import Shard, ShardCall, ShardSpec, StaleShardError

WORKER_TIMEOUT_SECONDS = 30
LIVENESS_POLL_SECONDS = 1.0
_MERGE_FAN_IN = 8
_MAX_EXTRA_RESTARTS = 10  # beyond one for each shard

type _Merge = Callable[[Any, Any], Any]


def wait_for_workers(client: Client) -> dict[str, int]:
    """Return each worker's thread count by address. The cluster may still be starting."""
    deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
    while not (thread_counts := client.nthreads()):
        if time.monotonic() > deadline:
            raise TreeError("the cluster has no workers", "start some with `dask worker`")
        time.sleep(0.1)
    return thread_counts


def is_done(future: Future) -> bool:
    """Wait for `future` for up to LIVENESS_POLL_SECONDS, and return whether it has a result or an error."""
    try:
        future.exception(LIVENESS_POLL_SECONDS)
    except TimeoutError:
        return False
    return True


def check_worker_versions(client: Client, addresses: list[str]) -> None:
    """Tasks are pickled by reference, so another version would fail obscurely, or train another model."""
    # A function of the standard library, which a worker can unpickle whatever it has installed.
    versions = client.run(pkgutil.resolve_name, "duckdb_tree:__version__", workers=addresses, on_error="return")
    workers = client.scheduler_info(n_workers=-1)["workers"]
    problems = []
    for address, version in sorted(versions.items()):
        if address in workers and (installation := _describe_other_version(version)):
            name = workers[address]["name"]
            worker_label = address if name == address else f"{name!r} at {address}"
            problems.append(f"worker {worker_label} has {installation}")
    if problems:
        reason = f"{problems[0]}, but the driver has {duckdb_tree.__version__}"
        if len(problems) > 1:
            reason += f" (and {len(problems) - 1:,} more differ)"
        raise TreeError(reason, f"install duckdb-tree=={duckdb_tree.__version__} on every worker, and restart them")


def _describe_other_version(version: str | Exception) -> str | None:
    match version:
        case ImportError():
            return f"no usable duckdb-tree ({version})"
        case AttributeError():  # the only release without __version__
            return "duckdb-tree 0.1.0"
        case str() if version != duckdb_tree.__version__:
            return f"duckdb-tree {version}"
    return None  # any other exception is that of a lost worker, whose shard is restarted later


class WorkerGroup:
    """Tasks are pinned to their shard's worker, since Dask would otherwise move them to an idle one."""

    def __init__(self, client: Client, spec_by_address: dict[str, ShardSpec]) -> None:
        self._client = client
        self._specs = list(spec_by_address.values())
        self._addresses = list(spec_by_address)
        self._shards = [self._create_shard(address, spec) for address, spec in spec_by_address.items()]
        self._command_log: list[ShardCall] = []
        self._sent_count = 0
        self._restart_count = 0
        self._lock = threading.Lock()

    def retain_shards(self, mask: Sequence[bool]) -> None:
        self._specs = list(compress(self._specs, mask))
        self._addresses = list(compress(self._addresses, mask))
        self._shards = list(compress(self._shards, mask))

    def enqueue_command(self, command: Callable[..., Any], *arguments: Any) -> None:
        """Log a command. It is sent with the next request that needs a result."""
        self._command_log.append((command, arguments))

    def execute_command(self, command: Callable[..., Any], *arguments: Any) -> Any:
        """Log and run a command, and return the sum or concatenation of the shards' results."""
        self.enqueue_command(command, *arguments)
        return self._run_request(None, operator.add)

    def query_shards(self, query: Callable[..., Any], *arguments: Any, merge: _Merge = operator.add) -> Any:
        """Run a read-only call, and merge its results on the workers. Several threads may query at once."""
        return self._run_request((query, arguments), merge)

    def close(self) -> None:
        self._client.cancel(self._shards)

    def _run_request(self, query: ShardCall | None, merge: _Merge) -> Any:
        first_command = self._sent_count
        while True:
            addresses = self._addresses.copy()
            request = _Request(first_command, self._command_log[first_command:], query)
            future = self._submit_request(request, merge, addresses)
            try:
                result = self._wait_for_result(future, addresses)
                self._sent_count = len(self._command_log)
                return result
            except StaleShardError:
                first_command = 0
            finally:
                future.release()

    def _wait_for_result(self, future: Future, addresses: list[str]) -> Any:
        pause_monitor = PauseMonitor(self._client)
        while True:
            try:
                return future.result(LIVENESS_POLL_SECONDS)
            except TimeoutError:
                self._raise_if_shard_is_lost(addresses)
                pause_monitor.check_workers(addresses)
            except Exception:  # Dask fails the tasks of a lost actor
                self._raise_if_shard_is_lost(addresses)
                raise

    def _raise_if_shard_is_lost(self, addresses: list[str]) -> None:
        self._restart_lost_shards()
        if addresses != self._addresses:
            raise StaleShardError from None

    def _create_shard(self, address: str, spec: ShardSpec) -> Future:
        """A shard is an actor, because Dask evicts any other result when its worker is short of memory."""
        return self._client.submit(Shard, spec, workers=[address], pure=False, actor=True)

    def _submit_request(self, request: _Request, merge: _Merge, addresses: list[str]) -> Future:
        placements = zip(addresses, self._shards, strict=True)
        futures = [self._submit_task(address, request.run_on_shard, shard) for address, shard in placements]
        while len(futures) > 1:
            futures = [
                self._submit_task(addresses[start], functools.reduce, merge, futures[start : start + _MERGE_FAN_IN])
                for start in range(0, len(futures), _MERGE_FAN_IN)
            ]
            addresses = addresses[::_MERGE_FAN_IN]
        return futures[0]

    def _submit_task(self, address: str, function: Callable[..., Any], *arguments: Any) -> Future:
        return self._client.submit(function, *arguments, workers=[address], pure=False)

    def _restart_lost_shards(self) -> None:
        with self._lock:
            live_addresses = wait_for_workers(self._client)
            lost_indices = [index for index, address in enumerate(self._addresses) if address not in live_addresses]
            for index in lost_indices:
                self._restart_count += 1
                if self._restart_count > _MAX_EXTRA_RESTARTS + len(self._addresses):
                    reason = f"workers have failed {self._restart_count} times, and their logs say if memory ran out"
                    raise TreeError(reason, MEMORY_HINT)
                self._addresses[index] = min(live_addresses, key=self._addresses.count)
                check_worker_versions(self._client, [self._addresses[index]])  # it may have joined since the start
                self._shards[index] = self._create_shard(self._addresses[index], self._specs[index])


class _Request:
    """An opaque wrapper, which keeps Dask from searching the commands for tasks."""

    def __init__(self, first_command: int, commands: Sequence[ShardCall], query: ShardCall | None) -> None:
        self._arguments = first_command, commands, query

    def run_on_shard(self, actor: Actor) -> Any:
        shard = cast(Shard, get_worker().state.actors[actor.key])  # the task runs on the actor's own worker
        return shard.handle_request(*self._arguments)
