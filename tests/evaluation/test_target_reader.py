"""Evaluation on labels that the model does not know."""

import pytest

from tests.support.sql import assert_query_error, fetch_value, train_unpruned_tree


def create_inputs(connection, label, options=""):
    connection.execute(f"""CREATE TABLE t AS SELECT i % 2 AS g, i AS x, if(i < 20, 'low', 'high') AS y
        FROM range(40) r(i); CREATE TABLE s AS SELECT * REPLACE ({label} AS y) FROM t WHERE x < 30""")
    train_unpruned_tree(connection, options)


@pytest.mark.parametrize("options", ["", "group_by := 'g'"])
@pytest.mark.parametrize("function", ["tree_evaluate", "tree_confusion", "tree_sweep_thresholds"])
@pytest.mark.parametrize("spelling", ["low.", "LOW", "\tlow", '"low"'])
def test_other_spelling_of_a_class_is_rejected(connection, options, function, spelling):
    create_inputs(connection, f"if(x = 3, '{spelling}', y)", options)
    assert_query_error(connection, f"FROM {function}('m', 's')", repr(spelling), "the model spells 'low'")


def test_labels_without_any_class_of_the_model_are_rejected(connection):
    create_inputs(connection, "y[1]")
    assert_query_error(connection, "FROM tree_evaluate('m', 's')", "'h', 'l'", "'high', 'low'")


def test_new_class_counts_as_an_error(connection):
    create_inputs(connection, "if(x < 3, 'low+' || x, y)")
    assert fetch_value(connection, "SELECT accuracy FROM tree_evaluate('m', 's')") == pytest.approx(0.9)
