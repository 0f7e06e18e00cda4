"""Explanations: each prediction as a baseline plus a contribution of each source column."""

import threading
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from duckdb_tree.data.arrow import ArrowChunk, normalize_array
from duckdb_tree.data.column_views import Chunk
from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.inspection.leaf_sums import LeafSums
from duckdb_tree.inspection.path_contributions import PathAttribution
from duckdb_tree.inspection.rules import format_leaf_rules
from duckdb_tree.inspection.schemas import EXPLANATION_TYPE
from duckdb_tree.inspection.shapley import ShapleyAttribution
from duckdb_tree.inspection.source_sums import sum_by_source
from duckdb_tree.model.arguments import find_requested_class
from duckdb_tree.model.model import Model
from duckdb_tree.prediction.predictor import Predictor
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array

type RowArgument = pa.Array | str | int | None  # a value for each row, or one for all


class Attribution(Protocol):
    """A method of dividing a sum over trees among the features."""

    def attribute_sums(self, chunk: Chunk, sums: Array, context: ExecutionContext) -> tuple[Array, Array]:
        """Return float64 (row_count,) baselines and float64 (row_count, input_count) contributions.

        `sums` is SUM_DTYPE (row_count,). The results omit its `initial_score` and `divisor`.
        """


_METHODS: dict[str, Callable[[Predictor, LeafSums], Attribution]] = {
    "shap": ShapleyAttribution,
    "path": PathAttribution,
}
_PREDICTED_CLASS = -1


class Explainer:
    """Thread-safe. It prepares each method, and each group's rules, on first use."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self._sums = LeafSums(predictor)
        self._signature = predictor.signature
        self._models = models = predictor.group_models
        self._used_columns = self._signature.used_columns
        self._source_names = names = [column.name for column in self._signature.used_sources]
        self._feature_names = pa.array(names, pa.string())
        self._group_inputs = _list_group_inputs(models, names)
        self._input_counts = (self._group_inputs >= 0).sum(axis=1)
        self._has_naive_bayes = any(map(_may_have_naive_bayes, models))
        self._scales = pa.array([model.output.get_scale(model) for model in models], pa.string())
        self._is_single_tree = np.array([model.tree_count == 1 for model in models])
        if self._is_single_tree.any():
            self._node_ids = np.concatenate([model.node_ids for model in models])
            self._first_nodes = np.cumsum([0, *(model.nodes.node_count for model in models)])
            self._rules = np.full(predictor.nodes.node_count, None)
            self._lacks_rules = self._is_single_tree.copy()
        self._attributions: dict[str, Attribution] = {}
        self._lock = threading.Lock()

    def explain_chunk(
        self,
        chunk: ArrowChunk,
        label: RowArgument = None,
        method: RowArgument = None,
        top_k: RowArgument = None,
        context: ExecutionContext | None = None,
    ) -> pa.StructArray:
        """Return an EXPLANATION_TYPE for each row, or NULL if its group has no model or lacks the requested class.

        The arguments are those of predict_explain.
        """
        predictor = self.predictor
        row_count = len(chunk)
        classes = _parse_row_argument(label, self._parse_label, row_count)
        methods = _parse_row_argument(method, self._parse_method, row_count)
        entry_counts = _parse_row_argument(top_k, self._parse_top_k, row_count)
        if not row_count:
            return pa.array([], EXPLANATION_TYPE)
        if (classes == _PREDICTED_CLASS).any():
            classes = np.where(classes == _PREDICTED_CLASS, predictor.predict_classes(chunk), classes)
        groups = predictor.find_groups(chunk)
        sums, has_sum = self._sums.find_sums(groups, classes)
        groups[~has_sum] = 0
        methods[~has_sum] = -1
        baselines, contributions = self._attribute_sums(chunk, sums, methods, context or ExecutionContext())
        if (exposures := predictor.read_exposures(chunk)) is not None:
            baselines += np.log(exposures)

        signature = self._signature
        leaves = self._find_leaves(chunk, groups, has_sum & self._is_single_tree[groups])
        labels = pa.nulls(row_count, pa.string()) if signature.is_regression else signature.class_labels.take(classes)
        maps = self._create_maps(contributions, groups, np.minimum(entry_counts, self._input_counts[groups]))
        arrays = [*leaves, labels, pa.array(baselines), maps, self._scales.take(groups)]
        explanations = pa.StructArray.from_arrays(arrays, type=EXPLANATION_TYPE)
        return explanations if has_sum.all() else explanations.take(pa.array(np.arange(row_count), mask=~has_sum))

    def _attribute_sums(
        self, chunk: ArrowChunk, sums: Array, methods: Array, context: ExecutionContext
    ) -> tuple[Array, Array]:
        """As `Attribution.attribute_sums`, by source column and on the model's scale. A method of -1 is none."""
        baselines = np.zeros(len(chunk))
        contributions = np.zeros((len(chunk), len(self._used_columns)))
        for method_index, name in enumerate(_METHODS):
            if len(rows := (methods == method_index).nonzero()[0]):
                selected = chunk if len(rows) == len(chunk) else chunk.take_rows(rows)
                attribution = self._get_attribution(name)
                baselines[rows], contributions[rows] = attribution.attribute_sums(selected, sums.take(rows), context)
        contributions = sum_by_source(contributions, self._used_columns, self._source_names)
        contributions /= sums["divisor"][:, None]
        baselines = (baselines + sums["initial_score"]) / sums["divisor"]
        if np.isfinite(sums["min_value"]).any():
            _apply_bounds(sums["min_value"], sums["max_value"], baselines, contributions)
        contributions += 0.0  # no negative zeros
        return baselines, contributions

    def _get_attribution(self, method: str) -> Attribution:
        with self._lock:
            if method not in self._attributions:
                self._attributions[method] = _METHODS[method](self.predictor, self._sums)
            return self._attributions[method]

    def _find_leaves(self, chunk: ArrowChunk, groups: Array, has_leaf: Array) -> tuple[pa.Array, pa.Array]:
        """Return each row's node id and rule, or NULL where the bool `has_leaf` is false."""
        if not has_leaf.any():
            return pa.nulls(len(chunk), pa.int32()), pa.nulls(len(chunk), pa.string())
        with self._lock:
            for group in np.unique(groups[has_leaf & self._lacks_rules[groups]]).tolist():
                rules = format_leaf_rules(self._models[group], 0)
                self._rules[self._first_nodes[group] + list(rules)] = list(rules.values())
                self._lacks_rules[group] = False
        leaves = self.predictor.predict_leaves(chunk)[:, 0]
        mask = ~has_leaf
        return pa.array(self._node_ids[leaves], mask=mask), pa.array(self._rules[leaves], pa.string(), mask=mask)

    def _create_maps(self, contributions: Array, groups: Array, entry_counts: Array) -> pa.MapArray:
        """Keep each row's `entry_counts` greatest magnitudes, in falling order. Ties keep the order of the features."""
        sort_keys = -np.abs(contributions)
        inputs = self._group_inputs[groups]
        is_grouped = len(self._models) > 1  # each group has its own inputs, in its own order
        if is_grouped:
            sort_keys = np.where(inputs < 0, np.inf, np.take_along_axis(sort_keys, inputs, axis=1))
        order = sort_keys.argsort(axis=1, kind="stable")[:, : entry_counts.max()]
        if is_grouped:
            order = np.take_along_axis(inputs, order, axis=1)
        is_kept = np.arange(order.shape[1]) < entry_counts[:, None]
        offsets = pa.array(np.append(0, entry_counts.cumsum()), pa.int32())
        values = np.take_along_axis(contributions, order, axis=1)[is_kept]
        return pa.MapArray.from_arrays(offsets, self._feature_names.take(order[is_kept]), pa.array(values))

    def _parse_label(self, label: str | None) -> int:
        """Return the class to explain, or 0 for regression."""
        if (class_index := find_requested_class(self._signature, label)) is not None:
            return class_index
        return 0 if self._signature.is_regression else _PREDICTED_CLASS

    def _parse_method(self, method: str | None) -> int:
        """Return an index into _METHODS."""
        default = "path" if self._has_naive_bayes else self._signature.kind_spec.default_explanation_method
        if (name := default if method is None else method.lower()) not in _METHODS:
            raise TreeError(t"{Argument('method')} cannot be {method!r}", "pass 'shap' or 'path'")
        if name == "shap" and self._has_naive_bayes:
            reason = t"{Argument('method', name)} does not apply to a model with naive Bayes leaves"
            raise TreeError(reason, t"pass {Argument('method', 'path')}, or omit it")
        return list(_METHODS).index(name)

    def _parse_top_k(self, top_k: str | int | None) -> int:
        """Return the number of contributions to keep."""
        if top_k is None:
            return len(self._feature_names)
        try:
            number = float(top_k)
        except ValueError:
            number = 0.0
        if number < 1 or not number.is_integer():
            raise TreeError(t"{Argument('top_k')} cannot be {top_k}", "pass an integer of 1 or more")
        return min(int(number), len(self._feature_names))


def _apply_bounds(min_values: Array, max_values: Array, baselines: Array, contributions: Array) -> None:
    """Shrink the contributions of each row whose prediction is clipped, so that they still add up to it."""
    totals = contributions.sum(axis=1)
    predictions = np.clip(baselines + totals, min_values, max_values)
    rows = ((predictions != baselines + totals) & (totals != 0)).nonzero()[0]
    contributions[rows] *= ((predictions - baselines)[rows] / totals[rows])[:, None]


def _list_group_inputs(models: list[Model], input_names: list[str]) -> Array:
    """Return int16 (group_count, max_input_count): the inputs that each group uses, in its own order, and then -1."""
    index_by_name = {name: index for index, name in enumerate(input_names)}
    sources_by_group = [model.used_sources for model in models]
    inputs = np.full((len(models), max(map(len, sources_by_group))), -1, np.int16)
    for row, sources in zip(inputs, sources_by_group, strict=True):
        row[: len(sources)] = [index_by_name[column.name] for column in sources]
    return inputs


def _may_have_naive_bayes(model: Model) -> bool:
    # A stream tree's leaves adopt and drop naive Bayes as it learns, which must not change the method.
    is_adaptive = model.training_info["options"].get("leaves") == "adaptive"
    return bool(model.naive_bayes) or model.kind_spec.splits_for_naive_bayes or is_adaptive


def _parse_row_argument(argument: RowArgument, parse_value: Callable[[Any], int], row_count: int) -> Array:
    """Return int64 (row_count,). Each distinct value is parsed once."""
    if not isinstance(argument, pa.Array):
        return np.full(row_count, parse_value(argument))
    encoded = normalize_array(argument).dictionary_encode(null_encoding="encode")
    return np.array(list(map(parse_value, encoded.dictionary.to_pylist())), np.int64)[encoded.indices.to_numpy()]
