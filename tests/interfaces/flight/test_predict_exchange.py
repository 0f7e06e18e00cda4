"""The scoring exchanges return the same results as SQL's predict, predict_proba and predict_explain."""

import decimal

import lightgbm
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyarrow import flight

from duckdb_tree.inspection.explanation import Explainer
from duckdb_tree.interfaces.sql import model_cache
from tests.interfaces.flight.clients import DATASET_QUERY, PlainClient, wait_until

PREDICT_QUERY = "SELECT predict('m', t) AS prediction FROM t"
COLUMN_BY_FUNCTION = {"predict": "prediction", "predict_proba": "probability", "predict_explain": "explanation"}


@pytest.fixture
def table(client):
    client.execute_sql(f"CREATE TABLE t AS {DATASET_QUERY}; CREATE TABLE m AS FROM train_tree('t', 'y')")
    return client.fetch_table("FROM t")


def score_in_sql(client, function, *labels, source="t"):
    arguments = "".join(f", '{label}'" for label in labels)
    return client.fetch_table(f"SELECT {function}('m', t{arguments}) AS {COLUMN_BY_FUNCTION[function]} FROM {source} t")


@pytest.mark.parametrize("function", COLUMN_BY_FUNCTION)
def test_each_batch_gets_a_response_before_the_next_is_sent(client, table, function):
    expected = score_in_sql(client, function).to_pylist()
    writer, reader = client.open_exchange(function, "m")
    with writer:
        writer.begin(table.schema)
        for offset, row_count in (5, 1), (0, 0), (3, 200):
            batch = table.to_batches()[0].slice(offset, row_count)
            writer.write_with_metadata(batch, b"request %d" % offset)
            response = reader.read_chunk()
            assert response.data.to_pylist() == expected[offset : offset + row_count]
            assert response.app_metadata == b"request %d" % offset
            client.execute_sql("DROP TABLE IF EXISTS m")  # the exchange has its own copy of the model


def test_exchanges_and_queries_share_the_model_cache(client, table):
    client.start_session()
    client.execute_sql("CREATE TEMP MACRO hash(value) AS 0::UBIGINT")  # it must not choose other clients' cache key
    model_cache._models.clear()
    client.predict_table("m", table)
    client.execute_sql(PREDICT_QUERY)
    client.execute_sql(f"DROP MACRO hash; {PREDICT_QUERY}")
    assert len(model_cache._models) == 1


@pytest.mark.parametrize(
    "target",
    [
        "y::TINYINT",
        "y::VARCHAR",
        "y::VARCHAR::ENUM('true', 'false')",
        "DATE '2024-01-01' + y::INTEGER",
        "TIMESTAMPTZ '2024-01-01 10:00+02' + to_hours(y::INTEGER)",
        "(y::INTEGER / 4)::DECIMAL(5, 2)",
        "y::HUGEINT",
        "md5(y::VARCHAR)::UUID",
        "'always'",
    ],
)
def test_label_type_matches_sql(client, target):
    client.execute_sql(f"CREATE TABLE t AS SELECT x, c, {target} AS label FROM ({DATASET_QUERY})")
    client.execute_sql("CREATE TABLE m AS FROM train_tree('t', 'label', task := 'classification')")
    assert client.predict_table("m", client.fetch_table("FROM t")) == client.fetch_table(PREDICT_QUERY)


TARGETS = {
    "binary": "(y <> (id % 7 = 0))::INT",
    "multiclass": "(x * 7 + id // 40) % 3",
    "regression": "(x + id / 7)::FLOAT",
}


@pytest.mark.parametrize(
    ("training_call", "task"),
    [
        ("train_tree('t', 'y')", "multiclass"),
        ("train_tree('t', 'y')", "regression"),
        ("train_forest('t', 'y', trees := 5)", "multiclass"),
        ("train_forest('t', 'y', trees := 5)", "regression"),
        *(("train_boosted_trees('t', 'y', trees := 5)", task) for task in TARGETS),
        ("train_boosted_trees('t', 'y', trees := 5, loss := 'poisson')", "regression"),
        ("train_nbtree('t', 'y')", "binary"),
        ("train_stream_tree('t', 'y', check_every := 30)", "binary"),
    ],
)
def test_every_kind_of_model_matches_sql(client, training_call, task):
    client.execute_sql(f"CREATE TABLE t AS SELECT nullif(x, 3) AS x, c, {TARGETS[task]} AS y FROM ({DATASET_QUERY})")
    client.execute_sql(f"CREATE TABLE m AS FROM {training_call}")
    assert_exchanges_match_sql(client, task, "t")


def test_model_with_exposure_matches_sql(client):
    columns = f"x, c, 1 + x % 3 AS years, {TARGETS['regression']} AS y"
    client.execute_sql(f"CREATE TABLE t AS SELECT {columns} FROM ({DATASET_QUERY})")
    call = "train_boosted_trees('t', 'y', trees := 5, loss := 'poisson', exposure := 'years')"
    client.execute_sql(f"CREATE TABLE m AS FROM {call}")
    assert_exchanges_match_sql(client, "regression", "t")


@pytest.mark.parametrize(
    ("training_call", "task"),
    [
        ("train_tree('train', 'y', group_by := 'c')", "multiclass"),
        ("train_forest('train', 'y', group_by := 'c', trees := 3)", "regression"),
        ("train_boosted_trees('train', 'y', group_by := 'c', trees := 3)", "multiclass"),
    ],
)
def test_grouped_model_matches_sql(client, training_call, task):
    """The group c0 lacks a class, NULL is a group, and the group 'unseen' has no model."""
    group = "if(id < 9, 'unseen', nullif(c, 'c2'))::ENUM('unseen', 'c1', 'c0')"
    client.execute_sql(f"CREATE TABLE t AS SELECT x, {group} AS c, {TARGETS[task]} AS y FROM ({DATASET_QUERY})")
    client.execute_sql("CREATE TABLE train AS FROM t WHERE c IS NULL OR c = 'c1' OR (c = 'c0' AND y > 0)")
    client.execute_sql(f"CREATE TABLE m AS FROM {training_call}")
    for source in "t", "(FROM t LIMIT 1)", "(FROM t LIMIT 1 OFFSET 10)":
        assert_exchanges_match_sql(client, task, source)
    assert client.predict_table("m", client.fetch_table("FROM t"))["prediction"].null_count == 9


@pytest.mark.parametrize(("objective", "task"), [("binary", "binary"), ("cross_entropy", "regression")])
def test_imported_model_matches_sql(start_server, tmp_path, objective, task):
    with PlainClient(start_server(data_directory=tmp_path).uri) as client:
        client.execute_sql(f"CREATE TABLE t AS SELECT id, x, y::INT AS y FROM ({DATASET_QUERY})")
        rows = client.fetch_table("FROM t").to_pandas()
        parameters = {"objective": objective, "verbose": -1, "num_threads": 1}
        lightgbm.train(parameters, lightgbm.Dataset(rows[["id", "x"]], rows["y"]), 3).save_model(tmp_path / "m.txt")
        client.execute_sql(f"CREATE TABLE m AS FROM import_model('{tmp_path}/m.txt')")
        assert_exchanges_match_sql(client, task, "t")


def assert_exchanges_match_sql(client, task, source):
    table = client.fetch_table(f"FROM {source}")
    paths = [["predict"], ["predict_explain"]]
    if task != "regression":
        paths += [["predict_proba"], ["predict_proba", "1"], ["predict_explain", "0"]]
    for function, *labels in paths:
        actual = client.exchange_table(table, function, "m", *labels)
        assert actual == score_in_sql(client, function, *labels, source=source), (function, labels)


@pytest.mark.parametrize("function", COLUMN_BY_FUNCTION)
def test_feature_that_gains_or_loses_a_time_zone_is_rejected_outside_utc(client, function):
    client.start_session()
    rows_query = "SELECT TIMESTAMP '2024-01-01' + to_hours(range) AS seen, range > 49 AS y FROM range(100)"
    client.execute_sql(f"SET TimeZone = 'UTC'; CREATE TABLE naive AS {rows_query}")
    client.execute_sql("CREATE TABLE zoned AS SELECT seen::TIMESTAMPTZ AS seen, y FROM naive")
    for source, other_source, problem in ("naive", "zoned", "has a time zone"), ("zoned", "naive", "has no time zone"):
        client.execute_sql(f"SET TimeZone = 'UTC'; CREATE OR REPLACE TABLE m AS FROM train_tree('{source}', 'y')")
        expected = score_in_sql(client, function, source=source)
        other_rows = client.fetch_table(f"FROM {other_source}")
        assert client.exchange_table(other_rows, function, "m") == expected
        client.execute_sql("SET TimeZone = 'Asia/Tokyo'")
        assert client.exchange_table(client.fetch_table(f"FROM {source}"), function, "m") == expected
        with pytest.raises(flight.FlightServerError, match=f"{function}: column 'seen' {problem} here"):
            client.exchange_table(other_rows, function, "m")


# For each Arrow layout, a column of the dataset and its conversion to that layout.
LAYOUTS = {
    "large_string": ("c", lambda values: values.cast(pa.large_string())),
    "string_view": ("c", lambda values: values.cast(pa.string_view())),
    "dictionary": ("c", pc.dictionary_encode),
    "dictionary with a null": ("c", lambda values: pc.dictionary_encode(values, null_encoding="encode")),
    "dictionary of views": ("c", lambda values: pc.dictionary_encode(values.cast(pa.string_view()))),
    "dictionary of numbers": ("x", pc.dictionary_encode),
    "run-end encoded": ("c", pc.run_end_encode),
    "uint8": ("x", lambda values: values.cast(pa.uint8())),
    "float16": ("x", lambda values: values.cast(pa.float32()).cast(pa.float16())),
    "decimal32": ("x", lambda values: values.cast(pa.decimal128(25, 2)).cast(pa.decimal32(5, 2))),
    "decimal256": ("x", lambda values: values.cast(pa.decimal256(60, 2))),
    "unused": ("id", lambda values: pa.repeat([decimal.Decimal(10**50)], len(values))),
}


def test_every_arrow_layout_is_supported(client):
    query_with_nulls = f"SELECT id, nullif(x, 0) AS x, nullif(c, 'c2') AS c, y FROM ({DATASET_QUERY})"
    client.execute_sql(f"CREATE TABLE t AS {query_with_nulls}; CREATE TABLE m AS FROM train_tree('t', 'y')")
    table = client.fetch_table("FROM t")
    assert client.execute_sql("SELECT DISTINCT feature FROM m WHERE depth > 0 ORDER BY 1") == [("c",), ("x",)]
    for layout, (name, convert_array) in LAYOUTS.items():
        values = table[name].combine_chunks()
        column = pa.chunked_array([convert_array(values[:100]), convert_array(values[100:])])  # different dictionaries
        converted_table = table.drop_columns(name).append_column(name.upper(), column)
        assert client.predict_table("m", converted_table)["prediction"] == table["y"], layout


@pytest.mark.parametrize(
    ("model", "modify_table", "message"),
    [
        ("missing", lambda table: table, "missing does not exist"),
        ("t", lambda table: table, "predict: the model is not a node table"),
        ("m; DROP TABLE t", lambda table: table, "does not exist"),
        ("m", lambda table: table.rename_columns({"x": "xx"}), "predict: the row has no column 'x'.*rename 'xx'"),
        ("m", lambda table: table.set_column(1, "x", table["c"]), "predict: column 'x' is text here"),
        (
            "m",
            lambda table: table[:1].set_column(2, "c", pa.DictionaryArray.from_arrays([7], ["c1"], safe=False)),
            "out of bounds",
        ),
    ],
)
def test_invalid_input_is_rejected(client, table, model, modify_table, message):
    with pytest.raises(flight.FlightServerError, match=message):
        client.predict_table(model, modify_table(table))


@pytest.mark.parametrize("function", ["predict_proba", "predict_explain"])
def test_invalid_label_is_rejected(client, table, function):
    with pytest.raises(flight.FlightServerError, match=f"{function}: the model has no class 'maybe'"):
        client.exchange_table(table, function, "m", "maybe")
    client.execute_sql("CREATE OR REPLACE TABLE m AS FROM train_tree('t', 'x', task := 'regression')")
    with pytest.raises(flight.FlightServerError, match=f"{function}: a regression model has no class"):
        client.exchange_table(table, function, "m", "1")


def test_cancelling_an_exchange_interrupts_its_batch(server, client, table, monkeypatch):
    contexts = []

    def explain_until_cancelled(self, chunk, label, method, top_k, context):
        contexts.append(context)
        wait_until(lambda: context.is_cancelled)
        context.raise_if_cancelled()

    monkeypatch.setattr(Explainer, "explain_chunk", explain_until_cancelled)
    writer, reader = client.open_exchange("predict_explain", "m")
    writer.begin(table.schema)
    writer.write_table(table)
    wait_until(lambda: contexts)
    reader.cancel()
    wait_until(lambda: not server._auth._calls)
    assert contexts[0].is_cancelled


def test_unknown_exchange_path_is_rejected(client):
    for path in ["score", "m"], ["predict", "m", "label"], ["predict_proba"], ["predict_explain", "m", "a", "b"]:
        with pytest.raises(flight.FlightServerError, match=r"use \['predict', model\]"):
            client.open_exchange(*path)[1].read_all()


def test_a_decimal_of_more_than_38_digits_is_scored_as_a_double(client):
    client.execute_sql("CREATE TABLE t AS SELECT i / 10 AS x, i > 50 AS y FROM range(100) r(i)")
    client.execute_sql("CREATE TABLE wide_model AS FROM train_tree('t', 'y', algorithm := 'bitmap')")
    rows = pa.table({"x": pa.array(["1.5", "9.5", "1e45"]).cast(pa.decimal256(60, 2))})
    assert client.predict_table("wide_model", rows)["prediction"].to_pylist() == [False, True, True]
