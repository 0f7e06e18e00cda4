"""duckdb-tree export"""

import argparse

from duckdb_tree.interfaces.cli.messages import translate_errors
from duckdb_tree.interfaces.cli.statements import format_call, open_connection


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("export", help="print a model as a SQL expression")
    parser.add_argument("model", metavar="MODEL", help="a node table in a Parquet file")
    parser.add_argument("--dialect", metavar="NAME", help="duckdb, the default, or postgres")
    parser.add_argument("--probability", metavar="LABEL", help="this class's probability, instead of the prediction")
    parser.add_argument("--bound", metavar="NAME", help="lower or upper: this bound of the prediction's interval")
    parser.add_argument("--coverage", type=float, metavar="FRACTION", help="of that interval; by default 0.8")
    parser.set_defaults(run_command=_print_expression)


@translate_errors()
def _print_expression(arguments: argparse.Namespace) -> None:
    with open_connection() as connection:
        call = format_call(
            "tree_sql",
            arguments.model,
            label=arguments.probability,
            dialect=arguments.dialect,
            bound=arguments.bound,
            coverage=arguments.coverage,
        )
        [(expression,)] = connection.execute(f"SELECT {call}").fetchall()
    print(expression)
