"""The Flight RPC handlers. Each dispatches to Flight SQL, or serves plain Flight clients directly."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import flight

from duckdb_tree.errors import TreeError, prefix_errors
from duckdb_tree.interfaces.flight import catalog, uploads
from duckdb_tree.interfaces.flight.calls import CANCELLATION_POLL_SECONDS, AuthMiddlewareFactory, Call
from duckdb_tree.interfaces.flight.database import Database, format_qualified_name
from duckdb_tree.interfaces.flight.encoding import is_packed_message
from duckdb_tree.interfaces.flight.errors import translate_errors
from duckdb_tree.interfaces.flight.flight_sql import FlightSqlHandler, create_ticket, get_result_handle
from duckdb_tree.interfaces.flight.learn_exchange import run_learn_exchange
from duckdb_tree.interfaces.flight.leases import LeaseCache
from duckdb_tree.interfaces.flight.limits import ServerLimits
from duckdb_tree.interfaces.flight.predict_exchange import (
    ExplanationPredictor,
    IntervalBatchPredictor,
    LabelPredictor,
    ProbabilityPredictor,
    run_predict_exchange,
)
from duckdb_tree.interfaces.flight.results import Result
from duckdb_tree.interfaces.flight.session_manager import SessionManager

_SHUTDOWN_TIMEOUT_SECONDS = 2


class _Exchange(NamedTuple):
    """An operation of do_exchange, whose path is [operation, model] or [operation, model, label]."""

    handler: Callable[..., None]
    path_lengths: tuple[int, ...]


_EXCHANGES = {
    "predict": _Exchange(partial(run_predict_exchange, LabelPredictor), path_lengths=(2,)),
    "predict_proba": _Exchange(partial(run_predict_exchange, ProbabilityPredictor), path_lengths=(2, 3)),
    "predict_explain": _Exchange(partial(run_predict_exchange, ExplanationPredictor), path_lengths=(2, 3)),
    "predict_interval": _Exchange(partial(run_predict_exchange, IntervalBatchPredictor), path_lengths=(2, 3)),
    "learn": _Exchange(run_learn_exchange, path_lengths=(2,)),
}
_EXCHANGE_PATH_HINT = (
    "use ['predict', model], ['predict_proba', model], ['predict_explain', model], ['predict_interval', model] or "
    "['learn', model]; the second and third also take a label, and the fourth a coverage"
)


class _NoOpAuthHandler(flight.ServerAuthHandler):
    """pyarrow rejects the handshake unless there is a handler. The middleware has already verified the password."""

    def authenticate(self, outgoing: object, incoming: object) -> None:
        pass

    def is_valid(self, token: bytes) -> bytes:
        return b""


class Server(flight.FlightServerBase):
    """It starts serving on construction. `tls` is a certificate chain and its private key, both in PEM format."""

    def __init__(
        self, database: Database, uri: str, token: str, limits: ServerLimits, tls: tuple[bytes, bytes] | None = None
    ) -> None:
        self.sessions = SessionManager(database, limits)
        not_found_error = "the result was fetched, was cancelled or has expired", "run the query again"
        self.results = LeaseCache[Result](limits.max_results, limits.idle_timeout_seconds, not_found_error)
        self.flight_sql = FlightSqlHandler(self.sessions, self.results, limits, database)
        self._lease_caches = self.results, self.flight_sql.statements, self.sessions.cache
        self._auth = AuthMiddlewareFactory(token, limits.max_calls)
        self._stop_event = threading.Event()
        super().__init__(uri, _NoOpAuthHandler(), [tls] if tls else None, middleware={"call": self._auth})
        self._schedule_task(lambda: self._auth.apply_to_calls(Call.interrupt_if_cancelled), CANCELLATION_POLL_SECONDS)
        self._schedule_task(self._evict_expired_leases, limits.idle_timeout_seconds / 100)

    def stop_serving(self) -> bool:
        """End all calls and sessions. Return whether gRPC stopped in time: it waits for clients that idle in a call."""
        self._auth.close()
        shutdown_thread = threading.Thread(target=self.shutdown, daemon=True)
        shutdown_thread.start()
        for cache in self._lease_caches:
            cache.close()
        shutdown_thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
        self._stop_event.set()
        return not shutdown_thread.is_alive()

    def get_flight_info(self, context: Any, descriptor: flight.FlightDescriptor) -> flight.FlightInfo:
        """Execute statements here, because a client need not fetch the result of one that only writes."""
        with _handle_call(context) as call:
            if descriptor.path is not None:
                return _create_table_info(_parse_table_path(descriptor), self._fetch_table_schema(call, descriptor))
            result = self.results.add_lease(self._execute_query(call, descriptor.command))
            return flight.FlightInfo(result.schema, descriptor, [flight.FlightEndpoint(create_ticket(result), [])])

    def get_schema(self, context: Any, descriptor: flight.FlightDescriptor) -> flight.SchemaResult:
        with _handle_call(context) as call:
            if descriptor.path is not None:
                return flight.SchemaResult(self._fetch_table_schema(call, descriptor))
            if is_packed_message(descriptor.command):
                return flight.SchemaResult(self.flight_sql.get_result_schema(call, descriptor.command))
            with self.sessions.acquire_session(call) as session:
                return flight.SchemaResult(session.infer_result_schema(descriptor.command.decode()))

    def do_get(self, context: Any, ticket: flight.Ticket) -> flight.FlightDataStream:
        with _handle_call(context) as call:
            if is_packed_message(ticket.ticket):
                result = self.results.require_lease(get_result_handle(ticket))
            else:
                result = self.results.add_lease(self._execute_query(call, ticket.ticket))
            result.register_consumer()
            call.exit_stack.callback(self.results.remove_lease, result.handle)
            return flight.GeneratorStream(result.schema, _stream_result(call, result))

    def do_put(self, context: Any, descriptor: flight.FlightDescriptor, reader: Any, writer: Any) -> None:
        with _handle_call(context) as call:
            if descriptor.path is None:
                writer.write(self.flight_sql.execute_put(call, descriptor.command, reader))
                return
            table = uploads.TablePath.from_parts(_parse_table_path(descriptor))
            spool = uploads.receive_batches(call, reader)
            with self.sessions.acquire_session(call) as session:
                uploads.load_table(call, session, spool, table)

    def do_exchange(self, context: Any, descriptor: flight.FlightDescriptor, reader: Any, writer: Any) -> None:
        with _handle_call(context) as call:
            path = [part.decode() for part in descriptor.path or ()]
            exchange = _EXCHANGES.get(path[0]) if path else None
            if exchange is None or len(path) not in exchange.path_lengths:
                raise TreeError(f"the exchange path {path} is invalid", _EXCHANGE_PATH_HINT)
            operation, *arguments = path
            with prefix_errors(operation):
                exchange.handler(call, self.sessions, reader, writer, *arguments)

    def list_flights(self, context: Any, criteria: bytes) -> list[flight.FlightInfo]:
        """List the tables and views. `criteria`, unless it is empty, is a LIKE pattern for their names."""
        with _handle_call(context) as call, self.sessions.acquire_session(call) as session:
            infos = []
            for row in catalog.find_tables(session.cursor, [None, None, criteria.decode() or None]).to_pylist():
                path = [row["catalog_name"], row["db_schema_name"], row["table_name"]]
                schema = catalog.fetch_table_schema_or_empty(session.cursor, *path)
                infos.append(_create_table_info(_shorten_table_path(*path), schema))
            return infos

    def list_actions(self, context: Any) -> list[tuple[str, str]]:
        return [(name, "As in Flight SQL.") for name in self.flight_sql.actions]

    def do_action(self, context: Any, action: flight.Action) -> list[bytes]:
        with _handle_call(context) as call:
            if action.type not in self.flight_sql.actions:
                raise NotImplementedError(f"the server has no action {action.type!r}.")
            response = self.flight_sql.actions[action.type](call, action.body.to_pybytes())
            return [] if response is None else [response]

    def _execute_query(self, call: Call, command: bytes) -> Result:
        if is_packed_message(command):
            return self.flight_sql.execute_query(call, command)
        with self.sessions.acquire_session(call) as session:
            return session.execute_query(command.decode())

    def _fetch_table_schema(self, call: Call, descriptor: flight.FlightDescriptor) -> pa.Schema:
        with self.sessions.acquire_session(call) as session:
            return catalog.fetch_table_schema(session.cursor, *_parse_table_path(descriptor))

    def _evict_expired_leases(self) -> None:
        for cache in self._lease_caches:
            cache.evict_expired_leases()

    def _schedule_task(self, task: Callable[[], None], interval_seconds: float) -> None:
        def run_periodically() -> None:
            while not self._stop_event.wait(interval_seconds):
                with contextlib.suppress(flight.FlightError), translate_errors():
                    task()

        threading.Thread(target=run_periodically, name="duckdb-tree-server", daemon=True).start()


@contextlib.contextmanager
def _handle_call(context: Any) -> Iterator[Call]:
    call = context.get_middleware("call")
    call.server_context = context
    with translate_errors():
        yield call


def _stream_result(call: Call, result: Result) -> Iterator[pa.Table]:
    with translate_errors():
        for batch in result.iter_batches(call):
            yield pa.Table.from_batches([batch])  # pyarrow would send a RecordBatch without its dictionaries


def _parse_table_path(descriptor: flight.FlightDescriptor) -> list[str]:
    path = [part.decode() for part in descriptor.path]
    if not 1 <= len(path) <= 3 or not all(path):
        raise TreeError(f"the table path {path} is invalid", "use [table], [schema, table] or [catalog, schema, table]")
    return path


def _shorten_table_path(catalog_name: str, schema_name: str, table_name: str) -> list[str]:
    """Omit the default catalog and schema."""
    if catalog_name == "temp":
        return [catalog_name, schema_name, table_name]
    if schema_name == "main":
        return [table_name]
    return [schema_name, table_name]


def _create_table_info(path: list[str], schema: pa.Schema) -> flight.FlightInfo:
    endpoint = flight.FlightEndpoint(f"FROM {format_qualified_name(*path)}", [])
    return flight.FlightInfo(schema, flight.FlightDescriptor.for_path(*path), [endpoint])
