"""Which columns of a source DuckDB reads, and their types."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.data.column_types import Column, parse_struct_type

_MAX_EXCLUDED_NAME_LENGTH = 200  # each character nests the pattern one level deeper


def format_column_pattern(features: Any, exclude: Any, *required: Any) -> str:
    """Return a pattern for COLUMNS that matches at least the columns that a call uses. Arguments are not yet validated.

    Each of `required` is a name or a list of names. COLUMNS also takes a lambda, but binds it in quadratic time.
    """
    required_names = set[str]()
    for names in required:
        required_names |= _select_names(names if isinstance(names, list) else [names])
    if isinstance(features, list):
        patterns = ("".join(map(_format_class, name)) for name in _select_names(features) | required_names)
        return f"(?s)^(?:{'|'.join(['__tree_.*', *patterns])})$"
    excluded_names = {
        name
        for name in _select_names(exclude if isinstance(exclude, list) else []) - required_names
        if len(name) <= _MAX_EXCLUDED_NAME_LENGTH and not name.startswith("__tree_")
    }
    return f"(?s)^{_format_complement(excluded_names)}$"


def _select_names(values: Iterable[Any]) -> set[str]:
    return {fold_case(str(value)) for value in values if value is not None}


def _format_class(characters: Iterable[str], is_negated: bool = False) -> str:
    """Return a character class that, like DuckDB's identifiers, ignores the case of ASCII letters."""
    members = {*characters, *(character.upper() for character in characters if character.isascii())}
    return f"[{'^' * is_negated}{''.join(rf'\x{{{ord(member):x}}}' for member in members)}]"


def _format_complement(texts: set[str]) -> str:
    """Return a pattern that matches every text but `texts`. RE2 has no negative lookahead."""
    suffixes = defaultdict(set)
    for text in filter(None, texts):
        suffixes[text[0]].add(text[1:])
    alternatives = [_format_class(first) + _format_complement(rest) for first, rest in suffixes.items()]
    alternatives.append(f"{_format_class(suffixes, is_negated=True)}.*" if suffixes else ".+")
    return f"(?:{'|'.join(alternatives)})" + ("" if "" in texts else "?")


def parse_row_type(row_type: str) -> list[Column]:
    """Return the columns in the `typeof` of a source's row, without those that the macros add."""
    return [column for column in parse_struct_type(row_type) if not column.name.startswith("__tree_")]
