"""Display of a model in a notebook or a terminal."""

from dataclasses import dataclass

import duckdb

from duckdb_tree.data.literals import format_text_literal


@dataclass(frozen=True)
class ModelDisplay:
    """A notebook shows `svg`. A terminal and `print` show `text`."""

    text: str
    svg: str

    def __repr__(self) -> str:
        return self.text

    def _repr_svg_(self) -> str:
        return self.svg


def show_model(
    connection: duckdb.DuckDBPyConnection, model: str, *, tree_id: int | None = None, max_depth: int | None = None
) -> ModelDisplay:
    """Return the `tree_text` and `tree_svg` of a model, which is a relation's name or a path, as in SQL."""
    if not isinstance(model, str):
        reason = f"model must be a name or a path as a str, got a {type(model).__name__}"
        raise TypeError(f"show_model: {reason}; name a data frame or a relation with connection.register.")
    name = format_text_literal(model)
    query = f"SELECT tree_text({name}, tree_id := $1), tree_svg({name}, tree_id := $1, max_depth := $2)"
    return ModelDisplay(*_fetch_row(connection, query, [tree_id, max_depth]))


def _fetch_row(_connection: duckdb.DuckDBPyConnection, _query: str, _parameters: list[int | None]) -> tuple[str, str]:
    """DuckDB looks for a missing table among the calling frame's variables, so none here is named `model`."""
    return _connection.execute(_query, _parameters).fetchall()[0]
