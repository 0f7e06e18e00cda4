"""Exact, path-dependent Shapley values (Lundberg and others, 2020): the kernel's model, and its tasks for threads."""

import functools
from collections.abc import Iterator

import numpy as np

from duckdb_tree.data.column_views import Chunk
from duckdb_tree.inspection.leaf_sums import LeafSums
from duckdb_tree.inspection.shapley_kernel import (
    TILE_SIZE,
    ShapleyModel,
    ShapleyScratch,
    analyze_paths,
    fill_shapley_values,
)
from duckdb_tree.model.smoothing import fill_all_probabilities
from duckdb_tree.prediction.predictor import Predictor
from duckdb_tree.prediction.traversal import CompiledModel, read_inputs
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array, jit_kernel, to_int64

_MIN_COST_PER_TASK = 2_000_000  # a node takes about a nanosecond for each row, which is the unit of cost
_MAX_NODES_PER_CALL = 100_000  # a query can be interrupted only between calls of the kernel


class ShapleyAttribution:
    """For models without naive Bayes leaves and multiway splits. Thread-safe."""

    def __init__(self, predictor: Predictor, sums: LeafSums) -> None:
        self._predictor = predictor
        self._nodes = predictor.nodes
        self._sums = sums
        nodes = self._nodes
        compiled = predictor.compiled_model
        left_fractions = np.empty(nodes.node_count)
        leaf_probabilities = np.empty(nodes.node_count)
        input_counts = np.empty(nodes.node_count, np.uint16)
        analyze_paths(compiled.nodes, nodes.parent, nodes.weight, left_fractions, leaf_probabilities, input_counts)
        point_counts = (np.maximum.reduceat(input_counts, nodes.roots).astype(np.int64) + 1) // 2
        point_ranges, points = _concatenate_rules(point_counts)
        self._kernel_model = ShapleyModel(
            nodes=compiled.nodes,
            left_categories=compiled.left_categories,
            tree_offsets=np.append(nodes.roots, nodes.node_count),
            trees=sums.trees,
            category_offsets=np.append(0, compiled.dictionary.category_counts.cumsum()),
            max_depth=int(nodes.depth.max()),
            left_fractions=left_fractions,
            leaf_probabilities=leaf_probabilities,
            point_ranges=point_ranges,
            points=points,
        )

    def attribute_sums(self, chunk: Chunk, sums: Array, context: ExecutionContext) -> tuple[Array, Array]:
        """See `Attribution`. Rows with the same sum share tiles."""
        inputs = self._read_inputs(chunk)
        dense_values = self._sums.node_values
        nodes = self._nodes
        baselines = np.empty(len(chunk))
        contributions = np.empty((len(chunk), len(inputs)))

        def explain_rows(rows: Array) -> None:
            own_sums = sums.take(rows)
            node_values = dense_values
            if node_values is None:
                node_values = self._compute_class_probabilities(own_sums["column"].item(0))
                own_sums["value_width"] = 1
                own_sums["column"] = 0
            model = self._kernel_model
            scratch = ShapleyScratch.allocate_buffers(self._kernel_model)
            total_baselines = np.zeros(len(rows))
            total_contributions = np.zeros((len(rows), len(inputs)))
            for partial_sums in self._iter_partial_sums(own_sums):
                context.raise_if_cancelled()
                fill_shapley_values(model, partial_sums, node_values, inputs, rows, scratch, baselines, contributions)
                total_baselines += baselines[rows]
                total_contributions += contributions[rows]
            baselines[rows] = total_baselines
            contributions[rows] = total_contributions

        tree_count = (sums["tree_stop"] - sums["tree_start"]).mean()
        row_cost = int(tree_count * nodes.node_count / len(nodes.roots)) + 1
        task_size = TILE_SIZE * (1 + _MIN_COST_PER_TASK // (TILE_SIZE * row_cost))
        order = np.lexsort((sums["column"], sums["tree_start"]))
        parts = np.split(order, np.diff(sums["column"][order]).nonzero()[0] + 1) if dense_values is None else [order]
        tasks = [rows[start : start + task_size] for rows in parts for start in range(0, len(rows), task_size)]
        context.parallel_map(explain_rows, tasks, len(chunk) * row_cost)
        return baselines, contributions

    def _iter_partial_sums(self, sums: Array) -> Iterator[Array]:
        """Yield `sums` restricted to consecutive ranges of trees, each of about _MAX_NODES_PER_CALL nodes."""
        nodes = self._nodes
        trees_per_call = max(_MAX_NODES_PER_CALL * len(nodes.roots) // nodes.node_count, 1)
        max_tree_count = (sums["tree_stop"] - sums["tree_start"]).max()
        for offset in range(0, max_tree_count, trees_per_call):
            partial_sums = sums.copy()
            partial_sums["tree_start"] = np.minimum(sums["tree_start"] + offset, sums["tree_stop"])
            partial_sums["tree_stop"] = np.minimum(partial_sums["tree_start"] + trees_per_call, sums["tree_stop"])
            yield partial_sums

    def _read_inputs(self, chunk: Chunk) -> Array:
        """Return float64 (input_count, row_count)."""
        chunk = self._predictor.extend_chunk(chunk)
        views = self._predictor.bind_input_views(chunk)
        inputs = np.empty((len(views), len(chunk)))
        _read_columns(self._predictor.compiled_model, views, inputs)
        return inputs

    def _compute_class_probabilities(self, class_index: int) -> Array:
        """Return float64 (node_count,): a column of `Tree.outputs`, without computing the others."""
        nodes = self._nodes
        # Merging all other classes into one changes only the uniform term, which is constant in each tree.
        frequencies = nodes.class_frequencies
        probabilities = np.empty((nodes.node_count, 2))
        class_indices = (frequencies.class_indices == class_index).astype(np.uint16)
        fill_all_probabilities(frequencies._replace(class_indices=class_indices), probabilities)
        shifts = nodes.take_outputs(nodes.roots)[:, class_index] - probabilities[nodes.roots, 1]
        return probabilities[:, 1] + shifts[nodes.tree_index]


def _concatenate_rules(point_counts: Array) -> tuple[Array, Array]:
    """Return `point_ranges` and `points` of a ShapleyModel, whose trees need these numbers of points."""
    sizes, rule_indices = np.unique(point_counts, return_inverse=True)
    point_ranges = np.stack([sizes.cumsum() - sizes, sizes.cumsum()], axis=1)[rule_indices]
    return point_ranges, np.concatenate([_compute_quadrature_rule(size) for size in sizes.tolist()])


@functools.cache
def _compute_quadrature_rule(point_count: int) -> Array:
    """Return float64 (point_count, 2): the Gauss-Legendre points in [0, 1], and their weights."""
    if not point_count:
        return np.empty((0, 2))
    points, weights = np.polynomial.legendre.leggauss(point_count)
    return np.stack([(points + 1) / 2, weights / 2], axis=1)


@jit_kernel
def _read_columns(model: CompiledModel, column_views: Array, out: Array) -> None:
    read_inputs(model, column_views, to_int64(0), out.shape[1], out)
