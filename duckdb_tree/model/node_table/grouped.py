"""From a node table with a `group_key` to a ModelSet. The rows of all groups are decoded and checked at once."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.arrow import normalize_array
from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.errors import TreeError
from duckdb_tree.features.base import Feature, is_learned, list_sources
from duckdb_tree.limits import MAX_CLASSES, MAX_COLUMNS, MAX_GROUPS
from duckdb_tree.model.calibration import CALIBRATION_KEY
from duckdb_tree.model.class_statistics import ClassStatistics
from duckdb_tree.model.kinds import KINDS
from duckdb_tree.model.model import Model
from duckdb_tree.model.model_set import KEY_COLUMN_NAME, GroupKey, GroupRun, ModelSet, name_group_in_errors, sort_keys
from duckdb_tree.model.node_table.decoding import ROWS_PER_DECODE, decode_rows, read_lookup_lists
from duckdb_tree.model.node_table.derived_features import read_features
from duckdb_tree.model.node_table.info import read_info
from duckdb_tree.model.node_table.structure import (
    encode_categories,
    has_stored_probabilities,
    read_nodes,
    restore_outputs,
)
from duckdb_tree.model.node_table.validation import InvalidModelError, validate_outputs
from duckdb_tree.model.smoothing import fill_all_probabilities
from duckdb_tree.model.tree import CATEGORICAL, Tree, concatenate_nodes
from duckdb_tree.runtime.arrays import to_numpy
from duckdb_tree.runtime.jit import Array

_GROUP_COLUMN_NAMES = ("node_id", "stored_tree_id", "stored_value", "condition", "categories")


def find_key_column(table: pa.Table) -> Column | None:
    """Return the group column, or None if `group_key` is a user's own addition to an ungrouped model."""
    info = read_info(list(map(str, table["info"].drop_null()[:1].to_pylist())))["training_info"]
    return _get_key_column(info) if "group_by" in info else None


def read_model_set(table: pa.Table, key_column: Column) -> ModelSet:
    """`table` has lower-case column names."""
    keys, groups = _encode_keys(table[KEY_COLUMN_NAME].combine_chunks(), key_column)
    headers = _read_headers(table["info"], groups, keys, key_column)
    _read_derived_features(table, groups, headers, keys, key_column)
    header = _merge_headers(headers, key_column)
    tree_counts = [group_header.pop("tree_count") for group_header in headers]
    starts = range(0, len(table), ROWS_PER_DECODE)
    columns = concatenate_nodes([decode_rows(table.slice(start, ROWS_PER_DECODE), header) for start in starts])
    columns["group"] = groups
    columns["stored_tree_id"] = columns["tree_id"]
    columns["tree_id"] = np.unique((groups << 32) + columns["tree_id"], return_inverse=True)[1]
    nodes, categories = read_nodes(columns, sum(tree_counts), header["features"], allow_multiway=False)
    if np.bincount(columns["group"][nodes.roots], minlength=len(keys)).tolist() != tree_counts:
        raise InvalidModelError("a group does not have the number of trees that its info gives")

    splitter = _GroupSplitter(header, headers, nodes, columns)
    runs = []
    for run in _find_runs(headers):
        try:
            runs.append(splitter.read_run(run))
        except TreeError:
            for group in run:
                with name_group_in_errors(key_column, keys[group]):
                    splitter.read_run(range(group, group + 1))
            raise
    return ModelSet(
        **{name: header[name] for name in ("kind", "target", "classes", "features", "training_info")},
        categories=categories,
        key_column=key_column,
        keys=keys,
        create_model=splitter.create_model,
        all_nodes=nodes,
        tree_counts=np.array(tree_counts),
        runs=runs,
    )


def _find_runs(headers: list[dict[str, Any]]) -> list[range]:
    starts = [0]
    for group in range(1, len(headers)):
        if not _can_share_run(headers[group - 1], headers[group]):
            starts.append(group)
    return list(starmap(range, pairwise([*starts, len(headers)])))


def _can_share_run(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Runs save 58% of the CPU time of loading and scoring 120 small trees."""
    if second["output"].has_score_terms:  # each group has its own baseline, and its own assignment of trees to scores
        return False
    return first["features"] == second["features"] and first["classes"] == second["classes"]


def _get_key_column(info: dict[str, Any]) -> Column:
    name = info.get("group_by")
    sql_type = info.get("group_by_type")
    if isinstance(name, str) and isinstance(sql_type, str):
        column = Column(name, sql_type, is_categorical=True)
        if column.type_category is not TypeCategory.OTHER:
            return column
    raise InvalidModelError("its info does not give the group_by column and its type")


def _encode_keys(values: pa.Array, column: Column) -> tuple[list[GroupKey], Array]:
    """Return the sorted keys, with None last, and each row's int64 index among them."""
    if values.null_count == len(values):
        return [None], np.zeros(len(values), np.int64)
    try:
        values = normalize_array(values)
        encoded = (values.dictionary_decode() if pa.types.is_dictionary(values.type) else values).dictionary_encode()
        if len(encoded.dictionary) + bool(values.null_count) > MAX_GROUPS:
            raise TreeError(f"the model has more than the limit of {MAX_GROUPS:,} groups", "select fewer of them")
        order, texts = sort_keys(encoded.dictionary, column)
    except pa.ArrowException:
        raise InvalidModelError(f"its column {KEY_COLUMN_NAME!r} has the wrong type, {values.type}") from None
    keys: list[GroupKey] = [*texts, None] if values.null_count else [*texts]
    return keys, np.append(order.argsort(), len(order))[to_numpy(encoded.indices)]


def _read_headers(infos: pa.ChunkedArray, groups: Array, keys: list[GroupKey], column: Column) -> list[dict[str, Any]]:
    texts_by_group = defaultdict(set)
    rows = to_numpy(pc.is_valid(infos).combine_chunks()).nonzero()[0]
    headers = []
    for group, text in zip(groups[rows].tolist(), infos.drop_null().to_pylist(), strict=True):
        texts_by_group[group].add(str(text))
    for group, key in enumerate(keys):
        with name_group_in_errors(column, key):
            headers.append(read_info(texts_by_group.pop(group, ())))
    return headers


def _read_derived_features(
    table: pa.Table, groups: Array, headers: list[dict[str, Any]], keys: list[GroupKey], column: Column
) -> None:
    """Complete the features of each header."""
    stored_by_group = [header.pop("stored_features") for header in headers]
    if not any(stored_by_group):
        return
    lookup_lists = read_lookup_lists(table)
    rows_by_group = defaultdict(list)
    for row in to_numpy(lookup_lists.is_valid()).nonzero()[0].tolist():
        rows_by_group[groups.item(row)].append(row)
    for group, stored in enumerate(stored_by_group):
        if stored:
            with name_group_in_errors(column, keys[group]):
                own_lists = lookup_lists.take(pa.array(rows_by_group[group], pa.int64()))
                headers[group]["features"] = read_features(stored, own_lists)


def _merge_features(headers: Sequence[dict[str, Any]]) -> list[Column]:
    """The first group that has a learned feature stands for all that have one of that name."""
    learned_by_name: dict[str, Column] = {}
    features = _find_union(header["features"] for header in headers)
    merged = (learned_by_name.setdefault(item.name, item) if is_learned(item) else item for item in features)
    return list(dict.fromkeys(merged))


def _merge_headers(headers: Sequence[dict[str, Any]], key_column: Column) -> dict[str, Any]:
    """Return the first header with the classes and features of all. The groups may come from several trainings."""
    first = headers[0]
    features = _merge_features(headers)
    classes = _find_union(header["classes"] for header in headers)
    sources = {(item.name, item.sql_type) for own in headers for f in own["features"] for item in list_sources(f)}
    calibrated_count = sum(CALIBRATION_KEY in header["training_info"] for header in headers)
    is_equal = {
        "kind": all(header["kind"] == first["kind"] for header in headers),
        "target": all(header["target"] == first["target"] for header in headers),
        "group_by column": all(_get_key_column(header["training_info"]) == key_column for header in headers),
        "use of tree_calibrate": not classes or calibrated_count in (0, len(headers)),
        "type of a feature": len({column.name for column in features}) == len(features),
        "type of a source column": len(dict(sources)) == len(sources),
    }
    for name in is_equal:
        if not is_equal[name]:
            raise TreeError(f"the model's groups differ in the {name}", "store them in separate tables")
    column_count = sum(not isinstance(feature, Feature) for feature in features)  # each group derives its own features
    if not KINDS[first["kind"]].allows_groups or column_count > MAX_COLUMNS or len(classes) > MAX_CLASSES:
        raise InvalidModelError("its kind has no groups, or its groups have too many features or classes in all")
    return {name: first[name] for name in first.keys() - {"tree_count"}} | {"features": features, "classes": classes}


def _find_union[Item: Hashable](lists: Iterable[list[Item]]) -> list[Item]:
    union: dict[Item, None] = {}
    previous = None
    for items in lists:
        if items != previous:
            union |= dict.fromkeys(previous := items)
    return list(union)


class _GroupSplitter:
    """Creates each group's Model from the nodes of all, which index the unions of the features and classes."""

    def __init__(
        self, header: dict[str, Any], headers: list[dict[str, Any]], nodes: Tree, columns: dict[str, Any]
    ) -> None:
        self._header = header
        self._feature_names = [column.name for column in header["features"]]
        self._headers = headers
        self._nodes = nodes
        self._columns = {name: columns[name] for name in _GROUP_COLUMN_NAMES if name in columns}
        self._offsets = columns["group"].searchsorted(np.arange(len(headers) + 1)).tolist()

    def read_run(self, groups: range) -> GroupRun:
        """This validates all that `create_model` relies on."""
        nodes, rows = self._slice_groups(groups)
        outputs = self._compute_probabilities(nodes, groups) if nodes.class_count else nodes.outputs
        node_ids = self._columns["node_id"][rows]
        validate_outputs(nodes, self._headers[groups.start], node_ids, self._get_stored_value(rows), outputs)
        return GroupRun(groups, outputs)

    def create_model(self, group: int) -> Model:
        nodes, rows = self._slice_groups(range(group, group + 1))
        header = self._headers[group]
        columns = self._columns
        lists = nodes.categories
        categories = [list[str]() for _ in header["features"]]
        if (is_categorical := nodes.split_kind == CATEGORICAL).any():
            has_list = is_categorical[nodes.parent] & (nodes.parent >= 0) & ~nodes.is_last_child
            texts = columns["categories"][rows]
            features = nodes.feature[nodes.parent]
            lists, categories = encode_categories(texts, has_list, features, header["features"])
        return Model(
            **header,
            categories=categories,
            nodes=restore_outputs(replace(nodes, categories=lists), header, self._get_stored_value(rows)),
            conditions=columns["condition"][rows],
            stored_tree_ids=columns["stored_tree_id"][rows][nodes.roots],
            stored_node_ids=columns["node_id"][rows],
        )

    def _get_stored_value(self, rows: slice) -> Array | None:
        return self._columns["stored_value"][rows] if "stored_value" in self._columns else None

    def _slice_groups(self, groups: range) -> tuple[Tree, slice]:
        """Return the nodes of a run, with its own indices of features and classes, and their range among all nodes."""
        header = self._headers[groups.start]
        rows = slice(self._offsets[groups.start], self._offsets[groups.stop])
        nodes = self._nodes.slice_nodes(rows.start, rows.stop)
        changes = dict[str, Any]()
        if (features := header["features"]) != self._header["features"]:
            names = [column.name for column in features]
            changes["feature"] = _renumber_indices(nodes.feature, self._feature_names, names, "feature")
        if header["classes"] != self._header["classes"]:
            changes |= self._renumber_classes(nodes, header["classes"])
        return replace(nodes, **changes) if changes else nodes, rows

    def _compute_probabilities(self, nodes: Tree, groups: range) -> Array:
        """As `Tree.outputs` of a run's nodes, with the smoothing of each one's group."""
        frequencies = nodes.compute_class_frequencies()
        probabilities = np.empty((nodes.node_count, nodes.class_count))
        first_node = self._offsets[groups.start]
        for group in groups:
            start = self._offsets[group] - first_node
            stop = self._offsets[group + 1] - first_node
            if has_stored_probabilities(self._headers[group]):
                probabilities[start:stop] = self.create_model(group).nodes.outputs
                continue
            tree = frequencies._replace(
                parent=frequencies.parent[start:stop] - start,
                row_count=frequencies.row_count[start:stop],
                offsets=frequencies.offsets[start:],
                smoothing=float(_get_smoothing(self._headers[group])),
            )
            fill_all_probabilities(tree, probabilities[start:stop])
        return probabilities

    def _renumber_classes(self, nodes: Tree, classes: list[str]) -> dict[str, Any]:
        statistics = nodes.class_statistics
        all_classes = self._header["classes"]
        predicted_class = _renumber_indices(nodes.predicted_class, all_classes, classes, "class")
        if not statistics.class_count:
            return {"predicted_class": predicted_class}
        indices = _renumber_indices(statistics.class_indices, all_classes, classes, "class")
        order = np.lexsort((indices, np.arange(nodes.node_count).repeat(np.diff(statistics.offsets))))
        entries = indices[order], statistics.counts[order], statistics.weights[order]
        statistics = ClassStatistics(len(classes), statistics.offsets, *entries)
        return {"predicted_class": predicted_class, "class_statistics": statistics}


def _get_smoothing(header: dict[str, Any]) -> float:
    return header["training_info"]["options"].get("smoothing", 0)


def _renumber_indices[Item: Hashable](indices: Array, all_items: list[Item], own_items: list[Item], noun: str) -> Array:
    """Convert indices into `all_items` to indices into `own_items`. An index of -1 stays."""
    index_by_item = {item: index for index, item in enumerate(own_items)}
    distinct, inverse = np.unique_inverse(indices)
    try:
        own_indices = [index_by_item[all_items[index]] if index >= 0 else index for index in distinct.tolist()]
    except KeyError:
        raise InvalidModelError(f"it has a {noun} that its info does not list") from None
    return np.array(own_indices, indices.dtype)[inverse]
