import numpy as np
import pytest
from sklearn import metrics

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.learners import forest
from duckdb_tree.model.node_table.reader import read_node_table
from duckdb_tree.prediction.predictor import Predictor
from duckdb_tree.training.growth.sampling import draw_bootstrap_counts
from tests.support.sql import (
    assert_query_error,
    drop_info,
    fetch_column,
    fetch_info,
    fetch_nodes,
    fetch_rows,
    fetch_value,
    train_unpruned_tree,
)
from tests.support.tables import create_mixed_table, format_uniform_sql


def train_forest(connection, options):
    connection.execute(f"CREATE OR REPLACE TABLE m AS FROM train_forest('t', 'y', {options})")
    return fetch_nodes(connection)


def predict_from_conditions(connection, tree_nodes, get_leaf_value):
    """Return one tree's value for each row, by running the tree's conditions as SQL."""

    def format_case(node):
        children = [child for child in tree_nodes if child["parent_id"] == node["node_id"]]
        if not children:
            return f"{get_leaf_value(node)!r}::DOUBLE"
        other, default = sorted(children, key=lambda child: child["takes_missing"])
        return f"CASE WHEN {other['condition']} THEN {format_case(other)} ELSE {format_case(default)} END"

    return fetch_column(connection, f"SELECT {format_case(tree_nodes[0])} FROM t")


@pytest.mark.parametrize("is_regression", [False, True])
def test_forest_averages_its_trees(any_connection, is_regression):
    create_mixed_table(any_connection, 700, "mixed")
    target_type = "DOUBLE" if is_regression else "INT"
    any_connection.execute(f"CREATE TABLE t AS SELECT * REPLACE (right(y, 1)::{target_type} AS y) FROM mixed")
    nodes = train_forest(any_connection, "trees := 5, max_depth := 4, smoothing := 0")

    def get_leaf_value(node):
        return node["prediction"] if is_regression else node["class_weights"]["1"] / node["weight"]

    trees = [[node for node in nodes if node["tree_id"] == tree_id] for tree_id in range(5)]
    expected = np.mean([predict_from_conditions(any_connection, tree, get_leaf_value) for tree in trees], axis=0)
    call = "predict('m', t)" if is_regression else "predict_proba('m', t, 1)"
    assert fetch_column(any_connection, f"SELECT {call} FROM t") == pytest.approx(expected)
    if not is_regression:
        for label, probabilities in fetch_rows(any_connection, "SELECT predict('m', t), predict_proba('m', t) FROM t"):
            assert probabilities[str(label)] == max(probabilities.values())


def test_forest_depends_on_seed_but_not_on_row_order_or_threads(connection):
    create_mixed_table(connection, 3000, "mixed")
    # Identical rows get independent bootstrap counts.
    connection.execute("CREATE TABLE duplicated AS FROM mixed UNION ALL FROM mixed")
    forests = []
    for thread_count, order in ((1, "amount"), (8, "random()")):
        connection.execute(f"SET threads = {thread_count}")
        connection.execute(f"CREATE OR REPLACE TABLE t AS FROM duplicated ORDER BY {order}")
        forests.append(train_forest(connection, "trees := 9, max_depth := 6"))
    assert forests[0] == forests[1]
    connection.execute("CREATE TABLE first AS FROM m")
    assert drop_info(train_forest(connection, "trees := 9, max_depth := 6, seed := 1")) != drop_info(forests[0])
    smoothing = fetch_info(connection, "first")["options"]["smoothing"]
    first_trees = drop_info(train_forest(connection, f"trees := 2, max_depth := 6, smoothing := {smoothing}"))
    assert first_trees == drop_info(forests[0])[: len(first_trees)]


def test_bootstrap_sizes_are_poisson_even_for_identical_rows(connection):
    connection.execute("CREATE TABLE t AS SELECT 0 AS x, i % 2 AS y FROM range(400) r(i)")
    sizes = [node["row_count"] for node in train_forest(connection, "trees := 500")]
    assert (np.mean(sizes), np.std(sizes)) == (pytest.approx(400, abs=3), pytest.approx(20, abs=2))


def test_feature_sampling_is_uniform_and_skips_constant_features(connection):
    columns = "i % 2 AS a, a AS b, a AS c, 0 AS d, 0 AS e, a AS y"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(100) r(i)")
    train_forest(connection, "trees := 300, features_per_split := 1")
    split_counts = dict(fetch_rows(connection, "SELECT feature, count(*) FROM m WHERE node_id = 1 GROUP BY ALL"))
    assert sum(split_counts.values()) == 300
    assert split_counts == pytest.approx(dict.fromkeys("abc", 100), abs=30)


@pytest.mark.parametrize(("target", "metric"), [("(a + b + noise > 1.5)", "accuracy"), ("a + b + noise", "rmse")])
def test_out_of_bag_score_estimates_test_score_and_forest_outperforms_tree(connection, target, metric):
    features = ", ".join(f"{format_uniform_sql(seed)} AS {name}" for seed, name in enumerate(["a", "b", "c", "noise"]))
    connection.execute(f"""
        CREATE TABLE all_rows AS SELECT i, a, b, c, {target} AS y FROM (SELECT i, {features} FROM range(8000) r(i));
        CREATE VIEW t AS SELECT * EXCLUDE i FROM all_rows WHERE i < 4000;
        CREATE VIEW test AS FROM all_rows OFFSET 4000""")
    train_forest(connection, "min_leaf_rows := 8")
    train_unpruned_tree(connection, model="tree")
    forest_score, tree_score = (
        fetch_value(connection, f"SELECT {metric} FROM tree_evaluate('{model}', 'test')") for model in ("m", "tree")
    )
    assert fetch_info(connection)["out_of_bag"][metric] == pytest.approx(forest_score, rel=0.04)
    assert (forest_score > tree_score) == (metric == "accuracy")


@pytest.mark.parametrize(("target", "class_count"), [("y", 2), ("y", 3), ("amount", 3)])
def test_out_of_bag_score_equals_predictions_of_the_trees_that_did_not_draw_a_row(
    connection, monkeypatch, target, class_count
):
    is_out_of_bag = {}

    def record_counts(row_seeds, sample_id, context):
        counts = draw_bootstrap_counts(row_seeds, sample_id, context)
        is_out_of_bag[sample_id] = counts == 0
        return counts

    monkeypatch.setattr(forest, "draw_bootstrap_counts", record_counts)
    create_mixed_table(connection, 1500, class_count=class_count)
    connection.execute(f"CREATE TABLE m AS FROM train_forest('t', '{target}', trees := 5, max_bins := 24)")
    model, table = read_node_table(connection.sql("FROM m").to_arrow_table()), connection.sql("FROM t").to_arrow_table()
    chunk = ArrowChunk(table.to_struct_array().combine_chunks())
    outputs = model.nodes.outputs[Predictor(model, chunk.get_fields()).predict_leaves(chunk)]
    mask = np.column_stack([is_out_of_bag[tree] for tree in range(5)])[..., None]
    rows = mask.any(axis=(1, 2))
    actual, values = table[target].to_numpy()[rows], outputs[rows].mean(axis=1, where=mask[rows])
    if model.is_regression:
        expected = {"rmse": metrics.root_mean_squared_error(actual, values)}
    else:
        expected = {"accuracy": metrics.accuracy_score(actual, np.take(model.classes, values.argmax(axis=1)))}
        expected["log_loss"] = metrics.log_loss(actual, values)
        expected |= {"auc": metrics.roc_auc_score(actual, values[:, 1])} if class_count == 2 else {}
    assert fetch_info(connection)["out_of_bag"] == pytest.approx({"rows": rows.sum(), **expected})


@pytest.mark.parametrize("target", ["y", "amount"])
def test_default_leaf_size_keeps_the_forest_within_its_node_budget(connection, monkeypatch, target):
    monkeypatch.setattr(forest, "_NODE_BUDGET", 4000)
    for row_count in (2000, 20000):
        create_mixed_table(connection, row_count)
        assert 1000 < fetch_value(connection, f"SELECT count(*) FROM train_forest('t', '{target}', trees := 10)") < 4400


def test_default_leaf_size_follows_the_noise(connection):
    leaf_sizes = []
    for noise in (0, 2):
        target = f"a + b + {noise} * ({format_uniform_sql(3)} - 0.5) > 1"
        features = f"{format_uniform_sql(1)} AS a, {format_uniform_sql(2)} AS b"
        connection.execute(f"CREATE OR REPLACE TABLE t AS SELECT {features}, {target} AS y FROM range(3000) r(i)")
        train_forest(connection, "trees := 16")
        leaf_sizes.append(fetch_info(connection)["options"]["min_leaf_rows"])
    assert leaf_sizes[0] == 1
    assert leaf_sizes[1] >= 4


def test_forest_trains_on_one_row(connection):
    connection.execute("CREATE TABLE t AS SELECT 1 AS x, 'a' AS y")
    assert len(train_forest(connection, "trees := 20")) == 20
    assert fetch_value(connection, "SELECT predict('m', t) FROM t") == "a"


def test_invalid_options_and_missing_trees_are_rejected(connection):
    create_mixed_table(connection, 100)
    assert_query_error(connection, "FROM train_forest('t', 'y', algorithm := 'sliq')", "max_bins")
    assert_query_error(connection, "FROM train_forest('t', 'y', trees := 0)", "trees cannot be 0")
    train_forest(connection, "trees := 3")
    connection.execute("DELETE FROM m WHERE tree_id = 1")
    assert_query_error(connection, "SELECT predict('m', t) FROM t", "2 roots instead of 3")


def test_the_default_tree_count_follows_the_rows_of_each_group(connection):
    columns = "(i >= 5)::INTEGER + (i >= 45)::INTEGER AS g, i AS x, sin(i) AS y"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(200) r(i)")
    query = "SELECT count(DISTINCT tree_id) FROM train_forest('t', 'y', group_by := 'g', trees := ?) GROUP BY group_key"
    assert connection.execute(f"{query} ORDER BY group_key", [None]).fetchall() == [(20,), (40,), (100,)]
    assert connection.execute(query, [100]).fetchall() == [(100,)] * 3
