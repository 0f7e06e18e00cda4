"""show_model, and the example notebook in a real kernel."""

from pathlib import Path

import duckdb
import nbclient
import nbformat
import pytest

import duckdb_tree
from tests.support.sql import fetch_rows
from tests.support.tables import create_mixed_table

NOTEBOOK_PATH = Path(__file__).parents[2] / "examples/notebook.ipynb"


def get_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ()) if output.get("name") != "stderr"]


def test_the_example_notebook_runs_and_shows_its_stored_image(tmp_path):
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    stored_outputs = get_outputs(notebook)
    nbclient.execute(notebook, cwd=tmp_path)
    stored_images, images = (
        [output.data["image/svg+xml"] for output in outputs if "image/svg+xml" in output.get("data", ())]
        for outputs in (stored_outputs, get_outputs(notebook))
    )
    assert len(images) == 1
    assert images == stored_images, "run jupyter execute --inplace examples/notebook.ipynb"


def test_show_model_has_the_text_and_the_image(any_connection, tmp_path):
    create_mixed_table(any_connection, 300)
    any_connection.execute("CREATE TABLE m AS FROM train_forest('t', 'y', trees := 2, max_depth := 3)")
    any_connection.execute("COPY m TO ?", [path := str(tmp_path / "it's.parquet")])
    display = duckdb_tree.show_model(any_connection, path, tree_id=1, max_depth=1)
    expected = fetch_rows(any_connection, "SELECT tree_text('m', 1), tree_svg('m', 1, 1)")
    assert [(repr(display), display._repr_svg_())] == [(str(display), display.svg)] == expected


def test_show_model_names_a_missing_table_and_a_wrong_type(connection):
    with pytest.raises(duckdb.CatalogException, match="name model does not exist"):
        duckdb_tree.show_model(connection, "model")
    with pytest.raises(TypeError, match="show_model: model must be a name or a path as a str, got a DuckDBPyRelation"):
        duckdb_tree.show_model(connection, connection.sql("SELECT 1"))
