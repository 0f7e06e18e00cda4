"""The part of DuckDB's public C API that is used here, as duckdb.h and duckdb_static_extension.h declare it.

The duckdb wheel exports it, so no compiler is needed. Handles are passed as plain integers.
"""

import ctypes
import inspect
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int32, c_uint8, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

import duckdb


class TypeId(IntEnum):
    BOOLEAN, TINYINT, SMALLINT, INTEGER, BIGINT, UTINYINT, USMALLINT, UINTEGER, UBIGINT = range(1, 10)
    FLOAT, DOUBLE, TIMESTAMP, DATE, TIME, INTERVAL, HUGEINT, VARCHAR = range(10, 18)
    DECIMAL, TIMESTAMP_S, TIMESTAMP_MS, TIMESTAMP_NS, ENUM = range(19, 24)
    LIST = 24
    STRUCT = 25
    UUID = 27
    BIT = 29
    TIME_TZ = 30
    TIMESTAMP_TZ = 31
    UHUGEINT = 32
    ARRAY = 33
    ANY = 34
    SQLNULL = 36
    TIME_NS = 39
    TIMESTAMP_TZ_NS = 42


class ExtensionDescriptor(ctypes.Structure):
    """Version 1 of the struct that describes a statically linked extension."""

    _fields_ = (
        ("version", c_uint32),
        ("set_error", c_void_p),
        ("internal", c_void_p),
        ("name", c_char_p),
        ("extension_version", c_char_p),
        ("api_version", c_char_p),
        ("entry_cpp", c_void_p),
        ("entry_capi_v1", c_void_p),
        ("entry_capi_v2", c_void_p),
    )


class ExtensionAccess(ctypes.Structure):
    _fields_ = (("set_error", c_void_p), ("get_database", CFUNCTYPE(POINTER(c_void_p), c_void_p)))


DescribeCallback = CFUNCTYPE(c_int32, POINTER(ExtensionDescriptor))
EntryCallback = CFUNCTYPE(c_bool, c_void_p, POINTER(ExtensionAccess))
ExecuteCallback = CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)  # function info, input chunk, output vector

_HANDLE = c_void_p
_INDEX = c_uint64
_ENUM = c_int32
_HANDLE_POINTER = POINTER(c_void_p)

# Each function's result type, then its parameter types.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "register_static_extension": (c_int32, DescribeCallback),
    "create_config": (_ENUM, _HANDLE_POINTER),
    "set_config": (_ENUM, _HANDLE, c_char_p, c_char_p),
    "destroy_config": (None, _HANDLE_POINTER),
    "open_ext": (_ENUM, c_char_p, _HANDLE_POINTER, _HANDLE, c_void_p),
    "connect": (_ENUM, _HANDLE, _HANDLE_POINTER),
    "disconnect": (None, _HANDLE_POINTER),
    "free": (None, c_void_p),
    "create_logical_type": (_HANDLE, _ENUM),
    "create_list_type": (_HANDLE, _HANDLE),
    "create_map_type": (_HANDLE, _HANDLE, _HANDLE),
    "create_struct_type": (_HANDLE, _HANDLE_POINTER, POINTER(c_char_p), _INDEX),
    "logical_type_set_alias": (None, _HANDLE, c_char_p),
    "destroy_logical_type": (None, _HANDLE_POINTER),
    "get_type_id": (_ENUM, _HANDLE),
    "decimal_width": (c_uint8, _HANDLE),
    "decimal_scale": (c_uint8, _HANDLE),
    "decimal_internal_type": (_ENUM, _HANDLE),
    "enum_internal_type": (_ENUM, _HANDLE),
    "enum_dictionary_size": (c_uint32, _HANDLE),
    "enum_dictionary_value": (c_void_p, _HANDLE, _INDEX),
    "struct_type_child_count": (_INDEX, _HANDLE),
    "struct_type_child_name": (c_void_p, _HANDLE, _INDEX),
    "struct_type_child_type": (_HANDLE, _HANDLE, _INDEX),
    "create_scalar_function": (_HANDLE,),
    "destroy_scalar_function": (None, _HANDLE_POINTER),
    "register_scalar_function": (_ENUM, _HANDLE, _HANDLE),
    "scalar_function_set_name": (None, _HANDLE, c_char_p),
    "scalar_function_add_parameter": (None, _HANDLE, _HANDLE),
    "scalar_function_set_return_type": (None, _HANDLE, _HANDLE),
    "scalar_function_set_special_handling": (None, _HANDLE),
    "scalar_function_set_function": (None, _HANDLE, c_void_p),
    "scalar_function_set_init": (None, _HANDLE, c_void_p),
    "scalar_function_init_set_state": (None, _HANDLE, c_void_p, c_void_p),
    "scalar_function_init_get_client_context": (None, _HANDLE, _HANDLE_POINTER),
    "destroy_client_context": (None, _HANDLE_POINTER),
    "scalar_function_set_extra_info": (None, _HANDLE, c_void_p, c_void_p),
    "scalar_function_get_extra_info": (c_void_p, _HANDLE),
    "scalar_function_get_state": (c_void_p, _HANDLE),
    "scalar_function_set_error": (None, _HANDLE, c_char_p),
    "vector_size": (_INDEX,),
    "data_chunk_get_size": (_INDEX, _HANDLE),
    "data_chunk_get_vector": (_HANDLE, _HANDLE, _INDEX),
    "data_chunk_get_column_count": (_INDEX, _HANDLE),
    "create_data_chunk": (_HANDLE, _HANDLE_POINTER, _INDEX),
    "data_chunk_set_size": (None, _HANDLE, _INDEX),
    "destroy_data_chunk": (None, _HANDLE_POINTER),
    "create_vector": (_HANDLE, _HANDLE, _INDEX),
    "destroy_vector": (None, _HANDLE_POINTER),
    "create_selection_vector": (_HANDLE, _INDEX),
    "selection_vector_get_data_ptr": (c_void_p, _HANDLE),
    "destroy_selection_vector": (None, _HANDLE),
    "vector_copy_sel": (None, _HANDLE, _HANDLE, _HANDLE, _INDEX, _INDEX, _INDEX),
    "vector_reference_vector": (None, _HANDLE, _HANDLE),
    "vector_get_column_type": (_HANDLE, _HANDLE),
    "vector_get_data": (c_void_p, _HANDLE),
    "vector_get_validity": (c_void_p, _HANDLE),
    "vector_ensure_validity_writable": (None, _HANDLE),
    "vector_assign_string_element_len": (None, _HANDLE, _INDEX, c_void_p, _INDEX),
    "struct_vector_get_child": (_HANDLE, _HANDLE, _INDEX),
    "list_vector_get_child": (_HANDLE, _HANDLE),
    "list_vector_reserve": (_ENUM, _HANDLE, _INDEX),
    "list_vector_set_size": (_ENUM, _HANDLE, _INDEX),
    "connection_get_arrow_options": (None, _HANDLE, _HANDLE_POINTER),
    "to_arrow_schema": (_HANDLE, _HANDLE, _HANDLE_POINTER, POINTER(c_char_p), _INDEX, c_void_p),
    "data_chunk_to_arrow": (_HANDLE, _HANDLE, _HANDLE, c_void_p),
    "schema_from_arrow": (_HANDLE, _HANDLE, c_void_p, _HANDLE_POINTER),
    "data_chunk_from_arrow": (_HANDLE, _HANDLE, c_void_p, _HANDLE, _HANDLE_POINTER),
    "error_data_message": (c_char_p, _HANDLE),
    "destroy_error_data": (None, _HANDLE_POINTER),
}


library = ctypes.PyDLL(inspect.getfile(duckdb.DuckDBPyConnection))  # the wheel's extension module


class _LazyLibrary:
    """The functions of SIGNATURES, without their "duckdb_" prefix. They return quickly, so they hold the GIL."""

    def __getattr__(self, name: str) -> Any:
        function = getattr(library, f"duckdb_{name}")
        function.restype, *function.argtypes = SIGNATURES[name]
        setattr(self, name, function)
        return function


api = _LazyLibrary()


def has_all_functions() -> bool:
    return all(hasattr(api, name) for name in SIGNATURES)


def get_function_address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


def read_and_free_string(address: int) -> str:
    """Decode a string that DuckDB allocated for the caller."""
    text = ctypes.string_at(address).decode()
    api.free(address)
    return text


def destroy_type(handle: int) -> None:
    api.destroy_logical_type(c_void_p(handle))
