"""duckdb-tree train"""

import argparse
import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from duckdb_tree import cluster
from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.cli.file_formats import is_parquet
from duckdb_tree.interfaces.cli.inputs import add_data_arguments, create_data_view, expand_glob, get_csv_format_flags
from duckdb_tree.interfaces.cli.messages import format_flag, translate_errors
from duckdb_tree.interfaces.cli.option_flags import add_option_flags, parse_option_flags
from duckdb_tree.interfaces.cli.outputs import replace_atomically
from duckdb_tree.interfaces.cli.statements import format_call, format_literal, open_connection
from duckdb_tree.learners.registry import DEFAULT_KIND, LEARNERS

_CONNECT_TIMEOUT_SECONDS = 5
_MAX_ENSEMBLE_LINES = 40  # the first tree of a forest can have a line for each row


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("train", help="train on a file and print the tree")
    add_data_arguments(parser)
    parser.add_argument("target", nargs="?", metavar="TARGET", help="the column to predict, if --kind has one")
    parser.add_argument("-o", "--output", type=Path, metavar="MODEL.parquet", help="where to save the model")
    parser.add_argument("--kind", choices=LEARNERS, default=DEFAULT_KIND, help="the learner; by default %(default)s")
    parser.add_argument("--cluster", metavar="ADDRESS", help="a Dask scheduler whose workers read the Parquet files")
    secret_help = "the workers' credentials for remote files: a JSON object with the options of CREATE SECRET"
    parser.add_argument("--secret-file", type=Path, metavar="FILE", help=secret_help)
    add_option_flags(parser)
    parser.set_defaults(run_command=_train_model)


@translate_errors()
def _train_model(arguments: argparse.Namespace) -> None:
    options = parse_option_flags(arguments)
    _validate_arguments(arguments, options)
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        connection = stack.enter_context(open_connection(temp_directory=directory))
        is_remote = arguments.cluster and "://" in arguments.data  # only the workers have the credentials to list it
        input_paths = [] if is_remote else expand_glob(connection, arguments.data, allow_empty=bool(arguments.cluster))
        temporary_path = None
        if arguments.output:
            temporary_path = stack.enter_context(replace_atomically(arguments.output, input_paths))
        if arguments.cluster:
            connection.register("model", _train_on_cluster(arguments, options))
        else:
            _train_locally(connection, arguments, options)
        [(tree_text,)] = connection.execute("SELECT tree_text('model')").fetchall()
        if temporary_path:
            connection.execute(f"COPY model TO {format_literal(temporary_path)} (FORMAT parquet, COMPRESSION zstd)")
    lines = tree_text.split("\n")
    if "trees" in LEARNERS[arguments.kind].option_names and len(lines) > _MAX_ENSEMBLE_LINES:
        lines[_MAX_ENSEMBLE_LINES:] = [f"… tree_text returns all {len(lines):,} lines"]
    print(*lines, sep="\n")


def _validate_arguments(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    learner = LEARNERS[arguments.kind]
    if learner.is_supervised and arguments.target is None:
        raise TreeError(f"--kind {learner.kind} needs a TARGET", "name the column to predict after the file")
    if not learner.is_supervised and arguments.target is not None:
        raise TreeError(f"--kind {learner.kind} takes no TARGET, but got {arguments.target!r}", "remove it")
    if arguments.output and not is_parquet(arguments.output):
        raise TreeError("a model is saved as Parquet", f"end the name {str(arguments.output)!r} with .parquet")
    if arguments.cluster and not learner.runs_on_cluster:
        raise TreeError(f"--kind {learner.kind} cannot be trained on a cluster", "remove --cluster")
    if arguments.secret_file and not arguments.cluster:
        raise TreeError("--secret-file applies only to a cluster's workers", "pass --cluster, or remove it")
    for name in options:
        if name not in learner.option_names:
            raise TreeError(f"{format_flag(name)} does not apply to --kind {learner.kind}", "change one of them")


def _train_locally(
    connection: duckdb.DuckDBPyConnection, arguments: argparse.Namespace, options: dict[str, Any]
) -> None:
    """Create the table `model`. Its info stores the CSV flags, so that scoring reads a file as training did."""
    targets = [] if arguments.target is None else [arguments.target]
    create_data_view(connection, arguments, targets, lambda column: _choose_type(column, targets, options), {})
    training_call = format_call(LEARNERS[arguments.kind].train_function, "data", *targets, **options)
    connection.execute(f"CREATE TABLE model AS FROM {training_call}")
    if format_flags := get_csv_format_flags(arguments):
        update = "UPDATE model SET info = json_merge_patch(info, ?) WHERE info IS NOT NULL"
        connection.execute(update, [json.dumps({"csv": format_flags})])


def _choose_type(column: Column, targets: list[str], options: dict[str, Any]) -> str:
    """A column that training does not read stays text, so that none of its values can cause an error."""
    name = fold_case(column.name)
    text_options = [value for value in options.values() if isinstance(value, str)]  # such as the weight column's name
    if name in map(fold_case, [*targets, *text_options]):
        return column.sql_type
    is_selected = "features" not in options or name in map(fold_case, options["features"])
    is_excluded = name in map(fold_case, options.get("exclude", ()))
    return column.sql_type if is_selected and not is_excluded else "VARCHAR"


def _train_on_cluster(arguments: argparse.Namespace, options: dict[str, Any]) -> pa.Table:
    secret = _read_secret(arguments.secret_file) if arguments.secret_file else None
    try:
        from distributed import Client

        client = Client(arguments.cluster, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except ImportError:
        raise TreeError("--cluster needs Dask", "install duckdb-tree[cluster]") from None
    except OSError, ValueError:
        raise TreeError(f"no Dask scheduler answers at {arguments.cluster!r}", "check the address") from None
    with client:
        return cluster.train_model(arguments.kind, client, arguments.data, arguments.target, secret=secret, **options)


def _read_secret(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        hint = 'write an object such as {"type": "s3", "key_id": "…", "secret": "…"}'
        raise TreeError(f"--secret-file {str(path)!r} is not JSON", hint) from None
