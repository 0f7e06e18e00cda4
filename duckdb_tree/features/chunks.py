"""The one place in which features are computed: a chunk gets them as further columns."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.data.column_matching import match_columns
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.column_views import Chunk, Field
from duckdb_tree.features.base import Feature, Transform, list_all_sources
from duckdb_tree.features.input_types import convert_input
from duckdb_tree.runtime.jit import Array


class FeaturePlan:
    """Computes the derived ones among some features, for chunks that have the same fields. It is thread-safe."""

    def __init__(self, columns: Iterable[Column], time_zone: str | None = None) -> None:
        """`time_zone` is the session's, if known."""
        self.features = [column for column in columns if isinstance(column, Feature)]
        self.sources = list_all_sources(self.features)
        self._time_zone = time_zone
        # A transform follows those of its inputs, and computes all of its parts at once.
        self._steps: dict[Transform, dict[Feature, None]] = defaultdict(dict)
        for feature in self.features:
            self._add_step(feature)
        self._binding: tuple[list[Field], list[int]] | None = None  # the fields, and the sources' indices among them

    @property
    def transforms(self) -> list[Transform]:
        """Each follows the transforms of its inputs."""
        return list(self._steps)

    def extend_fields(self, fields: list[Field], container: str) -> list[Field]:
        """Return the fields that `extend_chunk` gives a chunk with `fields`."""
        if not self.features:
            return fields
        empty_arrays = [pa.nulls(0, field.arrow_type) for field in fields]
        chunk = ArrowChunk(pa.StructArray.from_arrays(empty_arrays, names=[field.name for field in fields]))
        self._binding = fields, match_columns(self.sources, fields, container=container)
        return self.extend_chunk(chunk).get_fields()

    def extend_chunk(self, chunk: Chunk, container: str = "the source") -> Chunk:
        """Return a chunk with a further field for each feature, under its name."""
        if not self.features:
            return chunk
        if self._binding is None:
            fields = chunk.get_fields()
            self._binding = fields, match_columns(self.sources, fields, container=container)
        fields, field_indices = self._binding
        source_arrays = chunk.read_arrow_columns(field_indices)
        array_by_name = {source.name: array for source, array in zip(self.sources, source_arrays, strict=True)}
        arrays = self._compute_chunk_arrays(chunk, array_by_name)
        derived = pa.StructArray.from_arrays(arrays, names=[feature.name for feature in self.features])
        return ExtendedChunk(chunk, fields, ArrowChunk(derived))

    def compute_arrays(self, read_source: Callable[[Column], pa.Array]) -> list[pa.Array]:
        """Return the values of `features`."""
        arrays: dict[Column, pa.Array] = {}

        @functools.cache
        def read_input(column: Column) -> pa.Array:
            array = arrays[column] if isinstance(column, Feature) else read_source(column)
            return convert_input(array, column, self._time_zone)

        for transform, features in self._steps.items():
            inputs = list(map(read_input, transform.inputs))
            results = transform.compute_arrays(inputs, [feature.part for feature in features])
            arrays.update(zip(features, results, strict=True))
        return [arrays[feature] for feature in self.features]

    def _compute_chunk_arrays(self, chunk: Chunk, sources: dict[str, pa.Array]) -> list[pa.Array]:
        return self.compute_arrays(lambda column: sources[column.name])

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
