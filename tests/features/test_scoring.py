"""Scoring raw rows with a model that has derived features."""

import contextlib
import math

import pyarrow as pa
import pytest

from duckdb_tree.interfaces.cli.main import main
from duckdb_tree.interfaces.flight.database import Database
from duckdb_tree.interfaces.flight.limits import ServerLimits
from duckdb_tree.interfaces.flight.server import Server
from tests.interfaces.flight.clients import TOKEN, PlainClient
from tests.support.raw_tables import create_raw_table, train_raw_model
from tests.support.sql import assert_query_error, fetch_column, fetch_info, fetch_nodes, fetch_rows, fetch_value

SOURCES = ["sold_at", "item", "shop_id", "note", "tags", "details", "vector"]


def format_query(columns="*"):
    return f"SELECT predict('m', r) FROM (SELECT {columns} FROM t) AS r"


def compute_feature(connection, entry, info, lookups):
    """Return a feature's value for each row of `t`, from SQL and the stored lookup table alone."""
    transform = info["transforms"][entry["transform"]] if "transform" in entry else {}
    if "score_labels" not in transform:
        expression = f"epoch_us({entry['name']})" if entry["type"].startswith(("DATE", "TIME")) else entry["name"]
        return fetch_column(connection, f"SELECT {expression} FROM t")
    [lookup] = [lookup for lookup in lookups if lookup["transform"] == entry["transform"]]
    rows = fetch_rows(connection, f"SELECT {', '.join(lookup['inputs'])} FROM t")
    is_count = entry["part"] == "count"
    keys = zip(*filter(None, [lookup["keys"], lookup["second_keys"]]), strict=True)
    table = dict(zip(keys, lookup["row_counts"] if is_count else lookup["scores"][entry["part"]], strict=True))
    if transform["kind"] == "key_statistics":
        return [table.get(tuple(map(str, row)), 0) for row in rows]

    def score_list(elements):
        weights = [table[key] for key in {(str(element),) for element in elements} if key in table]
        return len(elements) if is_count else sum(weights) / math.sqrt(len(weights) or 1)

    return [None if elements is None else score_list(elements) for (elements,) in rows]


def takes_branch(node, value):
    if value is None:
        return node["takes_missing"]
    match node["operator"]:
        case "<=" | ">":
            return (value <= node["threshold"]) == (node["operator"] == "<=")
        case "in" | "not in":
            return (str(value).lower() in node["categories"]) == (node["operator"] == "in")
    return node["operator"] == "is not null"


def test_predictions_equal_a_traversal_of_the_node_table(any_raw_connection):
    connection = any_raw_connection
    connection.execute("UPDATE t SET item = 'new' WHERE rowid % 7 = 0; UPDATE t SET shop_id = NULL WHERE rowid % 9 = 0")
    nodes = fetch_nodes(connection)
    info = fetch_info(connection)
    assert {entry["source"] for entry in info["features"] if "source" in entry} >= set(SOURCES) - {"shop_id"}
    assert any(entry.get("sources") == ["item", "shop_id"] for entry in info["features"])
    values = {
        entry["name"]: compute_feature(connection, entry, info, nodes[0]["lookups"]) for entry in info["features"]
    }
    expected = []
    for row in range(300):
        reached = set()
        total = 0
        for node in nodes:
            is_child = (node["tree_id"], node["parent_id"]) in reached
            if node["depth"] == 0 or (is_child and takes_branch(node, values[node["feature"]][row])):
                reached.add((node["tree_id"], node["node_id"]))
                total += node["value"] if node["is_leaf"] else 0
        expected.append(info["baseline"] + total)
    assert fetch_column(connection, format_query()) == pytest.approx(expected)


@pytest.mark.parametrize(
    "columns",
    [
        "* RENAME (note AS NOTE, details AS Details, item AS ITEM)",
        "* EXCLUDE (unused, y), MAP {1: 2} AS further",
        "* REPLACE (shop_id::UTINYINT AS shop_id, tags::BIGINT[] AS tags)",
        "* REPLACE (shop_id::HUGEINT AS shop_id, tags::HUGEINT[] AS tags)",
        "* REPLACE (shop_id::DOUBLE AS shop_id, tags::DOUBLE[] AS tags)",
        "* REPLACE (shop_id::DECIMAL(9, 2) AS shop_id, tags::DECIMAL(9, 2)[2] AS tags)",
        "* REPLACE (item::item_type AS item, note::note_type AS note)",
        "* REPLACE ({'further': [1], 'MADE_ON': details.made_on::TIMESTAMP, 'size': details.size::DOUBLE} AS details)",
        "* REPLACE (vector::DOUBLE[] AS vector)",
        "* REPLACE (vector::INT[2] AS vector)",
    ],
)
def test_other_forms_of_a_column_score_the_same(any_raw_connection, columns):
    for name in ("item", "note"):
        labels = f"SELECT DISTINCT {name} FROM t WHERE {name} NOT NULL"
        any_raw_connection.execute(f"CREATE OR REPLACE TEMP TYPE {name}_type AS ENUM ({labels})")
    expected = fetch_column(any_raw_connection, format_query())
    assert fetch_column(any_raw_connection, format_query(columns)) == expected


@pytest.mark.parametrize("name", SOURCES)
def test_a_column_without_values_may_have_any_type(any_raw_connection, name):
    expected = fetch_column(
        any_raw_connection,
        format_query(
            f"* REPLACE (if(false, {name}, NULL) AS {name})".replace("if(false, vector, NULL)", "NULL::FLOAT[2]")
        ),
    )
    for value in ("NULL", "NULL::BOOLEAN", "'nan'::DOUBLE", "NULL::VARCHAR", "NULL::DATE"):
        assert fetch_column(any_raw_connection, format_query(f"* REPLACE ({value} AS {name})")) == expected


@pytest.mark.parametrize(
    ("columns", "phrase"),
    [
        *((f"* EXCLUDE ({name})", f"the row has no column '{name}'") for name in SOURCES),
        ("* REPLACE (1 AS note)", "'note' is a number here but was text"),
        ("* REPLACE (shop_id::VARCHAR AS shop_id)", "'shop_id' is text here but was a number"),
        ("* REPLACE (sold_at::VARCHAR AS sold_at)", "'sold_at' is text here but was a date or timestamp"),
        ("* REPLACE (sold_at::TIMESTAMP AS sold_at)", "'sold_at' has no time zone here"),
        ("* REPLACE ('1, 2' AS tags)", "'tags' is not a list here"),
        ("* REPLACE (['a'] AS tags)", "'tags' has elements of another type"),
        ("* REPLACE ([1.5] AS tags)", "'tags' has elements of another type"),
        ("* REPLACE ([1] AS details)", "'details' is not a struct here"),
        ("* REPLACE ({'size': 1} AS details)", "the struct 'details' has no column 'made_on'"),
        ("* REPLACE ({'size': 1, 'made_on': 2} AS details)", "'(details).made_on' is a number here"),
        ("* REPLACE ({'size': 'big', 'made_on': current_date} AS details)", "is text here but was a number"),
        ("* REPLACE ([1, 2, 3]::FLOAT[3] AS vector)", "'vector' has 3 elements here but had 2"),
        ("* REPLACE ([1]::FLOAT[] AS vector)", "'vector' has 1 elements here but had 2"),
    ],
)
def test_an_incompatible_column_is_named(any_raw_connection, columns, phrase):
    assert_query_error(any_raw_connection, format_query(columns), phrase)


def test_the_time_zone_of_training_holds_in_any_session(any_raw_connection):
    expected = fetch_column(any_raw_connection, format_query())
    any_raw_connection.execute("SET TimeZone = 'America/Denver'")
    assert fetch_column(any_raw_connection, format_query()) == expected
    any_raw_connection.execute("SET TimeZone = 'UTC'")
    assert fetch_column(any_raw_connection, format_query("* REPLACE (sold_at::TIMESTAMP AS sold_at)")) == expected


def test_a_date_scores_as_its_midnight(any_connection):
    any_connection.execute(
        """CREATE TABLE t AS SELECT TIMESTAMP '2020-01-01' + to_hours(6 * i) AS x, isodow(x) + hour(x)::DOUBLE AS y
        FROM range(400) AS numbers(i)"""
    )
    train_raw_model(any_connection, "prune := 'none'", "train_tree")
    expected = fetch_column(any_connection, "SELECT isodow(x) FROM t")
    assert fetch_column(any_connection, format_query("x::DATE AS x")) == pytest.approx(expected)


def test_a_uuid_key_scores_as_its_text(any_connection):
    any_connection.execute(
        """CREATE TABLE t AS SELECT md5((i % 150)::VARCHAR)::UUID AS key, hash(i) % 1000 AS noise,
            (hash(key) % 9 > 3) AS y
        FROM range(1500) AS numbers(i)"""
    )
    train_raw_model(any_connection)
    assert fetch_value(any_connection, "SELECT count(lookups) FROM m") == 1
    query = (
        "SELECT predict('m', r), predict_proba('m', r), predict_proba('m', r, true) FROM (SELECT noise, {} FROM t) AS r"
    )
    rows = fetch_rows(any_connection, query.format("key"))
    assert rows == fetch_rows(any_connection, query.format("key::VARCHAR AS key"))
    assert [row[0] for row in rows] == fetch_column(any_connection, "SELECT y FROM t")
    assert all(probabilities["true"] == probability for _, probabilities, probability in rows)


def test_flight_takes_every_layout_of_a_list(raw_connection):
    expected = fetch_column(raw_connection, format_query())
    rows = raw_connection.sql("FROM t").to_arrow_table()
    with contextlib.closing(Database()) as database:
        server = Server(database, "grpc://127.0.0.1:0", TOKEN, ServerLimits())
        with PlainClient(f"grpc://127.0.0.1:{server.port}") as client:
            client.upload_table(raw_connection.sql("FROM m").to_arrow_table(), "m")
            for create_type in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view):
                columns = dict(zip(rows.column_names, rows.columns, strict=True))
                for name, element_type in (("tags", pa.int64()), ("vector", pa.float64())):
                    columns[name] = pa.array(rows[name].to_pylist(), create_type(element_type))
                columns["note"] = rows["note"].cast(pa.string_view())
                predictions = client.exchange_table(pa.table(columns).slice(5), "predict", "m")["prediction"]
                assert predictions.to_pylist() == expected[5:]
        server.stop_serving()


@pytest.mark.parametrize("file_name", ["rows.parquet", "rows.csv"])
def test_the_command_line_scores_raw_rows(raw_connection, raw_model_directory, tmp_path, file_name):
    raw_connection.execute(f"COPY t TO '{tmp_path / file_name}'")
    output_path = f"{tmp_path}/output.parquet"
    assert (
        main(["predict", f"{raw_model_directory}/m.parquet", str(tmp_path / file_name), "--output", output_path]) == 0
    )
    expected = fetch_column(raw_connection, format_query())
    assert fetch_column(raw_connection, f"SELECT prediction FROM '{output_path}'") == expected


@pytest.mark.parametrize("function", ["train_tree", "train_boosted_trees"])
def test_each_group_scores_and_reports_as_its_model_alone(connection, function):
    create_raw_table(connection, 4000, "training")
    create_raw_table(connection, 300, seed=1)
    connection.execute("UPDATE t SET region = 'west' WHERE rowid < 5")
    train_raw_model(connection, "group_by := 'region'", function, "training", "grouped")
    connection.execute("CREATE OR REPLACE TABLE grouped AS FROM grouped ORDER BY hash(node_id, tree_id)")
    assert fetch_value(connection, "SELECT count(predict('grouped', t)) FROM t") == 295
    for region in ("north", "south"):
        connection.execute(
            f"CREATE OR REPLACE VIEW part AS SELECT * EXCLUDE (region) FROM training WHERE region = '{region}'"
        )
        connection.execute(f"CREATE OR REPLACE VIEW own AS FROM t WHERE region = '{region}'")
        train_raw_model(connection, "", function, "part")
        query = f"""SELECT p, e.baseline, e.contributions FROM (
            SELECT region, predict($1, t) AS p, predict_explain($1, t) AS e FROM t
        ) WHERE region = '{region}'"""
        actual = fetch_rows(connection, query.replace("$1", "'grouped'"))
        for row, expected in zip(actual, fetch_rows(connection, query.replace("$1", "'m'")), strict=True):
            assert row[:2] == expected[:2]
            assert row[2] == pytest.approx(expected[2])
        for call in (
            "tree_evaluate({}, {})",
            "tree_importance({})",
            "tree_importance({}, {})",
            "tree_detect_drift({}, {})",
        ):
            grouped_query = f"SELECT * EXCLUDE (group_key) FROM {call} WHERE group_key = '{region}'"
            actual = fetch_rows(connection, grouped_query.format("'grouped'", "'t'"))
            assert actual == [
                pytest.approx(row) for row in fetch_rows(connection, "FROM " + call.format("'m'", "'own'"))
            ]


def test_a_pruned_tree_keeps_its_derived_features(connection):
    create_raw_table(connection, 1000)
    train_raw_model(connection, "", "train_tree")
    connection.execute("CREATE OR REPLACE TABLE m AS FROM tree_prune('m', max_leaves := 8)")
    assert fetch_value(connection, "SELECT count(*) FROM m WHERE feature LIKE '%(%'") > 0
    for rule, prediction in fetch_rows(connection, "SELECT rule, prediction FROM tree_rules('m')"):
        assert fetch_column(connection, f"SELECT DISTINCT predict('m', t) FROM t WHERE {rule}") == [float(prediction)]
    assert max(fetch_column(connection, "SELECT psi FROM tree_detect_drift('m', 't')")) == 0


@pytest.mark.parametrize("group_by", ["NULL", "'region'"])
def test_cross_validation_gains_from_derived_features_and_leaks_no_target(connection, group_by):
    create_raw_table(connection)
    query = f"""SELECT avg(rmse) FROM tree_cross_validate(
        't', 'y', kind := 'boosted', folds := 3, trees := 20, learning_rate := 0.2, group_by := {group_by}, {{}}
    )"""
    error = fetch_value(connection, query.format("derived_features := NULL"))
    assert error < 0.8 * fetch_value(connection, query.format("derived_features := false"))
    connection.execute("UPDATE t SET y = hash(rowid, 'noise') % 100")
    error = fetch_value(connection, query.format("derived_features := NULL"))
    assert error > 0.99 * fetch_value(connection, "SELECT stddev_pop(y) FROM t")
