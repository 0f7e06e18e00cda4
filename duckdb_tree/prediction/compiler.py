"""From a Model to the arrays that the prediction kernel reads."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from duckdb_tree.data.casts import parse_values
from duckdb_tree.data.dictionary import CategoryDictionary
from duckdb_tree.data.floats import convert_thresholds
from duckdb_tree.model.model import Model
from duckdb_tree.model.naive_bayes import NaiveBayesLeaves
from duckdb_tree.model.tree import CATEGORICAL, LEAF, THRESHOLD, Tree
from duckdb_tree.prediction import traversal
from duckdb_tree.prediction.boosting import CompiledScores
from duckdb_tree.prediction.naive_bayes import MULTIWAY_DTYPE, TABLE_DTYPE, LikelihoodTables, MultiwaySplits
from duckdb_tree.prediction.traversal import BITMASK, BITMASK_WIDTH, PREDICTOR_NODE_DTYPE, CompiledModel
from duckdb_tree.runtime.arrays import concatenate_ranges, get_list_lengths
from duckdb_tree.runtime.jit import Array

_MIN_BRANCHLESS_FRACTION = 0.2  # of the training weight, that must continue below a level

# Takes category texts and the input of each. Returns their float64 ids, with infinity where the rows' type has no
# such value.
type CategoryEncoder = Callable[[pa.Array, Array], Array]


def compile_model(model: Model, input_types: list[pa.DataType]) -> CompiledModel:
    """`input_types` are the rows' types for `model.used_features`."""
    tree = model.nodes
    dictionary = CategoryDictionary(len(input_types))

    def encode_categories(texts: pa.Array, inputs: Array) -> Array:
        ids = np.full(len(texts), np.inf)
        for index in np.bincount(inputs).nonzero()[0].tolist():
            if not pa.types.is_null(input_types[index]):
                is_selected = inputs == index
                feature = model.features[model.used_features[index]]
                encoded = texts.filter(is_selected).dictionary_encode()
                values = parse_values(encoded.dictionary, feature, input_types[index])
                ids[is_selected] = dictionary.encode_array(index, values)[encoded.indices.to_numpy()]
        return np.where(np.isnan(ids), np.inf, ids)

    is_internal = tree.split_kind != LEAF
    nodes = np.zeros(tree.node_count, PREDICTOR_NODE_DTYPE)
    nodes["kind"] = np.where(is_internal, traversal.COMPARISON, traversal.TERMINAL)
    nodes["input"] = model.used_features.searchsorted(tree.feature)
    nodes["left_child"] = np.where(is_internal, tree.first_child, np.arange(tree.node_count))
    nodes["missing_right"] = is_internal & ~tree.takes_missing[tree.first_child]
    # No value is above infinity, and every category id is above minus infinity.
    unbounded = np.where(tree.split_kind == CATEGORICAL, -np.inf, np.inf)
    nodes["threshold"] = np.where(tree.split_kind == THRESHOLD, tree.threshold, unbounded)
    left_categories = _compile_binary_categorical_splits(model, nodes, encode_categories)

    # One specialization of the kernel serves every model with naive Bayes leaves, with or without multiway splits.
    tables = _compile_likelihood_tables(model, model.naive_bayes, encode_categories) if model.naive_bayes else None
    has_multiway = tables or tree.child_count.max() > 2
    multiway_splits = _compile_multiway_splits(model, nodes, encode_categories) if has_multiway else None
    if not model.is_imported:
        _convert_float_thresholds(model, input_types, nodes, tables)
    is_dense = tree.has_dense_outputs or bool(tables)
    has_leaf_outputs = is_dense and not model.output.has_score_terms
    missing_ranges = np.full((len(model.features), 2), np.nan)
    for feature, bounds in model.missing_ranges.items():
        missing_ranges[feature] = bounds
    return CompiledModel(
        nodes=nodes,
        roots=tree.roots.astype(np.uint32),
        branchless_depths=_choose_branchless_depths(tree, nodes),
        left_categories=left_categories,
        dictionary=dictionary.hash_table,
        missing_ranges=missing_ranges[model.used_features],
        node_classes=tree.predicted_class,
        node_values=tree.outputs if has_leaf_outputs else np.empty((0, model.output_count)),
        class_frequencies=None if is_dense else tree.class_frequencies,
        value_divisor=model.output.get_divisor(model),
        raw_scores=CompiledScores.from_model(model),
        multiway_splits=multiway_splits,
        likelihood_tables=tables,
    )


def _convert_float_thresholds(
    model: Model, input_types: list[pa.DataType], nodes: Array, tables: LikelihoodTables | None
) -> None:
    """Adapt the thresholds of each numerical input that is FLOAT either in training or in the rows."""
    for index, input_type in enumerate(input_types):
        feature = model.features[model.used_features[index]]
        is_float = pa.types.is_float32(input_type)
        if not feature.is_categorical and is_float != (feature.sql_type == "FLOAT"):
            is_selected = (nodes["kind"] == traversal.COMPARISON) & (nodes["input"] == index)
            nodes["threshold"][is_selected] = convert_thresholds(nodes["threshold"][is_selected], is_float)
            if tables:
                is_selected = (tables.tables["input"] == index).repeat(tables.tables["entry_count"])
                tables.keys[is_selected] = convert_thresholds(tables.keys[is_selected], is_float)


def _choose_branchless_depths(tree: Tree, nodes: Array) -> Array:
    """Count each tree's top levels that have only comparisons and bitmasks, and that enough training rows pass."""
    tree_count = len(tree.roots)
    min_weights = _MIN_BRANCHLESS_FRACTION * tree.weight[tree.roots]
    depths = np.zeros(tree_count, np.int64)
    level = tree.roots
    tree_index = np.arange(tree_count)
    while len(level):
        kinds = nodes["kind"][level]
        is_internal = kinds != traversal.TERMINAL
        is_branchless = np.bincount(tree_index, tree.weight[level] * is_internal, tree_count) > min_weights
        is_branchless[tree_index[kinds > BITMASK]] = False
        depths += is_branchless
        continues = is_branchless[tree_index] & is_internal
        level = (tree.first_child[level[continues], None] + [0, 1]).ravel()
        tree_index = tree_index[continues].repeat(2)
    return depths


def _encode_branches(model: Model, children: Array, nodes: Array, encode: CategoryEncoder) -> tuple[Array, Array]:
    """Return the ids of the categories that lead to `children`, and for each id its index in `children`."""
    lists = model.take_category_texts(children, use_siblings=np.zeros(len(children), bool))
    child_indices = np.arange(len(children)).repeat(get_list_lengths(lists))
    return encode(lists.flatten(), nodes["input"][model.nodes.parent[children]][child_indices]), child_indices


def _compile_binary_categorical_splits(model: Model, nodes: Array, encode: CategoryEncoder) -> Array:
    """Complete those splits in `nodes`, and return `CompiledModel.left_categories`."""
    tree = model.nodes
    splits = ((tree.split_kind == CATEGORICAL) & (tree.child_count == 2)).nonzero()[0]
    if not len(splits):
        return np.empty(0)
    # Ids are assigned from the roots down, so a bitmask serves most of the splits that many rows reach.
    splits = splits[tree.depth[splits].astype(np.int16).argsort(kind="stable")]
    ids, split_indices = _encode_branches(model, tree.first_child[splits], nodes, encode)
    nonempty, starts, lengths = np.unique(split_indices, return_index=True, return_counts=True)
    fits_bitmask = np.maximum.reduceat(np.where(np.isinf(ids), 0, ids), starts) < BITMASK_WIDTH
    bits = np.where(ids < BITMASK_WIDTH, 1 << ids.clip(max=BITMASK_WIDTH).astype(np.int64), 0)
    operands = np.where(fits_bitmask, np.bitwise_or.reduceat(bits, starts), starts << 32 | lengths)
    nodes["kind"][splits[nonempty]] = np.where(fits_bitmask, BITMASK, traversal.SORTED_SET)
    nodes["threshold"][splits[nonempty]] = operands.view(np.float64)
    return ids[np.lexsort((ids, split_indices))]


def _compile_multiway_splits(model: Model, nodes: Array, encode: CategoryEncoder) -> MultiwaySplits:
    """Also complete those splits in `nodes`."""
    tree = model.nodes
    parents = (model.nodes.child_count > 2).nonzero()[0]
    listed_children = concatenate_ranges(tree.first_child[parents], tree.child_count[parents] - 1)
    keys, child_indices = _encode_branches(model, listed_children, nodes, encode)
    children = listed_children[child_indices]
    split_indices = parents.searchsorted(tree.parent[children])

    splits = np.zeros(len(parents), MULTIWAY_DTYPE)
    splits["key_count"] = key_counts = np.bincount(split_indices, minlength=len(parents))
    splits["first_key"] = key_counts.cumsum() - key_counts
    splits["missing_child"] = tree.missing_child[parents]
    splits["last_child"] = tree.first_child[parents] + tree.child_count[parents] - 1
    nodes["kind"][parents] = traversal.MULTIWAY
    nodes["left_child"][parents] = np.arange(len(parents))
    order = np.lexsort((keys, split_indices))
    return MultiwaySplits(splits, keys[order], children[order].astype(np.uint32))


def _compile_likelihood_tables(model: Model, leaves: NaiveBayesLeaves, encode: CategoryEncoder) -> LikelihoodTables:
    entry_counts = leaves.entry_counts
    is_categorical = leaves.is_categorical(model.features)
    tables = np.zeros(len(entry_counts), TABLE_DTYPE)
    starts = entry_counts.cumsum() - entry_counts
    tables["first_entry"] = starts
    tables["entry_count"] = entry_counts
    tables["is_categorical"] = is_categorical
    tables["input"] = model.used_features.searchsorted(leaves.feature)

    table_indices = np.arange(len(tables)).repeat(entry_counts)
    keys = np.full(len(table_indices), np.inf)
    is_category = is_categorical[table_indices]
    keys[is_category] = encode(leaves.categories, tables["input"][table_indices[is_category]])
    keys[concatenate_ranges(starts[~is_categorical], entry_counts[~is_categorical] - 1)] = leaves.thresholds
    order = np.lexsort((keys, table_indices))

    leaf_index_by_node = np.full(model.nodes.node_count, -1)
    leaf_index_by_node[leaves.nodes] = np.arange(len(leaves.nodes))
    table_offsets = np.concatenate([[0], leaves.table_counts.cumsum()])
    log_likelihoods = leaves.log_likelihoods[order]
    return LikelihoodTables(
        leaf_index_by_node,
        table_offsets,
        leaves.log_priors,
        tables,
        keys[order],
        log_likelihoods,
        model.nodes.uniform_fraction,
    )
