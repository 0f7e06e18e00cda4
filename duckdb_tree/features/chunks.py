"""The one place in which features are computed: a chunk gets them as further columns."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.data.column_matching import match_columns
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.column_views import Chunk, Field
from duckdb_tree.features.base import Feature, Transform, list_sources
from duckdb_tree.runtime.jit import Array


class FeaturePlan:
    """Computes the derived ones among some features, for chunks that have the same fields. It is thread-safe."""

    def __init__(self, columns: Iterable[Column]) -> None:
        self.features = [column for column in columns if isinstance(column, Feature)]
        self.sources = list(dict.fromkeys(source for feature in self.features for source in list_sources(feature)))
        # A transform follows those of its inputs, and computes all of its parts at once.
        self._steps: dict[Transform, dict[Feature, None]] = defaultdict(dict)
        for feature in self.features:
            self._add_step(feature)
        self._binding: tuple[list[Field], list[int]] | None = None  # the fields, and the sources' indices among them

    def extend_chunk(self, chunk: Chunk, container: str = "the source") -> Chunk:
        """Return a chunk with a further field for each feature, under its name."""
        if not self.features:
            return chunk
        if self._binding is None:
            fields = chunk.get_fields()
            self._binding = fields, match_columns(self.sources, fields, container=container)
        fields, field_indices = self._binding
        source_arrays = dict(zip(self.sources, chunk.read_arrow_columns(field_indices), strict=True))
        arrays = self.compute_arrays(source_arrays.__getitem__)
        derived = pa.StructArray.from_arrays(arrays, names=[feature.name for feature in self.features])
        return ExtendedChunk(chunk, fields, ArrowChunk(derived))

    def compute_arrays(self, read_source: Callable[[Column], pa.Array]) -> list[pa.Array]:
        """Return the values of `features`."""
        arrays = {source: read_source(source) for source in self.sources}
        for transform, features in self._steps.items():
            inputs = [arrays[column] for column in transform.inputs]
            results = transform.compute_arrays(inputs, [feature.part for feature in features])
            arrays.update(zip(features, results, strict=True))
        return [arrays[feature] for feature in self.features]

    def _add_step(self, feature: Feature) -> None:
        for column in feature.transform.inputs:
            if isinstance(column, Feature):
                self._add_step(column)
        self._steps[feature.transform][feature] = None


class ExtendedChunk:
    """A `Chunk` with the fields of `base`, and then those of `derived`."""

    def __init__(self, base: Chunk, base_fields: list[Field], derived: ArrowChunk) -> None:
        self._base = base
        self._base_fields = base_fields
        self._derived = derived

    def __len__(self) -> int:
        return len(self._derived)

    def get_fields(self) -> list[Field]:
        return self._base_fields + self._derived.get_fields()

    def bind_column_views(self, column_views: Array) -> None:
        is_derived = column_views["field_index"] >= len(self._base_fields)
        _bind_some_views(self._base, column_views, ~is_derived, 0)
        _bind_some_views(self._derived, column_views, is_derived, len(self._base_fields))

    def read_arrow_columns(self, field_indices: Sequence[int]) -> list[pa.Array]:
        """Only the fields of `base` can be read."""
        return self._base.read_arrow_columns(field_indices)


def _bind_some_views(chunk: Chunk, column_views: Array, is_selected: Array, first_field: int) -> None:
    indices = np.flatnonzero(is_selected)
    views = column_views.take(indices)
    views["field_index"] -= first_field
    chunk.bind_column_views(views)
    views["field_index"] += first_field
    column_views.put(indices, views)
