"""The features that tell when a row happened, and how far a run may use them.

Fine splits on time memorize single days. That helps rows among the training rows, but every later row lands in the
leaves of the last day.
"""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from duckdb_tree.data.column_matching import find_column_indices
from duckdb_tree.data.column_types import TypeCategory
from duckdb_tree.features.base import Feature
from duckdb_tree.features.calendar import CalendarParts
from duckdb_tree.features.expansion import may_derive_features
from duckdb_tree.options import Options
from duckdb_tree.training.binning.feature_binning import FeatureBinning

_MIN_TIME_COUNT = 5  # fewer distinct times are periods, like categories
_MAX_MISSING_FRACTION = 0.05  # a time that rows often lack is an attribute of theirs, not the time of the row
_LAST_PERIOD_FRACTION = 0.1  # of the training rows
# With the weekday, these parts identify single days as well as the date does.
_DAY_PARTS = ("day", "dayofyear")


class TimeUse(StrEnum):
    FULL = "full"
    LAST_PERIOD = "last_period"  # the latest rows are not divided, so that later rows get their common level
    NONE = "none"


@dataclass(frozen=True)
class TimeAxis:
    features: tuple[int, ...]  # the indices of all features that are times
    main_feature: int | None  # the one that orders the rows, unless `order_by` names a column that is not a feature


def find_time_axis(binnings: list[FeatureBinning], row_count: int, options: Options) -> TimeAxis | None:
    """Return None if the rows have no order in time."""
    times = [
        index
        for index, binning in enumerate(binnings)
        if binning.column.type_category is TypeCategory.TIMESTAMP
        and len(binning.max_values) >= _MIN_TIME_COUNT
        and may_derive_features(binning.column, options)
    ]
    if options.order_by:
        [main_feature] = find_column_indices([options.order_by], [binning.column for binning in binnings])
        if main_feature is not None and main_feature not in times:
            times.append(main_feature)
        return TimeAxis(tuple(times), main_feature)
    complete_times = [index for index in times if binnings[index].missing_count <= _MAX_MISSING_FRACTION * row_count]
    if not complete_times:
        return None
    # Of a birth date, a sign-up date and an order date, the row's own time is the latest.
    return TimeAxis(tuple(times), max(complete_times, key=lambda index: _find_median(binnings[index])))


def find_day_features(binnings: list[FeatureBinning]) -> list[int]:
    return [
        index
        for index, binning in enumerate(binnings)
        if isinstance(feature := binning.column, Feature)
        and isinstance(feature.transform, CalendarParts)
        and feature.part in _DAY_PARTS
    ]


def find_last_period(binning: FeatureBinning, training_fraction: float) -> int:
    """Return the first bin of the last period of the earliest `training_fraction` of the rows."""
    return _find_quantile_bin(binning, (1 - _LAST_PERIOD_FRACTION) * training_fraction)


def _find_median(binning: FeatureBinning) -> float:
    return binning.max_values.item(_find_quantile_bin(binning, 0.5))


def _find_quantile_bin(binning: FeatureBinning, fraction: float) -> int:
    return int(np.searchsorted(binning.row_counts.cumsum(), fraction * binning.row_counts.sum()))
