"""Shapley values of the same model in each library, from a DuckDB table into memory."""

import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks import contenders, tables
from benchmarks.harness import (
    THREAD_COUNT,
    Result,
    compare_results,
    measure_min_time,
    open_connection,
    print_table,
    scale_count,
)

FEATURE_NAMES = [f"x{index}" for index in range(20)]
FOREST_ROW_COUNT = 200
PEERS = "XGBoost", "shap"


def create_rows(training_row_count, row_count):
    """Create `train` and `test`. Their values are exact in float32, so that every library routes rows alike."""
    table = tables.generate_double_table(training_row_count, len(FEATURE_NAMES))
    connection = open_connection()
    for name, query in (("train", table.train_sql), ("test", f"{table.test_sql} LIMIT {row_count}")):
        connection.execute(f"CREATE TABLE {name} AS SELECT COLUMNS('^x')::FLOAT::DOUBLE, y FROM ({query})")
    return connection


def read_matrix(connection, name):
    return contenders.TableReader(connection, contenders.TrainingConfig()).read_matrix(name, "C")


def explain_with_duckdb_tree(connection):
    return connection.sql("SELECT predict_explain('model', t, 1).contributions FROM test t").to_arrow_table()[0]


def explain_with_xgboost(connection, booster):
    import xgboost

    booster.set_param("nthread", THREAD_COUNT)
    matrix = xgboost.DMatrix(read_matrix(connection, "test")[0], nthread=THREAD_COUNT)
    return booster.predict(matrix, pred_contribs=True, validate_features=False)[:, :-1]


def import_boosted_model(connection, tree_count, max_depth):
    """Train with XGBoost, create `model` from its file, and return the peers' explaining functions."""
    import xgboost

    features, target = read_matrix(connection, "train")
    parameters = {"objective": "binary:logistic", "max_depth": max_depth, "eta": 0.1, "nthread": THREAD_COUNT}
    booster = xgboost.train(parameters, xgboost.DMatrix(features, target, feature_names=FEATURE_NAMES), tree_count)
    with tempfile.TemporaryDirectory() as directory:
        booster.save_model(path := Path(directory, "model.json"))
        connection.execute("CREATE OR REPLACE TABLE model AS FROM import_model(?)", [str(path)])
    return {"XGBoost": partial(explain_with_xgboost, connection, booster)}


def train_default_forest(connection, tree_count):
    """Create `model`, and return the peers' explaining functions."""
    import shap

    connection.execute(f"CREATE OR REPLACE TABLE model AS FROM train_forest('train', 'y', trees := {tree_count})")
    trees = [read_tree_arrays(connection, tree_id, 1 / tree_count) for tree_id in range(tree_count)]
    booster = convert_to_xgboost(trees)
    explainer = shap.TreeExplainer({"trees": trees}, enable_experimental=True)
    return {
        "XGBoost": partial(explain_with_xgboost, connection, booster),
        "shap": lambda: explainer.shap_values(read_matrix(connection, "test")[0], check_additivity=False),
    }


def read_tree_arrays(connection, tree_id, scale):
    """Return a tree in the format of `shap`, which is scikit-learn's."""
    arrays = connection.sql(
        f"""WITH nodes AS (FROM model WHERE tree_id = {tree_id})
        SELECT coalesce(child.node_id, -1) AS children_left, coalesce(child.node_id + 1, -1) AS children_right,
            coalesce(child.feature[2:]::INTEGER, 0) AS feature, coalesce(child.threshold, 0) AS threshold,
            node.value * {scale}::DOUBLE AS value, node.weight AS node_sample_weight,
            coalesce(node.parent_id, 2147483647) AS parent
        FROM nodes node LEFT JOIN (FROM nodes WHERE operator = '<=') child ON child.parent_id = node.node_id
        ORDER BY node.node_id"""
    ).fetchnumpy()
    return arrays | {"children_default": arrays["children_left"], "value": arrays["value"][:, None]}


def convert_to_xgboost(trees):
    """Replace the trees in the JSON of a model that has as many."""
    import xgboost

    template = xgboost.train({}, xgboost.DMatrix(np.zeros((1, len(FEATURE_NAMES))), [0]), len(trees))
    document = json.loads(template.save_raw("json"))
    for target, tree in zip(document["learner"]["gradient_booster"]["model"]["trees"], trees, strict=True):
        rounded = tree["threshold"].astype(np.float32)
        zeros = np.zeros(len(tree["value"]), int)
        strict_bounds = np.where(rounded > tree["threshold"], rounded, np.nextafter(rounded, np.inf))
        arrays = {
            "left_children": tree["children_left"],
            "right_children": tree["children_right"],
            "parents": tree["parent"],
            "split_indices": tree["feature"],
            "split_conditions": np.where(tree["children_left"] < 0, tree["value"][:, 0], strict_bounds),
            "sum_hessian": tree["node_sample_weight"],
        }
        arrays |= dict.fromkeys(("split_type", "default_left"), zeros)
        arrays |= dict.fromkeys(("base_weights", "loss_changes"), zeros.astype(float))
        target |= {name: array.tolist() for name, array in arrays.items()}
        target["tree_param"]["num_nodes"] = str(len(zeros))
    return xgboost.Booster(model_file=bytearray(json.dumps(document).encode()))


def compare_explanations(case, connection, peers):
    maps = explain_with_duckdb_tree(connection)
    values = np.stack([pc.map_lookup(maps, pa.scalar(name), "first").fill_null(0) for name in FEATURE_NAMES], 1)
    result = Result(measure_min_time(partial(explain_with_duckdb_tree, connection))[0])
    results = dict.fromkeys(PEERS)
    max_difference = 0
    for name, explain_rows in peers.items():
        seconds, peer_values = measure_min_time(explain_rows)
        results[name] = Result(seconds)
        max_difference = max(max_difference, np.abs(values - peer_values).max())
    case += f", {len(maps):,} rows"
    cells = compare_results(f"Shapley values: {case}", result, results)
    return case, f"{len(connection.table('model')):,}", *cells, f"{max_difference:.0e}"


def iter_rows():
    connection = create_rows(100_000, 20_000)
    yield compare_explanations("200 boosted trees", connection, import_boosted_model(connection, 200, max_depth=6))
    connection = create_rows(100_000, scale_count(FOREST_ROW_COUNT, 20))
    yield compare_explanations("default forest", connection, train_default_forest(connection, 100))


def main():
    print_table(["model and rows", "nodes", "ours", *PEERS, "ratio", "largest difference"], iter_rows(), "speed")
