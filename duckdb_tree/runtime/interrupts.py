"""Deferring Ctrl-C during work that cannot be repeated once it is half done."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Deliver a SIGINT that arrives during the block when the block ends."""
    handler = signal.getsignal(signal.SIGINT)
    received_signals = []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # Python raises KeyboardInterrupt only from a handler, in the main thread
        return
    signal.signal(signal.SIGINT, lambda *arguments: received_signals.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received_signals:
            handler(*received_signals[0])
