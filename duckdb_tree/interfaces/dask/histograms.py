"""The form in which histograms are sent between machines."""

from dataclasses import dataclass

import numpy as np

from duckdb_tree.runtime.jit import Array

_MIN_DENSE_FRACTION = 1 / 16  # with fewer nonzero cells, as in small nodes, only those are sent


@dataclass(frozen=True)
class PackedHistograms:
    shape: tuple[int, ...]
    indices: Array | None  # of the nonzero cells in the flattened array; None if `values` has all cells
    values: Array

    @classmethod
    def from_dense(cls, histograms: Array) -> PackedHistograms:
        cells = histograms.reshape(-1)
        if np.count_nonzero(cells) >= _MIN_DENSE_FRACTION * len(cells):
            return cls(histograms.shape, None, cells)
        indices = (cells != 0).nonzero()[0]
        return cls(histograms.shape, indices, cells[indices])

    def __add__(self, other: PackedHistograms) -> PackedHistograms:
        return PackedHistograms.from_dense(self.to_dense() + other.to_dense())

    def to_dense(self) -> Array:
        if self.indices is None:
            return self.values.reshape(self.shape)
        histograms = np.zeros(self.shape, np.int64)
        histograms.reshape(-1)[self.indices] = self.values
        return histograms
