from tests.support.sql import fetch_value, train_on_values


def test_text_names_weights_as_a_reason_for_skipped_rows(connection):
    connection.execute(
        """CREATE TABLE t AS SELECT i AS x, i % 4 AS w, i > 9 AS y FROM range(20) r(i);
        CREATE TABLE m AS FROM train_tree('t', 'y', weight := 'w')"""
    )
    expected = "Skipped 5 rows with a missing target, or a missing or zero weight"
    assert expected in fetch_value(connection, "SELECT tree_text('m')").splitlines()


def test_text_nests_conditions_and_escapes_line_breaks(connection):
    train_on_values(connection, "(1, 'low'), (1, 'low'), (1, 'high'), (5, 'two\nlines'), (9, 'high'), (9, NULL)")
    assert fetch_value(connection, "SELECT tree_text('m')").splitlines() == [
        "Tree for y: 3 leaves, depth 2",
        "Skipped 1 row with a missing target",
        "all rows: high (40.0% of 5 rows)",
        "├─ x <= 3 → low (66.7% of 3 rows)",
        "└─ x > 3: high (50.0% of 2 rows)",
        "   ├─ x <= 7 → two\\nlines (100.0% of 1 row)",
        "   └─ x > 7 → high (100.0% of 1 row)",
    ]
