"""The row count and the mean target of a key, or of a pair of keys (Micci-Barreca, 2001)."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, override

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_types import Column
from duckdb_tree.features.base import LearnedTransform, Lookup, Part
from duckdb_tree.features.vocabulary import UNKNOWN, Vocabulary
from duckdb_tree.runtime.jit import Array

COUNT = "count"  # the part that is the row count; the others are indices of scores


@dataclass(frozen=True, eq=False)
class KeyStatistics(LearnedTransform):
    """A score is the key's mean target less the overall mean, shrunk towards 0. An unknown key has 0 for each part."""

    keys: tuple[pa.Array, ...]  # for each input: (entry_count,)
    row_counts: Array  # int64 (entry_count,)
    scores: Array  # float64 (score_count, entry_count)

    max_input_count = 2
    lookup_field_names = ("keys", "row_counts", "scores")

    @override
    def format_name(self, part: Part) -> str:
        arguments = [self.format_input(index) for index in range(len(self.inputs))]
        if part == COUNT:
            return f"key_count({', '.join(arguments)})"
        return self.format_score_name("key_score", arguments, int(part))

    @override
    def get_type(self, part: Part) -> str:
        return "BIGINT" if part == COUNT else "DOUBLE"

    @override
    def compute_arrays(self, arrays: Sequence[pa.Array], parts: Sequence[Part]) -> list[pa.Array]:
        vocabularies, entry_ids = self._index
        codes = [vocabulary.find_indices(array) for vocabulary, array in zip(vocabularies, arrays, strict=True)]
        entries = entry_ids.find_indices(pa.array(combine_codes(codes)))
        tables = [self.row_counts if part == COUNT else self.scores[int(part)] for part in parts]
        return [pa.array(np.where(entries == UNKNOWN, 0, table[entries])) for table in tables]

    @override
    def export_lookup(self) -> Lookup:
        return Lookup(tuple(map(_format_keys, self.keys)), self.row_counts, self.scores)

    @classmethod
    @override
    def import_lookup(cls, lookup: Lookup, inputs: tuple[Column, ...]) -> dict[str, Any]:
        keys = tuple(texts.cast(get_key_type(column)) for texts, column in zip(lookup.keys, inputs, strict=True))
        entry_ids = combine_codes([values.dictionary_encode().indices.to_numpy() for values in keys])
        if len(pa.array(entry_ids).unique()) < len(entry_ids):
            raise ValueError("the keys are not distinct")
        for values in keys:
            if pa.types.is_floating(values.type) and not _format_keys(values).cast(values.type).equals(values):
                raise ValueError("the keys are not integers")
        return {"keys": keys, "row_counts": lookup.row_counts, "scores": lookup.scores}

    @functools.cached_property
    def _index(self) -> tuple[list[Vocabulary], Vocabulary]:
        encoded = [keys.dictionary_encode() for keys in self.keys]
        entry_ids = combine_codes([keys.indices.to_numpy() for keys in encoded])
        return [Vocabulary(keys.dictionary) for keys in encoded], Vocabulary(pa.array(entry_ids))


def get_key_type(column: Column) -> pa.DataType:
    """An integer key is compared as a DOUBLE, like every number."""
    return pa.float64() if column.is_integer else pa.string()


def _format_keys(keys: pa.Array) -> pa.Array:
    """An integer key has all its digits, and no exponent."""
    return (keys.cast(pa.decimal256(40)) if pa.types.is_floating(keys.type) else keys).cast(pa.string())


def combine_codes(codes: Sequence[Array]) -> Array:
    """Return an int64 id for each row of one or two int32 arrays of codes. It is negative if a code is UNKNOWN."""
    if len(codes) == 1:
        return codes[0].astype(np.int64)
    return codes[0].astype(np.int64) << 32 | codes[1]
