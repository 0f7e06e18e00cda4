"""The ONNX file of a model, or of a model for each group."""

import json
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from duckdb_tree.conversion.onnx.features import FeatureTensors
from duckdb_tree.conversion.onnx.graph import OPSETS, Graph, Tensor
from duckdb_tree.conversion.onnx.inputs import NULL_TEXT, describe_tensor, encode_categories, is_text, list_inputs
from duckdb_tree.conversion.onnx.outputs import OutputTensors, Prediction
from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import TreeError
from duckdb_tree.model.model import Model
from duckdb_tree.model.model_set import ModelSet
from duckdb_tree.model.signature import ModelSignature

_MAX_GROUPS = 100  # each group's model scores every row
_PREDICTION = "prediction"
_PROBABILITIES = "probabilities"


def export_onnx(model: Model) -> bytes:
    exporter = _Exporter(model)
    return exporter.serialize_graph(exporter.predict_rows(model))


def export_grouped_onnx(model_set: ModelSet) -> bytes:
    if len(model_set.keys) > _MAX_GROUPS:
        reason = f"the model has {len(model_set.keys):,} groups, over the limit of {_MAX_GROUPS} for ONNX"
        raise TreeError(reason, "filter the node table by group_key, and export each part")
    exporter = _Exporter(model_set)
    return exporter.serialize_graph(exporter.select_groups(model_set))


class _Exporter:
    def __init__(self, signature: ModelSignature) -> None:
        self._signature = signature
        self._inputs = list_inputs(signature)
        if not self._inputs:
            raise TreeError("the model has no column that ONNX can take as an input", "export it with tree_sql")
        names = [column.name for column in self._inputs]
        for name in (_PREDICTION, _PROBABILITIES):
            if name in names:
                raise TreeError(f"column {name!r} has the name of an ONNX output", "rename it, and train again")
        self._graph = Graph(names)
        self._features = FeatureTensors(self._graph)

    def predict_rows(self, model: Model) -> Prediction:
        return OutputTensors(self._graph, self._features, model, self._inputs[0].name).predict_rows()

    def select_groups(self, model_set: ModelSet) -> Prediction:
        """Every group's model scores every row. A row without a model gets NaN, and the index after the last class."""
        graph = self._graph
        positions = self._features.find_categories(model_set.key_column, model_set.key_texts)
        values = graph.add_constant(np.nan)
        classes = graph.add_constant(len(model_set.classes))
        predictions = model_set.map_groups(self._predict_all_classes, range(len(model_set.keys)))
        for position, (key, prediction) in enumerate(predictions.items(), 1):
            if key is None:
                is_member = self._features.find_missing(model_set.key_column)
            else:
                is_member = graph.add_node("Equal", positions, position)
            values = graph.add_node("Where", is_member, prediction.values, values)
            if prediction.classes:
                classes = graph.add_node("Where", is_member, prediction.classes, classes)
        return Prediction(values, None if model_set.is_regression else classes)

    def _predict_all_classes(self, model: Model) -> Prediction:
        """Convert a group's classes to those of all groups. Those that it lacks have the probability 0."""
        prediction = self.predict_rows(model)
        if not prediction.classes:
            return prediction
        all_classes = self._signature.classes
        class_indices = np.array([all_classes.index(label) for label in model.classes])
        columns = np.full(len(all_classes), len(class_indices))
        columns[class_indices] = np.arange(len(class_indices))
        padded = self._graph.add_node("Pad", prediction.values, np.array([0, 0, 0, 1]))
        probabilities = self._graph.add_node("Gather", padded, columns, axis=1)
        return Prediction(probabilities, self._graph.add_node("Gather", class_indices, prediction.classes))

    def serialize_graph(self, prediction: Prediction) -> bytes:
        if prediction.classes:
            outputs = [self._add_labels(prediction.classes), self._add_values(_PROBABILITIES, prediction.values)]
        else:
            outputs = [self._add_values(_PREDICTION, prediction.values)]
        inputs = [describe_tensor(column.name, column) for column in self._inputs]
        graph = helper.make_graph(self._graph.nodes, self._signature.kind, inputs, outputs, self._graph.constants)
        model = helper.make_model_gen_version(graph, opset_imports=OPSETS, producer_name="duckdb-tree")
        helper.set_model_props(model, {"classes": json.dumps(self._signature.classes), "null_text": NULL_TEXT})
        return model.SerializeToString()

    def _add_values(self, name: str, values: Tensor) -> onnx.ValueInfoProto:
        self._graph.add_node("Identity", values, output=name)
        return helper.make_tensor_value_info(name, onnx.TensorProto.DOUBLE, ["rows", self._signature.output_count])

    def _add_labels(self, classes: Tensor) -> onnx.ValueInfoProto:
        target: Column = replace(self._signature.target, is_categorical=True)
        labels = encode_categories(target, self._signature.classes)
        labels = np.append(labels, NULL_TEXT if is_text(target) else np.nan)
        if target.sql_type == "FLOAT":
            labels = labels.astype(np.float32)
        self._graph.add_node("Gather", labels, classes, output=_PREDICTION)
        return describe_tensor(_PREDICTION, target)
