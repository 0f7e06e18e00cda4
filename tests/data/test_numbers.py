"""Conversion of numerical values to doubles."""

from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st

from tests.support.sql import fetch_value, train_unpruned_tree


@given(digits=st.integers(-(10**37), 10**37), scale=st.integers(0, 37))
def test_decimal_conversion_matches_duckdb_cast(any_connection, digits, scale):
    decimal = f"'{Decimal(f'{digits}e-{scale}'):f}'::DECIMAL(38, {scale})"
    any_connection.execute(
        f"""CREATE OR REPLACE TABLE t AS SELECT unnest([nextafter(d, '-inf'), d, nextafter(d, 'inf')]) AS x,
        unnest(['below', 'at', 'above']) AS y FROM (SELECT {decimal}::DOUBLE AS d)"""
    )
    train_unpruned_tree(any_connection)
    assert fetch_value(any_connection, f"SELECT predict('m', {{'x': {decimal}}})") == "at"
