import pytest

from tests.support.sql import assert_query_error, fetch_rows

GRID = "(VALUES ('tree', 1, NULL), ('forest', 3, 4), ('boosted', 2, 5)) AS grid(kind, max_depth, trees)"


@pytest.fixture(autouse=True)
def create_table(connection):
    columns = "i % 2 AS g, i // 10 AS customer, sin(i) AS a, cos(3 * i) AS b, a + b + sin(7 * i) / 3 > 0 AS y"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(200) r(i)")


def fetch_nodes(connection, call):
    return fetch_rows(connection, f"SELECT COLUMNS(lambda name: name <> 'lookups') FROM {call} ORDER BY ALL")


@pytest.mark.parametrize("group_by", ["NULL", "'g'"])
@pytest.mark.parametrize(
    ("kind", "function", "options"),
    [
        ("'tree'", "train_tree", "min_leaf_rows := 3"),
        ("'Forest'", "train_forest", "trees := 3"),
        ("NULL", "train_boosted_trees", "trees := 3, fold_by := 'customer'"),
    ],
)
def test_the_model_is_that_of_the_learner(connection, kind, function, options, group_by):
    arguments = f"'t', 'y', {options}, group_by := {group_by}"
    expected = fetch_nodes(connection, f"{function}({arguments})")
    assert fetch_nodes(connection, f"train_model({arguments}, kind := {kind}, folds := 3)") == expected


@pytest.mark.parametrize("group_by", ["NULL", "'g'"])
@pytest.mark.parametrize("kind", ["tree", "forest"])
def test_the_fold_column_is_not_a_feature(connection, kind, group_by):
    arguments = f"'t', 'y', kind := '{kind}', group_by := {group_by}, fold_by := 'customer', exclude := ['g']"
    query = f"SELECT DISTINCT info->>'$.features[*].name' FROM train_model({arguments}) WHERE depth = 0"
    assert fetch_rows(connection, query) == [(["a", "b"],)]


def test_each_row_of_a_grid_trains_its_own_model(connection):
    call = "train_model('t', 'y', kind := grid.kind, max_depth := grid.max_depth, trees := grid.trees)"
    connection.execute(f"CREATE TABLE models AS FROM {GRID}, {call}")
    query = "SELECT any_value(info->>'kind'), max(depth), count(DISTINCT tree_id) FROM models GROUP BY kind ORDER BY 1"
    assert fetch_rows(connection, query) == [("boosted", 2, 5), ("forest", 3, 4), ("tree", 1, 1)]
    connection.execute("CREATE TABLE m AS FROM models WHERE kind = 'forest'")
    assert fetch_rows(connection, "SELECT accuracy > 0.8 FROM tree_evaluate('m', 't')") == [(True,)]


def test_a_loss_sets_the_type_of_the_prediction(connection):
    query = "SELECT DISTINCT typeof(prediction) FROM train_model('t', 'customer', loss := 'poisson', trees := 2)"
    assert fetch_rows(connection, query) == [("DOUBLE",)]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("kind := 'nbtree'", "'tree', 'forest', 'boosted'"),
        ("kind := 'tree', trees := 3", "use kind := 'forest'"),
        ("min_split_rows := 50", "min_split_rows does not apply to kind := 'boosted'"),
        ("kind := 'tree', fold_by := 'client'", "in fold_by"),
    ],
)
def test_invalid_arguments_are_rejected(connection, options, phrase):
    assert_query_error(connection, f"FROM train_model('t', 'y', {options})", "train_model", phrase)
