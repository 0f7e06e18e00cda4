"""PostgreSQL's identifiers and text literals."""

from duckdb_tree.errors import Argument, TreeError


def reject_nul(text: str) -> str:
    if "\0" in text:
        reason = t"{Argument('dialect', 'postgres')} cannot express {text!r}, as PostgreSQL's text has no NUL character"
        raise TreeError(reason, "remove chr(0) from the training rows and their column names")
    return text


def quote_postgres_identifier(name: str) -> str:
    return '"' + reject_nul(name).replace('"', '""') + '"'


def format_postgres_text(text: str) -> str:
    """An escape string has the same value under either setting of standard_conforming_strings."""
    return "E" * ("\\" in text) + "'" + reject_nul(text).replace("\\", "\\\\").replace("'", "''") + "'"
