"""duckdb-tree export"""

import argparse
from pathlib import Path

from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.cli.messages import translate_errors
from duckdb_tree.interfaces.cli.outputs import replace_atomically
from duckdb_tree.interfaces.cli.statements import format_call, open_connection


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("export", help="export a model as a SQL expression or an ONNX file")
    parser.add_argument("model", metavar="MODEL", help="a node table in a Parquet file")
    parser.add_argument("--format", choices=["sql", "onnx"], default="sql", help="by default sql")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write this file, instead of printing SQL")
    parser.add_argument("--dialect", metavar="NAME", help="duckdb, the default, or postgres")
    parser.add_argument("--probability", metavar="LABEL", help="this class's probability, instead of the prediction")
    parser.add_argument("--bound", metavar="NAME", help="lower or upper: this bound of the prediction's interval")
    parser.add_argument("--coverage", type=float, metavar="FRACTION", help="of that interval; by default 0.8")
    parser.set_defaults(run_command=_export_model)


@translate_errors()
def _export_model(arguments: argparse.Namespace) -> None:
    call = _format_onnx_call(arguments) if arguments.format == "onnx" else _format_sql_call(arguments)
    with open_connection() as connection:
        [(content,)] = connection.execute(f"SELECT {call}").fetchall()
    if not arguments.output:
        print(content)
        return
    with replace_atomically(arguments.output, [arguments.model]) as path:
        Path(path).write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())


def _format_sql_call(arguments: argparse.Namespace) -> str:
    return format_call(
        "tree_sql",
        arguments.model,
        label=arguments.probability,
        dialect=arguments.dialect,
        bound=arguments.bound,
        coverage=arguments.coverage,
    )


def _format_onnx_call(arguments: argparse.Namespace) -> str:
    if not arguments.output:
        raise TreeError("--format onnx writes a binary file", "pass its name to --output")
    for name in ("dialect", "probability", "bound", "coverage"):
        if getattr(arguments, name) is not None:
            raise TreeError(f"--{name} does not apply to --format onnx", "omit it, or pass --format sql")
    return format_call("tree_onnx", arguments.model)
