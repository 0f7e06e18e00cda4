"""Arrow struct arrays as chunks, with a constant Python overhead per chunk."""

import ctypes
from collections import deque
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_views import ENUM, INT128_TYPE, TEXT, UNSUPPORTED, Field
from duckdb_tree.runtime.intrinsics import load_element
from duckdb_tree.runtime.jit import Array, jit_holding_gil

_get_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_RECENT_NORMALIZED_TYPES: deque[pa.StructType] = deque(maxlen=8)
# DuckDB's extension types under the setting arrow_lossless_conversion.
_LOSSLESS_TYPES = {"hugeint": INT128_TYPE, "uhugeint": INT128_TYPE, "time_tz": pa.time64("us")}
# Offsets, in 64-bit words, of the members of the Arrow C data interface's ArrowArray.
_LENGTH = 0
_NULL_COUNT = 1
_OFFSET = 2
_BUFFERS = 5
_CHILDREN = 6
_DICTIONARY = 7


class ArrowChunk:
    def __init__(self, rows: pa.StructArray) -> None:
        if rows.null_count or not _is_normalized(rows.type):
            children = [normalize_array(child) for child in rows.flatten()]
            rows = pa.StructArray.from_arrays(children, names=rows.type.names)
        self.rows = rows
        self._capsule = rows.__arrow_c_array__()[1]

    @classmethod
    def from_column(cls, values: pa.Array) -> ArrowChunk:
        return cls(pa.StructArray.from_arrays([values], names=["value"]))

    def __len__(self) -> int:
        return len(self.rows)

    def take_rows(self, row_indices: Array) -> ArrowChunk:
        return ArrowChunk(self.rows.take(row_indices))

    def get_fields(self) -> list[Field]:
        return [Field.from_arrow(field.name, field.type) for field in self.rows.type]

    def read_arrow_columns(self, field_indices: Sequence[int]) -> list[pa.Array]:
        return [self.rows.field(index) for index in field_indices]

    def bind_column_views(self, column_views: Array) -> None:
        _bind_views(_get_capsule_address(self._capsule, b"arrow_array"), column_views)


def normalize_array(array: pa.Array) -> pa.Array:
    """Convert to the one layout of each type that kernels read. DuckDB's arrow_* settings select among several."""
    new_type = _normalize_type(array.type)
    if new_type == array.type:
        return array
    if pa.types.is_struct(new_type):
        children = [normalize_array(child) for child in array.flatten()]
        return pa.StructArray.from_arrays(children, names=new_type.names, mask=array.is_null())
    if pa.types.is_list(new_type):  # Arrow's cast from a list view assumes that the lists are adjacent
        offsets = np.concatenate([[0], array.value_lengths().fill_null(0).to_numpy().cumsum()]).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, normalize_array(array.flatten()), mask=array.is_null())
    if pa.types.is_decimal(array.type) and new_type == pa.float64():  # Arrow's direct cast may miss the nearest double
        return array.cast(pa.string()).cast(new_type)
    if isinstance(array.type, pa.UuidType):
        return pa.array([value and str(value) for value in array.to_pylist()], new_type)
    if isinstance(array.type, pa.OpaqueType):
        if array.type.type_name == "time_tz":  # the low 24 bits are the UTC offset
            return pa.array([value and value >> 24 for value in array.storage.view(pa.int64()).to_pylist()], new_type)
        return array.storage.view(new_type)
    return (array.storage if isinstance(array.type, pa.Bool8Type) else array).cast(new_type)


def _is_normalized(struct_type: pa.StructType) -> bool:
    # Comparing Arrow types is far cheaper than hashing them or iterating over their fields.
    if struct_type in _RECENT_NORMALIZED_TYPES.copy():
        return True
    if is_normalized := all(_normalize_type(field.type) == field.type for field in struct_type):
        _RECENT_NORMALIZED_TYPES.appendleft(struct_type)
    return is_normalized


def _normalize_type(arrow_type: pa.DataType) -> pa.DataType:
    if isinstance(arrow_type, pa.OpaqueType):
        return _LOSSLESS_TYPES.get(arrow_type.type_name, arrow_type)
    if isinstance(arrow_type, pa.BaseExtensionType):
        return {pa.UuidType: pa.string(), pa.Bool8Type: pa.bool_()}.get(type(arrow_type), arrow_type)
    if pa.types.is_dictionary(arrow_type):
        return arrow_type if pa.types.is_string(arrow_type.value_type) else _normalize_type(arrow_type.value_type)
    if pa.types.is_list_view(arrow_type) or pa.types.is_large_list_view(arrow_type):
        return pa.list_(_normalize_type(arrow_type.value_type))
    if pa.types.is_struct(arrow_type):
        return pa.struct([field.with_type(_normalize_type(field.type)) for field in arrow_type])
    if pa.types.is_large_string(arrow_type) or pa.types.is_string_view(arrow_type):
        return pa.string()
    if pa.types.is_decimal(arrow_type):
        is_too_wide = arrow_type.precision > INT128_TYPE.precision
        return pa.float64() if is_too_wide else pa.decimal128(arrow_type.precision, arrow_type.scale)
    return arrow_type


@jit_holding_gil
def _bind_views(struct_address: int, column_views: Array) -> None:
    for view in column_views:
        if view.storage == UNSUPPORTED:
            continue
        array = load_element(np.int64, load_element(np.int64, struct_address, _CHILDREN), view.field_index)
        buffers = load_element(np.int64, array, _BUFFERS)
        view.row_offset = load_element(np.int64, struct_address, _OFFSET) + load_element(np.int64, array, _OFFSET)
        view.validity_address = load_element(np.int64, buffers, 0) if load_element(np.int64, array, _NULL_COUNT) else 0
        view.values_address = load_element(np.int64, buffers, 1)
        if view.storage == ENUM:
            array = load_element(np.int64, array, _DICTIONARY)
            buffers = load_element(np.int64, array, _BUFFERS)
        elif view.storage != TEXT:
            continue
        array_offset = load_element(np.int64, array, _OFFSET)
        text_offsets = load_element(np.int64, buffers, 1)
        view.text_offsets_address = text_offsets
        if view.storage == ENUM:  # `row_offset` applies to the indices, and not to their dictionary
            view.text_offsets_address += 4 * array_offset
        view.text_address = load_element(np.int64, buffers, 2)
        view.text_size = load_element(np.int32, text_offsets, array_offset + load_element(np.int64, array, _LENGTH))
