"""The most recently used models of the process, by the content of their node tables.

It saves 77% of the CPU time of scoring one row with a forest of 20 trees.
"""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Concatenate, NamedTuple

from duckdb_tree.data.column_views import Field
from duckdb_tree.inspection.explanation import Explainer
from duckdb_tree.model.model import Model
from duckdb_tree.model.model_set import ModelSet
from duckdb_tree.model.signature import ModelSignature
from duckdb_tree.prediction.grouped import GroupedPredictor
from duckdb_tree.prediction.intervals import IntervalPredictor
from duckdb_tree.prediction.predictor import Predictor

MAX_CACHE_BYTES = 1 << 30  # by an estimate that admits every default forest of a few classes
_MAX_CACHED_MODELS = 64


class ModelKey(NamedTuple):
    node_type: str  # the names and types of the table's columns
    checksum: int  # the sum of its rows' hashes, modulo 2**64
    time_zone: str  # of the session


class LoadedModel:
    """What a node table holds. Only this class tells a Model from a ModelSet."""

    def __init__(self, model: Model | ModelSet, table_byte_count: int) -> None:
        self._model = model
        self.signature: ModelSignature = model
        # An upper estimate: a node table is larger than its Model and predictor, except for their dense outputs.
        self.byte_count = table_byte_count + self.bind_function(_count_output_bytes, _count_grouped_output_bytes)()
        self._last_predictor: tuple[list[Field], Predictor] | None = None
        self._last_interval_predictor: tuple[list[Field], IntervalPredictor] | None = None
        self._last_explainer: Explainer | None = None

    def bind_function[**Parameters, Result](
        self,
        model_function: Callable[Concatenate[Model, Parameters], Result],
        set_function: Callable[Concatenate[ModelSet, Parameters], Result],
    ) -> Callable[Parameters, Result]:
        """Return the one of the two functions that applies, with its first argument bound."""
        if isinstance(self._model, ModelSet):
            return functools.partial(set_function, self._model)
        return functools.partial(model_function, self._model)

    def get_predictor(self, fields: list[Field]) -> Predictor:
        if last_predictor := self._last_predictor:
            last_fields, predictor = last_predictor
            if last_fields == fields:
                return predictor
        predictor = self.bind_function(Predictor, GroupedPredictor)(fields)
        self._last_predictor = fields, predictor
        return predictor

    def get_interval_predictor(self, fields: list[Field]) -> IntervalPredictor:
        last_predictor = self._last_interval_predictor
        if last_predictor is None or last_predictor[0] != fields:
            self._last_interval_predictor = last_predictor = fields, IntervalPredictor(self._model, fields)
        return last_predictor[1]

    def get_explainer(self, fields: list[Field]) -> Explainer:
        predictor = self.get_predictor(fields)
        explainer = self._last_explainer
        if explainer is None or explainer.predictor is not predictor:
            self._last_explainer = explainer = Explainer(predictor)
        return explainer


def _count_output_bytes(model: Model) -> int:
    return 8 * model.nodes.node_count * len(model.classes)


def _count_grouped_output_bytes(model_set: ModelSet) -> int:
    return sum(run.outputs.nbytes for run in model_set.runs)


_models: OrderedDict[ModelKey, LoadedModel] = OrderedDict()
_lock = threading.Lock()


def find_model(key: ModelKey) -> LoadedModel | None:
    with _lock:
        if key in _models:
            _models.move_to_end(key)
        return _models.get(key)


def store_model(key: ModelKey, loaded_model: LoadedModel) -> None:
    if loaded_model.byte_count > MAX_CACHE_BYTES:
        return
    with _lock:
        _models[key] = loaded_model
        while len(_models) > _MAX_CACHED_MODELS or sum(m.byte_count for m in _models.values()) > MAX_CACHE_BYTES:
            _models.popitem(last=False)
