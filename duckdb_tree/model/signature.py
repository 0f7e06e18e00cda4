"""What a model reads and predicts, without its trees. It is all that a Model and a ModelSet have in common."""

import contextlib
import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.data.casts import canonicalize_label
from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import TreeError, format_list
from duckdb_tree.features.base import Feature, list_all_sources
from duckdb_tree.model.calibration import CALIBRATION_KEY
from duckdb_tree.model.kinds import KINDS, KindSpec
from duckdb_tree.runtime.jit import Array


@dataclass(frozen=True, kw_only=True)
class ModelSignature(ABC):
    kind: str  # a key of KINDS
    target: Column  # what is predicted; see `Output.is_supervised`
    classes: list[str]  # the labels, sorted unless the model is imported; empty for regression
    features: list[Column]
    categories: list[list[str]]  # for each feature, the texts that the splits index
    # The keys of the node table's `info` after `features`: options, rows_used, rows_skipped, skipped_columns and the
    # learner's own.
    training_info: dict[str, Any]
    session_time_zone: str | None = None  # of the session that loaded it, in which the rows' timestamps compare

    @property
    @abstractmethod
    def used_features(self) -> Array:
        """int64: the indices of the features that prediction reads, ascending."""

    @property
    def used_columns(self) -> list[Column]:
        """The features at `used_features`."""
        return [self.features[index] for index in self.used_features]

    @functools.cached_property
    def has_derived_features(self) -> bool:
        """Whether prediction reads any."""
        return any(isinstance(column, Feature) for column in self.used_columns)

    @property
    def has_calibrated_probabilities(self) -> bool:
        return bool(self.classes) and CALIBRATION_KEY in self.training_info

    @property
    @abstractmethod
    def scale_columns(self) -> list[Column]:
        """The features that the width of an interval depends on."""

    @property
    def interval_sources(self) -> list[Column]:
        """The columns that a row must have for an interval, besides `input_columns`."""
        return [column for column in list_all_sources(self.scale_columns) if column not in self.input_columns]

    @property
    def used_sources(self) -> list[Column]:
        """The source columns of the used features, in the order of `source_names`."""
        sources = {column.name: column for column in list_all_sources(self.used_columns)}
        return [sources[name] for name in self.source_names if name in sources]

    @property
    def source_names(self) -> list[str]:
        """The source columns that training had as features, used or not."""
        names = [column.name for column in list_all_sources(self.features)]
        return list(dict.fromkeys([*self.training_info.get("sources", ()), *names]))

    @property
    def exposure_column(self) -> Column | None:
        """The column by which the trees' rate is multiplied, if any."""
        name = self.training_info["options"].get("exposure")
        return None if name is None else Column(name, "DOUBLE")

    @property
    def input_columns(self) -> list[Column]:
        """The columns that a row must have. `used_sources` come first."""
        return [*self.used_sources, *filter(None, [self.exposure_column])]

    @property
    def input_categories(self) -> list[list[str]]:
        """The categories that the model knows of each of `input_columns`."""
        categories = {column.name: texts for column, texts in zip(self.features, self.categories, strict=True)}
        source_categories = [categories.get(column.name, []) for column in self.used_sources]
        return [*source_categories, []] if self.exposure_column else source_categories

    @property
    def kind_spec(self) -> KindSpec:
        return KINDS[self.kind]

    @property
    def is_regression(self) -> bool:
        """Whether a prediction is a number instead of a class."""
        return not self.classes

    @property
    def output_count(self) -> int:
        """The number of values in a prediction: a probability for each class, or one number."""
        return max(len(self.classes), 1)

    @functools.cached_property
    def class_labels(self) -> pa.StringArray:
        return pa.array(self.classes, pa.string())

    @functools.cached_property
    def numeric_labels(self) -> tuple[Array, Array]:
        """The labels as int64 and as float64, each (class_count,), with 0 where a label has no such value."""
        integers = np.zeros(len(self.classes), np.int64)
        doubles = np.zeros(len(self.classes))
        for class_index, label in enumerate(self.classes):
            with contextlib.suppress(ValueError, OverflowError):
                doubles[class_index] = float(label)
                integers[class_index] = int(label)
            if label == "true":
                integers[class_index] = 1
        return integers, doubles

    @functools.cached_property
    def class_index_by_label(self) -> dict[str, int]:
        """The model's own labels, and every other form of them that `find_class_index` has resolved."""
        return {label: class_index for class_index, label in enumerate(self.classes)}

    def require_target(self) -> None:
        if not self.kind_spec.output_class.is_supervised:
            raise TreeError(f"a model of kind {self.kind!r} has no target", "use predict or predict_explain")

    def require_classifier(self) -> None:
        self.require_target()
        if self.is_regression:
            raise TreeError("a regression model has no classes or probabilities", "use predict, without a label")

    def require_regression(self) -> None:
        if not self.is_regression:
            raise TreeError("a classifier has no intervals", "use predict_proba, or train with task := 'regression'")

    def find_class_index(self, label: str) -> int:
        """Return the index of the class that a label of any SQL type denotes, such as '1.0' for the class '1'."""
        if label not in self.class_index_by_label:
            self.require_classifier()
            canonical_label = canonicalize_label(label, self.target)
            if canonical_label is None or canonical_label not in self.class_index_by_label:
                raise TreeError(f"the model has no class {label!r}", f"its classes are {format_list(self.classes, 30)}")
            self.class_index_by_label[label] = self.class_index_by_label[canonical_label]
        return self.class_index_by_label[label]
