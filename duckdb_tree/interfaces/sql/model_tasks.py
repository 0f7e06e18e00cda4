"""The task that loads a model, and the results of the scalar functions that take one."""

import base64
import copy
import importlib.util
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.conversion.sql import export_grouped_sql, export_sql
from duckdb_tree.data.arrow import ArrowChunk, normalize_array
from duckdb_tree.data.column_views import Chunk
from duckdb_tree.errors import TreeError
from duckdb_tree.inspection.explanation import Explainer, RowArgument
from duckdb_tree.inspection.grouped import export_grouped_svg, export_grouped_text
from duckdb_tree.inspection.svg import export_svg
from duckdb_tree.inspection.text import export_text
from duckdb_tree.interfaces.sql import model_cache
from duckdb_tree.interfaces.sql.model_cache import LoadedModel, ModelKey
from duckdb_tree.interfaces.sql.result_types import INTERVAL_TYPE, PREDICTION_TYPE
from duckdb_tree.model.calibration import create_coverage_error
from duckdb_tree.model.node_table.reader import NodeTableReader
from duckdb_tree.prediction.intervals import IntervalPredictor
from duckdb_tree.prediction.predictor import Predictor
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array

# Each function's exporter of a Model, and that of a ModelSet.
_EXPORTERS: dict[str, tuple[Callable[..., str], Callable[..., str]]] = {
    "tree_text": (export_text, export_grouped_text),
    "tree_sql": (export_sql, export_grouped_sql),
    "tree_svg": (export_svg, export_grouped_svg),
}


class ModelTask:
    """Finds a model in the cache, or collects its nodes. They are validated on first use, since no row may need it."""

    def __init__(self, key: ModelKey, context: ExecutionContext | None = None) -> None:
        self._key = key
        self._context = context or ExecutionContext()
        self._loaded = model_cache.find_model(key)
        self._reader = NodeTableReader()
        self._checksum = 0
        self._byte_count = 0
        self._error: TreeError | None = None
        self._lock = threading.RLock()
        self._predictors: dict[type, Predictor] = {}
        self._interval_predictors: dict[type, IntervalPredictor] = {}
        self._explainer: Explainer | None = None

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    def append_nodes(self, chunk: ArrowChunk, hashes: Array) -> None:
        """`hashes` is uint64 (row_count,)."""
        with self._lock:
            self._checksum += int(hashes.sum())
            self._byte_count += chunk.rows.nbytes
        self._reader.append_batch(pa.RecordBatch.from_struct_array(chunk.rows))

    def load_model(self) -> LoadedModel:
        with self._lock:
            if self._loaded is None:
                if self._error:
                    raise copy.copy(self._error)
                try:
                    model = replace(self._reader.build_model(), session_time_zone=self._key.time_zone)
                except TreeError as error:
                    self._error = copy.copy(error)  # for the other threads; the copy has no traceback
                    raise
                self._loaded = LoadedModel(model, self._byte_count)
                # A view may return other rows in the second scan, so the key is that of the rows that were loaded.
                model_cache.store_model(self._key._replace(checksum=self._checksum % 2**64), self._loaded)
            return self._loaded

    def get_predictor(self, chunk: Chunk) -> Predictor:
        """Within one call, all chunks of a class have the same fields."""
        with self._lock:
            if type(chunk) not in self._predictors:
                self._predictors[type(chunk)] = self.load_model().get_predictor(chunk.get_fields())
            return self._predictors[type(chunk)]

    def predict_labels(self, chunk: Chunk) -> pa.Array:
        """Return an array of PREDICTION_TYPE. For regression, only the double field is set."""
        predictor = self.get_predictor(chunk)
        if predictor.signature.is_regression:
            values = pa.array(predictor.predict_values(chunk)[:, 0])
            fields = [pa.nulls(len(chunk), pa.string()), pa.nulls(len(chunk), pa.int64()), values]
        else:
            classes = predictor.predict_classes(chunk)
            texts = pa.DictionaryArray.from_arrays(classes, predictor.signature.class_labels, safe=False)
            fields = [texts, *(pa.array(labels[classes]) for labels in predictor.signature.numeric_labels)]
        mask = _create_null_mask(predictor, chunk)
        return pa.StructArray.from_arrays(fields, names=PREDICTION_TYPE.names, mask=mask)

    def predict_probabilities(self, chunk: Chunk) -> pa.Array:
        """Return a map from label to probability for each row."""
        predictor = self.get_predictor(chunk)
        predictor.signature.require_classifier()
        entries = predictor.predict_class_entries(chunk)
        keys = predictor.signature.class_labels.take(entries.classes)
        mask = _create_null_mask(predictor, chunk)
        return pa.MapArray.from_arrays(pa.array(entries.offsets), keys, pa.array(entries.probabilities), mask=mask)

    def predict_probability(self, chunk: Chunk, labels: pa.Array) -> pa.Array:
        """Return the probability of each row's label, or NULL where the label is NULL."""
        predictor = self.get_predictor(chunk)
        signature = predictor.signature
        encoded = normalize_array(labels).dictionary_encode(null_encoding="encode")
        signature.require_classifier()
        classes = [
            0 if label is None else signature.find_class_index(label) for label in encoded.dictionary.to_pylist()
        ]
        requested_classes = np.array(classes, np.uint32)[encoded.indices.to_numpy()]
        null_mask = labels.is_null().to_numpy(zero_copy_only=False) if labels.null_count else None
        is_unmodeled = predictor.find_unmodeled_rows(chunk)
        if is_unmodeled is not None:
            null_mask = is_unmodeled if null_mask is None else null_mask | is_unmodeled
        return pa.array(predictor.predict_class_probability(chunk, requested_classes), mask=null_mask)

    def predict_intervals(self, chunk: Chunk, coverages: pa.Array) -> pa.Array:
        """Return an array of INTERVAL_TYPE, with NULL where the prediction is."""
        if coverages.null_count:
            raise create_coverage_error("text that is not a number")
        with self._lock:
            if type(chunk) not in self._interval_predictors:
                self._interval_predictors[type(chunk)] = self.load_model().get_interval_predictor(chunk.get_fields())
        predictions = self.get_predictor(chunk).predict_values(chunk)[:, 0]
        intervals = self._interval_predictors[type(chunk)].compute_intervals(chunk, predictions, coverages.to_numpy())
        mask = pa.array(np.isnan(intervals.lower))
        return pa.StructArray.from_arrays(list(map(pa.array, intervals)), type=INTERVAL_TYPE, mask=mask)

    def explain_chunk(
        self, chunk: ArrowChunk, label: RowArgument, method: RowArgument = None, top_k: RowArgument = None
    ) -> pa.Array:
        self._context.raise_if_cancelled()
        with self._lock:
            if self._explainer is None:
                self._explainer = self.load_model().get_explainer(chunk.get_fields())
        return self._explainer.explain_chunk(chunk, label, method, top_k, self._context)

    def export_text(self, function: str, arguments: dict[str, Any]) -> str:
        return self.load_model().bind_function(*_EXPORTERS[function])(**arguments)

    def export_onnx(self) -> str:
        """Return the file in Base64."""
        if not importlib.util.find_spec("onnx"):
            raise TreeError("the package onnx is not installed", "install duckdb-tree[onnx]")
        from duckdb_tree.conversion.onnx.export import export_grouped_onnx, export_onnx

        return base64.b64encode(self.load_model().bind_function(export_onnx, export_grouped_onnx)()).decode()


def _create_null_mask(predictor: Predictor, chunk: Chunk) -> pa.BooleanArray | None:
    is_unmodeled = predictor.find_unmodeled_rows(chunk)
    return None if is_unmodeled is None else pa.array(is_unmodeled)
