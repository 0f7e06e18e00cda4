"""DuckDB's scalar types in the terms of ODBC and JDBC, as the response to CommandGetXdbcTypeInfo."""

from typing import Any

import pyarrow as pa

# Values of the protocol's enums.
_BIT = -7
_TINYINT = -6
_BIGINT = -5
_VARBINARY = -3
_DECIMAL = 3
_INTEGER = 4
_SMALLINT = 5
_REAL = 7
_DOUBLE = 8
_DATETIME = 9
_INTERVAL = 10
_VARCHAR = 12
_DATE = 91
_TIME = 92
_TIMESTAMP = 93
_NULLABLE = 1
_SEARCHABLE_BASIC = 2
_SEARCHABLE_FULL = 3

_SCHEMA = pa.schema(
    [
        pa.field("type_name", pa.string(), False),
        pa.field("data_type", pa.int32(), False),
        pa.field("column_size", pa.int32()),
        pa.field("literal_prefix", pa.string()),
        pa.field("literal_suffix", pa.string()),
        pa.field("create_params", pa.list_(pa.field("item", pa.string(), False))),
        pa.field("nullable", pa.int32(), False),
        pa.field("case_sensitive", pa.bool_(), False),
        pa.field("searchable", pa.int32(), False),
        pa.field("unsigned_attribute", pa.bool_()),
        pa.field("fixed_prec_scale", pa.bool_(), False),
        pa.field("auto_increment", pa.bool_()),
        pa.field("local_type_name", pa.string()),
        pa.field("minimum_scale", pa.int32()),
        pa.field("maximum_scale", pa.int32()),
        pa.field("sql_data_type", pa.int32(), False),
        pa.field("datetime_subcode", pa.int32()),
        pa.field("num_prec_radix", pa.int32()),
        pa.field("interval_precision", pa.int32()),
    ]
)

type _Row = dict[str, Any]


def _describe_type(name: str, data_type: int, column_size: int | None, **fields: object) -> _Row:
    identity = {"type_name": name, "data_type": data_type, "sql_data_type": data_type, "column_size": column_size}
    defaults = {"nullable": _NULLABLE, "case_sensitive": False, "searchable": _SEARCHABLE_BASIC}
    return identity | defaults | {"fixed_prec_scale": False} | fields


def _describe_number(name: str, data_type: int, precision: int, radix: int = 10, **fields: object) -> _Row:
    scales = {"minimum_scale": 0, "maximum_scale": 0} if radix == 10 else {}
    traits = {"num_prec_radix": radix, "unsigned_attribute": name.startswith("U"), "auto_increment": False}
    return _describe_type(name, data_type, precision, **scales | traits | fields)


def _describe_quoted_type(name: str, data_type: int, column_size: int | None = None, **fields: object) -> _Row:
    prefix = "'" if name == "VARCHAR" else f"{name} '"
    return _describe_type(name, data_type, column_size, literal_prefix=prefix, literal_suffix="'", **fields)


def _describe_datetime(name: str, data_type: int, column_size: int, subcode: int) -> _Row:
    scales = {} if data_type == _DATE else {"minimum_scale": 6, "maximum_scale": 6}
    traits = {"sql_data_type": _DATETIME, "datetime_subcode": subcode}
    return _describe_quoted_type(name, data_type, column_size, **scales, **traits)


_TYPES = [
    _describe_type("BOOLEAN", _BIT, 1),
    _describe_number("TINYINT", _TINYINT, 3),
    _describe_number("UTINYINT", _TINYINT, 3),
    _describe_number("SMALLINT", _SMALLINT, 5),
    _describe_number("USMALLINT", _SMALLINT, 5),
    _describe_number("INTEGER", _INTEGER, 10),
    _describe_number("UINTEGER", _INTEGER, 10),
    _describe_number("BIGINT", _BIGINT, 19),
    _describe_number("UBIGINT", _BIGINT, 20),
    _describe_number("DECIMAL", _DECIMAL, 38, maximum_scale=38, create_params=["precision", "scale"]),
    _describe_number("HUGEINT", _DECIMAL, 38),  # as Arrow's decimal128(38, 0)
    _describe_number("FLOAT", _REAL, 24, radix=2),
    _describe_number("DOUBLE", _DOUBLE, 53, radix=2),
    _describe_quoted_type("VARCHAR", _VARCHAR, case_sensitive=True, searchable=_SEARCHABLE_FULL),
    _describe_quoted_type("BLOB", _VARBINARY),
    _describe_quoted_type("INTERVAL", _INTERVAL),
    _describe_datetime("DATE", _DATE, 10, subcode=1),
    _describe_datetime("TIME", _TIME, 15, subcode=2),
    _describe_datetime("TIMESTAMP", _TIMESTAMP, 26, subcode=3),
    _describe_datetime("TIMESTAMP WITH TIME ZONE", _TIMESTAMP, 32, subcode=5),
]


def build_type_info(data_type: int | None) -> pa.Table:
    """Return the types that have this XDBC `data_type`, or all if it is None."""
    rows = [row for row in _TYPES if data_type in (None, row["data_type"])]
    return pa.Table.from_pylist(sorted(rows, key=lambda row: (row["data_type"], row["type_name"])), _SCHEMA)
