"""Decoding a batch of a node table's rows into compact arrays, with the checks that need no other rows."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.arrow import normalize_array
from duckdb_tree.data.casts import format_values
from duckdb_tree.data.column_types import Column
from duckdb_tree.model.class_statistics import ClassStatistics
from duckdb_tree.model.kinds import KINDS
from duckdb_tree.model.node_table.naive_bayes import validate_class_order
from duckdb_tree.model.node_table.schema import (
    LOOKUPS_FIELD,
    NAIVE_BAYES_SCHEMA,
    NODE_SCHEMA,
    OPERATORS,
    STREAM_STATE_SCHEMA,
)
from duckdb_tree.model.node_table.validation import InvalidModelError, require_columns, require_nodes
from duckdb_tree.runtime.arrays import find_indices, to_numpy
from duckdb_tree.runtime.jit import Array

ROWS_PER_DECODE = 1 << 15
_REQUIRED_NAMES = [name for name in NODE_SCHEMA.names if name != "value"]
_NON_NULL_NAMES = ("tree_id", "node_id", "depth", "is_leaf", "row_count", "weight", "impurity")


def decode_rows(table: pa.Table, header: dict[str, Any]) -> dict[str, Any]:
    """Return per-node arrays by name. `header` is the result of `read_info`."""
    kind_spec = KINDS[header["kind"]]
    has_score_terms = header["output"].has_score_terms
    require_columns(table.column_names, NODE_SCHEMA.names if has_score_terms else _REQUIRED_NAMES)

    def read_column(name: str, schema: pa.Schema = NODE_SCHEMA) -> pa.Array:
        return cast_column(table[name].combine_chunks(), schema.field(name))

    for name in (*_NON_NULL_NAMES, "prediction"):
        if table[name].null_count and not (has_score_terms and name == "row_count"):
            raise InvalidModelError(f"its column {name!r} has NULLs")
    # Copies, since a view would keep the whole of DuckDB's chunk alive.
    columns: dict[str, Any] = {name: to_numpy(read_column(name)).copy() for name in (*_NON_NULL_NAMES, "parent_id")}
    weight = columns["weight"]
    impurity = columns["impurity"]
    conditions = read_column("condition").dictionary_encode()
    if has_score_terms:  # an imported model has no row counts, and its covers can be 0
        columns["row_count"] = to_numpy(read_column("row_count"), 0).copy()
    is_positive = np.greater_equal if has_score_terms else np.greater
    is_valid = is_positive(weight, 0) & is_positive(columns["row_count"], 0) & (impurity >= 0)
    is_valid &= np.isfinite(weight) & np.isfinite(impurity)
    require_nodes(columns["node_id"], is_valid, "has an impossible row_count, weight or impurity")
    mentions_missing = pc.match_substring(conditions.dictionary, " IS NULL").take(conditions.indices)
    feature_names = [column.name for column in header["features"]]
    columns |= {
        "is_root": to_numpy(read_column("parent_id").is_null()),
        "condition": conditions,
        "mentions_missing": to_numpy(mentions_missing, False),
        "feature": find_indices(read_column("feature"), feature_names).astype(np.int16),
        "operator": find_indices(read_column("operator"), OPERATORS).astype(np.int8),
        "threshold": read_column("threshold").to_numpy(zero_copy_only=False),
        "categories": read_column("categories"),
        "takes_missing": to_numpy(read_column("takes_missing"), False),
    }
    if "value" in table.column_names:
        columns["stored_value"] = read_column("value").to_numpy(zero_copy_only=False)

    predictions = table["prediction"].combine_chunks()
    classes = header["classes"]
    if classes:
        columns["predicted_class"] = _decode_predicted_classes(predictions, header["target"], classes)
    else:
        columns["value"] = to_numpy(cast_column(predictions, pa.field("prediction", pa.float64())))
        require_nodes(columns["node_id"], np.isfinite(columns["value"]), "has a prediction that is not a finite number")
    if has_score_terms:
        require_nodes(columns["node_id"], np.isfinite(columns["stored_value"]), "has a NULL or infinite value")
        if classes:
            columns["value"] = columns.pop("stored_value").copy()
    if classes and not has_score_terms:
        counts = read_column("class_counts")
        weights = read_column("class_weights")
        columns["class_statistics"] = _decode_class_maps(counts, weights, classes)
    else:
        columns["class_statistics"] = ClassStatistics.create_empty(len(table))

    if kind_spec.has_naive_bayes_columns:
        require_columns(table.column_names, NAIVE_BAYES_SCHEMA.names)
        validate_class_order(read_column("class_counts"), classes)
        columns |= {name: read_column(name, NAIVE_BAYES_SCHEMA) for name in NAIVE_BAYES_SCHEMA.names}
    elif "likelihoods" in table.column_names and table["likelihoods"].null_count < len(table):
        raise InvalidModelError(f"it has likelihoods, but its info gives the kind {header['kind']!r}")
    if kind_spec.has_learner_state:
        names = [name for name in STREAM_STATE_SCHEMA.names if name in table.column_names]
        columns |= {name: table[name].combine_chunks() for name in names}
    return columns


def read_lookup_lists(table: pa.Table) -> pa.Array:
    """Return the column `lookups`, or NULLs if the table has none."""
    if LOOKUPS_FIELD.name not in table.column_names:
        return pa.nulls(len(table), LOOKUPS_FIELD.type)
    return cast_column(table[LOOKUPS_FIELD.name].combine_chunks(), LOOKUPS_FIELD)


def cast_column(column: pa.Array, field: pa.Field) -> pa.Array:
    """Return a column in the type of `field`, which other tools may have widened."""
    if column.type == field.type:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), field.type)
    try:
        is_struct_for_map = pa.types.is_struct(column.type) and pa.types.is_map(field.type)
        return _convert_to_map(column, field.type) if is_struct_for_map else column.cast(field.type)
    except pa.ArrowException:
        raise InvalidModelError(f"its column {field.name!r} has the wrong type, {column.type}") from None


def _convert_to_map(structs: pa.StructArray, map_type: pa.MapType) -> pa.MapArray:
    """DuckDB reads a data frame's dictionaries as structs, with a field for each key."""
    row_count = len(structs)
    key_count = structs.type.num_fields
    items = pa.concat_arrays([field.cast(map_type.item_type).fill_null(0) for field in structs.flatten()])
    rows, keys = np.divmod(np.arange(row_count * key_count), key_count)
    offsets = pa.array(np.arange(row_count + 1, dtype=np.int32) * key_count)
    names = pa.array(structs.type.names)
    return pa.MapArray.from_arrays(offsets, names.take(keys), items.take(keys * row_count + rows))


def _decode_predicted_classes(predictions: pa.Array, target: Column, classes: list[str]) -> Array:
    try:
        if isinstance(predictions, pa.ExtensionArray):
            predictions = normalize_array(predictions)
        encoded = pc.dictionary_encode(predictions)
        class_indices = find_indices(pa.array(format_values(encoded.dictionary, target), pa.string()), classes)
    except pa.ArrowException:
        raise InvalidModelError(f"its column 'prediction' has the wrong type, {predictions.type}") from None
    if (class_indices < 0).any():
        raise InvalidModelError("it has a prediction that is not one of its classes")
    return class_indices.astype(np.uint16)[to_numpy(encoded.indices)]


def _decode_class_maps(count_maps: pa.MapArray, weight_maps: pa.MapArray, classes: list[str]) -> ClassStatistics:
    weight_keys, weights = _decode_entries(weight_maps, "class_weights", classes)
    count_keys, counts = _decode_entries(count_maps, "class_counts", classes)
    nodes, class_indices = np.divmod(weight_keys, len(classes))
    lengths = np.bincount(nodes, minlength=len(weight_maps))
    if not lengths.all() or not np.isfinite(weights.sum()):
        raise InvalidModelError("its class_weights do not have a positive, finite sum")
    if not np.array_equal(count_keys, weight_keys):
        raise InvalidModelError("its class_counts and class_weights are positive for different classes")
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    return ClassStatistics(len(classes), offsets, class_indices.astype(np.uint16), counts, weights)


def _decode_entries(maps: pa.MapArray, name: str, classes: list[str]) -> tuple[Array, Array]:
    """Return the ascending keys, node × class_count + class, of the positive entries, and their values."""
    offsets = to_numpy(maps.offsets)
    entries = slice(offsets[0], offsets[-1])
    class_indices = find_indices(maps.keys[entries], classes)
    values = to_numpy(maps.items[entries])
    if maps.null_count or not ((class_indices >= 0).all() and (values >= 0).all()):
        raise InvalidModelError(f"its {name} do not map its classes to non-negative numbers")
    keys = (np.arange(len(maps)) * len(classes)).repeat(np.diff(offsets)) + class_indices
    positive = (values > 0).nonzero()[0]
    if (np.diff(keys) < 0).any():
        positive = positive[keys[positive].argsort()]
    return keys[positive], values[positive]
