"""Calls that depend on an outer row, or only sit in a subquery that does, against the same calls made one at a time."""

import pytest

from duckdb_tree.interfaces.sql import model_cache
from duckdb_tree.interfaces.sql.model_tasks import ModelTask
from tests.support.sql import fetch_column, fetch_rows, fetch_value

ROW_COUNT = 2500  # more than a chunk has
SCALAR_CALLS = [
    "predict('m', t)",
    "predict_proba('m', t)",
    "predict_proba('m', t, y)",
    "predict_explain('m', t, label := y, top_k := g + 1)",
]


@pytest.fixture
def database(any_connection):
    """`models` has a tree for each value of t.g, and `m` is the deepest."""
    any_connection.execute(
        f"""CREATE TABLE t AS SELECT i, i % 3 AS g, (hash(i) % 100)::INT AS x, 'category ' || hash(i + 1) % 4 AS c,
            if(x + 20 * g + hash(i + 2) % 30 > 80, 'a long class label', 'b') AS y FROM range({ROW_COUNT}) r(i);
        CREATE TABLE models AS FROM range(3) r(version),
            train_tree('t', 'y', features := ['g', 'x', 'c'], max_depth := version + 1, prune := 'none');
        CREATE TABLE m AS SELECT * EXCLUDE (version) FROM models WHERE version = 2"""
    )
    model_cache._models.clear()
    return any_connection


@pytest.fixture
def appended_node_counts(monkeypatch):
    counts, append_nodes = [], ModelTask.append_nodes

    def count_and_append(self, chunk, hashes):
        counts.append(len(chunk))
        append_nodes(self, chunk, hashes)

    monkeypatch.setattr(ModelTask, "append_nodes", count_and_append)
    return counts


def test_scalar_functions_work_in_every_clause_and_load_the_model_once(database, appended_node_counts):
    for call in SCALAR_CALLS:
        expected = fetch_rows(database, f"SELECT i, {call} FROM t ORDER BY i")
        for query in (
            f"SELECT i, p FROM t, LATERAL (SELECT {call} AS p)",
            f"SELECT i, p FROM t, LATERAL (SELECT {call} AS p, random())",
            f"SELECT i, (SELECT {call}) FROM t",
            f"SELECT i, p FROM t, unnest([{call}]) u(p)",
            f"SELECT i, first({call}) OVER (PARTITION BY i ORDER BY {call}) FROM t",
        ):
            model_cache._models.clear()
            appended_node_counts.clear()
            assert fetch_rows(database, f"{query} ORDER BY i") == expected, query
            assert sum(appended_node_counts) <= query.count(call) * fetch_value(database, "SELECT count(*) FROM m")


def test_scalar_functions_use_the_model_of_each_outer_row(database, appended_node_counts):
    for call in [*SCALAR_CALLS, "tree_text('m')", "tree_sql('m', label := y)"]:
        model = "WITH m AS (FROM models WHERE version = {})"
        query = f"SELECT i, ({model.format('g')} SELECT {call}) FROM t ORDER BY i"
        actual = fetch_rows(database, query)
        queries = [f"{model.format(g)} SELECT i, {call} FROM t WHERE g = {g}" for g in range(3)]
        assert actual == sorted((row for query in queries for row in fetch_rows(database, query)), key=lambda r: r[0])
    assert sum(appended_node_counts) == fetch_value(database, "SELECT count(*) FROM models")


def test_update_uses_the_model_of_each_row(database):
    prediction = "(WITH m AS (FROM models WHERE version = {}) SELECT predict_proba('m', t, 'b'))"
    database.execute(
        f"""CREATE TABLE expected AS
            SELECT i, [{", ".join(map(prediction.format, range(3)))}][g + 1], predict('m', t) FROM t;
        ALTER TABLE t ADD p DOUBLE; UPDATE t SET p = {prediction.format("g")}, y = predict('m', t)"""
    )
    assert fetch_rows(database, "SELECT i, p, y FROM t ORDER BY i") == fetch_rows(database, "FROM expected ORDER BY i")


@pytest.mark.parametrize(
    "query",
    [
        "FROM train_tree('t', 'y', max_depth := {k}, exclude := ['i'])",
        "FROM train_forest('t', 'y', trees := 2, max_depth := 2, seed := {k})",
        "FROM tree_cross_validate('t', 'y', max_depth := {k})",
        """SELECT fold, row_count, round(log_loss, 9) FROM tree_cross_validate(
            't', 'y', 2, kind := ['tree', 'forest', 'boosted'][{k} + 1], trees := nullif({k}, 0), max_depth := 2)""",
        "FROM tree_sweep_thresholds('m', 't', label := 'b', false_positive_cost := {k})",
        "WITH part AS (FROM t WHERE g = {k}) FROM tree_importance('m', 'part', seed := {k})",
        "FROM train_stream_tree('t', 'y', max_depth := {k}, exclude := ['i'])",
        "FROM build_bitmaps('t', features := ['x'], max_bins := {k} + 2)",
        "FROM tree_evaluate('m', 't', label := 'b', threshold := {k} / 4)",
        "FROM tree_prune('m', max_leaves := {k} + 1)",
        "WITH part AS (FROM t WHERE g = {k}) FROM train_tree('part', 'y')",
        "WITH part AS (FROM t WHERE g = {k}) FROM train_nbtree('part', 'y')",
        "WITH part AS (FROM t WHERE g = {k}) FROM count_table('part', 'y', features := ['c'])",
        "WITH part AS (FROM t WHERE g = {k} AND g > 0) FROM tree_confusion('m', 'part')",
        "WITH m AS (FROM models WHERE version = {k}) FROM tree_evaluate('m', 't')",
        "WITH m AS (FROM models WHERE version = {k}) FROM tree_rules('m')",
        "WITH m AS (FROM models WHERE version = {k}) FROM tree_importance('m')",
        "WITH m AS (FROM train_tree('t', 'y', max_depth := {k})) SELECT count_if(predict('m', t) = y) FROM t",
        """WITH s AS (FROM train_stream_tree('t', 'y', max_depth := {k}, exclude := ['i']))
        FROM update_stream_tree('s', 't')""",
    ],
)
def test_table_functions_run_for_each_outer_row(database, query):
    actual = fetch_rows(database, f"FROM range(3) r(k), LATERAL ({query.format(k='k')})")
    expected = [(k, *row) for k in range(3) for row in fetch_rows(database, query.format(k=k))]
    assert sorted(actual, key=repr) == sorted(expected, key=repr)


def test_table_function_takes_more_outer_rows_than_a_chunk(database):
    query = """SELECT k, result.* FROM range(2100) r(k),
        LATERAL (WITH part AS (FROM t WHERE i = k) FROM tree_confusion('m', 'part')) result ORDER BY k"""
    expected = fetch_rows(database, "SELECT i, y, predict('m', t), 1 FROM t WHERE i < 2100 ORDER BY i")
    assert fetch_rows(database, query) == expected


@pytest.mark.parametrize("any_connection", ["connection"], indirect=True)  # the paths share the code that polls
def test_training_takes_more_outer_rows_than_a_chunk(database):
    query = """SELECT k, row_count, class_counts['b'] FROM range(2050) r(k), LATERAL (
        WITH part AS (FROM t WHERE i BETWEEN k AND k + 2 + k % 5) FROM train_tree('part', 'y', features := ['g'])
    ) WHERE depth = 0 ORDER BY k"""
    recount = """SELECT k, count(*), sum((y = 'b')::INT) FROM range(2050) r(k), t
        WHERE i BETWEEN k AND k + 2 + k % 5 GROUP BY k ORDER BY k"""
    assert [(k, count, b or 0) for k, count, b in fetch_rows(database, query)] == fetch_rows(database, recount)


def test_calls_with_equal_options_do_not_share_a_job(database):
    count = "(SELECT max(row_count) FROM train_tree('{}', 'y'))"
    query = f"WITH u AS (FROM t LIMIT 9) SELECT unnest([{', '.join(map(count.format, 'tut'))}])"
    assert fetch_column(database, query) == [ROW_COUNT, 9, ROW_COUNT]


def test_filter_on_a_result_selects_its_rows(database):
    call = "train_tree('t', 'y', prune := 'none')"
    query = "SELECT node_id, condition FROM {} WHERE is_leaf AND node_id % 3 = 0 ORDER BY node_id"
    database.execute(f"CREATE TABLE nodes AS FROM {call}")
    assert fetch_rows(database, query.format(call)) == fetch_rows(database, query.format("nodes"))


def test_cached_model_follows_the_content_of_its_table(database, appended_node_counts):
    query = "SELECT tree_text('m')"
    original = fetch_value(database, query)
    appended_node_counts.clear()
    assert fetch_value(database, query) == original
    assert not appended_node_counts
    database.execute("BEGIN; UPDATE m SET threshold = threshold + 1, condition = condition || ' '")
    assert fetch_value(database, query) != original
    database.execute("ROLLBACK")
    assert fetch_value(database, query) == original


def test_model_cache_evicts_the_least_recently_used(database, monkeypatch):
    query = "WITH m AS (FROM models WHERE version = {}) SELECT tree_text('m')"
    fetch_value(database, query.format(2))
    [largest] = model_cache._models.values()
    monkeypatch.setattr(model_cache, "MAX_CACHE_BYTES", largest.byte_count)
    fetch_value(database, query.format(0))
    assert [loaded.signature.nodes.node_count for loaded in model_cache._models.values()] == [3]


def test_stream_reads_a_union_in_row_order(any_connection):
    any_connection.execute(
        """SET threads = 4;
        CREATE TABLE t AS SELECT (hash(i) % 100)::INT AS x, x > i // 6000 AS y FROM range(600000) r(i);
        CREATE TABLE a AS FROM t LIMIT 300000; CREATE TABLE b AS FROM t OFFSET 300000;
        CREATE VIEW u AS FROM a UNION ALL FROM b"""
    )
    query = "FROM train_stream_tree('{}', 'y')"
    assert fetch_rows(any_connection, query.format("u")) == fetch_rows(any_connection, query.format("t"))
    any_connection.execute("RESET threads")
