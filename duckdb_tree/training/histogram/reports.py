"""The results of `build_bitmaps` and `count_table`: each bin's bitmap, and the root's histogram."""

import numpy as np
import pyarrow as pa

from duckdb_tree.data.literals import format_value
from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.limits import MAX_BITMAP_BYTES
from duckdb_tree.runtime.arrays import concatenate_ranges
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.growth.sampling import RowSample
from duckdb_tree.training.histogram.bitmaps import build_bin_bitmaps
from duckdb_tree.training.histogram.builder import HistogramBuilder
from duckdb_tree.training.histogram.schemas import BIT_TYPE, BITMAP_SCHEMA, COUNT_TABLE_SCHEMA
from duckdb_tree.training.splitting.types import create_feature_layout


def build_bitmap_table(dataset: BinnedDataset, context: ExecutionContext) -> pa.RecordBatch:
    bin_counts = create_feature_layout(dataset.binnings)["bin_count"]
    if bin_counts.sum() * (dataset.row_count // 8 + 2) > MAX_BITMAP_BYTES:
        raise TreeError(
            f"{bin_counts.sum():,} bitmaps of {dataset.row_count:,} rows exceed the limit of 2 GB",
            t"select fewer {Argument('features')} or lower {Argument('max_bins')}",
        )
    row_counts = []
    bit_strings = []
    for feature, bin_count in enumerate(bin_counts):
        blocks = build_bin_bitmaps(dataset.binned_features, np.array([feature]), np.array([bin_count]), context)
        for words in blocks.swapaxes(0, 1):
            context.raise_if_cancelled()
            bits = np.unpackbits(words.ravel().view(np.uint8), count=dataset.row_count, bitorder="little")
            row_counts.append(np.count_nonzero(bits))
            bit_strings.append(_encode_bit_string(bits))
    bitmaps = pa.ExtensionArray.from_storage(BIT_TYPE, pa.array(bit_strings, pa.binary()))
    return pa.record_batch(
        [*_create_bin_columns(dataset), pa.array(row_counts, pa.int64()), bitmaps], schema=BITMAP_SCHEMA
    )


def build_count_table(dataset: BinnedDataset, context: ExecutionContext) -> pa.RecordBatch:
    assert dataset.target
    if dataset.target.is_regression:
        raise TreeError(
            f"target {dataset.target.column.name!r} is a regression target and has no classes to count",
            t"pass {Argument('task', 'classification')} if its values are classes",
        )
    feature_layout = create_feature_layout(dataset.binnings)
    builder = HistogramBuilder(dataset, feature_layout, context, has_repeated_rows=False, may_bundle=True)
    sample = RowSample.from_all_rows(dataset, context)
    zero = np.zeros(1, np.int64)
    counts = builder.build_histograms(sample.partition, zero, sample.root_sums, 1, zero)[0]
    counts = counts[:, concatenate_ranges(feature_layout["bin_offset"], feature_layout["bin_count"])]
    bins, class_indices = counts.T.nonzero()
    bin_columns = [column.take(bins) for column in _create_bin_columns(dataset)]
    labels = pa.array(dataset.target.classes, pa.string()).take(class_indices)
    return pa.record_batch([*bin_columns, labels, counts[class_indices, bins]], schema=COUNT_TABLE_SCHEMA)


def _create_bin_columns(dataset: BinnedDataset) -> list[pa.Array]:
    """Return the `predictor` and `value` columns, with a row for each bin of each feature."""
    predictors = [binning.column.name for binning in dataset.binnings for _ in range(binning.bin_count)]
    values = [text for binning in dataset.binnings for text in _format_bins(binning)]
    return [pa.array(predictors, pa.string()), pa.array(values, pa.string())]


def _format_bins(binning: FeatureBinning) -> list[str | None]:
    texts: list[str | None] = [*binning.categories]
    for bounds in zip(binning.min_values.tolist(), binning.max_values.tolist(), strict=True):
        min_text, max_text = (format_value(binning.column, bound) for bound in bounds)
        texts.append(min_text if bounds[0] == bounds[1] else f"[{min_text}, {max_text}]")
    if binning.has_infrequent:
        texts.append("(rare)")
    if binning.has_missing:
        texts.append(None)
    return texts


def _encode_bit_string(bits: Array) -> bytes:
    """Return DuckDB's BIT format: a byte with the count of padding bits, that many ones, and then `bits`."""
    padding = -len(bits) % 8
    return bytes([padding]) + np.packbits(np.concatenate([np.ones(padding, np.uint8), bits])).tobytes()
