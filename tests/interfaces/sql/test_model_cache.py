"""An edited node table is never answered from the cache."""

import pytest

from tests.support.sql import fetch_value, train_on_values


@pytest.mark.parametrize(
    ("collation", "edit"),
    [("nocase", "upper(c)"), ("noaccent", "strip_accents(c)"), ("nocase.noaccent", "upper(strip_accents(c))")],
)
def test_edit_that_a_collation_ignores_changes_the_prediction(any_connection, collation, edit):
    train_on_values(any_connection, "('é', 'a'), ('à', 'b'), ('à', 'b')", "min_leaf_rows := 1")
    query = "SELECT predict('m', {'x': 'é'})"
    any_connection.execute(f"SET default_collation = '{collation}'")
    try:
        assert fetch_value(any_connection, query) == "a"
        any_connection.execute(f"UPDATE m SET categories = [{edit} FOR c IN categories]")
        assert fetch_value(any_connection, query) == "b"
    finally:
        any_connection.execute("RESET default_collation")
