"""What a kind of derived feature implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from duckdb_tree.data.column_types import Column, is_categorical_type
from duckdb_tree.data.literals import format_text_literal, quote_identifier
from duckdb_tree.data.postgres_literals import quote_postgres_identifier
from duckdb_tree.runtime.jit import Array

type Part = str | int  # selects one of the features that a transform computes together, such as a word


@dataclass(frozen=True)
class Expression(Column):
    """A column whose name is SQL, which needs neither quotes nor parentheses."""


@dataclass(frozen=True, kw_only=True)
class Feature(Expression):
    """A derived column. A plain `Column` is a feature without a transform."""

    transform: Transform
    part: Part


class ColumnRange(NamedTuple):
    """The least and the greatest finite training value of a numerical column, with times in microseconds."""

    minimum: float
    maximum: float


class Lookup(NamedTuple):
    """A learned table, as a node table stores it."""

    keys: tuple[pa.Array, ...]  # for each input: string (entry_count,)
    row_counts: Array  # int64 (entry_count,)
    scores: Array  # float64 (score_count, entry_count)


@dataclass(frozen=True)
class Transform(ABC):
    """Computes a family of features from `inputs`, which may be derived themselves.

    A model stores the further fields of a subclass as JSON, so each is a str, int, float or bool, or a tuple of one.
    """

    inputs: tuple[Column, ...]

    is_projection: ClassVar[bool] = False  # its features replace their input, as if they were columns of the source
    max_input_count: ClassVar[int] = 1
    lookup_field_names: ClassVar[tuple[str, ...]] = ()  # the fields that are stored as a `Lookup` instead of as JSON
    may_return_nan: ClassVar[bool] = True  # if not, rules omit the test for NaN

    @classmethod
    def derive_features(cls, column: Column, time_zone: str) -> list[Feature]:
        """Return the features that a column gets for its type alone. `time_zone` is that of the training session."""
        return []

    @abstractmethod
    def format_name(self, part: Part) -> str:
        """Return a readable DuckDB expression."""

    @abstractmethod
    def get_type(self, part: Part) -> str:
        """Return the SQL type of a feature, or raise ValueError for an unknown part."""

    @abstractmethod
    def compute_arrays(self, arrays: Sequence[pa.Array], parts: Sequence[Part]) -> list[pa.Array]:
        """Return the values of each part, from those of the inputs."""

    def format_duckdb(self, part: Part) -> str:
        """Return the expression in exported SQL, which must hold under any collation."""
        return self.format_name(part)

    def format_postgres(self, part: Part) -> str:
        """Here `format_input` returns PostgreSQL's SQL."""
        return self.format_name(part)

    def is_informative(self, part: Part, ranges: dict[Column, ColumnRange]) -> bool:
        """Return whether a feature from `derive_features` is worth training on, given the ranges of all features."""
        return True

    def create_feature(self, part: Part = "") -> Feature:
        sql_type = self.get_type(part)
        return Feature(self.format_name(part), sql_type, is_categorical_type(sql_type), transform=self, part=part)

    def format_input(self, index: int = 0) -> str:
        return format_expression(self.inputs[index])


@dataclass(frozen=True, eq=False)
class LearnedTransform(Transform):
    """Looks its inputs up in a table that was fitted to the target. Its features' names are not plain SQL."""

    score_labels: tuple[str, ...]  # the class of each score, or one empty text for regression

    __eq__ = object.__eq__  # two models' transforms of one column have different tables
    __hash__ = object.__hash__

    def format_score_name(self, function: str, arguments: list[str], score_index: int) -> str:
        if score_index < 0:
            raise ValueError(f"there is no score {score_index}")
        label = self.score_labels[score_index]
        if len(self.score_labels) > 1:
            arguments = [*arguments, f"label := {format_text_literal(label)}"]
        return f"{function}({', '.join(arguments)})"

    @abstractmethod
    def export_lookup(self) -> Lookup: ...

    @classmethod
    @abstractmethod
    def import_lookup(cls, lookup: Lookup, inputs: tuple[Column, ...]) -> dict[str, Any]:
        """Return the fields of `lookup_field_names`. Raise ValueError if the keys are not distinct."""


def is_learned(column: Column) -> bool:
    return isinstance(column, Feature) and isinstance(column.transform, LearnedTransform)


def format_expression(column: Column) -> str:
    return column.name if isinstance(column, Expression) else quote_identifier(column.name)


def format_postgres_expression(column: Column) -> str:
    return column.name if isinstance(column, Expression) else quote_postgres_identifier(column.name)


def list_sources(column: Column) -> list[Column]:
    """Return the columns of the source that a feature is computed from."""
    if not isinstance(column, Feature):
        return [column]
    return list(dict.fromkeys(source for item in column.transform.inputs for source in list_sources(item)))


def list_all_sources(columns: Iterable[Column]) -> list[Column]:
    """Return each source column of some features once, in the order of first use."""
    sources: dict[str, Column] = {}
    for column in columns:
        for source in list_sources(column):
            sources.setdefault(source.name, source)
    return list(sources.values())
