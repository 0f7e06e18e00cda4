"""Detection of columns that would mislead a tree: row numbers, numbers stored as text, and ambiguous targets."""

import re
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.data.column_roles import ColumnRoles
from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.limits import MAX_CLASSES
from duckdb_tree.options import Options
from duckdb_tree.runtime.jit import Array, Record

# Stored in a model's skipped_columns.
ROW_NUMBER_REASON = "it numbers the rows"
IDENTIFIER_REASON = "it only identifies rows"

_MAX_UNAMBIGUOUS_VALUES = 32  # a column with more distinct numbers may be numerical, not categorical
MAX_UNIQUE_CLASS_ROWS = 20  # up to this row count, every row may have its own class
_MIN_ROW_NUMBER_RANGE, _MIN_ROW_NUMBER_COUNT = 101, 21
_UNIQUENESS_SAMPLE_SIZE = 1 << 16
_IDENTIFIER_NAME = re.compile(
    r"(?i:(.*[_ ])?id|index|row[_ .]?(id|idx|index|key|n|no|nr|num|number|names?)?|__index_level_0__|unnamed: 0"
    r"|column0+)|.*[a-z]I[dD]"
)
# Either decimal separator, and thousands separators. Text with a leading zero is a code, not a number.
_DIGITS = r"((0|[1-9]\d*|[1-9]\d{0,2}([,. '\x{a0}\x{202f}]\d{3})+)([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?"
_NUMBER = rf"^[\s(]*[-+]?(\p{{Sc}}\s?-?)?{_DIGITS}[\s\x{{a0}}]?[\p{{Sc}}%]?[\s)]*$"  # also $5, 5 €, 5% and (5)
_PLAIN_NUMBER = r"^-?\d+(\.\d+)?$"
_MISSING_MARKER = r"(?i)^\s*(\?+|-+|\.|n/?a|nan|null|\\N|#[a-z/0]+[!?]?)\s*$"
_MAX_VERSION_VALUES = 10  # up to this many values such as 3.11 may be text on purpose


def has_identifier_name(column: Column) -> bool:
    """Return whether a column holds integers and is named like a row identifier."""
    return column.is_integer and bool(_IDENTIFIER_NAME.fullmatch(column.name))


def is_row_number(
    column: Column, statistics: Record, row_count: int, sample_values: Callable[[int], tuple[Array, int]]
) -> bool:
    """Return whether a column is named like a row identifier and holds unique integers, with or without gaps.

    `sample_values` is the method of `StatisticsSource`, for this column.
    """
    if not has_identifier_name(column) or statistics["missing_count"]:
        return False
    range_size = statistics["max_value"] - statistics["min_value"] + 1
    if row_count < _MIN_ROW_NUMBER_COUNT or range_size < max(_MIN_ROW_NUMBER_RANGE, row_count):
        return False
    modulus = max(row_count // _UNIQUENESS_SAMPLE_SIZE, 1)
    values, sampled_row_count = sample_values(modulus)
    # A sample that is too small has missed a value that many rows share.
    return len(values) == sampled_row_count >= 0.97 * row_count / modulus


def find_numeric_text_sample(values: pa.Array) -> str | None:
    """If the distinct `values` look like quantities, return the one that best shows why the column is text."""
    is_number = pc.match_substring_regex(values, _NUMBER)
    numbers, others = values.filter(is_number), values.filter(pc.invert(is_number))
    formatted = numbers.filter(pc.invert(pc.match_substring_regex(numbers, _PLAIN_NUMBER)))
    samples = others if len(others) else formatted if len(formatted) else values
    has_many_numbers = len(values) > _MAX_UNAMBIGUOUS_VALUES and len(numbers) >= 0.9 * len(values)
    has_missing_markers = (
        len(numbers) > 1 and 0 < len(others) == pc.match_substring_regex(others, _MISSING_MARKER).true_count
    )
    has_fractions = pc.match_substring_regex(numbers, r"[.,]\d").true_count > len(values) / 2 > 0.5
    has_fractions &= samples is not values or len(values) > _MAX_VERSION_VALUES
    return pc.min(samples).as_py() if has_many_numbers or has_missing_markers or has_fractions else None


def check_row_count(row_count: int, skipped_row_count: int, roles: ColumnRoles) -> None:
    if row_count:
        return
    if roles.weight and skipped_row_count:
        raise TreeError("no row has both a target and a weight above zero", "check those two columns")
    if roles.target and skipped_row_count:
        reason = f"the target {roles.target.name!r} is NULL in every row, which leaves no rows to train on"
        raise TreeError(reason, "choose a target that has values")
    raise TreeError("the source has no rows", "pass a source with at least one row")


def check_class_count(column: Column, class_count: int, options: Options) -> None:
    """Reject a target with too many distinct values. It is called for every chunk, so as to fail early."""
    is_declared = options.task or fold_case(column.name) in map(fold_case, options.categorical)
    if class_count > _MAX_UNAMBIGUOUS_VALUES and column.is_integer and not is_declared:
        raise _create_task_error(f"the integer target {column.name!r} has over {_MAX_UNAMBIGUOUS_VALUES} values")
    if class_count > MAX_CLASSES:
        reason = f"the target {column.name!r} has more distinct values than the limit of {MAX_CLASSES:,} classes"
        raise TreeError(reason, "group them, or choose a target whose values repeat")


def check_classes_repeat(column: Column, class_count: int, row_count: int) -> None:
    if class_count == row_count > MAX_UNIQUE_CLASS_ROWS:
        reason = f"the target {column.name!r} has a distinct value in every row, so there are no classes to learn"
        raise TreeError(reason, "choose a target whose values repeat")


def check_regression_target(column: Column, statistics: Record, options: Options) -> None:
    """Reject a target of only 0 and 1 unless `options.task` is given, since it may be meant as classes."""
    is_binary = (statistics["min_value"], statistics["max_value"], statistics["non_integer_count"]) == (0, 1, 0)
    if is_binary and not options.task:
        raise _create_task_error(f"the {column.sql_type} target {column.name!r} holds only 0 and 1")


def _create_task_error(reason: str) -> TreeError:
    hint = t"pass {Argument('task', 'classification')} or {Argument('task', 'regression')}"
    return TreeError(f"{reason}, which could be classes or quantities", hint)
