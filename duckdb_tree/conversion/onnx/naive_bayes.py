"""Naive Bayes leaves as lookups in ONNX. The arithmetic is that of prediction/naive_bayes.py."""

import numpy as np

from duckdb_tree.conversion.onnx.features import FeatureTensors
from duckdb_tree.conversion.onnx.graph import Graph, Tensor
from duckdb_tree.data.column_types import Column
from duckdb_tree.model.model import Model
from duckdb_tree.model.naive_bayes import NaiveBayesLeaves
from duckdb_tree.runtime.arrays import concatenate_ranges
from duckdb_tree.runtime.jit import Array


class NaiveBayesTensors:
    """Positions of leaves, tables and entries count from 1. Position 0 stands for none, and adds 0 to each score."""

    def __init__(self, graph: Graph, features: FeatureTensors, model: Model, leaves: NaiveBayesLeaves) -> None:
        self._graph = graph
        self._features = features
        self._model = model
        self._leaves = leaves
        self._table_nodes = leaves.nodes.repeat(leaves.table_counts)
        self._first_entries = _compute_starts(leaves.entry_counts) + 1
        is_categorical = leaves.is_categorical(model.features)
        self._first_categories = _compute_starts(np.where(is_categorical, leaves.entry_counts, 0))
        self._first_thresholds = _compute_starts(np.where(is_categorical, 0, leaves.entry_counts - 1))

    def compute_scores(self, row_nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return whether each row's leaf uses naive Bayes, and (row_count, class_count) joint log-likelihoods."""
        graph = self._graph
        leaves = self._leaves
        leaf_positions = graph.find_positions(row_nodes, leaves.nodes.astype(np.int64))
        scores = graph.take_rows(_prepend_zeros(leaves.log_priors), leaf_positions)
        log_likelihoods = graph.add_constant(_prepend_zeros(leaves.log_likelihoods))
        for feature in np.unique(leaves.feature).tolist():
            column = self._model.features[feature]
            find_entries = self._find_category_entries if column.is_categorical else self._find_bin_entries
            entries = find_entries(column, (leaves.feature == feature).nonzero()[0], row_nodes)
            scores = graph.add_node("Add", scores, graph.add_node("GatherND", log_likelihoods, entries))
        return graph.add_node("Greater", leaf_positions, 0), scores

    def _find_category_entries(self, column: Column, tables: Array, row_nodes: Tensor) -> Tensor:
        graph = self._graph
        entry_counts = self._leaves.entry_counts[tables]
        texts = self._leaves.categories.take(concatenate_ranges(self._first_categories[tables], entry_counts))
        encoded = texts.dictionary_encode()
        radix = len(encoded.dictionary) + 1
        categories = self._features.find_categories(column, encoded.dictionary.to_pylist())
        row_ids = graph.add_node("Add", graph.add_node("Mul", row_nodes, radix), categories)
        entry_ids = self._table_nodes[tables].repeat(entry_counts) * np.int64(radix) + encoded.indices.to_numpy() + 1
        entries = np.append(0, concatenate_ranges(self._first_entries[tables], entry_counts))
        return graph.add_node("Gather", entries, graph.find_positions(row_ids, entry_ids))

    def _find_bin_entries(self, column: Column, tables: Array, row_nodes: Tensor) -> Tensor:
        graph = self._graph
        threshold_counts = self._leaves.entry_counts[tables] - 1
        thresholds = np.full((len(tables) + 1, threshold_counts.max() + 1), np.inf)
        is_threshold = np.arange(thresholds.shape[1]) < np.append(0, threshold_counts)[:, None]
        threshold_indices = concatenate_ranges(self._first_thresholds[tables], threshold_counts)
        thresholds[is_threshold] = self._leaves.thresholds[threshold_indices]
        positions = graph.find_positions(row_nodes, self._table_nodes[tables].astype(np.int64))
        is_above = graph.add_node("Greater", self._features.get_values(column), graph.take_rows(thresholds, positions))
        bins = graph.add_node("ReduceSum", graph.cast_tensor(is_above, np.int64), np.array([1]))
        first_entries = graph.add_node("Gather", np.append(0, self._first_entries[tables]), positions)
        entries = graph.add_node("Add", first_entries, bins)
        return graph.add_node("Where", self._features.find_missing(column), 0, entries)


def _compute_starts(lengths: Array) -> Array:
    return lengths.cumsum() - lengths


def _prepend_zeros(matrix: Array) -> Array:
    return np.pad(matrix, ((1, 0), (0, 0)))
