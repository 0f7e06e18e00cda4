"""Quantile binning of numerical columns."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.sql import fetch_rows, fetch_value
from tests.support.tables import format_uniform_sql

DISTRIBUTIONS = {
    "uniform": "u",
    "skewed": "exp(30 * u)",
    "both signs": "tan(3.1 * (u - 0.5))",
    "far from zero": "1e9 + u",
    "with a sentinel": "if(u < 0.01, 1e15, 100 + u)",
    "mostly zero": "if(u < 0.95, 0, u)",
    "with infinities": "CASE WHEN u < 0.01 THEN '-inf'::DOUBLE WHEN u > 0.99 THEN 'inf'::DOUBLE ELSE u END",
}


def fetch_bins(connection, options=""):
    """Return the minimum value, maximum value and row count of each bin."""
    query = f"SELECT trim(value, '[]').split(', ')::DOUBLE[], row_count FROM count_table('t', 'y'{options})"
    return [(bounds[0], bounds[-1], row_count) for bounds, row_count in fetch_rows(connection, query)]


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_bins_are_balanced_and_match_sql_aggregates(connection, distribution):
    uniform_sql = f"SELECT {format_uniform_sql(1)} AS u FROM range(100000) r(i)"
    connection.execute(f"CREATE TABLE t AS SELECT {DISTRIBUTIONS[distribution]} AS x, 'a' AS y FROM ({uniform_sql})")
    bins = fetch_bins(connection)
    assert 180 < len(bins) <= 255
    assert max(row_count for low, high, row_count in bins if low < high) < 2500
    assert sum(row_count for *_, row_count in bins) == 100_000
    for low, high, row_count in bins[::9]:
        query = "SELECT min(x), max(x), count(*) FROM t WHERE x BETWEEN ? AND ?"
        assert fetch_rows(connection, query, low, high) == [(low, high, row_count)]


@given(values=st.lists(st.floats(allow_nan=False), min_size=1, max_size=60), extra_bins=st.integers(-3, 2))
def test_each_distinct_value_has_its_own_bin_within_max_bins(connection, values, extra_bins):
    connection.execute("CREATE OR REPLACE TABLE t AS SELECT unnest(?::DOUBLE[]) AS x, 'a' AS y", [values])
    max_bins = max(2, len(set(values)) + extra_bins)
    bins = fetch_bins(connection, f", max_bins := {max_bins}")
    assert len(bins) <= max_bins
    assert [sum(low <= x <= high for x in values) for low, high, _ in bins] == [row_count for *_, row_count in bins]
    if len(set(values)) <= max_bins:
        assert [low for low, *_ in bins] == sorted(set(values))


def test_bin_count_can_exceed_uint8(connection):
    connection.execute("CREATE TABLE t AS SELECT sqrt(i) AS x, 'a' AS y FROM range(5000) r(i)")
    assert fetch_value(connection, "SELECT count(*) FROM count_table('t', 'y', max_bins := 5000)") == 5000
