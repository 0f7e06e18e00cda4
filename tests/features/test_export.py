"""Exported SQL, rules and conditions on derived features, evaluated without the plugin."""

from dataclasses import dataclass

import duckdb
import pyarrow.compute as pc
import pytest

from duckdb_tree.features.base import Transform
from duckdb_tree.features.registry import TRANSFORMS
from duckdb_tree.model.node_table import derived_features
from tests.support.postgres import connect_to_new_server, find_server_directory
from tests.support.sql import fetch_column, fetch_nodes, fetch_rows, fetch_value
from tests.support.tables import create_raw_table

CALLS = {
    "tree": "train_tree('training', 'y', max_depth := 7, prune := 'none', derived_features := true)",
    "boosted": "train_boosted_trees('training', 'y', trees := 20, derived_features := true)",
    "grouped": "train_boosted_trees('training', 'y', trees := 5, group_by := 'g', derived_features := true)",
}


def train_model(connection, kind):
    connection.execute("SET TimeZone = 'CET'")
    create_raw_table(connection)
    connection.execute("CREATE VIEW training AS SELECT * EXCLUDE (i) FROM t WHERE i < 1500")
    connection.execute(f"CREATE TABLE m AS FROM {CALLS[kind]}")
    connection.execute("RESET TimeZone")
    return fetch_column(connection, "SELECT predict('m', r) FROM t r ORDER BY i")


@pytest.fixture(scope="module")
def plain_connection():
    with duckdb.connect() as connection:
        create_raw_table(connection)
        yield connection


@pytest.fixture(scope="module")
def postgres(plain_connection):
    if not (program_directory := find_server_directory()):
        pytest.skip("PostgreSQL is not installed")
    columns = "i, g, sold_on, seen_at::VARCHAR, review, tags, key0, shop_id, '(' || s.a || ')', v::DOUBLE[]"
    with connect_to_new_server(program_directory) as connection:
        connection.execute("""CREATE TYPE fields AS (a int); CREATE TABLE t (i int, g int, sold_on date,
            seen_at timestamptz, review text, tags text[], key0 text, shop_id int, s fields, v float8[])""")
        with connection.cursor().copy("COPY t FROM STDIN") as copy:
            for row in fetch_rows(plain_connection, f"SELECT {columns} FROM t"):
                copy.write_row(row)
        yield connection


@pytest.mark.parametrize("kind", CALLS)
def test_duckdb_sql_equals_predictions(connection, plain_connection, kind):
    expected = train_model(connection, kind)
    sql = fetch_value(connection, "SELECT tree_sql('m')")
    assert fetch_column(plain_connection, f"SELECT {sql} FROM t ORDER BY i") == expected
    if kind == "boosted":
        features = " ".join(fetch_column(connection, "SELECT DISTINCT feature FROM m WHERE feature NOT NULL"))
        for name in ("key_score(key0", "key_score(shop_id", "word_score(", "timezone(", "isodow(", "v[2]", "(s).a"):
            assert name in features


@pytest.mark.parametrize("kind", CALLS)
def test_postgres_sql_equals_predictions(connection, postgres, kind):
    expected = train_model(connection, kind)
    sql = fetch_value(connection, "SELECT tree_sql('m', dialect := 'postgres')")
    assert [value for (value,) in postgres.execute(f"SELECT {sql} FROM t ORDER BY i")] == expected


def test_rules_and_conditions_select_the_training_rows(connection, plain_connection):
    train_model(connection, "tree")
    predicates = fetch_rows(connection, "SELECT rule, row_count FROM tree_rules('m')")
    paths = {}
    for node in fetch_nodes(connection):
        paths[node["node_id"]] = f"{paths[node['parent_id']]} AND {node['condition']}" if paths else "true"
        predicates.append((paths[node["node_id"]], node["row_count"]))
    for predicate, row_count in predicates[::5]:
        assert "= true" not in predicate
        assert fetch_value(plain_connection, f"SELECT count(*) FROM t WHERE i < 1500 AND {predicate}") == row_count
    assert "review contains '" in fetch_value(connection, "SELECT tree_text('m')")


@dataclass(frozen=True)
class TextLength(Transform):
    @classmethod
    def derive_features(cls, column, time_zone):
        return [cls((column,)).create_feature()] if column.sql_type == "VARCHAR" else []

    def format_name(self, part):
        return f"length({self.format_input()})"

    def get_type(self, part):
        return "INTEGER"

    def compute_arrays(self, arrays, parts):
        return [pc.utf8_length(arrays[0])]


def test_registered_transform_is_trained_stored_scored_and_exported(connection, postgres, monkeypatch):
    monkeypatch.setitem(TRANSFORMS, "length", TextLength)
    monkeypatch.setitem(derived_features._KIND_BY_CLASS, TextLength, "length")  # filled from TRANSFORMS on import
    source = "(SELECT md5(i::text) || repeat('a', i % 9) AS x, i % 9 > 4 AS y FROM generate_series(1, 90) r(i)) AS r"
    connection.execute(f"CREATE TABLE t AS FROM {source}")
    connection.execute("CREATE TABLE m AS FROM train_tree('t', 'y', derived_features := true)")
    assert fetch_nodes(connection)[1]["condition"].startswith("length(x) <= 36")
    assert fetch_value(connection, "SELECT bool_and(predict('m', t) = y) FROM t")
    for dialect, database in (("duckdb", connection), ("postgres", postgres)):
        sql = fetch_value(connection, f"SELECT tree_sql('m', dialect := '{dialect}')")
        assert database.execute(f"SELECT bool_and({sql} = y) FROM {source}").fetchall() == [(True,)]
