"""What the SQL export needs of a database: its literals, predicates and operations on arrays."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from duckdb_tree.data.column_types import Column
from duckdb_tree.features.base import Part, Transform
from duckdb_tree.model.predicates import PredicateFormatter
from duckdb_tree.runtime.jit import Array


class LookupTable(NamedTuple):
    """The table of a learned transform."""

    keys: Sequence[pa.Array]  # string or float64 (entry_count,), for each argument
    values: Array  # float64 (entry_count, value_count)

    @property
    def is_numerical(self) -> list[bool]:
        return [pa.types.is_floating(keys.type) for keys in self.keys]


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
    def format_binding(self, name: str, value: str, body: str) -> str:
        """Return `body`, in which the identifier `name` stands for the double `value`."""

    @abstractmethod
    def format_exp(self, exponent: str) -> str:
        """The result underflows to 0 and overflows to infinity, without an error."""

    @abstractmethod
    def format_softmax(self, scores: str, class_index: int, min_log_odds: float | None = None) -> str:
        """Return one class's probability. Its log odds against the most probable class are at least `min_log_odds`."""

    @abstractmethod
    def format_best_label(self, scores: str, labels: Sequence[str]) -> str:
        """Return the label of the first class that has the highest score."""

    @abstractmethod
    def format_column(self, column: Column) -> str: ...

    @abstractmethod
    def format_feature(self, transform: Transform, part: Part) -> str: ...

    @abstractmethod
    def format_scope(self, name: str, values: Mapping[str, str], body: str) -> str:
        """Return `body`, in which `format_reference` reads `values` by field. No column's name starts with `name`."""

    @abstractmethod
    def format_reference(self, scope: str, field: str) -> str: ...

    @abstractmethod
    def format_key_lookup(self, lookup: LookupTable, arguments: Sequence[str]) -> str:
        """Return the array of a key's values, which are NULL for an unknown key. It cannot be in a scope's body."""

    @abstractmethod
    def format_element_sums(self, lookup: LookupTable, argument: str) -> str:
        """As `format_key_lookup`, summed over the distinct known elements of a list."""

    @abstractmethod
    def format_list_length(self, argument: str) -> str: ...


def format_lines(items: Sequence[str]) -> str:
    """Return the content of a list, with an indented line for each item."""
    return f"\n  {',\n  '.join(items)}\n"
