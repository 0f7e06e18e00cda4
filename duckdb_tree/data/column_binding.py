"""Binding of a model's columns to the fields of the chunks that it predicts or learns from."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_matching import create_cast_error, match_columns
from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.data.column_views import FLOATING, UNSUPPORTED, Chunk, Field, create_column_views
from duckdb_tree.data.numbers import load_bit
from duckdb_tree.errors import TreeError
from duckdb_tree.runtime.intrinsics import load_element
from duckdb_tree.runtime.jit import Array, jit_holding_gil, jit_inline

_UTC_NAMES = ("UTC", "Etc/UTC", "GMT", "Etc/GMT")


class ColumnBinding:
    """A field of an incompatible type is read as missing, and is an error only in a chunk where it has a value.

    pandas and file readers give an arbitrary type to a column without values. `time_zone` is the session's, if known.
    """

    def __init__(self, columns: Sequence[Column], fields: list[Field], container: str, time_zone: str | None) -> None:
        indices = match_columns(columns, fields, container=container)
        self._errors = []
        incompatible_indices = []
        compatible_fields = fields.copy()
        for column, index in zip(columns, indices, strict=True):
            if error := find_type_error(column, fields[index], time_zone):
                if fields[index].storage == UNSUPPORTED:
                    raise error
                self._errors.append(error)
                incompatible_indices.append(index)
            compatible_fields[index] = Field(column.name, pa.null()) if error else fields[index].resolve_sign(column)
        self.fields = [compatible_fields[index] for index in indices]  # they own the ENUM labels of `column_views`
        self.column_views = create_column_views(compatible_fields, indices, [item.is_categorical for item in columns])
        self.incompatible_views = create_column_views(fields, incompatible_indices, [False] * len(self._errors))

    def check_chunk(self, chunk: Chunk) -> None:
        if self._errors:
            views = self.incompatible_views.copy()
            chunk.bind_column_views(views)
            if (index := _find_view_with_value_kernel(views, len(chunk))) >= 0:
                raise TreeError(self._errors[index].reason, self._errors[index].hint)


def find_type_error(column: Column, field: Field, time_zone: str | None) -> TreeError | None:
    """Return the error for a field whose values cannot be compared with the training values of `column`."""
    if field.is_null_type:
        return None
    if field.type_category is not column.type_category:
        problem = f"is {field.type_category} here but was {column.type_category} in training"
        if column.type_category is not TypeCategory.TEXT or field.storage == UNSUPPORTED:
            return create_cast_error(column, problem)
        # A cast would give 'true' for 'Yes' and '7' for '007', which are unseen categories.
        hint = f"read it as text with read_csv's types := {{{column.name!r}: 'VARCHAR'}}"
        return TreeError(f"column {column.name!r} {problem}", f"{hint}, or map it to its training categories with CASE")
    if field.has_time_zone != column.has_time_zone and time_zone not in _UTC_NAMES:
        problem = f"has {'a' if field.has_time_zone else 'no'} time zone here but was {column.sql_type} in training"
        return create_cast_error(column, f"{problem}, and the session's TimeZone is not UTC")
    return None


@jit_inline
def find_view_with_value(views: Array, row_count: int) -> int:
    """Return the index of the first bound column view that has a value other than NULL and NaN, or -1."""
    for index in range(len(views)):
        view = views[index]
        for row in range(view.row_offset, view.row_offset + row_count):
            if view.validity_address and not load_bit(view.validity_address, row):
                continue
            if view.storage != FLOATING:
                return index
            address = view.values_address
            is_double = view.width == 8
            value = load_element(np.float64, address, row) if is_double else load_element(np.float32, address, row)
            if not np.isnan(value):
                return index
    return -1


@jit_holding_gil
def _find_view_with_value_kernel(views: Array, row_count: int) -> int:
    return find_view_with_value(views, row_count)
