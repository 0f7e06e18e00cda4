"""From a Model to its node table."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.model.calibration import CALIBRATION_KEY
from duckdb_tree.model.model import Model
from duckdb_tree.model.node_table.derived_features import write_lookups
from duckdb_tree.model.node_table.info import create_info, format_root_infos
from duckdb_tree.model.node_table.naive_bayes import write_naive_bayes_columns
from duckdb_tree.model.node_table.schema import LOOKUPS_FIELD, NAIVE_BAYES_SCHEMA, NODE_SCHEMA, OPERATORS
from duckdb_tree.model.tree import CATEGORICAL, LEAF, THRESHOLD, concatenate_trees
from duckdb_tree.runtime.arrays import get_list_lengths
from duckdb_tree.runtime.heap import release_free_memory
from duckdb_tree.runtime.jit import Array

_MAX_DENSE_CLASSES = 32  # with more, a node's maps omit the classes that it has no rows of
_ROWS_PER_BATCH = 1 << 15


def write_node_table(model: Model) -> pa.Table:
    table = LazyNodeTable(model)
    return table.slice(0, len(table))


def format_predictions(model: Model, node_indices: Array | slice) -> pa.StringArray:
    """Return the `prediction` column of some nodes."""
    if model.is_regression:
        return pa.array(model.nodes.value[node_indices]).cast(pa.string())
    return model.class_labels.take(model.nodes.predicted_class[node_indices])


def format_row_counts(model: Model, node_indices: Array | slice) -> pa.Int64Array:
    """Return the `row_count` column of some nodes."""
    row_counts = model.nodes.row_count[node_indices]
    return pa.array(row_counts) if model.has_row_counts else pa.nulls(len(row_counts), pa.int64())


class LazyNodeTable:
    """A node table whose rows are written when they are read, since it is several times larger than its Model.

    With several `models`, which have the same classes and no naive Bayes leaves, it concatenates their node tables.
    """

    def __init__(self, *models: Model) -> None:
        self._model = model = models[0] if len(models) == 1 else _concatenate_models(models)
        self._extra_columns = model.learner_state
        if leaves := model.naive_bayes:
            self._extra_columns = write_naive_bayes_columns(leaves, model.features, len(self)) | model.learner_state
        release_free_memory(len(self))  # that of training, before DuckDB stores the rows
        info_texts: list[str | None] = []
        lookups = [write_lookups(own.features) for own in models] if _has_lookups(model) else []
        if lookups:
            self._extra_columns = {LOOKUPS_FIELD.name: _place_lookups(lookups, models)}
        for own, own_lookups in itertools.zip_longest(models, lookups):
            info = create_info(own)
            info["model_id"] = _compute_model_id(own, info, self._extra_columns, own_lookups)
            first_text, other_text = format_root_infos(info)
            info_texts += [first_text, *[other_text] * (own.tree_count - 1)]
        self._info_by_tree = info_texts
        # Each model has its own smoothing.
        self._values: Array | None = None
        if model.nodes.class_count in (0, 2):
            self._values = np.concatenate([own.nodes.outputs[:, -1] for own in models])
        self._last_batch: tuple[int, pa.RecordBatch | None] = -1, None

    def __len__(self) -> int:
        return self._model.nodes.node_count

    def slice(self, offset: int, length: int) -> pa.Table:
        """As `pyarrow.Table.slice`. Consecutive slices share the cost of a batch."""
        first_start = offset - offset % _ROWS_PER_BATCH
        batches = map(self._get_batch, range(first_start, offset + length, _ROWS_PER_BATCH))
        table = pa.Table.from_batches(batches).slice(offset - first_start, length)
        if offset + length == len(self):
            self._last_batch = -1, None
        return table

    def _get_batch(self, start: int) -> pa.RecordBatch:
        last_batch = self._last_batch
        if last_batch[0] != start:
            self._last_batch = last_batch = start, self._write_batch(np.s_[start : start + _ROWS_PER_BATCH])
        return last_batch[1]

    def _write_batch(self, rows: Any) -> pa.RecordBatch:
        model = self._model
        nodes = self._model.nodes
        parent = nodes.parent[rows]
        is_last_child = nodes.is_last_child[rows]
        is_root = parent < 0
        split_kind = np.where(is_root, LEAF, nodes.split_kind[parent])  # of the parent
        is_categorical = split_kind == CATEGORICAL
        feature_names = pa.array([column.name for column in model.features], pa.string())
        root_infos = pa.array([self._info_by_tree[tree] for tree in nodes.tree_index[rows][is_root]], pa.string())
        columns = {
            "tree_id": model.tree_ids[nodes.tree_index[rows]],
            "node_id": model.node_ids[rows],
            "parent_id": pa.array(model.node_ids[parent], mask=is_root),
            "depth": nodes.depth[rows],
            "is_leaf": nodes.split_kind[rows] == LEAF,
            "condition": model.conditions[rows].cast(pa.string()),
            "feature": feature_names.take(pa.array(nodes.feature[parent], mask=is_root)),
            "operator": pa.array(OPERATORS).take(pa.array(2 * (split_kind - THRESHOLD) + is_last_child, mask=is_root)),
            "threshold": pa.array(nodes.threshold[parent], mask=split_kind != THRESHOLD),
            "takes_missing": pa.array(nodes.takes_missing[rows], mask=is_root),
            "prediction": format_predictions(model, rows),
            "row_count": format_row_counts(model, rows),
            "weight": nodes.weight[rows],
            "impurity": nodes.impurity[rows],
            "info": root_infos.take(pa.array(is_root.cumsum() - 1, mask=~is_root)),
        }
        if is_categorical.any():
            lists = model.take_category_texts(rows.start + is_categorical.nonzero()[0], is_last_child[is_categorical])
            columns["categories"] = lists.take(pa.array(is_categorical.cumsum() - 1, mask=~is_categorical))
        if nodes.class_count:
            maps = nodes.class_statistics[rows].to_maps(model.class_labels, nodes.class_count <= _MAX_DENSE_CLASSES)
            columns["class_counts"], columns["class_weights"] = maps
        if self._values is not None:
            columns["value"] = self._values[rows]
        arrays = [columns[f.name] if f.name in columns else pa.nulls(len(parent), f.type) for f in NODE_SCHEMA]
        batch = pa.record_batch(arrays, schema=NODE_SCHEMA)
        for name, column in self._extra_columns.items():
            batch = batch.append_column(name, column[rows])
        return batch


def _has_lookups(model: Model) -> bool:
    return model.kind_spec.has_lookups and not model.is_imported


def _place_lookups(lookups: list[pa.StructArray], models: Sequence[Model]) -> pa.ListArray:
    """Return the column `lookups`, which has each model's at its first root."""
    node_offsets = np.cumsum([0, *(model.nodes.node_count for model in models)])
    lengths = np.zeros(node_offsets[-1], np.int32)
    lengths[node_offsets[:-1]] = list(map(len, lookups))
    offsets = pa.array(np.append(0, lengths.cumsum()), pa.int32())
    return pa.ListArray.from_arrays(offsets, pa.concat_arrays(lookups), mask=pa.array(lengths == 0))


def _concatenate_models(models: Sequence[Model]) -> Model:
    """Each model keeps its own features and tree ids. Only writing can use the result."""
    nodes = concatenate_trees([model.nodes for model in models])
    feature_counts = [len(m.features) for m in models]
    offsets = np.cumsum([0, *feature_counts[:-1]]).repeat([model.nodes.node_count for model in models])
    return replace(
        models[0],
        features=[column for model in models for column in model.features],
        categories=[texts for model in models for texts in model.categories],
        nodes=replace(nodes, feature=np.where(nodes.feature < 0, -1, nodes.feature + offsets)),
        conditions=pa.chunked_array([model.conditions for model in models]).cast(pa.string()).combine_chunks(),
        stored_tree_ids=np.concatenate([model.tree_ids for model in models]),
    )


def _compute_model_id(
    model: Model, info: dict[str, Any], extra_columns: dict[str, pa.Array], lookups: pa.Array | None
) -> str:
    """Hash the model's content, so that models that differ only in their training options get the same id."""
    nodes = model.nodes
    statistics = model.nodes.class_statistics
    header = [*(info[key] for key in ("kind", "target", "classes", "features")), float(nodes.smoothing)]
    digest = hashlib.sha256(json.dumps(header).encode())
    arrays = [nodes.split_kind, nodes.feature, nodes.threshold[nodes.split_kind == THRESHOLD], nodes.takes_missing]
    arrays += [nodes.row_count, nodes.weight, nodes.impurity]
    arrays += [statistics.offsets, statistics.class_indices, statistics.weights] if nodes.class_count else [nodes.value]
    if nodes.has_stored_probabilities:
        arrays.append(nodes.value)
    if hashed_values := model.output.list_hashed_values(model):
        digest.update(json.dumps(hashed_values).encode())
    if CALIBRATION_KEY in info:
        digest.update(json.dumps(info[CALIBRATION_KEY]).encode())
    nested_arrays = [extra_columns[name] for name in NAIVE_BAYES_SCHEMA.names if name in extra_columns]
    if model.exposure_column:
        digest.update(json.dumps(model.exposure_column.name).encode())
    if "transforms" in info:
        digest.update(json.dumps(info["transforms"]).encode())
    if lookups:
        nested_arrays.append(lookups)
    if len(children := ((nodes.split_kind[nodes.parent] == CATEGORICAL) & nodes.is_last_child).nonzero()[0]):
        nested_arrays.append(model.take_category_texts(children, np.ones(len(children), bool)))
    for buffer in itertools.chain(arrays, *map(_iter_logical_buffers, nested_arrays)):
        digest.update(buffer)
    return digest.hexdigest()[:16]


def _iter_logical_buffers(array: pa.Array) -> Iterator[Any]:
    """Yield the content of nested lists and structs as buffers that do not depend on the memory layout."""
    if pa.types.is_struct(array.type):
        for field in array.flatten():
            yield from _iter_logical_buffers(field)
    elif pa.types.is_list(array.type):
        yield get_list_lengths(array)
        yield from _iter_logical_buffers(array.flatten())
    elif pa.types.is_string(array.type):
        encoded = array.dictionary_encode()
        yield from (json.dumps(encoded.dictionary.to_pylist()).encode(), encoded.indices.to_numpy())
    else:
        yield array.to_numpy()
