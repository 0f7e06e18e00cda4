"""Reads a column of numbers that is not a feature, such as an exposure or a cost."""

from duckdb_tree.data.column_matching import find_column
from duckdb_tree.data.column_types import TypeCategory
from duckdb_tree.data.column_views import Chunk, Field, create_column_views
from duckdb_tree.data.dictionary import CategoryDictionary
from duckdb_tree.errors import TreeError
from duckdb_tree.runtime.jit import Array


class NumberReader:
    """Bound to chunks that have the given `fields`. It is thread-safe. `role` and `container` appear in errors."""

    def __init__(self, name: str, fields: list[Field], *, role: str, container: str = "the source") -> None:
        self.name = name
        index = find_column(name, fields, role=role, container=container)
        field = fields[index]
        if field.type_category is not TypeCategory.NUMBER and not field.is_null_type:
            raise TreeError(f"{role} {field.name!r} is {field.type_category}", "cast it to a number")
        self._column_views = create_column_views(fields, [index], [False])
        self._dictionary = CategoryDictionary(1)  # it stays empty

    def read_values(self, chunk: Chunk) -> Array:
        """Return float64 (row_count,), with NaN for NULL."""
        views = self._column_views.copy()
        chunk.bind_column_views(views)
        return self._dictionary.encode_view(0, views, len(chunk))
