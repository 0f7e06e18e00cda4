"""Flight SQL's metadata commands, with the result schemas and sort orders that the protocol specifies."""

from collections.abc import Callable, Sequence
from typing import Any

import duckdb
import pyarrow as pa
from proto import Message

from duckdb_tree.interfaces.flight import messages
from duckdb_tree.interfaces.flight.column_metadata import annotate_schema
from duckdb_tree.interfaces.flight.database import Cursor, format_qualified_name
from duckdb_tree.interfaces.flight.results import decode_schema
from duckdb_tree.interfaces.flight.type_info import build_type_info

_TABLE_TYPES = ["LOCAL TEMPORARY", "TABLE", "VIEW"]
_NO_ACTION = 3  # the only update and delete rule that DuckDB's foreign keys support
_KEY_FIELDS = "catalog_name?", "db_schema_name?", "table_name", "column_name"
_SCHEMA_FILTER = r"""
    database_name <> 'system' AND coalesce(database_name = $catalog, true)
    AND schema_name LIKE coalesce($schema, '%') ESCAPE '\'
"""
_TABLES_QUERY = rf"""
    SELECT * FROM (
        SELECT database_name, schema_name, table_name, if(temporary, 'LOCAL TEMPORARY', 'TABLE') AS type
        FROM system.main.duckdb_tables()
        UNION ALL
        SELECT database_name, schema_name, view_name, 'VIEW' FROM system.main.duckdb_views() WHERE NOT internal
    )
    WHERE {_SCHEMA_FILTER} AND table_name LIKE coalesce($table, '%') ESCAPE '\' AND list_contains($types, type)
        AND NOT starts_with(table_name, '__tree_')
    ORDER BY ALL
"""


def _create_schema(*fields: str, **types: pa.DataType) -> pa.Schema:
    """A field is a string unless `types` names it, and is nullable only if its name ends in '?'."""
    names = [field.removesuffix("?") for field in fields]
    return pa.schema(pa.field(name, types.get(name, pa.string()), f"{name}?" in fields) for name in names)


def _fetch_table(cursor: Cursor, schema: pa.Schema, query: str, /, **parameters: object) -> pa.Table:
    return cursor.sql(query, params=parameters or None).to_arrow_table().rename_columns(schema.names).cast(schema)


def find_tables(cursor: Cursor, filters: Sequence[str | None], types: Sequence[str] = ()) -> pa.Table:
    """`filters` holds a catalog name, a LIKE pattern for the schema and one for the table. None matches anything."""
    schema = _create_schema("catalog_name?", "db_schema_name?", "table_name", "table_type")
    parameters = dict(zip(("catalog", "schema", "table"), filters, strict=True))
    return _fetch_table(cursor, schema, _TABLES_QUERY, types=[*types] or _TABLE_TYPES, **parameters)


def fetch_table_schema(cursor: Cursor, *path: str) -> pa.Schema:
    return cursor.sql(f"FROM {format_qualified_name(*path)} LIMIT 0").to_arrow_table().schema


def fetch_table_schema_or_empty(cursor: Cursor, *path: str) -> pa.Schema:
    """Return an empty schema for a view that no longer binds, so that it does not fail a whole listing."""
    try:
        return fetch_table_schema(cursor, *path)
    except duckdb.CatalogException, duckdb.BinderException, duckdb.PermissionException, duckdb.IOException:
        return pa.schema([])


def _get_optional_fields(command: Message, *field_names: str) -> list[Any]:
    """Return the fields' values, with None for an unset field, which differs from an empty one."""
    return [getattr(command, name) if name in command else None for name in field_names]


def _list_catalogs(cursor: Cursor, command: Message) -> pa.Table:
    query = "SELECT database_name FROM system.main.duckdb_databases() WHERE database_name <> 'system' ORDER BY 1"
    return _fetch_table(cursor, _create_schema("catalog_name"), query)


def _list_schemas(cursor: Cursor, command: Message) -> pa.Table:
    query = f"SELECT database_name, schema_name FROM system.main.duckdb_schemas() WHERE {_SCHEMA_FILTER} ORDER BY ALL"
    schema = _create_schema("catalog_name?", "db_schema_name")
    catalog, schema_pattern = _get_optional_fields(command, "catalog", "db_schema_filter_pattern")
    return _fetch_table(cursor, schema, query, catalog=catalog, schema=schema_pattern)


def _list_tables(cursor: Cursor, command: Message) -> pa.Table:
    filters = _get_optional_fields(command, "catalog", "db_schema_filter_pattern", "table_name_filter_pattern")
    tables = find_tables(cursor, filters, command.table_types)
    if not command.include_schema:
        return tables
    schemas = [_serialize_table_schema(cursor, table) for table in tables.to_pylist()]
    return tables.append_column(pa.field("table_schema", pa.binary(), nullable=False), [pa.array(schemas, pa.binary())])


def _serialize_table_schema(cursor: Cursor, table: dict[str, str]) -> bytes:
    path = [table["catalog_name"], table["db_schema_name"], table["table_name"]]
    schema = decode_schema(fetch_table_schema_or_empty(cursor, *path))
    return annotate_schema(cursor, path, schema, is_view=table["table_type"] == "VIEW").serialize().to_pybytes()


def _get_table_path(command: Message, prefix: str = "") -> list[str | None]:
    return _get_optional_fields(command, f"{prefix}catalog", f"{prefix}db_schema", f"{prefix}table")


def _format_path_filter(parameter: str, table_column: str) -> str:
    """Return SQL that matches a table against the list [catalog, schema, table] in `$parameter`. NULL matches any."""
    columns = enumerate(("database_name", "schema_name", table_column), start=1)
    return " AND ".join(f"coalesce({column} = (${parameter}::VARCHAR[])[{index}], true)" for index, column in columns)


def _list_primary_keys(cursor: Cursor, command: Message) -> pa.Table:
    schema = _create_schema(*_KEY_FIELDS, "key_name?", "key_sequence", key_sequence=pa.int32())
    query = f"""
        SELECT database_name, schema_name, table_name, unnest(constraint_column_names), constraint_name,
            generate_subscripts(constraint_column_names, 1)
        FROM system.main.duckdb_constraints()
        WHERE constraint_type = 'PRIMARY KEY' AND {_format_path_filter("path", "table_name")}
        ORDER BY 1, 2, 3, 5, 6
    """
    return _fetch_table(cursor, schema, query, path=_get_table_path(command))


def _list_foreign_keys(cursor: Cursor, parent: list[str | None], child: list[str | None], order_by: str) -> pa.Table:
    key_fields = [f"{prefix}_{field}" for prefix in ("pk", "fk") for field in _KEY_FIELDS]
    fields = *key_fields, "key_sequence", "fk_key_name?", "pk_key_name?", "update_rule", "delete_rule"
    schema = _create_schema(*fields, key_sequence=pa.int32(), update_rule=pa.uint8(), delete_rule=pa.uint8())
    # DuckDB requires the parent and the child table to be in the same schema.
    query = f"""
        SELECT database_name, schema_name, referenced_table, unnest(referenced_column_names),
            database_name, schema_name, table_name, unnest(constraint_column_names),
            generate_subscripts(constraint_column_names, 1), constraint_name, NULL::VARCHAR, {_NO_ACTION}, {_NO_ACTION}
        FROM system.main.duckdb_constraints()
        WHERE constraint_type = 'FOREIGN KEY'
            AND {_format_path_filter("parent", "referenced_table")} AND {_format_path_filter("child", "table_name")}
        ORDER BY database_name, schema_name, {order_by}, constraint_name, 9
    """
    return _fetch_table(cursor, schema, query, parent=parent, child=child)


METADATA_HANDLERS: dict[type[Message], Callable[[Cursor, Message], pa.Table]] = {
    messages.CommandGetXdbcTypeInfo: lambda cursor, command: build_type_info(
        *_get_optional_fields(command, "data_type")
    ),
    messages.CommandGetCatalogs: _list_catalogs,
    messages.CommandGetDbSchemas: _list_schemas,
    messages.CommandGetTables: _list_tables,
    messages.CommandGetTableTypes: lambda cursor, command: pa.table(
        [_TABLE_TYPES], schema=_create_schema("table_type")
    ),
    messages.CommandGetPrimaryKeys: _list_primary_keys,
    messages.CommandGetImportedKeys: lambda cursor, command: _list_foreign_keys(
        cursor, parent=[], child=_get_table_path(command), order_by="referenced_table"
    ),
    messages.CommandGetExportedKeys: lambda cursor, command: _list_foreign_keys(
        cursor, parent=_get_table_path(command), child=[], order_by="table_name"
    ),
    messages.CommandGetCrossReference: lambda cursor, command: _list_foreign_keys(
        cursor, _get_table_path(command, "pk_"), _get_table_path(command, "fk_"), order_by="referenced_table"
    ),
}
