"""Derived features in a node table: their transforms in `info`, and the tables of learned ones in `lookups`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, get_origin, get_type_hints

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import TreeError
from duckdb_tree.features.base import Feature, LearnedTransform, Lookup, Transform, list_sources
from duckdb_tree.features.chunks import FeaturePlan
from duckdb_tree.features.input_types import choose_arrow_type
from duckdb_tree.features.registry import TRANSFORMS
from duckdb_tree.model.node_table.schema import LOOKUP_TYPE
from duckdb_tree.model.node_table.validation import InvalidModelError

_KIND_BY_CLASS = {transform_class: kind for kind, transform_class in TRANSFORMS.items()}
_KEY_FIELD_NAMES = ("keys", "second_keys")
_PARSE_ERRORS = (TypeError, LookupError, AttributeError, ValueError, OverflowError, RecursionError, pa.ArrowException)


class StoredFeatures(NamedTuple):
    """The values of two keys of `info`. A derived feature has the index of its transform."""

    features: list[dict[str, Any]]
    transforms: list[dict[str, Any]]


def format_features(features: Sequence[Column]) -> StoredFeatures:
    index_by_transform = {transform: index for index, transform in enumerate(FeaturePlan(features).transforms)}

    def format_column(column: Column) -> dict[str, Any]:
        entry = {"name": column.name, "type": column.sql_type, "categorical": column.is_categorical}
        if not isinstance(column, Feature):
            return entry
        return (
            entry | _format_sources(column) | {"transform": index_by_transform[column.transform], "part": column.part}
        )

    transforms = [
        {"kind": _KIND_BY_CLASS[type(transform)], "inputs": list(map(format_column, transform.inputs))}
        | {name: getattr(transform, name) for name in _get_parameter_types(type(transform))}
        for transform in index_by_transform
    ]
    return StoredFeatures(list(map(format_column, features)), transforms)


def write_lookups(features: Sequence[Column]) -> pa.StructArray:
    """Return a LOOKUP_TYPE for each learned transform."""
    entries = [pa.array([], LOOKUP_TYPE)]
    for index, transform in enumerate(FeaturePlan(features).transforms):
        if isinstance(transform, LearnedTransform):
            lookup = transform.export_lookup()
            score_offsets = np.arange(len(lookup.scores) + 1) * len(lookup.row_counts)
            lists = {
                "inputs": pa.array([column.name for column in transform.inputs]),
                **dict(zip(_KEY_FIELD_NAMES, lookup.keys, strict=False)),
                "row_counts": pa.array(lookup.row_counts),
                "scores": pa.ListArray.from_arrays(score_offsets, pa.array(lookup.scores.ravel())),
            }
            arrays = {name: pa.ListArray.from_arrays([0, len(values)], values) for name, values in lists.items()}
            arrays["transform"] = pa.array([index])
            fields = [arrays.get(field.name, pa.nulls(1)).cast(field.type) for field in LOOKUP_TYPE]
            entries.append(pa.StructArray.from_arrays(fields, type=LOOKUP_TYPE))
    return pa.concat_arrays(entries)


def read_features(stored: StoredFeatures, lookup_lists: pa.Array) -> list[Column]:
    """`lookup_lists` has a model's values of the column `lookups`."""
    lookups = lookup_lists.flatten()
    transforms: list[Transform] = []
    try:
        for index, entry in enumerate(stored.transforms):
            inputs = tuple(_read_column(column, transforms) for column in entry["inputs"])
            transforms.append(_read_transform(entry, inputs, lookups, index))
        features = [_read_column(entry, transforms) for entry in stored.features]
        _check_input_types(features)
    except _PARSE_ERRORS:
        raise InvalidModelError("its info does not describe its derived features as training wrote them") from None
    if len({feature.name for feature in features}) < len(features):
        raise InvalidModelError("its info lists a feature twice")
    return features


def _format_sources(feature: Feature) -> dict[str, Any]:
    names = [column.name for column in list_sources(feature)]
    return {"source": names[0], "sources": names} if len(names) > 1 else {"source": names[0]}


@functools.cache
def _get_parameter_types(transform_class: type[Transform]) -> dict[str, Any]:
    """Return the types of the fields that are stored as JSON."""
    types = get_type_hints(transform_class)
    omitted_names = ("inputs", *transform_class.lookup_field_names)
    return {
        item.name: types[item.name] for item in dataclasses.fields(transform_class) if item.name not in omitted_names
    }


def _read_column(entry: dict[str, Any], transforms: list[Transform]) -> Column:
    column = Column(entry["name"], entry["type"], entry["categorical"])
    if not (isinstance(column.name, str) and isinstance(column.sql_type, str)):
        raise TypeError
    if "transform" not in entry:
        return column
    if entry["transform"] < 0 or type(entry["part"]) not in (str, int):
        raise ValueError
    feature = transforms[entry["transform"]].create_feature(entry["part"])
    # A name is written into SQL unquoted.
    if (feature.name, feature.sql_type) != (column.name, column.sql_type):
        raise InvalidModelError(f"its feature {column.name!r:.100} is not what its transform computes")
    if not _format_sources(feature).items() <= entry.items():
        raise ValueError
    return dataclasses.replace(feature, is_categorical=bool(column.is_categorical))


def _read_transform(
    entry: dict[str, Any], inputs: tuple[Column, ...], lookups: pa.StructArray, index: int
) -> Transform:
    transform_class = TRANSFORMS[entry["kind"]]
    if not 1 <= len(inputs) <= transform_class.max_input_count:
        raise ValueError
    if len(inputs) > 1 and any(len(list_sources(column)) > 1 for column in inputs):
        raise ValueError
    types = _get_parameter_types(transform_class)
    parameters = {name: _read_parameter(entry[name], expected) for name, expected in types.items()}
    if not issubclass(transform_class, LearnedTransform):
        return transform_class(inputs, **parameters)
    description = f"{entry['kind']} of {', '.join(repr(column.name) for column in inputs)}"
    matches = [lookup for lookup in lookups if lookup.is_valid and lookup["transform"].as_py() == index]
    if len(matches) != 1:
        raise InvalidModelError(f"its column 'lookups' does not have one table for the {description}")
    try:
        lookup = _read_lookup(matches[0], len(inputs), len(parameters["score_labels"]))
        return transform_class(inputs, **parameters, **transform_class.import_lookup(lookup, inputs))
    except _PARSE_ERRORS:
        reason = f"its lookups for the {description} are not parallel lists of distinct keys and finite numbers"
        raise InvalidModelError(reason) from None


def _read_parameter(value: Any, expected_type: Any) -> Any:
    if get_origin(expected_type) is tuple and isinstance(value, list):
        return tuple(_read_parameter(element, expected_type.__args__[0]) for element in value)
    if type(value) is not expected_type:
        raise TypeError
    return value


def _read_lookup(entry: pa.StructScalar, key_count: int, score_count: int) -> Lookup:
    keys = tuple(entry[name].values for name in _KEY_FIELD_NAMES[:key_count])
    row_counts = entry["row_counts"].values
    scores = [values.values for values in entry["scores"]]
    if any(values.null_count or len(values) != len(row_counts) for values in (*keys, row_counts, *scores)):
        raise ValueError
    lookup = Lookup(keys, row_counts.to_numpy(), np.stack([values.to_numpy() for values in scores]))
    if len(scores) != score_count or not np.isfinite(lookup.scores).all() or lookup.row_counts.min() < 0:
        raise ValueError
    return lookup


def _check_input_types(features: list[Column]) -> None:
    """Compute the features of a row of NULLs, which fails for a part, type or parameter that a transform rejects."""
    plan = FeaturePlan(features)
    try:
        if any(isinstance(transform, LearnedTransform) for transform in plan.transforms):
            _compute_null_row.__wrapped__(tuple(plan.features))  # the cache would keep the tables alive
        else:
            _compute_null_row(tuple(plan.features))
    except TreeError:
        raise ValueError from None


@functools.lru_cache(maxsize=64)  # the groups of a model mostly have the same features
def _compute_null_row(features: tuple[Feature, ...]) -> None:
    FeaturePlan(features).compute_arrays(lambda column: pa.nulls(1, choose_arrow_type(column)))
