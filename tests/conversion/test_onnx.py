"""ONNX Runtime must score an exported model as `predict` does."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duckdb_tree.data.literals import format_text_literal, quote_identifier
from duckdb_tree.interfaces.cli.main import main
from tests.support.exports import create_probe_table
from tests.support.model_kinds import ALL_KINDS, create_model
from tests.support.raw_tables import create_raw_table, train_raw_model
from tests.support.sql import assert_query_error, fetch_column, fetch_value, train_on_values, train_unpruned_tree
from tests.support.tables import SPECIAL_STRINGS, create_mixed_table, generate_tables

onnxruntime = pytest.importorskip("onnxruntime")  # it has no build for Python 3.15

_EXPORT_QUERY = "SELECT tree_onnx('m')"


def fetch_tensor(connection, expression, source, tensor):
    """Convert a column as docs/onnx.md describes. `tensor` has its ONNX type, and its SQL type as a doc string."""
    if tensor.type.tensor_type.elem_type == onnx.TensorProto.STRING:
        values = fetch_column(connection, f"SELECT coalesce(({expression})::VARCHAR, '<NULL>') FROM {source} r")
        return np.array(values, object)[:, None]
    number = f"({expression})::DOUBLE"
    if tensor.doc_string.startswith(("DATE", "TIMESTAMP")):
        number = f"if(isfinite({expression}), epoch_us({expression})::DOUBLE, ({expression})::VARCHAR::DOUBLE)"
    elif tensor.doc_string.startswith(("TIME", "INTERVAL")):
        number = f"epoch_us({expression})::DOUBLE"
    values = fetch_column(connection, f"SELECT {number} FROM {source} r")
    return np.array(values, onnx.helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type))[:, None]


def assert_onnx_matches_predictions(connection, source="t"):
    content = fetch_value(connection, _EXPORT_QUERY)
    model = onnx.load_from_string(content)
    onnx.checker.check_model(model, full_check=True)
    columns = fetch_column(connection, f"SELECT column_name FROM (DESCRIBE {source})")
    inputs = {}
    for tensor in model.graph.input:
        expression = quote_identifier(tensor.name) if tensor.name in columns else tensor.name
        inputs[tensor.name] = fetch_tensor(connection, expression, source, tensor)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options)
    predictions, *probabilities = session.run(None, inputs)
    expected = fetch_tensor(connection, "predict('m', r)", source, model.graph.output[0])
    if not probabilities:
        np.testing.assert_allclose(predictions, expected, rtol=1e-12, atol=1e-12)
        return
    np.testing.assert_array_equal(predictions, expected)
    labels = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    calls = ", ".join(f"predict_proba('m', r, {format_text_literal(label)})" for label in labels)
    expected_probabilities = np.array(fetch_column(connection, f"SELECT [{calls}] FROM {source} r"), float)
    np.testing.assert_allclose(probabilities[0], expected_probabilities, rtol=1e-12)


@pytest.mark.parametrize("kind", [kind for kind in ALL_KINDS if not kind.startswith("derived")])
def test_onnx_matches_each_kind_of_model(connection, tmp_path, kind):
    create_mixed_table(connection, 400)
    create_model(connection, kind, tmp_path)
    assert_onnx_matches_predictions(connection, "r")


@settings(max_examples=25)
@given(table=generate_tables(), force_categorical=st.booleans())
def test_onnx_matches_on_random_tables(connection, table, force_categorical):
    connection.execute("SET TimeZone = 'UTC'")
    table.create_table(connection)
    is_wide_integer = "BIGINT" in table.types[0] or "HUGEINT" in table.types[0]
    train_unpruned_tree(connection, "categorical := ['x0']" * (force_categorical and not is_wide_integer))
    create_probe_table(connection, table.types)
    assert_onnx_matches_predictions(connection, "probes")


@pytest.mark.parametrize(
    ("values", "probes"),
    [
        ("(20240130, 'a'), (20240131, 'b')", "[20240130, 20240131, NULL]"),
        ("(1.0000000000000002e0, 'a'), (1.0000000000000004e0, 'b')", "[1.0000000000000002e0, 1.0000000000000004e0]"),
        ("(1e0, 'a'), ('inf', 'a'), (NULL, 'b')", "[1e0, 'inf', '-inf', 'nan', NULL]"),
        ("(0.1::FLOAT, 'a'), (0.2::FLOAT, 'b')", "[0.14999999, 0.15, 0.15000002]::FLOAT[]"),
        ("('red', 1.5), ('blue', 16777217.25), (NULL, 3)", "['red', 'blue', 'green', '', 'RED', NULL]"),
        ("('', true), (NULL, false), ('None', true)", "['', 'None', 'other', NULL]"),
        ("(1, 'a')", "[1, NULL]"),
        (
            "(TIMESTAMP '2024-01-01 00:00:00', 'a'), ('2024-01-01 00:00:01', 'b')",
            "[TIMESTAMP '2024-01-01 00:00:00', '2024-01-01 00:00:01', 'infinity', NULL]",
        ),
    ],
)
def test_onnx_matches_on_hard_inputs(connection, values, probes):
    train_on_values(connection, values)
    connection.execute(f"CREATE TABLE probes AS SELECT unnest({probes}) AS x")
    assert_onnx_matches_predictions(connection, "probes")


def test_names_and_categories_stay_text(connection):
    connection.execute(
        """CREATE TABLE t AS SELECT unnest($1) AS "_Cast0", unnest($1) AS "a', b",
            'class ' || generate_subscripts($1, 1) AS y""",
        [[text for text in SPECIAL_STRINGS if "\0" not in text]],
    )
    train_unpruned_tree(connection)
    assert_onnx_matches_predictions(connection)


def test_deep_trees_of_large_category_sets(connection):
    connection.execute(
        """CREATE TABLE t AS SELECT 'a' || hash(i) % 90 a, 'b' || hash(i, 1) % 70 b, nullif('c' || i % 40, 'c0') c,
            (hash(a) % 9 * (hash(b) % 7) + hash(c) % 11)::DOUBLE y FROM range(3000) r(i)"""
    )
    train_unpruned_tree(connection, "max_depth := 9")
    assert_onnx_matches_predictions(connection)


def test_a_tree_at_the_depth_limit(connection):
    connection.execute("CREATE TABLE t AS SELECT i AS x, i % 2 = 0 AS y FROM range(2000) r(i)")
    train_unpruned_tree(connection, "max_depth := 1000")
    assert_onnx_matches_predictions(connection)


def test_groups_with_different_classes_and_rows_without_a_model(connection):
    connection.execute(
        """CREATE TABLE t AS SELECT nullif(i % 3, 0) g, i % 7 x, 'c' || (i % 3 + x // 4) y FROM range(210) r(i);
        CREATE TABLE probes AS SELECT nullif(i % 4, 0) g, i % 7 x FROM range(28) r(i)"""
    )
    train_unpruned_tree(connection, "group_by := 'g'")
    assert_onnx_matches_predictions(connection, "probes")


@pytest.mark.parametrize(
    "key", ["DATE '2020-01-01' + (i % 2)::INT", "i % 2 = 0", "i % 2 / 4", "(i % 2)::DECIMAL(4, 1)"]
)
def test_group_keys_of_other_types(connection, key):
    connection.execute(f"CREATE TABLE t AS SELECT {key} AS g, i % 7 x, x / (1 + i % 2) y FROM range(70) r(i)")
    train_unpruned_tree(connection, "group_by := 'g'")
    assert_onnx_matches_predictions(connection)


def test_an_imported_model_with_zero_as_missing(connection, tmp_path):
    import lightgbm

    connection.execute("CREATE TABLE t AS SELECT i % 7 - 3e0 AS x, if(x = 0, 9, x) y FROM range(210) r(i)")
    frame = connection.sql("FROM t").df()
    parameters = {"zero_as_missing": True, "num_threads": 1, "verbose": -1}
    lightgbm.train(parameters, lightgbm.Dataset(frame[["x"]], frame.y), 2).save_model(tmp_path / "model.txt")
    connection.execute(f"CREATE TABLE m AS FROM import_model('{tmp_path}/model.txt')")
    assert_onnx_matches_predictions(connection)


@pytest.mark.parametrize("time_zone", ["UTC", "Etc/GMT+5"])
def test_calendar_parts_keys_and_fields(connection, time_zone):
    connection.execute(f"SET TimeZone = '{time_zone}'")
    create_raw_table(connection, 1500)
    train_raw_model(connection, "exclude := ['note', 'tags']")
    features = " ".join(fetch_column(connection, "SELECT DISTINCT feature FROM m WHERE feature IS NOT NULL"))
    assert all(name in features for name in ("isodow", "hour", "key_score", "size", "vector[1]"))
    create_raw_table(connection, 300, "probes", seed=1)
    connection.execute(
        """UPDATE probes SET sold_at = sold_at - INTERVAL 70 YEARS WHERE rowid % 3 = 0;
        UPDATE probes SET sold_at = 'infinity', item = 'unseen', details = NULL WHERE rowid % 10 = 1;
        UPDATE probes SET sold_at = NULL, item = NULL, shop_id = NULL WHERE rowid % 10 = 2"""
    )
    assert_onnx_matches_predictions(connection, "probes")


def test_exposure_multiplies_the_rate(connection):
    connection.execute(
        """CREATE TABLE t AS SELECT i % 5 x, 0.5 + i % 3 AS duration, (1 + x) * duration y FROM range(300) r(i);
        CREATE TABLE m AS FROM train_boosted_trees('t', 'y', trees := 3, loss := 'poisson', exposure := 'duration')"""
    )
    assert_onnx_matches_predictions(connection)


@pytest.mark.parametrize("class_count", [2, 3])
def test_calibrated_probabilities(connection, class_count):
    create_mixed_table(connection, 400, class_count=class_count)
    connection.execute(
        """CREATE TABLE raw AS FROM train_forest('t', 'y', trees := 3, max_depth := 3);
        CREATE TABLE m AS FROM tree_calibrate('raw', 't')"""
    )
    assert_onnx_matches_predictions(connection)


def test_words_match_in_any_letter_case(connection):
    connection.execute(
        """CREATE TABLE t AS SELECT ['Kiel', 'école', 'istanbul', 'null', 'straße'][1 + i % 5] || ' w' || hash(i) % 50
            || ' v' || hash(i, 1) % 50 AS x, (i % 5)::DOUBLE y FROM range(1000) r(i)"""
    )
    train_unpruned_tree(connection)
    assert fetch_value(connection, "SELECT count(*) FROM m WHERE feature LIKE 'list_contains%'") >= 4
    texts = ["\u212aIEL", "a\nkiel\nb", "kieler", "kiel\u0301", "ÉCOLE!", "İSTANBUL", "_null_", "STRAẞE", "", None]
    connection.execute("CREATE TABLE probes AS SELECT unnest(?) AS x", [[*texts, "i\u017ftanbul", "strasse"]])
    assert_onnx_matches_predictions(connection, "probes")


def test_anomaly_scores(connection):
    create_mixed_table(connection, 400)
    connection.execute("CREATE TABLE m AS FROM train_isolation_forest('t', trees := 5)")
    assert_onnx_matches_predictions(connection)


def test_lists_are_refused(connection):
    create_raw_table(connection, 1500)
    train_raw_model(connection, "features := ['tags', 'region']")
    assert_query_error(connection, _EXPORT_QUERY, "tree_onnx: ONNX has no operators", "column 'tags'", "exclude")


def test_a_time_zone_with_rules_is_refused(connection):
    connection.execute("SET TimeZone = 'Europe/Berlin'")
    create_raw_table(connection, 1500)
    train_raw_model(connection, "features := ['sold_at']")
    assert_query_error(connection, _EXPORT_QUERY, "time zone 'Europe/Berlin'", "SET TimeZone")


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ("if(i = 0, '<NULL>', 'a') x", "", "column 'x' has the value '<NULL>'"),
        ("9007199254740992 + i x", "categorical := ['x']", "which a double cannot hold"),
        ("i AS prediction", "features := ['prediction']", "column 'prediction' has the name of an ONNX output"),
    ],
)
def test_ambiguous_inputs_are_refused(connection, columns, options, message):
    connection.execute(f"CREATE TABLE t AS SELECT {columns}, i = 0 AS y FROM range(2) r(i)")
    train_unpruned_tree(connection, options)
    assert_query_error(connection, _EXPORT_QUERY, message)


def test_too_many_groups_are_refused(connection):
    connection.execute("CREATE TABLE t AS SELECT i // 2 g, i % 2 x, i / 2 y FROM range(202) r(i)")
    train_unpruned_tree(connection, "group_by := 'g'")
    assert_query_error(connection, _EXPORT_QUERY, "101 groups", "group_key")


def test_the_command_writes_the_same_file(connection, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train_on_values(connection, "(1, 'a'), (2, 'b')")
    connection.execute(f"COPY m TO '{tmp_path}/m.parquet'")
    assert main(["export", "m.parquet", "--format", "onnx", "--output", "m.onnx"]) == 0
    assert (tmp_path / "m.onnx").read_bytes() == fetch_value(connection, _EXPORT_QUERY)
    assert main(["export", "m.parquet", "--format", "onnx"]) != 0
    assert "--output" in capsys.readouterr().err
    assert main(["export", "m.parquet", "--format", "onnx", "--output", "m.onnx", "--probability", "a"]) != 0
    assert "--probability" in capsys.readouterr().err
