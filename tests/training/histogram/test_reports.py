import pytest

from tests.support.sql import assert_query_error, fetch_rows
from tests.support.tables import create_mixed_table


@pytest.mark.parametrize("name", ["small", "flag", "city"])
def test_count_table_equals_group_by(any_connection, name):
    create_mixed_table(any_connection, 50_000)
    query = f"SELECT '{name}', {name}::VARCHAR, y, count(*) FROM t GROUP BY ALL ORDER BY ALL"
    expected = fetch_rows(any_connection, query)
    assert fetch_rows(any_connection, f"FROM count_table('t', 'y') WHERE predictor = '{name}' ORDER BY ALL") == expected


def test_count_table_equals_group_by_for_several_features_with_many_bins(connection):
    columns = "i % 128 AS a, i % 201 AS b, i % 5 AS c, i % 3 = 0 AS y"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(9000) r(i)")
    query = "SELECT name, value::VARCHAR, y::VARCHAR, count(*) FROM (UNPIVOT t ON a, b, c) GROUP BY ALL"
    assert sorted(fetch_rows(connection, "FROM count_table('t', 'y')")) == sorted(fetch_rows(connection, query))


@pytest.mark.parametrize("row_count", [1, 8, 13, 300_001])
def test_bit_i_of_a_bitmap_is_row_i(any_connection, row_count):
    create_mixed_table(any_connection, row_count)
    call = "build_bitmaps('t', features := ['small', 'flag'])"
    bitmaps = fetch_rows(any_connection, f"SELECT predictor, value, row_count, bitmap::VARCHAR FROM {call}")
    assert sum(count for _, _, count, _ in bitmaps) == 2 * row_count
    for name, text, count, bits in bitmaps:
        matches = fetch_rows(any_connection, f"SELECT {name}::VARCHAR IS NOT DISTINCT FROM ? FROM t", text)
        assert bits == "".join("01"[match] for (match,) in matches)
        assert count == bits.count("1")


def test_bitmaps_over_the_size_limit_are_rejected(connection):
    connection.execute("CREATE TABLE t AS SELECT i AS x FROM range(400000) r(i)")
    assert_query_error(connection, "FROM build_bitmaps('t', max_bins := 60000)", "2 GB", "max_bins")
