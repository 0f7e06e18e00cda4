"""Pointers into a chunk's columns, through which kernels read both Arrow arrays and DuckDB vectors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_types import MICROSECONDS_PER_DAY, Column, TypeCategory

# Physical storage kinds. Those from STRING on have no Arrow type; TEXT is Arrow's layout of offsets and bytes.
UNSUPPORTED, SIGNED, UNSIGNED, FLOATING, DECIMAL, TICKS, NANOSECONDS, INTERVAL, BITS, TEXT, ENUM = range(11)
STRING, UUID, ZONED_TIME, UHUGEINT = range(11, 15)
# DuckDB exports the bits of HUGEINT and UHUGEINT as this type, even those of values that it cannot hold.
INT128_TYPE = pa.decimal128(38)
# DuckDB exports an interval's microseconds times 1000, which overflows from 292 years on. Multiplying by this modular
# inverse, and dividing by 8, restores them up to 36,000 years.
INVERSE_OF_125 = pow(125, -1, 2**64)

COLUMN_VIEW_DTYPE = np.dtype(
    [
        ("field_index", np.int64),  # in the chunk
        ("is_categorical", np.int64),
        ("storage", np.int64),
        ("width", np.int64),  # bytes per value
        ("scale", np.int64),  # DECIMAL: decimal places; TICKS: microseconds per tick; INTERVAL: 1, or 1000 in Arrow
        ("row_offset", np.int64),  # index of the chunk's first row in the buffers
        ("validity_address", np.int64),  # 0 if there are no NULLs
        ("values_address", np.int64),
        ("text_offsets_address", np.int64),
        ("text_address", np.int64),
        ("text_size", np.int64),
    ]
)

_MICROSECONDS_PER_UNIT = {"s": 1_000_000, "ms": 1_000, "us": 1}


@dataclass(frozen=True)
class Field:
    """The name and physical layout of one column of a chunk."""

    name: str
    arrow_type: pa.DataType  # has the same values; a category's key is its bytes in this type
    storage: int = UNSUPPORTED
    width: int = 0
    scale: int = 0
    enum_labels: pa.StringArray | None = None  # of an ENUM whose chunks do not carry their dictionary
    has_unknown_sign: bool = False  # it may be a UHUGEINT

    @classmethod
    def from_arrow(cls, name: str, arrow_type: pa.DataType) -> Field:
        return cls(name, arrow_type, *_get_arrow_layout(arrow_type), has_unknown_sign=arrow_type == INT128_TYPE)

    def resolve_sign(self, column: Column) -> Field:
        """Read 128-bit integers from Arrow as unsigned if `column` is."""
        return replace(self, storage=UHUGEINT) if self.has_unknown_sign and column.sql_type == "UHUGEINT" else self

    @property
    def has_time_zone(self) -> bool:
        return pa.types.is_timestamp(self.arrow_type) and self.arrow_type.tz is not None

    @property
    def is_null_type(self) -> bool:
        return pa.types.is_null(self.arrow_type)

    @property
    def type_category(self) -> TypeCategory:
        arrow_type = self.arrow_type
        if pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type) or pa.types.is_decimal(arrow_type):
            return TypeCategory.NUMBER
        if pa.types.is_date(arrow_type) or pa.types.is_timestamp(arrow_type):
            return TypeCategory.TIMESTAMP
        if pa.types.is_time(arrow_type):
            return TypeCategory.TIME
        if pa.types.is_interval(arrow_type) or pa.types.is_duration(arrow_type):
            return TypeCategory.INTERVAL
        if pa.types.is_string(arrow_type) or pa.types.is_dictionary(arrow_type):
            return TypeCategory.TEXT
        return TypeCategory.BOOLEAN if pa.types.is_boolean(arrow_type) else TypeCategory.OTHER


class Chunk(Protocol):
    """A batch of a table's rows."""

    def __len__(self) -> int: ...

    def get_fields(self) -> list[Field]:
        """Return the fields, which are the same for every chunk of the table."""

    def bind_column_views(self, column_views: np.ndarray) -> None:
        """Write this chunk's addresses into a COLUMN_VIEW_DTYPE array. They are valid for the chunk's lifetime."""

    def read_arrow_columns(self, field_indices: Sequence[int]) -> list[pa.Array]:
        """Return some columns, of any type, as Arrow arrays."""


def create_column_views(
    fields: Sequence[Field], field_indices: Sequence[int], is_categorical: Sequence[bool]
) -> np.ndarray:
    """Return unbound COLUMN_VIEW_DTYPE (len(field_indices),) views, for `Chunk.bind_column_views` to complete."""
    views = []
    for index, categorical_flag in zip(field_indices, is_categorical, strict=True):
        field = fields[index]
        text_buffers = 0, 0, 0
        if field.enum_labels is not None:
            _, offsets, text = field.enum_labels.buffers()
            text_buffers = offsets.address, text.address, text.size
        views.append((index, categorical_flag, field.storage, field.width, field.scale, 0, 0, 0, *text_buffers))
    return np.array(views, COLUMN_VIEW_DTYPE)


def _get_arrow_layout(arrow_type: pa.DataType) -> tuple[int, int, int]:
    """Return the storage kind, width and scale."""
    if pa.types.is_string(arrow_type):
        return TEXT, 0, 0
    if pa.types.is_boolean(arrow_type):
        return BITS, 0, 0
    if Field("", arrow_type).type_category is TypeCategory.OTHER:
        return UNSUPPORTED, 0, 0
    width = arrow_type.bit_width // 8
    if pa.types.is_floating(arrow_type):
        return FLOATING, width, 0
    if pa.types.is_integer(arrow_type):
        return SIGNED if pa.types.is_signed_integer(arrow_type) else UNSIGNED, width, 0
    if pa.types.is_dictionary(arrow_type):
        return ENUM, width, 0
    if pa.types.is_decimal(arrow_type):
        return DECIMAL, width, arrow_type.scale
    if pa.types.is_interval(arrow_type):
        return INTERVAL, width, 1000
    if pa.types.is_date(arrow_type):
        return TICKS, width, MICROSECONDS_PER_DAY if width == 4 else _MICROSECONDS_PER_UNIT["ms"]
    unit = arrow_type.unit
    return (NANOSECONDS, width, 0) if unit == "ns" else (TICKS, width, _MICROSECONDS_PER_UNIT[unit])
