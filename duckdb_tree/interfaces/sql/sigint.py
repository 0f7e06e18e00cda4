"""SIGINT (Ctrl-C) during a query.

DuckDB would wait for its busy threads without stopping them, and report a KeyboardInterrupt as one of two errors,
depending on whether a UDF was running on the main thread. This handler interrupts the query, as `interrupt()` does.
"""

import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any


@dataclass
class _ChainedHandler:
    previous_handler: Callable[..., Any]
    interrupt_queries: Callable[[], bool]  # returns whether there was one, which will raise InterruptException

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        try:
            self.previous_handler(signal_number, frame)
        except KeyboardInterrupt:
            if not self.interrupt_queries():
                raise
        except BaseException:  # such as SystemExit from the application's handler
            self.interrupt_queries()
            raise


def is_main_thread() -> bool:
    """Only the main thread's queries receive SIGINT, and only that thread may set handlers."""
    return threading.current_thread() is threading.main_thread()


def install_handler(interrupt_queries: Callable[[], bool]) -> None:
    handler = signal.getsignal(signal.SIGINT)
    if is_main_thread() and callable(handler) and not isinstance(handler, _ChainedHandler):
        signal.signal(signal.SIGINT, _ChainedHandler(handler, interrupt_queries))


def restore_handler() -> None:
    handler = signal.getsignal(signal.SIGINT)
    if is_main_thread() and isinstance(handler, _ChainedHandler):
        signal.signal(signal.SIGINT, handler.previous_handler)
