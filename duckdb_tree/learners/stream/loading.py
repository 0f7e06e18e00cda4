"""From a Model back to a stream tree's state. Kernels check no bounds, so the validation here covers every index."""

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_types import TypeCategory
from duckdb_tree.errors import TreeError
from duckdb_tree.learners.stream import parameters
from duckdb_tree.learners.stream.state import (
    BIN_STRIDE,
    LOWER,
    MAX_NAIVE_BAYES_FEATURES,
    MAX_VALUE_BINS,
    UPPER,
    StreamMetadata,
    StreamTreeState,
    create_state,
)
from duckdb_tree.limits import MAX_COLUMNS
from duckdb_tree.model.model import Model
from duckdb_tree.model.node_table.decoding import cast_column
from duckdb_tree.model.node_table.schema import STREAM_STATE_SCHEMA
from duckdb_tree.model.node_table.validation import InvalidModelError, require_columns
from duckdb_tree.model.tree import CATEGORICAL, LEAF, THRESHOLD
from duckdb_tree.options import Options
from duckdb_tree.runtime.arrays import concatenate_ranges, find_indices, get_list_lengths, to_numpy
from duckdb_tree.runtime.jit import Array

_OPTIONAL_COLUMNS = ("bayes_losses", "rank_sums")  # a table that was created for format 1 lacks them


def load_state(model: Model) -> tuple[StreamMetadata, StreamTreeState]:
    if model.kind != "stream":
        raise TreeError(f"the model's kind is {model.kind!r}, not 'stream'", "create one with train_stream_tree")
    stored_names = {name for name, column in model.learner_state.items() if column.null_count < len(column)}
    fields = [
        field for field in STREAM_STATE_SCHEMA if field.name in stored_names or field.name not in _OPTIONAL_COLUMNS
    ]
    require_columns(list(model.learner_state), [field.name for field in fields])
    columns = {field.name: cast_column(model.learner_state[field.name], field) for field in fields}
    metadata = _load_metadata(model)
    leaf_nodes = (model.nodes.split_kind == LEAF).nonzero()[0]
    *category_counts, class_count = map(len, metadata.labels)
    state = create_state(metadata.features, len(leaf_nodes), class_count, np.array(category_counts))
    state.leaf_count[0] = len(leaf_nodes)
    state.leaves["node"] = leaf_nodes
    state.nodes["leaf"][leaf_nodes] = np.arange(len(leaf_nodes))
    _load_splits(model, metadata, columns["saw_missing"], state)
    leaf_columns = {name: column.take(leaf_nodes) for name, column in columns.items()}
    _load_histograms(leaf_columns, state)
    _load_naive_bayes(leaf_columns, state)
    state.rank_sums[:] = state.observed_counts * (state.leaves["row_count"][:, None] - 1) / 2  # ties, unless stored
    for name, out in (("bayes_losses", state.tempering_losses), ("rank_sums", state.rank_sums)):
        if name in columns:
            _load_matrix(leaf_columns, name, out)

    class_indices = find_indices(pa.array(metadata.labels[-1], pa.string()), model.classes)
    class_counts = model.nodes.class_statistics.get_dense_counts(leaf_nodes)[:, class_indices]
    _require_valid(class_counts.any(axis=1).all() and (class_counts >= state.observed_counts).all(), "class_counts")
    state.inherited_counts[:] = class_counts - state.observed_counts
    return metadata, state


def _require_valid(is_valid: Array | bool | np.bool_, subject: str) -> None:
    if not np.all(is_valid):
        raise InvalidModelError(f"its stream state has inconsistent {subject}")


def _load_metadata(model: Model) -> StreamMetadata:
    info = model.training_info
    try:
        stored = {"smoothing": None} | info["options"]
        options = Options.parse_arguments({name: stored[name] for name in parameters.STORED_OPTIONS})
        # Format 1 stores only the maximum.
        stored_ranges = {name: (-(2.0**127), high) for name, high in info["stream"].get("rising_keys", {}).items()}
        stored_ranges |= info["stream"].get("identifier_ranges", {})
        id_ranges = {name: (float(low), float(high)) for name, (low, high) in stored_ranges.items()}
        metadata = StreamMetadata(
            features=model.features,
            target=model.target,
            options=parameters.resolve_defaults(options, len(model.features)),
            skipped_columns={name: text for name, text in info["skipped_columns"].items() if name not in id_ranges},
            labels=[list(labels) for labels in info["stream"]["labels"]],
            identifier_ranges=id_ranges,
            nan_feature_names=set(map(str, info["stream"]["with_nan"])),
            row_count=int(model.nodes.row_count[0]),
            skipped_row_count=info["rows_skipped"],
        )
        if "smoothing" not in info["options"]:  # format 1 keeps its probabilities until it learns a row
            del metadata.options["smoothing"]
        is_valid = len(model.features) <= MAX_COLUMNS and 0 < len(model.classes) <= parameters.MAX_STREAM_CLASSES
        is_valid &= sorted(metadata.labels[-1]) == sorted(model.classes)
        for column, labels in zip(metadata.columns, metadata.labels, strict=True):
            is_valid &= len(set(labels)) == len(labels) <= parameters.MAX_STREAM_CATEGORIES * column.is_categorical
            is_valid &= all(isinstance(label, str) for label in labels)
            is_valid &= column.type_category is not TypeCategory.NUMBER or not np.isnan(list(map(float, labels))).any()
    except TreeError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError:
        is_valid = False
    _require_valid(is_valid, "options or labels in info")
    return metadata


def _load_splits(model: Model, metadata: StreamMetadata, saw_missing: pa.Array, state: StreamTreeState) -> None:
    tree = model.nodes
    nodes = state.nodes[: model.nodes.node_count]
    _require_valid(tree.child_count <= 2, "splits")
    nodes["left_child"] = tree.first_child
    nodes["kind"] = tree.split_kind
    nodes["feature"] = np.maximum(tree.feature, 0)
    nodes["threshold"] = np.where(tree.split_kind == THRESHOLD, tree.threshold, np.inf)
    nodes["depth"] = tree.depth
    nodes["saw_missing"] = to_numpy(saw_missing, False)
    nodes["missing_goes_right"] = tree.missing_child != tree.first_child

    for feature in np.unique(tree.feature[tree.split_kind == CATEGORICAL]).tolist():
        split_nodes = ((tree.split_kind == CATEGORICAL) & (tree.feature == feature)).nonzero()[0]
        lists = tree.categories.take(tree.first_child[split_nodes])
        texts = pa.array(model.categories[feature], pa.string()).take(lists.flatten())
        categories = find_indices(texts, metadata.labels[feature]).astype(np.int64)
        _require_valid(categories >= 0, "categories")
        words = split_nodes.repeat(get_list_lengths(lists, 0)), categories >> 6
        np.bitwise_or.at(state.left_categories, words, 1 << (categories & 63))


def _flatten_lists(columns: dict[str, pa.Array], name: str) -> tuple[Array, Array]:
    """Return the length of each leaf's list, and the concatenated lists."""
    values = columns[name].flatten()
    _require_valid(not columns[name].null_count and not values.null_count, name)
    return get_list_lengths(columns[name]).astype(np.int64), to_numpy(values)


def _load_matrix(columns: dict[str, pa.Array], name: str, out: Array) -> None:
    lengths, values = _flatten_lists(columns, name)
    _require_valid((lengths == out.shape[1]).all() and np.isfinite(values).all(), name)
    out[:] = values.reshape(out.shape)


def _load_bins(columns: dict[str, pa.Array], state: StreamTreeState) -> tuple[Array, Array]:
    """Load the bin edges. Return each leaf's number of stored bins, and each stored bin's global bin."""
    leaf_count, _, global_bin_count = state.histograms.shape
    bin_counts, features = _flatten_lists(columns, "bin_features")
    lower_counts, lower = _flatten_lists(columns, "bin_least")
    upper_counts, upper = _flatten_lists(columns, "bin_greatest")
    _require_valid((bin_counts == lower_counts) & (bin_counts == upper_counts), "bins")
    _require_valid((features >= 0) & (features < len(state.feature_layout)), "bins")
    leaves = np.arange(leaf_count).repeat(bin_counts)
    is_missing = np.isnan(lower)
    layout = state.feature_layout
    offsets = layout["bin_offset"][features]
    infrequent_bins = layout["infrequent_bin"][features]
    is_first = np.diff(leaves * global_bin_count + offsets, prepend=-1) != 0
    starts = is_first.nonzero()[0]
    ranks = np.arange(len(leaves)) - starts.repeat(np.diff(starts, append=len(leaves)))

    is_numerical = (infrequent_bins < 0) & ~is_missing
    bins = np.where(infrequent_bins < 0, ranks, lower)
    is_ascending = (lower <= upper) & (is_first | (np.roll(upper, 1) < lower)) & (ranks < MAX_VALUE_BINS)
    is_category = (bins >= 0) & (bins < infrequent_bins + (infrequent_bins == parameters.MAX_STREAM_CATEGORIES))
    _require_valid(is_missing | np.where(is_numerical, is_ascending, is_category), "bins")
    global_bins = offsets + np.where(is_missing, layout["missing_bin"][features], bins).astype(np.int64)
    _require_valid(np.diff(leaves * global_bin_count + global_bins) > 0, "bins")
    state.bin_edges[:, :, UPPER] = np.inf
    state.bin_edges[:, :, LOWER] = np.nan
    leaf_features = (leaves * len(state.numerical_features) + offsets // BIN_STRIDE)[is_numerical]
    edges = state.bin_edges.reshape(-1, 2, BIN_STRIDE)
    ranks = ranks[is_numerical]
    edges[leaf_features, UPPER, ranks] = upper[is_numerical]
    edges[leaf_features, LOWER, ranks] = lower[is_numerical]
    state.used_bin_counts.reshape(-1)[:] = np.bincount(leaf_features, minlength=state.used_bin_counts.size)
    return bin_counts, global_bins


def _load_histograms(columns: dict[str, pa.Array], state: StreamTreeState) -> None:
    leaf_count, class_count, global_bin_count = state.histograms.shape
    bin_counts, global_bins = _load_bins(columns, state)
    class_counts, classes = _flatten_lists(columns, "seen_classes")
    lengths, counts = _flatten_lists(columns, "bin_counts")
    _require_valid((classes >= 0) & (classes < class_count), "seen_classes")
    _require_valid((lengths == class_counts * bin_counts).all() and (counts >= 0).all(), "bin_counts")
    leaves = np.arange(leaf_count).repeat(class_counts)
    offsets = ((leaves * class_count + classes) * global_bin_count).repeat(bin_counts[leaves])
    stored_bins = concatenate_ranges((bin_counts.cumsum() - bin_counts)[leaves], bin_counts[leaves])
    state.histograms.reshape(-1)[offsets + global_bins[stored_bins]] = counts
    feature_sums = np.add.reduceat(state.histograms, np.sort(state.feature_layout["bin_offset"]), axis=2)
    state.observed_counts[:] = feature_sums[:, :, 0]
    state.leaves["row_count"] = feature_sums[:, :, 0].sum(axis=1)
    is_nonempty = state.histograms.sum(axis=1)[np.arange(leaf_count).repeat(bin_counts), global_bins].all()
    _require_valid((feature_sums == feature_sums[:, :, :1]).all() and is_nonempty, "bin_counts")


def _load_naive_bayes(columns: dict[str, pa.Array], state: StreamTreeState) -> None:
    feature_counts, features = _flatten_lists(columns, "bayes_features")
    max_feature_counts = np.where(state.leaves["row_count"] > 0, MAX_NAIVE_BAYES_FEATURES, 0)
    _require_valid(feature_counts <= max_feature_counts, "bayes_features")
    _require_valid((features >= 0) & (features < len(state.feature_layout)), "bayes_features")
    _require_valid(not columns["bayes_lead"].null_count, "bayes_lead")
    state.naive_bayes_features[np.arange(MAX_NAIVE_BAYES_FEATURES) < feature_counts[:, None]] = features
    state.leaves["naive_bayes_feature_count"] = feature_counts
    state.leaves["naive_bayes_advantage"] = to_numpy(columns["bayes_lead"])
