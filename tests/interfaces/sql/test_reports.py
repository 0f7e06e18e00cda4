"""A report's macro follows from its registry entry, and a report runs on the types that it is written for."""

import numpy as np
import pyarrow as pa
import pytest

from duckdb_tree.interfaces.sql import report_macros, reports, tasks
from duckdb_tree.model import kinds
from duckdb_tree.model.model import Model
from duckdb_tree.model.node_table.reader import read_node_table
from duckdb_tree.model.output import LeafMean
from tests.support.sql import assert_query_error


def count_leaves(model):
    leaf_trees = model.nodes.tree_index[model.nodes.child_count == 0]
    return pa.table({"feature": model.tree_ids.astype(str), "importance": np.bincount(leaf_trees) * 1.0})


@pytest.fixture
def grouped_connection(connection):
    connection.execute("CREATE TABLE t AS SELECT i % 2 AS g, i % 7 AS x, i % 7 > 2 + i % 2 AS y FROM range(200) r(i)")
    connection.execute("CREATE TABLE m AS FROM train_tree('t', 'y', group_by := 'g', features := ['x'])")
    return connection


def test_a_registry_entry_gives_a_macro_that_maps_over_groups(grouped_connection, monkeypatch):
    spec = reports.ReportSpec("tree_count_leaves", "unused", reports.IMPORTANCE_SCHEMA, takes_source=False)
    monkeypatch.setattr(reports, "REPORTS", (spec,))
    monkeypatch.setattr("duckdb_tree.interfaces.sql.report_tasks.load_factory", lambda path: count_leaves)
    monkeypatch.setitem(tasks._FACTORY_BY_FUNCTION, spec.name, "report_tasks:create_report_task")
    # The database's UDFs are already registered, so the macro takes the one with the same schema.
    macro = report_macros.format_report_macros([spec]).replace(spec.fetch_udf_name, "__tree_fetch_tree_importance")
    grouped_connection.execute(macro)
    actual = grouped_connection.sql("SELECT group_key, importance FROM tree_count_leaves('m') ORDER BY 1").fetchall()
    grouped_connection.execute("DROP MACRO TABLE tree_count_leaves")
    expected = grouped_connection.sql("SELECT group_key, countif(is_leaf) FROM m GROUP BY 1 ORDER BY 1").fetchall()
    assert actual == expected


def test_a_model_set_is_not_a_model(grouped_connection):
    model_set = read_node_table(grouped_connection.table("m").to_arrow_table())
    assert not isinstance(model_set, Model)
    assert [column.name for column in model_set.features] == ["x"]
    assert [column.name for column in model_set.input_columns] == ["x", "g"]


def test_evaluation_rejects_a_model_without_a_target(grouped_connection, monkeypatch):
    class UnsupervisedOutput(LeafMean):
        is_supervised = False

    monkeypatch.setitem(kinds.KINDS, "tree", kinds.KINDS["tree"]._replace(output_class=UnsupervisedOutput))
    assert_query_error(grouped_connection, "FROM tree_importance('m', 't')", "has no target")
