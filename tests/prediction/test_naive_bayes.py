"""Naive Bayes leaves and multiway splits, on a node table that is written without a learner."""

import json
import math

import numpy as np
import pyarrow as pa
import pytest

from duckdb_tree.model.node_table.reader import read_node_table
from duckdb_tree.model.node_table.schema import NAIVE_BAYES_SCHEMA, NODE_SCHEMA
from duckdb_tree.model.node_table.writer import write_node_table
from tests.support.sql import assert_query_error, fetch_rows, fetch_value

FEATURES = [("color", "VARCHAR", True), ("x", "DOUBLE", False), ("shape", "VARCHAR", True)]
INFO = {
    "format_version": 1,
    "kind": "nbtree",
    "model_id": "0",
    "task": "classification",
    "target": "y",
    "target_type": "VARCHAR",
    "classes": ["a", "b"],
    "features": [dict(zip(("name", "type", "categorical"), feature, strict=True)) for feature in FEATURES],
    "options": {"utility": "cross_validation"},
    "rows_skipped": 0,
    "skipped_columns": {},
}


def create_node(node_id, operator=None, categories=None, takes_missing=None, counts=(1, 3)):
    shape = {"tree_id": 0, "node_id": node_id, "parent_id": 0 if node_id else None, "depth": min(node_id, 1)}
    split = {"feature": "color" if node_id else None, "operator": operator, "categories": categories}
    classes = list(zip("ab", counts, strict=True))
    statistics = {"row_count": sum(counts), "weight": sum(counts), "class_counts": classes, "class_weights": classes}
    other_columns = {
        "is_leaf": node_id > 0,
        "condition": "",
        "takes_missing": takes_missing,
        "prediction": "b",
        "impurity": 0.3,
    }
    return shape | split | statistics | other_columns


def create_likelihoods(feature, likelihoods, **keys):
    return {"feature": feature, "log_likelihoods": np.log(likelihoods).tolist(), **keys}


def create_node_table(last_likelihood=0.5):
    first_tables = [
        create_likelihoods("x", [[0.6, 0.1], [0.3, 0.2], [0.1, 0.7]], thresholds=[1.0, 2.0]),
        create_likelihoods("shape", [[0.9, 0.3], [0.1, 0.7]], categories=["round", "square"]),
    ]
    last_tables = [create_likelihoods("shape", [[0.9, 0.1], [0.1, last_likelihood]], categories=["star", "round"])]
    nodes = [
        create_node(0, counts=(3, 9)) | {"info": json.dumps(INFO)},
        create_node(1, "in", ["red", "pink"], False) | {"log_priors": np.log([0.5, 0.5]), "likelihoods": first_tables},
        create_node(2, "in", ["blue"], True),
        create_node(3, "not in", ["red", "pink", "blue"], False)
        | {"log_priors": np.log([0.2, 0.8]), "likelihoods": last_tables},
    ]
    return pa.Table.from_pylist(nodes, pa.schema([*NODE_SCHEMA, *NAIVE_BAYES_SCHEMA]))


@pytest.fixture
def model_connection(any_connection):
    any_connection.register("written", create_node_table())
    any_connection.execute("CREATE TABLE m AS SELECT *, 42 AS unknown FROM written ORDER BY hash(node_id)")
    return any_connection


ODDS_OF_A = {
    "'red', 1, 'round'": 6 * 3,
    "'pink', 1.5, 'square'": 1.5 / 7,
    "'red', 'inf', NULL": 1 / 7,
    "'red', 'nan', 'star'": 1,
    "'red', NULL, 'new'": 1,
    "'blue', 1, 'round'": 1 / 3,
    "NULL, 1, 'round'": 1 / 3,
    "'new', 1, 'star'": 9 / 4,
    "'new', 1, 'round'": 1 / 20,
    "'new', 1, 'square'": 1 / 4,
}


def test_leaves_multiply_the_likelihoods_of_the_values_that_they_know(model_connection):
    model_connection.execute("CREATE TABLE t(color VARCHAR, x DOUBLE, shape VARCHAR)")
    for row in ODDS_OF_A:
        model_connection.execute(f"INSERT INTO t VALUES ({row})")
    predictions = fetch_rows(
        model_connection, "SELECT predict('m', t), predict_proba('m', t), predict_proba('m', t, 'a') FROM t"
    )
    for (label, probabilities, probability), odds in zip(predictions, ODDS_OF_A.values(), strict=True):
        assert label == ("a" if odds >= 1 else "b")
        assert probabilities == pytest.approx({"a": odds / (1 + odds), "b": 1 / (1 + odds)})
        assert probability == probabilities["a"]


def test_the_model_id_covers_the_tables():
    models = [read_node_table(create_node_table(likelihood)) for likelihood in (0.5, 0.5, math.pi / 4)]
    ids = [json.loads(write_node_table(model)["info"][0].as_py())["model_id"] for model in models]
    assert ids[0] == ids[1] != ids[2]


def format_table_edit(field, replacement):
    return f"list_transform(likelihoods, lambda t: struct_update(t, {field} := {replacement})) AS likelihoods"


INVALID_EDITS = {
    "[0.0] AS log_priors": "do not fit",
    "NULL AS likelihoods": "do not fit",
    "'text' AS likelihoods": "wrong type",
    "list_transform(log_priors, lambda p: p / 0) AS log_priors": "finite",
    "list_transform(likelihoods, lambda t: likelihoods[1]) AS likelihoods": "two likelihoods",
    format_table_edit("feature", "'gone'"): "does not list",
    format_table_edit("thresholds", "t.thresholds[2:]"): "each of its bins",
    format_table_edit("thresholds", "list_reverse(t.thresholds)"): "out of order",
    format_table_edit("categories", "t.categories[2:]"): "each of its bins",
    format_table_edit("log_likelihoods", "list_transform(t.log_likelihoods, lambda entry: entry[2:])"): "each class",
    "if(node_id = 2, ['green'], categories) AS categories": "opposite",
    "list_transform(categories, lambda c: replace(c, 'blue', 'red')) AS categories": "opposite",
    "node_id > 1 AS takes_missing": "opposite",
}


@pytest.mark.parametrize("replacement", INVALID_EDITS)
def test_invalid_likelihoods_are_rejected(connection, replacement):
    connection.register("m", create_node_table())
    query = "SELECT predict('edited', {'color': 'red', 'x': 1, 'shape': 'star'})"
    assert fetch_value(connection, f"WITH edited AS (FROM m) {query}") == "a"
    assert_query_error(
        connection, f"WITH edited AS (SELECT * REPLACE ({replacement}) FROM m) {query}", INVALID_EDITS[replacement]
    )
