"""DuckDB's vectors as chunks, read without a copy."""

import ctypes
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from duckdb_tree.data.column_views import (
    ENUM,
    INT128_TYPE,
    STRING,
    UHUGEINT,
    UNSIGNED,
    UNSUPPORTED,
    UUID,
    ZONED_TIME,
    Field,
)
from duckdb_tree.errors import RowTypeError, TreeError
from duckdb_tree.interfaces.sql import arrow_vectors, c_api
from duckdb_tree.interfaces.sql.c_api import TypeId, api, read_and_free_string
from duckdb_tree.runtime.intrinsics import declare_external_function
from duckdb_tree.runtime.jit import Array, jit_holding_gil, jit_inline


def declare_api_function(name: str) -> Any:
    """Return a function of the C API that kernels can call."""
    result_type, *parameter_types = c_api.SIGNATURES[name]
    result_bits = 0 if result_type is None else 32 if result_type is ctypes.c_int32 else 64
    address = c_api.get_function_address(getattr(api, name))
    return declare_external_function(f"duckdb_{name}", address, result_bits, len(parameter_types))


get_struct_child = declare_api_function("struct_vector_get_child")
get_vector_data = declare_api_function("vector_get_data")
get_vector_validity = declare_api_function("vector_get_validity")


def _create_field(arrow_type: pa.DataType, **overrides: Any) -> Field:
    """Return an unnamed field with the layout of `arrow_type`, except where DuckDB's differs."""
    return replace(Field.from_arrow("", arrow_type), **overrides)


_FIELD_BY_TYPE_ID = {
    TypeId.BOOLEAN: _create_field(pa.bool_(), storage=UNSIGNED, width=1),
    TypeId.TINYINT: _create_field(pa.int8()),
    TypeId.SMALLINT: _create_field(pa.int16()),
    TypeId.INTEGER: _create_field(pa.int32()),
    TypeId.BIGINT: _create_field(pa.int64()),
    TypeId.HUGEINT: _create_field(pa.decimal128(38)),
    TypeId.UTINYINT: _create_field(pa.uint8()),
    TypeId.USMALLINT: _create_field(pa.uint16()),
    TypeId.UINTEGER: _create_field(pa.uint32()),
    TypeId.UBIGINT: _create_field(pa.uint64()),
    TypeId.UHUGEINT: _create_field(pa.decimal128(38), storage=UHUGEINT),
    TypeId.FLOAT: _create_field(pa.float32()),
    TypeId.DOUBLE: _create_field(pa.float64()),
    TypeId.DATE: _create_field(pa.date32()),
    TypeId.TIMESTAMP: _create_field(pa.timestamp("us")),
    TypeId.TIMESTAMP_S: _create_field(pa.timestamp("s")),
    TypeId.TIMESTAMP_MS: _create_field(pa.timestamp("ms")),
    TypeId.TIMESTAMP_NS: _create_field(pa.timestamp("ns")),
    TypeId.TIMESTAMP_TZ: _create_field(pa.timestamp("us", "UTC")),
    TypeId.TIMESTAMP_TZ_NS: _create_field(pa.timestamp("ns", "UTC")),
    TypeId.TIME: _create_field(pa.time64("us")),
    TypeId.TIME_NS: _create_field(pa.time64("ns")),
    TypeId.TIME_TZ: _create_field(pa.time64("us"), storage=ZONED_TIME),
    TypeId.INTERVAL: _create_field(pa.month_day_nano_interval(), scale=1),
    TypeId.VARCHAR: _create_field(pa.string(), storage=STRING, width=16),
    TypeId.UUID: _create_field(pa.string(), storage=UUID, width=16),
    TypeId.SQLNULL: _create_field(pa.null()),
}
_UNSUPPORTED_FIELD = _create_field(pa.binary())


class VectorChunk:
    """A struct vector, valid during the call that received it."""

    def __init__(self, vector: int, row_count: int) -> None:
        self._vector = vector
        self._row_count = row_count

    def __len__(self) -> int:
        return self._row_count

    def take_rows(self, row_indices: Array) -> VectorChunk:
        """Return a copy of some rows, which outlives the call."""
        row_count = len(row_indices)
        struct_type = api.vector_get_column_type(self._vector)
        chunk = VectorChunk(api.create_vector(struct_type, row_count), row_count)
        weakref.finalize(chunk, api.destroy_vector, ctypes.c_void_p(chunk._vector)).atexit = False
        c_api.destroy_type(struct_type)
        selection = api.create_selection_vector(row_count)
        ctypes.memmove(api.selection_vector_get_data_ptr(selection), row_indices.astype("u4").tobytes(), 4 * row_count)
        api.vector_copy_sel(self._vector, chunk._vector, selection, row_count, 0, 0)
        api.destroy_selection_vector(selection)
        return chunk

    def get_fields(self) -> list[Field]:
        struct_type = api.vector_get_column_type(self._vector)
        try:
            if api.get_type_id(struct_type) != TypeId.STRUCT:
                raise RowTypeError
            return [_read_field(struct_type, index) for index in range(api.struct_type_child_count(struct_type))]
        finally:
            c_api.destroy_type(struct_type)

    def read_arrow_columns(self, field_indices: Sequence[int]) -> list[pa.Array]:
        vectors = [api.struct_vector_get_child(self._vector, index) for index in field_indices]
        return arrow_vectors.read_vectors(vectors, self._row_count)

    def bind_column_views(self, column_views: Array) -> None:
        _bind_vectors_kernel(self._vector, column_views)


def _read_field(struct_type: int, field_index: int) -> Field:
    name = read_and_free_string(api.struct_type_child_name(struct_type, field_index))
    logical_type = api.struct_type_child_type(struct_type, field_index)
    type_id = api.get_type_id(logical_type)
    if type_id == TypeId.DECIMAL and api.decimal_width(logical_type) <= INT128_TYPE.precision:
        arrow_type = pa.decimal128(api.decimal_width(logical_type), api.decimal_scale(logical_type))
        field = _create_field(arrow_type, width=_FIELD_BY_TYPE_ID[api.decimal_internal_type(logical_type)].width)
    elif type_id == TypeId.ENUM:
        label_count = api.enum_dictionary_size(logical_type)
        labels = [read_and_free_string(api.enum_dictionary_value(logical_type, index)) for index in range(label_count)]
        width = _FIELD_BY_TYPE_ID[api.enum_internal_type(logical_type)].width
        field = _create_field(pa.string(), storage=ENUM, width=width, enum_labels=pa.array(labels, pa.string()))
    elif type_id in (TypeId.STRUCT, TypeId.LIST, TypeId.ARRAY):
        field = _read_nested_field(logical_type)
    else:
        field = _FIELD_BY_TYPE_ID.get(type_id, _UNSUPPORTED_FIELD)
    c_api.destroy_type(logical_type)
    return Field(name, field.arrow_type, field.storage, field.width, field.scale, field.enum_labels)


def _read_nested_field(logical_type: int) -> Field:
    """No kernel reads it, but the types of the features that derive from it follow its Arrow type."""
    try:
        return Field("", arrow_vectors.convert_logical_types([logical_type]).field(0).type)
    except TreeError:
        return _UNSUPPORTED_FIELD


@jit_inline
def bind_vectors(struct_vector: int, column_views: Array) -> None:
    """Write the addresses of a struct vector's children into `column_views`, of COLUMN_VIEW_DTYPE."""
    for view in column_views:
        if view.storage != UNSUPPORTED:
            vector = get_struct_child(struct_vector, view.field_index)
            view.values_address = get_vector_data(vector)
            view.validity_address = get_vector_validity(vector)


@jit_holding_gil
def _bind_vectors_kernel(struct_vector: int, column_views: Array) -> None:
    bind_vectors(struct_vector, column_views)
