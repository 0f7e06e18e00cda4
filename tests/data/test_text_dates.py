"""Dates that are stored as text, against the values from which the text was formatted."""

from datetime import datetime, timedelta

import duckdb
import pyarrow as pa
import pytest

from duckdb_tree.data.text_dates import DateTextError, find_date_text

TIMESTAMPS = [datetime(2019, 11, 28, 13, 5, 9, 250_000) + timedelta(days=7 * i, hours=i) for i in range(60)]


def evaluate_cast(cast, texts):
    with duckdb.connect() as connection:
        connection.register("input", pa.table({'the "day"': texts}))
        connection.execute("SET TimeZone = 'UTC'")
        return [value for (value,) in connection.sql(f"SELECT {cast}::TIMESTAMP FROM input").fetchall()]


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        " %Y/%m/%d ",
        "%Y.%m.%d",
        "%Y%m%d",
        "%Y%m%dT%H%M%S",
        "%Y%m%dT%H%M%SZ",
        "%Y%m%d%H%M%S",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y-%m-%d %H:%M:%S+00:00",
        "%Y-%m-%d %H:%M UTC",
        "%d/%m/%Y",
        "%d.%m.%Y %H:%M",
        "%m/%d/%Y %I:%M:%S %p",
        "%m/%d/%y",
        "%d-%b-%y",
        "%d%b%Y",
        "%B %d, %Y",
        "%A, %d %B %Y",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%a %b %d %H:%M:%S +0000 %Y",
        "%d/%b/%Y:%H:%M:%S +0000",
        "%Y年%m月%d日",
        "%Y-%m",
        "%b-%Y",
    ],
)
def test_cast_restores_the_values(date_format):
    texts = [timestamp.strftime(date_format) for timestamp in TIMESTAMPS]
    [cast] = find_date_text(pa.array(texts).unique()).format_casts('the "day"')
    assert evaluate_cast(cast, texts) == [datetime.strptime(text, date_format) for text in texts]


def test_cast_covers_mixed_formats_and_other_text():
    texts = ["2020-01-31", "2020-02-01 10:30:00", "3 Feb 2020", "unknown"]
    [cast] = find_date_text(pa.array(texts)).format_casts('the "day"')
    expected = [datetime(2020, 1, 31), datetime(2020, 2, 1, 10, 30), datetime(2020, 2, 3), None]
    assert evaluate_cast(cast, texts) == expected


@pytest.mark.parametrize("texts", [["01/02/2024", "03/04/2024"], ["13/02/2024", "14/02/2024", "02/13/2024"]])
def test_order_of_day_and_month_is_never_guessed(texts):
    dates = find_date_text(pa.array(texts))
    assert dates.alternatives == [["%d/%m/%Y"], ["%m/%d/%Y"]]
    assert "do not determine the order" in str(DateTextError({"day": dates}))


@pytest.mark.parametrize(
    "texts",
    [
        ["3.11.2", "3.12.1", "1.2.10"],
        ["10.0.0.1", "10.1.1.12"],
        ["10-19", "20-29", "5-9"],
        ["Jan", "Feb", "May"],
        ["2019", "2020"],
        ["2019.10", "2020.11"],
        ["4-4-2", "4-3-3", "3-5-2"],
        ["555-12-2020", "40-47-84"],
        ["20209901", "19876543"],
        ["2020-01-31", "red", "green"],
        [],
    ],
)
def test_other_text_is_not_a_date(texts):
    assert find_date_text(pa.array(texts, pa.string())) is None
