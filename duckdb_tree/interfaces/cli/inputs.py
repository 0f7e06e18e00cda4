"""Reading a command's Parquet, CSV or JSON input with DuckDB's readers."""

import argparse
from collections.abc import Collection
from typing import Any

import duckdb

from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.cli.csv_files import TypeChooser, build_csv_query
from duckdb_tree.interfaces.cli.file_formats import get_file_format
from duckdb_tree.interfaces.cli.messages import format_flag
from duckdb_tree.interfaces.cli.statements import format_call

# These have the names of read_csv's parameters, which DuckDB's errors and those of the SQL functions use.
_CSV_FLAGS: dict[str, dict[str, Any]] = {
    "nullstr": {"metavar": "TEXT", "action": "append", "help": "the text of a missing value, such as NA; repeatable"},
    "decimal_separator": {"metavar": "CHAR", "help": "such as , for 12,5"},
    "thousands": {"metavar": "CHAR", "help": "such as , for 1,200"},
    "dateformat": {"metavar": "FORMAT", "help": "such as %%d/%%m/%%Y"},
    "timestampformat": {"metavar": "FORMAT", "help": "such as '%%d/%%m/%%Y %%H:%%M'"},
    "delim": {"metavar": "TEXT", "help": "the column delimiter; detected by default"},
    "skip": {"metavar": "N", "type": int, "help": "the number of lines above the header; detected by default"},
    "header": {"action": argparse.BooleanOptionalAction, "help": "whether the first line holds the column names"},
    "encoding": {"metavar": "NAME", "help": "utf-8 (the default), utf-16 or latin-1"},
}
_NUMBER_FLAGS = ("decimal_separator", "thousands")


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a Parquet, CSV or JSON file, or a glob")
    group = parser.add_argument_group("reading CSV")
    for name, settings in _CSV_FLAGS.items():
        group.add_argument(format_flag(name), **settings)


def expand_glob(connection: duckdb.DuckDBPyConnection, pattern: str, *, allow_empty: bool = False) -> list[str]:
    paths = [path for (path,) in connection.execute("FROM glob(?) ORDER BY ALL", [pattern]).fetchall()]
    if not paths and not allow_empty:
        raise TreeError(f"there is no file {pattern!r}", "check the path")
    return paths


def get_csv_format_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the flags for missing values and numbers, which a model stores in its info."""
    return {name: getattr(arguments, name) for name in ("nullstr", *_NUMBER_FLAGS) if getattr(arguments, name)}


def create_data_view(
    connection: duckdb.DuckDBPyConnection,
    arguments: argparse.Namespace,
    header_names: Collection[str],
    choose_type: TypeChooser,
    stored_flags: dict[str, Any],
) -> None:
    """Create the view `data` over the files of `arguments.data`. `build_csv_query` describes the other parameters."""
    paths = expand_glob(connection, arguments.data)
    flags = {name: getattr(arguments, name) for name in _CSV_FLAGS if getattr(arguments, name) is not None}
    file_formats = set(map(get_file_format, paths))
    if not file_formats.isdisjoint(("csv", "tsv")):
        if flags.keys().isdisjoint(_NUMBER_FLAGS):  # the two separators only make sense as a pair
            flags |= {name: stored_flags[name] for name in _NUMBER_FLAGS if name in stored_flags}
        flags["nullstr"] = [*flags.get("nullstr", []), *stored_flags.get("nullstr", [])]
        queries = [build_csv_query(connection, path, flags, header_names, choose_type) for path in paths]
    elif flags:
        flag = format_flag(next(iter(flags)))
        raise TreeError(f"{flag} is for CSV, and {arguments.data!r} has another format", "remove the flag")
    elif "parquet" in file_formats:
        queries = [f"FROM {format_call('read_parquet', arguments.data, union_by_name=True)}"]
    else:
        queries = [f"FROM {format_call('read_json', arguments.data, sample_size=-1, union_by_name=True)}"]
    connection.execute(f"CREATE TEMP VIEW data AS {' UNION ALL BY NAME '.join(queries)}")
