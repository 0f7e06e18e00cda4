"""DoExchange on the path [function, model] or [function, model, argument]: scoring without a query per batch."""

import contextlib
from abc import ABC, abstractmethod
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.inspection.schemas import EXPLANATION_TYPE
from duckdb_tree.interfaces.flight.arrays import validate_and_normalize_array
from duckdb_tree.interfaces.flight.calls import Call
from duckdb_tree.interfaces.flight.database import Cursor
from duckdb_tree.interfaces.flight.session_manager import SessionManager
from duckdb_tree.interfaces.sql.model_cache import ModelKey
from duckdb_tree.interfaces.sql.model_tasks import ModelTask
from duckdb_tree.interfaces.sql.result_types import INTERVAL_TYPE, PROBABILITIES_TYPE
from duckdb_tree.model.calibration import parse_coverage
from duckdb_tree.runtime.context import ExecutionContext

_SETTINGS_QUERY = "SELECT system.main.current_setting('TimeZone'), system.main.current_setting('threads')"
_NODES_QUERY = "SELECT __tree_node, temp.main.__tree_hash_node(__tree_node) FROM query_table(?) AS __tree_node"
# The class labels, cast to the type that SQL's predict returns.
_LABELS_QUERY = "SELECT cast_to_type(unnest($classes::VARCHAR[]), __tree_type_of($model, 'prediction'))"


class BatchPredictor(ABC):
    """Applies one SQL scoring function to batches, through the task that SQL uses, so that the results are equal."""

    field: pa.Field  # of the result

    def __init__(self, cursor: Cursor, model_name: str) -> None:
        [(time_zone, thread_count)] = cursor.sql(_SETTINGS_QUERY).fetchall()
        self._context = ExecutionContext(thread_count)
        self._task = _load_model_task(cursor, model_name, time_zone, self._context)
        self._model = model = self._task.load_model().signature
        self._used_names = {fold_case(column.name) for column in model.input_columns}

    def predict_batch(self, batch: pa.RecordBatch) -> pa.Array:
        return self._predict_chunk(self._create_chunk(batch)) if len(batch) else pa.array([], self.field.type)

    def cancel_prediction(self) -> None:
        """Shapley values of a large batch can take minutes."""
        self._context.is_cancelled = True

    def close(self) -> None:
        self._context.close()

    @abstractmethod
    def _predict_chunk(self, chunk: ArrowChunk) -> pa.Array: ...

    def _create_chunk(self, batch: pa.RecordBatch) -> ArrowChunk:
        """Unused columns become NULL arrays. Their names are kept for the error about a missing column."""
        names = batch.schema.names
        nulls = pa.nulls(len(batch))
        arrays = [
            validate_and_normalize_array(batch[index]) if fold_case(name) in self._used_names else nulls
            for index, name in enumerate(names)
        ]
        return ArrowChunk(pa.StructArray.from_arrays(arrays, names=names) if names else pa.repeat({}, len(batch)))


class LabelPredictor(BatchPredictor):
    def __init__(self, cursor: Cursor, model_name: str) -> None:
        super().__init__(cursor, model_name)
        self._label_texts = pa.array(self._model.classes, pa.string())
        labels = cursor.sql(_LABELS_QUERY, params={"classes": self._model.classes, "model": model_name})
        self._labels = labels.to_arrow_table()[0].combine_chunks()
        self.field = pa.field("prediction", self._labels.type)

    def _predict_chunk(self, chunk: ArrowChunk) -> pa.Array:
        predictions = self._task.predict_labels(chunk)
        if self._model.is_regression:
            return pc.struct_field(predictions, "double").cast(self.field.type)
        texts = pc.struct_field(predictions, "text").dictionary_encode()
        return self._labels.take(pc.index_in(texts.dictionary, self._label_texts)).take(texts.indices)


class ProbabilityPredictor(BatchPredictor):
    def __init__(self, cursor: Cursor, model_name: str, label: str | None = None) -> None:
        super().__init__(cursor, model_name)
        self._label = pa.scalar(label, pa.string())
        self.field = pa.field("probability", PROBABILITIES_TYPE if label is None else pa.float64())

    def _predict_chunk(self, chunk: ArrowChunk) -> pa.Array:
        if self._label.is_valid:
            return self._task.predict_probability(chunk, pa.repeat(self._label, len(chunk)))
        return self._task.predict_probabilities(chunk)


class IntervalBatchPredictor(BatchPredictor):
    field = pa.field("interval", INTERVAL_TYPE)

    def __init__(self, cursor: Cursor, model_name: str, coverage: str | None = None) -> None:
        super().__init__(cursor, model_name)
        self._coverage = parse_coverage(coverage)
        self._used_names |= {fold_case(column.name) for column in self._model.interval_sources}

    def _predict_chunk(self, chunk: ArrowChunk) -> pa.Array:
        return self._task.predict_intervals(chunk, pa.repeat(self._coverage, len(chunk)))


class ExplanationPredictor(BatchPredictor):
    field = pa.field("explanation", EXPLANATION_TYPE)

    def __init__(self, cursor: Cursor, model_name: str, label: str | None = None) -> None:
        super().__init__(cursor, model_name)
        self._label = label

    def _predict_chunk(self, chunk: ArrowChunk) -> pa.Array:
        return self._task.explain_chunk(chunk, self._label)


def run_predict_exchange(
    predictor_class: type[BatchPredictor],
    call: Call,
    sessions: SessionManager,
    reader: Any,
    writer: Any,
    *arguments: str,
) -> None:
    """Respond to each batch with its results and its `app_metadata`, by which a client can correlate them."""
    with sessions.acquire_session(call) as session:
        session.check_session_valid()
        predictor = predictor_class(session.cursor, *arguments)
    schema = pa.schema([predictor.field])
    with contextlib.closing(predictor):
        writer.begin(schema)
        for chunk in reader:
            if chunk.data is not None:
                with call.attach_interrupt(predictor.cancel_prediction):
                    results = predictor.predict_batch(chunk.data)
                writer.write_with_metadata(pa.record_batch([results], schema=schema), chunk.app_metadata or b"")


def _load_model_task(cursor: Cursor, model_name: str, time_zone: str, context: ExecutionContext) -> ModelTask:
    """The key is that of the macro __tree_load_model, so exchanges and queries share the model cache."""
    relation = cursor.sql(_NODES_QUERY, params=[model_name])
    node_type = str(relation.types[0])
    table = relation.to_arrow_table()
    task = ModelTask(ModelKey(node_type, int(table[1].to_numpy().sum()), time_zone), context)
    if not task.is_loaded:
        for batch in table.to_batches():
            task.append_nodes(ArrowChunk(batch[0]), batch[1].to_numpy())
    return task
