"""The mapping from calls and transaction ids to sessions."""

import contextlib
import secrets
from collections import deque
from collections.abc import Iterator

from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.flight.calls import Call
from duckdb_tree.interfaces.flight.database import Database
from duckdb_tree.interfaces.flight.leases import LeaseCache
from duckdb_tree.interfaces.flight.limits import ServerLimits
from duckdb_tree.interfaces.flight.session import Session

_TRANSACTION_ENDED_ERROR = "the transaction has ended or expired", "roll back, and begin another"
_MAX_LOST_HANDLES = 65_536
_TRANSACTION_SESSION_PREFIX = b"transaction-"  # of the handle of a session that closes when its transaction ends


class SessionManager:
    def __init__(self, database: Database, limits: ServerLimits) -> None:
        self.cache = LeaseCache[Session](limits.max_sessions, limits.idle_timeout_seconds, _TRANSACTION_ENDED_ERROR)
        self._database = database
        self._limits = limits
        self._lost_handles: deque[bytes] = deque(maxlen=_MAX_LOST_HANDLES)  # of sessions that closed with state

    @contextlib.contextmanager
    def acquire_session(self, call: Call, transaction_id: bytes = b"") -> Iterator[Session]:
        """Lock and yield the session of `transaction_id`, or else the client's, or else a temporary one."""
        handle = _get_session_handle(transaction_id)
        session = self.cache.require_lease(handle) if transaction_id else self.get_client_session(call)
        if session is None:
            with self._open_temporary_session(call) as session:
                yield session
            return
        with session.lock_session(call):
            if transaction_id and session.transaction_id != transaction_id:
                raise TreeError(*_TRANSACTION_ENDED_ERROR)
            yield session

    @contextlib.contextmanager
    def _open_temporary_session(self, call: Call) -> Iterator[Session]:
        session = self._create_session()
        session.is_persistent = False
        try:
            with session.lock_session(call):
                yield session
                if session.in_transaction:
                    raise TreeError("the call left a transaction open, so it was rolled back", "end it with COMMIT")
        except BaseException:
            session.close()
            raise
        session.close_after_result()

    def get_client_session(self, call: Call) -> Session | None:
        """Return the session of the call's session key, which is created on first use, or None without a key."""
        if call.session_key is None:
            return None
        handle = call.session_key.encode()
        if session := self.cache.find_lease(handle):
            return session
        session = self._add_session(handle)
        if handle in self._lost_handles:
            self._lost_handles.remove(handle)
            session.has_lost_state = True
        return session

    def begin_transaction(self, call: Call) -> bytes:
        """Return the new transaction's id, which starts with its session's handle."""
        session = self.get_client_session(call)
        if session is None or session.in_transaction:
            session = self._add_session(_TRANSACTION_SESSION_PREFIX + secrets.token_hex().encode())
        with session.lock_session(call):
            session.begin_transaction()
            session.transaction_id = b"%s/%s" % (session.handle, secrets.token_hex(8).encode())
            return session.transaction_id

    def is_transaction_open(self, transaction_id: bytes) -> bool:
        session = self.cache.find_lease(_get_session_handle(transaction_id))
        return session is not None and session.transaction_id == transaction_id

    def end_transaction(self, call: Call, transaction_id: bytes, commit: bool) -> None:
        if not commit and not self.is_transaction_open(transaction_id):
            return  # already rolled back; a driver begins its next transaction only if this call succeeds
        try:
            with self.acquire_session(call, transaction_id) as session:
                session.end_transaction(commit)
        finally:
            if transaction_id.startswith(_TRANSACTION_SESSION_PREFIX) and not self.is_transaction_open(transaction_id):
                self.cache.remove_lease(_get_session_handle(transaction_id))

    def abort_transaction(self, transaction_id: bytes) -> None:
        if session := self.cache.find_lease(_get_session_handle(transaction_id)):
            session.abort_transaction(transaction_id)

    def close_client_session(self, call: Call) -> None:
        if call.session_key:
            self.cache.remove_lease(call.session_key.encode())

    def _create_session(self) -> Session:
        return Session(self._database, self._limits.max_spooled_bytes, self._lost_handles.append)

    def _add_session(self, handle: bytes) -> Session:
        new_session = self._create_session()
        new_session.handle = handle
        session = self.cache.add_lease(new_session)
        if session is not new_session:  # a concurrent call added one first
            new_session.close()
        return session


def _get_session_handle(transaction_id: bytes) -> bytes:
    return transaction_id.partition(b"/")[0]
