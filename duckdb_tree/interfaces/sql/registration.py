"""Registering the UDFs and macros on a connection."""

import re
import threading
from importlib import resources
from typing import Any

import duckdb
from duckdb.func import FunctionNullHandling, PythonUDFType

from duckdb_tree.interfaces.sql import sigint
from duckdb_tree.interfaces.sql.file_formats import format_path_pattern
from duckdb_tree.interfaces.sql.jobs import QueryScopeSource
from duckdb_tree.interfaces.sql.report_macros import format_report_macros
from duckdb_tree.interfaces.sql.reports import REPORTS
from duckdb_tree.interfaces.sql.result_types import format_sql_type
from duckdb_tree.interfaces.sql.udfs import UDFS
from duckdb_tree.learners.registry import CROSS_VALIDATION_OPTIONS, LEARNERS
from duckdb_tree.options import COLUMN_OPTIONS
from duckdb_tree.runtime.interrupts import defer_interrupts

# A macro is created after those that it uses.
_SHARED_MACRO_FILES = ["csv.sql", "sources.sql", "prediction_types.sql", "jobs.sql"]
_OPTION_SETS = {"column": COLUMN_OPTIONS, "cross_validation": CROSS_VALIDATION_OPTIONS}
_OPTION_SETS |= {kind: learner.option_names for kind, learner in LEARNERS.items()}

_registration_lock = threading.Lock()
_macro_statements: list[duckdb.Statement] = []  # parsed once for all connections


def connect(*args: Any, **kwargs: Any) -> duckdb.DuckDBPyConnection:
    """Call `duckdb.connect` with these arguments, then `register`."""
    connection = duckdb.connect(*args, **kwargs)
    register(connection)
    return connection


def register(connection: duckdb.DuckDBPyConnection) -> None:
    """Add the tree functions to a connection or cursor. This is idempotent, and writes nothing to the database file."""
    with _registration_lock, connection.cursor() as cursor:
        _create_udfs(cursor)
        if not _macro_statements:
            _macro_statements.extend(cursor.extract_statements(_load_macro_script()))
    connection.register("__tree_query_scopes", QueryScopeSource(connection))
    for statement in _macro_statements:
        connection.execute(statement)
    sigint.restore_handler()  # creating the macros binds the view


def _create_udfs(cursor: duckdb.DuckDBPyConnection) -> None:
    """UDFs belong to the whole database. A separate cursor keeps them out of the caller's transaction."""
    with defer_interrupts():
        for name, udf in UDFS.items():
            try:
                cursor.create_function(
                    name,
                    udf.function,
                    None,
                    cursor.sqltype(format_sql_type(udf.return_type)),
                    type=PythonUDFType.ARROW if udf.takes_arrow else PythonUDFType.NATIVE,
                    null_handling=FunctionNullHandling.SPECIAL,
                    side_effects=False,  # see udfs/jobs.sql
                )
            except duckdb.CatalogException:
                if not udf.parameter_types:  # it is never a native function, so an earlier call created them all
                    return


def _load_macro_script() -> str:
    """Concatenate the files in udfs/, expand their placeholders, and append the macros of the reports."""
    directory = resources.files("duckdb_tree.udfs")
    file_names = {file.name for file in directory.iterdir() if file.name.endswith(".sql")}
    ordered_names = _SHARED_MACRO_FILES + sorted(file_names.difference(_SHARED_MACRO_FILES))
    script = "\n".join((directory / name).read_text("utf-8") for name in ordered_names)
    script = re.sub(r"\$(\w+)_path_pattern", lambda match: f"'{format_path_pattern(match[1])}'", script)
    script = re.sub(r"\$(\w+)_(parameters|options)", _expand_placeholder, script)
    return f"{script}\n{format_report_macros(REPORTS)}"


def _expand_placeholder(placeholder: re.Match[str]) -> str:
    """$tree_parameters declares each option of the set 'tree' as a macro parameter; $tree_options is their struct."""
    option_names = _OPTION_SETS[placeholder[1]]
    if placeholder[2] == "parameters":
        return ", ".join(f"{name} := NULL" for name in option_names)
    return "{" + ", ".join(f"'{name}': {name}" for name in option_names) + "}"
