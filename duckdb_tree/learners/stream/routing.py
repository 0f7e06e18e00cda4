"""Grouping a block's rows by their leaf in a tree that is still growing."""

import numpy as np

from duckdb_tree.model.tree import CATEGORICAL
from duckdb_tree.runtime.intrinsics import allocate_stack, view_array
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel, to_int64, to_uint64

_TILE_ROW_COUNT = 128  # rows that are traversed together, so that their cache misses overlap
_TILE_BYTES = 4 * _TILE_ROW_COUNT


@jit_inline
def goes_right(nodes: Array, left_categories: Array, node_index: int, row: Array) -> bool:
    return value_goes_right(nodes, left_categories, node_index, row[nodes[node_index].feature])


@jit_inline
def value_goes_right(nodes: Array, left_categories: Array, node_index: int, value: float) -> bool:
    node = nodes[node_index]
    is_right = value > node.threshold
    if node.kind == CATEGORICAL and not np.isnan(value):
        word = left_categories[node_index, int(value) >> 6]
        is_right = (word >> (int(value) & 63)) & 1 == 0
    return is_right | (np.isnan(value) & (node.missing_goes_right != 0))


@jit_kernel
def route_rows(nodes: Array, left_categories: Array, rows: Array, leaves: Array) -> None:
    """Write each row's leaf index to the uint32 (row_count,) `leaves`."""
    active_rows = view_array(np.uint32, allocate_stack(_TILE_BYTES), _TILE_ROW_COUNT)
    for start in range(0, len(rows), _TILE_ROW_COUNT):
        tile = rows[start : start + _TILE_ROW_COUNT]
        row_nodes = leaves[start : start + _TILE_ROW_COUNT]
        for row in range(len(tile)):
            row_nodes[row] = 0
            active_rows[row] = row
        active_count = len(tile) if nodes[0].left_child else 0
        while active_count:
            next_count = to_uint64(0)
            for position in range(active_count):  # without branches, since the rows' sides are unpredictable
                row = active_rows[position]
                is_right = goes_right(nodes, left_categories, row_nodes[row], tile[row])
                child = nodes[row_nodes[row]].left_child + np.uint32(is_right)
                row_nodes[row] = child
                active_rows[next_count] = row
                next_count += to_uint64(nodes[child].left_child != 0)
            active_count = to_int64(next_count)
        for row in range(len(tile)):
            row_nodes[row] = nodes[row_nodes[row]].leaf


@jit_kernel
def group_by_leaf(leaves: Array, partition: Array, starts: Array, stops: Array) -> None:
    """Sort row indices into `partition` by a stable counting sort on `leaves`. `stops` must be zero on entry."""
    for leaf in leaves:
        stops[leaf] += 1
    offset = 0
    for leaf in range(len(starts)):
        row_count = stops[leaf]
        starts[leaf] = offset
        stops[leaf] = offset
        offset += row_count
    for row in range(len(leaves)):
        partition[to_uint64(stops[leaves[row]])] = row
        stops[leaves[row]] += 1
