"""The prediction kernel's support for naive Bayes leaves and multiway splits."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal, to_int64

TABLE_DTYPE = np.dtype([(name, np.uint32) for name in ("first_entry", "entry_count", "input", "is_categorical")])
MULTIWAY_DTYPE = np.dtype([(name, np.uint32) for name in ("first_key", "key_count", "last_child", "missing_child")])


class LikelihoodTables(NamedTuple):
    leaf_index_by_node: Array  # int64 (node_count,): -1 unless the node predicts with naive Bayes
    table_offsets: Array  # int64 (leaf_count + 1,): each leaf's range in `tables`
    log_priors: Array  # float64 (leaf_count, class_count)
    tables: Array  # TABLE_DTYPE (table_count,)
    keys: Array  # float64 (entry_count,), ascending in each table: a category's id, or a bin's upper bound
    log_likelihoods: Array  # float64 (entry_count, class_count)
    uniform_fraction: float  # as in `Tree`


class MultiwaySplits(NamedTuple):
    """The splits that have more than two children."""

    splits: Array  # MULTIWAY_DTYPE (split_count,)
    keys: Array  # float64 (key_count,): category ids, ascending in each split
    children: Array  # uint32 (key_count,): the child for each key


@jit_inline
def find_multiway_child(multiway: MultiwaySplits, split_index: int, value: float) -> int:
    split = multiway.splits[split_index]
    if np.isnan(value):
        return split.missing_child
    index = _find_lower_bound(value, multiway.keys, split.first_key, split.key_count)
    return multiway.children[index] if split.key_count and multiway.keys[index] == value else split.last_child


@jit_internal
def compute_joint_log_likelihood(
    tables: LikelihoodTables, leaf: int, values: Array, apply_softmax: bool, scores: Array, entries: Array
) -> None:
    """Fill one row's class `scores` and, unless it is empty, the table entry of each input in `entries`.

    The SQL export adds the same terms in the same order, so that both round alike.
    """
    for class_index in range(len(scores)):
        scores[class_index] = tables.log_priors[leaf, class_index]
    for table in tables.tables[tables.table_offsets[leaf] : tables.table_offsets[leaf + 1]]:
        value = values[table.input]
        entry = _find_lower_bound(value, tables.keys, table.first_entry, table.entry_count)
        if np.isnan(value) or (table.is_categorical and tables.keys[entry] != value):
            continue
        if len(entries):
            entries[table.input] = to_int64(entry)
        for class_index in range(len(scores)):
            scores[class_index] += tables.log_likelihoods[entry, class_index]
    if apply_softmax:
        max_score = -np.inf
        total = 0.0
        uniform_fraction = tables.uniform_fraction
        for score in scores:
            max_score = max(max_score, score)
        for class_index in range(len(scores)):
            scores[class_index] = np.exp(scores[class_index] - max_score)
            total += scores[class_index]
        for class_index in range(len(scores)):
            scores[class_index] = scores[class_index] / total * (1 - uniform_fraction) + uniform_fraction / len(scores)


@jit_inline
def _find_lower_bound(value: float, keys: Array, start: int, count: int) -> int:
    """Return the index of the first key that is at least `value`, or of the last key. The search is branchless."""
    index = np.uint64(start)
    remaining = np.uint64(count)
    one = np.uint64(1)
    while remaining > one:
        half = remaining >> one
        index += half * np.uint64(keys[index + half - one] < value)
        remaining -= half
    return index  # type: ignore[return-value]
