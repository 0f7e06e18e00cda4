"""The context of one fold or group of a job."""

from duckdb_tree.runtime.context import ExecutionContext


class ChildContext(ExecutionContext):
    """Shares its parent's threads, memory and cancellation, and uses at most `thread_count` of the threads.

    Its progress runs from 0 to 1, and advances the parent's by `progress_share` of that.
    """

    def __init__(self, parent: ExecutionContext, thread_count: int, progress_share: float = 0.0) -> None:
        self.thread_count = thread_count
        self.allocator = parent.allocator
        self._executor = parent._executor
        self._parent = parent
        self._progress_share = progress_share
        self._progress = 0.0

    @property
    def progress(self) -> float:
        return self._progress

    @progress.setter
    def progress(self, fraction: float) -> None:
        self._parent.progress += (fraction - self._progress) * self._progress_share
        self._progress = fraction

    def raise_if_cancelled(self) -> None:
        self._parent.raise_if_cancelled()
