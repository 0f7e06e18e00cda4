"""Naive Bayes leaves as SQL."""

import numpy as np

from duckdb_tree.conversion.dialect import Dialect
from duckdb_tree.model.model import Model
from duckdb_tree.model.predicates import PredicateFormatter, Region
from duckdb_tree.runtime.jit import Array


def format_naive_bayes_scores(
    model: Model, dialect: Dialect, formatters: dict[int, PredicateFormatter]
) -> dict[int, str]:
    """Return SQL for the array of each class's joint log-likelihood at each naive Bayes leaf, by node index.

    Its terms are the leaf's log priors, then a lookup in each of its likelihood tables.
    """
    if not (leaves := model.naive_bayes):
        return {}

    def format_doubles(values: Array) -> str:
        return dialect.format_array(list(map(dialect.format_double, values.tolist())))

    zeros = format_doubles(np.zeros(len(model.classes)))
    terms = {node: [format_doubles(row)] for node, row in zip(leaves.nodes.tolist(), leaves.log_priors, strict=True)}
    thresholds = iter(leaves.thresholds.tolist())
    categories = iter(leaves.categories.to_pylist())
    entries = map(format_doubles, leaves.log_likelihoods)
    table_nodes = leaves.nodes.repeat(leaves.table_counts)
    for node, feature, entry_count in np.column_stack([table_nodes, leaves.feature, leaves.entry_counts]).tolist():
        if model.features[feature].is_categorical:
            regions = [Region(included=(next(categories),), has_missing=False) for _ in range(entry_count)]
        else:
            regions = [Region(upper_bound=next(thresholds), has_missing=False) for _ in range(entry_count - 1)]
            regions.append(Region(has_missing=False))
        cases = " ".join(f"WHEN {formatters[feature].format_region(region)} THEN {next(entries)}" for region in regions)
        terms[node].append(f"CASE {cases} ELSE {zeros} END")
    return {node: dialect.format_array_sum(arrays, len(model.classes)) for node, arrays in terms.items()}
