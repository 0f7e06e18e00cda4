"""Lookup of columns by name. An exact name has priority; otherwise ASCII case is ignored, as in DuckDB."""

import string
from collections.abc import Collection, Sequence

from duckdb_tree.data.column_types import Column
from duckdb_tree.data.column_views import Field
from duckdb_tree.errors import TreeError, find_nearest_name

type Columns = Sequence[Column | Field]

_ASCII_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def fold_case(name: str) -> str:
    """Return the form in which DuckDB compares identifiers. Unlike with `str.lower`, É and é stay distinct."""
    return name.translate(_ASCII_LOWER_CASE)


def find_column_indices(names: Sequence[str], available: Columns) -> list[int | None]:
    """Return the index in `available` of each name, or None where it is absent."""
    index_by_name = {fold_case(column.name): index for index, column in enumerate(available)}
    index_by_name |= {column.name: index for index, column in enumerate(available)}
    return [index_by_name.get(name, index_by_name.get(fold_case(name))) for name in names]


def find_column(
    name: str, available: Columns, *, role: str, container: str = "the source", reserved_names: Collection[str] = ()
) -> int:
    """Return the index of a required column. The error never suggests renaming one of `reserved_names`."""
    if (index := find_column_indices([name], available)[0]) is None:
        raise _create_missing_error(name, available, role, container, reserved_names)
    return index


def match_columns(columns: Sequence[Column], available: Columns, *, container: str = "the source") -> list[int]:
    """Return the index in `available` of each of a model's `columns`. `ColumnBinding` checks the types."""
    names = [column.name for column in columns]
    indices = []
    for column, index in zip(columns, find_column_indices(names, available), strict=True):
        if index is None:
            raise _create_missing_error(column.name, available, "required by the model", container, names)
        indices.append(index)
    return indices


def create_cast_error(column: Column, problem: str) -> TreeError:
    return TreeError(f"column {column.name!r} {problem}", f"cast it to {column.cast_type}")


def _create_missing_error(
    name: str, available: Columns, role: str, container: str, reserved_names: Collection[str]
) -> TreeError:
    reserved = set(map(fold_case, reserved_names))
    candidates = (column.name for column in available if fold_case(column.name) not in reserved)
    nearest_name = find_nearest_name(name, candidates)
    hint = f"add it, or rename {nearest_name!r}" if nearest_name else f"add it to {container}"
    return TreeError(f"{container} has no column {name!r} ({role})", hint)
