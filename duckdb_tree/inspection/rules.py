"""Rule extraction: a SQL predicate and statistics for each leaf of a tree."""

from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.inspection.schemas import RULES_SCHEMA
from duckdb_tree.model.arguments import find_requested_class, find_requested_root
from duckdb_tree.model.model import Model
from duckdb_tree.model.node_table.writer import format_predictions, format_row_counts
from duckdb_tree.model.predicates import Region, create_predicate_formatters
from duckdb_tree.model.tree import Tree
from duckdb_tree.runtime.jit import Array


def extract_rules(model: Model, label: str | None = None, tree_id: Any = None) -> pa.RecordBatch:
    """Return a row for each leaf. Its statistics are for `label`, or by default for the leaf's predicted class."""
    if tree_id is None and model.tree_count > 1:
        hint = t"select one, as in {Argument('tree_id', 0)}"
        ensemble = "has" if model.output.has_score_terms else "is a forest of"
        raise TreeError(f"the model {ensemble} {model.tree_count:,} trees", hint)
    root = find_requested_root(model, tree_id)
    class_index = find_requested_class(model, label)
    nodes = model.nodes
    rules = format_leaf_rules(model, root)
    leaves = np.array(sorted(rules))
    classes = nodes.predicted_class[leaves] if class_index is None else np.full(len(leaves), class_index)
    nulls = [pa.nulls(len(leaves), pa.float64())] * 3
    statistics = _compute_statistics(nodes, root, leaves, classes) if nodes.class_count else nulls
    rule_texts = [rules[leaf] for leaf in leaves.tolist()]
    columns = [model.node_ids[leaves], rule_texts, format_predictions(model, leaves), format_row_counts(model, leaves)]
    return pa.record_batch(columns + statistics, schema=RULES_SCHEMA)


def format_leaf_rules(model: Model, root: int) -> dict[int, str]:
    """Return each leaf's rule by node index. A rule has one predicate per feature, in order of first use."""
    formatters = create_predicate_formatters(model, strict=False)
    rules = {}
    stack: list[tuple[int, dict[int, Region], dict[int, str]]] = [(root, {}, {})]
    while stack:
        node, regions, predicates = stack.pop()
        feature = model.nodes.feature.item(node)
        children = model.nodes.get_children(node)
        if not children:
            rules[node] = " AND ".join(predicates.values()) or "true"
        for child in children:
            region = regions.get(feature, Region()).intersect_branch(model, child)
            predicate = formatters[feature].format_region(region)
            stack.append((child, regions | {feature: region}, predicates | {feature: predicate}))
    return rules


def _compute_statistics(nodes: Tree, root: int, leaves: Array, classes: Array) -> list[pa.Array]:
    """Return the probability, unweighted rate and lift of each leaf's class, with NULL for a ratio of 0 to 0."""
    counts = nodes.class_statistics.get_dense_counts(np.append(leaves, root))
    cells = np.arange(len(leaves)), classes
    with np.errstate(invalid="ignore", divide="ignore"):
        rates = counts[cells] / nodes.row_count[leaves]
        lifts = rates / (counts[-1, classes] / nodes.row_count[root])
    return [pa.array(values, from_pandas=True) for values in (nodes.take_outputs(leaves)[cells], rates, lifts)]
