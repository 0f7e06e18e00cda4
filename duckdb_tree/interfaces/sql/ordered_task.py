"""Restoring the order of a source's rows. DuckDB scans the branches of a UNION ALL concurrently."""

import ctypes
import threading
from typing import Any

import numpy as np

from duckdb_tree.data.column_views import create_column_views
from duckdb_tree.errors import InternalFunctionError
from duckdb_tree.interfaces.sql.jobs import Task

_ROW_NUMBER_COLUMN = "__tree_row_number"
_MAX_PENDING_CHUNKS = 64
_STALL_TIMEOUT_SECONDS = 0.2


class OrderedTask:
    """Passes rows to a task in the order of their row numbers, and buffers those that arrive early."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._progress = threading.Condition()
        self._next_row_number = 1
        self._stalled_row_number = 0
        self._pending: dict[int, Any] = {}  # chunks of consecutive rows, by their first row number
        self._row_number_view: np.ndarray | None = None

    def append_chunk(self, chunk: Any) -> None:
        with self._progress:
            row_numbers = self._read_row_numbers(chunk)
            self._wait_for_capacity(row_numbers.min())
            if row_numbers[0] == self._next_row_number and (np.diff(row_numbers) == 1).all():
                self._pending[self._next_row_number] = chunk
            else:
                order = row_numbers.argsort()
                for rows in np.split(order, (np.diff(row_numbers[order]) != 1).nonzero()[0] + 1):
                    self._pending[int(row_numbers[rows[0]])] = chunk.take_rows(rows)
            while (next_chunk := self._pending.pop(self._next_row_number, None)) is not None:
                self._task.append_chunk(next_chunk)
                self._next_row_number += len(next_chunk)
            self._progress.notify_all()

    def compute_result(self) -> Any:
        if self._pending:
            raise InternalFunctionError
        return self._task.compute_result()

    def _read_row_numbers(self, chunk: Any) -> np.ndarray:
        if self._row_number_view is None:
            fields = chunk.get_fields()
            field_index = [field.name for field in fields].index(_ROW_NUMBER_COLUMN)
            self._row_number_view = create_column_views(fields, [field_index], [False])
        chunk.bind_column_views(self._row_number_view)
        address = self._row_number_view["values_address"][0] + 8 * self._row_number_view["row_offset"][0]
        return np.frombuffer(ctypes.string_at(int(address), 8 * len(chunk)), np.int64)

    def _wait_for_capacity(self, row_number: int) -> None:
        """Block while another thread delivers the preceding rows. None may be doing so, hence the timeout."""
        while len(self._pending) >= _MAX_PENDING_CHUNKS and row_number > (awaited := self._next_row_number):
            if awaited == self._stalled_row_number:
                return
            if not self._progress.wait(_STALL_TIMEOUT_SECONDS):
                self._stalled_row_number = awaited
