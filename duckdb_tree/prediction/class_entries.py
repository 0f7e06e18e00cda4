"""Probabilities of rows that may each have other classes, and their calibration."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckdb_tree.model.calibration import MIN_PROBABILITY
from duckdb_tree.model.model import Model
from duckdb_tree.runtime.jit import Array


class ClassEntries(NamedTuple):
    """The probability of each class of each row's group."""

    offsets: Array  # int32 (row_count + 1,): each row's range of entries
    classes: Array  # integer (entry_count,)
    probabilities: Array  # float64 (entry_count,)

    @classmethod
    def from_matrix(cls, probabilities: Array) -> ClassEntries:
        row_count, class_count = probabilities.shape
        offsets = np.arange(0, probabilities.size + 1, class_count, dtype=np.int32)
        return cls(offsets, np.tile(np.arange(class_count), row_count), probabilities.ravel())

    @property
    def row_count(self) -> int:
        return len(self.offsets) - 1

    def list_rows(self) -> Array:
        """Return int64 (entry_count,): the row of each entry."""
        return np.arange(self.row_count).repeat(np.diff(self.offsets))

    def find_best_classes(self) -> Array:
        """Return uint32 (row_count,): each row's first most probable class, or 0 if it has no entries."""
        rows = self.list_rows()
        best_entries = np.flatnonzero(self.probabilities == _find_row_maxima(rows, self.probabilities)[rows])
        best_rows, first_indices = np.unique(rows[best_entries], return_index=True)
        classes = np.zeros(self.row_count, np.uint32)
        classes[best_rows] = self.classes[best_entries[first_indices]]
        return classes

    def take_probabilities(self, class_indices: Array) -> Array:
        """Return float64 (row_count,): the probability of each row's class, or 0 if it has no such entry."""
        rows = self.list_rows()
        return np.bincount(rows, self.probabilities * (self.classes == class_indices[rows]), self.row_count)


class ProbabilityCalibrator:
    """Applies the `ProbabilityCalibration` of each of some models, which are the groups."""

    def __init__(self, models: Sequence[Model]) -> None:
        calibrations = [model.probability_calibration for model in models if model.probability_calibration]
        self._exponents = np.concatenate([calibration.exponents for calibration in calibrations])
        self._offsets = np.concatenate([calibration.offsets for calibration in calibrations])
        self._first_classes = np.cumsum([0, *(len(model.classes) for model in models)])

    def calibrate_entries(self, entries: ClassEntries, groups: Array) -> ClassEntries:
        """`groups` is int64 (row_count,)."""
        rows = entries.list_rows()
        parameters = np.arange(len(rows)) + (self._first_classes[groups] - entries.offsets[:-1])[rows]
        logarithms = np.log(np.maximum(entries.probabilities, MIN_PROBABILITY))
        scores = self._exponents[parameters] * logarithms + self._offsets[parameters]
        terms = np.exp(scores - _find_row_maxima(rows, scores)[rows])
        return entries._replace(probabilities=terms / np.bincount(rows, terms)[rows])


def _find_row_maxima(rows: Array, values: Array) -> Array:
    maxima = np.full(rows.max(initial=0) + 1, -np.inf)
    np.maximum.at(maxima, rows, values)
    return maxima
