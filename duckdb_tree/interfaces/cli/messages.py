"""Error messages in terms of command-line flags instead of SQL."""

import contextlib
import re
from collections.abc import Iterator

import duckdb

from duckdb_tree.data.column_types import NumericTextError
from duckdb_tree.data.text_dates import DateTextError
from duckdb_tree.errors import Argument, TreeError, format_error
from duckdb_tree.interfaces.sql.udf_errors import unwrap_udf_errors

_NUMERIC_TEXT_HINT = (
    "correct them, pass --nullstr, --decimal-separator or --thousands, "
    "list them in --categorical if they are codes, or in --exclude"
)
# DuckDB's CSV errors are a page long, and their advice needs SQL.
_CSV_ERROR_REPLACEMENTS = {
    r"set read_csv's (\w+) or (\w+)\.$": r"pass --\1 or --\2.",
    r".*?CSV Error on Line: (\d+) .*?"
    r"((?:Error when|Expected Number|Invalid unicode|Value with|Maximum line).*?)"
    r"\.? (?:Column .* is being|Possible).*": (
        r"line \1 of the data cannot be read: \2; correct it, or see the flags for reading CSV in --help."
    ),
    r'Error when sniffing file (".*?")\. It was not possible.*': (
        r"the CSV dialect of \1 cannot be detected; check that its rows have the same columns and quotes."
    ),
    r"CSV Sniffer: .* for the Header .*": "the data is empty; pass a file with a header.",
}


class CommandError(Exception):
    """An error whose message is ready to print."""


def format_flag(option_name: str) -> str:
    return "--" + option_name.replace("_", "-")


@contextlib.contextmanager
def translate_errors() -> Iterator[None]:
    """Raise CommandError for a TreeError, even one from inside a query, and for an error of DuckDB's."""
    try:
        with unwrap_udf_errors():
            yield
    except TreeError as error:
        if isinstance(error, NumericTextError):
            error.hint = _NUMERIC_TEXT_HINT
        elif isinstance(error, DateTextError):
            error.hint = _format_date_hint(error)
        raise CommandError(error.format_message(_format_flag_argument)) from None
    except duckdb.Error as error:
        message = format_error(error)
        for pattern, replacement in _CSV_ERROR_REPLACEMENTS.items():
            message = re.sub(pattern, replacement, message, count=1)
        raise CommandError(message) from None


def _format_date_hint(error: DateTextError) -> str:
    dates = next(iter(error.dates_by_name.values()))
    flag = "--dateformat" if dates.sql_type == "DATE" else "--timestampformat"
    flags = " or ".join(f"{flag} {formats[0]!r}" for formats in dates.alternatives)
    if not dates.is_complete:
        flags += ", and --nullstr for any other text"
    casts = " or ".join(dates.format_casts(next(iter(error.dates_by_name))))
    return f"for CSV pass {flags}; otherwise convert them, as with {casts}, or list them in --exclude or --categorical"


def _format_flag_argument(argument: Argument) -> str:
    flag = format_flag(argument.name)
    value = ",".join(argument.value) if isinstance(argument.value, list) else argument.value
    return flag if value is None else f"{flag} {value!r}"
