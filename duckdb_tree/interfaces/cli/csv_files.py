"""Choosing read_csv's parameters, so that the same table gives the same rows in any CSV dialect."""

import re
from collections.abc import Callable, Collection
from itertools import chain
from typing import Any

import duckdb

from duckdb_tree.data.column_types import Column
from duckdb_tree.data.literals import quote_identifier
from duckdb_tree.data.text_dates import DateText, find_date_text
from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.cli.statements import format_call, format_literal

_SNIFFED_SETTINGS = {
    "delim": "Delimiter",
    "quote": "Quote",
    "escape": "Escape",
    "dateformat": "DateFormat",
    "timestampformat": "TimestampFormat",
}
_READER_SETTINGS = {"comment": "", "strict_mode": False, "null_padding": True, "parallel": False}  # as in csv.sql
_LINE_SETTINGS = {"columns": {"line": "VARCHAR"}, "filename": "file", "delim": "\1", "quote": "", "escape": ""}
_BLANK_CELLS = [" " * length for length in range(17)]  # as in csv.sql
_NUMERIC_CELL = re.compile(r"[-+ \d.,:/]+")
_MAX_TITLE_LINES = 20
_SAMPLE_ROW_COUNT = 100
_DATE_SAMPLE_ROW_COUNT = 2048

type TypeChooser = Callable[[Column], str | None]  # None keeps a column's text, untrimmed


def build_csv_query(
    connection: duckdb.DuckDBPyConnection, path: str, flags: dict[str, Any], names: Collection[str], choose: TypeChooser
) -> str:
    """Return a query for a file's rows. Any of `names` marks the header. The query does not sniff the file again."""
    markers = flags.get("nullstr", [])
    settings: dict[str, Any] = _READER_SETTINGS | flags | {"nullstr": [*_BLANK_CELLS, *markers]}
    layout = _detect_layout(connection, path, settings, {name.lower() for name in names})
    settings = {"header": True} | layout | settings
    if markers:
        settings["nullstr"] += _find_padded_markers(connection, path, settings, markers)
    sniffed = _sniff_csv(connection, path, sample_size=-1, **settings)
    detected = {name: sniffed[key].replace("(empty)", "") for name, key in _SNIFFED_SETTINGS.items() if sniffed[key]}
    settings = detected | settings | {"auto_detect": False}
    sniffed_types = {column["name"]: column["type"] for column in sniffed["Columns"]}
    types = {name: choose(Column.from_description(name, sql_type)) for name, sql_type in sniffed_types.items()}

    casts = []
    for name, dates in _find_date_columns(connection, path, settings, sniffed_types).items():
        sql_type = choose(Column(name, dates.sql_type))
        if sql_type not in (None, "VARCHAR"):
            types[name] = "VARCHAR"
            casts.append(f"{dates.format_casts(name)[0]}::{sql_type} AS {quote_identifier(name)}")
    replacement = f"REPLACE ({', '.join(casts)})" if casts else ""
    return f"(SELECT * {replacement} FROM {_format_cleaning_query(path, settings, types, flags)})"


def _format_cleaning_query(
    path: str, settings: dict[str, Any], types: dict[str, str | None], flags: dict[str, Any]
) -> str:
    settings_by_cte: dict[str, dict[str, Any]] = {
        "csv_rows": {"columns": {name: sql_type or "VARCHAR" for name, sql_type in types.items()}},
        "csv_texts": {"columns": dict.fromkeys(types, "VARCHAR"), "filename": "__tree_file"},
        "csv_lines": _LINE_SETTINGS | {"header": False, "nullstr": ""},
    }
    ctes = [
        f"{name} AS (FROM {format_call('read_csv', path, **settings | own_settings)})"
        for name, own_settings in settings_by_cte.items()
    ]
    verbatim_names = [name for name, sql_type in types.items() if sql_type is None]
    checked_types = [
        sql_type
        for sql_type, flag in (("DATE", "dateformat"), ("TIMESTAMP", "timestampformat"))
        if sql_type in types.values() and flag not in flags
    ]
    dialect = {"delims": [settings["delim"]], "quote": settings["quote"], "skip": settings["skip"]}
    call = format_call("__tree_clean_csv", "csv", dialect, verbatim_names, checked_types)
    return f"(WITH {', '.join(ctes)} FROM {call})"


def _sniff_csv(connection: duckdb.DuckDBPyConnection, path: str, **settings: Any) -> dict[str, Any]:
    return connection.sql(f"FROM {format_call('sniff_csv', path, **settings)}").to_arrow_table().to_pylist()[0]


def _find_padded_markers(
    connection: duckdb.DuckDBPyConnection, path: str, settings: dict[str, Any], markers: list[str]
) -> list[str]:
    """Return the cells that are blank or one of `markers`, apart from outer whitespace. read_csv matches exactly."""
    reader = format_call("read_csv", path, all_varchar=True, **settings)
    trimmed_markers = format_literal(["", *(marker.strip() for marker in markers)])
    query = f"""SELECT DISTINCT cell FROM (SELECT unnest([*COLUMNS(*)]) AS cell FROM {reader})
        WHERE __tree_trim(cell) IN {trimmed_markers}"""
    return [cell for (cell,) in connection.execute(query).fetchall()]


def _find_date_columns(
    connection: duckdb.DuckDBPyConnection, path: str, settings: dict[str, Any], types: dict[str, str]
) -> dict[str, DateText]:
    """Return the columns that the sniffer left as text, but whose values are all dates that fit only one order."""
    texts = connection.sql(f"FROM {format_call('read_csv', path, columns=dict.fromkeys(types, 'VARCHAR'), **settings)}")
    sample = texts.limit(_DATE_SAMPLE_ROW_COUNT).to_arrow_table()
    dates_by_name = {}
    for name, sql_type in types.items():
        if sql_type == "VARCHAR" and find_date_text(sample[name].drop_null().unique()):
            values = texts.select(f"__tree_trim({quote_identifier(name)})").distinct().to_arrow_table()[0]
            dates = find_date_text(values.drop_null().unique())
            if dates and dates.is_complete and len(dates.alternatives) == 1:
                dates_by_name[name] = dates
    return dates_by_name


def _detect_layout(
    connection: duckdb.DuckDBPyConnection, path: str, settings: dict[str, Any], names: set[str]
) -> dict[str, Any]:
    """Detect what the sniffer misses: a title, a missing header, and a space after each delimiter."""
    skip = _find_header_line(connection, path, settings, names)
    sample_settings = _create_sample_settings(settings, skip)
    header, columns = _read_sample(connection, path, sample_settings)
    if "header" not in settings and not _is_header(header, columns, names):
        raise TreeError(f"the first line of {path!r} looks like data", "pass --no-header, or --header if it is not")
    layout: dict[str, Any] = {"skip": skip}
    texts_after_delimiters = chain(header[1:], *columns[1:])
    if len(header) > 1 and all(text.startswith(" ") for text in texts_after_delimiters):
        layout["delim"] = _sniff_csv(connection, path, **sample_settings)["Delimiter"] + " "
    return layout


def _find_header_line(
    connection: duckdb.DuckDBPyConnection, path: str, settings: dict[str, Any], names: set[str]
) -> int:
    """Return the index of the first line that has one of `names`, or 0."""
    if not names or not settings.get("header", True):
        return 0
    for skip in range(_MAX_TITLE_LINES + 1):
        header, _ = _read_sample(connection, path, _create_sample_settings(settings, skip))
        if any(name.strip().lower() in names for name in header):
            return skip
    return 0


def _create_sample_settings(settings: dict[str, Any], skip: int) -> dict[str, Any]:
    return {"skip": skip} | settings | {"sample_size": _SAMPLE_ROW_COUNT, "all_varchar": True, "header": False}


def _read_sample(
    connection: duckdb.DuckDBPyConnection, path: str, settings: dict[str, Any]
) -> tuple[list[str], list[list[str]]]:
    """Return the first row, and each column's values in the following rows."""
    query = f"FROM {format_call('read_csv', path, **settings)} LIMIT {_SAMPLE_ROW_COUNT}"
    try:
        sample = connection.sql(query).to_arrow_table()
    except duckdb.InvalidInputException:  # sniffing the whole file reports it
        return [], []
    header = [name or "" for row in sample[:1].to_pylist() for name in row.values()]
    return header, [column[1:].drop_null().to_pylist() for column in sample.columns]


def _is_header(first_row: list[str], columns: list[list[str]], names: set[str]) -> bool:
    """A header has some of the expected `names`, or at most half of its cells resemble their columns' values."""
    matches = [index for index, name in enumerate(first_row) if name.strip().lower() in names]
    is_data = [bool(_NUMERIC_CELL.fullmatch(name)) or name in columns[index] for index, name in enumerate(first_row)]
    if len(matches) > 1 or any(not is_data[index] for index in matches):
        return True
    return is_data.count(True) <= len(first_row) / 2
