"""What a table's Arrow schema does not say by itself: each column's SQL type, and whether it is NOT NULL."""

import pyarrow as pa

from duckdb_tree.interfaces.flight.database import Cursor, format_qualified_name


def annotate_schema(cursor: Cursor, path: list[str], schema: pa.Schema, is_view: bool) -> pa.Schema:
    """Add nullability and Flight SQL's column metadata to the `schema` of the table or view at `path`."""
    if not len(schema):  # a view that no longer binds
        return schema
    columns = cursor.execute(f"DESCRIBE {format_qualified_name(*path)}").fetchall()
    fields = []
    for field, (_, type_name, allows_null, *_) in zip(schema, columns, strict=True):
        is_nullable = is_view or allows_null == "YES"  # DESCRIBE keeps a NOT NULL even through a view's outer join
        fields.append(_annotate_field(field, type_name, is_nullable))
    return pa.schema(fields)


def _annotate_field(field: pa.Field, type_name: str, is_nullable: bool) -> pa.Field:
    metadata = {"ARROW:FLIGHT:SQL:TYPE_NAME": type_name}
    if pa.types.is_decimal(field.type):
        metadata["ARROW:FLIGHT:SQL:PRECISION"] = str(field.type.precision)
        metadata["ARROW:FLIGHT:SQL:SCALE"] = str(field.type.scale)
    return field.with_nullable(is_nullable).with_metadata((field.metadata or {}) | metadata)
