"""From another library's trees to the nodes of a Model."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from duckdb_tree.conversion.foreign_categories import convert_code_comparisons, decode_categories, route_missing_code
from duckdb_tree.conversion.foreign_model import (
    ForeignModel,
    UnsupportedModelError,
    require_valid,
    require_within_limit,
)
from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import TreeError
from duckdb_tree.limits import MAX_IMPORTED_CATEGORY_CHARACTERS
from duckdb_tree.model.boosting import create_boosted_tree
from duckdb_tree.model.tree import CATEGORICAL, IS_MISSING, LEAF, THRESHOLD, Tree
from duckdb_tree.runtime.arrays import create_list_array
from duckdb_tree.runtime.jit import Array


class _Nodes(NamedTuple):
    """The nodes of all trees, each in breadth-first order. The fields are as in `ForeignTree` and `Tree`."""

    parent: Array
    depth: Array
    is_leaf: Array
    feature: Array
    threshold: Array
    missing_goes_first: Array
    value: Array
    cover: Array
    category_codes: dict[int, Array]


def convert_trees(
    model: ForeignModel, names: list[str], class_count: int
) -> tuple[list[Column], list[list[str]], Tree]:
    """Return `Model.features`, `Model.categories` and `Model.nodes`."""
    _validate_trees(model)
    convert_code_comparisons(model.trees, model.category_values)
    if model.missing_value is not None:
        route_missing_code(model.trees, model.category_values, model.missing_value)
    nodes = _concatenate_trees(model)
    split_kind = _classify_splits(nodes, names)
    is_split = ~nodes.is_leaf

    first_children, last_children = (nodes.parent >= 0).nonzero()[0].reshape(-1, 2).T
    takes_missing = np.zeros(len(split_kind), bool)
    takes_missing[np.where(nodes.missing_goes_first[is_split], first_children, last_children)] = True
    list_lengths = np.full(len(split_kind), -1)
    list_lengths[first_children[split_kind[is_split] == CATEGORICAL]] = list(map(len, nodes.category_codes.values()))
    columns, categories, category_indices = _decode_features(model, names, nodes)
    tree_classes = np.array([tree.score_index for tree in model.trees])
    if model.link == "logit" and class_count:
        tree_classes[:] = 1  # the raw score is that of the second class
    tree = create_boosted_tree(
        parent=nodes.parent.astype(np.int32),
        depth=nodes.depth,
        split_kind=split_kind.astype(np.int8),
        feature=np.where(is_split, nodes.feature, -1).astype(np.int32),
        threshold=np.where(split_kind == THRESHOLD, nodes.threshold, np.nan),
        saw_missing=is_split,  # the file does not say, so every condition states where missing values go
        takes_missing=takes_missing,
        categories=create_list_array(pa.array(category_indices, pa.int32()), list_lengths),
        value=nodes.value,
        weight=nodes.cover,
        row_count=nodes.cover if model.covers_are_row_counts else None,
        tree_classes=tree_classes,
    )
    require_valid((nodes.cover[nodes.is_leaf] >= 0).all(), "a leaf has a negative cover")
    require_valid(np.isfinite([tree.value, tree.weight, tree.impurity]).all(), "a leaf's value or cover is not finite")
    return columns, categories, tree


def _validate_trees(model: ForeignModel) -> None:
    if not model.trees:
        raise TreeError("the model has no trees", "train it for at least one round")
    require_valid(np.isfinite(model.baseline).all(), "the base score is out of range")
    for tree in model.trees:
        arrays = tree.children, tree.feature, tree.threshold, tree.missing_goes_first, tree.value, tree.cover
        require_valid(len(set(map(len, arrays))) == 1, "a tree's arrays differ in length")
        require_valid(tree.score_index in range(len(model.baseline)), "a tree belongs to no class")


def _concatenate_trees(model: ForeignModel) -> _Nodes:
    trees, parents, depths = zip(*(tree.sort_nodes() for tree in model.trees), strict=True)
    roots = np.cumsum([0, *map(len, parents[:-1])]).tolist()
    shifted_parents = [np.where(parent < 0, -1, parent + root) for parent, root in zip(parents, roots, strict=True)]
    category_codes = {
        root + node: codes
        for root, tree in zip(roots, trees, strict=True)
        for node, codes in tree.category_codes.items()
    }
    return _Nodes(
        parent=np.concatenate(shifted_parents),
        depth=np.concatenate(depths),
        is_leaf=np.concatenate([tree.children[:, 0] == -1 for tree in trees]),
        feature=np.concatenate([tree.feature for tree in trees]),
        threshold=np.concatenate([tree.threshold for tree in trees]),
        missing_goes_first=np.concatenate([tree.missing_goes_first for tree in trees]),
        value=np.concatenate([tree.value for tree in trees]),
        cover=np.concatenate([tree.cover for tree in trees]),
        category_codes=category_codes,
    )


def _classify_splits(nodes: _Nodes, names: list[str]) -> Array:
    """Return each node's `split_kind`."""
    tests_presence = np.isposinf(nodes.threshold) & ~nodes.missing_goes_first
    split_kind = np.select([nodes.is_leaf, tests_presence], [LEAF, IS_MISSING], THRESHOLD)
    split_kind[list(nodes.category_codes)] = CATEGORICAL
    require_valid(np.isin(nodes.feature[~nodes.is_leaf], np.arange(len(names))).all(), "a split has an unknown feature")
    require_valid(not np.isnan(nodes.threshold[split_kind == THRESHOLD]).any(), "a threshold is NaN")
    mixed_features = np.intersect1d(nodes.feature[split_kind == CATEGORICAL], nodes.feature[split_kind == THRESHOLD])
    if len(mixed_features):
        name = names[mixed_features[0]]
        raise UnsupportedModelError(f"numerical and categorical splits on {name!r}", "train it with one kind")
    return split_kind


def _decode_features(
    model: ForeignModel, names: list[str], nodes: _Nodes
) -> tuple[list[Column], list[list[str]], Array]:
    """Return the features, their categories, and the index among those of each code that a split lists."""
    codes = np.concatenate([np.empty(0, np.int64), *nodes.category_codes.values()])
    split_features = nodes.feature[list(nodes.category_codes)]
    code_features = split_features.repeat(list(map(len, nodes.category_codes.values())))
    columns = [Column(name, "DOUBLE") for name in names]
    categories: list[list[str]] = [[] for _ in names]
    category_indices = np.empty_like(codes)
    character_count = 0
    for feature in {*model.category_values, *split_features.tolist()}:
        is_selected = code_features == feature
        distinct_codes, indices = np.unique(codes[is_selected], return_inverse=True)
        category_indices[is_selected] = indices
        values = model.category_values.get(feature)
        columns[feature], categories[feature] = decode_categories(names[feature], distinct_codes, values)
        text_lengths = np.array(list(map(len, categories[feature])), np.int64)
        character_count += int(text_lengths[indices].sum())
    require_within_limit(character_count, MAX_IMPORTED_CATEGORY_CHARACTERS, "characters of categories in all splits")
    return columns, categories, category_indices
