"""duckdb-tree calibrate"""

import argparse
import tempfile
from pathlib import Path

from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.cli.file_formats import is_parquet
from duckdb_tree.interfaces.cli.inputs import expand_glob
from duckdb_tree.interfaces.cli.messages import translate_errors
from duckdb_tree.interfaces.cli.outputs import replace_atomically
from duckdb_tree.interfaces.cli.scoring_inputs import add_scoring_arguments, create_scoring_inputs
from duckdb_tree.interfaces.cli.statements import format_call, format_literal, open_connection


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("calibrate", help="calibrate a model's probabilities or intervals on held-out rows")
    add_scoring_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", required=True, help="the new model's Parquet file")
    parser.add_argument("--weight", metavar="COLUMN", help="the column of row weights")
    parser.set_defaults(run_command=_write_calibrated_model)


@translate_errors()
def _write_calibrated_model(arguments: argparse.Namespace) -> None:
    def choose_other_type(column: Column) -> str | None:
        return column.sql_type if fold_case(column.name) == fold_case(arguments.weight or "") else None

    if not is_parquet(str(arguments.output)):
        raise TreeError(f"the output {str(arguments.output)!r} is not a Parquet file", "end its name with .parquet")
    with tempfile.TemporaryDirectory() as directory, open_connection(temp_directory=directory) as connection:
        input_paths = expand_glob(connection, arguments.model) + expand_glob(connection, arguments.data)
        with replace_atomically(arguments.output, input_paths) as path:
            create_scoring_inputs(connection, arguments, choose_other_type, needs_target=True, needs_all_features=True)
            call = format_call("tree_calibrate", "model", "data", weight=arguments.weight)
            connection.execute(f"COPY (FROM {call}) TO {format_literal(path)} (FORMAT parquet, COMPRESSION zstd)")
