"""Running a table function for each group, and joining the results. `__tree_fetch_group_key` gives their keys."""

import contextlib
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.evaluation.metrics import Targets
from duckdb_tree.evaluation.target_reader import TargetReader
from duckdb_tree.interfaces.sql.jobs import Task
from duckdb_tree.model.model import Model
from duckdb_tree.model.model_set import GroupKey, ModelSet, name_group_in_errors
from duckdb_tree.model.node_table.writer import LazyNodeTable
from duckdb_tree.prediction.group_router import GroupRouter
from duckdb_tree.prediction.grouped import GroupedPredictor
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array

_MAX_RUN_NODES = 1 << 14  # writing many groups' nodes at once saves 55% of the CPU time of training 120 small trees
_MAX_PENDING_BYTES = 64 << 20
_MAX_CHUNK_ROWS = 2048  # as from DuckDB


class GroupedResult:
    """The concatenated `parts`. Like each of them, it has the `__len__` and `slice` of a pyarrow.Table."""

    def __init__(self, parts: Iterable[Any], row_count_by_key: Mapping[GroupKey, int]) -> None:
        self._parts = list(filter(len, parts))
        self._keys = pa.array(row_count_by_key, pa.string())
        self._part_offsets = np.cumsum([0, *map(len, self._parts)])
        self._group_stops = np.cumsum(list(row_count_by_key.values()))

    @classmethod
    def from_results(cls, result_by_key: Mapping[GroupKey, Any]) -> GroupedResult:
        return cls(result_by_key.values(), {key: len(result) for key, result in result_by_key.items()})

    @classmethod
    def from_models(cls, model_by_key: Mapping[GroupKey, Model]) -> GroupedResult:
        """Consecutive small models with the same classes share the fixed cost of writing."""
        runs: list[list[Model]] = []
        node_count = 0
        for model in model_by_key.values():
            node_count += model.nodes.node_count
            if not runs or node_count > _MAX_RUN_NODES or model.classes != runs[-1][0].classes:
                runs.append([])
                node_count = model.nodes.node_count
            runs[-1].append(model)
        node_counts = {key: model.nodes.node_count for key, model in model_by_key.items()}
        return cls(itertools.starmap(LazyNodeTable, runs), node_counts)

    def __len__(self) -> int:
        return self._part_offsets.item(-1)

    def slice(self, offset: int, length: int) -> pa.Table:
        tables = []
        first, last = self._part_offsets.searchsorted([offset, offset + length - 1], side="right") - 1
        for index in range(first, last + 1):
            start = self._part_offsets.item(index)
            part = self._parts[index]
            first_row = max(offset - start, 0)
            tables.append(pa.table(part.slice(first_row, min(offset + length - start, len(part)) - first_row)))
        return pa.concat_tables(tables)

    def take_keys(self, row_indices: Array) -> pa.Array:
        return self._keys.take(self._group_stops.searchsorted(row_indices, side="right"))


class _GroupedTask[Rows](ABC):
    """Passes the rows of each of `groups` to a task of its own. If it `needs_rows`, a group without any has no result.

    A chunk has few rows of each group, so chunks are collected before they are divided.
    """

    def __init__(
        self,
        model_set: ModelSet,
        groups: Collection[int],
        create_task: Callable[[int], Any],
        context: ExecutionContext,
        *,
        needs_rows: bool = True,
    ) -> None:
        self._model_set = model_set
        self._groups = groups
        self._create_task = create_task
        self._context = context
        self._needs_rows = needs_rows
        self._tasks: dict[int, Any] = {}
        self._pending: list[Rows] = []
        self._pending_byte_count = 0
        self._lock = threading.Lock()
        with self._use_task(next(iter(groups))):  # rejects invalid arguments before any row is read
            self._tasks.clear()

    def compute_result(self) -> GroupedResult:
        return GroupedResult.from_results(self._compute_results())

    def _compute_results(self) -> dict[GroupKey, Any]:
        self._flush_rows()
        results = {}
        for group in sorted(self._tasks if self._needs_rows else self._groups):
            with self._use_task(group) as task:
                results[self._model_set.keys[group]] = task.compute_result()
            del self._tasks[group]
        return results

    def _collect_rows(self, rows: Rows, byte_count: int) -> None:
        with self._lock:
            self._pending.append(rows)
            self._pending_byte_count += byte_count
            if self._pending_byte_count > _MAX_PENDING_BYTES:
                self._flush_rows()

    def _flush_rows(self) -> None:
        if self._pending:
            self._distribute_rows(self._pending)
            self._pending = []
            self._pending_byte_count = 0

    @abstractmethod
    def _distribute_rows(self, parts: list[Rows]) -> None: ...

    def _iter_batches(self, sorted_groups: Array) -> Iterator[tuple[int, slice]]:
        """Yield a selected group and a range of its rows."""
        offsets = sorted_groups.searchsorted(np.arange(len(self._model_set.keys) + 1)).tolist()
        for group in self._groups:
            for start in range(offsets[group], offsets[group + 1], _MAX_CHUNK_ROWS):
                yield group, slice(start, min(start + _MAX_CHUNK_ROWS, offsets[group + 1]))

    @contextlib.contextmanager
    def _use_task(self, group: int) -> Iterator[Any]:
        self._context.raise_if_cancelled()
        with name_group_in_errors(self._model_set.key_column, self._model_set.keys[group]):
            if group not in self._tasks:
                self._tasks[group] = self._create_task(group)
            yield self._tasks[group]


class GroupedRowTask(_GroupedTask[pa.StructArray]):
    """Each group's task gets whole rows."""

    takes_arrow = True
    ungrouped_task: Task | None = None  # gets all rows, and its result comes first, under the key NULL
    _router: GroupRouter | None = None

    def append_chunk(self, chunk: ArrowChunk) -> None:
        if self.ungrouped_task:
            self.ungrouped_task.append_chunk(chunk)
        self._collect_rows(chunk.rows, chunk.rows.get_total_buffer_size())

    def _compute_results(self) -> dict[GroupKey, Any]:
        results = super()._compute_results()
        if not self.ungrouped_task:
            return results
        batches = [self.ungrouped_task.compute_result()]
        if None in results:
            batches.append(results.pop(None))
        return {None: pa.concat_batches(batches), **results}

    def _distribute_rows(self, parts: list[pa.StructArray]) -> None:
        chunk = ArrowChunk(pa.concat_arrays(parts))
        parts.clear()
        self._router = self._router or GroupRouter(self._model_set, chunk.get_fields())
        groups = self._router.find_groups(chunk)
        order = _sort_groups(groups)
        sorted_rows = chunk.rows.take(order)
        for group, rows in self._iter_batches(groups[order]):
            with self._use_task(group) as task:
                task.append_chunk(ArrowChunk(sorted_rows[rows]))


class _LeafRows(NamedTuple):
    """Each is (row_count,)."""

    leaves: Array
    groups: Array
    actual: Array
    weights: Array


class GroupedLeafTask(_GroupedTask[_LeafRows]):
    """For a single tree in each group. It predicts for all at once, and each group's LeafEvaluator gets the leaves."""

    def __init__(
        self,
        model_set: ModelSet,
        groups: Collection[int],
        create_task: Callable[[int], Any],
        context: ExecutionContext,
        weight: Any,
    ) -> None:
        super().__init__(model_set, groups, create_task, context)
        self._target_reader = TargetReader(model_set, weight)
        self._reader_lock = threading.Lock()
        self._predictor: GroupedPredictor | None = None
        # The last element of each is for NO_GROUP.
        self._is_selected = np.zeros(len(model_set.keys) + 1, bool)
        self._has_rows = np.zeros(len(model_set.keys) + 1, bool)
        self._is_selected[list(groups)] = True

    def append_chunk(self, chunk: Any) -> None:
        with self._reader_lock:
            predictor = self._predictor = self._predictor or GroupedPredictor(self._model_set, chunk.get_fields())
        groups = predictor.find_groups(chunk)
        if not (is_selected := self._is_selected[groups]).any():
            return
        if not is_selected.all():  # the other rows' targets may be invalid
            chunk = chunk.take_rows(is_selected.nonzero()[0])
            groups = groups[is_selected]
        with self._reader_lock:
            self._has_rows[groups] = True
            targets, rows = self._target_reader.read_targets(chunk)
        columns = _LeafRows(predictor.predict_leaves(chunk)[rows, 0], groups[rows], targets.actual, targets.weights)
        self._collect_rows(columns, sum(column.nbytes for column in columns))

    def _compute_results(self) -> dict[GroupKey, Any]:
        for group in self._has_rows.nonzero()[0].tolist():
            with self._use_task(group):  # a group has a result even if none of its rows has a target
                pass
        return super()._compute_results()

    def _distribute_rows(self, parts: list[_LeafRows]) -> None:
        leaves, groups, actual, weights = map(np.concatenate, zip(*parts, strict=True))
        order = _sort_groups(groups)
        labels = self._target_reader.labels.copy()
        leaves -= self._model_set.all_nodes.roots.astype(np.uint32)[groups]
        for group, rows in self._iter_batches(groups[order]):
            with self._use_task(group) as task:
                task.append_leaves(Targets(actual[order[rows]], weights[order[rows]]), labels, leaves[order[rows]])


def _sort_groups(groups: Array) -> Array:
    """Return the indices that sort `groups` stably. NumPy has a radix sort for 16-bit integers."""
    return groups.astype(np.int16 if groups.max(initial=0) < 2**15 else np.int32).argsort(kind="stable")
