"""The credentials with which workers read remote files."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import duckdb

from duckdb_tree.errors import TreeError

_OPTION_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PUBLIC_OPTIONS = {"type", "provider", "chain", "scope", "endpoint", "region", "url_style"}
_HINT = "pass the options of DuckDB's CREATE SECRET, such as {'type': 's3', 'key_id': …, 'secret': …}"


class Secret:
    """The options of a CREATE SECRET statement. Dask logs the arguments of failed tasks, so the repr omits them."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        """Unlike other errors, these omit the invalid value, which may be a credential."""
        if not isinstance(options, Mapping):
            raise TreeError(f"secret is of type {type(options).__name__}, and not a mapping", _HINT)
        if not all(isinstance(name, str) and _OPTION_NAME.fullmatch(name) for name in options):
            raise TreeError("a key of secret is not an option name", _HINT)
        self._options = {name.lower(): value for name, value in options.items()}
        if "type" not in self._options:
            raise TreeError("secret has no key 'type'", _HINT)

    def __repr__(self) -> str:
        return "Secret(<redacted>)"

    def register_secret(self, connection: duckdb.DuckDBPyConnection) -> None:
        """It is held in memory. Its values are parameters, so they are in no SQL text that an error could quote."""
        parameters = ", ".join(f'"{name}" ?' for name in self._options)
        connection.execute(f"CREATE TEMPORARY SECRET duckdb_tree ({parameters})", list(self._options.values()))

    def redact_text(self, text: str) -> str:
        """Remove the credentials from an error message. DuckDB quotes a value that it cannot cast, for example."""
        credentials = _iter_strings([value for name, value in self._options.items() if name not in _PUBLIC_OPTIONS])
        for credential in sorted(credentials, key=len, reverse=True):
            text = text.replace(credential, "<redacted>")
        return text


def _iter_strings(value: object) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_strings(item)
    elif isinstance(value, str) and value:
        yield value
