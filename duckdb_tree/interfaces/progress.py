"""A progress bar for long jobs, shown only on a terminal or in a notebook."""

import sys
import time
from typing import Any

_DISPLAY_DELAY_SECONDS = 2.0


class ProgressBar:
    def __init__(self, title: str) -> None:
        self._title = title
        self._start_time = time.monotonic()
        self._bar: Any = None

    def show_progress(self, fraction: float) -> None:
        if self._bar is None and time.monotonic() - self._start_time > _DISPLAY_DELAY_SECONDS and _is_interactive():
            from tqdm import tqdm  # most jobs never need it

            self._bar = tqdm(desc=self._title, total=1.0, leave=False, bar_format="{l_bar}{bar}| {elapsed}")
        if self._bar is not None:
            self._bar.n = fraction
            self._bar.refresh()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
