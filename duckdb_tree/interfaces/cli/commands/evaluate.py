"""duckdb-tree evaluate"""

import argparse
import json
import tempfile

from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.data.column_types import Column
from duckdb_tree.interfaces.cli.messages import translate_errors
from duckdb_tree.interfaces.cli.scoring_inputs import add_scoring_arguments, create_scoring_inputs
from duckdb_tree.interfaces.cli.statements import format_call, open_connection

_KEY_NAMES = ("group_key", "segment")  # they are printed even if they are NULL


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("evaluate", help="print a model's metrics on a file that has the target")
    add_scoring_arguments(parser)
    parser.add_argument("--label", metavar="LABEL", help="the positive class; by default the rarer of two")
    parser.add_argument("--threshold", type=float, metavar="P", help="predict the label from this probability on")
    parser.add_argument("--weight", metavar="COLUMN", help="the column of row weights")
    parser.add_argument("--segment-by", metavar="COLUMN", help="print a line for each value of this column")
    parser.set_defaults(run_command=_print_metrics)


@translate_errors()
def _print_metrics(arguments: argparse.Namespace) -> None:
    def choose_other_type(column: Column) -> str | None:
        names = [fold_case(name) for name in (arguments.weight, arguments.segment_by) if name]
        return column.sql_type if fold_case(column.name) in names else None

    with tempfile.TemporaryDirectory() as directory, open_connection(temp_directory=directory) as connection:
        create_scoring_inputs(connection, arguments, choose_other_type, needs_target=True)
        options = {name: getattr(arguments, name) for name in ("label", "threshold", "weight", "segment_by")}
        call = format_call("tree_evaluate", "model", "data", **options)
        rows = connection.execute(f"SELECT to_json(metrics) FROM {call} AS metrics").fetchall()
    for (text,) in rows:
        metrics = {name: value for name, value in json.loads(text).items() if value is not None or name in _KEY_NAMES}
        print(json.dumps(metrics, ensure_ascii=False))
