"""The SQL for PostgreSQL, evaluated by a real server, must equal the predictions."""

import lightgbm
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st
from psycopg import sql

from duckdb_tree.data.literals import format_text_literal
from duckdb_tree.interfaces.cli.main import main
from tests.support.boosted import CLASSES_BY_LINK, create_boosted_model
from tests.support.calibration import create_noisy_tables
from tests.support.exports import create_probe_table
from tests.support.postgres import connect_to_new_server, find_server_directory
from tests.support.sql import (
    assert_query_error,
    fetch_column,
    fetch_rows,
    fetch_value,
    train_on_values,
    train_unpruned_tree,
)
from tests.support.tables import SPECIAL_STRINGS, create_interaction_table, create_mixed_table, generate_tables

POSTGRES_TYPES = {
    **dict.fromkeys(("TINYINT", "UTINYINT", "USMALLINT"), "integer"),
    **dict.fromkeys(("UBIGINT", "HUGEINT"), "numeric"),
    **dict.fromkeys(("TIMESTAMP_S", "TIMESTAMP_NS"), "timestamp"),
    "FLOAT": "real",
    "DOUBLE": "float8",
}


@pytest.fixture(scope="module")
def server_connection():
    if not (program_directory := find_server_directory()):
        pytest.skip("PostgreSQL is not installed")
    with connect_to_new_server(program_directory) as connection:
        yield connection


@pytest.fixture
def postgres(server_connection):
    with server_connection.transaction(force_rollback=True):
        yield server_connection


def copy_table(connection, postgres, table="t"):
    """Copy a table to PostgreSQL's `t` through text, with its row order in `row_index`."""
    columns = [
        sql.SQL("{} {}").format(sql.Identifier(name), sql.SQL(POSTGRES_TYPES.get(sql_type, sql_type)))
        for name, original_type, *_ in fetch_rows(connection, f"DESCRIBE {table}")
        for sql_type in ["text" if original_type.startswith("ENUM") else original_type]
    ]
    create_table = sql.SQL("DROP TABLE IF EXISTS t; CREATE TABLE t (row_index int, {})")
    postgres.execute(create_table.format(sql.SQL(", ").join(columns)))
    text = r"regexp_replace(COLUMNS(*)::VARCHAR, '(.*) \(BC\)(.*)', '\1\2 BC')"
    with postgres.cursor().copy("COPY t FROM STDIN") as copy:
        for row in fetch_rows(connection, f"SELECT rowid, {text} FROM {table}"):
            copy.write_row(row)


def evaluate_expression(postgres, expression):
    return [value for (value,) in postgres.execute(f"SELECT {expression} FROM t ORDER BY row_index")]


def assert_postgres_matches_predictions(connection, postgres, labels=(), source="t"):
    """Compare the prediction, and the probability of each of `labels`, which are SQL literals."""
    for label in (None, *labels):
        call = "predict('m', r)" if label is None else f"predict_proba('m', r, {label})"
        expected = fetch_column(connection, f"SELECT {call} FROM {source} r")
        expression = fetch_value(connection, f"SELECT tree_sql('m', {label or 'NULL'}, dialect := 'postgres')")
        actual = evaluate_expression(postgres, expression)
        assert list(map(type, actual)) == list(map(type, expected))
        if "exp(" in expression:
            expected = [pytest.approx(x, rel=1e-14, abs=1e-304) if isinstance(x, float) else x for x in expected]
        assert actual == expected


@settings(max_examples=settings().max_examples // 2)
@given(table=generate_tables(), force_categorical=st.booleans())
def test_random_tables_of_all_types(connection, postgres, table, force_categorical):
    table.create_table(connection)
    train_unpruned_tree(connection, "categorical := ['x0']" * force_categorical)
    create_probe_table(connection, table.types)
    copy_table(connection, postgres, "probes")
    label = format_text_literal(fetch_value(connection, "SELECT min(y) FROM t"))
    assert_postgres_matches_predictions(connection, postgres, [label], "probes")


@pytest.mark.parametrize(
    "call",
    [
        "train_tree('t', 'y')",
        "train_forest('t', 'y', trees := 8, max_depth := 4)",
        "train_forest('t', 'y', trees := 2, max_depth := 9, smoothing := 0, min_leaf_rows := 1)",  # has ties
        "train_boosted_trees('t', 'y', trees := 5)",
        "train_nbtree('t', 'y', max_depth := 2)",
        "train_stream_tree('t', 'y', check_every := 100, tie := 1)",
    ],
)
def test_every_classifier_with_columns_named_like_its_aliases(connection, postgres, call):
    create_interaction_table(connection, 600)
    connection.execute("CREATE OR REPLACE TABLE t AS SELECT * RENAME (a AS x, b AS i, gaps AS k, kind AS leaf) FROM t")
    connection.execute(f"CREATE TABLE m AS FROM {call}; UPDATE t SET leaf = 'unseen', i = 'nan' WHERE rowid % 9 = 0")
    copy_table(connection, postgres)
    assert_postgres_matches_predictions(connection, postgres, ["'class 0'", "'class 1'"])


@pytest.mark.parametrize("call", ["train_tree(", "train_forest(trees := 5, ", "train_boosted_trees(trees := 5, "])
def test_regression(connection, postgres, call):
    create_mixed_table(connection, 400)
    connection.execute(f"CREATE TABLE m AS FROM {call}source := 't', target := 'amount')")
    copy_table(connection, postgres)
    assert_postgres_matches_predictions(connection, postgres)


def test_exposure_whose_name_has_upper_case(connection, postgres):
    create_mixed_table(connection, 400)
    connection.execute('CREATE OR REPLACE TABLE t AS SELECT *, 1 + rowid % 4 AS "Years" FROM t')
    call = "train_boosted_trees('t', 'amount', loss := 'gamma', exposure := 'years', trees := 5)"
    connection.execute(f"CREATE TABLE m AS FROM {call}")
    copy_table(connection, postgres)
    assert_postgres_matches_predictions(connection, postgres)


@pytest.mark.parametrize(
    ("call", "key"),
    [
        ("train_tree(", "'it''s ' || k"),
        ("train_forest(trees := 2, ", "if(k = 1, 'nan', k / 10)::FLOAT"),
        ("train_boosted_trees(trees := 2, ", "DATE '2024-01-01' + k"),
    ],
)
def test_groups_with_a_null_key_a_single_class_and_no_model(connection, postgres, call, key):
    create_mixed_table(connection, 400)
    connection.execute(f"""CREATE OR REPLACE TABLE t AS SELECT * EXCLUDE (k) REPLACE (
        CASE k WHEN 2 THEN 'class 1' WHEN 3 THEN NULL ELSE y END AS y), {key} AS g
        FROM (SELECT *, nullif(small, 0) AS k FROM t);
        CREATE TABLE m AS FROM {call}source := 't', target := 'y', group_by := 'g')""")
    copy_table(connection, postgres)
    assert_postgres_matches_predictions(connection, postgres, ["'class 0'"])


@pytest.mark.parametrize("link", CLASSES_BY_LINK)
@pytest.mark.parametrize("value_scale", [1, 900])
def test_boosted_links_overflow_and_underflow_without_an_error(connection, postgres, link, value_scale):
    create_boosted_model(connection, link, value_scale=value_scale)
    copy_table(connection, postgres)
    assert_postgres_matches_predictions(connection, postgres, list(map(str, CLASSES_BY_LINK[link])))
    if (link, value_scale) == ("log", 900):
        assert {0, float("inf")} <= set(fetch_column(connection, "SELECT predict('m', t) FROM t"))


@pytest.mark.parametrize("objective", ["reg:logistic", "reg:squaredlog1perror"])
def test_imported_regression_links_and_a_missing_value(connection, postgres, tmp_path, objective):
    connection.execute("CREATE TABLE t AS SELECT (i % 9 - 4)::DOUBLE AS x FROM range(90) r(i)")
    values = connection.sql("FROM t").df()
    estimator = xgboost.XGBRegressor(objective=objective, n_estimators=3, missing=-2, n_jobs=1)
    estimator.fit(values, values["x"] % 3 / 3).save_model(tmp_path / "model.json")
    connection.execute(f"CREATE TABLE m AS FROM import_model('{tmp_path}/model.json', missing := -2)")
    connection.execute("INSERT INTO t VALUES (NULL), ('nan'), (-2.00000001)")
    copy_table(connection, postgres)
    assert_postgres_matches_predictions(connection, postgres, [])


def test_an_imported_model_in_which_zero_is_missing(connection, postgres, tmp_path):
    connection.execute("CREATE TABLE t AS SELECT ((i % 9 - 4) / 10)::FLOAT AS x FROM range(90) r(i)")
    values = connection.sql("FROM t").df()
    dataset = lightgbm.Dataset(values, (values["x"] > 0.15) | (values["x"] == 0))
    parameters = {"objective": "binary", "zero_as_missing": True, "min_data_in_leaf": 1, "verbose": -1}
    lightgbm.train(parameters, dataset, 3).save_model(tmp_path / "model.txt")
    connection.execute(f"CREATE TABLE m AS FROM import_model('{tmp_path}/model.txt', labels := [0, 1])")
    connection.execute("INSERT INTO t VALUES (NULL), ('nan'), (1e-40), (0.15)")
    copy_table(connection, postgres)
    assert_postgres_matches_predictions(connection, postgres, ["1"])


def test_the_maximum_tree_count_and_depth(connection, postgres):
    create_boosted_model(connection, "logit", tree_count=10_000, depth=1, value_scale=0.01)
    connection.execute("CREATE OR REPLACE TABLE t AS FROM t LIMIT 20")
    copy_table(connection, postgres)
    assert_postgres_matches_predictions(connection, postgres, ["7"])
    connection.execute("CREATE OR REPLACE TABLE t AS SELECT i AS x, i % 2 AS y FROM range(1100) r(i)")
    assert max(node["depth"] for node in train_unpruned_tree(connection, "max_bins := 2000")) == 1000
    copy_table(connection, postgres)
    assert_postgres_matches_predictions(connection, postgres)


def test_naive_bayes_underflows_without_an_error(connection, postgres):
    columns = ", ".join(f"i % 2 AS x{index}" for index in range(200))
    connection.execute(f"CREATE TABLE t AS SELECT {columns}, i % 2 = 0 AS y FROM range(200) r(i)")
    connection.execute("CREATE TABLE m AS FROM train_nbtree('t', 'y', max_depth := 0); DELETE FROM t WHERE rowid > 3")
    assert fetch_value(connection, "SELECT min(predict_proba('m', t, true)) FROM t") == 0
    copy_table(connection, postgres)
    assert_postgres_matches_predictions(connection, postgres, ["true"])


@pytest.mark.parametrize(
    ("sql_type", "training_values", "probe_type", "probe_values"),
    [
        ("FLOAT", ["0.1", "0.2"], "FLOAT", ["0.14999999", "0.15", "0.15000002", "nan", "-inf"]),
        ("DECIMAL(3,1)", ["0.1", "0.2"], "FLOAT", ["0.10000001", "nan"]),
        ("BIGINT", [str(2**53), str(2**53 + 2)], "BIGINT", []),
        ("INTEGER", ["1", "3"], "DOUBLE", ["2", "2.5", "nan"]),
        (
            "DATE",
            ["-infinity", "0044-03-15 (BC)", "0001-12-31 (BC)", "0001-01-01", "12000-01-01"],
            "DATE",
            ["infinity"],
        ),
        ("TIMESTAMP", ["0044-03-15 (BC) 10:00:00", "0044-03-15 (BC) 10:00:02"], "TIMESTAMP", ["9000-01-01"]),
        (
            "TIMESTAMPTZ",
            ["2024-01-01 10:00:00+00", "2024-01-01 12:00:00+00"],
            "TIMESTAMPTZ",
            ["2024-01-01 11:00:01+00"],
        ),
        ("TIMETZ", ["01:00:00+05", "03:00:00-05"], "TIMETZ", ["02:00:00+09", "02:00:01+09", "01:59:00-09"]),
        ("INTERVAL", ["1 month", "30 days", "32 days", "-1 day -2 hours"], "INTERVAL", ["31 days", "745 hours"]),
    ],
)
@pytest.mark.parametrize("options", ["", "categorical := ['x']"])
def test_values_adjacent_to_a_threshold(
    connection, postgres, sql_type, training_values, probe_type, probe_values, options
):
    rows = (f"('{value}'::{sql_type}, 'class {index}')" for index, value in enumerate(training_values))
    train_on_values(connection, ", ".join(rows), options)
    values = [*training_values, *probe_values, None]
    connection.execute(f"CREATE TABLE probes AS SELECT unnest(?)::{probe_type} AS x", [values])
    copy_table(connection, postgres, "probes")
    postgres.execute("SET TimeZone = 'Asia/Tokyo'; SET DateStyle = 'SQL, DMY'; SET IntervalStyle = iso_8601")
    assert_postgres_matches_predictions(connection, postgres, source="probes")


@pytest.mark.parametrize("setting", ["on", "off"])
def test_special_strings_stay_text(connection, postgres, setting):
    strings = [*SPECIAL_STRINGS, "\\", "\\'; --", "$$", "%s", "Select"]
    identifiers = ['"' + name.replace('"', '""') + '"' for name in strings if name.strip()]
    columns = ", ".join(f"$1[1 + (hash(i * 99 + {seed}) % 16)::INT] AS {name}" for seed, name in enumerate(identifiers))
    connection.execute(f"CREATE TABLE t AS SELECT {columns}, $1[1 + i % 16] AS y FROM range(200) r(i)", [strings])
    train_unpruned_tree(connection, "categorical := ['y']")
    copy_table(connection, postgres)
    postgres.execute(f"SET standard_conforming_strings = {setting}")
    assert_postgres_matches_predictions(connection, postgres)


@pytest.mark.parametrize("column_type", ["text COLLATE ignore_case", "letter"])
def test_a_collation_or_an_enum_changes_nothing(connection, postgres, column_type):
    train_on_values(connection, "('p', 'a'), ('q', 'b'), ('q', 'b')")
    connection.execute("INSERT INTO t VALUES ('P', NULL), ('Q', NULL)")
    copy_table(connection, postgres)
    postgres.execute(f"""CREATE TYPE letter AS ENUM ('q', 'Q', 'p', 'P');
        CREATE COLLATION ignore_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
        ALTER TABLE t ALTER x TYPE {column_type} USING x::{column_type}""")
    assert_postgres_matches_predictions(connection, postgres)


@pytest.mark.parametrize("sql_type", ["BOOLEAN", "UTINYINT", "BIGINT", "DOUBLE", "DECIMAL(5,2)", "DATE", "TIMESTAMP_S"])
def test_labels_have_the_target_type(connection, postgres, sql_type):
    first, second = ("2024-01-01", "2024-01-02") if sql_type.startswith(("DATE", "TIME")) else "01"
    train_on_values(connection, f"(1, '{first}'::{sql_type}), (2, '{second}'::{sql_type})", "task := 'classification'")
    copy_table(connection, postgres)
    assert_postgres_matches_predictions(connection, postgres)


def test_the_command_line_exports(connection, postgres, tmp_path, capsys):
    train_on_values(connection, "(1, 'a'), (2, 'a'), (2, 'b')")
    connection.execute(f"COPY m TO '{(path := str(tmp_path / 'm.parquet'))}'")
    copy_table(connection, postgres)
    assert main(["export", path, "--dialect", "postgres", "--probability", "b"]) == 0
    assert evaluate_expression(postgres, capsys.readouterr().out) == [0, 0.5, 0.5]
    assert main(["export", path]) == 0
    assert capsys.readouterr().out.strip() == fetch_value(connection, "SELECT tree_sql('m')")
    assert main(["export", path, "--dialect", "postgresql"]) == 1
    assert "there is no --dialect 'postgresql'; did you mean 'postgres'?" in capsys.readouterr().err


def test_an_unknown_dialect_and_a_nul_character_are_errors(any_connection):
    train_on_values(any_connection, "('a' || chr(0), 'a'), ('b', 'b'), ('b', 'b')")
    assert_query_error(any_connection, "SELECT tree_sql('m', dialect := 3)", "no dialect 3", "'duckdb', 'postgres'")
    assert_query_error(any_connection, "SELECT tree_sql('m', dialect := 'postgres')", r"cannot express 'a\x00'")


@pytest.mark.parametrize("column_type", ["char(4)", "char(6)", "code"])
@pytest.mark.parametrize("padding", ["", "  "])
def test_a_char_column_matches_categories_with_or_without_padding(connection, postgres, column_type, padding):
    train_on_values(connection, f"('ab{padding}', 'a'), ('cd{padding}', 'b'), ('wxyz', 'c'), ('wxyz', 'c')")
    connection.execute("INSERT INTO t VALUES ('new', NULL), (NULL, NULL)")
    copy_table(connection, postgres)
    postgres.execute(f"CREATE DOMAIN code AS char(4); ALTER TABLE t ALTER x TYPE {column_type}")
    assert_postgres_matches_predictions(connection, postgres)


@pytest.mark.parametrize("extra_float_digits", [1, 0, -15])
@pytest.mark.parametrize(
    ("sql_type", "training_values", "probe_type", "probe_values"),
    [
        ("DOUBLE", ["0.3", "0.30000000000000004", "0.3333333333333333"], "DOUBLE", ["0.333333333333333"]),
        ("DOUBLE", ["0.1", "0.12345678", "0.5", "inf"], "FLOAT", ["0.123457", "nan"]),
        ("FLOAT", ["0.1", "0.12345678", "0.12345679"], "FLOAT", ["0.123457"]),
        ("DECIMAL(3,1)", ["0.1", "0.3"], "DOUBLE", ["0.30000000000000004"]),
        ("DECIMAL(3,1)", ["0.1", "0.3"], "FLOAT", ["0.30000004"]),
        ("INTERVAL", ["-1 day 2 hours", "-1 day -2 hours"], "INTERVAL", []),
    ],
)
def test_output_settings_do_not_change_a_category(
    connection, postgres, sql_type, training_values, probe_type, probe_values, extra_float_digits
):
    rows = (f"('{value}'::{sql_type}, 'class {index}')" for index, value in enumerate(training_values))
    train_on_values(connection, ", ".join(rows), "categorical := ['x']")
    connection.execute(f"CREATE TABLE probes AS SELECT unnest(?)::{probe_type} AS x", [training_values + probe_values])
    copy_table(connection, postgres, "probes")
    postgres.execute(f"SET extra_float_digits = {extra_float_digits}; SET IntervalStyle = sql_standard")
    assert_postgres_matches_predictions(connection, postgres, source="probes")


def test_bounds_and_calibrated_probabilities(connection, postgres):
    create_noisy_tables(connection, 300, 1000)
    copy_table(connection, postgres)
    for target in "y", "c":
        connection.execute(f"CREATE OR REPLACE TABLE base AS FROM train_forest('t', '{target}', trees := 3)")
        connection.execute(f"CREATE TABLE {target}_model AS FROM tree_calibrate('base', 'new_rows')")
    call_by_arguments = {
        "'y_model', bound := 'lower'": "predict_interval('y_model', t).lower",
        "'c_model', 'a'": "predict_proba('c_model', t, 'a')",
    }
    for arguments, call in call_by_arguments.items():
        expression = fetch_value(connection, f"SELECT tree_sql({arguments}, dialect := 'postgres')")
        expected = fetch_column(connection, f"SELECT {call} FROM t")
        assert evaluate_expression(postgres, expression) == pytest.approx(expected, rel=1e-12)
