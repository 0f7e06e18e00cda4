"""What the SQL export needs of a database: its literals, predicates and operations on arrays."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from duckdb_tree.data.column_types import Column
from duckdb_tree.model.predicates import PredicateFormatter


class Dialect(ABC):
    """Text arguments and results are SQL expressions.

    An expression evaluates each argument once, and captures none of its column names. It adds doubles in the order of
    the arguments, as the prediction kernel does, so that both round identically. An array has a double for each class.
    """

    predicate_formatter_class: type[PredicateFormatter]

    @abstractmethod
    def format_double(self, value: float) -> str: ...

    @abstractmethod
    def format_label(self, target: Column, text: str) -> str:
        """Return a literal of the target's type."""

    @abstractmethod
    def format_array(self, items: Sequence[str]) -> str: ...

    @abstractmethod
    def format_sum(self, terms: Sequence[str]) -> str:
        """A chain of `+` would exceed the database's limit on the depth of an expression."""

    @abstractmethod
    def format_array_sum(self, arrays: Sequence[str], class_count: int) -> str:
        """Return the elementwise sum."""

    @abstractmethod
    def format_row_sum(self, matrix: Sequence[Sequence[float]], row_numbers: Sequence[str]) -> str:
        """Return the elementwise sum of some rows of `matrix`, which are numbered from 1."""

    @abstractmethod
    def format_exp(self, exponent: str) -> str:
        """The result underflows to 0 and overflows to infinity, without an error."""

    @abstractmethod
    def format_softmax(self, scores: str, class_index: int, min_log_odds: float | None = None) -> str:
        """Return one class's probability. Its log odds against the most probable class are at least `min_log_odds`."""

    @abstractmethod
    def format_best_label(self, scores: str, labels: Sequence[str]) -> str:
        """Return the label of the first class that has the highest score."""


def format_lines(items: Sequence[str]) -> str:
    """Return the content of a list, with an indented line for each item."""
    return f"\n  {',\n  '.join(items)}\n"
