"""duckdb-tree predict"""

import argparse
import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import duckdb

from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.literals import quote_identifier
from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.cli.file_formats import get_file_format
from duckdb_tree.interfaces.cli.inputs import expand_glob
from duckdb_tree.interfaces.cli.messages import translate_errors
from duckdb_tree.interfaces.cli.outputs import replace_atomically
from duckdb_tree.interfaces.cli.scoring_inputs import add_scoring_arguments, create_scoring_inputs
from duckdb_tree.interfaces.cli.statements import format_literal, open_connection

_COPY_OPTIONS = {
    "csv": "FORMAT csv",
    "tsv": "FORMAT csv, DELIM '\t'",
    "json": "FORMAT json, ARRAY",
    "ndjson": "FORMAT json",
    "parquet": "FORMAT parquet",
}


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("predict", help="add a model's predictions to the rows of a file")
    add_scoring_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="Parquet, CSV or JSON, by suffix; by default CSV is printed"
    )
    parser.add_argument("--column", default="prediction", metavar="NAME", help="a name other than prediction")
    parser.add_argument("--probability", metavar="LABEL", help="also add a column with this class's probability")
    parser.add_argument(
        "--interval", type=float, metavar="COVERAGE", help="also add the columns lower and upper, as for 0.8"
    )
    parser.add_argument(
        "--explain", action="store_true", help="also add a column with each feature's contribution to the prediction"
    )
    parser.add_argument("--method", metavar="NAME", help="explain with shap or path")
    parser.add_argument("--top-k", type=int, metavar="N", help="explain with only the N largest contributions")
    parser.set_defaults(run_command=_write_predictions)


@translate_errors()
def _write_predictions(arguments: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        connection = stack.enter_context(open_connection(temp_directory=directory))
        input_paths = expand_glob(connection, arguments.model) + expand_glob(connection, arguments.data)
        temporary_path = f"{directory}/stdout.csv"
        if arguments.output:
            temporary_path = stack.enter_context(replace_atomically(arguments.output, input_paths))
        file_format = get_file_format(arguments.output or temporary_path)
        is_typed = file_format not in ("csv", "tsv")

        def choose_other_type(column: Column) -> str | None:
            return column.sql_type if is_typed and column.sql_type != "VARCHAR" else None

        create_scoring_inputs(connection, arguments, choose_other_type)
        query = f"SELECT *, {_format_prediction_columns(connection, arguments, is_typed)} FROM data AS __tree_row"
        connection.execute(f"COPY ({query}) TO {format_literal(temporary_path)} ({_COPY_OPTIONS[file_format]})")
        if not arguments.output:
            with open(temporary_path, "rb") as file:
                shutil.copyfileobj(file, sys.stdout.buffer)


def _format_prediction_columns(
    connection: duckdb.DuckDBPyConnection, arguments: argparse.Namespace, is_typed_output: bool
) -> str:
    expressions = {arguments.column: "predict('model', __tree_row)"}
    prefix = "" if arguments.column == "prediction" else f"{arguments.column}_"
    if arguments.probability is not None:
        label = format_literal(arguments.probability)
        expressions[f"{prefix}probability"] = f"predict_proba('model', __tree_row, {label})"
    if arguments.interval is not None:
        interval = f"predict_interval('model', __tree_row, {format_literal(arguments.interval)})"
        expressions |= {f"{prefix}{bound}": f"({interval}).{bound}" for bound in ("lower", "upper")}
    if arguments.explain or arguments.method is not None or arguments.top_k is not None:
        literals = map(format_literal, (arguments.probability, arguments.method, arguments.top_k))
        explanation = f"predict_explain('model', __tree_row, {', '.join(literals)})"
        expressions[f"{prefix}explanation"] = explanation if is_typed_output else f"to_json({explanation})"
    existing_names = {fold_case(name) for name in connection.sql("FROM data").columns}
    if duplicates := [name for name in expressions if fold_case(name) in existing_names]:
        raise TreeError(f"the data already has a column {duplicates[0]!r}", "pass another name to --column")
    return ", ".join(f"{expression} AS {quote_identifier(name)}" for name, expression in expressions.items())
