"""The resources of one job, which are its threads and memory, and its progress and cancellation."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from duckdb_tree.errors import TreeError
from duckdb_tree.runtime.allocator import SpillingAllocator

# Costs are in table cells visited, about a nanosecond each.
_MIN_COST_PER_THREAD = 200_000
_MAX_COST_PER_TASK = 200_000_000  # a job can only be cancelled between tasks

type RangeFunction[Result] = Callable[[int, int], Result]  # takes start and stop


class ExecutionContext:
    def __init__(self, thread_count: int = 1, allocator: SpillingAllocator | None = None) -> None:
        self.thread_count = thread_count
        self.allocator = allocator or SpillingAllocator()
        self.is_cancelled = False
        self.progress = 0.0  # from 0 to 1
        self._executor = ThreadPoolExecutor(max(thread_count - 1, 1), "duckdb-tree")

    def allocate_array(self, shape: int | tuple[int, ...], dtype: DTypeLike, random_access: bool = False) -> np.ndarray:
        """Return an uninitialized array that may spill. Use it for anything that grows with the row count."""
        return self.allocator.allocate_array(shape, dtype, random_access)

    def copy_array(self, array: np.ndarray) -> np.ndarray:
        copy = self.allocate_array(array.shape, array.dtype)
        copy[:] = array
        return copy

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise TreeError("the query was interrupted", "run it again to get its result")

    def parallel_map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], estimated_cost: float
    ) -> list[Result]:
        """Apply `function` to each item, on as many threads as the total `estimated_cost` justifies."""
        results: list[Any] = [None] * len(items)
        pending_indices = iter(range(len(items)))

        def process_items() -> None:
            for index in pending_indices:
                self.raise_if_cancelled()
                results[index] = function(items[index])

        thread_count = min(self._count_threads(estimated_cost), len(items))
        futures = [self._executor.submit(process_items) for _ in range(thread_count - 1)]
        try:
            process_items()
        finally:
            # Kernels hold raw addresses, so none may still run once the caller releases its arrays.
            for _ in pending_indices:
                pass
            if futures:
                wait(futures)
        for future in futures:
            future.result()
        return results

    def parallel_map_ranges[Result](
        self, function: RangeFunction[Result], item_count: int, estimated_cost: float
    ) -> list[Result]:
        """Call `function(start, stop)` on ranges of equal length that cover `item_count` items."""
        task_count = min(self._count_tasks(estimated_cost), item_count)
        edges = [item_count * task // max(task_count, 1) for task in range(task_count + 1)]
        return self.parallel_map(lambda bounds: function(*bounds), list(pairwise(edges)), estimated_cost)

    def parallel_map_weighted[Result](self, function: RangeFunction[Result], item_costs: np.ndarray) -> list[Result]:
        """Call `function(start, stop)` on ranges of about equal cost that cover the (item_count,) `item_costs`."""
        cumulative_costs = item_costs.cumsum()
        total_cost = float(cumulative_costs[-1])
        task_count = self._count_tasks(total_cost)
        if task_count == 1:
            self.raise_if_cancelled()
            return [function(0, len(item_costs))]
        task_count *= 2  # the estimates are rough, and smaller tasks balance the load
        task_ends = np.arange(1, task_count) * (total_cost / task_count)
        edges = sorted({0, *np.searchsorted(cumulative_costs - item_costs / 2, task_ends).tolist(), len(item_costs)})
        return self.parallel_map(lambda bounds: function(*bounds), list(pairwise(edges)), total_cost)

    def close(self) -> None:
        """Cancel whatever still runs, at its next call of `raise_if_cancelled`."""
        self.is_cancelled = True
        self._executor.shutdown(wait=False)

    def _count_threads(self, cost: float) -> int:
        return max(1, min(self.thread_count, int(cost // _MIN_COST_PER_THREAD)))

    def _count_tasks(self, cost: float) -> int:
        thread_count = self._count_threads(cost)
        return thread_count * (1 + int(cost // (thread_count * _MAX_COST_PER_TASK)))
