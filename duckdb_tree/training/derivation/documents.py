"""Document columns, which are texts of several words and lists, and their frequent elements."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.column_types import Column
from duckdb_tree.data.column_views import Field
from duckdb_tree.data.dictionary import CategoryDictionary
from duckdb_tree.features.base import Feature
from duckdb_tree.features.lists import JoinedList, encode_lists, flatten_lists
from duckdb_tree.features.vocabulary import UNKNOWN, Vocabulary
from duckdb_tree.features.words import UNSPACED_CHARACTER, Words
from duckdb_tree.limits import MAX_ELEMENT_BYTES, MAX_LOOKUP_ELEMENTS, MIN_ELEMENT_ROWS
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array

MAX_PLAIN_CATEGORIES = 20  # text with so few distinct values is a category, however many words it has
_MIN_SPACED_FRACTION = 0.25  # of the distinct values, that must have several words
_SEVERAL_WORDS = rf"[\pL\pM\pN][\s\pZ,;|/]+.*[\pL\pN]|{UNSPACED_CHARACTER}{{3}}"
_BATCH_BYTES = 8 << 20


@dataclass(frozen=True)
class DocumentColumn:
    stored_column: Column  # the text, or the joined list, as the column store has it
    list_column: Column  # its words, or the list
    elements: pa.Array  # string: those that a model may store, by descending row count
    row_counts: Array  # int64 (element_count,)

    def split_texts(self, texts: pa.Array) -> pa.Array:
        """Return the values of `list_column` for values of `stored_column`."""
        return _split_texts(self.list_column, texts)

    def iter_lists(self, texts: pa.Array) -> Iterator[tuple[slice, pa.Array]]:
        """As `split_texts`, in batches of bounded size."""
        for batch in _divide_into_batches(texts):
            yield batch, self.split_texts(texts[batch])

    def find_storable_texts(self, texts: pa.Array, row_counts: Array) -> Array:
        """Return bool (len(texts),): whether a text repeats, and has only words that a model may store."""
        is_storable = row_counts >= MIN_ELEMENT_ROWS
        candidates = np.flatnonzero((row_counts > 1) & ~is_storable)
        for batch, lists in self.iter_lists(texts.take(candidates)):
            words, offsets = flatten_lists(lists)
            rare_counts = np.append(0, (self.vocabulary.find_indices(words) == UNKNOWN).cumsum())
            is_storable[candidates[batch]] = np.diff(rare_counts[offsets]) == 0
        return is_storable

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.elements)


def is_joined_list(column: Column) -> bool:
    return isinstance(column, Feature) and isinstance(column.transform, JoinedList)


def has_several_words(column: Column, texts: pa.Array) -> bool:
    """`texts` are the column's distinct values."""
    if column.sql_type != "VARCHAR" or len(texts) <= MAX_PLAIN_CATEGORIES:
        return False
    return pc.match_substring_regex(texts, _SEVERAL_WORDS).true_count >= _MIN_SPACED_FRACTION * len(texts)


def find_document_column(
    column: Column, texts: pa.Array, row_counts: Array, context: ExecutionContext
) -> DocumentColumn | None:
    """Return None unless the categorical `column`, with these distinct values, holds documents."""
    if isinstance(column, Feature) and is_joined_list(column):
        list_column = column.transform.inputs[0]
    elif has_several_words(column, texts):
        splits_unspaced = pc.match_substring_regex(texts, UNSPACED_CHARACTER).true_count > len(texts) / 20
        list_column = Words((column,), splits_unspaced).create_feature()
    else:
        return None
    elements, element_counts = _count_elements(list_column, texts, row_counts, context)
    is_kept = (element_counts >= MIN_ELEMENT_ROWS) & (pc.binary_length(elements).to_numpy() <= MAX_ELEMENT_BYTES)
    table = pa.table({"element": elements, "row_count": element_counts}).filter(is_kept)
    table = table.sort_by([("row_count", "descending"), ("element", "ascending")]).slice(0, MAX_LOOKUP_ELEMENTS)
    return DocumentColumn(column, list_column, table["element"].combine_chunks(), table["row_count"].to_numpy())


def _split_texts(list_column: Column, texts: pa.Array) -> pa.Array:
    if isinstance(list_column, Feature) and isinstance(list_column.transform, Words):
        return list_column.transform.compute_arrays([texts], [list_column.part])[0]
    return JoinedList.split_texts(texts)


def _divide_into_batches(texts: pa.Array) -> list[slice]:
    batch_indices = pc.binary_length(texts).fill_null(0).to_numpy().cumsum() // _BATCH_BYTES
    starts = np.flatnonzero(np.diff(batch_indices, prepend=-1)).tolist()
    return [slice(*bounds) for bounds in pairwise([*starts, len(texts)])]


def _count_elements(
    list_column: Column, texts: pa.Array, row_counts: Array, context: ExecutionContext
) -> tuple[pa.Array, Array]:
    """Return the distinct elements, and the number of rows that contain each. Both can spill."""
    dictionary = CategoryDictionary(1, context.allocate_array)
    totals = np.zeros(0, np.int64)
    for batch in _divide_into_batches(texts):
        context.raise_if_cancelled()
        lists = _split_texts(list_column, texts[batch])
        batch_elements = flatten_lists(lists)[0].unique().drop_null()
        offsets, indices = encode_lists(lists, Vocabulary(batch_elements))
        counts = np.bincount(indices, row_counts[batch].repeat(np.diff(offsets)), len(batch_elements))
        total_indices = dictionary.encode_array(0, batch_elements).astype(np.int64)
        if dictionary.category_counts[0] > len(totals):
            grown = context.allocate_array(2 * dictionary.category_counts.item(0), np.int64)
            grown[: len(totals)] = totals
            grown[len(totals) :] = 0
            totals = grown
        totals[total_indices] += counts.astype(np.int64)
    elements = dictionary.get_categories(0, Field.from_arrow("", pa.string()))
    return elements, totals[: len(elements)]
