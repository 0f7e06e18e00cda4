"""A client session: one cursor, with its transaction and its open result."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import duckdb
import pyarrow as pa

from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.flight.calls import Call
from duckdb_tree.interfaces.flight.database import Database
from duckdb_tree.interfaces.flight.leases import Lease
from duckdb_tree.interfaces.flight.parameters import Bindings, iter_bindings
from duckdb_tree.interfaces.flight.results import Result
from duckdb_tree.interfaces.flight.signatures import infer_schemas
from duckdb_tree.interfaces.flight.statements import Statement, parse_script

_ROLLED_BACK_ERROR = "the transaction was rolled back after an error or a cancelled call", "roll back, and run it again"
_DML_TYPES = {"INSERT", "UPDATE", "DELETE", "MERGE_INTO"}
_COUNT_SCHEMA = pa.schema({"Count": pa.int64()})
_EMPTY_RESULT = pa.table({"Success": pa.array([], pa.bool_())})


class Session(Lease):
    """Calls are serialized: the cursor is used only inside `lock_session`."""

    def __init__(self, database: Database, max_spooled_bytes: int, report_lost_state: Callable[[bytes], None]) -> None:
        super().__init__()
        self.cursor = database.acquire_cursor()
        self.has_state = False
        self.has_lost_state = False  # the client's previous session expired, and no error has reported that yet
        self.is_persistent = True  # False for a session that ends with its call
        self.in_transaction = False
        self.transaction_id: bytes | None = None  # set if Flight SQL's BeginTransaction began the transaction
        self._database = database
        self._max_spooled_bytes = max_spooled_bytes
        self._report_lost_state = report_lost_state
        self._has_failed_transaction = self._is_closed = False
        self._result: Result | None = None
        self._lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return self._lock.locked() or bool(self._result and self._result.is_busy)

    @contextlib.contextmanager
    def lock_session(self, call: Call) -> Iterator[None]:
        with call.acquire_lock(self._lock):
            if self._is_closed:
                raise TreeError("the session is closed", "run the statement again")
            if self._result:
                self._result.spool_remaining_rows(call, self._max_spooled_bytes)
                self._result = None
            try:
                with call.attach_interrupt(self.cursor.interrupt):
                    yield
            except BaseException:
                if self.is_transaction_aborted():
                    self._fail_transaction()
                raise
            finally:
                self.last_used_time = time.monotonic()

    def parse_script(self, sql: str) -> list[Statement]:
        return parse_script(self.cursor, sql, self._database.read_only)

    def execute_query(self, sql: str, parameters: pa.RecordBatchReader | None = None) -> Result:
        """Return the last statement's rows. All writes of the script are complete when this returns."""
        statements = self.parse_script(sql)
        executions = list(iter_bindings(self._database, statements, parameters))
        if len(executions) != 1:
            with self.ensure_transaction():
                tables = [self._create_relation(statements[0], bindings).to_arrow_table() for bindings in executions]
            return Result.wrap_table(pa.concat_tables(tables or [_EMPTY_RESULT], promote_options="permissive"))
        for statement in statements[:-1]:
            self._execute_statement(statement, None)
        if statements[-1].type_name == "TRANSACTION":
            self._execute_statement(statements[-1], None)
            return Result.wrap_table(_EMPTY_RESULT)
        self._result = Result.execute_relation(self._create_relation(statements[-1], executions[0]), self.cursor)
        return self._result

    def execute_update(self, sql: str, parameters: pa.RecordBatchReader | None = None) -> int:
        """Return the number of affected rows. It is never -1, on which the JDBC driver executes the statement again."""
        statements = self.parse_script(sql)
        executions = iter_bindings(self._database, statements, parameters)
        with contextlib.nullcontext() if parameters is None else self.ensure_transaction():
            return sum(self._execute_statement(statement, row) for row in executions for statement in statements)

    def infer_result_schema(self, sql: str) -> pa.Schema:
        """Return an empty schema if only execution can determine it."""
        *preceding_statements, statement = self.parse_script(sql)
        return pa.schema([]) if preceding_statements else infer_schemas(self.cursor, statement)[0]

    def begin_transaction(self) -> None:
        self.cursor.begin()
        self.in_transaction = True

    def end_transaction(self, commit: bool) -> None:
        # DuckDB would silently turn the COMMIT of an aborted transaction into a rollback.
        has_failed = self._has_failed_transaction or self.is_transaction_aborted()
        self.in_transaction = False
        self.transaction_id = None
        self._has_failed_transaction = False
        if commit and not has_failed:
            self.cursor.commit()
            return
        self._roll_back_transaction()
        if commit:
            raise TreeError(*_ROLLED_BACK_ERROR)

    @contextlib.contextmanager
    def ensure_transaction(self) -> Iterator[None]:
        """Run the block atomically. DuckDB has no savepoints, so an error fails any enclosing transaction."""
        self.check_session_valid()
        if is_outermost := not self.in_transaction:
            self.begin_transaction()
        try:
            yield
        except BaseException:
            self.end_transaction(commit=False) if is_outermost else self._fail_transaction()
            raise
        if is_outermost:
            self.end_transaction(commit=True)

    def is_transaction_aborted(self) -> bool:
        """Probe the open transaction with a query, because only some errors make DuckDB abort it."""
        try:
            if self.in_transaction:
                self.cursor.execute("SELECT 1").complete()
        except duckdb.Error:
            return True
        return False

    def check_session_valid(self) -> None:
        if self.has_lost_state:
            self.has_lost_state = False
            reason = "the session expired, and any temporary tables, settings and open transaction were discarded"
            raise TreeError(reason, "recreate them, and run the statement again")
        if self._has_failed_transaction:
            raise TreeError(*_ROLLED_BACK_ERROR)

    def abort_transaction(self, transaction_id: bytes) -> None:
        """Fail the transaction on behalf of a call that ended before it locked the session."""
        with self._lock:
            if self.transaction_id == transaction_id and not self._is_closed:
                if self._result:
                    self._result.close()
                self._fail_transaction()

    def close_after_result(self) -> None:
        result = self._result
        self._result = None
        result.set_release_callback(self.close) if result else self.close()

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            if self._result:
                self._result.close()
            # A transaction that has an id needs no report: the next use of that id raises an error.
            needs_report = self.has_state or self.has_lost_state or (self.in_transaction and not self.transaction_id)
            if self.is_persistent and needs_report:
                self._report_lost_state(self.handle)
            self._database.release_cursor(self.cursor, is_reusable=not (self.has_state or self.in_transaction))

    def _create_relation(self, statement: Statement, bindings: Bindings) -> duckdb.DuckDBPyRelation:
        self._start_statement(statement)
        return self.cursor.sql(statement.parsed, params=bindings)

    def _execute_statement(self, statement: Statement, bindings: Bindings) -> int:
        if statement.type_name == "TRANSACTION":
            self._execute_transaction_statement(statement)
            return 0
        if statement.type_name in _DML_TYPES and statement.returns_rows:
            # RETURNING replaces the count with the affected rows, unless it is inside a CTE.
            table = self._create_relation(statement, bindings).to_arrow_table()
            return table[0][0].as_py() if table.schema == _COUNT_SCHEMA and len(table) == 1 else len(table)
        self._start_statement(statement)
        self.cursor.execute(statement.parsed, bindings).complete()
        return max(self.cursor.rowcount, 0)

    def _execute_transaction_statement(self, statement: Statement) -> None:
        if self.transaction_id:
            raise TreeError("the driver has begun a transaction", "use its commit and rollback, or enable autocommit")
        if statement.first_keyword in ("begin", "start") or not self.in_transaction:
            self.check_session_valid()
            self.cursor.execute(statement.parsed)
            self.in_transaction = True
        else:
            self.end_transaction(commit=statement.first_keyword in ("commit", "end"))

    def _start_statement(self, statement: Statement) -> None:
        self.check_session_valid()
        if statement.is_stateful:
            self.has_state = True

    def _fail_transaction(self) -> None:
        """Roll back immediately: the client may have disconnected, and its writes would conflict with others'."""
        self._has_failed_transaction = True
        self._roll_back_transaction()

    def _roll_back_transaction(self) -> None:
        while True:  # retry, because the interrupt for a cancelled call can also interrupt the rollback
            with contextlib.suppress(duckdb.InterruptException):
                with contextlib.suppress(duckdb.TransactionException):  # already rolled back
                    self.cursor.rollback()
                return
