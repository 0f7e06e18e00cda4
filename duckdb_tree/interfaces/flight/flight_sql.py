"""Handlers for Flight SQL's commands and actions."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import duckdb
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType
from proto import Message
from pyarrow import flight

from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.flight import messages
from duckdb_tree.interfaces.flight.calls import Call
from duckdb_tree.interfaces.flight.catalog import METADATA_HANDLERS
from duckdb_tree.interfaces.flight.database import Database
from duckdb_tree.interfaces.flight.encoding import encode_message, pack_message, unpack_message
from duckdb_tree.interfaces.flight.leases import Lease, LeaseCache
from duckdb_tree.interfaces.flight.limits import ServerLimits
from duckdb_tree.interfaces.flight.results import Result, decode_schema
from duckdb_tree.interfaces.flight.session import Session
from duckdb_tree.interfaces.flight.session_manager import SessionManager
from duckdb_tree.interfaces.flight.session_options import get_session_options, set_session_options
from duckdb_tree.interfaces.flight.signatures import build_parameter_schema, infer_schemas
from duckdb_tree.interfaces.flight.spool import Spool
from duckdb_tree.interfaces.flight.sql_info import build_sql_info
from duckdb_tree.interfaces.flight.uploads import IfExists, TablePath, load_table, receive_batches

_STATEMENT_COMMANDS = messages.CommandStatementQuery, messages.CommandPreparedStatementQuery
_QUERY_COMMANDS: tuple[type[Message], ...] = (*_STATEMENT_COMMANDS, messages.CommandGetSqlInfo, *METADATA_HANDLERS)
_PREPARED_COMMANDS = messages.CommandPreparedStatementQuery, messages.CommandPreparedStatementUpdate
_PUT_COMMANDS = *_PREPARED_COMMANDS, messages.CommandStatementUpdate, messages.CommandStatementIngest
# The JDBC driver up to 19.0 ignores `is_update`, and fetches no rows of a statement whose result schema is empty.
_UNKNOWN_RESULT_SCHEMA = pa.schema({"unknown": pa.null()})

# Values of the protocol's enums.
_CREATE_IF_MISSING = {1: True, 2: False}
_IF_EXISTS: dict[int, IfExists] = {1: "fail", 2: "append", 3: "replace"}
_IS_COMMIT = {1: True, 2: False}
_STATUS_CANCELLED = 1
_STATUS_CLOSED = 1


class PreparedSql(Lease):
    """Only the SQL text is stored, so each execution binds to the current tables and session state."""

    def __init__(self, sql: str, transaction_id: bytes) -> None:
        super().__init__()
        self.sql = sql
        self.transaction_id = transaction_id
        self.parameters: Spool | None = None
        self.lock = threading.Lock()


class FlightSqlHandler:
    def __init__(
        self, sessions: SessionManager, results: LeaseCache[Result], limits: ServerLimits, database: Database
    ) -> None:
        error = "the prepared statement was closed or has expired", "prepare it again, on a new cursor"
        self.statements = LeaseCache[PreparedSql](limits.max_prepared_statements, limits.idle_timeout_seconds, error)
        self.actions: dict[str, Callable[[Call, bytes], bytes | None]] = {
            "CreatePreparedStatement": self._create_prepared_statement,
            "ClosePreparedStatement": self._close_prepared_statement,
            "BeginTransaction": self._begin_transaction,
            "EndTransaction": self._end_transaction,
            "CancelFlightInfo": self._cancel_flight_info,
            "SetSessionOptions": self._set_session_options,
            "GetSessionOptions": self._get_session_options,
            "CloseSession": self._close_session,
        }
        self._sessions = sessions
        self._results = results
        self._limits = limits
        self._database = database

    def execute_query(self, call: Call, packed_command: bytes) -> Result:
        command = unpack_message(packed_command, *_QUERY_COMMANDS)
        if isinstance(command, messages.CommandGetSqlInfo):
            info = build_sql_info(command.info, self._database.read_only, self._limits, call.user_agent)
            return Result.wrap_table(info)
        if handler := METADATA_HANDLERS.get(type(command)):
            with self._sessions.acquire_session(call) as session:
                return Result.wrap_table(handler(session.cursor, command))
        with self._resolve_command(call, command) as (session, sql, parameters):
            return session.execute_query(sql, parameters).decode_dictionaries()

    def get_result_schema(self, call: Call, packed_command: bytes) -> pa.Schema:
        command = unpack_message(packed_command, *_QUERY_COMMANDS)
        if not isinstance(command, _STATEMENT_COMMANDS):
            return self.execute_query(call, packed_command).schema
        with self._resolve_command(call, command) as (session, sql, _):
            return decode_schema(session.infer_result_schema(sql))

    def execute_put(self, call: Call, packed: bytes, reader: Any) -> bytes:
        """Run an update or an ingest, or bind a prepared query's parameters. Return the response's metadata."""
        command = unpack_message(packed, *_PUT_COMMANDS)
        if isinstance(command, messages.CommandStatementIngest):
            return encode_message(messages.DoPutUpdateResult(record_count=self._ingest_rows(call, command, reader)))
        if isinstance(command, _PREPARED_COMMANDS):
            prepared = self.statements.require_lease(command.prepared_statement_handle)
            # Without parameters, the batches have no columns. A client that is still sending them loses the response.
            spool = receive_batches(call, reader)
            prepared.parameters = spool if len(reader.schema) else None
            if isinstance(command, messages.CommandPreparedStatementQuery):
                return encode_message(messages.DoPutPreparedStatementResult(prepared_statement_handle=prepared.handle))
        with self._resolve_command(call, command) as (session, sql, parameters):
            row_count = session.execute_update(sql, parameters)
        return encode_message(messages.DoPutUpdateResult(record_count=row_count))

    @contextlib.contextmanager
    def _resolve_command(
        self, call: Call, command: Message
    ) -> Iterator[tuple[Session, str, pa.RecordBatchReader | None]]:
        """Yield the locked session, the SQL text and the bound parameters of a statement command."""
        if not isinstance(command, _PREPARED_COMMANDS):
            with self._sessions.acquire_session(call, command.transaction_id) as session:
                yield session, command.query, None
            return
        prepared = self.statements.require_lease(command.prepared_statement_handle)
        transaction_id = prepared.transaction_id
        parameters = prepared.parameters
        if transaction_id and not self._sessions.is_transaction_open(transaction_id):
            # ADBC reuses prepared statements across transactions.
            client_session = self._sessions.get_client_session(call)
            if client_session and client_session.transaction_id:
                transaction_id = client_session.transaction_id
        with call.acquire_lock(prepared.lock), self._sessions.acquire_session(call, transaction_id) as session:
            yield session, prepared.sql, parameters.open_reader() if parameters else None

    def _ingest_rows(self, call: Call, command: messages.CommandStatementIngest, reader: Any) -> int:
        options = command.table_definition_options
        if options.if_not_exist not in _CREATE_IF_MISSING or options.if_exists not in _IF_EXISTS:
            reason = f"the ingest mode if_not_exist={options.if_not_exist}, if_exists={options.if_exists} is invalid"
            raise TreeError(reason, "set the mode to create, append or replace")
        if command.options:
            raise TreeError("the server supports no backend-specific ingest options", "omit `options`")
        table = TablePath(command.catalog, command.schema, command.table)
        if command.temporary:
            if table.catalog not in ("", "temp") or table.schema not in ("", "main"):
                raise TreeError(f"temporary tables are in temp.main, not {table[:2]}", "omit the catalog and schema")
            table = TablePath("temp", "main", command.table)
        try:
            spool = receive_batches(call, reader)
        except Exception:
            self._sessions.abort_transaction(command.transaction_id)
            raise
        with self._sessions.acquire_session(call, command.transaction_id) as session:
            if_exists = _IF_EXISTS[options.if_exists]
            create = _CREATE_IF_MISSING[options.if_not_exist]
            return load_table(call, session, spool, table, if_exists=if_exists, create=create)

    def _create_prepared_statement(self, call: Call, body: bytes) -> bytes:
        request = unpack_message(body, messages.ActionCreatePreparedStatementRequest)
        with self._sessions.acquire_session(call, request.transaction_id) as session:
            *preceding_statements, statement = session.parse_script(request.query)
            result_schema = pa.schema([])
            parameter_types: dict[str, DuckDBPyType] = {}
            if not preceding_statements and (statement.returns_rows or statement.parameter_names):
                with contextlib.suppress(duckdb.Error):  # execution reports it, unless the tables have changed by then
                    result_schema, parameter_types = infer_schemas(session.cursor, statement)
            parameter_schema = build_parameter_schema(session.cursor, statement, parameter_types)
        if statement.returns_rows and not len(result_schema):
            result_schema = _UNKNOWN_RESULT_SCHEMA
        prepared = self.statements.add_lease(PreparedSql(request.query, request.transaction_id))
        response = messages.ActionCreatePreparedStatementResult(
            prepared_statement_handle=prepared.handle,
            dataset_schema=decode_schema(result_schema).serialize().to_pybytes(),
            parameter_schema=parameter_schema.serialize().to_pybytes(),
            is_update=not statement.returns_rows,
        )
        return pack_message(response)

    def _close_prepared_statement(self, call: Call, body: bytes) -> None:
        request = unpack_message(body, messages.ActionClosePreparedStatementRequest)
        self.statements.remove_lease(request.prepared_statement_handle)

    def _begin_transaction(self, call: Call, body: bytes) -> bytes:
        transaction_id = self._sessions.begin_transaction(call)
        return pack_message(messages.ActionBeginTransactionResult(transaction_id=transaction_id))

    def _end_transaction(self, call: Call, body: bytes) -> None:
        request = unpack_message(body, messages.ActionEndTransactionRequest)
        if request.action not in _IS_COMMIT or not request.transaction_id:
            raise TreeError("transaction_id or action is missing", "set the id, and the action to commit or rollback")
        self._sessions.end_transaction(call, request.transaction_id, commit=_IS_COMMIT[request.action])

    def _cancel_flight_info(self, call: Call, body: bytes) -> bytes:
        request = messages.CancelFlightInfoRequest.deserialize(body)
        for endpoint in flight.FlightInfo.deserialize(request.info).endpoints:
            self._results.remove_lease(get_result_handle(endpoint.ticket))
        return encode_message(messages.CancelFlightInfoResult(status=_STATUS_CANCELLED))

    def _set_session_options(self, call: Call, body: bytes) -> bytes:
        request = messages.SetSessionOptionsRequest.deserialize(body)
        call.ensure_session_key()  # the protocol says that this action creates a session
        with self._sessions.acquire_session(call) as session:
            error_codes = set_session_options(self._database, session, request.session_options)
        errors = {name: messages.SessionOptionError(value=code) for name, code in error_codes.items()}
        return encode_message(messages.SetSessionOptionsResult(errors=errors))

    def _get_session_options(self, call: Call, body: bytes) -> bytes:
        with self._sessions.acquire_session(call) as session:
            options = get_session_options(session)
        values = {name: messages.SessionOptionValue(string_value=value) for name, value in options.items()}
        return encode_message(messages.GetSessionOptionsResult(session_options=values))

    def _close_session(self, call: Call, body: bytes) -> bytes:
        self._sessions.close_client_session(call)
        return encode_message(messages.CloseSessionResult(status=_STATUS_CLOSED))


def create_ticket(result: Result) -> bytes:
    return pack_message(messages.TicketStatementQuery(statement_handle=result.handle))


def get_result_handle(ticket: flight.Ticket) -> bytes:
    return unpack_message(ticket.ticket, messages.TicketStatementQuery).statement_handle
