"""SLIQ (Mehta, Agrawal and Rissanen, 1996): the lists stay sorted, and a class list in memory maps rows to nodes."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.model.tree import LEAF
from duckdb_tree.runtime.intrinsics import allocate_stack, get_address, prefetch_address, view_array
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel, to_int64, to_uint64
from duckdb_tree.runtime.sorting import ROW_INDEX_MASK
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.growth.grower import NodeBatch
from duckdb_tree.training.growth.histogram_splitter import HistogramSplitter
from duckdb_tree.training.growth.presorted_splitter import (
    AttributeList,
    AttributeListScratch,
    Bounds,
    ListSearch,
    PresortedSplitter,
    search_list,
)
from duckdb_tree.training.splitting.types import SplitBatch

_INACTIVE = 0  # the node id of a row that is in no splittable node; node i of a batch has the id i + 1
_TILE_ENTRIES = 1024
_TILE_BYTES = 8 * _TILE_ENTRIES


class _ClassList(NamedTuple):
    """The arrays that are accessed at random, by row index."""

    codes: Array  # uint32 or uint64: the node id above the label, so that one lookup gives both
    label_bits: int
    quantized_values: Array


def get_class_list_bytes(dataset: BinnedDataset) -> int:
    return _choose_code_format(dataset)[0].itemsize * dataset.row_count + dataset.row_statistics.quantized_values.nbytes


def _choose_code_format(dataset: BinnedDataset) -> tuple[np.dtype, int]:
    """Return the dtype of `_ClassList.codes`, and `label_bits`."""
    assert dataset.target
    label_bits = (dataset.target.target_count - 1).bit_length()
    return np.dtype(np.uint32 if dataset.row_count.bit_length() + label_bits <= 32 else np.uint64), label_bits


class SliqSplitter(PresortedSplitter):
    def __init__(self, histogram_splitter: HistogramSplitter, sort_keys: Array) -> None:
        super().__init__(histogram_splitter, sort_keys)
        self._list_length = self._dataset.row_count
        dtype, label_bits = _choose_code_format(self._dataset)
        codes = self._context.allocate_array(self._list_length, dtype, random_access=True)
        codes[:] = self._dataset.row_statistics.labels[: self._list_length]  # with the node id _INACTIVE
        self._class_list = _ClassList(codes, label_bits, self._dataset.row_statistics.quantized_values)

    def find_splits(self, batch: NodeBatch, splits: SplitBatch) -> None:
        is_splittable = batch.nodes["is_splittable"]
        row_counts = batch.nodes["row_count"]
        node_ids = np.where(is_splittable, np.arange(1, len(batch.nodes) + 1), _INACTIVE)
        self._assign_rows(batch, node_ids, row_counts > 0)
        active_row_count = int(row_counts @ is_splittable)
        # Dropping the inactive entries keeps a deep branch from costing a pass over every row.
        compact = 4 * active_row_count <= 3 * self._list_length

        def search_range(lists: slice, search: ListSearch, scratch: AttributeListScratch, bounds: Bounds) -> None:
            keys = self._sort_keys[lists]
            cursors = np.empty(len(batch.nodes) + 1, np.uint64)
            _search_lists(keys, self._list_length, compact, self._class_list, cursors, search, scratch, bounds)

        self._search_features(batch, splits, search_range)
        if compact:
            self._list_length = active_row_count

    def apply_splits(self, batch: NodeBatch, splits: SplitBatch) -> None:
        is_new_leaf = (splits.best_splits["kind"] == LEAF) & (batch.nodes["is_splittable"] > 0)
        if is_new_leaf.any():
            self._assign_rows(batch, np.full(len(is_new_leaf), _INACTIVE), is_new_leaf)
        self._histogram_splitter.apply_splits(batch, splits)

    def _assign_rows(self, batch: NodeBatch, node_ids: Array, node_mask: Array) -> None:
        partition = self._histogram_splitter.get_partition(batch.depth)
        _write_node_ids(batch.nodes, node_ids, node_mask, partition, self._class_list)


@jit_kernel
def _write_node_ids(nodes: Array, node_ids: Array, node_mask: Array, partition: Array, class_list: _ClassList) -> None:
    codes = class_list.codes
    label_mask = (1 << class_list.label_bits) - 1
    for index in range(len(nodes)):
        if not node_mask[index]:
            continue
        node = nodes[index]
        high_bits = node_ids[index] << class_list.label_bits
        for row in partition[node.start : node.start + node.row_count]:
            codes[row] = high_bits | (to_int64(codes[row]) & label_mask)


@jit_kernel
def _search_lists(
    keys: Array,
    length: int,
    compact: bool,
    class_list: _ClassList,
    cursors: Array,
    search: ListSearch,
    scratch: AttributeListScratch,
    bounds: Bounds,
) -> None:
    for list_index in range(len(keys)):
        cursors[_INACTIVE] = len(scratch.entries.keys) - 1
        for node in range(len(search.nodes)):
            cursors[node + 1] = search.nodes[node].start
        _scatter_entries(keys[list_index, :length], compact, class_list, cursors, scratch.entries)
        search_list(scratch.entries, list_index, search, scratch, bounds)


@jit_inline
def _scatter_entries(keys: Array, compact: bool, class_list: _ClassList, cursors: Array, out: AttributeList) -> None:
    """Copy each entry to its node's cursor. All inactive entries overwrite the extra last entry.

    Each step has its own loop over a tile, so that no lookup waits for the address of an earlier store. Cursors
    advance by a comparison's result, since a branch on a node id would be mispredicted.
    """
    label_bits = class_list.label_bits
    label_mask = (1 << label_bits) - 1
    quantized_values = class_list.quantized_values
    active_count = to_uint64(0)
    codes = view_array(np.int64, allocate_stack(_TILE_BYTES), _TILE_ENTRIES)
    targets = view_array(np.uint64, allocate_stack(_TILE_BYTES), _TILE_ENTRIES)
    for start in range(0, len(keys), _TILE_ENTRIES):
        tile = keys[start : start + _TILE_ENTRIES]
        for index in range(len(tile)):
            codes[index] = class_list.codes[to_uint64(tile[index] & ROW_INDEX_MASK)]
        for index in range(len(tile)):
            node_id = to_uint64(codes[index] >> label_bits)
            cursor = cursors[node_id]
            targets[index] = cursor
            cursors[node_id] = cursor + to_uint64(node_id != _INACTIVE)
            prefetch_address(get_address(out.keys) + 8 * to_int64(cursor) + 64)
        for index in range(len(tile)):
            target = targets[index]
            out.keys[target] = tile[index]
            out.labels[target] = codes[index] & label_mask
        for column in range(quantized_values.shape[1]):
            for index in range(len(tile)):
                row = to_uint64(tile[index] & ROW_INDEX_MASK)
                out.quantized_values[targets[index], column] = quantized_values[row, column]
        if compact:
            for index in range(len(tile)):
                keys[active_count] = tile[index]
                active_count += to_uint64(codes[index] >> label_bits != _INACTIVE)
