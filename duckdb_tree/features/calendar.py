"""The cyclic parts of a date or timestamp."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.column_types import MICROSECONDS_PER_DAY, Column, TypeCategory
from duckdb_tree.data.literals import format_text_literal
from duckdb_tree.features.base import ColumnRange, Feature, Part, Transform

_DAYS_PER_CYCLE = {"time_of_day": 1, "isodow": 7, "day": 30.4, "dayofyear": 365.25}
# With fewer cycles in the training rows, a part mostly identifies single dates, and says nothing about later ones.
_MIN_CYCLE_COUNT = 1.4


@dataclass(frozen=True)
class LocalTime(Transform):
    """A TIMESTAMPTZ as the clocks of one time zone show it."""

    time_zone: str

    @override
    def format_name(self, part: Part) -> str:
        return f"timezone({format_text_literal(self.time_zone)}, {self.format_input()})"

    @override
    def get_type(self, part: Part) -> str:
        return "TIMESTAMP"

    @override
    def compute_arrays(self, arrays: Sequence[pa.Array], parts: Sequence[Part]) -> list[pa.Array]:
        instants = arrays[0].cast(pa.timestamp("us", self.time_zone), safe=False)
        return [pc.local_timestamp(instants)]


@dataclass(frozen=True)
class CalendarParts(Transform):
    may_return_nan = False

    @classmethod
    @override
    def derive_features(cls, column: Column, time_zone: str) -> list[Feature]:
        if column.type_category is not TypeCategory.TIMESTAMP or column.is_categorical:
            return []
        parts = [part for part in _DAYS_PER_CYCLE if part != "time_of_day" or column.sql_type != "DATE"]
        if column.has_time_zone:
            column = LocalTime((column,), time_zone).create_feature()
        return [cls((column,)).create_feature(part) for part in parts]

    @override
    def format_name(self, part: Part) -> str:
        if part == "time_of_day":
            return f"(hour({self.format_input()}) + minute({self.format_input()}) / 60)"
        return f"{part}({self.format_input()})"

    @override
    def get_type(self, part: Part) -> str:
        if part not in _DAYS_PER_CYCLE:
            raise ValueError(f"there is no calendar part {part!r}")
        return "DOUBLE" if part == "time_of_day" else "BIGINT"

    @override
    def compute_arrays(self, arrays: Sequence[pa.Array], parts: Sequence[Part]) -> list[pa.Array]:
        return [_compute_part(arrays[0], part) for part in parts]

    @override
    def is_informative(self, part: Part, ranges: dict[Column, ColumnRange]) -> bool:
        column = self.inputs[0]
        if isinstance(column, Feature) and isinstance(column.transform, LocalTime):
            column = column.transform.inputs[0]
        day_count = (ranges[column].maximum - ranges[column].minimum) / MICROSECONDS_PER_DAY
        if not day_count >= _MIN_CYCLE_COUNT * _DAYS_PER_CYCLE[str(part)]:
            return False
        day_range = ranges[self.create_feature("day")]
        is_monthly = day_range.minimum == day_range.maximum or day_range.minimum >= 28
        if is_monthly and part in ("isodow", "day"):  # the first or last day of a month only stands for the month
            return False
        part_range = ranges[self.create_feature(part)]
        return part_range.minimum < part_range.maximum


def _compute_part(times: pa.Array, part: Part) -> pa.Array:
    match part:
        case "isodow":
            return pc.day_of_week(times, count_from_zero=False)
        case "day":
            return pc.day(times)
        case "dayofyear":
            return pc.day_of_year(times)
    times = times.cast(pa.timestamp("us"), safe=False)
    return pc.add(pc.hour(times), pc.divide(pc.minute(times), 60.0))
