"""Reading and validating the tree structure of a node table: parent links and splits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.column_types import Column
from duckdb_tree.limits import MAX_DEPTH
from duckdb_tree.model.node_table.schema import DIRECTIONS_KEY, OPERATORS
from duckdb_tree.model.node_table.validation import InvalidModelError, require_nodes
from duckdb_tree.model.tree import CATEGORICAL, IS_MISSING, THRESHOLD, Tree, take_nodes
from duckdb_tree.runtime.arrays import concatenate_ranges, create_list_array, get_list_lengths
from duckdb_tree.runtime.heap import release_free_memory
from duckdb_tree.runtime.jit import Array

_NOT_COMPLEMENTARY = "has children whose conditions are not each other's opposite"


def read_nodes(
    columns: dict[str, Any], tree_count: int, features: Sequence[Column], allow_multiway: bool
) -> tuple[Tree, list[list[str]]]:
    """Sort the decoded columns in place. Return their trees, without `smoothing`, and `Model.categories`."""
    parent = _sort_nodes(columns, tree_count)
    release_free_memory(len(parent))
    splits, categories = _read_splits(columns, parent, features, allow_multiway)
    statistics = {name: columns[name] for name in ("row_count", "weight", "impurity", "class_statistics")}
    value = columns.get("value", np.broadcast_to(np.nan, len(parent)))
    predicted_class = columns.get("predicted_class", np.zeros(len(parent), np.uint16))
    return Tree(parent=parent, **splits, **statistics, value=value, predicted_class=predicted_class), categories


def restore_outputs(nodes: Tree, header: dict[str, Any], stored_value: Array | None) -> Tree:
    """Return `nodes` with the smoothing of `header`, from `read_info`, and with any adjusted probabilities."""
    nodes = replace(nodes, smoothing=header["training_info"]["options"].get("smoothing", 0))
    if not has_stored_probabilities(header):
        return nodes
    if stored_value is None or not ((stored_value >= 0) & (stored_value <= 1)).all():
        raise InvalidModelError("it has monotone constraints, and a value that is not a probability")
    return replace(nodes, value=stored_value, has_stored_probabilities=True)


def has_stored_probabilities(header: dict[str, Any]) -> bool:
    return DIRECTIONS_KEY in header["training_info"] and len(header["classes"]) == 2


def _sort_nodes(columns: dict[str, Any], tree_count: int) -> Array:
    """Put the decoded columns in the node order of `Tree`, and return `Tree.parent`."""
    node_ids = columns["node_id"]
    depth = columns["depth"]
    is_root = columns.pop("is_root")
    tree_keys = columns["tree_id"].astype(np.int64) << 32
    keys = tree_keys + node_ids
    parent_keys = tree_keys + columns.pop("parent_id")
    order = keys.argsort(kind="stable")
    sorted_keys = keys[order]
    require_nodes(node_ids, np.diff(sorted_keys) != 0, "occurs twice, as if there were two models", order)
    parent = order[np.minimum(sorted_keys.searchsorted(parent_keys), len(keys) - 1)]
    require_nodes(node_ids, is_root | (keys[parent] == parent_keys), "has a parent_id that is not in the table")
    if is_root.sum() != tree_count or len(np.unique(tree_keys[is_root])) != tree_count:
        raise InvalidModelError(f"it has {is_root.sum()} roots instead of {tree_count}")
    require_nodes(node_ids, depth == np.where(is_root, 0, depth[parent] + 1), "is not one level below its parent")
    require_nodes(node_ids, depth <= MAX_DEPTH, f"is deeper than the limit of {MAX_DEPTH:,}")
    del keys, parent_keys, sorted_keys

    # Training numbers the nodes in the required order. Otherwise, each sort orders at least one more level.
    is_last_child = columns["operator"] & 1
    ranks = np.empty(len(order), np.int32)
    while True:
        ranks[order] = np.arange(len(order))
        sibling_keys = np.where(is_root, 0, 2 + 2 * ranks[parent] + is_last_child)[order]
        if ((np.diff(sibling_keys) >= 0) | (np.diff(tree_keys[order]) != 0)).all():
            break
        order = order[np.lexsort((sibling_keys, depth[order], tree_keys[order]))]
    if (np.diff(order) != 1).any():
        take_nodes(columns, order)
    return np.where(is_root, -1, ranks[parent])[order]


def _read_splits(
    columns: dict[str, Any], parent: Array, features: Sequence[Column], allow_multiway: bool
) -> tuple[dict[str, Any], list[list[str]]]:
    """Return the fields of `Tree` from `depth` to `categories`, and `Model.categories`."""
    node_ids = columns["node_id"]
    is_leaf = columns["is_leaf"]
    child_count = np.bincount(parent + 1, minlength=len(parent) + 1)[1:]
    require_nodes(node_ids, ~is_leaf | (child_count == 0), "is a leaf but has children")
    has_children = child_count >= 2 if allow_multiway else child_count == 2
    require_nodes(node_ids, is_leaf | has_children, "is not a leaf but lacks its two children")

    # These arrays have an element for each split.
    first = ((np.diff(parent, prepend=-1) != 0) & (parent >= 0)).nonzero()[0]
    internal = parent[first]
    last = first + child_count[internal] - 1

    def sum_children(values: Array) -> Array:
        cumulative = values.cumsum()
        return cumulative[last] - cumulative[first - 1]

    row_count = columns["row_count"]
    operator = columns["operator"]
    feature = columns["feature"]
    require_nodes(
        node_ids, sum_children(row_count) == row_count[internal], "does not have its children's rows", internal
    )
    require_nodes(node_ids, feature[first] >= 0, "has a feature that the info does not list", first)
    siblings = concatenate_ranges(first, last - first)
    their_last = last.repeat(last - first)
    is_valid = (operator[siblings] % 2 == 0) & (operator[their_last] == operator[siblings] + 1)
    require_nodes(node_ids, is_valid & (feature[siblings] == feature[their_last]), _NOT_COMPLEMENTARY, parent[siblings])

    split_kind = operator[first] // 2 + THRESHOLD
    threshold = columns["threshold"]
    takes_missing = columns["takes_missing"] & (parent >= 0)
    is_categorical = np.array([column.is_categorical for column in features], bool)[feature[first]]
    is_binary = last == first + 1
    is_subset = split_kind == CATEGORICAL
    is_valid = (sum_children(takes_missing) == 1) & (
        ((split_kind == THRESHOLD) & is_binary & ~is_categorical & (threshold[first] == threshold[last]))
        | (is_subset & is_categorical & _are_lists_consistent(columns["categories"], first[is_subset], last[is_subset]))
        | ((split_kind == IS_MISSING) & is_binary & ~takes_missing[first])
    )
    require_nodes(node_ids, is_valid, _NOT_COMPLEMENTARY, internal)

    def scatter_to_nodes(values: Array, leaf_value: Any, dtype: Any) -> Array:
        array = np.full(len(parent), leaf_value, dtype)
        array[internal] = values
        return array

    lists, categories = encode_categories(columns["categories"], operator == OPERATORS.index("in"), feature, features)
    return {
        "depth": columns["depth"],
        "split_kind": scatter_to_nodes(split_kind, 0, np.int8),
        "feature": scatter_to_nodes(feature[first], -1, np.int32),
        "threshold": scatter_to_nodes(np.where(split_kind == THRESHOLD, threshold[first], np.nan), np.nan, np.float64),
        "saw_missing": scatter_to_nodes(columns["mentions_missing"][takes_missing], False, np.bool_),
        "takes_missing": takes_missing,
        "categories": lists,
    }, categories


def _are_lists_consistent(lists: pa.ListArray, first: Array, last: Array) -> bool:
    """Return whether each last child lists exactly its siblings' categories, and no two siblings share one."""
    if not len(first):
        return True
    sibling_counts = last - first
    sibling_lists = lists.take(concatenate_ranges(first, sibling_counts))
    last_lists = lists.take(last)
    lengths = np.add.reduceat(get_list_lengths(sibling_lists), sibling_counts.cumsum() - sibling_counts)
    if sibling_lists.null_count or last_lists.flatten().null_count or (lengths != get_list_lengths(last_lists)).any():
        return False
    multiway_lists = last_lists.filter(sibling_counts > 1)
    pairs = pa.table([pc.list_parent_indices(multiway_lists), multiway_lists.flatten()], ["split", "category"])
    is_unique = not len(pairs) or len(pairs.group_by(pairs.column_names, use_threads=False).aggregate([])) == len(pairs)
    return is_unique and sibling_lists.flatten().equals(last_lists.flatten())


def encode_categories(
    lists: pa.ListArray, has_list: Array, feature: Array, features: Sequence[Column]
) -> tuple[pa.ListArray, list[list[str]]]:
    """Dictionary-encode the lists of the nodes where `has_list` is true, with a dictionary for each feature."""
    has_list = has_list & (feature >= 0)
    lengths = np.where(has_list, get_list_lengths(lists), -1)
    texts = lists.filter(has_list).flatten()
    text_features = feature.repeat(lengths.clip(0))
    indices = np.empty(len(texts), np.int32)
    categories: list[list[str]] = [[] for _ in features]
    for feature_index in np.bincount(text_features).nonzero()[0].tolist():
        is_selected = text_features == feature_index
        encoded = texts.filter(is_selected).dictionary_encode()
        indices[is_selected] = encoded.indices
        categories[feature_index] = encoded.dictionary.to_pylist()
    return create_list_array(pa.array(indices), lengths), categories
