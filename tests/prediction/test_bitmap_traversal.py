"""An ensemble's leaves by bitmaps, against a walk of its node table in plain Python."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.model.node_table.reader import read_node_table
from duckdb_tree.prediction import bitmap_planner, bitmap_traversal
from duckdb_tree.prediction.predictor import MAX_SMALL_CHUNK_ROWS, Predictor
from duckdb_tree.prediction.traversal import ALL_LEVELS
from duckdb_tree.runtime.bitmaps import allocate_bitmaps
from tests.support.sql import fetch_column
from tests.support.tables import UNIFORM, create_mixed_table


def create_table(connection, name, row_count, seed, category_count, missing_rate):
    """`sparse` and `tag` matter mostly by being missing."""
    connection.execute(
        f"""CREATE OR REPLACE TABLE {name} AS SELECT * EXCLUDE (i),
            (({UNIFORM[9]} + x % 2 + hash(city) % 3 + (sparse IS NULL)::INT + (tag IS NULL)::INT) % 3)::INT AS y
        FROM (
            SELECT i, round(20 * {UNIFORM[0]} - 10, 3) AS x,
                CASE WHEN {UNIFORM[1]} >= {missing_rate} THEN (6 * {UNIFORM[2]})::INT END AS n,
                CASE WHEN {UNIFORM[3]} >= {missing_rate} THEN 'c' || ({category_count} * {UNIFORM[4]})::INT END AS city,
                CASE WHEN {UNIFORM[5]} >= {missing_rate} THEN ['-inf'::DOUBLE, 1, 'inf'][1 + i % 3] END AS sparse,
                CASE WHEN {UNIFORM[6]} >= {missing_rate} THEN 'set' END AS tag
            FROM range({seed}, {seed + row_count}) AS numbers(i)
        )"""
    )


def find_leaves(nodes, rows):
    """Return (row_count, tree_count) node ids."""
    children = {}
    for node in nodes:
        children.setdefault((node["tree_id"], node["parent_id"]), []).append(node)

    def find_leaf(tree_id, row):
        [node] = children[tree_id, None]
        while not node["is_leaf"]:
            left, right = children[tree_id, node["node_id"]]
            if (value := row[left["feature"]]) is None:
                goes_left = left["takes_missing"]
            elif left["operator"] == "<=":
                goes_left = value <= left["threshold"]
            else:
                goes_left = left["operator"] == "is not null" or value in left["categories"]
            node = left if goes_left else right
        return node["node_id"]

    return [[find_leaf(tree_id, row) for tree_id in range(nodes[-1]["tree_id"] + 1)] for row in rows]


def assert_leaves_by_bitmaps(connection, training_call):
    """Predict the table `r` with bitmaps, however little they save. Return the plan."""
    nodes = connection.sql(f"FROM {training_call} ORDER BY tree_id, node_id").to_arrow_table()
    rows = connection.sql("FROM r").to_arrow_table().combine_chunks().to_struct_array().chunk(0)
    predictor = Predictor(read_node_table(nodes), ArrowChunk(rows).get_fields())

    def allocate_dirty_bitmaps(bitmap_count):
        bitmaps = allocate_bitmaps(bitmap_count)
        bitmaps[:] = 0x0123456789ABCDEF
        return bitmaps

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(bitmap_planner, "_estimate_min_row_count", lambda *arguments: 1)
        monkeypatch.setattr(bitmap_traversal, "allocate_bitmaps", allocate_dirty_bitmaps)
        actual = predictor.group_models[0].node_ids[predictor.predict_leaves(ArrowChunk(rows))]
    assert actual.tolist() == find_leaves(nodes.to_pylist(), rows.to_pylist())
    return predictor.bitmap_plan


@settings(max_examples=settings().max_examples // 2)
@given(
    function=st.sampled_from(["train_forest", "train_boosted_trees"]),
    max_depth=st.integers(1, 12),
    category_count=st.sampled_from([2, 40, 150]),
    missing_rate=st.sampled_from([0, 0.3]),
    row_count=st.sampled_from([MAX_SMALL_CHUNK_ROWS + 1, 64, 511, 512, 513, 1100]),
    seed=st.integers(0, 10**6),
)
def test_leaves_of_random_ensembles(connection, function, max_depth, category_count, missing_rate, row_count, seed):
    create_table(connection, "t", 600, seed, category_count, missing_rate)
    create_table(connection, "r", row_count, seed + 400, category_count + 2, 0.2)
    call = f"{function}('t', 'y', trees := 3, max_depth := {max_depth}, min_leaf_rows := 1, derived_features := false)"
    assert assert_leaves_by_bitmaps(connection, call)


def test_large_trees_continue_row_by_row(connection):
    create_table(connection, "t", 12_000, 0, 100, 0.2)
    create_table(connection, "r", 700, 11_500, 102, 0.2)
    plan = assert_leaves_by_bitmaps(
        connection, "train_forest('t', 'y', trees := 3, min_leaf_rows := 1, max_bins := 2000)"
    )
    assert ALL_LEVELS not in plan.exit_depths
    assert plan.inputs["threshold_count"].max() > 512
    assert plan.inputs["group_count"].max() > 1


def test_trees_without_splits(connection):
    connection.execute("CREATE TABLE r AS SELECT (i = 0)::INT AS x, i = 0 AS y FROM range(100) r(i)")
    plan = assert_leaves_by_bitmaps(connection, "train_forest('r', 'y', trees := 12, min_leaf_rows := 1)")
    assert set(plan.trees["split_count"]) == {0, 1}


@pytest.mark.parametrize("function", ["train_forest", "train_boosted_trees"])
def test_probabilities_do_not_depend_on_the_chunk_size(any_connection, function):
    """The filter makes the first chunk small, and the later ones large."""
    create_mixed_table(any_connection, 5000)
    any_connection.execute(f"CREATE TABLE m AS FROM {function}('t', 'y', trees := 20, max_depth := 6)")
    query = "SELECT map_values(predict_proba('m', t)) FROM t WHERE hash(rowid) % 300 = 0 OR rowid >= 2048"
    actual = np.array(fetch_column(any_connection, query))

    rows = (
        any_connection.sql(query.replace("map_values(predict_proba('m', t))", "t")).to_arrow_table()[0].combine_chunks()
    )
    predictor = Predictor(read_node_table(any_connection.sql("FROM m").to_arrow_table()), ArrowChunk(rows).get_fields())
    assert predictor.bitmap_plan
    small_chunks = (ArrowChunk(rows[start : start + 30]) for start in range(0, len(rows), 30))
    assert np.array_equal(actual, np.concatenate([predictor.predict_values(chunk) for chunk in small_chunks]))
