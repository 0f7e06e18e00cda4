"""The `log_priors` and `likelihoods` columns, to and from NaiveBayesLeaves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_types import Column
from duckdb_tree.model.naive_bayes import NaiveBayesLeaves
from duckdb_tree.model.node_table.schema import LIKELIHOOD_TABLE_TYPE
from duckdb_tree.model.node_table.validation import InvalidModelError, require_nodes
from duckdb_tree.runtime.arrays import concatenate_ranges, create_list_array, find_indices, get_list_lengths, to_numpy

_MAX_ABS_LOGARITHM = 1e100  # so that no sum overflows


def write_naive_bayes_columns(
    leaves: NaiveBayesLeaves, features: Sequence[Column], node_count: int
) -> dict[str, pa.Array]:
    class_count = leaves.log_priors.shape[1]
    entry_counts = leaves.entry_counts
    is_categorical = leaves.is_categorical(features)
    log_likelihoods = pa.array(leaves.log_likelihoods.ravel(), pa.float64())
    table_fields = [
        pa.array([column.name for column in features], pa.string()).take(leaves.feature),
        create_list_array(pa.array(leaves.thresholds, pa.float64()), np.where(is_categorical, -1, entry_counts - 1)),
        create_list_array(leaves.categories, np.where(is_categorical, entry_counts, -1)),
        create_list_array(create_list_array(log_likelihoods, np.full(entry_counts.sum(), class_count)), entry_counts),
    ]
    tables = pa.StructArray.from_arrays(table_fields, fields=list(LIKELIHOOD_TABLE_TYPE))
    prior_counts, table_counts = np.full((2, node_count), -1)
    prior_counts[leaves.nodes] = class_count
    table_counts[leaves.nodes] = leaves.table_counts
    return {
        "log_priors": create_list_array(pa.array(leaves.log_priors.ravel(), pa.float64()), prior_counts),
        "likelihoods": create_list_array(tables, table_counts),
    }


def read_naive_bayes_columns(
    columns: dict[str, Any], features: Sequence[Column], class_count: int
) -> NaiveBayesLeaves | None:
    """Validate and read the columns of a table in node order. Return None if no leaf uses naive Bayes."""
    node_ids = columns["node_id"]
    priors = columns["log_priors"]
    likelihoods = columns["likelihoods"]
    prior_counts = get_list_lengths(priors)
    table_counts = get_list_lengths(likelihoods)
    is_naive_bayes = (prior_counts == class_count) & (table_counts >= 0) & columns["is_leaf"] & (class_count > 0)
    is_valid = is_naive_bayes | ((prior_counts < 0) & (table_counts < 0))
    require_nodes(node_ids, is_valid, "has log_priors or likelihoods that do not fit it")
    if not len(nodes := is_naive_bayes.nonzero()[0]):
        return None

    names, thresholds, categories, log_likelihoods = likelihoods.flatten().flatten()
    table_nodes = nodes.repeat(table_counts[nodes])
    feature = find_indices(names, [column.name for column in features])
    require_nodes(node_ids, feature >= 0, "has likelihoods of a feature that the info does not list", table_nodes)
    table_keys = np.sort(table_nodes * len(features) + feature)
    require_nodes(node_ids, np.diff(table_keys) != 0, "has two likelihoods of one feature", table_nodes)
    entry_counts = get_list_lengths(log_likelihoods).astype(np.int64)
    leaves = NaiveBayesLeaves(
        nodes=nodes,
        log_priors=_read_logarithms(priors.drop_null(), class_count),
        table_counts=table_counts[nodes].astype(np.int64),
        feature=feature.astype(np.int64),
        entry_counts=entry_counts,
        thresholds=thresholds.flatten().to_numpy(zero_copy_only=False),
        categories=categories.flatten(),
        log_likelihoods=_read_logarithms(log_likelihoods.flatten(), class_count),
    )

    threshold_counts = get_list_lengths(thresholds, 0)
    category_counts = get_list_lengths(categories, 0)
    is_categorical = leaves.is_categorical(features)
    is_valid = (category_counts == entry_counts * is_categorical) & (entry_counts > 0)
    is_valid &= threshold_counts == (entry_counts - 1) * ~is_categorical
    require_nodes(node_ids, is_valid, "does not have likelihoods for each of its bins or categories", table_nodes)
    successors = concatenate_ranges(threshold_counts.cumsum() - threshold_counts + 1, (threshold_counts - 1).clip(0))
    is_ascending = (leaves.thresholds[successors] >= leaves.thresholds[successors - 1]).all()
    if not is_ascending or np.isnan(leaves.thresholds).any() or leaves.categories.null_count:
        raise InvalidModelError("its likelihoods have thresholds or categories that are missing or out of order")
    return leaves


def validate_class_order(class_counts: pa.MapArray, classes: list[str]) -> None:
    """Lists by class have no labels, so only the keys of `class_counts` show the order in which they were written."""
    offsets = to_numpy(class_counts.offsets)
    class_indices = find_indices(class_counts.keys[offsets[0] : offsets[-1]], classes)
    if (np.diff((np.arange(len(class_counts)) * len(classes)).repeat(np.diff(offsets)) + class_indices) < 0).any():
        raise InvalidModelError("the classes in its info are not in the order of its class_counts and likelihoods")


def _read_logarithms(lists: pa.ListArray, class_count: int) -> np.ndarray:
    values = lists.flatten().to_numpy(zero_copy_only=False)
    if (get_list_lengths(lists) != class_count).any() or not (np.abs(values) <= _MAX_ABS_LOGARITHM).all():
        raise InvalidModelError("its log_priors and likelihoods do not have a finite number for each class")
    return values.reshape(-1, class_count).copy()
