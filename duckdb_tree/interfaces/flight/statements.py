"""Parsing of client SQL. It rejects statements that DuckDB's locked settings allow but that affect other clients."""

import re
from dataclasses import dataclass
from typing import Any

import duckdb

from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.errors import TreeError

_STATELESS_TYPES = {"SELECT", "INSERT", "UPDATE", "DELETE", "MERGE_INTO", "COPY", "EXPORT", "TRANSACTION"}
_STATEFUL_TYPES = {"CREATE", "ALTER", "DROP", "MULTI", "EXPLAIN", "CALL", "SET", "VACUUM", "ANALYZE"}
_QUERY_TYPES = {"SELECT", "EXPLAIN", "CALL"}
_WRITE_KEYWORDS = {"create", "insert", "update", "delete", "merge", "copy"}
_RETURNING_CLAUSE = re.compile(r"^(?!create |alter |drop ).* (returning|return_files|return_stats) ")
_PERSISTENT_TABLE_DDL = re.compile(r"(?!.* temp )(create (or replace )?|drop )table ")
_TOKEN = re.compile(rb'["`]?([\w$\x80-\xff]+)["`]?|.', re.DOTALL)

# Patterns over `Statement.normalized_sql`, each with the reason and the hint of its error.
_DENYLIST = {
    r"(^| )__tree": ("names that start with __tree are internal", "use the documented functions"),
    # These functions execute a string literal, whose contents the other patterns cannot match.
    r" (query|json_execute_serialized_sql|\w+_external_resource\w*) \(": (
        "the server does not execute SQL that is passed as a string",
        "send the statement itself, or use query_table",
    ),
    # A persistent macro or type shadows the built-in one of the same name, even inside predict and train_tree.
    r"^create ((?!(temp|temporary|table|view|index|schema|sequence|trigger) )\w+ )*(macro|function|type) ": (
        "a persistent macro or type could shadow a built-in one for other clients",
        "define it with CREATE TEMP",
    ),
    r"^(re)?set global |^alter database ": ("the statement would affect other clients", "configure this at startup"),
    r"^explain (?!(analy[sz]e |\( [^()]* \) )?(select|from|with|values|insert|update|delete|merge|pivot) )": (
        "the server explains only queries and DML statements",
        "explain the query inside the statement",
    ),
}
_READ_ONLY_DENYLIST = {r"^export |(^|\( )copy .*\bto ": ("the server is read-only", "fetch the rows instead")}


@dataclass(frozen=True)
class Statement:
    parsed: Any  # duckdb.Statement
    type_name: str
    normalized_sql: str  # lower-case tokens, without identifier quotes, comments or the contents of string literals

    @property
    def is_stateful(self) -> bool:
        """Whether it may leave session state, such as a temporary table, on its cursor."""
        is_persistent_ddl = self.type_name in ("CREATE", "DROP") and _PERSISTENT_TABLE_DDL.match(self.normalized_sql)
        return self.type_name not in _STATELESS_TYPES and not is_persistent_ddl

    @property
    def first_keyword(self) -> str:
        return self.normalized_sql.partition(" ")[0]

    @property
    def parameter_names(self) -> list[str]:
        """Positional parameters in numeric order, or named parameters in order of first occurrence."""
        names = self.parsed.named_parameters
        if all(name.isdigit() for name in names):
            return sorted(names, key=int)
        return sorted(names, key=lambda name: self.normalized_sql.replace("$ ", "$").find(f"${fold_case(name)} "))

    @property
    def returns_rows(self) -> bool:
        """Whether its result is more than a count or a success flag."""
        is_pivot_query = self.type_name == "MULTI" and self.first_keyword not in _WRITE_KEYWORDS
        return self.type_name in _QUERY_TYPES or is_pivot_query or bool(_RETURNING_CLAUSE.search(self.normalized_sql))


def parse_script(cursor: duckdb.DuckDBPyConnection, sql: str, read_only: bool) -> list[Statement]:
    """Split `sql` into statements, and validate all of them before any is executed."""
    statements = [Statement(s, _get_type_name(s), _normalize_sql(s.query)) for s in cursor.extract_statements(sql)]
    if not statements:
        raise TreeError("the SQL text is empty", "send a statement")
    for statement in statements:
        if statement.type_name not in _STATELESS_TYPES | _STATEFUL_TYPES:
            reason = f"this {statement.first_keyword.upper()} statement is not allowed: it could affect other clients"
            raise TreeError(reason, "use queries, table functions and the driver's parameters")
        for pattern, (reason, hint) in (_DENYLIST | (_READ_ONLY_DENYLIST if read_only else {})).items():
            if re.search(pattern, statement.normalized_sql):
                raise TreeError(reason, hint)
    return statements


def _get_type_name(parsed: Any) -> str:
    try:
        return parsed.type.name
    except ValueError:  # DuckDB has statement types that its Python enum lacks
        return "UNKNOWN"


def _normalize_sql(sql: str) -> str:
    """Return the tokens in lower case, each followed by a space."""
    encoded_sql = sql.encode()
    tokens = []
    for offset, token_type in duckdb.tokenize(sql):
        if token_type == duckdb.token_type.string_const:
            tokens.append(b"''")
        elif token_type != duckdb.token_type.comment and (match := _TOKEN.match(encoded_sql, offset)):
            tokens.append(match[1] or match[0])
    return b" ".join([*tokens, b""]).lower().decode().lstrip("; ")
