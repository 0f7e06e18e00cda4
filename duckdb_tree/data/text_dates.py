"""Recognition of dates and timestamps that are stored as text, and the SQL that converts them."""

import re
from collections import Counter
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.casts import match_date_formats
from duckdb_tree.data.literals import format_text_literal, quote_identifier
from duckdb_tree.errors import Argument, TreeError

_SAMPLE_SIZE = 200  # of the distinct values, from which formats are derived
_MAX_LAYOUTS = 8
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:tember)?|oct(?:ober)?"
    r"|nov(?:ember)?|dec(?:ember)?)"
)
_YEAR = r"(?:1[7-9]|2[01])\d\d"
# A vectorized test that every date passes, and little other text.
_DATE_FRAGMENT = rf"(?i)^\s*(\d{{1,4}}[-/. 年]+W?\d|\d{{8}})|{_MONTH}[-/., ]*\d"
# Applied in order, these turn a date into its layout: a format in which # stands for a number of up to two digits.
_LAYOUT_SUBSTITUTIONS = (
    (rf"^{_YEAR}\d{{4}}(?=$|\D|\d{{4}}(\d\d)?$)", "%Y%m%d"),
    (r"(?<=%d)([T _-]?)\d{6}", r"\1%H%M%S"),
    (r"(?<=%d)([T _-]?)\d{4}", r"\1%H%M"),
    (r"(?<!\d)\d\d?:\d\d(.*)", r"%H:%M\1"),  # only the first, since a UTC offset looks alike
    (r"(?<=%M):\d\d", ":%S"),
    (r"(?<=%S)([.,:])\d{1,6}(?!\d)", r"\1%f"),
    (r"(?<=%S)([.,:])\d{7,9}", r"\1%n"),
    (r"%H(\S+? ?)(?i:[ap]m)", r"%I\1%p"),
    (r"(%[MSfnp](?: ?UTC| ?GMT)? ?)[-+]\d\d(:?\d\d)?", r"\1%z"),
    (r"(%[MSfnp] )(?!UTC|GMT)[A-Z]{3,4}\b", r"\1%Z"),
    (r"(?i)^(mon|tues|wednes|thurs|fri|satur|sun)day", "%A"),
    (r"(?i)^(mon|tue|wed|thu|fri|sat|sun)", "%a"),
    (rf"(?i){_MONTH}", "%b"),
    (rf"^{_YEAR}(-?)W\d\d$", r"%G\1W%V"),
    (rf"(?<!\d){_YEAR}(?!\d)", "%Y"),
    (r"^\d\d\.\d\d\.\d\d(?!\d)", "#.#.#"),
    (r"^\d\d?\.\d\d?\.\d\d?$", "version"),  # such as 3.11.2
    (r"^\d\d?([-/])\d\d?\1\d$", "code"),
    (r"(?<!\d)\d\d?(?!\d)", "#"),
)
_VALID_LAYOUT = re.compile(r"(%[a-zA-Z]|[-#/.,:_ TWZ年月日]|st|nd|rd|th|at|of|UTC|GMT)+")
_DATE_FIELD = re.compile(r"%[YmdbG]|#")
# By a layout's date fields: the directives of its # placeholders, in each of the orders that they can have.
_DIRECTIVE_ORDERS = {
    "%Y%m%d": [""],
    "%Y##": ["md"],
    "##%Y": ["dm", "md"],
    "###": ["dmy", "mdy", "ymd"],
    "#%b%Y": ["d"],
    "%b#%Y": ["d"],
    "%Y%b#": ["d"],
    "#%b#": ["dy"],
    "%b##": ["dy"],
    "%Y#": ["m"],
    "#%Y": ["m"],
    "%b%Y": [""],
    "%Y%b": [""],
    "%b#": ["y", "d"],
    "%G": [""],
}
_MAX_ORDER_COUNT = max(map(len, _DIRECTIVE_ORDERS.values()))
_DECIMAL_LAYOUTS = ("%Y.#", "#.%Y")  # these are more likely numbers


class DateText(NamedTuple):
    """How the text of a column converts to dates."""

    sample: str
    alternatives: list[list[str]]  # a list of strptime formats for each order of day, month and year that fits
    is_complete: bool  # whether each alternative parses every value

    @property
    def sql_type(self) -> str:
        directives = "".join(self.alternatives[0])
        if "%z" in directives.lower():
            return "TIMESTAMPTZ"
        return "TIMESTAMP" if "%M" in directives else "DATE"

    def format_casts(self, column_name: str) -> list[str]:
        """Return a SQL expression for each alternative."""
        function = "strptime" if self.is_complete else "try_strptime"
        casts = []
        for formats in self.alternatives:
            literals = ", ".join(map(format_text_literal, formats))
            argument = literals if len(formats) == 1 else f"[{literals}]"
            casts.append(f"{function}({quote_identifier(column_name)}, {argument})::{self.sql_type}")
        return casts


class DateTextError(TreeError):
    """Text columns that hold dates. As categories, they would match no later date."""

    def __init__(self, dates_by_name: dict[str, DateText]) -> None:
        columns = ", ".join(f"{name!r} (such as {dates.sample!r})" for name, dates in dates_by_name.items())
        casts = " and ".join(" or ".join(dates.format_casts(name)) for name, dates in dates_by_name.items())
        reason = f"these text columns hold dates: {columns}"
        if any(len(dates.alternatives) > 1 for dates in dates_by_name.values()):
            reason += ", and their values do not determine the order of day and month"
        hint = t"replace them in a view or CTE with {casts}, or list them in {Argument('exclude')} or "
        super().__init__(reason, hint + t"{Argument('categorical')}")
        self.dates_by_name = dates_by_name


def find_date_text(values: pa.Array) -> DateText | None:
    """Describe the dates among distinct text `values`, if they are the majority. Their order has no effect."""
    candidates = values.filter(pc.match_substring_regex(values, _DATE_FRAGMENT))
    if not candidates or 2 * len(candidates) < len(values):
        return None
    candidates = candidates.sort()
    alternatives = _derive_alternatives(candidates)
    if not alternatives:
        return None
    matches = [match_date_formats(candidates, formats) for formats in alternatives]
    is_date = matches[0]
    for is_match in matches[1:]:
        is_date = pc.or_(is_date, is_match)
    date_count = is_date.true_count
    if 2 * date_count < len(values):
        return None
    match_counts = [is_match.true_count for is_match in matches]
    min_count = date_count if date_count in match_counts else 1  # a column may mix two orders
    fitting = [formats for formats, count in zip(alternatives, match_counts, strict=True) if count >= min_count]
    return DateText(candidates.filter(is_date)[0].as_py(), fitting, is_complete=min_count == len(values))


def _derive_alternatives(sorted_values: pa.Array) -> list[list[str]]:
    """Return the formats of a sample's most frequent layouts, once for each order of day, month and year."""
    layout_counts = Counter(filter(None, map(_derive_layout, _sample_values(sorted_values))))
    layouts = [layout for layout, _ in layout_counts.most_common(_MAX_LAYOUTS)]
    layouts.sort(key=lambda layout: "%Y" in layout)  # %Y would read the year 20 as 0020, so %y is tried first
    alternatives = []
    for order_index in range(_MAX_ORDER_COUNT):
        formats = [date_format for layout in layouts for date_format in _list_formats(layout, order_index)]
        if formats and formats not in alternatives:
            alternatives.append(formats)
    return alternatives


def _sample_values(values: pa.Array) -> list[str]:
    """Return evenly spaced values and, so that a rare layout is not missed, the first value of each length."""
    step = max(len(values) // _SAMPLE_SIZE, 1)
    lengths = pc.binary_length(values)
    first_indices = pc.index_in(lengths.unique(), lengths)
    return [*values[::step].to_pylist(), *values.take(first_indices).to_pylist()]


def _derive_layout(text: str) -> str | None:
    if "%" in text or "#" in text:
        return None
    layout = text.strip()
    for pattern, replacement in _LAYOUT_SUBSTITUTIONS:
        layout = re.sub(pattern, replacement, layout)
    if layout in _DECIMAL_LAYOUTS or not _VALID_LAYOUT.fullmatch(layout):
        return None
    return layout if _join_date_fields(layout) in _DIRECTIVE_ORDERS else None


def _join_date_fields(layout: str) -> str:
    return "".join(_DATE_FIELD.findall(layout))


def _list_formats(layout: str, order_index: int) -> list[str]:
    """A layout that has fewer orders than `order_index` takes its last."""
    orders = _DIRECTIVE_ORDERS[_join_date_fields(layout)]
    date_format = layout
    for directive in orders[min(order_index, len(orders) - 1)]:
        date_format = date_format.replace("#", f"%{directive}", 1)
    return [date_format, date_format.replace("%b", "%B")] if "%b" in date_format else [date_format]
