"""The lookup of each row's group in a ModelSet."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from duckdb_tree.data.casts import parse_values
from duckdb_tree.data.column_binding import ColumnBinding
from duckdb_tree.data.column_matching import find_column_indices
from duckdb_tree.data.column_views import Chunk, Field
from duckdb_tree.data.dictionary import CategoryDictionary, HashTable, read_column
from duckdb_tree.model.model_set import ModelSet
from duckdb_tree.runtime.jit import FALSE, Array, jit_inline, jit_kernel, to_int64

NO_GROUP = -1


class KeyLookup(NamedTuple):
    dictionary: HashTable
    groups: Array  # int64 (2 + category_count,): the group of a missing key, of an unknown one, and of each category


class GroupRouter:
    """Finds the groups of the rows of chunks that have the given `fields`. It is thread-safe."""

    def __init__(self, model_set: ModelSet, fields: list[Field]) -> None:
        column = model_set.key_column
        # The rows for a single group need not have the column. A field of the null type is never read.
        is_implied = len(model_set.keys) == 1 and find_column_indices([column.name], fields)[0] is None
        self.fields = [*fields, Field(column.name, pa.null())] if is_implied else fields
        self._binding = ColumnBinding([column], self.fields, "the row", model_set.session_time_zone)
        texts = model_set.key_texts
        dictionary = CategoryDictionary(1)
        field = self._binding.fields[0]
        groups = np.full(2 + len(texts), NO_GROUP)
        if is_implied:
            groups[0] = 0
        elif model_set.keys[-1] is None:
            groups[0] = len(texts)
        if texts and not field.is_null_type:
            ids = dictionary.encode_array(0, parse_values(pa.array(texts, pa.string()), column, field.arrow_type))
            groups[2 + ids[~np.isnan(ids)].astype(np.int64)] = (~np.isnan(ids)).nonzero()[0]
        self.lookup = KeyLookup(dictionary.hash_table, groups)

    def find_groups(self, chunk: Chunk) -> Array:
        """Return int64 (row_count,) indices into the model's `keys`, or NO_GROUP."""
        self._binding.check_chunk(chunk)
        views = self._binding.column_views.copy()
        chunk.bind_column_views(views)
        groups = np.empty(len(chunk), np.int64)
        _find_groups(views, self.lookup, np.empty(len(chunk)), groups)
        return groups


@jit_inline
def read_groups(column_views: Array, start: int, lookup: KeyLookup, scratch: Array, out: Array) -> None:
    """The key is the last of `column_views`. `scratch` is float64, and has the length of `out`."""
    read_column(column_views[-1], to_int64(0), start, lookup.dictionary, FALSE, scratch)
    for row in range(len(out)):
        out[row] = lookup.groups[0 if np.isnan(scratch[row]) else 2 + int(scratch[row])]


@jit_kernel
def _find_groups(column_views: Array, lookup: KeyLookup, scratch: Array, out: Array) -> None:
    read_groups(column_views, to_int64(0), lookup, scratch, out)
