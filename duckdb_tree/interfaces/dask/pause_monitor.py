"""Dask starts no task on a worker that is near its memory limit, and a shard's memory never shrinks by itself."""

import time
from collections.abc import Collection

from distributed import Client

from duckdb_tree.errors import Argument, TreeError

PAUSE_TIMEOUT_SECONDS = 10
MEMORY_HINT = t"raise Dask's --memory-limit or add workers; to spill, set it to 0 and pass {Argument('memory_limit')}"


class PauseMonitor:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._pause_times: dict[str, float] = {}

    def check_workers(self, addresses: Collection[str]) -> None:
        """Raise if one of these workers has stayed paused, without a running task that could release memory."""
        workers = self._client.scheduler_info(n_workers=-1)["workers"]
        for address, worker in workers.items():
            is_executing = worker["metrics"].get("task_counts", {}).get("executing", 0) > 0
            if address not in addresses or worker["status"] != "paused" or is_executing:
                self._pause_times.pop(address, None)
                continue
            pause_time = self._pause_times.setdefault(address, time.monotonic())
            if time.monotonic() - pause_time >= PAUSE_TIMEOUT_SECONDS:
                reason = (
                    f"Dask has paused worker {address}, which uses {worker['metrics']['memory']:,} bytes "
                    f"of its memory limit of {worker['memory_limit']:,} (distributed.worker.memory.pause)"
                )
                raise TreeError(reason, MEMORY_HINT)
