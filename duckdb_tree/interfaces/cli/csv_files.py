"""Choosing read_csv's parameters, so that the same table gives the same rows in any CSV dialect."""

import contextlib
import re
from collections.abc import Callable, Collection
from typing import Any

import duckdb

from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.cli.statements import format_call

_SNIFFED_SETTINGS = {"delim": "Delimiter", "quote": "Quote", "escape": "Escape"}
_SNIFFED_SETTINGS |= {"dateformat": "DateFormat", "timestampformat": "TimestampFormat"}
_READER_SETTINGS = {"comment": "", "strict_mode": False, "null_padding": True, "parallel": False}  # as in sources.sql
_LINE_SETTINGS = {"columns": {"line": "VARCHAR"}, "filename": "file", "delim": "\1", "quote": "", "escape": ""}
_MONTH_NAME_FORMATS = ("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y")
_NUMERIC_CELL = re.compile(r"[-+ \d.,:/]+")
_MAX_TITLE_LINES, _SAMPLE_ROW_COUNT = 20, 100

type TypeChooser = Callable[[Column], str | None]  # None keeps a column's text, untrimmed


def build_csv_query(
    connection: duckdb.DuckDBPyConnection, path: str, flags: dict[str, Any], names: Collection[str], choose: TypeChooser
) -> str:
    """Return a query for a file's rows. Any of `names` marks the header. The query does not sniff the file again."""
    settings = _READER_SETTINGS | flags | {"nullstr": [*(" " * n for n in range(17)), *flags.get("nullstr", [])]}
    settings = {"header": True} | _detect_layout(connection, path, settings, set(map(str.lower, names))) | settings
    sniffed = _sniff_csv(connection, path, sample_size=-1, **settings)
    detected = {name: sniffed[key].replace("(empty)", "") for name, key in _SNIFFED_SETTINGS.items() if sniffed[key]}
    settings = detected | settings | {"auto_detect": False}
    types = {column["name"]: choose(Column.from_description(*column.values())) for column in sniffed["Columns"]}
    settings_by_cte: dict[str, dict[str, Any]] = {
        "rows": {"columns": {name: sql_type or "VARCHAR" for name, sql_type in types.items()}},
        "texts": {"columns": dict.fromkeys(types, "VARCHAR"), "filename": "__tree_file"},
        "lines": _LINE_SETTINGS | {"header": False, "nullstr": ""},
    }
    ctes = [f"csv_{k} AS (FROM {format_call('read_csv', path, **settings | v)})" for k, v in settings_by_cte.items()]
    verbatim = [name for name, sql_type in types.items() if sql_type is None]
    checked = [t for t in ("DATE", "TIMESTAMP") if t in types.values() and f"{t.lower()}format" not in flags]
    dialect = {"delims": [settings["delim"]], "quote": settings["quote"], "skip": settings["skip"]}
    call = format_call("__tree_clean_csv", "csv", dialect, verbatim, checked)
    return f"(WITH {', '.join(ctes)} FROM {call})"


def _sniff_csv(connection: duckdb.DuckDBPyConnection, path: str, **settings: Any) -> dict[str, Any]:
    return connection.sql(f"FROM {format_call('sniff_csv', path, **settings)}").to_arrow_table().to_pylist()[0]


def _detect_layout(
    connection: duckdb.DuckDBPyConnection, path: str, settings: dict[str, Any], names: set[str]
) -> dict[str, Any]:
    """Detect what the sniffer misses: a title, a missing header, a space after each delimiter, and month names."""
    for skip in (*range(_MAX_TITLE_LINES + 1 if names and settings.get("header", True) else 0), 0):
        sampling = {"skip": skip} | settings | {"sample_size": _SAMPLE_ROW_COUNT, "all_varchar": True, "header": False}
        query, header, columns = f"FROM {format_call('read_csv', path, **sampling)} LIMIT {_SAMPLE_ROW_COUNT}", [], []
        with contextlib.suppress(duckdb.InvalidInputException):  # sniffing the whole file reports it
            sample = connection.sql(query).to_arrow_table()
            header = [name or "" for row in sample[:1].to_pylist() for name in row.values()]
            columns = [column[1:].drop_null().to_pylist() for column in sample.columns]
        if matches := [index for index, name in enumerate(header) if name.strip().lower() in names]:
            break
    is_data = [bool(_NUMERIC_CELL.fullmatch(name)) or name in columns[index] for index, name in enumerate(header)]
    is_header = len(matches) > 1 or not all(is_data[index] for index in matches) or sum(is_data) <= len(header) / 2
    if not is_header and "header" not in settings:
        raise TreeError(f"the first line of {path!r} looks like data", "pass --no-header, or --header if it is not")
    layout: dict[str, Any] = {"skip": skip}
    if all(text.startswith(" ") for texts in [header[1:], *columns[1:]] for text in texts) and header[1:]:
        layout["delim"] = _sniff_csv(connection, path, **sampling)["Delimiter"] + " "
    query = "FROM unnest($1::TEXT[][]) u(texts) WHERE list_bool_and([try_strptime(t, $2) NOTNULL FOR t IN texts])"
    formats = [text for text in _MONTH_NAME_FORMATS if connection.execute(query, [columns, text]).fetchall()]
    return layout | ({"dateformat": formats[-1]} if formats else {})
