"""Each transform must equal its own name, evaluated by DuckDB."""

import duckdb
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import TreeError
from duckdb_tree.features.calendar import CalendarParts
from duckdb_tree.features.chunks import FeaturePlan
from duckdb_tree.features.lists import JoinedList, ListElements
from duckdb_tree.features.nested import ArrayElements, StructFields
from duckdb_tree.features.words import Words

DATABASE = duckdb.connect()
DATABASE.execute("SET TimeZone = 'UTC'")
SPECIAL_TIMES = """(VALUES ('infinity'), ('-infinity'), (NULL), ('1969-12-31 23:59:59.9999995'),
    ('1969-12-31 23:59:59.9999996'), ('2020-12-31 23:59:59.9999995'), ('2020-12-31 23:59:59.9999994'),
    ('2021-03-28 00:59:59'), ('2021-03-28 01:00:00'), ('2021-10-31 01:00:00'), ('2060-07-01 22:30:00'),
    ('1850-01-01 23:07:00'), ('1500-03-01 00:00:00'), ('0044-03-15 (BC) 12:00:00'), ('90000-03-01 01:02:03'))"""


def assert_features_match_names(features, source, *parameters):
    DATABASE.execute(f"CREATE OR REPLACE TABLE t AS {source}", parameters)
    table = DATABASE.sql("FROM t").to_arrow_table()
    arrays = FeaturePlan(features).compute_arrays(lambda column: table[column.name].combine_chunks())
    for feature, array in zip(features, arrays, strict=True):
        expected = DATABASE.sql(f"SELECT {feature.name} FROM t").to_arrow_table().column(0)
        assert array.to_pylist() == expected.to_pylist(), feature.name


@pytest.mark.parametrize(
    ("sql_type", "time_zone"),
    [(sql_type, "UTC") for sql_type in ("DATE", "TIMESTAMP", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS")]
    + [("TIMESTAMPTZ", zone) for zone in ("UTC", "Europe/Berlin", "Australia/Lord_Howe", "PST", "GMT+3", "Etc/GMT+3")]
    + [("TIMESTAMPTZ_NS", "Asia/Kathmandu")],
)
def test_calendar_parts(sql_type, time_zone):
    random_time = "make_timestamp((hash(range) % 18e15::UBIGINT)::BIGINT - 9e15::BIGINT)::VARCHAR"
    source = f"""SELECT try_cast(value AS {sql_type}) AS x
        FROM (SELECT {random_time} AS value FROM range(2000) UNION ALL FROM {SPECIAL_TIMES})"""
    assert_features_match_names(CalendarParts.derive_features(Column("x", sql_type), time_zone), source)


@given(st.lists(st.none() | st.text() | st.text("aΣİ 漢\0é'"), min_size=1), st.booleans())
@example(["ΟΔΟΣ İI", "", None, "a\0b", "漢字a漢ไทย", "\u1c89\ua7cb\U00010d50"], True)
def test_words(texts, splits_unspaced):
    words = Words((Column("x", "VARCHAR"),), splits_unspaced).create_feature()
    features = [words, ListElements((words,)).create_feature("a")]
    assert_features_match_names(features, "SELECT unnest(?::VARCHAR[]) AS x", texts)


@given(st.lists(st.none() | st.lists(st.sampled_from([None, "", "a", "A", "it's", "\0", "a\x1fb"])), min_size=1))
def test_lists(lists):
    column = Column("x", "VARCHAR[]")
    features = [ListElements((column,)).create_feature(element) for element in ("", "a", "it's", "\0")]
    joined = JoinedList((column,)).create_feature()
    assert_features_match_names([*features, joined], "SELECT unnest(?::VARCHAR[][]) AS x", lists)
    [texts] = joined.transform.compute_arrays([pa.array(lists, pa.list_(pa.string()))], [""])
    expected = [items and [None if item == "a\x1fb" else item for item in items] for items in lists]
    assert JoinedList.split_texts(texts).to_pylist() == expected


@given(st.lists(st.none() | st.lists(st.none() | st.floats(allow_nan=False), min_size=3, max_size=3), min_size=1))
def test_array_elements(arrays):
    features = ArrayElements.derive_features(Column("x", "DOUBLE[3]"), "UTC")
    assert_features_match_names(features, "SELECT unnest(?::DOUBLE[][])::DOUBLE[3] AS x", arrays)


def test_nested_structs():
    sql_type = 'STRUCT("it\'s" STRUCT(d DATE, tags INTEGER[]))'
    [inner] = StructFields.derive_features(Column("x", sql_type), "UTC")
    date, tags = StructFields.derive_features(inner, "UTC")
    features = [date, *CalendarParts.derive_features(date, "UTC"), ListElements((tags,)).create_feature("-1")]
    values = "[NULL, row(NULL), row(row(NULL, NULL)), row(row(DATE '2020-02-29', [-1, NULL]))]"
    assert_features_match_names(features, f"SELECT unnest({values}::{sql_type}[]) AS x")


def test_too_wide_array_is_refused():
    with pytest.raises(TreeError, match="100,000 elements, over the limit of 10,000"):
        ArrayElements.derive_features(Column("x", "FLOAT[100000]"), "UTC")
