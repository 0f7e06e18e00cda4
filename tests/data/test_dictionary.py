"""Dictionary encoding of categories."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support.sql import count_errors, train_unpruned_tree


@given(texts=st.lists(st.text("ab\0é", max_size=40), min_size=2, max_size=20, unique=True))
def test_strings_that_differ_in_any_byte_are_distinct_categories(any_connection, texts):
    any_connection.execute("CREATE OR REPLACE TABLE t AS SELECT unnest(?) AS x, x AS y", [texts])
    train_unpruned_tree(any_connection)
    assert count_errors(any_connection) == 0
