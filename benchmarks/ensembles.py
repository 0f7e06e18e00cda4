"""Prediction with the same ensemble in each library, from a DuckDB table to a column of probabilities."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks import forests, peer_models, tables
from benchmarks.harness import Result, compare_results, measure_min_time, open_connection, print_table

ROW_COUNT = 1_000_000
TRAINING_ROW_COUNT = 50_000
FEATURE_COUNT = 20
TEXT_CARDINALITIES = 3, 8, 20, 50, 200
BOOSTING_CALL = "train_boosted_trees('known', 'y', trees := 200, max_depth := 6)"
FOREST_CALL = f"""train_forest('known', 'y', trees := 100, max_depth := 10, min_leaf_rows := 20,
    features_per_split := {forests.FEATURES_PER_SPLIT})"""
PEERS = {
    "XGBoost": peer_models.load_xgboost,
    "LightGBM": peer_models.load_lightgbm,
    "ONNX Runtime": peer_models.load_onnx_runtime,
}


def generate_text_table(row_count):
    """Five of the features are text, and every fourth is 10% NULL."""
    features = tables.format_normal_features(FEATURE_COUNT - len(TEXT_CARDINALITIES))
    for j, cardinality in enumerate(TEXT_CARDINALITIES):
        features[f"c{j}"] = f"'value ' || floor({cardinality} * {tables.format_uniform_sql(j + 100)} ** 2)::INTEGER"
    for j, name in list(enumerate(features))[::4]:
        features[name] = f"CASE WHEN {tables.format_uniform_sql(j + 200)} > 0.1 THEN {features[name]} END"
    signal = "coalesce(x0, 1) + x1 * x2 + x3 * (hash(c0) % 2) + hash(c2) % 3 * 0.7 - hash(c3) % 2 + hash(c4) % 2"
    return tables.generate_table("with text", row_count, features, f"({signal} + {tables.NOISE_SQL} > 1)::INTEGER")


def read_matrix(connection, categories_by_name):
    """Return the row-major float32 matrix that all three libraries predict from, with codes for the text."""
    table = connection.sql("SELECT * EXCLUDE (y) FROM train").to_arrow_table()
    for name, categories in categories_by_name.items():
        codes = pc.index_in(table[name], pa.array(categories, pa.string()))
        table = table.set_column(table.column_names.index(name), name, codes)
    matrix = np.empty(table.shape, np.float32)
    start = 0
    for batch in table.to_batches(2048):  # whose transposition fits the cache
        matrix[start : start + len(batch)] = batch.to_tensor(null_to_nan=True).to_numpy()
        start += len(batch)
    return matrix


def compare_prediction(description, table, training_call):
    from duckdb_tree.model.node_table.reader import read_node_table

    connection = open_connection(table)
    connection.execute(f"CREATE TABLE known AS FROM test LIMIT {TRAINING_ROW_COUNT}")
    connection.execute(f"CREATE TABLE model AS FROM {training_call}")
    model = read_node_table(connection.sql("FROM model").to_arrow_table())
    categories_by_name = {
        feature.name: connection.sql(f"SELECT list(DISTINCT {feature.name}) FROM train").fetchall()[0][0]
        for feature in model.features
        if feature.is_categorical
    }
    ensemble = peer_models.Ensemble.from_model(model, categories_by_name)

    def predict_table(predict_matrix):
        return predict_matrix(read_matrix(connection, categories_by_name))

    query = "SELECT predict_proba('model', t, 1) FROM train t"
    connection.sql(f"{query} LIMIT 1").fetchall()  # loads the kernels
    our_seconds, expected = measure_min_time(lambda: connection.sql(query).to_arrow_table()[0].to_numpy())
    results = {}
    for name, load_model in PEERS.items():
        seconds, actual = measure_min_time(partial(predict_table, load_model(ensemble)))
        # In 32-bit floats, a few values fall on the other side of a threshold.
        assert np.isclose(actual, expected, rtol=0, atol=1e-5).mean() > 0.999, f"{name} predicts differently"
        results[name] = Result(seconds)
    case = f"{description}, {table.title}"
    return case, *compare_results(f"prediction, ensembles: {case}", Result(our_seconds), results)


def main():
    double_table = tables.store_double_table(ROW_COUNT)
    text_table = generate_text_table(ROW_COUNT)
    cases = [
        ("200 boosted trees", double_table, BOOSTING_CALL),
        ("200 boosted trees", text_table, BOOSTING_CALL),
        ("forest of 100 trees", double_table, FOREST_CALL),
    ]
    print_table(["model and table", "ours", *PEERS, "ratio"], (compare_prediction(*case) for case in cases), "speed")
