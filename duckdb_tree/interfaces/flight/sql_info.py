"""The server's capabilities, as the response to CommandGetSqlInfo. The codes are Flight SQL's SqlInfo enum."""

from collections.abc import Sequence
from importlib.metadata import version

import pyarrow as pa

from duckdb_tree.data.casts import get_reserved_keywords
from duckdb_tree.interfaces.flight.limits import ServerLimits


class _Int64(int):
    """The JDBC driver fails on an integer of another width than it expects."""


# For each Python type of an entry, the member of the protocol's union.
_UNION_FIELDS: dict[type, pa.Field] = {
    str: pa.field("string_value", pa.string()),
    bool: pa.field("bool_value", pa.bool_()),
    _Int64: pa.field("bigint_value", pa.int64()),
    int: pa.field("int32_bitmask", pa.int32()),
    list: pa.field("string_list", pa.list_(pa.string())),
    dict: pa.field("int32_to_int32_list_map", pa.map_(pa.int32(), pa.list_(pa.int32()))),
}
_CASE_INSENSITIVE = 1
_NO_TRANSACTIONS = 0
_REPEATABLE_READ = 3  # the standard's nearest level to DuckDB's snapshot isolation
_MAX_SIZE_CODES = [code for code in range(541, 562) if code != 556]

# The JDBC driver reads an absent entry as false or, in older versions, fails on it.
_DIALECT_ENTRIES: dict[int, object] = {
    500: False,  # can create catalogs
    503: _CASE_INSENSITIVE,  # identifiers
    504: '"',  # identifier quote character
    505: _CASE_INSENSITIVE,  # quoted identifiers
    506: True,  # all tables are selectable
    507: 3,  # NULLs sort at the end, in either direction
    # The numeric, string, system and datetime functions that have the name and the meaning that X/Open gives them.
    509: [
        *("ABS", "ACOS", "ASIN", "ATAN", "ATAN2", "CEILING", "COS", "COT", "DEGREES", "EXP", "FLOOR", "LOG10", "MOD"),
        *("PI", "POWER", "RADIANS", "ROUND", "SIGN", "SIN", "SQRT", "TAN"),
    ],
    510: ["ASCII", "CONCAT", "LCASE", "LEFT", "LTRIM", "REPEAT", "REPLACE", "RIGHT", "RTRIM", "SUBSTRING", "UCASE"],
    511: ["USER"],
    512: ["DAYNAME", "DAYOFMONTH", "DAYOFYEAR", "HOUR", "MINUTE", "MONTH", "MONTHNAME", "NOW", "QUARTER", "YEAR"],
    513: "\\",  # escape character in patterns
    514: "$",  # further characters in unquoted identifiers
    515: True,  # column aliases
    516: True,  # NULL plus a value is NULL
    517: {},  # no CONVERT function
    518: True,  # table aliases
    519: False,  # a table alias must differ from the table names
    520: True,  # expressions in ORDER BY
    521: True,  # ORDER BY columns that are not selected
    522: 0b11,  # GROUP BY columns that are not selected, or further ones
    523: True,  # LIKE … ESCAPE
    524: True,  # NOT NULL columns
    525: 0b11,  # ODBC's minimum and core grammars
    526: 0b1,  # SQL-92's entry level
    527: True,  # integrity constraints
    528: 0b110,  # limited and full outer joins; the protocol says an ordinal, but Arrow's Java code uses a bitmask
    529: "schema",
    530: "macro",  # the term for a procedure
    531: "database",  # the term for a catalog
    532: True,  # a qualified name starts with the catalog
    533: 0b11,  # schemas in calls and index definitions
    534: 0b11,  # catalogs in the same
    535: 0,  # positioned updates and deletes
    536: False,  # SELECT … FOR UPDATE
    537: False,  # stored procedures
    538: 0b1111,  # subqueries in comparisons, EXISTS, IN and quantified comparisons
    539: True,  # correlated subqueries
    540: 0b11,  # UNION and UNION ALL
    **dict.fromkeys(_MAX_SIZE_CODES, _Int64(0)),  # no known limit
    556: False,  # the maximum row size includes BLOBs
    565: False,  # DDL commits its transaction
    566: False,  # DDL is ignored in a transaction
    567: 0b10,  # result sets are forward-only
    568: 0,
    569: 0b10,  # a forward-only result set is read-only
    570: 0,
    571: 0,
    572: True,  # batch updates
    573: False,  # savepoints
    574: False,  # named parameters of stored procedures
    575: False,  # LOB locators update a copy
    576: False,  # functions in the call syntax of stored procedures
}


def build_sql_info(requested_codes: Sequence[int], read_only: bool, limits: ServerLimits, user_agent: str) -> pa.Table:
    """Return the entries for `requested_codes`, or all if it is empty."""
    timeout_milliseconds = int(limits.idle_timeout_seconds * 1000)
    # The JDBC driver's commit and rollback send nothing, so a tool must not offer them. It has no user agent before
    # 19.0, so only a client that is known to send them is told that they work.
    can_roll_back = "ADBC" in user_agent
    isolation_level = _REPEATABLE_READ if can_roll_back else _NO_TRANSACTIONS
    entries = _DIALECT_ENTRIES | {
        0: "duckdb-tree",  # server name
        1: version("duckdb-tree"),
        2: pa.__version__,
        3: read_only,
        4: True,  # supports SQL
        5: False,  # supports Substrait
        8: 1,  # supports transactions, without savepoints
        9: True,  # supports cancellation
        10: True,  # supports bulk ingest; a read-only server does into temporary tables
        11: True,  # supports it in a transaction
        100: timeout_milliseconds,  # of prepared statements
        101: timeout_milliseconds,  # of transactions
        501: not read_only,  # can create schemas
        502: not read_only,  # can create tables
        508: sorted(map(str.upper, get_reserved_keywords())),
        562: _Int64(isolation_level),  # the default; the protocol says int32, but the JDBC driver casts it to Long
        563: can_roll_back,
        564: 1 << isolation_level,  # all isolation levels
    }
    codes = sorted(code for code in entries if not requested_codes or code in requested_codes)
    values = _create_union_array([entries[code] for code in codes])
    schema = pa.schema([pa.field("info_name", pa.uint32(), False), pa.field("value", values.type, False)])
    return pa.table([pa.array(codes, pa.uint32()), values], schema=schema)


def _create_union_array(values: list[object]) -> pa.UnionArray:
    values_by_type: dict[type, list[object]] = {python_type: [] for python_type in _UNION_FIELDS}
    type_codes = []
    offsets = []
    for value in values:
        type_codes.append([*_UNION_FIELDS].index(type(value)))
        offsets.append(len(values_by_type[type(value)]))
        values_by_type[type(value)].append(value)
    children = [pa.array(values_by_type[python_type], field.type) for python_type, field in _UNION_FIELDS.items()]
    names = [field.name for field in _UNION_FIELDS.values()]
    return pa.UnionArray.from_dense(pa.array(type_codes, pa.int8()), pa.array(offsets, pa.int32()), children, names)
