"""group_by. The oracle is the same function on each group's rows alone."""

import json
from xml.etree import ElementTree

import pytest

from duckdb_tree.learners import grouped
from tests.support.sql import assert_query_error, fetch_column, fetch_rows, fetch_value
from tests.support.tables import UNIFORM, VALUES_BY_TYPE, create_mixed_table

KEYS = ["'a'", "'it''s <b>'", "'one class'", "'one row'", "'two classes'", "NULL"]
CALLS = {
    "tree": "train_tree('{}', 'y'{})",
    "weighted": "train_tree('{}', 'y', weight := 'amount', class_weight := 'balanced', prune := 'mdl'{})",
    "regression": "train_tree('{}', 'amount'{}, task := 'regression')",
    "forest": "train_forest('{}', 'y', trees := 3, max_depth := 4{})",
    "boosted": "train_boosted_trees('{}', 'y', trees := 3{})",
    "poisson": "train_boosted_trees('{}', 'small', trees := 2, loss := 'poisson', exclude := ['y']{})",
}


def create_grouped_table(connection):
    """The groups differ in their classes, categories, missing values and skipped rows."""
    create_mixed_table(connection, 900)
    connection.execute(
        """CREATE OR REPLACE TABLE t AS
        SELECT * REPLACE (
            CASE WHEN g = 'one class' THEN 'only' WHEN g = 'two classes' THEN greatest(y, 'class 1')
                WHEN g = 'no target' OR (g = 'a' AND i % 50 = 1) THEN NULL ELSE y END AS y,
            city || if(g = 'a', ' of a', '') AS city,
            CASE WHEN g = 'no target' THEN NULL ELSE amount END AS amount,
            CASE WHEN g = 'no target' THEN NULL ELSE small + 1 END AS small
        ), CASE WHEN i % 3 > 0 THEN amount WHEN g = 'a' THEN 'nan'::DOUBLE END AS gaps
        FROM (
            SELECT *, rowid AS i, CASE WHEN i = 0 THEN 'one row' WHEN i % 100 = 2 THEN 'no target'
                ELSE ['a', 'it''s <b>', 'one class', 'two classes', NULL][1 + i % 7 % 5] END AS g
            FROM t
        );
        ALTER TABLE t DROP i"""
    )


def train_grouped(connection, call=CALLS["tree"]):
    create_grouped_table(connection)
    connection.execute(f"CREATE OR REPLACE TABLE m AS FROM {call.format('t', ", group_by := 'g'")}")


def train_alone(connection, key, call=CALLS["tree"]):
    connection.execute(
        f"CREATE OR REPLACE TABLE part AS SELECT * EXCLUDE (g) FROM t WHERE g IS NOT DISTINCT FROM {key}"
    )
    connection.execute(f"CREATE OR REPLACE TABLE alone AS FROM {call.format('part', '')}")


def select_group(table, key):
    return f"SELECT * EXCLUDE (group_key) FROM {table} WHERE group_key IS NOT DISTINCT FROM {key}"


def fetch_comparable_nodes(connection, query):
    """Return the nodes without the keys of their info that only a group's model has."""
    nodes = connection.sql(f"FROM ({query}) ORDER BY tree_id, node_id").to_arrow_table().to_pylist()
    for node in nodes:
        node["info"] = node["info"] and json.loads(node["info"]) | {"group_by": None, "group_by_type": None}
    return nodes


@pytest.mark.parametrize("name", CALLS)
def test_each_model_and_its_scores_equal_those_of_the_group_alone(connection, udf_connection, name):
    train_grouped(connection, CALLS[name])
    train_grouped(udf_connection, CALLS[name])
    assert fetch_rows(udf_connection, "FROM m") == fetch_rows(connection, "FROM m")
    assert fetch_value(connection, "SELECT count(DISTINCT [group_key]) FROM m") == len(KEYS)
    scores = "predict('{0}', r), predict_explain('{0}', r), predict_explain('{0}', r, method := 'path', top_k := 2)"
    scores += ", predict_proba('{0}', r)" * (name not in ("regression", "poisson"))
    query = f"SELECT g, {scores.format('m')} FROM t AS r"
    grouped_scores = fetch_rows(connection, query)
    assert fetch_rows(udf_connection, query) == grouped_scores
    for key in KEYS:
        train_alone(connection, key, CALLS[name])
        assert fetch_comparable_nodes(connection, select_group("m", key)) == fetch_comparable_nodes(
            connection, "FROM alone"
        )
        value = fetch_value(connection, f"SELECT {key}")
        expected_scores = fetch_rows(connection, f"SELECT {scores.format('alone')} FROM part AS r")
        assert [row[1:] for row in grouped_scores if row[0] == value] == expected_scores
    assert {value for row in grouped_scores if row[0] == "no target" for value in row[1:]} == {None}
    exported = fetch_value(connection, "SELECT tree_sql('m')")
    assert fetch_column(connection, f"SELECT {exported} FROM t") == [row[1] for row in grouped_scores]


def test_a_group_with_one_row_or_one_class_is_a_leaf(connection):
    train_grouped(connection)
    query = "SELECT group_key, is_leaf, prediction = 'only' FROM m WHERE group_key LIKE 'one%'"
    assert fetch_rows(connection, query) == [("one class", True, True), ("one row", True, False)]


def test_only_grouped_results_have_a_group_key(connection):
    train_grouped(connection)
    train_alone(connection, "'a'")
    for call in ("{}", "tree_importance('{}')", "tree_rules('{}')", "tree_evaluate('{}', 't')"):
        grouped_columns, columns = (connection.sql(f"FROM {call.format(name)}").columns for name in ("m", "alone"))
        assert grouped_columns == ["group_key", *columns]


REPORTS = [
    "tree_evaluate('{model}', '{rows}')",
    "tree_confusion('{model}', '{rows}')",
    "tree_importance('{model}')",
    "tree_importance('{model}', '{rows}')",
    "tree_rules('{model}')",
    "tree_detect_drift('{model}', '{rows}')",
]


def test_reports_equal_those_of_each_group_alone(any_connection):
    train_grouped(any_connection)
    for index, report in enumerate(REPORTS):
        any_connection.execute(f"CREATE TABLE report_{index} AS FROM {report.format(model='m', rows='t')}")
    any_connection.execute("DELETE FROM report_5 WHERE feature = 'g'")  # the drift of the group column
    any_connection.execute("CREATE TABLE pruned AS FROM tree_prune('m', max_leaves := 2)")
    for key in ("'a'", "'one class'", "NULL"):
        train_alone(any_connection, key)
        for index, report in enumerate(REPORTS):
            expected = fetch_rows(any_connection, f"FROM {report.format(model='alone', rows='part')}")
            assert fetch_rows(any_connection, select_group(f"report_{index}", key)) == expected
        expected = fetch_comparable_nodes(any_connection, "FROM tree_prune('alone', max_leaves := 2)")
        assert fetch_comparable_nodes(any_connection, select_group("pruned", key)) == expected
    assert fetch_value(any_connection, "SELECT count(predict('pruned', t)) FROM t") == 891


def test_evaluation_ignores_the_rows_of_other_groups(connection):
    train_grouped(connection, CALLS["regression"])
    train_alone(connection, "'a'", CALLS["regression"])
    connection.execute(
        """CREATE VIEW changed AS SELECT * REPLACE (
            CASE g WHEN 'no target' THEN 'inf'::DOUBLE WHEN 'one class' THEN NULL ELSE amount END AS amount
        ) FROM t;
        CREATE TABLE report AS FROM tree_evaluate('m', 'changed', weight := 'small')"""
    )
    expected = fetch_rows(connection, "FROM tree_evaluate('alone', 'part', weight := 'small')")
    assert fetch_rows(connection, select_group("report", "'a'")) == expected
    assert fetch_column(connection, "SELECT group_key FROM report WHERE row_count = 0") == ["one class"]


def test_evaluation_counts_classes_that_only_other_groups_have(connection):
    train_grouped(connection)
    connection.execute("UPDATE t SET y = if(flag, 'only', 'unseen') WHERE small = 2 AND y NOTNULL")
    connection.execute("CREATE VIEW alone AS SELECT * EXCLUDE (group_key) FROM m WHERE group_key = 'a'")
    connection.execute("CREATE VIEW part AS FROM t WHERE g = 'a'")
    expected = fetch_rows(connection, "FROM tree_confusion('alone', 'part', label := 'class 0', threshold := 0.2)")
    assert {"only", "unseen"} < {row[0] for row in expected}
    call = "tree_confusion('m', 't', label := 'class 0', threshold := 0.2)"
    assert fetch_rows(connection, select_group(call, "'a'")) == expected


def test_an_invalid_node_is_reported_with_its_group(connection):
    connection.execute(
        """CREATE OR REPLACE TABLE t AS SELECT i % 3 AS g, i AS x, i > 50 AS y FROM range(90) AS numbers(i);
        CREATE OR REPLACE TABLE m AS FROM train_tree('t', 'y', group_by := 'g');
        UPDATE m SET prediction = NOT prediction WHERE group_key = 1 AND node_id = 2"""
    )
    assert_query_error(connection, "SELECT predict('m', t) FROM t", "g = 1, the model is invalid: node 2")


def test_cross_validation_is_that_of_each_group_alone(connection):
    create_grouped_table(connection)
    connection.execute("CREATE TABLE folds AS FROM tree_cross_validate('t', 'y', folds := 2, group_by := 'g')")
    train_alone(connection, "'a'")
    expected = fetch_rows(connection, "FROM tree_cross_validate('part', 'y', folds := 2)")
    assert fetch_rows(connection, select_group("folds", "'a'")) == expected
    assert not fetch_rows(connection, select_group("folds", "'one row'"))


def test_default_label_is_rarer_class_of_all_groups(connection):
    """'bad' is the majority in group 0 and the only class in group 1, but the rarer class overall."""
    connection.execute(
        """CREATE TABLE t AS
        SELECT i // 100 AS g, i % 100 AS x, if(x < [80, 100, 5, 5, 5][g + 1], 'bad', 'good') AS y FROM range(500) r(i);
        CREATE TABLE m AS FROM train_tree('t', 'y', group_by := 'g')"""
    )
    for call in (
        "tree_evaluate('m', 't'{})",
        "tree_confusion('m', 't', threshold := 0{})",
        "tree_sweep_thresholds('m', 't', false_negative_cost := 9{})",
    ):
        expected = fetch_rows(connection, f"FROM {call.format(", label := 'bad'")}")
        assert fetch_rows(connection, f"FROM {call.format('')}") == expected
    query = "SELECT DISTINCT label FROM tree_cross_validate('t', 'y', folds := 2, group_by := 'g') WHERE group_key <> 1"
    assert fetch_column(connection, query) == ["bad"]


def test_a_class_that_a_group_lacks(any_connection):
    train_grouped(any_connection)
    exported = fetch_value(any_connection, "SELECT tree_sql('m', label := 'class 0')")
    rows = fetch_rows(
        any_connection,
        f"""SELECT g, predict_proba('m', t, 'class 0'), predict_proba('m', t), {exported},
            predict_explain('m', t, label := 'class 0') IS NULL FROM t""",
    )
    for key, probability, probabilities, exported_probability, lacks_explanation in rows:
        assert probability == exported_probability == (probabilities and probabilities.get("class 0", 0))
        assert lacks_explanation == (key == "no target" or "class 0" not in probabilities)
    labels = dict(fetch_rows(any_connection, "SELECT group_key, label FROM tree_evaluate('m', 't', 'class 0', 0.3)"))
    assert (len(labels), labels["a"], labels["one class"]) == (len(KEYS), "class 0", None)
    assert "two classes" not in fetch_column(any_connection, "SELECT group_key FROM tree_rules('m', 'class 0')")
    train_alone(any_connection, "'a'")
    expected = fetch_rows(any_connection, "FROM tree_sweep_thresholds('alone', 'part', 'class 0')")
    assert fetch_rows(any_connection, select_group("tree_sweep_thresholds('m', 't', 'class 0')", "'a'")) == expected
    assert_query_error(any_connection, "SELECT predict_proba('m', t, 'other') FROM t", "no class 'other'")
    assert_query_error(any_connection, "FROM tree_evaluate('m', 't', label := 'other')", "no class 'other'")


def test_class_weights_apply_where_the_class_occurs(connection):
    call = "train_tree('{}', 'y', class_weight := MAP {{'class 0': 3}}{})"
    train_grouped(connection, call)
    for key, own_call in (("'a'", call), ("'two classes'", CALLS["tree"])):
        train_alone(connection, key, own_call)
        expected = fetch_comparable_nodes(connection, "FROM alone")
        assert fetch_comparable_nodes(connection, select_group("m", key)) == expected


def test_one_group_is_a_usable_model(any_connection):
    train_grouped(any_connection)
    train_alone(any_connection, "'a'")
    any_connection.execute("CREATE VIEW one AS FROM m WHERE group_key = 'a'")
    any_connection.execute("CREATE VIEW plain AS SELECT * EXCLUDE (group_key) FROM one")
    expected = fetch_column(any_connection, "SELECT predict('alone', part) FROM part")
    assert fetch_column(any_connection, "SELECT predict('one', part) FROM part") == expected
    assert (
        fetch_column(any_connection, "SELECT p FROM (SELECT predict('one', t) AS p FROM t) WHERE p NOTNULL") == expected
    )
    query = "SELECT predict('{}', t) FROM t"
    assert fetch_rows(any_connection, query.format("plain")) == fetch_rows(any_connection, query.format("alone"))
    text, own_text = fetch_rows(any_connection, "SELECT tree_text('one'), tree_text('alone')")[0]
    assert text == f"Group g = 'a'\n{own_text}"


def test_groups_can_be_retrained_and_renamed(connection):
    train_grouped(connection)
    connection.execute(
        """CREATE VIEW recent AS SELECT g, small, y FROM t WHERE g = 'a' AND flag;
        CREATE TABLE retrained AS FROM train_tree('recent', 'y', group_by := 'g');
        CREATE TABLE merged AS FROM m WHERE group_key IS DISTINCT FROM 'a'
        UNION ALL FROM retrained ORDER BY hash(node_id);
        UPDATE merged SET group_key = 'renamed' WHERE group_key = 'one class'"""
    )
    query = """SELECT predict('merged', t),
        CASE g WHEN 'a' THEN predict('retrained', t) WHEN 'one class' THEN NULL ELSE predict('m', t) END FROM t"""
    assert all(actual == expected for actual, expected in fetch_rows(connection, query))
    query = "SELECT DISTINCT predict('merged', r) FROM (SELECT * REPLACE ('renamed' AS g) FROM t) AS r"
    assert fetch_value(connection, query) == "only"


def test_keys_of_every_type(any_connection):
    for sql_type in VALUES_BY_TYPE:
        values = [str(value) for value in VALUES_BY_TYPE[sql_type] if value != "nan"]
        any_connection.execute(
            f"""CREATE OR REPLACE TABLE t AS SELECT g, 1 AS x, 'rank ' || dense_rank() OVER (ORDER BY g) AS y
            FROM (SELECT unnest(?)::{sql_type} AS g)""",
            [[*values, None]],
        )
        any_connection.execute(
            "CREATE OR REPLACE TABLE m AS FROM train_tree('t', 'y', features := ['x'], group_by := 'g')"
        )
        exported = fetch_value(any_connection, "SELECT tree_sql('m')")
        query = f"""SELECT bool_and((y = prediction AND y = predict('m', t) AND y = {exported}) IS TRUE)
            FROM t LEFT JOIN m ON g IS NOT DISTINCT FROM group_key"""
        assert fetch_value(any_connection, query), sql_type


def test_text_and_picture_name_every_group(connection):
    train_grouped(connection, CALLS["forest"])
    text, svg = fetch_rows(connection, "SELECT tree_text('m', tree_id := 2), tree_svg('m', max_depth := 1)")[0]
    headings = [f"Group g = {key}".replace("= NULL", "IS NULL") for key in KEYS]
    assert [line for line in text.splitlines() if line.startswith("Group")] == headings
    image = ElementTree.fromstring(svg)
    assert [element.text for element in image.findall("{*}text")] == headings
    assert len(image.findall("{*}svg")) == len(KEYS)
    assert_query_error(connection, "SELECT tree_text('m', tree_id := 3)", "tree_id 3")


def test_threads_row_order_and_spilling_change_nothing(connection, tmp_path, monkeypatch):
    monkeypatch.setattr(grouped, "_MIN_PARALLEL_CELLS", 100_000)
    columns = ", ".join(f"{uniform} AS x{index}" for index, uniform in enumerate(UNIFORM))
    connection.execute(
        f"""SET temp_directory = '{tmp_path}';
        CREATE TABLE t AS SELECT floor(30 * x9 ** 4)::INT AS g, *, x0 > x1 AS y
        FROM (SELECT {columns} FROM range(130000) AS r(i));
        CREATE VIEW sorted AS FROM t ORDER BY g, x0"""
    )
    call = "FROM train_tree('{}', 'y', group_by := 'g', algorithm := 'bitmap', max_depth := 3, memory_limit := {})"
    connection.execute("SET threads = 3")
    spilled = fetch_rows(connection, call.format("t", "'16MB'"))
    connection.execute("SET threads = 1")
    assert spilled == fetch_rows(connection, call.format("sorted", "NULL"))


def test_lateral_joins(any_connection):
    train_grouped(any_connection)
    query = """SELECT depth_limit, count(DISTINCT [group_key]), max(depth)
        FROM range(2) AS r(depth_limit),
            train_tree('t', 'y', max_depth := depth_limit, prune := 'none', group_by := 'g')
        GROUP BY ALL ORDER BY ALL"""
    assert fetch_rows(any_connection, query) == [(0, len(KEYS), 0), (1, len(KEYS), 1)]
    query = """SELECT key, group_key, row_count FROM (VALUES ('one row'), ('one class')) AS keys(key), (
        WITH selected AS (FROM m WHERE group_key = key) FROM tree_evaluate('selected', 't')) ORDER BY ALL"""
    expected = "SELECT g, g, count(*) FROM t WHERE g LIKE 'one%' GROUP BY g ORDER BY ALL"
    assert fetch_rows(any_connection, query) == fetch_rows(any_connection, expected)


ERRORS = [
    ("FROM train_tree('t', 'y', group_by := 'citi')", "did you mean 'city'?"),
    ("FROM train_tree('t', 'y', group_by := 'Y')", "group_by := 'Y' is the target"),
    ("FROM train_tree('t', 'y', group_by := ['g'])", "group_by cannot be ['g']"),
    ("WITH s AS (SELECT *, [1] AS k FROM t) FROM train_tree('s', 'y', group_by := 'k')", "type INTEGER[]"),
    ("WITH s AS (FROM t LIMIT 0) FROM train_tree('s', 'y', group_by := 'g')", "the source has no rows"),
    ("WITH s AS (FROM t WHERE y ISNULL) FROM train_tree('s', 'y', group_by := 'g')", "NULL in every row"),
    ("FROM train_tree('t', 'y', group_by := 'g', class_weight := MAP {'other': 2})", "'other', which is not"),
    ("FROM train_tree('t', 'y', group_by := 'g', monotone := MAP {'small': 1})", "in the group g "),
    ("WITH s AS (SELECT g, y, flag::DOUBLE AS z FROM t) FROM train_tree('s', 'z', group_by := 'g')", "only 0 and 1"),
    (
        "WITH s AS (SELECT i, 1 AS x, 1 AS y FROM range(10_000_000_000) AS r(i)) "
        "FROM train_tree('s', 'y', group_by := 'i')",
        "limit of 100,000 groups",
    ),
    ("SELECT predict('m', r) FROM (SELECT * EXCLUDE (g) FROM t) AS r", "no column 'g'"),
    ("SELECT predict('m', r) FROM (SELECT * REPLACE (1 AS g) FROM t) AS r", "'g' is a number here"),
    ("WITH e AS (FROM m WHERE group_key <> 'a' OR node_id > 0) SELECT tree_text('e')", "g = 'a', the model is"),
    ("WITH e AS (SELECT * REPLACE ('a' AS group_key) FROM m) SELECT tree_text('e')", "holds 6 models"),
    ("FROM update_stream_tree('m', 't')", "stream"),
]


def test_errors(connection):
    train_grouped(connection)
    for query, phrase in ERRORS:
        assert_query_error(connection, query, phrase)


def test_numbers_in_text_are_judged_in_the_whole_table(connection):
    connection.execute(
        "CREATE TABLE t AS SELECT i // 40 AS g, if(g = 0, '', 'code ') || i AS x, i % 2 AS y FROM range(80) AS r(i)"
    )
    assert fetch_value(connection, "SELECT count(DISTINCT group_key) FROM train_tree('t', 'y', group_by := 'g')") == 2
    connection.execute("DELETE FROM t WHERE g = 1")
    assert_query_error(connection, "FROM train_tree('t', 'y', group_by := 'g')", "hold mostly numbers: 'x'")


def test_a_target_of_0_and_1_in_one_group_stays_a_regression_target(connection):
    connection.execute("CREATE TABLE t AS SELECT i % 3 AS g, i AS x, (i % 2 + g)::DOUBLE AS y FROM range(12) AS r(i)")
    assert fetch_column(connection, "SELECT prediction FROM train_tree('t', 'y', group_by := 'g')") == [0.5, 1.5, 2.5]


BATCH_OPTIONS = [
    "'y'",
    "'y', criterion := 'entropy', prune := 'mdl', max_bins := 20",
    "'y', prune := 'none', min_leaf_rows := 3, max_leaves := 20, features := ['id', 'city', 'amount']",
    "'y', complexity := 0.01, smoothing := 2, categorical := ['small']",
    "'score', exclude := ['y']",
]


@pytest.mark.parametrize("options", BATCH_OPTIONS)
def test_a_batch_of_small_groups_gives_the_same_node_table(connection, monkeypatch, options):
    """The groups differ in size, scale, classes, category counts, NaN, and whether `id` numbers their rows."""
    create_mixed_table(connection, 4000)
    connection.execute(
        """CREATE OR REPLACE TABLE t AS SELECT * REPLACE (
            CASE WHEN rowid % 90 = 0 OR g = 9 THEN NULL WHEN g % 4 = 0 THEN greatest(y, 'class 1') ELSE y END AS y,
            replace(if(g % 3 = 0, left(city, 6), city), ' ', '_') AS city,
            if(g % 5 = 0 AND small = 0, 'nan'::DOUBLE, amount) AS amount
        ), if(g % 2 = 0, rowid, rowid // 2) AS id, round(amount / 40, 1) AS rounded,
            ((amount + 50 * small + hash(city) % 200) * 3 ** (g % 7) + g)::DECIMAL(18, 3) AS score
        FROM (SELECT *, rowid, floor(sqrt(rowid / 8))::INT AS g FROM t);
        ALTER TABLE t DROP rowid"""
    )
    fit_batch, batch_sizes = grouped.fit_batch, []

    def fit_and_count(*arguments):
        batch_sizes.append(len(models := fit_batch(*arguments)))
        return models

    monkeypatch.setattr(grouped, "fit_batch", fit_and_count)
    query = f"FROM train_tree('t', {options}, group_by := 'g')"
    nodes = fetch_rows(connection, query)
    assert sum(batch_sizes) >= 18
    monkeypatch.setattr(grouped, "plan_batches", lambda *_: [])
    assert nodes == fetch_rows(connection, query)
