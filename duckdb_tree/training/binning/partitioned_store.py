"""The column stores of several threads, summarized and binned as one table."""

import functools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.column_store import ColumnStore, unpack_segments
from duckdb_tree.errors import TreeError
from duckdb_tree.limits import MAX_ROWS
from duckdb_tree.runtime.arrays import concatenate_records
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.hashing import update_hashes
from duckdb_tree.runtime.jit import Array, jit_kernel
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.binning.quantile_sketch import BUCKET_DTYPE, QuantileSketch

_MERGE_FUNCTIONS = {"min_value": np.minimum, "min_nonzero_magnitude": np.minimum, "max_value": np.maximum}


class StatisticsSource(Protocol):
    """The statistics that binning needs from a table, whether its rows are local or distributed."""

    row_count: int
    skipped_row_count: int

    def get_column_statistics(self) -> Array:
        """Return a COLUMN_STATISTICS_DTYPE (column_count,) array."""

    def count_values(self, column_index: int, sketch: QuantileSketch) -> Array:
        """Return a numerical column's BUCKET_DTYPE (sketch.bucket_count,) counts."""

    def count_categories(self, column_index: int) -> tuple[pa.Array, Array]:
        """Return a column's categories, in arbitrary order, and their int64 (category_count,) row counts."""

    def count_numbers(self, column_index: int) -> tuple[pa.Array, Array]:
        """As `count_categories`, for the distinct values of a numerical column."""

    def sample_values(self, column_index: int, modulus: int) -> tuple[Array, int]:
        """Return a numerical column's distinct values whose hash is a multiple of `modulus`, and their row count."""


class PartitionedColumnStore:
    """The `StatisticsSource` of local rows, which are ordered store by store."""

    def __init__(self, stores: Sequence[ColumnStore], context: ExecutionContext) -> None:
        self.row_count = sum(store.row_count for store in stores)
        self.skipped_row_count = sum(store.skipped_row_count for store in stores)
        if self.row_count > MAX_ROWS:
            raise TreeError(f"there are over {MAX_ROWS:,} rows, the limit for one machine", "use a sample or a cluster")
        self._stores = stores
        self._context = context

    @functools.cached_property
    def segments(self) -> Array:
        """SEGMENT_DTYPE (column_count, segment_count)."""
        column_count = len(self._stores[0].statistics)
        parts = [store.get_segments(column) for column in range(column_count) for store in self._stores]
        return concatenate_records(parts).reshape(column_count, -1)

    def get_column_statistics(self) -> Array:
        return merge_column_statistics([store.statistics for store in self._stores])

    def count_values(self, column_index: int, sketch: QuantileSketch) -> Array:
        return self._count_segments(self.segments[column_index], sketch)

    def count_categories(self, column_index: int) -> tuple[pa.Array, Array]:
        counts = []
        for store in self._stores:
            values = store.get_categories(column_index)
            buckets = self._count_segments(store.get_segments(column_index), _create_category_sketch(len(values)))
            counts.append((values, buckets["row_count"][1 : len(values) + 1]))
        return merge_category_counts(counts)

    def count_numbers(self, column_index: int) -> tuple[pa.Array, Array]:
        values = self.read_values(column_index)
        values.sort()
        values = values[: values.searchsorted(np.nan)]
        starts = np.flatnonzero(np.append(True, values[1:] != values[:-1])[: len(values)])
        return pa.array(values[starts]), np.diff(starts, append=len(values))

    def sample_values(self, column_index: int, modulus: int) -> tuple[Array, int]:
        samples = []
        for store in self._stores:
            for values in store.iter_batches(column_index):
                hashes = np.zeros(len(values), np.int64)
                update_hashes(values, hashes)
                sampled_values = values[hashes % modulus == 0]
                samples.append((np.unique(sampled_values), len(sampled_values)))
        return merge_value_samples(*samples)

    def bin_column(self, column_index: int, binning: FeatureBinning, out: Array) -> None:
        """Write each row's bin index to uint8 or uint16 (>= row_count,) `out`."""
        if binning.sketch:
            binning.sketch.bin_values(self.segments[column_index], binning.bin_by_bucket, out)
            return
        for store in self._stores:  # each has its own category indices
            values = store.get_categories(column_index)
            infrequent_bin = len(binning.categories)
            sketch = _create_category_sketch(len(values))
            bin_by_bucket = np.full(sketch.bucket_count, binning.bin_count - 1, np.uint16)
            bins = pc.index_in(values, binning.category_values)
            bin_by_bucket[1 : len(values) + 1] = bins.fill_null(infrequent_bin) if bins.null_count else bins
            sketch.bin_values(store.get_segments(column_index), bin_by_bucket, out)
            out = out[store.row_count :]

    def encode_column(self, column_index: int, is_categorical: bool, values: pa.Array, out: Array) -> None:
        """Write each row's index in the ascending `values`, or -1, to int32 (row_count,) `out`."""
        for store, start in self.list_stores():
            if is_categorical:
                categories = store.get_categories(column_index).cast(values.type, safe=False)
                code_by_category = np.append(pc.index_in(categories, values).fill_null(-1), -1)
            for batch in store.iter_batches(column_index):
                if is_categorical:
                    codes = code_by_category[np.nan_to_num(batch, nan=-1).astype(np.int64)]
                else:
                    codes = values.to_numpy().searchsorted(batch).clip(max=len(values) - 1)
                    codes[values.to_numpy()[codes] != batch] = -1
                out[start : start + len(batch)] = codes
                start += len(batch)

    def list_stores(self) -> list[tuple[ColumnStore, int]]:
        """Return each store, and the index of its first row."""
        starts = np.cumsum([0, *(store.row_count for store in self._stores[:-1])]).tolist()
        return list(zip(self._stores, starts, strict=True))

    def read_values(self, column_index: int) -> Array:
        """Return a numerical column as float64 (row_count,)."""
        return self.read_columns([column_index])[0]

    def read_columns(self, column_indices: list[int]) -> Array:
        """Return numerical columns as float64 (len(column_indices), row_count)."""
        out = self._context.allocate_array((len(column_indices), self.row_count), np.float64)
        segments = self.segments.take(np.array(column_indices, np.int64), axis=0)
        self._context.parallel_map_ranges(lambda i, j: _unpack_columns(segments[i:j], out[i:j]), len(out), out.size)
        return out

    def compute_row_hashes(self, column_indices: Sequence[int]) -> Array:
        """Return an int64 (row_count,) hash of each row's values in the given numerical columns."""
        hashes = self._context.allocate_array(self.row_count, np.int64)
        hashes[:] = 0
        starts = np.cumsum([0, *(store.row_count for store in self._stores)])

        def hash_store(store_index: int) -> None:
            for column_index in column_indices:
                self._context.raise_if_cancelled()
                offset = starts[store_index]
                for values in self._stores[store_index].iter_batches(column_index):
                    update_hashes(values, hashes[offset : offset + len(values)])
                    offset += len(values)

        self._context.parallel_map(hash_store, range(len(self._stores)), self.row_count * len(column_indices))
        return hashes

    def release_rows(self) -> None:
        """Free the stored values. The row counts and column statistics remain valid."""
        for store in self._stores:
            store.release_rows()
        self.segments = self.segments[:, :0]

    def _count_segments(self, segments: Array, sketch: QuantileSketch) -> Array:
        return sketch.count_values(segments, self._context.allocate_array(sketch.bucket_count, BUCKET_DTYPE))


def merge_column_statistics(partitions: Sequence[Array]) -> Array:
    """Merge the COLUMN_STATISTICS_DTYPE (column_count,) arrays of one or more partitions."""
    merged = partitions[0].copy()
    for statistics in partitions[1:]:
        for name in merged.dtype.names or ():
            merged[name] = _MERGE_FUNCTIONS.get(name, np.add)(merged[name], statistics[name])
    return merged


def merge_category_counts(partitions: Sequence[tuple[pa.Array, Array]]) -> tuple[pa.Array, Array]:
    """Merge the results of `count_categories` on one or more partitions."""
    if len(partitions) == 1:
        return partitions[0]
    values, row_counts = zip(*partitions, strict=True)
    encoded = pa.concat_arrays(values).dictionary_encode()
    merged_counts = np.bincount(encoded.indices, np.concatenate(row_counts), len(encoded.dictionary))
    return encoded.dictionary, merged_counts.astype(np.int64)


def merge_value_samples(*partitions: tuple[Array, int]) -> tuple[Array, int]:
    """Merge the results of `sample_values` on one or more partitions."""
    values, row_counts = zip(*partitions, strict=True)
    return np.unique(np.concatenate(values)), sum(row_counts)


def _create_category_sketch(category_count: int) -> QuantileSketch:
    """Return a sketch that puts category index i in bucket i + 1."""
    max_index = max(category_count - 1.0, 0.0)
    return QuantileSketch.from_range(0.0, max_index, 1.0, is_integer=True, bucket_count=category_count + 1)


@jit_kernel
def _unpack_columns(segments: Array, out: Array) -> None:
    for column in range(len(out)):
        unpack_segments(segments[column], out[column])
