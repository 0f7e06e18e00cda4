"""Reads the target and the weight of the rows on which a model is evaluated."""

import functools
import math
from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.data.casts import canonicalize_label, format_values
from duckdb_tree.data.column_binding import find_type_error
from duckdb_tree.data.column_matching import find_column
from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.data.column_views import UHUGEINT, UNSUPPORTED, Chunk, Field, create_column_views
from duckdb_tree.data.dictionary import CategoryDictionary
from duckdb_tree.data.label_spellings import normalize_label
from duckdb_tree.errors import TreeError, format_list
from duckdb_tree.evaluation.metrics import Targets
from duckdb_tree.limits import MAX_CLASSES
from duckdb_tree.model.signature import ModelSignature
from duckdb_tree.options import Options
from duckdb_tree.runtime.jit import Array

MAX_WEIGHT = 1e100  # as in training. The product of two sums of weights stays finite.


class TargetReader:
    """Not thread-safe."""

    def __init__(self, model: ModelSignature, weight: Any) -> None:
        model.require_target()
        self.labels = list(model.classes)  # followed by the labels that were unseen in training
        self._model = model
        self._weight_name = Options.parse_arguments({"weight": weight}).weight
        self._index_by_label = {label: index for index, label in enumerate(self.labels)}
        self._dictionary = CategoryDictionary(1)
        self._class_by_category = np.empty(0, np.intp)
        self._field: Field | None = None

    def read_targets(self, chunk: Chunk) -> tuple[Targets, Array | slice]:
        """Return the rows that have a target and a weight above 0, and an index for them. Classes index `labels`."""
        field = self._field = self._field or self._bind_field(chunk.get_fields())
        chunk.bind_column_views(self._column_views)
        values = self._dictionary.encode_view(0, self._column_views, len(chunk))
        weights = np.ones(len(values)) if self._weight_name is None else self._read_weights(len(values))
        rows: Array | slice = slice(None)
        if self._weight_name is not None or math.isnan(values.max(initial=0)):
            is_counted = (weights > 0) & ~np.isnan(values)
            rows = rows if is_counted.all() else is_counted
            values = values[rows]
            weights = weights[rows]
        if self._model.is_regression:
            if np.isinf(values).any():
                raise TreeError(f"target {field.name!r} has an infinite value", "filter out those rows")
            return Targets(values, weights), rows
        if self._dictionary.category_counts[0] > len(self._class_by_category):
            new_categories = self._dictionary.get_categories(0, field)[len(self._class_by_category) :]
            texts = format_values(new_categories, choose_format_column(field))
            new_classes = [self._resolve_class(text, field) for text in texts]
            self._class_by_category = np.append(self._class_by_category, new_classes)
        return Targets(self._class_by_category.take(values.astype(np.intp)), weights), rows

    def convert_targets(self, targets: Targets, labels: list[str]) -> Targets:
        """Renumber the classes that another reader of the same column returned, which index its `labels`."""
        if labels == self.labels:
            return targets
        indices = np.bincount(targets.actual)
        for index in indices.nonzero()[0].tolist():
            indices[index] = self._add_label(labels[index])
        return targets._replace(actual=indices[targets.actual])

    def check_label_overlap(self) -> None:
        """Call it after the last chunk. Reject several labels of which the model knows none, unless it is a group's."""
        classes = self._model.classes
        unseen_labels = sorted(self.labels[len(classes) :])
        if len(unseen_labels) < 2 or "group_by" in self._model.training_info:
            return
        if self._field and (self._class_by_category >= len(classes)).all():
            reason = f"target {self._field.name!r} has the labels {format_list(unseen_labels)}, but none of the model's"
            raise TreeError(reason, f"convert it to the model's classes, {format_list(classes)}")

    @functools.cached_property
    def _class_by_normalized_label(self) -> dict[str, str]:
        return {normalize_label(label): label for label in self._model.classes}

    def _check_spelling(self, label: str, field: Field) -> None:
        """Every row of an unseen label counts as an error, so it must not be another spelling of a class."""
        if (known_label := self._class_by_normalized_label.get(normalize_label(label))) is not None:
            reason = f"target {field.name!r} has the label {label!r}, which the model spells {known_label!r}"
            raise TreeError(reason, f"convert it to the model's classes, {format_list(self._model.classes)}")

    def _add_label(self, label: str) -> int:
        """Return its index in `labels`."""
        if label not in self._index_by_label:
            self._index_by_label[label] = len(self.labels)
            self.labels.append(label)
        return self._index_by_label[label]

    def _read_weights(self, row_count: int) -> Array:
        weights = self._dictionary.encode_view(0, self._column_views[1:], row_count)
        if (is_invalid := (weights < 0) | (weights > MAX_WEIGHT)).any():
            reason = f"the weight {self._weight_name!r} must be from 0 to {MAX_WEIGHT:g}"
            raise TreeError(f"{reason}, but is {weights[is_invalid][0]:g}", "correct or filter out those rows")
        return weights

    def _bind_field(self, fields: list[Field]) -> Field:
        model = self._model
        feature_names = [*model.source_names, *(column.name for column in model.input_columns)]
        index = find_column(model.target.name, fields, role="the model's target", reserved_names=feature_names)
        field = fields[index] = fields[index].resolve_sign(model.target)
        is_same_category = field.type_category is model.target.type_category
        if is_same_category and (error := find_type_error(model.target, field, model.session_time_zone)):
            raise error
        is_readable = (
            field.type_category is TypeCategory.NUMBER if model.is_regression else field.storage != UNSUPPORTED
        )
        if not is_readable and not field.is_null_type:
            raise self._create_type_error(field)
        indices = [index]
        is_categorical = [not model.is_regression]
        if self._weight_name is not None:
            indices.append(_find_weight(self._weight_name, fields))
            is_categorical.append(False)
        self._column_views = create_column_views(fields, indices, is_categorical)
        return field

    def _resolve_class(self, text: str, field: Field) -> int:
        """Return the index in `labels` of a target value, and append it if it is new."""
        target = self._model.target
        label = text if text in self._index_by_label else canonicalize_label(text, target)
        if label not in self._index_by_label:
            # With labels of another type, such as true for 'yes', every row would count as an error.
            if field.type_category is not target.type_category:
                raise self._create_type_error(field)
            if label is None:
                reason = f"target {field.name!r} has the value {text}, which is not a valid {target.sql_type}"
                raise TreeError(reason, "filter out or correct those rows")
            if target.type_category is TypeCategory.TEXT:
                self._check_spelling(label, field)
            if len(self.labels) == len(self._model.classes) + MAX_CLASSES:
                reason = f"target {field.name!r} has over {MAX_CLASSES:,} values that were unseen in training"
                raise TreeError(reason, f"pass a column of the model's classes, {format_list(self._model.classes)}")
        return self._add_label(label)

    def _create_type_error(self, field: Field) -> TreeError:
        model = self._model
        expected = "DOUBLE" if model.is_regression else f"the model's classes, {format_list(model.classes)}"
        reason = f"target {field.name!r} is {field.type_category} here but was {model.target.type_category} in training"
        return TreeError(reason, f"convert it to {expected}")


def choose_format_column(field: Field) -> Column:
    """With VARCHAR, `format_values` has Arrow format the values. With DOUBLE it runs a query, which takes any type."""
    if field.storage == UHUGEINT:
        return Column(field.name, "UHUGEINT")
    is_formatted_alike = field.type_category in (TypeCategory.TEXT, TypeCategory.BOOLEAN)
    return Column(field.name, "VARCHAR" if is_formatted_alike or pa.types.is_integer(field.arrow_type) else "DOUBLE")


def _find_weight(name: str, fields: list[Field]) -> int:
    field = fields[index := find_column(name, fields, role="the weight")]
    if field.type_category is not TypeCategory.NUMBER and not field.is_null_type:
        raise TreeError(f"the weight {field.name!r} is {field.type_category}", "cast it to a number")
    return index
