"""The cyclic parts of a date or timestamp."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.casts import run_query
from duckdb_tree.data.column_types import MICROSECONDS_PER_DAY, Column, TypeCategory
from duckdb_tree.data.literals import format_text_literal
from duckdb_tree.data.postgres_literals import format_postgres_text
from duckdb_tree.features.base import ColumnRange, Feature, Part, Transform
from duckdb_tree.runtime.jit import Array

_DAYS_PER_CYCLE = {"time_of_day": 1, "isodow": 7, "day": 30.4, "dayofyear": 365.25}
# With fewer cycles in the training rows, a part mostly identifies single dates, and says nothing about later ones.
_MIN_CYCLE_COUNT = 1.4
_DAYS_PER_400_YEARS = 146_097
_MINUTES_PER_DAY = 1_440
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_UTC_NAMES = ("UTC", "Etc/UTC")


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
        """DuckDB converts, since Arrow has other zone names, another database of rules, and no rules after 2037."""
        instants = arrays[0]
        if not pa.types.is_timestamp(instants.type):
            instants = instants.cast(pa.timestamp("us"), safe=False)
        if self.time_zone in _UTC_NAMES:
            return [instants.view(pa.timestamp(instants.type.unit))]
        query = f"SELECT try(timezone({format_text_literal(self.time_zone)}, value)) FROM input"
        return [run_query(query, value=instants.view(pa.timestamp(instants.type.unit, "UTC")))]

    @override
    def format_postgres(self, part: Part) -> str:
        """The colon selects a named zone. Without it, CET would be a fixed offset, and GMT+3 west of Greenwich."""
        zone = "UTC" if self.time_zone in _UTC_NAMES else f":{self.time_zone}"
        return f"timezone({format_postgres_text(zone)}, {self.format_input()})"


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
            time = self.format_input()
            if self.inputs[0].sql_type in ("TIMESTAMP_S", "TIMESTAMP_MS"):
                time += "::TIMESTAMP"  # DuckDB would cast to TIMESTAMP_NS, which has only the years 1678 to 2261
            return f"(hour({time}) + minute({time}) / 60)"
        return f"{part}({self.format_input()})"

    @override
    def get_type(self, part: Part) -> str:
        if part not in _DAYS_PER_CYCLE:
            raise ValueError(f"there is no calendar part {part!r}")
        return "DOUBLE" if part == "time_of_day" else "BIGINT"

    @override
    def compute_arrays(self, arrays: Sequence[pa.Array], parts: Sequence[Part]) -> list[pa.Array]:
        days, minutes, is_missing = _split_times(arrays[0])
        cycle_days = days % _DAYS_PER_400_YEARS

        def compute_part(part: Part) -> Array:
            if part == "time_of_day":
                return minutes // 60 + minutes % 60 / 60
            return _get_gregorian_cycle()[part][cycle_days].astype(np.int64)

        return [pa.array(compute_part(part), mask=is_missing) for part in parts]

    @override
    def format_postgres(self, part: Part) -> str:
        def format_field(field: str) -> str:
            return f"date_part('{field}', {self.format_input()})"

        if part == "time_of_day":
            return f"({format_field('hour')} + {format_field('minute')} / 60)"
        return format_field("doy" if part == "dayofyear" else str(part))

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


@functools.cache
def _get_gregorian_cycle() -> dict[Part, Array]:
    """Return each part of a date as int16 (_DAYS_PER_400_YEARS,), from 1970-01-01. The calendar then repeats."""
    dates = pa.array(np.arange(_DAYS_PER_400_YEARS, dtype=np.int32), pa.date32())
    parts = {
        "isodow": pc.day_of_week(dates, count_from_zero=False),
        "day": pc.day(dates),
        "dayofyear": pc.day_of_year(dates),
    }
    return {part: values.to_numpy().astype(np.int16) for part, values in parts.items()}


def _split_times(times: pa.Array) -> tuple[Array, Array, Array]:
    """Return the int64 day since 1970, the int64 minute of the day, and whether a time is NULL or infinite."""
    is_date = pa.types.is_date32(times.type)
    if not is_date and not pa.types.is_timestamp(times.type):
        times = times.cast(pa.timestamp("us"))
    infinity = np.iinfo(np.int32 if is_date else np.int64).max
    ticks = times.view(pa.int32() if is_date else pa.int64()).fill_null(infinity).to_numpy().astype(np.int64)
    is_missing = np.abs(ticks) == infinity
    if is_date:
        return ticks, np.zeros_like(ticks), is_missing
    ticks_per_minute = 60 * _TICKS_PER_SECOND[times.type.unit]
    days, minutes = np.divmod(ticks // ticks_per_minute, _MINUTES_PER_DAY)
    if times.type.unit == "ns":  # DuckDB rounds to microseconds for the date, but not for the hour and the minute
        microseconds = np.sign(ticks) * ((np.abs(ticks) // 500 + 1) // 2)
        days = microseconds // MICROSECONDS_PER_DAY
    return days, minutes, is_missing
