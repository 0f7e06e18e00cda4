"""Features as tensors of the shape (row_count, 1), computed from the graph's inputs."""

import re

import numpy as np
import pyarrow as pa

from duckdb_tree.conversion.onnx.graph import Graph, Tensor
from duckdb_tree.conversion.onnx.inputs import NULL_TEXT, encode_categories, is_input, is_text
from duckdb_tree.conversion.onnx.words import format_word_pattern
from duckdb_tree.data.column_types import MICROSECONDS_PER_DAY, Column, TypeCategory
from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.features import key_statistics, list_scores
from duckdb_tree.features.base import Feature, list_sources
from duckdb_tree.features.calendar import CalendarParts, LocalTime
from duckdb_tree.features.key_statistics import KeyStatistics
from duckdb_tree.features.list_scores import ListScores
from duckdb_tree.features.lists import ListElements
from duckdb_tree.features.words import Words

_MAX_SCORED_WORDS = 300  # of one column; each is a regular expression
_FIXED_OFFSET_ZONE = re.compile(r"(Etc/)?(UTC|GMT)([+-][\d:]+)?")
# Each calendar part's resolution in microseconds, and the number of such steps after which it repeats.
_CYCLES = {
    "time_of_day": (60_000_000, 1_440),
    "isodow": (MICROSECONDS_PER_DAY, 7),
    "day": (MICROSECONDS_PER_DAY, 146_097),
    "dayofyear": (MICROSECONDS_PER_DAY, 146_097),
}


class FeatureTensors:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._values: dict[Column, Tensor] = {}
        self._entries: dict[KeyStatistics, Tensor] = {}
        self._matches: dict[tuple[Words, str], Tensor] = {}

    def get_values(self, column: Column) -> Tensor:
        """Return strings if the column `is_text`, and otherwise doubles."""
        if column not in self._values:
            self._values[column] = self._add_values(column)
        return self._values[column]

    def find_missing(self, column: Column) -> Tensor:
        if is_text(column):
            return self._graph.add_node("Equal", self.get_values(column), np.array(NULL_TEXT, object))
        return self._graph.add_node("IsNaN", self.get_values(column))

    def find_categories(self, column: Column, categories: list[str]) -> Tensor:
        """As `Graph.find_positions`."""
        return self._graph.find_positions(self.get_values(column), encode_categories(column, categories))

    def _add_values(self, column: Column) -> Tensor:
        if not isinstance(column, Feature) or is_input(column):
            return column.name if is_text(column) else self._graph.cast_tensor(column.name, np.float64)
        match column.transform:
            case LocalTime() as transform:
                return self._add_local_time(column, transform)
            case CalendarParts() as transform:
                return self._add_calendar_part(transform, str(column.part))
            case KeyStatistics() as transform if all(map(_is_plain_key, transform.inputs)):
                is_count = column.part == key_statistics.COUNT
                table = transform.row_counts if is_count else transform.scores[int(column.part)]
                return self._graph.add_node("Gather", np.append(0.0, table), self._find_entries(transform))
            case ListElements(inputs=[Feature(transform=Words(splits_unspaced=False) as words)]):
                return self._mask_missing(words.inputs[0], self._match_word(words, str(column.part)))
            case ListScores(inputs=[Feature(transform=Words(splits_unspaced=False) as words)]) as transform:
                if column.part != list_scores.COUNT and 0 < len(transform.elements) <= _MAX_SCORED_WORDS:
                    return self._add_word_score(words, transform, int(column.part))
        source = list_sources(column)[0].name
        raise TreeError(
            f"ONNX has no operators for the derived feature {column.name!r} of column {source!r}",
            t"train with that column in {Argument('exclude')} or with {Argument('derived_features')} set to false, "
            t"or export the model with tree_sql",
        )

    def _mask_missing(self, column: Column, values: Tensor) -> Tensor:
        return self._graph.add_node("Where", self.find_missing(column), np.nan, values)

    def _match_word(self, words: Words, word: str) -> Tensor:
        """Return 1 where the text contains `word`, and 0 elsewhere."""
        if (words, word) not in self._matches:
            texts = self.get_values(words.inputs[0])
            has_word = self._graph.add_node("RegexFullMatch", texts, pattern=format_word_pattern(words, word))
            self._matches[words, word] = self._graph.cast_tensor(has_word, np.float64)
        return self._matches[words, word]

    def _add_word_score(self, words: Words, transform: ListScores, score_index: int) -> Tensor:
        graph = self._graph
        word_matches = [self._match_word(words, word) for word in transform.elements.to_pylist()]
        matches = graph.add_node("Concat", *word_matches, axis=1)
        sums = graph.add_node("MatMul", matches, transform.weights[:, [score_index]])
        divisors = graph.add_node("Max", graph.add_node("ReduceSum", matches, np.array([1])), 1.0)
        return self._mask_missing(words.inputs[0], graph.add_node("Div", sums, graph.add_node("Sqrt", divisors)))

    def _add_local_time(self, feature: Feature, transform: LocalTime) -> Tensor:
        if not _FIXED_OFFSET_ZONE.fullmatch(transform.time_zone):
            raise TreeError(
                f"ONNX has no rules for the time zone {transform.time_zone!r} of the derived feature {feature.name!r}",
                "train after SET TimeZone = 'UTC', or cast the column to TIMESTAMP and pass local times",
            )
        [local_epoch] = transform.compute_arrays([pa.array([0], pa.timestamp("us", "UTC"))], [feature.part])
        return self._graph.add_node("Add", self.get_values(transform.inputs[0]), float(local_epoch[0].value))

    def _add_calendar_part(self, transform: CalendarParts, part: str) -> Tensor:
        """Look the part up in a table of one cycle."""
        graph = self._graph
        resolution, step_count = _CYCLES[part]
        period = resolution * step_count
        [table] = transform.compute_arrays([pa.array(np.arange(0, period, resolution), pa.timestamp("us"))], [part])
        # The remainder is exact, has the sign of the time, and is NaN for an infinite one.
        remainders = graph.add_node("Mod", self.get_values(transform.inputs[0]), float(period), fmod=1)
        is_missing = graph.add_node("IsNaN", remainders)
        signed_offsets = graph.cast_tensor(graph.add_node("Where", is_missing, 0.0, remainders), np.int64)
        steps = graph.add_node("Div", graph.add_node("Mod", signed_offsets, period), resolution)
        compact_table = table.to_numpy().astype(np.float64 if part == "time_of_day" else np.int16)
        values = graph.cast_tensor(graph.add_node("Gather", compact_table, steps), np.float64)
        return graph.add_node("Where", is_missing, np.nan, values)

    def _find_entries(self, transform: KeyStatistics) -> Tensor:
        """Return the position of each row's key, or pair of keys, in the learned table."""
        if transform in self._entries:
            return self._entries[transform]
        graph = self._graph
        row_ids = graph.add_constant(0)
        entry_ids = np.zeros(len(transform.row_counts), np.int64)
        for column, keys in zip(transform.inputs, transform.keys, strict=True):
            encoded = keys.dictionary_encode()
            if is_text(column):
                positions = self.find_categories(column, encoded.dictionary.to_pylist())
            else:
                positions = graph.find_positions(self.get_values(column), encoded.dictionary.to_numpy())
            radix = len(encoded.dictionary) + 1
            row_ids = graph.add_node("Add", graph.add_node("Mul", row_ids, radix), positions)
            entry_ids = entry_ids * radix + encoded.indices.to_numpy() + 1
        self._entries[transform] = graph.find_positions(row_ids, entry_ids)
        return self._entries[transform]


def _is_plain_key(column: Column) -> bool:
    """The keys of other types are stored in Arrow's text form, which inputs do not have."""
    return column.is_integer or column.type_category is TypeCategory.TEXT
