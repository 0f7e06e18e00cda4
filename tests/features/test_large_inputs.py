"""What a model of free text stores, and its independence of row order, threads and memory."""

from tests.support.sql import fetch_rows, fetch_value
from tests.support.tables import create_raw_table


def test_model_stores_no_rare_or_long_word(connection):
    connection.execute("""CREATE TABLE t AS SELECT (i < 4 OR i % 3 = 0)::DOUBLE * 2.5 AS y,
        CASE WHEN i < 4 THEN 'common zzfour' WHEN i < 14 THEN 'long zz' || repeat('z', 100_000) || ' w' || i
        ELSE 'common w' || i % 3 || ' zzunique' || i END AS note FROM range(600) r(i)""")
    for call in ("train_tree('t', 'y', prune := 'none'", "train_boosted_trees('t', 'y', trees := 5"):
        query = f"SELECT string_agg(m::VARCHAR) FROM {call}, derived_features := true) m"
        stored_text = fetch_value(connection, query)
        assert "w0" in stored_text
        assert "zz" not in stored_text


def test_node_table_is_independent_of_row_order_threads_and_memory(connection):
    create_raw_table(connection)
    connection.execute("CREATE TABLE shuffled AS FROM t ORDER BY hash(i)")
    query = "SELECT * EXCLUDE (info) FROM train_boosted_trees({}, 'y', trees := 5, derived_features := true{})"
    expected = fetch_rows(connection, query.format("'t'", ""))
    connection.execute("SET threads = 1")
    actual = fetch_rows(connection, query.format("'shuffled'", ", memory_limit := '16MB'"))
    connection.execute("RESET threads")
    assert actual == expected
