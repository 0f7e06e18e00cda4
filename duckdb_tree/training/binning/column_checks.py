"""Detection of columns that would mislead a tree: row identifiers and ambiguous targets."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.data.column_roles import ColumnRoles
from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.limits import MAX_CLASSES
from duckdb_tree.options import Options
from duckdb_tree.runtime.jit import Array, Record

# Stored in a model's skipped_columns.
ROW_NUMBER_REASON = "it numbers the rows"
IDENTIFIER_REASON = "it only identifies rows"

MAX_UNAMBIGUOUS_VALUES = 32  # a column with more distinct numbers may be numerical, not categorical
MAX_UNIQUE_CLASS_ROWS = 20  # up to this row count, every row may have its own class
MIN_IDENTIFIER_COUNT = 21
_MIN_ROW_NUMBER_RANGE = 101
_UNIQUENESS_SAMPLE_SIZE = 1 << 16
_IDENTIFIER_NAME = re.compile(
    r"(?i:(.*[_ ])?id|index|row[_ .]?(id|idx|index|key|n|no|nr|num|number|names?)?|__index_level_0__|unnamed: 0"
    r"|column0+)|.*[a-z]I[dD]"
)
_MAX_TAIL_RATIO = 0.05  # of a count's maximum, the rows for each row of its mode
_NOISE_DEVIATIONS = 2


def is_declared_categorical(column: Column, options: Options) -> bool:
    return fold_case(column.name) in map(fold_case, options.categorical)


def has_identifier_name(column: Column) -> bool:
    """Return whether a column holds numbers or text, and is named like a row identifier."""
    has_identifier_type = column.type_category in (TypeCategory.NUMBER, TypeCategory.TEXT)
    return has_identifier_type and bool(_IDENTIFIER_NAME.fullmatch(column.name))


def is_categorical_identifier(column: Column, row_counts: Array) -> bool:
    """Return whether a column is named like a row identifier, and each of its categories has one row."""
    return has_identifier_name(column) and row_counts.sum() >= MIN_IDENTIFIER_COUNT and row_counts.max() == 1


def is_row_number(
    column: Column, statistics: Record, row_count: int, sample_values: Callable[[int], tuple[Array, int]]
) -> bool:
    """Return whether a column is named like a row identifier and holds unique whole numbers, with or without gaps.

    `sample_values` is the method of `StatisticsSource`, for this column.
    """
    if not has_identifier_name(column) or statistics["missing_count"] or statistics["non_integer_count"]:
        return False
    range_size = statistics["max_value"] - statistics["min_value"] + 1
    if row_count < MIN_IDENTIFIER_COUNT or range_size < max(_MIN_ROW_NUMBER_RANGE, row_count):
        return False
    modulus = max(row_count // _UNIQUENESS_SAMPLE_SIZE, 1)
    values, sampled_row_count = sample_values(modulus)
    # A sample that is too small has missed a value that many rows share.
    return len(values) == sampled_row_count >= 0.97 * row_count / modulus


def check_row_count(row_count: int, skipped_row_count: int, roles: ColumnRoles) -> None:
    if row_count:
        return
    if roles.weight and skipped_row_count:
        raise TreeError("no row has both a target and a weight above zero", "check those two columns")
    if roles.target and skipped_row_count:
        reason = f"the target {roles.target.name!r} is NULL in every row, which leaves no rows to train on"
        raise TreeError(reason, "choose a target that has values")
    raise TreeError("the source has no rows", "pass a source with at least one row")


def may_be_quantity(target: Column, options: Options) -> bool:
    """Return whether only its integer type makes the target's values classes."""
    is_declared = options.task or is_declared_categorical(target, options)
    return target.is_categorical and target.is_integer and not is_declared


def check_class_count(column: Column, class_count: int, options: Options) -> None:
    """Reject a target with too many distinct values. It is called for every chunk, so as to fail early."""
    if class_count > MAX_UNAMBIGUOUS_VALUES and may_be_quantity(column, options):
        raise _create_task_error(f"the integer target {column.name!r} has over {MAX_UNAMBIGUOUS_VALUES} values")
    if class_count > MAX_CLASSES:
        reason = f"the target {column.name!r} has more distinct values than the limit of {MAX_CLASSES:,} classes"
        raise TreeError(reason, "group them, or choose a target whose values repeat")


def check_classes_repeat(column: Column, class_count: int, row_count: int) -> None:
    if class_count == row_count > MAX_UNIQUE_CLASS_ROWS:
        reason = f"the target {column.name!r} has a distinct value in every row, so there are no classes to learn"
        raise TreeError(reason, "choose a target whose values repeat")


def check_count_target(column: Column, labels: Sequence[str], row_counts: Sequence[int], options: Options) -> None:
    """Reject an integer target that is distributed like a count of events. `row_counts` has the rows of each label."""
    if not may_be_quantity(column, options) or options.class_weight:
        return
    row_count_by_value = {int(label): count for label, count in zip(labels, row_counts, strict=True) if count}
    values = sorted(row_count_by_value)
    if values[:3] == [0, 1, 2] and _has_decaying_tail(np.array([row_count_by_value[value] for value in values])):
        reason = f"the integer target {column.name!r} looks like a count, ever rarer up to {values[-1]}"
        raise _create_task_error(reason)


def _has_decaying_tail(row_counts: Array) -> bool:
    """Return whether the counts have one mode, within sampling noise, from which they fall to a rare last value."""
    mode = int(row_counts.argmax())
    tail = row_counts[mode + 1 :]
    if len(tail) < max(2, mode + 1):  # counts are skewed to the right, unlike ratings
        return False
    changes = np.diff(row_counts)
    noise = _NOISE_DEVIATIONS * np.sqrt(row_counts[1:] + row_counts[:-1])
    has_one_mode = (changes[:mode] >= -noise[:mode]).all() and (changes[mode:] <= noise[mode:]).all()
    is_last_rare = tail[-1] <= _MAX_TAIL_RATIO * row_counts[mode] and 2 * tail[-1] <= tail[0]
    return bool(has_one_mode and is_last_rare)


def check_regression_target(column: Column, statistics: Record, options: Options) -> None:
    """Reject a target of only 0 and 1 unless `options.task` is given, since it may be meant as classes."""
    is_binary = (statistics["min_value"], statistics["max_value"], statistics["non_integer_count"]) == (0, 1, 0)
    if is_binary and not options.task:
        raise _create_task_error(f"the {column.sql_type} target {column.name!r} holds only 0 and 1")


def _create_task_error(reason: str) -> TreeError:
    hint = t"pass {Argument('task', 'classification')} or {Argument('task', 'regression')}"
    return TreeError(f"{reason}, which could be classes or quantities", hint)
