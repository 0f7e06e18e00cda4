"""tree_rules. tests/conversion/test_sql.py checks the rules' routing."""

import pytest

from tests.support.sql import assert_query_error, fetch_column, fetch_rows, train_on_values


def test_rules_merge_conditions_and_report_rate_and_lift(connection):
    train_on_values(connection, "(1, 'a'), (1, 'a'), (1, 'a'), (3, 'b'), (3, 'b'), (3, 'b'), (3, 'a'), (5, 'a')")
    assert fetch_rows(connection, "FROM tree_rules('m', label := 'b')") == [
        (1, "x <= 2", "a", 3, 0, 0, 0),
        (3, "(x > 2 AND x <= 4 OR x IS NULL)", "b", 4, 0.75, 0.75, 2),
        (4, "x > 4", "a", 1, 0, 0, 0),
    ]
    assert fetch_column(connection, "SELECT lift FROM tree_rules('m')") == [1.6, 2, 1.6]
    assert_query_error(connection, "FROM tree_rules('m', tree_id := 1)", "tree_rules: the model has no tree_id 1")


def test_probability_is_weighted_and_rate_is_unweighted(connection):
    values = "(1, 'a'), (1, 'a'), (1, 'a'), (1, 'b'), (2, 'a')"
    train_on_values(connection, values, "class_weight := MAP {'a': 1, 'b': 9}")
    [first_rule, _] = fetch_rows(connection, "SELECT prediction, probability, rate, lift FROM tree_rules('m')")
    assert first_rule == pytest.approx(("b", 0.75, 0.25, 1.25))
