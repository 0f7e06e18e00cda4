"""Random boosted node tables, written without the package, and a plain Python predictor for them."""

import json
import math
import random

import pyarrow as pa

from duckdb_tree.model.node_table.schema import NODE_SCHEMA

CLASSES_BY_LINK = {"identity": [], "log": [], "logit": [3, 7], "softmax": [3, 7, 11]}
ROWS_QUERY = """SELECT i, CASE WHEN i % 7 > 0 THEN (hash(i) % 21)::DOUBLE / 2 END AS x,
    ['a', 'b', 'c', 'unseen', NULL][1 + (hash(i + 1000) % 5)::INT] AS c FROM range(300) r(i)"""


def create_boosted_model(connection, link, tree_count=6, depth=3, value_scale=1.0):
    """Create the node table `m` and the rows `t`. Return the baselines and the nodes, by (tree_id, node_id)."""
    generator = random.Random(0)
    classes = CLASSES_BY_LINK[link]
    nodes = {}
    baselines = [0.25, -0.5, 0.125] if link == "softmax" else [0.25]
    for tree_id in range(tree_count):
        for node_id in range(2 ** (depth + 1) - 1):
            level = (node_id + 1).bit_length() - 1
            value = value_scale * generator.uniform(-1, 1)
            if link == "softmax":
                prediction = classes[tree_id % 3]
            elif link == "logit":
                prediction = classes[1]
            else:
                prediction = value
            node = {"tree_id": tree_id, "node_id": node_id, "depth": level, "is_leaf": level == depth, "value": value}
            nodes[tree_id, node_id] = node | {"prediction": str(prediction), "weight": 0.5**level, "impurity": 0.0}
        for parent_id in range(2**depth - 1):
            if generator.random() < 0.5:
                split = {"feature": "x", "threshold": generator.randrange(20) / 2}
                operators = "<=", ">"
            else:
                split = {"feature": "c", "categories": generator.sample("abc", 2)}
                operators = "in", "not in"
            missing_side = generator.randrange(2)
            for side, operator in enumerate(operators):
                branch = {"parent_id": parent_id, "operator": operator, "takes_missing": side == missing_side}
                nodes[tree_id, 2 * parent_id + 1 + side] |= split | branch | {"condition": f"test {operator}"}
    features = [("x", "DOUBLE", False), ("c", "VARCHAR", True)]
    info = {
        "format_version": 2,
        "kind": "boosted",
        "model_id": "0",
        "task": "classification" if classes else "regression",
        "target": "y",
        "target_type": "INTEGER" if classes else "DOUBLE",
        "classes": list(map(str, classes)),
        "features": [dict(zip(("name", "type", "categorical"), feature, strict=True)) for feature in features],
        "link": link,
        "baseline": baselines if link == "softmax" else baselines[0],
        "tree_count": tree_count,
        "options": {},
        "rows_skipped": 0,
        "skipped_columns": {},
    }
    nodes[0, 0]["info"] = json.dumps(info)
    table = connection.from_arrow(pa.Table.from_pylist(list(nodes.values()), NODE_SCHEMA))
    table.select(f"* REPLACE (prediction::{info['target_type']} AS prediction)").order("hash(value)").create("m")
    connection.execute(f"CREATE TABLE t AS {ROWS_QUERY}")
    return baselines, nodes


def find_path(nodes, tree_id, row):
    path = [nodes[tree_id, 0]]
    while not path[-1]["is_leaf"]:
        left, right = (nodes[tree_id, 2 * path[-1]["node_id"] + side] for side in (1, 2))
        if (value := row[left["feature"]]) is None:
            goes_left = left["takes_missing"]
        else:
            goes_left = value in left["categories"] if left["operator"] == "in" else value <= left["threshold"]
        path.append(left if goes_left else right)
    return path


def compute_raw_scores(baselines, nodes, row):
    scores = list(baselines)
    for tree_id in sorted({tree_id for tree_id, _ in nodes}):
        scores[tree_id % len(scores)] += find_path(nodes, tree_id, row)[-1]["value"]
    return scores


def apply_inverse_link(link, scores):
    """Return the predicted value, or the probabilities."""
    if link in ("identity", "log"):
        return math.exp(scores[0]) if link == "log" else scores[0]
    odds = [math.exp(score) for score in scores]
    if link == "logit":
        odds.insert(0, 1.0)  # the first class has no score
    return [value / sum(odds) for value in odds]
