"""Flight SQL, through a replay of the JDBC driver's calls."""

import contextlib
import datetime
import decimal

import pyarrow as pa
import pytest
from pyarrow import flight

from tests.interfaces.flight.clients import DATASET_QUERY
from tests.interfaces.flight.jdbc import DRIVER_VERSIONS, JdbcConnection, PreparedStatement
from tests.interfaces.flight.protocol import fetch_result, set_session_options


def get_rows(table):
    return [tuple(row.values()) for row in table.to_pylist()]


@pytest.mark.parametrize("version", DRIVER_VERSIONS)
def test_each_statement_executes_once(server, version):
    with JdbcConnection(server.uri, version) as jdbc:
        for sql, expected_count in [
            ("CREATE TABLE t (a INTEGER)", 0),
            ("ALTER TABLE t ADD COLUMN b TEXT", 0),
            ("BEGIN", 0),
            ("INSERT INTO t VALUES (1, 'returning'), (2, NULL)", 2),
            ("COMMIT", 0),
            ("DELETE FROM t WHERE false", 0),
            ("SET TimeZone = 'UTC'", 0),
            ("CREATE TABLE u (a INTEGER); SELECT 1; DROP TABLE u", 0),
        ]:
            assert jdbc.execute_statement(sql) == expected_count, sql
        assert get_rows(jdbc.execute_statement("INSERT INTO t (a) VALUES (3) RETURNING a")) == [(3,)]
        assert get_rows(jdbc.execute_prepared("INSERT INTO t (a) VALUES (?) RETURNING a", 4)) == [(4,)]
        assert jdbc.execute_batch("INSERT INTO t (a) VALUES (?) RETURNING a", [[5], [6]]) == 2
        assert get_rows(jdbc.execute_statement("UPDATE t SET a = a * 10 WHERE a = 6 RETURNING a")) == [(60,)]
        move_rows = "WITH moved AS (DELETE FROM t WHERE a < ? RETURNING a) INSERT INTO t (a) FROM moved"
        assert jdbc.execute_batch(move_rows, [[3]]) == 2
        jdbc.execute_prepared("CREATE TABLE u (a INTEGER)")
        assert jdbc.execute_batch("DROP TABLE u", [[]]) == 0
        assert jdbc.execute_statement("FROM t ORDER BY a")["a"].to_pylist() == [1, 2, 3, 4, 5, 60]
        assert not server.flight_sql.statements


@pytest.mark.parametrize("version", DRIVER_VERSIONS[1:])
def test_every_statement_that_has_rows_delivers_them(server, client, version):
    client.execute_sql("CREATE TABLE t AS SELECT range AS a, range % 2 AS b FROM range(4)")
    with JdbcConnection(server.uri, version) as jdbc:
        for sql in (
            "EXPLAIN FROM t",
            "PIVOT t ON b USING sum(a)",
            "FROM (PIVOT t ON b USING sum(a))",
            "DESCRIBE t",
            "SHOW TABLES",
            "CALL range(2)",
            "CREATE OR REPLACE TEMP TABLE u AS FROM t; FROM u",
        ):
            actual = get_rows(jdbc.execute_statement(sql))
            assert len(actual) > 0
            if sql != "SHOW TABLES":  # it lists the session's temporary tables
                assert actual == get_rows(jdbc.execute_prepared(sql)) == client.execute_sql(sql), sql
        with pytest.raises(flight.FlightServerError, match="missing does not exist"):
            jdbc.execute_statement("FROM missing")


def test_enums_are_sent_as_strings(jdbc, client):
    columns = "e, [e] AS l, {'f': e} AS s, MAP {coalesce(e, 'low'): e} AS m, array_value(e) AS a"
    values = "SELECT unnest(['high', NULL, 'low'])::ENUM('low', 'high') AS e"
    jdbc.execute_statement(f"CREATE TABLE t AS SELECT {columns} FROM ({values})")
    expected = client.fetch_table(f"SELECT {columns} FROM (SELECT e::VARCHAR AS e FROM t)")
    assert jdbc.execute_statement("FROM t") == expected
    with contextlib.closing(PreparedStatement(jdbc, "FROM t")) as statement:
        assert statement.result_schema == expected.schema
    include_schema = (5, 1)  # DatabaseMetaData.getColumns reads the schemas of CommandGetTables
    [schema] = fetch_result(jdbc, "CommandGetTables", (3, "t"), include_schema)["table_schema"].to_pylist()
    assert pa.ipc.read_schema(pa.py_buffer(schema)) == expected.schema
    assert pa.types.is_dictionary(client.fetch_table("FROM t")["e"].type)  # plain Flight keeps DuckDB's types


VALUE_BY_TYPE = {
    "BOOLEAN": True,
    "TINYINT": -7,
    "UINTEGER": 4_000_000_000,
    "BIGINT": 2**62,
    "HUGEINT": 5,
    "FLOAT": 0.5,
    "DOUBLE": 0.1,
    "DECIMAL(9, 2)": decimal.Decimal("1.50"),
    "VARCHAR": "'); DROP TABLE t; --",
    "BLOB": b"\0\xff",
    "ENUM('low', 'high')": "high",
    "UUID": "00112233-4455-6677-8899-aabbccddeeff",
    "JSON": '{"a": 1}',
    "DATE": datetime.date(2024, 2, 29),
    "TIME": datetime.time(13, 14, 15, 16_000),
    "TIMESTAMP": datetime.datetime(2024, 2, 29, 13, 14, 15, 16_000),
    "TIMESTAMP_NS": datetime.datetime(2024, 2, 29, 13, 14, 15, 16_000),
    "INTEGER[]": [1, None, 3],
}


def test_parameters_have_types_that_the_driver_can_bind(jdbc):
    columns = ", ".join(f"c{index} {sql_type}" for index, sql_type in enumerate(VALUE_BY_TYPE))
    jdbc.execute_statement(f"CREATE TEMP TABLE t ({columns})")
    rows = [tuple(VALUE_BY_TYPE.values()), (None,) * len(VALUE_BY_TYPE)]
    assert jdbc.execute_batch(f"INSERT INTO t VALUES ({', '.join('?' * len(VALUE_BY_TYPE))})", rows) == 2
    assert get_rows(jdbc.execute_statement("FROM t")) == rows
    for index, value in enumerate(rows[0]):
        assert get_rows(jdbc.execute_prepared(f"SELECT c1 FROM t WHERE c{index} = ? LIMIT ?", value, 5)) == [(-7,)]
    assert len(jdbc.execute_prepared("FROM t WHERE c1 = ?", 249)) == 0  # as a TINYINT, it would wrap around to -7


def test_types_without_a_converter_are_bound_as_text(jdbc):
    jdbc.execute_statement("CREATE TABLE t (i INTERVAL, m MAP(TEXT, INT), s STRUCT(a INT), z TIMESTAMPTZ)")
    jdbc.execute_statement("SET TimeZone = 'Asia/Tokyo'")
    jdbc.execute_prepared(
        "INSERT INTO t VALUES (?, ?, ?, ?)", "1 day", "{k=1}", "{a: 2}", datetime.datetime(1970, 1, 2)
    )
    query = "SELECT epoch(i), m['k'], s.a, epoch(z), ? || '!' FROM t"
    assert get_rows(jdbc.execute_prepared(query, "text")) == [(86_400, 1, 2, 86_400, "text!")]


def test_tree_functions_take_parameters(jdbc, client):
    jdbc.execute_statement(f"CREATE TABLE t AS {DATASET_QUERY}")
    jdbc.execute_prepared("CREATE TABLE m AS FROM train_tree('t', ?, max_depth := ?, prune := ?)", "y", 2, "none")
    assert client.fetch_table("FROM m") == client.fetch_table(
        "FROM train_tree('t', 'y', max_depth := 2, prune := 'none')"
    )
    query = "SELECT predict('m', {'x': ?::DOUBLE, 'c': ?}), predict_proba('m', t, ?) FROM t WHERE id = ?"
    assert get_rows(jdbc.execute_prepared(query, 9, "c1", "true", 0)) == [(True, 0)]


@pytest.mark.parametrize(
    ("sql", "expected_types"),
    [
        ("SELECT year(?), CAST(? AS DECIMAL(4, 1)), ?::INT[]", "string decimal128(4,1) list<item:int64>"),
        ("SELECT range * ?, [1][?:range] FROM range(?::INT) LIMIT ?", "double string int64 int64"),
        ("SELECT year($day), $Factor * 2, $day", "string double"),
        ("FROM train_boosted_trees(?, 'y', learning_rate => ?, exclude := ?)", "string double list<item:string>"),
    ],
)
def test_unresolved_parameters_are_typed_by_adjacent_tokens(jdbc, sql, expected_types):
    actual_types = PreparedStatement(jdbc, sql).parameter_schema.types
    assert [str(dtype).replace(" ", "") for dtype in actual_types] == expected_types.split()


def test_preparing_neither_executes_nor_aborts_a_transaction(jdbc):
    jdbc.execute_statement("BEGIN; CREATE TABLE t (a INTEGER)")
    for sql in "INSERT INTO t VALUES (?) RETURNING a", "EXPLAIN ANALYZE INSERT INTO t VALUES (1)", "FROM range(?)":
        PreparedStatement(jdbc, sql).close()
    assert jdbc.execute_prepared("INSERT INTO t VALUES (?)", 2) == 1
    jdbc.execute_statement("COMMIT")
    assert get_rows(jdbc.execute_statement("FROM t")) == [(2,)]


def test_sql_info_has_the_types_that_the_driver_casts_to(jdbc, client):
    """ArrowDatabaseMetadata requests all entries, and casts each to a Java class."""
    table = fetch_result(jdbc, "CommandGetSqlInfo")
    codes = table["info_name"].to_pylist()
    values = table["value"].combine_chunks()
    assert codes == [0, 1, 2, 3, 4, 5, 8, 9, 10, 11, 100, 101, *range(500, 577)]
    codes_by_member = {
        "string_value": [0, 1, 2, 504, 513, 514, 529, 530, 531],
        "bigint_value": [*range(541, 556), *range(557, 563)],
        "int32_bitmask": [
            8,
            100,
            101,
            503,
            505,
            507,
            522,
            525,
            526,
            528,
            533,
            534,
            535,
            538,
            540,
            564,
            *range(567, 572),
        ],
        "string_list": [508, 509, 510, 511, 512],
        "int32_to_int32_list_map": [517],
    }
    expected_members = {code: member for member, member_codes in codes_by_member.items() for code in member_codes}
    members = [values.type.field(type_code).name for type_code in values.type_codes.to_pylist()]
    assert members == [expected_members.get(code, "bool_value") for code in codes]
    entries = dict(zip(codes, values.to_pylist(), strict=True))
    functions = {name for (name,) in client.execute_sql("SELECT upper(function_name) FROM duckdb_functions()")}
    assert functions >= {name for code in range(509, 513) for name in entries[code]}
    assert "PIVOT" in entries[508]


@pytest.mark.parametrize("version", DRIVER_VERSIONS)
def test_the_driver_is_not_told_of_transactions(server, version):
    """Its commit and rollback are empty methods."""
    with JdbcConnection(server.uri, version) as jdbc:
        entries = dict(get_rows(fetch_result(jdbc, "CommandGetSqlInfo")))
    assert (entries[562], entries[563], entries[564]) == (0, False, 0b1)


def test_setting_the_catalog_keeps_the_schema(jdbc):
    """The driver sends the catalog on connecting, and again in each ArrowFlightMetaImpl.connectionSync."""
    jdbc.execute_statement("CREATE SCHEMA s; USE s")
    assert set_session_options(jdbc, catalog="memory") == {}
    assert set_session_options(jdbc, catalog="other") == {"catalog": 2}
    assert get_rows(jdbc.execute_statement("SELECT current_database(), current_schema()")) == [("memory", "s")]
