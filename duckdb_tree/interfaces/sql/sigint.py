"""On SIGINT (Ctrl-C), DuckDB waits for its busy threads without stopping them. This handler cancels their jobs."""

import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any


@dataclass
class _ChainedHandler:
    previous_handler: Callable[..., Any]
    cancel_jobs: Callable[[], None]

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        try:
            self.previous_handler(signal_number, frame)
        except BaseException:  # DuckDB aborts the query only if the handler raises
            self.cancel_jobs()
            raise


def is_main_thread() -> bool:
    """Only the main thread's queries receive SIGINT, and only that thread may set handlers."""
    return threading.current_thread() is threading.main_thread()


def install_handler(cancel_jobs: Callable[[], None]) -> None:
    handler = signal.getsignal(signal.SIGINT)
    if is_main_thread() and callable(handler) and not isinstance(handler, _ChainedHandler):
        signal.signal(signal.SIGINT, _ChainedHandler(handler, cancel_jobs))


def restore_handler() -> None:
    handler = signal.getsignal(signal.SIGINT)
    if is_main_thread() and isinstance(handler, _ChainedHandler):
        signal.signal(signal.SIGINT, handler.previous_handler)
