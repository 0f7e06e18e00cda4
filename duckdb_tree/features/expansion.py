"""The features that a column gets for its type, before any of its values are read."""

from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.features.base import Feature
from duckdb_tree.features.registry import TRANSFORMS
from duckdb_tree.options import Options


def expand_column(column: Column, options: Options) -> list[Column]:
    """Return the column itself, if trees can read its type, and the features that derive from it."""
    features = [] if column.type_category is TypeCategory.OTHER else [column]
    if not may_derive_features(column, options):
        return features
    for transform_class in TRANSFORMS.values():
        for feature in transform_class.derive_features(column, options.session_time_zone):
            features += expand_column(feature, options) if _is_expandable(feature) else [feature]
    return features


def may_derive_features(column: Column, options: Options) -> bool:
    """A derived feature of a constrained column could move against the constraint."""
    constrained_names = {fold_case(name) for name, direction in (options.monotone or {}).items() if direction}
    return bool(options.derived_features) and fold_case(column.name) not in constrained_names


def _is_expandable(feature: Feature) -> bool:
    return feature.transform.is_projection
