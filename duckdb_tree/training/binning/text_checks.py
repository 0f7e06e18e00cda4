"""Detection of text that would mislead a tree as categories: dates, numbers, and several spellings of one label."""

from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.column_types import Column, NumericTextError, TypeCategory
from duckdb_tree.data.label_spellings import group_spellings
from duckdb_tree.data.literals import format_text_literal, quote_identifier
from duckdb_tree.data.text_dates import DateText, DateTextError, find_date_text
from duckdb_tree.errors import Argument, TreeError, format_list
from duckdb_tree.limits import MAX_CLASSES
from duckdb_tree.options import Options
from duckdb_tree.training.binning.column_checks import (
    MAX_UNAMBIGUOUS_VALUES,
    has_identifier_name,
    is_declared_categorical,
)

# Either decimal separator, and thousands separators. Text with a leading zero is a code, not a number.
_DIGITS = r"((0|[1-9]\d*|[1-9]\d{0,2}([,. '\x{a0}\x{202f}]\d{3})+)([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?"
_NUMBER = rf"^[\s(]*[-+]?(\p{{Sc}}\s?-?)?{_DIGITS}[\s\x{{a0}}]?[\p{{Sc}}%]?[\s)]*$"  # also $5, 5 €, 5% and (5)
_PLAIN_NUMBER = r"^-?\d+(\.\d+)?$"
_MISSING_MARKER = r"(?i)^[\s\pZ]*(\?+|-+|\.|n/?a|nan|null|\\N|#[a-z/0]+[!?]?)[\s\pZ]*$"
_MAX_VERSION_VALUES = 10  # up to this many values such as 3.11 may be text on purpose
_MAX_LISTED_SPELLING_GROUPS = 3


def check_text_columns(values_by_column: Mapping[Column, pa.Array], target: Column | None, options: Options) -> None:
    """Reject ambiguous text, unless `options` declares it categorical. The arrays hold distinct values."""
    dates_by_name = {}
    number_samples = {}
    for column, values in values_by_column.items():
        if column.sql_type != "VARCHAR" or is_declared_categorical(column, options):
            continue
        if column == target:
            if not options.task and (sample := find_numeric_text_sample(values)):
                number_samples[column.name] = sample
        elif dates := _find_dates(values):
            dates_by_name[column.name] = dates
        elif has_identifier_name(column) and not pc.ascii_is_decimal(values).false_count:
            continue  # its digits are codes
        elif sample := find_numeric_text_sample(values):
            number_samples[column.name] = sample
    if dates_by_name:
        raise DateTextError(dates_by_name)
    if number_samples:
        raise NumericTextError(number_samples)
    if target and target.type_category is TypeCategory.TEXT and not is_declared_categorical(target, options):
        _check_label_spellings(target, values_by_column[target])


def check_new_label_spellings(target: Column, known_labels: Sequence[str], labels: Sequence[str]) -> None:
    """Reject a stream update's new spelling of a label, unless the model was trained to keep spellings apart."""
    if target.type_category is not TypeCategory.TEXT or group_spellings(known_labels):
        return
    if groups := group_spellings(labels):
        raise TreeError(_describe_spellings(target, groups), "spell each label as the model's classes do")


def find_numeric_text_sample(values: pa.Array) -> str | None:
    """If the distinct `values` look like quantities, return the one that best shows why the column is text."""
    if _are_zero_padded_codes(values):
        return None
    is_number = pc.match_substring_regex(values, _NUMBER)
    numbers = values.filter(is_number)
    others = values.filter(pc.invert(is_number))
    formatted = numbers.filter(pc.invert(pc.match_substring_regex(numbers, _PLAIN_NUMBER)))
    has_many_numbers = len(values) > MAX_UNAMBIGUOUS_VALUES and len(numbers) >= 0.9 * len(values)
    marker_count = pc.match_substring_regex(others, _MISSING_MARKER).true_count
    has_missing_markers = len(numbers) > 1 and 0 < marker_count == len(others)
    fraction_count = pc.match_substring_regex(numbers, r"[.,]\d").true_count
    may_be_versions = not others and not formatted and len(values) <= _MAX_VERSION_VALUES
    has_fractions = len(values) > 1 and fraction_count > len(values) / 2 and not may_be_versions
    if has_many_numbers or has_missing_markers or has_fractions:
        return pc.min(others or formatted or values).as_py()
    return None


def _are_zero_padded_codes(values: pa.Array) -> bool:
    """Return whether the values are digits of one length, as postal codes are, and some have a leading zero."""
    if not pc.starts_with(values, "0").true_count or pc.ascii_is_decimal(values).false_count:
        return False
    return len(pc.binary_length(values).unique()) == 1


def _find_dates(values: pa.Array) -> DateText | None:
    """A marker such as NA is no evidence against dates, but the cast must allow for it."""
    is_marker = pc.match_substring_regex(values, _MISSING_MARKER)
    if not is_marker.true_count:
        return find_date_text(values)
    dates = find_date_text(values.filter(pc.invert(is_marker)))
    return dates and dates._replace(is_complete=False)


def _check_label_spellings(target: Column, labels: pa.Array) -> None:
    if len(labels) > MAX_CLASSES:  # `check_class_count` reports that
        return
    groups = group_spellings(labels.to_pylist())
    if not groups:
        return
    name = quote_identifier(target.name)
    cases = [
        f"WHEN {name} IN ({', '.join(map(format_text_literal, others))}) THEN {format_text_literal(first)}"
        for first, *others in groups[:_MAX_LISTED_SPELLING_GROUPS]
    ]
    merge = f"CASE {' '.join(cases)} ELSE {name} END"
    hint = t"to merge them, replace the column with {merge}; to keep them as classes, pass "
    raise TreeError(_describe_spellings(target, groups), hint + t"{Argument('categorical', [target.name])}")


def _describe_spellings(target: Column, groups: list[list[str]]) -> str:
    spellings = " and ".join(f"({format_list(group)})" for group in groups[:_MAX_LISTED_SPELLING_GROUPS])
    return f"the target {target.name!r} has labels that differ only in case, whitespace or punctuation: {spellings}"
