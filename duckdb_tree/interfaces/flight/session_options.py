"""The session options of Flight SQL. Each is set by the SQL that a client could send, so the same guards apply."""

from collections.abc import Mapping

import duckdb

from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.data.literals import format_text_literal
from duckdb_tree.interfaces.flight.database import Database, format_qualified_name
from duckdb_tree.interfaces.flight.encoding import encode_message
from duckdb_tree.interfaces.flight.messages import SessionOptionValue
from duckdb_tree.interfaces.flight.session import Session

# Values of the protocol's enum.
_INVALID_NAME = 1
_INVALID_VALUE = 2

_EXPRESSION_BY_OPTION = {
    "catalog": "current_database()",
    "schema": "current_schema()",
    "TimeZone": "current_setting('TimeZone')",
}
_OPTION_BY_FOLDED_NAME = {fold_case(name): name for name in _EXPRESSION_BY_OPTION}


def get_session_options(session: Session) -> dict[str, str]:
    session.check_session_valid()
    [values] = session.cursor.execute(f"SELECT {', '.join(_EXPRESSION_BY_OPTION.values())}").fetchall()
    return dict(zip(_EXPRESSION_BY_OPTION, values, strict=True))


def set_session_options(
    database: Database, session: Session, values: Mapping[str, SessionOptionValue]
) -> dict[str, int]:
    """Return the error code of each option that was not set."""
    errors = {}
    for name, value in values.items():
        has_other_type = "string_value" not in value and encode_message(value) != b""
        if not (option := _OPTION_BY_FOLDED_NAME.get(fold_case(name))):
            errors[name] = _INVALID_NAME
        elif has_other_type or not _set_option(database, session, option, value.string_value):
            errors[name] = _INVALID_VALUE
    return errors


def _set_option(database: Database, session: Session, option: str, value: str) -> bool:
    """Return whether `value` is valid. An empty value restores the default.

    It is validated first, because a statement that fails would abort the session's transaction.
    """
    catalog = get_session_options(session)["catalog"]
    if option == "catalog":
        # Clients cannot attach another. USE would reset the schema, and the JDBC driver repeats this option often.
        return fold_case(value) in ("", fold_case(catalog))
    if option == "schema":
        query = "SELECT schema_name FROM system.main.duckdb_schemas() WHERE database_name = current_database()"
        if fold_case(value or "main") not in (fold_case(name) for (name,) in session.cursor.execute(query).fetchall()):
            return False
        sql = f"USE {format_qualified_name(catalog, value or 'main')}"
    else:
        sql = f"SET SESSION TimeZone = {format_text_literal(value)}" if value else "RESET SESSION TimeZone"
        try:
            with database.open_scratch_cursor() as cursor:
                cursor.execute(sql)
        except duckdb.Error:
            return False
    session.execute_update(sql)
    return True
