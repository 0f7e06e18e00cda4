"""duckdb-tree run"""

import argparse
from pathlib import Path

import duckdb

from duckdb_tree.interfaces.cli.statements import open_connection

_MAX_PRINTED_ROWS = 100


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("run", help="run a SQL script and print its results")
    parser.add_argument("script", type=Path, metavar="FILE.sql")
    parser.add_argument("--db", default=":memory:", metavar="FILE", help="a database file; by default one in memory")
    parser.set_defaults(run_command=_run_script)


def _run_script(arguments: argparse.Namespace) -> None:
    script = arguments.script.read_text("utf-8-sig")
    with open_connection(arguments.db) as connection:
        for statement in connection.extract_statements(script):
            if statement.type in (duckdb.StatementType.SELECT, duckdb.StatementType.EXPLAIN, duckdb.StatementType.CALL):
                _print_result(connection, connection.sql(statement))
            else:
                connection.execute(statement)


def _print_result(connection: duckdb.DuckDBPyConnection, result: duckdb.DuckDBPyRelation) -> None:
    """Print a single text, such as a tree, verbatim, and anything else as a table."""
    if [str(sql_type) for sql_type in result.types] == ["VARCHAR"]:
        table = result.to_arrow_table()
        if len(table) == 1 and table[0][0].is_valid:
            print(table[0][0].as_py())
            return
        result = connection.from_arrow(table)
    result.show(max_rows=_MAX_PRINTED_ROWS)
