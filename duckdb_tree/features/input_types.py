"""The check of a transform's input against its type in training, and its conversion to a layout that transforms read.

As for a plain feature, an incompatible type is an error only where it has a value. The type of a result depends only on
the type of the array, so that all chunks of a table give features of the same types.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.arrow import normalize_array
from duckdb_tree.data.column_binding import find_type_error
from duckdb_tree.data.column_types import Column, TypeCategory, parse_struct_type
from duckdb_tree.data.column_views import Field
from duckdb_tree.errors import TreeError

_LIST_TYPE = re.compile(r"(.*)\[(\d*)\]", re.DOTALL)
_ARROW_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_ARROW_TYPE_BY_CATEGORY = {
    TypeCategory.NUMBER: pa.float64(),
    TypeCategory.TIMESTAMP: pa.timestamp("us"),
    TypeCategory.TIME: pa.time64("us"),
    TypeCategory.INTERVAL: pa.month_day_nano_interval(),
    TypeCategory.TEXT: pa.string(),
    TypeCategory.BOOLEAN: pa.bool_(),
    TypeCategory.OTHER: pa.null(),
}


def choose_arrow_type(column: Column) -> pa.DataType:
    """Return a type that `convert_input` accepts for `column`."""
    if fields := parse_struct_type(column.sql_type):
        return pa.struct([(field.name, choose_arrow_type(field)) for field in fields])
    if element := parse_list_type(column):
        return pa.list_(choose_arrow_type(element))
    return pa.timestamp("us", "UTC") if column.has_time_zone else _ARROW_TYPE_BY_CATEGORY[column.type_category]


def parse_list_type(column: Column) -> Column | None:
    """Return the elements of a list or an array as a column of the same name, or None for any other type."""
    match = _LIST_TYPE.fullmatch(column.sql_type)
    return Column.from_description(column.name, match[1]) if match else None


def convert_input(array: pa.Array, column: Column, time_zone: str | None) -> pa.Array:
    """Raise TreeError if the values cannot stand for those of `column`. `time_zone` is the session's, if known."""
    array = normalize_array(array)
    if error := _find_type_error(array, column, time_zone):
        if array.is_null(nan_is_null=True).false_count:
            raise error
        array = pa.nulls(len(array))
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), choose_arrow_type(column))
    if element := parse_list_type(column):
        return _convert_lists(array, column, element, time_zone)
    if pa.types.is_dictionary(array.type):
        return array.dictionary_decode()
    if pa.types.is_timestamp(array.type) and array.type.tz and not column.has_time_zone:
        return array.cast(pa.timestamp(array.type.unit))  # the session is in UTC, whatever zone the type names
    return array


def _find_type_error(array: pa.Array, column: Column, time_zone: str | None) -> TreeError | None:
    field = Field.from_arrow(column.name, array.type)
    if column.type_category is not TypeCategory.OTHER:
        return find_type_error(column, field, time_zone)
    is_list = parse_list_type(column) is not None
    if isinstance(array.type, _ARROW_LIST_TYPES if is_list else pa.StructType):
        return None
    reason = f"column {column.name!r} is not {'a list' if is_list else 'a struct'} here but was one in training"
    return TreeError(reason, f"pass a value of the type {column.sql_type}")


def _convert_lists(lists: pa.Array, column: Column, element: Column, time_zone: str | None) -> pa.Array:
    lengths = pc.list_value_length(lists)
    has_positional_elements = element.sql_type in ("FLOAT", "DOUBLE")
    if has_positional_elements:
        _check_lengths(lengths, column)
    elements = lists.flatten()
    try:
        converted = convert_input(elements, element, time_zone)
        if element.is_integer and not pa.types.is_integer(converted.type):
            converted = converted.cast(pa.decimal128(38))  # 7.0 is the element 7
    except TreeError, pa.ArrowInvalid:
        reason = f"column {column.name!r} has elements of another type here than in training"
        raise TreeError(reason, f"cast it to {element.cast_type}[]") from None
    if converted is elements:
        return lists
    offsets = np.append(0, np.cumsum(lengths.fill_null(0)))
    return pa.LargeListArray.from_arrays(offsets, converted, mask=lists.is_null())


def _check_lengths(lengths: pa.Array, column: Column) -> None:
    expected_length = int(column.sql_type[:-1].rpartition("[")[2])
    if len(other_lengths := lengths.filter(pc.not_equal(lengths, expected_length))):
        reason = f"column {column.name!r} has {other_lengths[0]} elements here but had {expected_length} in training"
        raise TreeError(reason, f"pass a value of the type {column.sql_type}")
