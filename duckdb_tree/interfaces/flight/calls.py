"""Server middleware: authentication, the limit on concurrent calls, and cancellation."""

import base64
import contextlib
import hmac
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pyarrow import flight

_SESSION_COOKIE = "arrow_flight_session_id"
CANCELLATION_POLL_SECONDS = 0.05


class _Execution(NamedTuple):
    interrupt: Callable[[], None]
    grace_end_time: float  # the monotonic time from which `interrupt` may be called


class Call(flight.ServerMiddleware):
    """The state of one RPC, from its headers to its last message."""

    def __init__(self, session_key: str | None, issued_session_key: str | None, user_agent: str) -> None:
        """The response carries `issued_session_key`, for a client that has sent no `session_key`."""
        super().__init__()
        self.session_key = session_key
        self.user_agent = user_agent
        self.server_context: Any = None
        self.exit_stack = contextlib.ExitStack()  # closed when the call completes
        self._issued_session_key = issued_session_key
        self._lock = threading.Lock()
        self._is_cancelled_by_server = False
        self._execution: _Execution | None = None

    def sending_headers(self) -> dict[str, str]:
        key = self._issued_session_key
        return {"authorization": f"Bearer {key}", "set-cookie": f"{_SESSION_COOKIE}={key}"} if key else {}

    def ensure_session_key(self) -> None:
        """Without a client's key, use the session of the key that the response issues, and not a temporary one."""
        self.session_key = self.session_key or self._issued_session_key

    def call_completed(self, exception: object) -> None:
        self.exit_stack.close()

    def mark_cancelled(self) -> None:
        self._is_cancelled_by_server = True

    def raise_if_cancelled(self) -> None:
        if self._is_cancelled():
            raise flight.FlightCancelledError("the call was cancelled.")

    @contextlib.contextmanager
    def acquire_lock(self, lock: threading.Lock) -> Iterator[None]:
        """Hold `lock` during the block. Raise if the call is cancelled while it waits for the lock."""
        while not lock.acquire(timeout=CANCELLATION_POLL_SECONDS):
            self.raise_if_cancelled()
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def attach_interrupt(self, interrupt: Callable[[], None], grace_seconds: float = 0) -> Iterator[None]:
        """During the block, except its first `grace_seconds`, cancelling the call calls `interrupt`."""
        self.raise_if_cancelled()
        outer_execution = self._execution
        self._execution = _Execution(interrupt, time.monotonic() + grace_seconds)
        try:
            yield
        finally:
            with self._lock:
                self._execution = outer_execution

    def interrupt_if_cancelled(self) -> None:
        """Runs on another thread. `server_context` is freed with the call, so it is read only during an execution."""
        with self._lock:
            if self._execution and time.monotonic() >= self._execution.grace_end_time and self._is_cancelled():
                self._execution.interrupt()

    def _is_cancelled(self) -> bool:
        return self._is_cancelled_by_server or self.server_context.is_cancelled()


class AuthMiddlewareFactory(flight.ServerMiddlewareFactory):
    """Authenticates each call by the token, and issues a signed session key that drivers then send instead."""

    def __init__(self, token: str, max_calls: int) -> None:
        super().__init__()
        self._token = token.encode()
        self._max_calls = max_calls
        self._signing_key = secrets.token_bytes()
        self._calls: set[Call] = set()
        self._lock = threading.Lock()
        self._is_closed = False

    def start_call(self, info: object, headers: dict[str, list[str]]) -> Call:
        session_key = self._authenticate_headers(headers)
        issued_session_key = None if session_key else self._sign_session_id(secrets.token_hex(16))
        call = Call(session_key, issued_session_key, headers.get("user-agent", [""])[0])
        with self._lock:
            if self._is_closed:
                raise flight.FlightUnavailableError("the server is shutting down.")
            if len(self._calls) >= self._max_calls:
                raise flight.FlightUnavailableError(f"{self._max_calls:,} calls are already open; try again later.")
            self._calls.add(call)
        call.exit_stack.callback(self._calls.discard, call)
        return call

    def apply_to_calls(self, function: Callable[[Call], None]) -> None:
        for call in self._calls.copy():
            function(call)

    def close(self) -> None:
        """Reject new calls, and cancel the open ones."""
        with self._lock:
            self._is_closed = True
        self.apply_to_calls(Call.mark_cancelled)

    def _authenticate_headers(self, headers: dict[str, list[str]]) -> str | None:
        """Return the client's session key, or None if it sent only the token."""
        credential = _parse_credential(headers.get("authorization", [""])[0])
        if self._is_session_key(credential):
            return credential
        if not hmac.compare_digest(credential.encode(), self._token):
            raise flight.FlightUnauthenticatedError(
                "the token is missing or invalid, or the server has restarted; "
                "connect with the header 'authorization: Bearer <token>', or with the token as a password."
            )
        cookies = re.findall(rf"{_SESSION_COOKIE}=([\w.]+)", ";".join(headers.get("cookie", [])))
        return next(filter(self._is_session_key, cookies), None)

    def _sign_session_id(self, session_id: str) -> str:
        return f"{session_id}.{hmac.digest(self._signing_key, session_id.encode(), 'sha256').hex()}"

    def _is_session_key(self, text: str) -> bool:
        return hmac.compare_digest(text.encode(), self._sign_session_id(text.partition(".")[0]).encode())


def _parse_credential(authorization_header: str) -> str:
    """Return the bearer token or the basic-auth password, or '' if there is neither."""
    scheme, _, value = authorization_header.partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value + "==").decode().partition(":")[2]  # ADBC omits the padding
    return value if scheme.lower() == "bearer" else ""
