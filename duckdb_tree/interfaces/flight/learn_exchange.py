"""DoExchange on the path ['learn', model]: test-then-train on each batch, in one transaction per batch."""

import csv
from typing import Any

import pyarrow as pa

from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.flight.arrays import validate_and_normalize_array
from duckdb_tree.interfaces.flight.calls import Call
from duckdb_tree.interfaces.flight.database import Cursor, format_qualified_name
from duckdb_tree.interfaces.flight.session import Session
from duckdb_tree.interfaces.flight.session_manager import SessionManager
from duckdb_tree.interfaces.flight.uploads import TablePath, find_table_paths, lock_table, register_view
from duckdb_tree.learners.registry import LEARNERS

_LEARNER = LEARNERS["stream"]


def run_learn_exchange(call: Call, sessions: SessionManager, reader: Any, writer: Any, model_name: str) -> None:
    """Predictions come from the model before the batch. They are sent once it is updated, as the acknowledgment."""
    with sessions.acquire_session(call) as session:
        session.check_session_valid()
        model_table = _resolve_table_path(session.cursor, model_name)
        query = "SELECT prediction FROM query_table(?) LIMIT 0"
        schema = session.cursor.sql(query, params=[format_qualified_name(*model_table)]).to_arrow_table().schema
    writer.begin(schema)
    for chunk in reader:
        if (batch := chunk.data) is not None:
            rows = pa.table([validate_and_normalize_array(array) for array in batch.columns], names=batch.schema.names)
            with sessions.acquire_session(call) as session, lock_table(call, model_table):
                predictions = _predict_and_update(call, session, model_table, rows)
            writer.write_with_metadata(pa.record_batch([predictions], schema=schema), chunk.app_metadata or b"")


def _predict_and_update(call: Call, session: Session, model_table: TablePath, rows: pa.Table) -> pa.Array:
    model_name = format_qualified_name(*model_table)
    table_kind = "TEMP TABLE" if model_table.catalog == "temp" else "TABLE"
    replace_model = f"CREATE OR REPLACE {table_kind} {model_name}"
    with register_view(session, rows) as view_name, session.ensure_transaction():
        query = f"SELECT predict(?, __tree_batch) FROM {view_name} AS __tree_batch"
        predictions = session.cursor.sql(query, params=[model_name]).to_arrow_table()[0].combine_chunks()
        session.cursor.execute(f"{replace_model} AS FROM {_LEARNER.update_function}(?, ?)", [model_name, view_name])
        call.raise_if_cancelled()
    return predictions


def _resolve_table_path(cursor: Cursor, name: str) -> TablePath:
    """Qualify `name`, so that the table replaced is the table read. As in SQL, a temporary table takes precedence."""
    parts = next(csv.reader([name], delimiter=".")) if name and name.isprintable() else [name]
    [(current_schema,)] = cursor.execute("SELECT current_schema()").fetchall()
    for path in find_table_paths(cursor, *parts):
        if len(parts) > 1 or path.catalog == "temp" or fold_case(path.schema) == fold_case(current_schema):
            return path
    raise TreeError(f"there is no table {name!r} for the model", f"create it from {_LEARNER.train_function}")
