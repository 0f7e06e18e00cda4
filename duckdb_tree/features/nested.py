"""The fields of a struct, and the elements of a fixed-size array of floating-point numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.column_matching import find_column
from duckdb_tree.data.column_types import Column, parse_struct_type
from duckdb_tree.data.literals import quote_identifier
from duckdb_tree.data.postgres_literals import quote_postgres_identifier
from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.features.base import Feature, Part, Transform
from duckdb_tree.limits import MAX_COLUMNS

_ARRAY_TYPE = re.compile(r"(FLOAT|DOUBLE)\[(\d+)\]")


@dataclass(frozen=True)
class StructFields(Transform):
    is_projection = True

    @classmethod
    @override
    def derive_features(cls, column: Column, time_zone: str) -> list[Feature]:
        return [cls((column,)).create_feature(field.name) for field in parse_struct_type(column.sql_type)]

    @override
    def format_name(self, part: Part) -> str:
        # Without the parentheses, the column's name could be taken for that of a table.
        return f"({self.format_input()}).{quote_identifier(str(part))}"

    @override
    def format_postgres(self, part: Part) -> str:
        return f"({self.format_input()}).{quote_postgres_identifier(str(part))}"

    @override
    def get_type(self, part: Part) -> str:
        return {field.name: field.sql_type for field in parse_struct_type(self.inputs[0].sql_type)}[str(part)]

    @override
    def compute_arrays(self, arrays: Sequence[pa.Array], parts: Sequence[Part]) -> list[pa.Array]:
        fields = [Column(name, "") for name in arrays[0].type.names]
        container = f"the struct {self.inputs[0].name!r}"
        indices = [find_column(str(part), fields, role="required by the model", container=container) for part in parts]
        return [pc.struct_field(arrays[0], [index]) for index in indices]


@dataclass(frozen=True)
class ArrayElements(Transform):
    is_projection = True

    @classmethod
    @override
    def derive_features(cls, column: Column, time_zone: str) -> list[Feature]:
        match = _ARRAY_TYPE.fullmatch(column.sql_type)
        if not match:
            return []
        if int(match[2]) > MAX_COLUMNS:
            reason = f"column {column.name!r} has {int(match[2]):,} elements, over the limit of {MAX_COLUMNS:,}"
            raise TreeError(reason, t"list it in {Argument('exclude')}, or reduce its dimension")
        return [cls((column,)).create_feature(position) for position in range(1, int(match[2]) + 1)]

    @override
    def format_name(self, part: Part) -> str:
        return f"{self.format_input()}[{int(part)}]"

    @override
    def get_type(self, part: Part) -> str:
        return self.inputs[0].sql_type.partition("[")[0]

    @override
    def compute_arrays(self, arrays: Sequence[pa.Array], parts: Sequence[Part]) -> list[pa.Array]:
        """One `take` transposes all parts. As in DuckDB, an element beyond the end of a list is NULL."""
        lists = arrays[0]
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        starts = lengths.cumsum() - lengths
        offsets = np.array(parts, np.int64)[:, None] - 1
        indices = pa.array((starts + offsets).ravel(), mask=(offsets >= lengths).ravel())
        elements = pc.list_flatten(lists).take(indices)
        return [elements.slice(index * len(lists), len(lists)) for index in range(len(parts))]
