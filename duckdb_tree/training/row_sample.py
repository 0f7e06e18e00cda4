"""A sample of a source's rows, in bounded memory, that depends on neither row order nor thread count.

It keeps the distinct rows that have the smallest hashes, and counts their copies (a bottom-k sample). That alone would
usually miss a row that makes up much of the table, so a count-min sketch (Cormode and Muthukrishnan, 2005) finds those.
"""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from duckdb_tree.data.column_store import MAX_SEGMENT_ROWS
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.column_views import FLOATING, STRING, UNSUPPORTED, Field, create_column_views
from duckdb_tree.data.keys import KEY_BUFFER_SIZE, MAX_INLINE_STRING_LENGTH, locate_key
from duckdb_tree.data.numbers import load_bit, read_numbers
from duckdb_tree.runtime.hashing import combine_hash, combine_hash_float
from duckdb_tree.runtime.intrinsics import allocate_stack, load_element
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_kernel, to_int64

_SKETCH_DEPTH = 4
_SKETCH_BITS = 16
_FREQUENT_FRACTION = 1 / 1024  # far above the sketch's error, which is about 2 ** -_SKETCH_BITS of the rows
_MAX_SAMPLED_FRACTION = 1 / 256  # of the weight, for a row that only its hash selected
_NO_CUTOFF = np.iinfo(np.int64).max
_FNV_PRIME = 0x100000001B3


class _Part(NamedTuple):
    chunk: Any  # a copy of some rows of one chunk
    hashes: Array  # int64 (row_count,)
    copy_counts: Array  # int64 (row_count,): the source rows that each stands for


class RowSample:
    """Accepts a source's chunks in any order, and from any number of threads at once."""

    def __init__(self, columns: Sequence[Column], capacity: int, seed: int) -> None:
        self.source_row_count = 0
        self._columns = columns
        self._capacity = capacity
        self._seed = seed
        self._fields: list[Field] = []
        self._parts: list[_Part] = []
        self._stored_row_count = 0
        self._cutoff = _NO_CUTOFF  # the largest hash of the bottom-k sample
        self._sketch = np.zeros((_SKETCH_DEPTH, 1 << _SKETCH_BITS), np.int64)
        self._lock = threading.Lock()

    def append_chunk(self, chunk: Any) -> None:
        hashes = self._compute_row_hashes(chunk)
        with self._lock:
            self.source_row_count += len(chunk)
            _add_to_sketch(hashes, self._sketch)
            rows = self._find_candidates(hashes).nonzero()[0]
            if len(rows):
                self._parts.append(_Part(chunk.take_rows(rows), hashes[rows], np.ones(len(rows), np.int64)))
                self._stored_row_count += len(rows)
            if self._stored_row_count > 2 * self._capacity:
                self._compact_parts()

    def iter_chunks(self) -> Iterator[Any]:
        """Yield at most `capacity` rows, with copies in proportion to the source's. Call it after the last chunk."""
        if self.source_row_count <= self._capacity:
            yield from (part.chunk for part in self._parts)
            return
        self._compact_parts()
        hashes = np.concatenate([part.hashes for part in self._parts])
        copy_counts = np.concatenate([part.copy_counts for part in self._parts])
        order = hashes.argsort()
        sampled_counts = np.empty_like(copy_counts)
        sampled_counts[order] = self._allocate_copies(hashes[order], copy_counts[order])
        for part, counts in zip(self._parts, self._split_by_part(sampled_counts), strict=True):
            rows = np.arange(len(counts)).repeat(counts)
            for start in range(0, len(rows), MAX_SEGMENT_ROWS):
                yield part.chunk.take_rows(rows[start : start + MAX_SEGMENT_ROWS])

    def _create_views(self, fields: list[Field]) -> None:
        index_by_name = {field.name: index for index, field in enumerate(fields)}
        indices = [index_by_name[column.name] for column in self._columns]
        self._views = create_column_views(fields, indices, [column.is_categorical for column in self._columns])
        self._fields = fields  # the views point into their ENUM labels

    def _compute_row_hashes(self, chunk: Any) -> Array:
        with self._lock:
            if not self._fields:
                self._create_views(chunk.get_fields())
        views = self._views.copy()
        chunk.bind_column_views(views)
        hashes = np.full(len(chunk), self._seed, np.int64)
        _hash_rows(views, np.empty(len(chunk)), hashes)
        return hashes

    def _estimate_counts(self, hashes: Array) -> Array:
        counts = np.empty(len(hashes), np.int64)
        _read_sketch(hashes, self._sketch, counts)
        return counts

    def _find_candidates(self, hashes: Array) -> Array:
        """Return a bool mask. A row that is frequent in the end passes from its last copy on, in any row order."""
        may_be_frequent = self._estimate_counts(hashes) >= self.source_row_count * _FREQUENT_FRACTION / 2
        return (hashes <= self._cutoff) | may_be_frequent

    def _compact_parts(self) -> None:
        """Merge the copies of each row, lower the cutoff, and release the rows that are no longer candidates."""
        hashes = np.concatenate([part.hashes for part in self._parts])
        distinct_hashes, first_rows, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        if len(distinct_hashes) > self._capacity:
            self._cutoff = distinct_hashes[self._capacity - 1]
        copy_counts = np.zeros(len(hashes), np.int64)
        np.add.at(copy_counts, first_rows[inverse], np.concatenate([part.copy_counts for part in self._parts]))
        copy_counts[~self._find_candidates(hashes)] = 0
        parts = []
        for part, counts in zip(self._parts, self._split_by_part(copy_counts), strict=True):
            rows = counts.nonzero()[0]
            if len(rows):
                chunk = part.chunk if len(rows) == len(counts) else part.chunk.take_rows(rows)
                parts.append(_Part(chunk, part.hashes[rows], counts[rows]))
        self._parts = parts
        self._stored_row_count = int(np.count_nonzero(copy_counts))

    def _split_by_part(self, values: Array) -> list[Array]:
        return np.split(values, np.cumsum([len(part.hashes) for part in self._parts[:-1]], dtype=np.int64))

    def _allocate_copies(self, hashes: Array, copy_counts: Array) -> Array:
        """Return how often the sample has each distinct row, by systematic sampling in the order of `hashes`."""
        weights = copy_counts
        if self._cutoff != _NO_CUTOFF:
            estimates = self._estimate_counts(hashes)
            is_frequent = estimates >= self.source_row_count * _FREQUENT_FRACTION
            sampled_counts = np.where((hashes <= self._cutoff) & ~is_frequent, copy_counts, 0)
            weights = np.minimum(sampled_counts, sampled_counts.sum() * _MAX_SAMPLED_FRACTION)
            other_row_count = max(self.source_row_count - estimates[is_frequent].sum(), sampled_counts.sum())
            weights = np.where(is_frequent, estimates, weights * (other_row_count / weights.sum()))
            copy_counts = np.where(is_frequent, estimates, sampled_counts)
        cumulative_weights = weights.cumsum()
        stops = np.rint(cumulative_weights * (self._capacity / cumulative_weights[-1])).astype(np.int64)
        return np.minimum(np.diff(stops, prepend=0), copy_counts)  # a unique identifier must stay unique


@jit_kernel
def _hash_rows(views: Array, scratch: Array, hashes: Array) -> None:
    """Combine each column's values into `hashes`. DuckDB's vectors and Arrow's arrays give the same hashes."""
    buffer_address = allocate_stack(KEY_BUFFER_SIZE)
    for view in views:
        has_keys = view.is_categorical and view.storage != FLOATING and view.storage != UNSUPPORTED
        if not has_keys:
            read_numbers(view, to_int64(0), scratch)
        for row in range(len(hashes)):
            index = view.row_offset + row
            if view.validity_address and not load_bit(view.validity_address, index):
                hashes[row] = combine_hash(hashes[row], -2)  # not the hash of NaN
            elif has_keys:
                hashes[row] = combine_hash(hashes[row], _hash_key(view, index, buffer_address))
            else:
                hashes[row] = combine_hash_float(hashes[row], scratch[row])


@jit_inline
def _hash_key(view: Record, index: int, buffer_address: int) -> int:
    address, length, _ = locate_key(view, index, buffer_address)
    if view.storage == STRING and length <= MAX_INLINE_STRING_LENGTH:
        address = view.values_address + 16 * index + 4
    key_hash = combine_hash(length, 0)
    for offset in range(length):
        key_hash = (key_hash ^ to_int64(load_element(np.uint8, address, offset))) * _FNV_PRIME
    return key_hash


@jit_inline
def _find_counter(row_hash: int, level: int) -> int:
    """The hash is mixed again, because the sampled rows share its high bits."""
    return (combine_hash(row_hash, 0) >> (level * _SKETCH_BITS)) & ((1 << _SKETCH_BITS) - 1)


@jit_kernel
def _add_to_sketch(hashes: Array, sketch: Array) -> None:
    for row_hash in hashes:
        for level in range(_SKETCH_DEPTH):
            sketch[level, _find_counter(row_hash, level)] += 1


@jit_kernel
def _read_sketch(hashes: Array, sketch: Array, out: Array) -> None:
    for row in range(len(hashes)):
        out[row] = sketch[0, _find_counter(hashes[row], 0)]
        for level in range(1, _SKETCH_DEPTH):
            out[row] = min(out[row], sketch[level, _find_counter(hashes[row], level)])
