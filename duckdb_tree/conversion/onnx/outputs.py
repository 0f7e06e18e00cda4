"""From a model's leaves to its predictions. The arithmetic is that of prediction/."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.conversion.onnx.features import FeatureTensors
from duckdb_tree.conversion.onnx.graph import Graph, Tensor
from duckdb_tree.conversion.onnx.naive_bayes import NaiveBayesTensors
from duckdb_tree.conversion.onnx.trees import TreeTensors
from duckdb_tree.errors import TreeError
from duckdb_tree.model.calibration import MIN_PROBABILITY
from duckdb_tree.model.model import Model
from duckdb_tree.model.output import UNBOUNDED, LeafMean
from duckdb_tree.model.raw_scores import MAX_LOG_ODDS, RawScores


class Prediction(NamedTuple):
    values: Tensor  # float64 (row_count, output_count)
    classes: Tensor | None = None  # int64 (row_count, 1)


class OutputTensors:
    def __init__(self, graph: Graph, features: FeatureTensors, model: Model, row_column: Tensor) -> None:
        self._graph = graph
        self._features = features
        self._model = model
        self._trees = TreeTensors(graph, features, model, row_column)

    def predict_rows(self) -> Prediction:
        prediction = self._predict_uncalibrated()
        if not (calibration := self._model.probability_calibration):
            return prediction
        graph = self._graph
        logarithms = graph.add_node("Log", graph.add_node("Max", prediction.values, MIN_PROBABILITY))
        scores = graph.add_node("Add", graph.add_node("Mul", logarithms, calibration.exponents), calibration.offsets)
        return Prediction(graph.add_node("Softmax", scores), self._find_best_class(scores))

    def _predict_uncalibrated(self) -> Prediction:
        model = self._model
        if isinstance(model.output, RawScores):
            return self._apply_inverse_link(model.output)
        if not isinstance(model.output, LeafMean):
            raise TreeError(f"a model of the kind {model.kind!r} has no ONNX export", "export it with tree_sql")
        if model.is_regression:
            sums = self._trees.sum_leaves(model.nodes.value, np.zeros(model.nodes.node_count, int), 1)
            return Prediction(self._graph.add_node("Div", sums, float(model.tree_count)))
        return self._average_probabilities() if model.tree_count > 1 else self._classify_with_tree()

    def _average_probabilities(self) -> Prediction:
        """CumSum adds in the order of the trees, so classes tie exactly where they do in prediction."""
        graph = self._graph
        probabilities = graph.add_node("Gather", self._model.nodes.outputs, self._trees.find_leaves())
        sums = graph.add_node("Gather", graph.add_node("CumSum", probabilities, 1), -1, axis=1)
        return Prediction(graph.add_node("Div", sums, float(self._model.tree_count)), self._find_best_class(sums))

    def _classify_with_tree(self) -> Prediction:
        graph = self._graph
        model = self._model
        leaves = self._trees.find_leaves()
        probabilities = graph.take_rows(model.nodes.outputs, leaves)
        classes = graph.add_node("Gather", model.nodes.predicted_class.astype(np.int64), leaves)
        if not model.naive_bayes:
            return Prediction(probabilities, classes)
        is_bayes, scores = NaiveBayesTensors(graph, self._features, model, model.naive_bayes).compute_scores(leaves)
        fraction = model.nodes.uniform_fraction
        scaled = graph.add_node("Mul", graph.add_node("Softmax", scores), 1.0 - fraction)
        smoothed = graph.add_node("Add", scaled, fraction / len(model.classes))
        return Prediction(
            graph.add_node("Where", is_bayes, smoothed, probabilities),
            graph.add_node("Where", is_bayes, self._find_best_class(scores), classes),
        )

    def _apply_inverse_link(self, output: RawScores) -> Prediction:
        graph = self._graph
        nodes = self._model.nodes
        sums = self._trees.sum_leaves(nodes.value, self._model.tree_scores[nodes.tree_index], len(output.baseline))
        scores = graph.add_node("Add", sums, np.array(output.baseline))
        match output.link:
            case "identity" if output.bounds == UNBOUNDED:
                return Prediction(scores)
            case "identity":
                return Prediction(graph.add_node("Clip", scores, *map(float, output.bounds)))
            case "log":
                return Prediction(self._multiply_by_exposure(graph.add_node("Exp", scores)))
            case "log1p":
                return Prediction(graph.add_node("Sub", graph.add_node("Exp", scores), 1.0))
            case "logit":
                return self._apply_logistic(scores)
        log_odds = graph.add_node("Sub", scores, graph.add_node("ReduceMax", scores, np.array([1])))
        probabilities = graph.add_node("Softmax", graph.add_node("Max", log_odds, -MAX_LOG_ODDS))
        return Prediction(probabilities, self._find_best_class(scores))

    def _apply_logistic(self, scores: Tensor) -> Prediction:
        """The operator Sigmoid would lose the relative precision of small probabilities."""
        graph = self._graph
        signs = np.array([-1.0] if self._model.is_regression else [1.0, -1.0])
        exponents = graph.add_node("Mul", graph.add_node("Clip", scores, -MAX_LOG_ODDS, MAX_LOG_ODDS), signs)
        values = graph.add_node("Reciprocal", graph.add_node("Add", graph.add_node("Exp", exponents), 1.0))
        if self._model.is_regression:
            return Prediction(values)
        return Prediction(values, graph.cast_tensor(graph.add_node("Greater", scores, 0.0), np.int64))

    def _multiply_by_exposure(self, rates: Tensor) -> Tensor:
        """A graph cannot raise an error, so an invalid exposure gives NaN."""
        if not (column := self._model.exposure_column):
            return rates
        graph = self._graph
        exposures = self._features.get_values(column)
        is_positive = graph.add_node("Greater", exposures, 0.0)
        is_valid = graph.add_node("And", is_positive, graph.add_node("Less", exposures, np.inf))
        return graph.add_node("Where", is_valid, graph.add_node("Mul", rates, exposures), np.nan)

    def _find_best_class(self, scores: Tensor) -> Tensor:
        return self._graph.add_node("ArgMax", scores, axis=1)
