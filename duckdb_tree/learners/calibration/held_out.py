"""A bounded sample of rows with the predictions of a model that was not fitted to them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from duckdb_tree.data.column_roles import EXPOSURE
from duckdb_tree.data.column_types import Column
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.dataset import BinnedDataset, DatasetMetadata

MAX_SAMPLE_ROWS = 20_000
_MAX_SAMPLE_CELLS = 4_000_000  # rows times features
_MIN_SAMPLE_ROWS = 4_000
_LOW_BITS = (1 << 32) - 1


class SampleFeature(NamedTuple):
    column: Column
    categories: list[str]  # what the values of a categorical feature index


@dataclass(frozen=True, kw_only=True)
class HeldOutRows:
    """The last axis of each array is the row. The sum of two samples has the rows of both."""

    keys: Array  # int64: a hash of the row
    values: Array  # float64 (feature_count, row_count): numbers or category indices, and NaN where missing
    predictions: Array  # float64
    targets: Array  # float64
    weights: Array  # float64

    @classmethod
    def from_dataset(cls, dataset: BinnedDataset, rows: Array, row_seeds: Array, predictions: Array) -> HeldOutRows:
        """`predictions` are those of `rows`. The features are `list_sample_features(dataset)`."""
        values = np.empty((len(dataset.binnings), len(rows)))
        for feature, binning in enumerate(dataset.binnings):
            values[feature] = _list_bin_values(binning)[dataset.binned_features[feature][rows]]
        weights = dataset.weights[rows] if len(dataset.weights) else np.ones(len(rows))
        # A dataset has rates, weighted by their exposures, but an interval is of the source's target.
        exposures = dataset.auxiliary_values[EXPOSURE][rows] if dataset.exposure_column else 1.0
        return cls(
            keys=row_seeds[rows],
            values=values,
            predictions=predictions * exposures,
            targets=dataset.row_statistics.target_values[rows] * exposures,
            weights=weights / exposures,
        )

    def __len__(self) -> int:
        return len(self.keys)

    def __add__(self, other: HeldOutRows) -> HeldOutRows:
        names = [field.name for field in fields(self)]
        return HeldOutRows(**{name: np.hstack([getattr(self, name), getattr(other, name)]) for name in names})

    def take_rows(self, rows: Array) -> HeldOutRows:
        return HeldOutRows(**{name: array[..., rows] for name, array in vars(self).items()})

    def sort_rows(self) -> HeldOutRows:
        """Return the rows in an order that does not depend on the source's, so that sums of them do not either."""
        return self.take_rows(np.lexsort((self.weights, self.predictions, self.targets, self.keys)))


def list_sample_features(metadata: DatasetMetadata) -> list[SampleFeature]:
    return [SampleFeature(binning.column, binning.categories) for binning in metadata.binnings]


def choose_sample_size(features: Sequence[object]) -> int:
    return min(max(_MAX_SAMPLE_CELLS // (len(features) + 1), _MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)


def select_sampled_rows(row_seeds: Array, fraction: float) -> Array:
    """Return the indices of about that fraction of the rows. The seeds' high bits select validation folds."""
    batch_size = 1 << 20
    batches = [
        start + np.flatnonzero((row_seeds[start : start + batch_size] & _LOW_BITS) <= min(fraction, 1) * _LOW_BITS)
        for start in range(0, len(row_seeds), batch_size)
    ]
    return np.concatenate([np.empty(0, np.int64), *batches])


def _list_bin_values(binning: FeatureBinning) -> Array:
    """A bin's greatest value stands for all of its values. An infrequent category counts as missing."""
    values = np.arange(len(binning.categories)) if binning.column.is_categorical else binning.max_values
    return np.append(values, [np.nan, np.nan])
