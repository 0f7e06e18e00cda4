"""A model for each value of a column."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from string.templatelib import Template
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.casts import format_values
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.literals import format_category_literal, quote_identifier
from duckdb_tree.errors import TreeError
from duckdb_tree.model.arguments import find_requested_class
from duckdb_tree.model.model import Model
from duckdb_tree.model.signature import ModelSignature
from duckdb_tree.model.tree import Tree
from duckdb_tree.runtime.jit import Array

KEY_COLUMN_NAME = "group_key"

type GroupKey = str | None  # the text form of a value of the group column, or None for a missing value


class GroupRun(NamedTuple):
    """Consecutive groups with the same features and classes, which share the fixed costs of loading.

    A boosted group is a run of its own.
    """

    groups: range
    outputs: Array  # the concatenation of their `Tree.outputs`


@dataclass(frozen=True, kw_only=True)
class ModelSet(ModelSignature):
    """`classes` and `features` are the unions of the groups', and `training_info` is the first group's."""

    key_column: Column
    keys: list[GroupKey]  # sorted, with None last
    create_model: Callable[[int], Model]  # of a group
    # For the prediction kernel, which takes all groups at once:
    all_nodes: Tree  # the trees of one group after another, with indices into the unions
    tree_counts: Array  # int64 (group_count,)
    runs: list[GroupRun]

    @functools.cached_property
    def models(self) -> list[Model]:
        """Prediction does not need them, and would take longer to create them than to score their rows."""
        return list(map(self.create_model, range(len(self.keys))))

    @functools.cached_property
    def used_features(self) -> Array:
        split_features = self.all_nodes.feature
        return np.unique(split_features[split_features >= 0]).astype(np.int64)

    @functools.cached_property
    def scale_columns(self) -> list[Column]:
        return list(dict.fromkeys(column for model in self.models for column in model.scale_columns))

    @property
    def key_texts(self) -> list[str]:
        return [key for key in self.keys if key is not None]

    @property
    def input_columns(self) -> list[Column]:
        return [*super().input_columns, self.key_column]

    @property
    def input_categories(self) -> list[list[str]]:
        return [*super().input_categories, self.key_texts]

    def find_own_label(self, label: str | None) -> str | None:
        """Return the form that `classes` has of a label, which at least one group must have."""
        class_index = find_requested_class(self, label)
        return None if class_index is None else self.classes[class_index]

    def get_group(self, group: int) -> Model:
        """Return a group's model for scoring, which depends on the session."""
        return replace(self.models[group], session_time_zone=self.session_time_zone)

    def select_groups(self, label: str | None = None, tree_id: Any = None) -> list[int]:
        """Return the groups that have this class and this tree. If none has the tree, the first will report that."""
        label = self.find_own_label(label)
        groups = [group for group, model in enumerate(self.models) if label is None or label in model.classes]
        if tree_id is None:
            return groups
        return [group for group in groups if tree_id in self.models[group].tree_ids.tolist()] or groups[:1]

    def map_groups[Result](self, function: Callable[[Model], Result], groups: Iterable[int]) -> dict[GroupKey, Result]:
        """Apply a function of one model to each of `groups`. An error names its group."""
        results = {}
        for group in groups:
            key = self.keys[group]
            with name_group_in_errors(self.key_column, key):
                results[key] = function(self.models[group])
        return results


def sort_keys(values: pa.Array, column: Column) -> tuple[Array, list[str]]:
    """Return the indices that sort distinct, non-missing `values`, and the sorted values as text."""
    texts = pa.array(format_values(values, column), pa.string())
    order = pc.sort_indices(texts if pa.types.is_interval(values.type) else values)
    return order.to_numpy().astype(np.int64), texts.take(order).to_pylist()


def format_group(column: Column, key: GroupKey) -> str:
    """Return a short condition that names a group."""
    test = "IS NULL" if key is None else f"= {format_category_literal(column, key)}"
    return f"{quote_identifier(column.name)} {test}"


@contextlib.contextmanager
def name_group_in_errors(column: Column, key: GroupKey) -> Iterator[None]:
    try:
        yield
    except TreeError as error:
        reason = Template(error.reason) if isinstance(error.reason, str) else error.reason
        error.reason = Template(f"in the group {format_group(column, key)}, ") + reason
        raise
