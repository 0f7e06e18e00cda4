"""Dispatching to a subcommand, and reporting its errors on one line."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import duckdb

import duckdb_tree
from duckdb_tree.errors import TreeError, format_error
from duckdb_tree.interfaces.cli.commands import calibrate, compile, evaluate, export, predict, run, serve, train
from duckdb_tree.interfaces.cli.messages import CommandError

_SIGINT_EXIT_CODE = 130
_SIGPIPE_EXIT_CODE = 141
_DUCKDB_SIGINT_MESSAGE = "Query interrupted"  # of the RuntimeError that DuckDB raises in place of KeyboardInterrupt
_REPORTED_ERRORS = (CommandError, TreeError, duckdb.Error, OSError, UnicodeError, RuntimeError)


def run_as_process() -> NoReturn:
    """Garbage collection over numba's many objects, on import and at exit, would take a third of a short command."""
    if "serve" not in sys.argv[1:2]:
        gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a tree has characters that ASCII and cp1252 lack
    exit_code = main()
    gc.freeze()
    sys.exit(exit_code)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default that of the process, and return its exit code."""
    parsed_arguments = _create_parser().parse_args(arguments)
    try:
        parsed_arguments.run_command(parsed_arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # a reader such as head closed the pipe; Python's flush at exit would fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGPIPE_EXIT_CODE
    except KeyboardInterrupt, duckdb.InterruptException:
        return _SIGINT_EXIT_CODE
    except _REPORTED_ERRORS as error:
        if str(error) == _DUCKDB_SIGINT_MESSAGE:
            return _SIGINT_EXIT_CODE
        print(f"duckdb-tree: {format_error(error)}", file=sys.stderr)
        return 1
    return 0


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see --help.\n")


def _create_parser() -> argparse.ArgumentParser:
    parser = _OneLineErrorParser(prog="duckdb-tree", description=duckdb_tree.__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {duckdb_tree.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (calibrate, compile, evaluate, export, predict, run, serve, train):
        command.add_parser(subparsers)
    return parser
