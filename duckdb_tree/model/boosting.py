"""The trees of a boosted model, from the values of their leaves."""

from typing import Any

import numpy as np

from duckdb_tree.model.class_statistics import ClassStatistics
from duckdb_tree.model.tree import Tree
from duckdb_tree.runtime.jit import Array


def create_boosted_tree(
    *, value: Array, weight: Array, row_count: Array | None = None, tree_classes: Array | None = None, **splits: Any
) -> Tree:
    """Return the trees of a boosted model. `splits` are the fields of `Tree` from `parent` to `categories`.

    `value`, `weight` and `row_count` are (node_count,), and are read only at leaves. An internal node gets the weighted
    mean and variance of its leaves' values. `tree_classes` is (tree_count,): the class that each tree adds to.
    """
    parent = splits["parent"]
    depth = splits["depth"]
    node_count = len(value)
    value = value.astype(np.float64)
    weight = weight.astype(np.float64)
    impurity = np.zeros(node_count)
    row_count = np.zeros(node_count, np.int64) if row_count is None else row_count.astype(np.int64)
    for level in range(depth.max(), 0, -1):
        left, right = (depth == level).nonzero()[0].reshape(-1, 2).T
        split = parent[left]
        row_count[split] = row_count[left] + row_count[right]
        weight[split] = weight[left] + weight[right]
        fraction = np.divide(weight[right], weight[split], out=np.full(len(split), 0.5), where=weight[split] > 0)
        step = value[right] - value[left]
        value[split] = value[left] + fraction * step
        impurity[split] = (1 - fraction) * (impurity[left] + fraction * step * step) + fraction * impurity[right]
    classes = np.zeros(node_count) if tree_classes is None else tree_classes[(parent < 0).cumsum() - 1]
    return Tree(
        **splits,
        row_count=row_count,
        weight=weight,
        impurity=impurity,
        class_statistics=ClassStatistics.create_empty(node_count),
        value=value,
        predicted_class=classes.astype(np.uint16),
    )
