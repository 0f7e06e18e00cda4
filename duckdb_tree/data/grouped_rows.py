"""A buffer that takes a source's rows in any order, and returns those of one group at a time."""

import threading
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_roles import ColumnRoles
from duckdb_tree.data.column_store import MAX_SEGMENT_ROWS, ColumnStore
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.column_views import FLOATING, Chunk, Field, create_column_views
from duckdb_tree.data.dictionary import CategoryDictionary, HashTable, read_column
from duckdb_tree.data.numbers import load_bit
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.intrinsics import float_to_bits, get_address, load_element, prefetch_address
from duckdb_tree.runtime.jit import TRUE, Array, jit_holding_gil, jit_kernel

# Both are NaN as doubles, but a model records which it has seen.
_NAN_BITS = 0x7FF8 << 48
_NULL_BITS = _NAN_BITS | 1
_BLOCK_BYTES = 32 << 20
_TILE_ROWS = 128  # a tile is transposed within the cache
_PREFETCH_DISTANCE = 16  # rows


class GroupedRowStore:
    """Rows of doubles, with categories as their indices in a dictionary. Appending is thread-safe.

    Group 0 has the rows whose key is missing, and group i + 1 those of the key's category i.
    """

    def __init__(self, roles: ColumnRoles, key_column: Column, context: ExecutionContext) -> None:
        self._columns = [*roles.columns, key_column]
        self._context = context
        self.dictionary = CategoryDictionary(len(self._columns), context.allocate_array)
        self._fields: list[Field] = []
        self._chunks: list[Array] = []  # int64 (row_count, column_count): the bits of doubles, with the group last
        self._free_rows = np.empty((0, len(self._columns)), np.int64)
        self._stored_size = 0
        self.has_nan = np.zeros(len(self._columns), np.bool_)  # for each column, apart from NULL
        self._lock = threading.Lock()

    @property
    def group_count(self) -> int:
        return 1 + self.dictionary.category_counts.item(-1)

    def append_chunk(self, chunk: Chunk) -> None:
        with self._lock:
            if not self._fields:
                self._create_views(chunk.get_fields())
            views = self._views.copy()
            chunk.bind_column_views(views)
            self.dictionary.reserve_capacity(views, len(chunk))
            if len(self._free_rows) < len(chunk):
                # Blocks grow geometrically so that they are few, since each may hold a spill file open.
                block_size = min(self._stored_size, max(_BLOCK_BYTES // 8, self._stored_size // 8))
                shape = max(len(chunk), block_size // len(self._columns)), len(self._columns)
                self._free_rows = self._context.allocate_array(shape, np.int64)
            rows = self._free_rows[: len(chunk)]
            self._free_rows = self._free_rows[len(chunk) :]
            self._chunks.append(rows)
            self._stored_size += rows.size
            arguments = views, self.dictionary.hash_table, np.empty(_TILE_ROWS), rows, self.has_nan
            _write_rows(True, *arguments)
        _write_rows(False, *arguments)  # numerical columns do not use the dictionary

    def get_categories(self, column_index: int) -> pa.Array:
        return self.dictionary.get_categories(column_index, self._fields[column_index])

    def get_keys(self) -> pa.Array:
        """Return the keys of the groups from 1 on."""
        return self.get_categories(len(self._columns) - 1)

    def get_values(self, column_index: int) -> list[Array]:
        """Return a numerical column as float64 views."""
        return [rows[:, column_index].view(np.float64) for rows in self._chunks]

    def index_groups(self) -> Array:
        """Call it after the last chunk. Return the int64 (group_count,) row counts."""
        row_counts = np.zeros(self.group_count, np.int64)
        for rows in self._chunks:
            _count_groups(rows, row_counts)
        self._offsets = np.concatenate([[0], row_counts.cumsum()])
        self._addresses = self._context.allocate_array(self._offsets.item(-1), np.int64)
        cursors = self._offsets.copy()
        for rows in self._chunks:
            _scatter_addresses(rows, cursors, self._addresses)
        columns = self._columns[:-1]
        self._double_fields = [Field.from_arrow(column.name, pa.float64()) for column in columns]
        indices = [index for index, column in enumerate(columns) if column.is_categorical and self._chunks]
        self._categories = {columns[index].name: self.get_categories(index) for index in indices}
        return row_counts

    def gather_values(self, groups: Sequence[int], column_indices: Sequence[int]) -> tuple[Array, Array]:
        """Return float64 (column_count, row_count) for these groups' rows, and whether each is NaN but not NULL."""
        addresses = self._get_addresses(groups)
        bits = np.empty((len(column_indices), len(addresses)), np.int64)
        _gather_rows(addresses, np.array(column_indices), bits)
        return bits.view(np.float64), bits == _NAN_BITS

    def read_groups(self, groups: Sequence[int], roles: ColumnRoles, context: ExecutionContext) -> ColumnStore:
        """Return a store of these groups' rows, one group after another. `roles` may omit some of the features."""
        store = _GroupColumnStore(roles, self._double_fields, context, self._categories)
        addresses = self._get_addresses(groups)
        for start in range(0, len(addresses), MAX_SEGMENT_ROWS):
            context.raise_if_cancelled()
            store.append_chunk(_GatheredChunk(addresses[start : start + MAX_SEGMENT_ROWS], self._double_fields))
        return store

    def _get_addresses(self, groups: Sequence[int]) -> Array:
        addresses = [self._addresses[self._offsets[group] : self._offsets[group + 1]] for group in groups]
        return addresses[0] if len(addresses) == 1 else np.concatenate(addresses)

    def _create_views(self, fields: list[Field]) -> None:
        field_by_name = {field.name: (index, field) for index, field in enumerate(fields)}
        indices = [field_by_name[column.name][0] for column in self._columns]
        for column, index in zip(self._columns, indices, strict=True):
            fields[index] = fields[index].resolve_sign(column)
        self._views = create_column_views(fields, indices, [column.is_categorical for column in self._columns])
        self._fields = [fields[index] for index in indices]


class _GatheredChunk:
    """Some stored rows, as columns of doubles."""

    def __init__(self, addresses: Array, fields: list[Field]) -> None:
        self._fields = fields
        self._values = np.empty((len(fields), len(addresses)), np.int64)
        _gather_rows(addresses, np.arange(len(fields)), self._values)
        self._validity = np.packbits(self._values != _NULL_BITS, axis=1, bitorder="little")

    def __len__(self) -> int:
        return self._values.shape[1]

    def get_fields(self) -> list[Field]:
        return self._fields

    def read_arrow_columns(self, field_indices: Sequence[int]) -> list[pa.Array]:
        return [pa.array(self._values[index].view(np.float64), from_pandas=True) for index in field_indices]

    def bind_column_views(self, column_views: Array) -> None:
        _bind_views(self._values, self._validity, column_views)


class _GroupColumnStore(ColumnStore):
    """Its categories are indices into those of all groups."""

    def __init__(
        self, roles: ColumnRoles, fields: Sequence[Field], context: ExecutionContext, categories: dict[str, pa.Array]
    ) -> None:
        super().__init__(roles, list(fields), context)
        self._all_categories = categories
        self._columns = roles.columns
        self._group_categories: dict[int, pa.Array] = {}

    def get_categories(self, column_index: int) -> pa.Array:
        """Call it after the last chunk."""
        if column_index not in self._group_categories:
            indices = super().get_categories(column_index).to_numpy().astype(np.int64)
            self._group_categories[column_index] = self._all_categories[self._columns[column_index].name].take(indices)
        return self._group_categories[column_index]


@jit_kernel
def _write_rows(
    is_categorical: bool, views: Array, table: HashTable, scratch: Array, out: Array, has_nan: Array
) -> None:
    for start in range(0, len(out), len(scratch)):
        rows = out[start : start + len(scratch)]
        values = scratch[: len(rows)]
        for column in range(len(views)):
            view = views[column]
            if view.is_categorical != is_categorical:
                continue
            read_column(view, column, start, table, TRUE, values)
            for row in range(len(rows)):
                if column == len(views) - 1:
                    rows[row, column] = 0 if np.isnan(values[row]) else 1 + int(values[row])
                elif not np.isnan(values[row]):
                    rows[row, column] = float_to_bits(values[row])
                elif view.validity_address and not load_bit(view.validity_address, view.row_offset + start + row):
                    rows[row, column] = _NULL_BITS
                elif view.storage == FLOATING:
                    rows[row, column] = _NAN_BITS
                    has_nan[column] = True
                else:
                    rows[row, column] = _NULL_BITS


@jit_kernel
def _count_groups(rows: Array, row_counts: Array) -> None:
    for row in range(len(rows)):
        row_counts[rows[row, -1]] += 1


@jit_kernel
def _scatter_addresses(rows: Array, cursors: Array, addresses: Array) -> None:
    for row in range(len(rows)):
        addresses[cursors[rows[row, -1]]] = get_address(rows[row])
        cursors[rows[row, -1]] += 1


@jit_kernel
def _gather_rows(addresses: Array, columns: Array, out: Array) -> None:
    for row in range(len(addresses)):
        later_address = addresses[min(row + _PREFETCH_DISTANCE, len(addresses) - 1)]
        for index in range(0, len(columns) + 7, 8):  # one in each cache line, if the columns are adjacent
            prefetch_address(later_address + 8 * columns[min(index, len(columns) - 1)])
        for index in range(len(columns)):
            out[index, row] = load_element(np.int64, addresses[row], columns[index])


@jit_holding_gil
def _bind_views(values: Array, validity: Array, column_views: Array) -> None:
    for view in column_views:
        view.values_address = get_address(values[view.field_index])
        view.validity_address = get_address(validity[view.field_index])
