"""How a column's values are represented in a tensor, which has no NULL."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import helper

from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.errors import TreeError
from duckdb_tree.features.base import Feature
from duckdb_tree.model.signature import ModelSignature
from duckdb_tree.runtime.jit import Array

NULL_TEXT = "<NULL>"
_MAX_EXACT_INTEGER = 2**53 - 1


def is_text(column: Column) -> bool:
    """Other columns are floating-point numbers, with NaN for NULL."""
    if column.is_integer or column.sql_type in ("BOOLEAN", "FLOAT", "DOUBLE"):
        return False
    return column.is_categorical


def is_input(column: Column) -> bool:
    """A struct's field and an array's element are inputs of their own."""
    return not isinstance(column, Feature) or column.transform.is_projection


def list_inputs(model: ModelSignature) -> list[Column]:
    """Unused columns are included, so that a retrained model has the same inputs."""
    inputs: dict[str, Column] = {}
    for column in _iter_inputs([*model.features, *model.input_columns]):
        if column.type_category is not TypeCategory.OTHER:
            inputs.setdefault(column.name, column)
    return list(inputs.values())


def _iter_inputs(columns: Sequence[Column]) -> Iterator[Column]:
    for column in columns:
        if isinstance(column, Feature) and not is_input(column):
            yield from _iter_inputs(column.transform.inputs)
        else:
            yield column


def describe_tensor(name: str, column: Column) -> onnx.ValueInfoProto:
    number_type = onnx.TensorProto.FLOAT if column.sql_type == "FLOAT" else onnx.TensorProto.DOUBLE
    element_type = onnx.TensorProto.STRING if is_text(column) else number_type
    return helper.make_tensor_value_info(name, element_type, ["rows", 1], doc_string=column.sql_type)


def encode_categories(column: Column, texts: Sequence[str]) -> Array:
    """Return categories or labels as an object array of str, or as float64."""
    if is_text(column):
        if NULL_TEXT in texts:
            reason = f"column {column.name!r} has the value {NULL_TEXT!r}, which stands for NULL in ONNX"
            raise TreeError(reason, "replace that value, and train again")
        return np.array(texts, object)
    if column.type_category is TypeCategory.BOOLEAN:
        return np.array([text == "true" for text in texts], np.float64)
    values = np.array(texts, np.float32 if column.sql_type == "FLOAT" else np.float64).astype(np.float64)
    if column.is_integer and (is_inexact := np.abs(values) > _MAX_EXACT_INTEGER).any():
        category = texts[int(is_inexact.argmax())]
        reason = f"column {column.name!r} has the category {category}, which a double cannot hold"
        raise TreeError(reason, "cast the column to VARCHAR, and train again")
    return values
