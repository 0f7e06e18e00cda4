"""Loading a model, and reading data with the types and CSV flags of its training."""

import argparse
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

import duckdb

from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.errors import TreeError
from duckdb_tree.features.base import list_all_sources
from duckdb_tree.interfaces.cli.csv_files import TypeChooser
from duckdb_tree.interfaces.cli.file_formats import is_parquet
from duckdb_tree.interfaces.cli.inputs import add_data_arguments, create_data_view
from duckdb_tree.interfaces.cli.statements import format_literal

if TYPE_CHECKING:
    from duckdb_tree.model.signature import ModelSignature


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a node table in a Parquet file")
    add_data_arguments(parser)


def create_scoring_inputs(
    connection: duckdb.DuckDBPyConnection,
    arguments: argparse.Namespace,
    choose_other_type: TypeChooser,
    *,
    needs_target: bool = False,
    needs_all_features: bool = False,
) -> None:
    """Create the table `model` and the view `data`. `choose_other_type` gets the CSV columns that the model ignores."""
    model = _load_model(connection, arguments.model)
    columns = list(zip(model.input_columns, model.input_categories, strict=True))
    other_columns = list_all_sources(model.features) if needs_all_features else model.interval_sources
    columns += [(column, []) for column in other_columns if column not in model.input_columns]
    if needs_target:
        columns.append((model.target, model.classes))
    column_by_name = {fold_case(column.name): (column, categories) for column, categories in columns}

    def choose_type(column: Column) -> str | None:
        match = column_by_name.get(fold_case(column.name))
        if match is None:
            return choose_other_type(column)
        trained, categories = match
        if trained is model.target and trained.type_category is not TypeCategory.TEXT:
            return column.sql_type  # evaluation converts labels itself, such as true to an imported model's 1
        return _choose_training_type(column, trained, categories)

    create_data_view(connection, arguments, column_by_name, choose_type, model.training_info.get("csv", {}))


def _load_model(connection: duckdb.DuckDBPyConnection, path: str) -> ModelSignature:
    from duckdb_tree.model.node_table.reader import read_node_table  # other commands may not need numba

    if not is_parquet(path):
        hint = "pass the model first and the data second; convert an XGBoost or LightGBM model with import_model"
        raise TreeError(f"the model {path!r} is not a Parquet file", hint)
    connection.execute(f"CREATE TABLE model AS FROM read_parquet({format_literal(path)})")
    return read_node_table(connection.sql("FROM model").to_arrow_table())


def _choose_training_type(column: Column, trained: Column, categories: Sequence[str]) -> str | None:
    """In a few rows, a column can be sniffed as another type than in training, such as codes that are all digits."""
    if any(text != unicodedata.normalize("NFC", text.strip()) for text in categories):
        return None  # the model was trained on a table, whose text is not cleaned
    if trained.type_category is column.type_category and not trained.has_time_zone:
        return column.sql_type
    return {TypeCategory.TEXT: "VARCHAR", TypeCategory.NUMBER: "DOUBLE"}.get(trained.type_category, trained.sql_type)
