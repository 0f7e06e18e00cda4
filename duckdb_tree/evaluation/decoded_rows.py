"""Prediction on rows that are held as arrays, whose numbers, dates and times have been decoded to doubles."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.data.column_types import Column
from duckdb_tree.model.model import Model
from duckdb_tree.runtime.jit import Array

_VALUES_PER_BATCH = 1 << 19


def accept_decoded_numbers(model: Model) -> Model:
    """Return a model with the same predictions whose features are plain columns, with floating-point numbers."""
    features = [
        Column(feature.name, feature.sql_type, feature.is_categorical)
        if feature.is_categorical or feature.sql_type == "FLOAT"
        else Column(feature.name, "DOUBLE")
        for feature in model.features
    ]
    return replace(model, features=features)


def encode_numbers(values: Array, is_float32: bool) -> pa.Array:
    """The type decides how a predictor compares a column with its thresholds."""
    return pa.array(values.astype(np.float32) if is_float32 else values)


def create_chunk(model: Model, columns: Sequence[pa.Array], row_count: int) -> ArrowChunk:
    """`columns` are those of `model.used_features`, and then any exposure.

    A further one gives the chunk a length if there are none.
    """
    names = [column.name for column in (*model.used_columns, model.exposure_column) if column]
    return ArrowChunk(pa.StructArray.from_arrays([*columns, pa.nulls(row_count)], names=[*names, "__tree_padding"]))


def split_into_batches(model: Model, row_count: int) -> list[slice]:
    """Return ranges of rows whose inputs and predictions are small. They do not depend on the thread count."""
    batch_size = max(_VALUES_PER_BATCH // (len(model.used_features) + len(model.classes) + 1), 256)
    return [slice(start, start + batch_size) for start in range(0, row_count, batch_size)]
