"""do_exchange on the path ['learn', model] is equivalent to predict followed by update_stream_tree in SQL."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyarrow import flight

from tests.interfaces.flight.clients import DATASET_QUERY, PlainClient

INITIAL_MODEL = "WITH first AS (FROM t LIMIT 10) FROM train_stream_tree('first', 'y', check_every := 30)"


@pytest.fixture
def batches(client):
    client.execute_sql(f"CREATE TABLE t AS SELECT x, c, y FROM ({DATASET_QUERY}); CREATE TABLE m AS {INITIAL_MODEL}")
    return client.fetch_table("FROM t OFFSET 10").combine_chunks().to_batches(100)


def learn_batches(client, model, batches):
    writer, reader = client.open_exchange("learn", model)
    with writer:
        writer.begin(batches[0].schema)
        for batch in batches:
            writer.write_batch(batch)
        writer.done_writing()
        return reader.read_all()


def fetch_node_texts(client, model):
    return client.execute_sql(f"SELECT nodes::VARCHAR FROM {model} nodes ORDER BY node_id")


def count_learned_rows(client, model="m"):
    return client.execute_sql(f"SELECT max(row_count) FROM {model}")[0][0]


def test_each_batch_is_predicted_then_learned_then_acknowledged(client, batches):
    writer, reader = client.open_exchange("learn", "m")
    with writer:
        writer.begin(batches[0].schema)
        row_count = 10
        error_counts = []
        for batch in batches[0], batches[0][:0], *batches[1:]:
            expected = client.predict_table("m", pa.Table.from_batches([batch]))["prediction"].to_pylist()
            metadata = b"from %d" % row_count
            writer.write_with_metadata(batch, metadata)
            response = reader.read_chunk()
            assert (response.data["prediction"].to_pylist(), response.app_metadata) == (expected, metadata)
            row_count += len(batch)
            assert count_learned_rows(client) == row_count
            error_counts.append(pc.not_equal(response.data["prediction"], batch["y"]).true_count)
    assert error_counts[0] > error_counts[-1]
    assert fetch_node_texts(client, "m") == fetch_node_texts(client, "train_stream_tree('t', 'y', check_every := 30)")


@pytest.mark.parametrize(
    ("modify_batch", "message"),
    [
        (lambda batch: batch.drop_columns("y"), "no column 'y'"),
        (lambda batch: batch.drop_columns("x"), "no column 'x'"),
        (lambda batch: batch.set_column(0, "x", batch["c"]), "column 'x' is text here"),
    ],
)
def test_invalid_batch_leaves_the_model_unchanged(client, batches, modify_batch, message):
    learn_batches(client, "m", batches[:1])
    expected = fetch_node_texts(client, "m")
    with pytest.raises(flight.FlightServerError, match=message):
        learn_batches(client, "m", [modify_batch(batches[1])])
    assert fetch_node_texts(client, "m") == expected
    assert len(learn_batches(client, "m", batches[1:])) == 190


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("missing", "learn: there is no table 'missing'"),
        ("v", "no table 'v'"),
        ("cart", "create one with train_stream"),
    ],
)
def test_model_must_be_a_stream_tree_table(client, batches, model, message):
    client.execute_sql("CREATE VIEW v AS FROM m; CREATE TABLE cart AS FROM train_tree('t', 'y')")
    with pytest.raises(flight.FlightServerError, match=message):
        learn_batches(client, model, batches[:1])


def test_model_name_resolves_to_the_same_table_for_read_and_write(client, batches):
    quoted_name = '''s."it's ""a.b"""'''
    client.start_session()
    client.execute_sql(f"CREATE TEMP TABLE m AS FROM m; CREATE SCHEMA s; CREATE TABLE {quoted_name} AS FROM m")
    learn_batches(client, "M", batches[:1])
    learn_batches(client, quoted_name, batches[:2])
    assert [count_learned_rows(client, name) for name in ("memory.main.m", "temp.m", quoted_name)] == [10, 110, 210]


def test_concurrent_clients_lose_no_batch(server, client, batches):
    def run_client(_):
        with PlainClient(server.uri) as thread_client:
            return len(learn_batches(thread_client, "m", batches))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run_client, range(3))) == [290] * 3
    assert count_learned_rows(client) == 10 + 3 * 290


def test_read_only_server_rejects_learning(start_server, connection, tmp_path):
    path = tmp_path / "models.duckdb"
    connection.execute(f"CREATE TABLE t AS {DATASET_QUERY}")
    connection.execute(f"ATTACH '{path}' AS file; CREATE TABLE file.m AS {INITIAL_MODEL}; DETACH file")
    with PlainClient(start_server(path=str(path), read_only=True).uri) as client:
        with pytest.raises(flight.FlightServerError, match="read-only"):
            learn_batches(client, "m", connection.sql("FROM t").to_arrow_table().to_batches())
        assert count_learned_rows(client) == 10


def test_model_name_ignores_only_ascii_case(client, batches):
    client.execute_sql("CREATE TABLE Été AS FROM m; CREATE TABLE été AS FROM m")
    learn_batches(client, "éTé", batches[:1])
    assert (count_learned_rows(client, "Été"), count_learned_rows(client, "été")) == (10, 110)
    with pytest.raises(flight.FlightServerError, match="no table 'ÉTÉ'"):
        learn_batches(client, "ÉTÉ", batches)


def test_feature_that_gains_a_time_zone_is_rejected_outside_utc(client):
    client.start_session()
    rows_query = "SELECT TIMESTAMP '2024-01-01' + to_hours(range) AS seen, range > 99 AS y FROM range(900)"
    client.execute_sql(f"CREATE TABLE t AS {rows_query}")
    client.execute_sql("CREATE TABLE m AS FROM train_stream_tree('t', 'y'); SET TimeZone = 'Asia/Tokyo'")
    batches = client.fetch_table("SELECT seen::TIMESTAMPTZ AS seen, y FROM t").to_batches()
    with pytest.raises(flight.FlightServerError, match="'seen' has a time zone here"):
        learn_batches(client, "m", batches)
    assert count_learned_rows(client) == 900
