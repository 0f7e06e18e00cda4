"""From a source's chunks to float64 rows, in which categories and classes have their indices in the model."""

import numpy as np
import pyarrow as pa

from duckdb_tree.data.casts import canonicalize_label, format_values, parse_values
from duckdb_tree.data.column_binding import ColumnBinding
from duckdb_tree.data.column_matching import create_cast_error
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.column_views import FLOATING, Chunk, Field
from duckdb_tree.data.dictionary import CategoryDictionary, HashTable, read_column
from duckdb_tree.data.floats import round_to_float, widen_floats
from duckdb_tree.data.numbers import count_missing
from duckdb_tree.errors import TreeError
from duckdb_tree.learners.stream.parameters import MAX_STREAM_CATEGORIES, MAX_STREAM_CLASSES
from duckdb_tree.learners.stream.state import StreamMetadata
from duckdb_tree.runtime.jit import Array, jit_kernel

_TILE_ROW_COUNT = 248  # an odd number of cache lines, so that a tile's columns do not compete for the same cache sets


class RowReader:
    def __init__(
        self, metadata: StreamMetadata, source_columns: list[Column], fields: list[Field], time_zone: str | None
    ) -> None:
        """`source_columns` are the source's matches for `metadata.columns`, and `fields` are all of a chunk's."""
        columns = metadata.columns
        self._metadata = metadata
        self._source_columns = source_columns
        self._binding = ColumnBinding(columns, fields, "the source", time_zone)
        self._fields = self._binding.fields
        self._column_views = self._binding.column_views
        self._float_converters = {
            index: round_to_float if column.sql_type == "FLOAT" else widen_floats
            for index, (column, source_column) in enumerate(zip(columns, source_columns, strict=True))
            if not column.is_categorical and (column.sql_type == "FLOAT") != (source_column.sql_type == "FLOAT")
        }
        self._dictionary = CategoryDictionary(len(columns))
        self._stored_label_counts = np.array([len(labels) for labels in metadata.labels])
        self._tile = np.empty((len(columns), _TILE_ROW_COUNT))
        self._has_nan = np.zeros(len(columns), np.bool_)
        for index, (column, labels, field) in enumerate(zip(columns, metadata.labels, self._fields, strict=True)):
            if labels and not field.is_null_type:
                values = parse_values(pa.array(labels, pa.string()), column, field.arrow_type)
                if not np.array_equal(self._dictionary.encode_array(index, values), np.arange(len(labels))):
                    problem = f"is {source_columns[index].sql_type} here, which cannot represent its training values"
                    raise create_cast_error(column, problem)

    @property
    def label_counts(self) -> Array:
        """int64 (column_count,): each feature's category count so far, then the class count."""
        return np.clip(self._dictionary.category_counts, self._stored_label_counts, MAX_STREAM_CATEGORIES)

    def bind_chunk(self, chunk: Chunk) -> None:
        self._binding.check_chunk(chunk)
        chunk.bind_column_views(self._column_views)
        self._dictionary.reserve_capacity(self._column_views, len(chunk))

    def read_rows(self, start: int, out: Array) -> int:
        """Read `len(out)` rows of the bound chunk, write those that have a target, and return their count."""
        row_count = _read_rows(self._column_views, start, self._dictionary.hash_table, self._tile, self._has_nan, out)
        for index, convert_values in self._float_converters.items():
            out[:row_count, index] = convert_values(out[:row_count, index])
        if self._dictionary.category_counts[-1] > MAX_STREAM_CLASSES:
            raise TreeError(
                f"target {self._metadata.target.name!r} has more distinct values than a stream tree's limit of "
                f"{MAX_STREAM_CLASSES} classes",
                "merge classes, or choose a target with fewer distinct values",
            )
        return row_count

    def update_metadata(self) -> None:
        """Record the new categories and classes, and the features that had NaN."""
        metadata = self._metadata
        label_counts = self.label_counts
        metadata.nan_feature_names |= {metadata.features[index].name for index in self._has_nan[:-1].nonzero()[0]}
        for index in (label_counts > self._stored_label_counts).nonzero()[0].tolist():
            column = metadata.columns[index]
            source_column = self._source_columns[index]
            labels = metadata.labels[index]
            values = self._dictionary.get_categories(index, self._fields[index])[len(labels) : label_counts[index]]
            for text in format_values(values, source_column):
                label = text if source_column.sql_type == column.sql_type else canonicalize_label(text, column)
                if label is not None:
                    labels.append(label)
            if len(set(labels)) < label_counts[index]:
                raise create_cast_error(column, f"has values that its training type {column.sql_type} cannot represent")


@jit_kernel
def _read_rows(views: Array, start: int, hash_table: HashTable, tile: Array, has_nan: Array, out: Array) -> int:
    """Read column by column into `tile`, then transpose it into `out`."""
    written_count = 0
    for offset in range(0, len(out), _TILE_ROW_COUNT):
        row_count = min(_TILE_ROW_COUNT, len(out) - offset)
        for index in range(len(views)):
            values = tile[index, :row_count]
            may_insert = hash_table.category_counts[index] < MAX_STREAM_CATEGORIES
            null_count = read_column(views[index], index, start + offset, hash_table, may_insert, values)
            if views[index].storage == FLOATING and not has_nan[index]:
                has_nan[index] = count_missing(values) > null_count
            if hash_table.category_counts[index] >= MAX_STREAM_CATEGORIES:
                for row in range(row_count):
                    if values[row] < 0 or values[row] > MAX_STREAM_CATEGORIES:
                        values[row] = MAX_STREAM_CATEGORIES
        for row in range(row_count):
            out_row = out[written_count]
            for index in range(len(views)):
                out_row[index] = tile[index, row]
            if not np.isnan(out_row[-1]):  # otherwise the next row overwrites it
                written_count += 1
    return written_count
