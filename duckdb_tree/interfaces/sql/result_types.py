"""The SQL types of results, derived from their Arrow schemas."""

from typing import Any

import pyarrow as pa

from duckdb_tree.data.column_matching import find_column_indices, fold_case
from duckdb_tree.evaluation.schemas import FOLD_METRICS_SCHEMA
from duckdb_tree.interfaces.sql.reports import REPORTS
from duckdb_tree.interfaces.sql.source_columns import parse_row_type
from duckdb_tree.model.node_table.schema import LOOKUPS_FIELD, NAIVE_BAYES_SCHEMA, NODE_SCHEMA, STREAM_STATE_SCHEMA
from duckdb_tree.training.histogram.schemas import BITMAP_SCHEMA, COUNT_TABLE_SCHEMA

# A UDF has one return type, so each result schema needs its own UDF to fetch the rows of a job's result.
ROW_TYPE_BY_FETCH_UDF = {
    "__tree_fetch_node": pa.struct(NODE_SCHEMA),
    "__tree_fetch_boosted_node": pa.struct([*NODE_SCHEMA, LOOKUPS_FIELD]),
    "__tree_fetch_nbtree_node": pa.struct([*NODE_SCHEMA, *NAIVE_BAYES_SCHEMA]),
    "__tree_fetch_stream_node": pa.struct([*NODE_SCHEMA, *NAIVE_BAYES_SCHEMA, *STREAM_STATE_SCHEMA]),
    "__tree_fetch_bitmap": pa.struct(BITMAP_SCHEMA),
    "__tree_fetch_count": pa.struct(COUNT_TABLE_SCHEMA),
    "__tree_fetch_fold_metrics": pa.struct(FOLD_METRICS_SCHEMA),
    **{spec.fetch_udf_name: pa.struct(spec.schema) for spec in REPORTS},
}

# Each prediction in three types, of which the `predict` macro takes the one that it can cast fastest.
PREDICTION_TYPE = pa.struct({"text": pa.string(), "integer": pa.int64(), "double": pa.float64()})
INTERVAL_TYPE = pa.struct({"lower": pa.float64(), "upper": pa.float64()})
PROBABILITIES_TYPE = pa.map_(pa.string(), pa.float64())
LABEL, PROBABILITY, PROBABILITIES = range(3)  # the kinds of output of the prediction functions

_SQL_TYPE_BY_ARROW_TYPE = {
    pa.bool_(): "BOOLEAN",
    pa.int32(): "INTEGER",
    pa.int64(): "BIGINT",
    pa.float64(): "DOUBLE",
    pa.string(): "VARCHAR",
}
JSON_FIELD_NAME = "info"
_SQL_TYPE_BY_FIELD_NAME = {JSON_FIELD_NAME: "JSON", "bitmap": "BIT"}  # types that Arrow has only as extensions


def choose_prediction_field(sql_type: str) -> str:
    """Return the field of PREDICTION_TYPE that is cheapest to cast to `sql_type`."""
    if sql_type in ("BOOLEAN", "BIGINT", "INTEGER", "SMALLINT", "TINYINT", "UINTEGER", "USMALLINT", "UTINYINT"):
        return "integer"
    return "double" if sql_type == "DOUBLE" else "text"


def choose_target_field(row_type: str, target: Any, task: Any, categorical: Any) -> str:
    """Return the field whose type `__tree_prediction_type` takes. The arguments are not yet validated."""
    columns = parse_row_type(row_type)
    if (index := find_column_indices([str(target)], columns)[0]) is None:
        return "__tree_text"
    column = columns[index]
    categorical_names = categorical if isinstance(categorical, list) else []
    if task is not None:
        is_regression = str(task).lower() == "regression"
    else:
        is_categorical = fold_case(column.name) in (fold_case(str(name)) for name in categorical_names)
        is_regression = not is_categorical and column.sql_type.startswith(("DECIMAL", "FLOAT"))
    if is_regression:
        return "__tree_double"
    return "__tree_text" if column.sql_type == "ENUM" else column.name


def format_sql_type(arrow_type: pa.DataType) -> str:
    if pa.types.is_struct(arrow_type):
        sql_types = {
            field.name: _SQL_TYPE_BY_FIELD_NAME.get(field.name) or format_sql_type(field.type) for field in arrow_type
        }
        return f"STRUCT({', '.join(f'"{name}" {sql_type}' for name, sql_type in sql_types.items())})"
    if pa.types.is_map(arrow_type):
        return f"MAP({format_sql_type(arrow_type.key_type)}, {format_sql_type(arrow_type.item_type)})"
    if pa.types.is_list(arrow_type):
        return f"{format_sql_type(arrow_type.value_type)}[]"
    return _SQL_TYPE_BY_ARROW_TYPE[arrow_type]
