"""Node labels for the SVG export: conditions in plain English, and text wrapping."""

import unicodedata

from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.data.literals import format_value
from duckdb_tree.features.base import Feature
from duckdb_tree.features.lists import find_searched_column
from duckdb_tree.inspection.formatting import escape_unprintable, format_containment
from duckdb_tree.model.model import Model
from duckdb_tree.model.predicates import Region

_MAX_LISTED_CATEGORIES = 4
_MAX_NAME_LENGTH = 40  # so that the rest of the condition still fits
_NARROW_CHARACTERS = set(" !'(),./:;I[]\\fijlrt|")
_WIDE_CHARACTERS = set("%@MWmw…")


def format_branch_label(model: Model, node: int) -> str:
    """Like the `condition` column, the label mentions missing values only if training rows at the split had them."""
    parent = model.nodes.parent[node]
    region = Region().intersect_branch(model, node)
    column = model.features[model.nodes.feature[parent]]
    name = _format_name(find_searched_column(column) or column)
    is_boolean = column.type_category is TypeCategory.BOOLEAN
    if not region.has_values or (is_boolean and len(region.excluded) > 1):
        return f"{name} is missing"
    suffix = ", or missing" if region.has_missing and model.nodes.saw_missing[parent] else ""
    is_true = region.included == ("true",) or region.excluded == ("false",)
    is_false = region.included == ("false",) or region.excluded == ("true",)
    if (is_true or is_false) and (reading := format_containment(column, is_true)):
        return reading + suffix
    if region.upper_bound is not None:
        test = f"≤ {_format_threshold(column, region.upper_bound)}"
    elif region.lower_bound is not None:
        test = f"> {_format_threshold(column, region.lower_bound)}"
    elif region.included:
        test = f"is {_format_categories(region.included)}"
    elif is_boolean and region.excluded:
        test = "is false" if region.excluded == ("true",) else "is true"
    else:
        test = f"is not {_format_categories(region.excluded) if region.excluded else 'missing'}"
    return f"{name} {test}{suffix}"


def abbreviate_class_label(classes: list[str], class_index: int, max_width: float) -> str:
    """A label wider than `max_width` ems first loses the leading words that all classes share."""
    label = classes[class_index]
    if estimate_text_width(label) > max_width:
        pairs = enumerate(zip(min(classes), max(classes), strict=False))  # their common prefix is that of all classes
        prefix_length = label.rfind(" ", 0, next((index for index, (first, last) in pairs if first != last), 0)) + 1
        label = "…" * bool(prefix_length) + label[prefix_length:]
    return wrap_text(label, max_width)[0]


def _format_threshold(column: Column, threshold: float) -> str:
    if column.type_category is not TypeCategory.NUMBER:
        return format_value(column, threshold)
    return (f"{threshold:,}" if abs(threshold) >= 10_000 else str(threshold)).removesuffix(".0")  # no comma in years


def _format_categories(categories: tuple[str, ...]) -> str:
    listed = categories if len(categories) <= _MAX_LISTED_CATEGORIES else categories[: _MAX_LISTED_CATEGORIES - 1]
    names = [_truncate_name(name) if name.strip() else repr(name) for name in listed]
    if len(listed) < len(categories):
        names.append(f"{len(categories) - len(listed):,} others")
    return f"{', '.join(names[:-1])} or {names[-1]}" if names[1:] else names[0]


def _format_name(column: Column) -> str:
    """An expression is not truncated, since its end can be all that distinguishes it."""
    return column.name if isinstance(column, Feature) else _truncate_name(column.name)


def _truncate_name(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 1] + "…"


def estimate_text_width(text: str) -> float:
    """Return a width in ems. It is an overestimate, since the viewer's font is unknown."""
    return sum(map(_estimate_character_width, text))


def _estimate_character_width(character: str) -> float:
    if character in _WIDE_CHARACTERS or unicodedata.east_asian_width(character) in "WF":
        return 1.0
    return 0.36 if character in _NARROW_CHARACTERS else 0.74 if character.isupper() else 0.6


def wrap_text(text: str, max_width: float, max_lines: int = 1) -> list[str]:
    """Return lines of at most `max_width` ems. An ellipsis replaces the text that exceeds `max_lines`."""
    text = escape_unprintable(text)
    lines = list[str]()
    while (end := _count_fitting_characters(text, max_width)) < len(text):
        if len(lines) == max_lines - 1:
            return [*lines, text[: _count_fitting_characters(text, max_width - 1)].rstrip() + "…"]
        word_boundary = max(text.rfind(" ", 0, end + 1), text.rfind("_", 0, end)) + 1
        end = word_boundary if word_boundary > end // 2 else end
        lines.append(text[:end].rstrip())
        text = text[end:]
    return [*lines, text]


def _count_fitting_characters(text: str, remaining_width: float) -> int:
    for count, character in enumerate(text):
        remaining_width -= _estimate_character_width(character)
        if remaining_width < 0:
            return count
    return len(text)
