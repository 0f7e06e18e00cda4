"""A brute-force split search, and assertions that compare a whole tree with it and with SQL recounts."""

import itertools
import math
from collections import Counter

import pytest

from tests.support.sql import fetch_nodes, fetch_rows


def compute_impurity(labels, criterion):
    """Return the impurity times the row count."""
    probabilities = [count / len(labels) for count in Counter(labels).values()]
    if criterion == "entropy":
        return -len(labels) * sum(probability * math.log(probability) for probability in probabilities)
    return len(labels) * (1 - sum(probability**2 for probability in probabilities))


def compute_gain(left, right, criterion):
    return (
        compute_impurity(left + right, criterion)
        - compute_impurity(left, criterion)
        - compute_impurity(right, criterion)
    )


def enumerate_left_sets(values, is_categorical_column):
    """Yield every set of values, None included, that a split may send to one child."""
    if is_categorical_column:
        distinct = list(set(values))
        for size in range(1, len(distinct) // 2 + 1):
            yield from map(set, itertools.combinations(distinct, size))
        return
    sorted_values = sorted(set(values) - {None})
    for left_size in range(1, len(sorted_values) + 1):
        yield set(sorted_values[:left_size])
        yield {*sorted_values[:left_size], None}


def find_best_gain(table, is_categorical, criterion, min_leaf_rows):
    """`table` has a tuple for each row, with the label last. Return None if no split is allowed."""
    gains = []
    for index, is_categorical_column in enumerate(is_categorical):
        values = [None if row[index] != row[index] else row[index] for row in table]
        for left_values in enumerate_left_sets(values, is_categorical_column):
            left = [row[-1] for row, value in zip(table, values, strict=True) if value in left_values]
            right = [row[-1] for row, value in zip(table, values, strict=True) if value not in left_values]
            if min(len(left), len(right)) >= min_leaf_rows:
                gains.append(compute_gain(left, right, criterion))
    return max(gains, default=None)


def get_path_conditions(tree):
    """Map each node_id of one tree to the SQL condition that selects its rows."""
    conditions = {}
    for node in tree:
        parent_condition = conditions.get(node["parent_id"])
        conditions[node["node_id"]] = (
            f"{parent_condition} AND {node['condition']}" if parent_condition else "y IS NOT NULL"
        )
    return conditions


def assert_counts_match_sql(connection, source="t", model="m"):
    """Each node's counts equal a SQL recount, and each row gets its leaf's class frequencies."""
    tree = fetch_nodes(connection, model)
    for node, path in zip(tree, get_path_conditions(tree).values(), strict=True):
        counts = dict(fetch_rows(connection, f"SELECT y::VARCHAR, count(*) FROM {source} WHERE {path} GROUP BY ALL"))
        assert {label: count for label, count in node["class_counts"].items() if count} == counts, path
        assert node["row_count"] == sum(counts.values())
    predictions = fetch_rows(
        connection, f"SELECT predict_proba('{model}', r), {_format_leaf_sql(tree)} FROM {source} r WHERE y IS NOT NULL"
    )
    for probabilities, leaf in predictions:
        weights = tree[leaf]["class_weights"]
        assert probabilities == pytest.approx(
            {label: weights.get(label, 0) / sum(weights.values()) for label in probabilities}
        )


def _format_leaf_sql(tree):
    leaves = [f"WHEN {path} THEN {leaf}" for leaf, path in get_path_conditions(tree).items() if tree[leaf]["is_leaf"]]
    return f"CASE {' '.join(leaves)} END"


def assert_gains_are_optimal(connection, is_categorical, criterion="gini", min_leaf_rows=1, max_depth=1000):
    """Every split has the maximum gain, and every leaf is pure, at `max_depth` or without an allowed split."""
    tree = fetch_nodes(connection)
    tables = {node: fetch_rows(connection, f"FROM t WHERE {path}") for node, path in get_path_conditions(tree).items()}
    for node in tree:
        table = tables[node["node_id"]]
        best = find_best_gain(table, is_categorical, criterion, min_leaf_rows)
        if node["is_leaf"]:
            assert best is None or node["depth"] == max_depth or len({row[-1] for row in table}) == 1
        else:
            children = [child["node_id"] for child in tree if child["parent_id"] == node["node_id"]]
            left, right = ([row[-1] for row in tables[child]] for child in children)
            assert min(len(left), len(right)) >= min_leaf_rows
            assert compute_gain(left, right, criterion) == pytest.approx(best, abs=1e-9)
