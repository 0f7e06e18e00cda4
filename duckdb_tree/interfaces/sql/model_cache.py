"""The most recently used models of the process, by the content of their node tables."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from duckdb_tree.data.column_views import Field
from duckdb_tree.inspection.explanation import Explainer
from duckdb_tree.model.grouped import GroupedModel
from duckdb_tree.model.model import Model
from duckdb_tree.prediction.grouped import GroupedPredictor
from duckdb_tree.prediction.predictor import Predictor

MAX_CACHE_BYTES = 1 << 30  # by an estimate that admits every default forest of a few classes
_MAX_CACHED_MODELS = 64


class ModelKey(NamedTuple):
    node_type: str  # the names and types of the table's columns
    checksum: int  # the sum of its rows' hashes, modulo 2**64
    time_zone: str  # of the session


class LoadedModel:
    def __init__(self, model: Model, table_byte_count: int) -> None:
        self.model = model
        # An upper estimate: a node table is larger than its Model and predictor, except for their dense outputs.
        if isinstance(model, GroupedModel):
            self.byte_count = table_byte_count + sum(run.outputs.nbytes for run in model.runs)
        else:
            self.byte_count = table_byte_count + 8 * model.nodes.node_count * len(model.classes)
        self._last_predictor: tuple[list[Field], Predictor] | None = None
        self._last_explainer: Explainer | None = None

    def get_predictor(self, fields: list[Field]) -> Predictor:
        last_predictor = self._last_predictor
        if last_predictor is None or last_predictor[0] != fields:
            model = self.model
            predictor = GroupedPredictor(model, fields) if isinstance(model, GroupedModel) else Predictor(model, fields)
            self._last_predictor = last_predictor = fields, predictor
        return last_predictor[1]

    def get_explainer(self, fields: list[Field]) -> Explainer:
        predictor = self.get_predictor(fields)
        explainer = self._last_explainer
        if explainer is None or explainer.predictor is not predictor:
            self._last_explainer = explainer = Explainer(predictor)
        return explainer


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
