"""Each node's row count and weight in each class, stored sparsely: most nodes lack most of many classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.runtime.arrays import concatenate_ranges
from duckdb_tree.runtime.jit import Array

_CELLS_PER_BLOCK = 1 << 20


@dataclass(frozen=True)
class ClassStatistics:
    """Compressed sparse rows, with an entry for each class that has weight in a node. Regression has no entries."""

    class_count: int
    offsets: Array  # int32 (node_count + 1,), from 0
    class_indices: Array  # uint16 (entry_count,), ascending in each node
    counts: Array  # int64 (entry_count,): unweighted
    weights: Array  # float64 (entry_count,)

    @classmethod
    def from_dense(cls, counts: Array, weights: Array) -> ClassStatistics:
        """Both are (node_count, class_count)."""
        is_stored = weights != 0
        nodes, class_indices = is_stored.nonzero()
        offsets = _accumulate_lengths(np.bincount(nodes, minlength=len(weights)))
        return cls(weights.shape[1], offsets, class_indices.astype(np.uint16), counts[is_stored], weights[is_stored])

    @classmethod
    def create_empty(cls, node_count: int) -> ClassStatistics:
        return cls.from_dense(np.empty((node_count, 0), np.int64), np.empty((node_count, 0)))

    @classmethod
    def concatenate_nodes(cls, parts: Sequence[ClassStatistics]) -> ClassStatistics:
        offsets = _accumulate_lengths(np.concatenate([np.diff(part.offsets) for part in parts]))
        entries = zip(*((part.class_indices, part.counts, part.weights) for part in parts), strict=True)
        return cls(parts[0].class_count, offsets, *map(np.concatenate, entries))

    def __getitem__(self, nodes: Any) -> ClassStatistics:
        """Select nodes by a slice, which gives a view, or by indices."""
        starts = self.offsets[:-1][nodes]
        stops = self.offsets[1:][nodes]
        is_view = isinstance(nodes, slice) and len(starts)
        entries: Any = slice(starts[0], stops[-1]) if is_view else concatenate_ranges(starts, stops - starts)
        arrays = (array[entries] for array in (self.class_indices, self.counts, self.weights))
        return ClassStatistics(self.class_count, _accumulate_lengths(stops - starts), *arrays)

    def to_dense(self, entry_values: Array) -> Array:
        """Spread an (entry_count,) array over (node_count, class_count)."""
        dense = np.zeros((len(self.offsets) - 1, self.class_count), entry_values.dtype)
        row_starts = np.arange(len(dense)) * self.class_count
        dense.ravel()[row_starts.repeat(np.diff(self.offsets)) + self.class_indices] = entry_values
        return dense

    def get_dense_counts(self, nodes: Any) -> Array:
        """Return int64 (len(nodes), class_count)."""
        selected = self[nodes]
        return selected.to_dense(selected.counts)

    def compute_frequencies(self) -> Array:
        """Return float64 (entry_count,): each entry's fraction of its node's weight."""
        if self.class_count < 8 or (self.weights == self.counts).all():
            sums = self.reduce_entries(np.add, self.weights)
        else:  # NumPy rounds longer sums by position, and the probabilities of a stored model must never change
            blocks = (self[block] for block in self.split_into_blocks())
            sums = np.concatenate([block.to_dense(block.weights).sum(axis=1) for block in blocks])
        return self.weights / sums.repeat(np.diff(self.offsets))

    def reduce_entries(self, function: np.ufunc, entry_values: Array) -> Array:
        """Reduce an (entry_count,) array to (node_count,). Every node of a classifier has an entry."""
        return function.reduceat(entry_values, self.offsets[:-1])

    def split_into_blocks(self) -> list[slice]:
        """Return ranges of nodes whose dense form is small."""
        step = max(_CELLS_PER_BLOCK // self.class_count, 1)
        return [slice(start, start + step) for start in range(0, len(self.offsets) - 1, step)]

    def to_maps(self, labels: pa.StringArray, include_zeros: bool) -> tuple[pa.MapArray, pa.MapArray]:
        """Return the counts and the weights as maps from label to value."""
        offsets = self.offsets
        class_indices = self.class_indices
        values = self.counts, self.weights
        if include_zeros:
            offsets = np.arange(len(offsets), dtype=np.int32) * self.class_count
            class_indices = np.tile(np.arange(self.class_count), len(offsets) - 1)
            values = self.to_dense(self.counts).ravel(), self.to_dense(self.weights).ravel()
        keys = labels.take(class_indices)
        counts, weights = (pa.MapArray.from_arrays(pa.array(offsets), keys, pa.array(items)) for items in values)
        return counts, weights


def _accumulate_lengths(lengths: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
