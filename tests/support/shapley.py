"""Shapley values by their definition: a weighted sum over all coalitions, from the rows of a node table."""

import math
from collections import defaultdict
from itertools import combinations


def is_row_in_branch(node, value):
    if value is None or value != value:
        return node["takes_missing"]
    operator = node["operator"]
    if operator in ("<=", ">"):
        return (value <= node["threshold"]) == (operator == "<=")
    if operator in ("in", "not in"):
        return (str(value).lower() in node["categories"]) == (operator == "in")
    return operator == "is not null"


def enumerate_shapley_values(nodes, leaf_values, row):
    """Return the baseline and each feature's value for the sum of the trees. `leaf_values` parallels `nodes`."""
    children = defaultdict(list)
    for node, leaf_value in zip(nodes, leaf_values, strict=True):
        children[None if node["parent_id"] is None else (node["tree_id"], node["parent_id"])].append((node, leaf_value))

    def compute_expectation(node, leaf_value, coalition):
        branches = children[node["tree_id"], node["node_id"]]
        if not branches:
            return leaf_value
        if (feature := branches[0][0]["feature"]) in coalition:
            [branch] = [branch for branch in branches if is_row_in_branch(branch[0], row[feature])]
            return compute_expectation(*branch, coalition)
        weights = [child["weight"] for child, _ in branches]
        weights = weights if any(weights) else [1, 1]
        return math.sumprod(weights, (compute_expectation(*branch, coalition) for branch in branches)) / sum(weights)

    features = {node["feature"] for node in nodes} - {None}
    coalitions = [frozenset(names) for size in range(len(features) + 1) for names in combinations(features, size)]
    payoffs = {names: sum(compute_expectation(*root, names) for root in children[None]) for names in coalitions}
    return payoffs[frozenset()], {
        feature: sum(
            (payoffs[names | {feature}] - payoffs[names]) / (len(features) * math.comb(len(features) - 1, len(names)))
            for names in coalitions
            if feature not in names
        )
        for feature in features
    }
