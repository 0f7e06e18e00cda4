"""`sort_rows` for many columns at once, which saves short ones its fixed cost."""

from duckdb_tree.runtime.jit import Array, jit_kernel
from duckdb_tree.runtime.sorting import assign_ranks, pack_keys


def sort_columns(values: Array, keys: Array) -> None:
    """Fill int64 (column_count, row_count) `keys` for float64 `values` of that shape."""
    index_bits = values.shape[1].bit_length()
    _pack_columns(values, index_bits, keys)
    keys.sort()
    _rank_columns(values, index_bits, keys)


@jit_kernel
def _pack_columns(values: Array, index_bits: int, keys: Array) -> None:
    for column in range(len(values)):
        pack_keys(values[column], index_bits, keys[column])


@jit_kernel
def _rank_columns(values: Array, index_bits: int, keys: Array) -> None:
    for column in range(len(values)):
        assign_ranks(values[column], index_bits, keys[column])
