"""Invariants of every kind of model: on random tables of all column types, and on the stored models in fixtures/."""

import contextlib
import math
import re
from collections import Counter
from dataclasses import replace

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duckdb_tree.interfaces.cli.main import main
from duckdb_tree.interfaces.flight.database import Database
from duckdb_tree.interfaces.flight.limits import ServerLimits
from duckdb_tree.interfaces.flight.server import Server
from duckdb_tree.runtime import allocator
from tests.interfaces.flight.clients import TOKEN, PlainClient
from tests.support.exports import fetch_svg
from tests.support.model_kinds import (
    ALL_KINDS,
    FIXTURE_DIRECTORY,
    TRAINED_KINDS,
    create_model,
    create_source,
    get_first_format,
)
from tests.support.reference import get_path_conditions
from tests.support.sql import (
    assert_query_error,
    drop_info,
    fetch_column,
    fetch_info,
    fetch_nodes,
    fetch_rows,
    fetch_value,
)
from tests.support.tables import create_mixed_table, generate_tables

FORMAT_1_KINDS = ["bitmap", "regression", "forest", "nbtree", "stream"]
few_examples = settings(max_examples=max(settings().max_examples // 8, 1))


def has_learned_features(nodes):
    """Their names are not plain SQL, and training gives each row the score of other rows."""
    return any(node.get("lookups") for node in nodes)


def assert_predictions_agree(connection, path):
    """Compare the scalar functions on the model `m` with each other, and with a shuffled copy in the file `path`."""
    info = fetch_info(connection)
    connection.execute(f"COPY (FROM m ORDER BY hash(node_id, tree_id)) TO '{path}'")
    label = f"'{info['classes'][0]}'" if info["classes"] else "NULL"
    expression, output_expression = fetch_rows(connection, f"SELECT tree_sql('m'), tree_sql('m', {label})")[0]
    query = f"""SELECT predict('m', r), predict('{path}', r), {expression}, {output_expression},
        {"predict_proba('m', r)" if info["classes"] else "NULL"},
        predict_explain('m', r), predict_explain('m', r, {label}, 'path') FROM r"""
    for prediction, read_back, exported, exported_output, probabilities, *explanations in fetch_rows(connection, query):
        assert prediction == read_back == exported
        if prediction is None:
            assert "group_by" in info
            assert [exported_output, probabilities, *explanations] == [None] * 4
            continue
        if probabilities:
            assert sum(probabilities.values()) == pytest.approx(1)
            assert probabilities[explanations[0]["label"]] == pytest.approx(max(probabilities.values()))
            assert explanations[0]["label"] == str(prediction).lower()
            assert exported_output == pytest.approx(probabilities.get(info["classes"][0], 0), rel=1e-12)
        assert_explanations_add_up(list(filter(None, explanations)), probabilities or {None: prediction}, info)


def assert_explanations_add_up(explanations, output_by_label, info):
    sums = [item["baseline"] + sum(item["contributions"].values()) for item in explanations]
    outputs = [output_by_label[item["label"]] for item in explanations]
    if info.get("link") == "softmax":
        assert math.exp(sums[1] - sums[0]) == pytest.approx(outputs[1] / outputs[0])
    else:
        inverse_links = {"log": math.exp, "logit": lambda score: 1 / (1 + math.exp(-score))}
        assert list(map(inverse_links.get(info.get("link"), float), sums)) == pytest.approx(outputs)
    for item in explanations:
        magnitudes = list(map(abs, item["contributions"].values()))
        assert magnitudes == sorted(magnitudes, reverse=True)


def assert_reports_agree(connection):
    """Compare the reports on the model `m` with its node table, and with SQL over the predictions for `r`."""
    nodes, info = fetch_nodes(connection), fetch_info(connection)
    group_key, row_key = ("group_key", "region") if "group_by" in info else ("NULL::TEXT", "NULL::TEXT")
    metric, term = ("accuracy", "(p = y)::INT") if info["classes"] else ("mae", "abs(p - y)")
    recount = f"""SELECT {row_key}, avg({term}) FROM (SELECT *, predict('m', r) AS p FROM r)
        WHERE p NOT NULL GROUP BY 1"""
    metrics_query = f"SELECT {group_key}, {metric} FROM tree_evaluate('m', 'r')"
    if info["kind"] == "isolation_forest":
        assert_query_error(connection, metrics_query, "has no target")
    else:
        assert dict(fetch_rows(connection, metrics_query)) == pytest.approx(dict(fetch_rows(connection, recount)))

    importance_query = f"SELECT sum(importance), min(importance) FROM tree_importance('m') GROUP BY {group_key}"
    for total, minimum in fetch_rows(connection, importance_query):
        assert total in (0, pytest.approx(1))
        assert minimum >= 0

    tree_id = nodes[-1]["tree_id"]
    tree = [node for node in nodes if node["tree_id"] == tree_id]
    rules = fetch_rows(connection, f"SELECT {group_key}, node_id, rule FROM tree_rules('m', tree_id := {tree_id})")
    leaves = [(node.get("group_key"), node["node_id"]) for node in tree if node["is_leaf"]]
    assert Counter(rule[:2] for rule in rules) == Counter(leaves)
    for key in set() if has_learned_features(nodes) else {key for key, _ in leaves}:
        match_count = " + ".join(f"(({rule}) IS TRUE)::INT" for rule_key, _, rule in rules if rule_key == key)
        assert fetch_column(connection, f"SELECT DISTINCT {match_count} FROM r") == [1]
    text = fetch_value(connection, f"SELECT tree_text('m', {tree_id})")
    assert len(re.findall("[├└]─ ", text)) == sum(node["depth"] > 0 for node in tree)
    max_depth = max(node["depth"] for node in tree)
    assert len(fetch_svg(connection, f", {tree_id}, {max_depth}").findall(".//{*}g")) == len(tree)


@pytest.mark.parametrize("kind", ALL_KINDS)
@few_examples
@given(table=generate_tables(max_rows=120))
def test_every_function_agrees_with_the_node_table(connection, tmp_path, kind, table):
    table.create_table(connection)
    nodes = create_model(connection, kind, tmp_path)
    assert "BLOB" not in str(connection.sql("FROM m").types)
    # A forest counts bootstrap draws, a stream tree the rows since a node was created, and XGBoost nothing.
    if kind not in ("forest", "grouped", "stream", "xgboost") and not has_learned_features(nodes):
        tree = [node for node in nodes if node["tree_id"] == nodes[-1]["tree_id"]]
        recounts = ", ".join(f"count(*) FILTER ({path})" for path in get_path_conditions(tree).values())
        assert fetch_rows(connection, f"SELECT {recounts} FROM r") == [tuple(node["row_count"] for node in tree)]
    if kind in TRAINED_KINDS and kind != "stream":
        connection.execute("CREATE OR REPLACE TABLE t AS FROM t ORDER BY hash(rowid)")
        assert Counter(map(repr, create_model(connection, kind, tmp_path))) == Counter(map(repr, nodes))

    replace(table, seed=table.seed + 1, missing_rate=0.1).create_table(connection)
    assert_predictions_agree(connection, tmp_path / "m.parquet")
    assert_reports_agree(connection)


@pytest.mark.parametrize("kind", ["regression", "boosted_log", "boosted_logit"])
@few_examples
@given(table=generate_tables(max_rows=120), direction=st.sampled_from([1, -1]))
def test_a_monotone_output_follows_its_feature(connection, tmp_path, kind, table, direction):
    table.create_table(connection)
    create_model(connection, kind, tmp_path, f", monotone := MAP {{'level': {direction}}}")
    classes = fetch_info(connection)["classes"]
    output = f"predict_proba('m', probes, '{classes[-1]}')" if classes else "predict('m', probes)"
    query = f"""WITH probes AS (SELECT * REPLACE (step AS level) FROM r, range(-2, 6) steps(step))
        SELECT list({direction} * {output} ORDER BY level), COLUMNS('^(x.|region)$') FROM probes GROUP BY ALL"""
    for outputs, *_ in fetch_rows(connection, query):
        assert outputs == sorted(outputs)


@pytest.mark.parametrize(
    "kind", ["sprint", "regression", "lookahead", "monotone", "forest", "boosted_softmax", "isolation"]
)
@few_examples
@given(table=generate_tables(max_rows=60))
def test_each_group_gets_the_model_of_its_rows_alone(connection, tmp_path, kind, table):
    """The group column has a random type too."""
    replace(table, types=[*table.types, table.types[0]]).create_table(connection, "all_rows")
    connection.execute(f"ALTER TABLE all_rows RENAME x{len(table.types)} TO g")
    connection.execute("UPDATE all_rows SET g = NULL WHERE g::VARCHAR = 'nan' AND typeof(g) IN ('FLOAT', 'DOUBLE')")
    connection.execute("CREATE OR REPLACE TABLE t AS FROM all_rows")
    create_model(connection, kind, tmp_path, ", group_by := 'g'")
    connection.execute("CREATE OR REPLACE TABLE grouped AS FROM m ORDER BY hash(node_id)")
    expression = fetch_value(connection, "SELECT tree_sql('m')")
    scores = f"predict('m', r) AS stored, predict('grouped', r) AS shuffled, {expression} AS exported"
    connection.execute(f"CREATE OR REPLACE TABLE scores AS SELECT g, {scores} FROM r")
    first_rows = fetch_column(connection, "SELECT min(rowid) FROM all_rows GROUP BY g ORDER BY ALL")
    assert fetch_value(connection, "SELECT count(DISTINCT [group_key]) FROM m") == len(first_rows)
    for row in first_rows[:2]:
        is_selected = f"IS NOT DISTINCT FROM (SELECT g FROM all_rows WHERE rowid = {row})"
        connection.execute(f"CREATE OR REPLACE TABLE t AS SELECT * EXCLUDE (g) FROM all_rows WHERE g {is_selected}")
        nodes = fetch_nodes(connection, f"(SELECT * EXCLUDE (group_key) FROM grouped WHERE group_key {is_selected})")
        assert drop_info(nodes) == drop_info(create_model(connection, kind, tmp_path))
        actual = fetch_rows(connection, f"SELECT * EXCLUDE (g) FROM scores WHERE g {is_selected} ORDER BY rowid")
        assert actual == fetch_rows(connection, "SELECT p, p, p FROM (SELECT predict('m', r) AS p FROM r)")


@pytest.mark.parametrize("kind", TRAINED_KINDS)
def test_threads_and_spilling_do_not_change_the_model(connection, tmp_path, monkeypatch, kind):
    create_mixed_table(connection, 40_000)
    connection.execute(f"SET threads = 1; SET temp_directory = '{tmp_path}'")
    expected = Counter(map(repr, create_model(connection, kind, tmp_path)))
    connection.execute("SET threads = 3")
    monkeypatch.setattr(allocator, "_SEQUENTIAL_FRACTION", 0)
    options = "" if kind in ("stream", "isolation") else ", memory_limit := '16MB'"
    assert Counter(map(repr, create_model(connection, kind, tmp_path, options))) == expected


@pytest.mark.parametrize("kind", TRAINED_KINDS)
def test_training_and_prediction_take_uncommitted_rows_that_depend_on_an_outer_row(connection, kind):
    connection.execute("BEGIN")
    create_mixed_table(connection, 200)
    create_source(connection, kind)
    query = f"""WITH part AS (FROM r WHERE small % 2 = $k), m AS (FROM {TRAINED_KINDS[kind].format_call("part")})
        SELECT list(predict('m', part) ORDER BY amount) FROM part"""
    expected = [fetch_value(connection, query.replace("$k", k)) for k in "01"]
    assert fetch_column(connection, f"SELECT ({query.replace('$k', 'k')}) FROM range(2) ks(k) ORDER BY k") == expected
    connection.execute("ROLLBACK")


def load_fixture(connection, kind, version=None):
    """Create the model `m` and the rows `t`. Return the stored probabilities or values for those rows."""
    version = version or get_first_format(kind)
    connection.execute(f"CREATE OR REPLACE TABLE m AS FROM '{FIXTURE_DIRECTORY}/format-{version}-{kind}.parquet'")
    connection.execute(f"CREATE OR REPLACE TABLE t AS FROM '{FIXTURE_DIRECTORY}/format-{version}-scores.parquet'")
    expected = fetch_column(connection, f"SELECT {kind} FROM t")
    assert len(expected) == 60
    return expected


@pytest.mark.parametrize(
    ("version", "kind"),
    [*((1, kind) for kind in FORMAT_1_KINDS), *((get_first_format(kind), kind) for kind in ALL_KINDS)],
)
def test_a_stored_model_keeps_its_predictions(any_connection, version, kind):
    """The fixtures are never regenerated: they stand for the files that users have."""
    expected = load_fixture(any_connection, kind, version)
    function = "predict_proba" if isinstance(expected[0], dict) else "predict"
    assert fetch_info(any_connection)["format_version"] == version
    actual = fetch_column(any_connection, f"SELECT {function}('m', t) FROM t")
    assert actual == [pytest.approx(item, rel=1e-12) for item in expected]


def test_a_stored_stream_tree_resumes(connection):
    load_fixture(connection, "stream")
    query = "SELECT row_count FROM {} WHERE depth = 0"
    resumed_count = fetch_value(connection, query.format("update_stream_tree('m', 't')"))
    assert resumed_count == fetch_value(connection, query.format("m")) + 60


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_every_function_works_through_python_udfs(udf_connection, tmp_path, kind):
    load_fixture(udf_connection, kind)
    create_mixed_table(udf_connection, 50)
    create_source(udf_connection, kind)
    assert_predictions_agree(udf_connection, tmp_path / "m.parquet")
    assert_reports_agree(udf_connection)


@pytest.fixture(scope="module")
def flight_client():
    with contextlib.closing(Database()) as database:
        server = Server(database, "grpc://127.0.0.1:0", TOKEN, ServerLimits())
        with PlainClient(f"grpc://127.0.0.1:{server.port}") as client:
            yield client
        server.stop_serving()


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_the_command_line_and_flight_predict_as_sql_does(connection, flight_client, tmp_path, kind):
    load_fixture(connection, kind)
    expected = fetch_rows(connection, "SELECT predict('m', t), predict_explain('m', t).baseline FROM t")

    paths = [f"{FIXTURE_DIRECTORY}/format-{get_first_format(kind)}-{name}.parquet" for name in (kind, "scores")]
    assert main(["predict", *paths, "--explain", "--output", output_path := f"{tmp_path}/output.parquet"]) == 0
    assert fetch_rows(connection, f"SELECT prediction, explanation.baseline FROM '{output_path}'") == expected

    flight_client.upload_table(connection.sql("FROM m").to_arrow_table(), kind)
    rows = connection.sql("FROM t").to_arrow_table()
    predictions = flight_client.exchange_table(rows, "predict", kind)["prediction"]
    baselines = flight_client.exchange_table(rows, "predict_explain", kind).flatten()["explanation.baseline"]
    assert list(zip(predictions.to_pylist(), baselines.to_pylist(), strict=True)) == expected


@pytest.mark.parametrize("kind", ALL_KINDS)
@few_examples
@given(data=st.data())
def test_an_edited_model_predicts_or_is_rejected(connection, kind, data):
    load_fixture(connection, kind)
    name = data.draw(st.sampled_from(connection.sql("FROM m").columns))
    rows = st.integers(0, fetch_value(connection, "SELECT count(*) FROM m"))  # the last matches no row: a NULL value
    value = f'SELECT "{name}" FROM m WHERE rowid = {data.draw(rows)}'
    connection.execute(f'UPDATE m SET "{name}" = ({value}) WHERE rowid = {data.draw(rows)}')
    query = "SELECT count(predict('m', t)), len(tree_text('m') || tree_sql('m')) > 0 FROM t"
    try:
        assert fetch_rows(connection, query) == [(60, True)]
    except duckdb.Error:
        assert_query_error(connection, query, "the model")
