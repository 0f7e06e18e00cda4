"""One default model serves rows that are later than the training rows, and rows among them."""

import pytest

from tests.support.boosting import create_new_rows, create_table, store_model
from tests.support.sql import fetch_column, fetch_value

DAY = "DATE '2025-01-01' + (i // 20)::INTEGER AS day"


def split_rows(connection, target):
    """Of 250 days, the last 50 are `later`. Every fourth row of the others is `among`, and the rest are `t`."""
    create_table(connection, 5000, f"i, {DAY}, u(1) AS x, {target} AS y", name="all_rows")
    conditions = {"t": "i < 4000 AND i % 4 > 0", "among": "i < 4000 AND i % 4 = 0", "later": "i >= 4000"}
    for name, condition in conditions.items():
        connection.execute(f"CREATE TABLE {name} AS SELECT * EXCLUDE (i) FROM all_rows WHERE {condition}")


def fetch_rmse(connection, source):
    return fetch_value(connection, f"SELECT rmse FROM tree_evaluate('m', '{source}')")


def test_the_noise_of_single_days_is_learned_only_for_those_days(connection):
    """A day's effect has a deviation of 289, and the last training day's is extreme."""
    split_rows(connection, "x + if(i // 20 = 199, 1500, hash(i // 20) % 1000)::DOUBLE")
    store_model(connection)
    assert fetch_rmse(connection, "later") < 1.2 * 289
    assert fetch_rmse(connection, "among") < 0.3 * 289


def test_a_shift_of_level_holds_for_later_rows(connection):
    split_rows(connection, "x + if(i > 2400, 3000, 0) + u(2) / 10")
    store_model(connection)
    assert fetch_rmse(connection, "later") < 100


def test_the_weekly_cycle_continues(connection):
    split_rows(connection, "x + if(isodow(day) > 5, 3000, 0) + u(2) / 10")
    store_model(connection)
    assert fetch_rmse(connection, "later") < 100


@pytest.mark.parametrize(("exclusion", "expected"), [("", {"week", "x"}), (", exclude := ['week']", {"x"})])
def test_the_order_column_is_a_feature_unless_excluded(connection, exclusion, expected):
    create_table(connection, 2000, "i // 20 AS week, u(1) AS x, x + 50.0 * week AS y")
    store_model(connection, f"order_by := 'week', effort := 'low'{exclusion}")
    assert set(fetch_column(connection, "SELECT feature FROM m WHERE depth > 0")) == expected


def test_keys_and_text_do_not_predict_a_random_target(connection):
    text = "'w' || u(3) || ' w' || u(4) || ' w' || u(5) AS note"
    columns = f"u(1) AS user_id, 'item' || u(2) % 300 AS item, {text}, u(6) < 500 AS y"
    create_table(connection, 3000, columns)
    create_new_rows(connection, columns, 5000)
    store_model(connection)
    assert fetch_value(connection, "SELECT loss / baseline_loss FROM tree_evaluate('m', 'new_rows')") < 1.01
    assert fetch_value(connection, "SELECT list_min((info->'validation_loss')::DOUBLE[]) FROM m LIMIT 1") > 0.685
