"""Whether a list of text or integers contains an element."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.column_types import Column
from duckdb_tree.data.literals import format_text_literal
from duckdb_tree.data.postgres_literals import format_postgres_text
from duckdb_tree.features.base import Feature, Part, Transform
from duckdb_tree.features.vocabulary import Vocabulary
from duckdb_tree.features.words import Words
from duckdb_tree.runtime.jit import Array, jit_kernel

_LIST_TYPE = re.compile(r"(VARCHAR|UUID|ENUM\(.*\)|U?(TINY|SMALL|BIG)INT|U?INTEGER)\[\d*\]", re.DOTALL)
_SEPARATOR = "\x1f"  # ASCII's unit separator
_NULL_MARKER = "\x1e"  # stands for a NULL element, and for one that contains the separator


class EncodedLists(NamedTuple):
    """The distinct known elements of each list, as indices into a vocabulary, in compressed sparse rows."""

    offsets: Array  # int64 (list_count + 1,)
    indices: Array  # int32


@dataclass(frozen=True)
class ListElements(Transform):
    """Each part is an element, as text."""

    @override
    def format_name(self, part: Part) -> str:
        literal = str(int(part)) if self._has_integers else format_text_literal(str(part))
        return f"list_contains({self.format_input()}, {literal})"

    @override
    def format_duckdb(self, part: Part) -> str:
        if self._has_integers:
            return self.format_name(part)
        literal = format_text_literal(str(part))
        is_candidate = f"list_contains({self.format_input()}::VARCHAR[], {literal})"  # quick, but under the collation
        is_exact = f"list_contains([encode(e::VARCHAR) FOR e IN {self.format_input()}], encode({literal}))"
        return f"(CASE {is_candidate} WHEN true THEN {is_exact} WHEN false THEN false END)"

    @override
    def format_postgres(self, part: Part) -> str:
        return f'({self.format_input()}::text[] COLLATE "C" @> ARRAY[{format_postgres_text(str(part))}])'

    @property
    def _has_integers(self) -> bool:
        return Column("", self.inputs[0].sql_type.rpartition("[")[0]).is_integer

    @override
    def get_type(self, part: Part) -> str:
        return "BOOLEAN"

    @override
    def compute_arrays(self, arrays: Sequence[pa.Array], parts: Sequence[Part]) -> list[pa.Array]:
        lists = arrays[0]
        offsets, indices = encode_lists(lists, _create_vocabulary(tuple(parts)))
        is_contained = np.zeros((len(parts), len(lists)), bool)
        is_contained[indices, np.arange(len(lists)).repeat(np.diff(offsets))] = True
        bitmaps = np.packbits(is_contained, axis=1, bitorder="little")
        validity = lists.is_valid().buffers()[1] if lists.null_count else None
        return [pa.Array.from_buffers(pa.bool_(), len(lists), [validity, pa.py_buffer(bits)]) for bits in bitmaps]


@dataclass(frozen=True)
class JoinedList(Transform):
    """A list as one text. Training stores it as a category until the frequent elements are known; no model has it."""

    is_projection = True

    @classmethod
    @override
    def derive_features(cls, column: Column, time_zone: str) -> list[Feature]:
        return [cls((column,)).create_feature()] if _LIST_TYPE.fullmatch(column.sql_type) else []

    @override
    def format_name(self, part: Part) -> str:
        separator = f"chr({ord(_SEPARATOR)})"
        piece = f"if(NOT contains(e::VARCHAR, {separator}), e::VARCHAR, chr({ord(_NULL_MARKER)})) || {separator}"
        return f"array_to_string([{piece} FOR e IN {self.format_input()}], '')"

    @override
    def get_type(self, part: Part) -> str:
        return "VARCHAR"

    @override
    def compute_arrays(self, arrays: Sequence[pa.Array], parts: Sequence[Part]) -> list[pa.Array]:
        """Each element ends with the separator, which tells an empty list from a list of an empty text."""
        lists = arrays[0]
        elements, offsets = flatten_lists(lists)
        is_splittable = pc.invert(pc.match_substring(elements, _SEPARATOR))
        elements = pc.if_else(is_splittable, elements, None).fill_null(_NULL_MARKER)
        pieces = pc.binary_join_element_wise(elements, *pa.array(["", _SEPARATOR], elements.type)).cast(pa.string())
        return [pc.binary_join(pa.ListArray.from_arrays(offsets, pieces, mask=lists.is_null()), "")]

    @staticmethod
    def split_texts(texts: pa.Array) -> pa.Array:
        """Return the lists that `compute_arrays` joined. They keep their lengths, which are a feature."""
        pieces = pc.split_pattern(texts.fill_null(""), _SEPARATOR)
        elements, offsets = flatten_lists(pieces)
        is_element = np.ones(len(elements), bool)
        is_element[offsets[1:] - 1] = False  # the empty piece after the last separator
        offsets -= np.arange(len(offsets))
        elements = elements.filter(is_element)
        elements = pc.if_else(pc.equal(elements, _NULL_MARKER), None, elements)
        return pa.LargeListArray.from_arrays(offsets, elements, mask=texts.is_null())


def find_searched_column(column: Column) -> Column | None:
    """Return the text or list in which `column` tests for a word or an element, or None if it is no such test."""
    if not (isinstance(column, Feature) and isinstance(column.transform, ListElements)):
        return None
    lists = column.transform.inputs[0]
    return lists.transform.inputs[0] if isinstance(lists, Feature) and isinstance(lists.transform, Words) else lists


def flatten_lists(lists: pa.Array) -> tuple[pa.Array, Array]:
    """Return the elements as large strings, and the int64 (list_count + 1,) offsets of the lists among them."""
    offsets = np.zeros(len(lists) + 1, np.int64)
    np.cumsum(pc.list_value_length(lists).fill_null(0), out=offsets[1:])
    return pc.list_flatten(lists).cast(pa.large_string()), offsets


def encode_lists(lists: pa.Array, vocabulary: Vocabulary) -> EncodedLists:
    elements, offsets = flatten_lists(lists)
    indices = vocabulary.find_indices(elements)
    count = _remove_repeated_indices(offsets, indices, np.full(len(vocabulary), -1))
    return EncodedLists(offsets, indices[:count])


@functools.lru_cache(maxsize=256)
def _create_vocabulary(elements: tuple[Part, ...]) -> Vocabulary:
    return Vocabulary(pa.array(map(str, elements), pa.large_string()))


@jit_kernel
def _remove_repeated_indices(offsets: Array, indices: Array, last_list_by_index: Array) -> int:
    """Compact the lists in place, without repeated and negative indices. Return the number that remain."""
    count = 0
    start = 0
    for list_index in range(len(offsets) - 1):
        stop = offsets[list_index + 1]
        for position in range(start, stop):
            index = indices[position]
            if index >= 0 and last_list_by_index[index] != list_index:
                last_list_by_index[index] = list_index
                indices[count] = index
                count += 1
        offsets[list_index + 1] = count
        start = stop
    return count
