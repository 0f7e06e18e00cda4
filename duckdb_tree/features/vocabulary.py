"""A fixed set of values in which chunks look theirs up. Arrow's `index_in` would hash the set again for each chunk."""

import numpy as np
import pyarrow as pa

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.data.column_views import create_column_views
from duckdb_tree.data.dictionary import CategoryDictionary, HashTable, read_column
from duckdb_tree.runtime.jit import FALSE, Array, jit_kernel, to_int64

UNKNOWN = -1


class Vocabulary:
    """`values` are distinct strings, doubles or int64, without NULL. It is thread-safe."""

    def __init__(self, values: pa.Array) -> None:
        self.values = values
        self._dictionary = CategoryDictionary(1)
        self._dictionary.encode_array(0, values)

    def __len__(self) -> int:
        return len(self.values)

    def __reduce__(self) -> tuple[type, tuple[pa.Array]]:
        return Vocabulary, (self.values,)

    def find_indices(self, values: pa.Array) -> Array:
        """Return int32 (len(values),), with UNKNOWN for NULL and for any other value."""
        chunk = ArrowChunk.from_column(values.cast(self.values.type, safe=False))
        views = create_column_views(chunk.get_fields(), [0], [True])
        chunk.bind_column_views(views)
        indices = np.empty(len(values), np.int32)
        _find_indices(views, self._dictionary.hash_table, np.empty(min(len(values), 2048) or 1), indices)
        return indices


@jit_kernel
def _find_indices(views: Array, table: HashTable, scratch: Array, out: Array) -> None:
    for start in range(0, len(out), len(scratch)):
        tile = scratch[: min(len(scratch), len(out) - start)]
        read_column(views[0], to_int64(0), start, table, FALSE, tile)
        for row in range(len(tile)):
            out[start + row] = int(tile[row]) if tile[row] >= 0 else UNKNOWN
