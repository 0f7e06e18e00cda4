"""What a learner implements. The SQL, command-line and Dask interfaces use nothing else of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from duckdb_tree.data.column_roles import FOLD, ORDER
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.column_views import Chunk
from duckdb_tree.limits import MAX_INDICATORS
from duckdb_tree.model.model import Model
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.dataset import BinnedDataset, DatasetMetadata, DatasetRequirements
from duckdb_tree.training.growth.grower import Splitter


class StreamLearner(Protocol):
    """A stream learner's registered class returns one from each of two class methods:

    `start_model(source_columns, target, options, context)` and `resume_model(model, source_columns, context)`.
    """

    def append_chunk(self, chunk: Chunk) -> None:
        """Learn from the next chunk. Chunks arrive in row order."""

    def finish_model(self) -> Model: ...


class BatchLearner(ABC):
    """Fits a model to a binned dataset. The constructor rejects the options that the learner does not support."""

    # The fields of `DatasetRequirements`.
    algorithm = "bitmap"
    needs_row_hashes = False
    needs_observations = True
    needs_codes = False
    max_indicator_count = MAX_INDICATORS

    max_source_rows: int | None = None  # if set, a sample of this size suffices, and no more rows are stored

    def __init__(self, options: Options) -> None:
        self.options = options

    @property
    def requirements(self) -> DatasetRequirements:
        return DatasetRequirements(
            self.algorithm, self.needs_row_hashes, self.needs_observations, self.needs_codes, self.max_indicator_count
        )

    def validate_target(self, target: Column) -> None:  # noqa: B027
        """Reject an unsupported target, before any rows are read."""

    @abstractmethod
    def fit_model(self, dataset: BinnedDataset, context: ExecutionContext) -> Model: ...

    def fit_subset(self, dataset: BinnedDataset, context: ExecutionContext) -> Model:
        """As `fit_model`, for a group or a fold, which can have a single value of `fold_by` or `order_by` by chance."""
        for role in dataset.auxiliary_values.keys() & {FOLD, ORDER}:
            values = dataset.auxiliary_values[role]
            if np.array_equal(values, np.broadcast_to(values[0], values.shape), equal_nan=True):
                # Early stopping then validates on random rows.
                learner = type(self)(replace(self.options, fold_by=None, order_by=None))
                return learner.fit_model(dataset.omit_auxiliary_columns(role), context)
        return self.fit_model(dataset, context)


class RowSampler(Protocol):
    """A learner's only access to the training rows, which may be on other machines."""

    def draw_samples(self, sample_ids: Sequence[int]) -> Array:
        """Draw the rows of one tree for each id. Return their sums, int64 (len(sample_ids), statistic_count)."""

    def prepare_splitter(self) -> Splitter:
        """Return a splitter over the samples that were drawn last. Call it once for each draw."""


class DistributedLearner[Sampler](BatchLearner):
    """A learner that can run on a cluster: each worker creates a sampler, and the driver fits through a proxy."""

    @abstractmethod
    def resolve_defaults(self, metadata: DatasetMetadata) -> Options:
        """Return the options with the defaults that depend on the learner or on the dataset filled in."""

    @abstractmethod
    def create_sampler(self, dataset: BinnedDataset, context: ExecutionContext) -> Sampler: ...

    @abstractmethod
    def fit_from_sampler(self, sampler: Sampler, metadata: DatasetMetadata, context: ExecutionContext) -> Model: ...

    def fit_model(self, dataset: BinnedDataset, context: ExecutionContext) -> Model:
        return self.fit_from_sampler(self.create_sampler(dataset, context), dataset, context)
