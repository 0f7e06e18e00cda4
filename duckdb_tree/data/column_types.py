"""DuckDB's column types, grouped by how a tree reads them."""

import functools
import re
from dataclasses import dataclass
from enum import StrEnum

from duckdb_tree.errors import Argument, TreeError

MICROSECONDS_PER_DAY = 86_400_000_000


class TypeCategory(StrEnum):
    """A group of mutually comparable types, with its name in error messages. Temporal values are in microseconds."""

    NUMBER = "a number"
    TIMESTAMP = "a date or timestamp"
    TIME = "a time of day"
    INTERVAL = "an interval"
    TEXT = "text"
    BOOLEAN = "a boolean"
    OTHER = "a type that trees cannot use"


_TYPE_PATTERNS = {
    # Kernels read decimals of up to 128 bits, which have 38 digits.
    TypeCategory.NUMBER: r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(([12]?\d|3[0-8]),\d+\)",
    TypeCategory.TIMESTAMP: r"DATE|TIMESTAMP(TZ)?(_S|_MS|_NS)?( WITH TIME ZONE)?",
    TypeCategory.TIME: r"TIME(_NS| WITH TIME ZONE)?",
    TypeCategory.INTERVAL: r"INTERVAL",
    TypeCategory.TEXT: r'VARCHAR|ENUM|UUID|"?NULL"?',
    TypeCategory.BOOLEAN: r"BOOLEAN",
}
_TYPE_TOKEN = re.compile(r""""[^"]*"|'[^']*'|[(),]""")
_STRUCT_FIELD = re.compile(r' ?(?:"((?:[^"]|"")*)"|(\S+)) (.*)', re.DOTALL)


@functools.lru_cache(maxsize=256)
def get_type_category(sql_type: str) -> TypeCategory:
    matches = (category for category, pattern in _TYPE_PATTERNS.items() if re.fullmatch(pattern, sql_type))
    return next(matches, TypeCategory.OTHER)


def is_categorical_type(sql_type: str) -> bool:
    return get_type_category(sql_type) in (TypeCategory.TEXT, TypeCategory.BOOLEAN)


@dataclass(frozen=True)
class Column:
    """A column of the source, and whether it is read as categorical or numerical."""

    name: str
    sql_type: str
    is_categorical: bool = False

    @classmethod
    def from_description(cls, name: str, sql_type: str) -> Column:
        """Create a column from a row of DuckDB's DESCRIBE."""
        if sql_type.startswith("ENUM(") and sql_type.endswith(")"):
            sql_type = "ENUM"
        return cls(name, sql_type, is_categorical_type(sql_type))

    @property
    def type_category(self) -> TypeCategory:
        return get_type_category(self.sql_type)

    @property
    def is_integer(self) -> bool:
        return self.type_category is TypeCategory.NUMBER and "INT" in self.sql_type

    @property
    def has_time_zone(self) -> bool:
        return self.type_category is TypeCategory.TIMESTAMP and ("ZONE" in self.sql_type or "TZ" in self.sql_type)

    @property
    def cast_type(self) -> str:
        """The type to name in a CAST. An ENUM's labels are not stored, so it is VARCHAR."""
        return self.sql_type.replace("ENUM", "VARCHAR")

    @property
    def decimal_places(self) -> int | None:
        """The number of digits after the decimal point, or None for a floating-point type."""
        if self.sql_type.startswith("DECIMAL"):
            return int(self.sql_type[:-1].partition(",")[2])
        return 0 if self.is_integer else None


def parse_struct_type(sql_type: str) -> list[Column]:
    """Return the fields of a STRUCT type as `typeof` writes it, or none for any other type."""
    if not (sql_type.startswith("STRUCT(") and sql_type.endswith(")")):
        return []
    columns = []
    depth = 0
    start = len("STRUCT(")
    for token in _TYPE_TOKEN.finditer(sql_type):
        if token[0] == "(":
            depth += 1
        elif token[0] == ")":
            depth -= 1
        ends_field = (token[0], depth) in ((",", 1), (")", 0))
        if ends_field and (field := _STRUCT_FIELD.match(sql_type, start, token.start())):
            columns.append(Column.from_description(field[2] or field[1].replace('""', '"'), field[3]))
            start = token.end()
    return columns


class NumericTextError(TreeError):
    """Text columns that hold mostly numbers. `samples` maps each column's name to one of its values."""

    def __init__(self, samples: dict[str, str]) -> None:
        columns = ", ".join(f"{name!r} (such as {sample!r})" for name, sample in samples.items())
        super().__init__(
            f"these text columns hold mostly numbers: {columns}",
            t"cast them with try_cast, read the file with read_csv's nullstr or decimal_separator, "
            t"list them in {Argument('categorical')} if they are codes, or in {Argument('exclude')}",
        )
        self.samples = samples
