"""The metrics of a model for each value of a column."""

import threading
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.data.column_matching import find_column
from duckdb_tree.data.column_types import TypeCategory
from duckdb_tree.data.column_views import Field
from duckdb_tree.data.dictionary import CategoryDictionary
from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.evaluation.evaluator import Evaluator
from duckdb_tree.evaluation.schemas import EVALUATION_SCHEMA
from duckdb_tree.evaluation.target_reader import choose_format_column
from duckdb_tree.limits import MAX_SEGMENTS
from duckdb_tree.model.model_set import sort_keys

_MAX_PENDING_BYTES = 64 << 20
_MAX_CHUNK_ROWS = 2048
_NULL_SEGMENT = -1


class SegmentedEvaluator:
    """Passes the rows of each segment to an evaluator of its own. It is thread-safe.

    A chunk has few rows of each segment, so chunks are collected before they are divided.
    """

    takes_arrow = True

    def __init__(self, create_evaluator: Callable[[], Evaluator], column_name: str) -> None:
        self._create_evaluator = create_evaluator
        self._prototype = create_evaluator()  # rejects invalid arguments, and owns the predictor that all share
        self._column_name = column_name
        self._field: Field | None = None
        self._dictionary = CategoryDictionary(1)
        self._evaluators: dict[int, Evaluator] = {}  # by index in the dictionary
        self._pending_rows: list[pa.StructArray] = []
        self._pending_byte_count = 0
        self._lock = threading.Lock()

    def append_chunk(self, chunk: ArrowChunk) -> None:
        with self._lock:
            self._pending_rows.append(chunk.rows)
            self._pending_byte_count += chunk.rows.nbytes
            if self._pending_byte_count > _MAX_PENDING_BYTES:
                self._flush_rows()

    def compute_result(self) -> pa.RecordBatch:
        """Return a row for each segment, in the order of their values, with NULL last."""
        self._flush_rows()
        rows = [
            evaluator.compute_result().to_pylist()[0] | {"segment": text}
            for segment, text in self._sort_segments()
            if (evaluator := self._evaluators.get(segment))
        ]
        return pa.RecordBatch.from_pylist(rows, EVALUATION_SCHEMA)

    def _sort_segments(self) -> list[tuple[int, str | None]]:
        if not self._field or not self._dictionary.category_counts[0]:
            return [(_NULL_SEGMENT, None)]
        order, texts = sort_keys(self._dictionary.get_categories(0, self._field), choose_format_column(self._field))
        return [*zip(order.tolist(), texts, strict=True), (_NULL_SEGMENT, None)]

    def _flush_rows(self) -> None:
        if not self._pending_rows:
            return
        chunk = ArrowChunk(pa.concat_arrays(self._pending_rows))
        self._pending_rows = []
        self._pending_byte_count = 0
        segments = self._find_segments(chunk)
        order = segments.argsort(kind="stable")
        sorted_rows = chunk.rows.take(order)
        distinct_segments, starts, row_counts = np.unique(segments[order], return_index=True, return_counts=True)
        for segment, start, row_count in zip(distinct_segments.tolist(), starts, row_counts, strict=True):
            if segment not in self._evaluators:
                self._evaluators[segment] = self._create_evaluator()
                self._evaluators[segment].share_predictor(self._prototype, chunk)
            own_rows = sorted_rows.slice(start, row_count)
            for offset in range(0, row_count, _MAX_CHUNK_ROWS):
                self._evaluators[segment].append_chunk(ArrowChunk(own_rows.slice(offset, _MAX_CHUNK_ROWS)))

    def _find_segments(self, chunk: ArrowChunk) -> np.ndarray:
        """Return int16 (row_count,): indices in the dictionary, or _NULL_SEGMENT."""
        fields = chunk.get_fields()
        index = find_column(self._column_name, fields, role="in segment_by")
        self._field = field = fields[index]
        argument = Argument("segment_by", self._column_name)
        if field.type_category is TypeCategory.OTHER and not field.is_null_type:
            raise TreeError(t"{argument} has the type {field.arrow_type}", "cast it to a number, a date or text")
        segments = self._dictionary.encode_array(0, chunk.rows.field(index))
        if self._dictionary.category_counts[0] > MAX_SEGMENTS:
            reason = t"{argument} has more distinct values than the limit of {MAX_SEGMENTS:,} segments"
            raise TreeError(reason, "round it, or segment by a coarser column")
        return np.nan_to_num(segments, nan=_NULL_SEGMENT).astype(np.int16)
