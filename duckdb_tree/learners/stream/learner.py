"""The stream learner. The caller's thread reads a block of rows while a background thread learns the previous one."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_matching import match_columns
from duckdb_tree.data.column_roles import assign_column_roles
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.column_views import Chunk
from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.learners.stream.feature_summary import StreamSummary
from duckdb_tree.learners.stream.grower import StreamTreeGrower
from duckdb_tree.learners.stream.loading import load_state
from duckdb_tree.learners.stream.parameters import DEFAULT_SMOOTHING, resolve_defaults
from duckdb_tree.learners.stream.row_reader import RowReader
from duckdb_tree.learners.stream.saving import build_stream_model
from duckdb_tree.learners.stream.state import StreamMetadata, StreamTreeState, create_state
from duckdb_tree.model.model import Model
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.training.binning import column_checks, text_checks

_BLOCK_VALUE_COUNT = 2**20  # large enough that a leaf receives many rows while its histograms are in the cache


class StreamTreeLearner:
    """Learns a source's chunks in row order. Create one with `start_model` or `resume_model`."""

    def __init__(
        self, metadata: StreamMetadata, state: StreamTreeState, columns: Sequence[Column], context: ExecutionContext
    ) -> None:
        self._metadata = metadata
        self._context = context
        self._grower = StreamTreeGrower(metadata, state, context)
        self._source_columns = [columns[index] for index in match_columns(metadata.columns, columns)]
        self._summary = StreamSummary(metadata.features)
        self._initial_options: Options | None = None  # None when resuming
        self._time_zone: str | None = None
        self._initial_row_count = metadata.row_count
        self._initial_classes = metadata.labels[-1].copy()
        self._reader: RowReader | None = None
        column_count = len(self._source_columns)
        self._block, self._back_block = np.empty((2, _BLOCK_VALUE_COUNT // column_count, column_count))
        self._block_row_count = 0
        self._executor = ThreadPoolExecutor(1, "duckdb-tree")
        self._pending_block: Future[None] | None = None

    @classmethod
    def start_model(
        cls, source_columns: Sequence[Column], target: str, options: Options, context: ExecutionContext
    ) -> StreamTreeLearner:
        roles = assign_column_roles(source_columns, target, options)
        assert roles.target
        if not roles.target.is_categorical:
            raise TreeError(
                f"stream trees support only classification, but the {roles.target.sql_type} target {target!r} "
                "implies regression",
                t"pass {Argument('task', 'classification')} if its values are classes, or use train_tree",
            )
        identifier_names = [column.name for column in roles.features if column_checks.has_identifier_name(column)]
        metadata = StreamMetadata(
            features=roles.features,
            target=roles.target,
            options=resolve_defaults(options, len(roles.features)),
            skipped_columns=roles.skipped_columns,
            labels=[[] for _ in roles.columns],
            identifier_ranges=dict.fromkeys(identifier_names if options.features is None else (), (np.inf, -np.inf)),
        )
        state = create_state(roles.features, 1, 1, np.zeros(len(roles.features), np.int64))
        learner = cls(metadata, state, source_columns, context)
        learner._initial_options = options
        return learner

    @classmethod
    def resume_model(
        cls, model: Model, source_columns: Sequence[Column], context: ExecutionContext
    ) -> StreamTreeLearner:
        learner = cls(*load_state(model), source_columns, context)
        learner._summary.load_counts(model, learner._metadata.labels)
        learner._time_zone = model.session_time_zone
        return learner

    def append_chunk(self, chunk: Chunk) -> None:
        reader = self._reader or RowReader(self._metadata, self._source_columns, chunk.get_fields(), self._time_zone)
        self._reader = reader
        reader.bind_chunk(chunk)
        start = 0
        while start < len(chunk):
            out = self._block[self._block_row_count :][: len(chunk) - start]
            row_count = reader.read_rows(start, out)
            self._metadata.skipped_row_count += len(out) - row_count
            self._block_row_count += row_count
            start += len(out)
            if self._block_row_count == len(self._block):
                self._flush_block(reader, in_background=self._context.thread_count > 1)

    def finish_model(self) -> Model:
        if self._reader:
            self._flush_block(self._reader, in_background=False)
            self._reader.update_metadata()
        self._executor.shutdown()
        if self._metadata.row_count > self._initial_row_count:
            self._metadata.options.setdefault("smoothing", DEFAULT_SMOOTHING)  # see `_load_metadata`
        if self._initial_options:
            _validate_first_batch(self._metadata, self._initial_options)
        else:
            text_checks.check_new_label_spellings(
                self._metadata.target, self._initial_classes, self._metadata.labels[-1]
            )
        model = build_stream_model(self._metadata, self._grower.state, self._summary.format_info(self._metadata.labels))
        if self._initial_options:
            class_counts = model.count_training_classes().tolist()
            column_checks.check_count_target(model.target, model.classes, class_counts, self._initial_options)
        return model

    def _flush_block(self, reader: RowReader, in_background: bool) -> None:
        self._summary.add_rows(self._block[: self._block_row_count])
        if self._pending_block:
            self._pending_block.exception()  # waits without raising, so that cancellation takes precedence
            self._context.raise_if_cancelled()
            self._pending_block.result()
        rows = self._block[: self._block_row_count]
        self._block_row_count = 0
        self._block, self._back_block = self._back_block, self._block
        if in_background:
            self._pending_block = self._executor.submit(self._grower.learn_block, rows, reader.label_counts)
        elif len(rows):
            self._grower.learn_block(rows, reader.label_counts)


def _validate_first_batch(metadata: StreamMetadata, options: Options) -> None:
    """Reject an empty source and ambiguous columns. Updates are exempt, as they take no options to resolve these."""
    target = metadata.target
    class_count = len(metadata.labels[-1])
    if not metadata.row_count:
        reason = f"target {target.name!r} is missing in every row" if metadata.skipped_row_count else ""
        raise TreeError(reason or "the source has no rows", "pass at least one row with a target")
    column_checks.check_class_count(target, class_count, options)
    column_checks.check_classes_repeat(target, class_count, metadata.row_count)
    labels_by_column = {
        column: pa.array(labels, pa.string()) for column, labels in zip(metadata.columns, metadata.labels, strict=True)
    }
    text_checks.check_text_columns(labels_by_column, target, options)
