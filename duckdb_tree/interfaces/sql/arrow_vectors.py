"""Conversion between DuckDB's vectors and Arrow arrays, through which a native function runs an Arrow UDF."""

import ctypes
import functools
from ctypes import c_char_p, c_int64, c_void_p

import numpy as np
import pyarrow as pa

from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.sql import c_api
from duckdb_tree.interfaces.sql.c_api import TypeId, api
from duckdb_tree.interfaces.sql.result_types import JSON_FIELD_NAME
from duckdb_tree.training.histogram.schemas import BITMAP_SCHEMA

# The structs of the Arrow C data interface.
_ArrowSchema = c_int64 * 9
_ArrowArray = c_int64 * 10
_TYPE_ID_BY_ARROW_TYPE = {
    pa.bool_(): TypeId.BOOLEAN,
    pa.int32(): TypeId.INTEGER,
    pa.int64(): TypeId.BIGINT,
    pa.uint64(): TypeId.UBIGINT,
    pa.float64(): TypeId.DOUBLE,
    pa.string(): TypeId.VARCHAR,
    BITMAP_SCHEMA.field("bitmap").type: TypeId.BIT,
    pa.null(): TypeId.ANY,
}


def create_logical_type(arrow_type: pa.DataType) -> int:
    """Return a handle for the caller to destroy. The null type stands for ANY."""
    if pa.types.is_struct(arrow_type):
        children = [create_logical_type(field.type) for field in arrow_type]
        if JSON_FIELD_NAME in arrow_type.names:
            api.logical_type_set_alias(children[arrow_type.get_field_index(JSON_FIELD_NAME)], b"JSON")
        names = (c_char_p * len(children))(*map(str.encode, arrow_type.names))
        handle = api.create_struct_type((c_void_p * len(children))(*children), names, len(children))
    elif pa.types.is_map(arrow_type):
        children = [create_logical_type(arrow_type.key_type), create_logical_type(arrow_type.item_type)]
        handle = api.create_map_type(*children)
    elif pa.types.is_list(arrow_type):
        children = [create_logical_type(arrow_type.value_type)]
        handle = api.create_list_type(*children)
    else:
        return api.create_logical_type(_TYPE_ID_BY_ARROW_TYPE[arrow_type])
    for child in children:
        c_api.destroy_type(child)
    return handle


def read_arguments(chunk: int) -> list[pa.Array]:
    """Return a copy of each vector of a data chunk."""
    count = api.data_chunk_get_column_count(chunk)
    array = _ArrowArray()
    types = [api.vector_get_column_type(api.data_chunk_get_vector(chunk, index)) for index in range(count)]
    try:
        arrow_schema = convert_logical_types(types)
    finally:
        for logical_type in types:
            c_api.destroy_type(logical_type)
    _raise_if_error(api.data_chunk_to_arrow(_open_connection()[1], chunk, array))
    return pa.RecordBatch._import_from_c(ctypes.addressof(array), arrow_schema).columns


def read_vectors(vectors: list[int], row_count: int) -> list[pa.Array]:
    """Return a copy of each vector."""
    types = list(map(api.vector_get_column_type, vectors))
    chunk = c_void_p(api.create_data_chunk((c_void_p * len(types))(*types), len(types)))
    for logical_type in types:
        c_api.destroy_type(logical_type)
    try:
        api.data_chunk_set_size(chunk, row_count)
        for index, vector in enumerate(vectors):
            api.vector_reference_vector(api.data_chunk_get_vector(chunk, index), vector)
        return read_arguments(chunk.value or 0)
    finally:
        api.destroy_data_chunk(chunk)


def convert_logical_types(types: list[int]) -> pa.Schema:
    count = len(types)
    schema = _ArrowSchema()
    names = (c_char_p * count)(*[b"_"] * count)
    _raise_if_error(api.to_arrow_schema(_open_connection()[1], (c_void_p * count)(*types), names, count, schema))
    return pa.Schema._import_from_c(ctypes.addressof(schema))


def write_result(values: pa.Array, vector: int) -> None:
    """`values` must have the type that the vector's was created from."""
    columns = [(values, vector)]
    if pa.types.is_struct(values.type) and not values.null_count:
        columns = [(field, api.struct_vector_get_child(vector, index)) for index, field in enumerate(values.flatten())]
    _reference_arrays([column for column in columns if not pa.types.is_map(column[0].type)])
    for array, array_vector in columns:
        if pa.types.is_map(array.type):
            _write_maps(array, array_vector)


def _write_maps(maps: pa.MapArray, vector: int) -> None:
    """Our keys are unique. DuckDB's own conversion checks that, which takes longer than training a forest."""
    offsets = maps.offsets.to_numpy().astype(np.int64)
    list_entries = np.stack([offsets[:-1] - offsets[0], np.diff(offsets)], axis=1)
    ctypes.memmove(api.vector_get_data(vector), list_entries.ctypes.data, list_entries.nbytes)
    if maps.null_count:
        api.vector_ensure_validity_writable(vector)
        validity = np.packbits(maps.is_valid().to_numpy(zero_copy_only=False), bitorder="little")
        ctypes.memmove(api.vector_get_validity(vector), validity.ctypes.data, validity.nbytes)
    entries = maps.values[offsets[0] : offsets[-1]]
    api.list_vector_reserve(vector, len(entries))
    api.list_vector_set_size(vector, len(entries))
    if len(entries):
        write_result(entries, api.list_vector_get_child(vector))


def _reference_arrays(columns: list[tuple[pa.Array, int]]) -> None:
    """Make each vector refer to the conversion of its array. The arrays have equal lengths."""
    if not columns:
        return
    array = _ArrowArray()
    chunk = c_void_p()
    batch = pa.record_batch([values for values, _ in columns], [f"_{index}" for index in range(len(columns))])
    batch._export_to_c(ctypes.addressof(array))
    _raise_if_error(api.data_chunk_from_arrow(_open_connection()[0], array, _convert_schema(batch.schema), chunk))
    for index, (_, vector) in enumerate(columns):
        api.vector_reference_vector(vector, api.data_chunk_get_vector(chunk, index))
    api.destroy_data_chunk(chunk)


@functools.cache
def _convert_schema(arrow_schema: pa.Schema) -> c_void_p:
    schema = _ArrowSchema()
    converted_schema = c_void_p()
    arrow_schema._export_to_c(ctypes.addressof(schema))
    _raise_if_error(api.schema_from_arrow(_open_connection()[0], schema, converted_schema))
    return converted_schema


@functools.cache
def _open_connection() -> tuple[c_void_p, c_void_p]:
    """Return a connection to an empty database, and its Arrow options. A function gets no handle of the caller's."""
    config = c_void_p()
    database = c_void_p()
    connection = c_void_p()
    options = c_void_p()
    api.create_config(config)
    api.set_config(config, b"threads", b"1")
    api.open_ext(None, database, config, None)
    api.destroy_config(config)
    api.connect(database, connection)
    api.connection_get_arrow_options(connection, options)
    return connection, options


def _raise_if_error(error: int | None) -> None:
    if error:
        message = api.error_data_message(error).decode()
        api.destroy_error_data(c_void_p(error))
        raise TreeError(f"DuckDB cannot convert an argument to Arrow: {message}", "omit the columns of that type")
