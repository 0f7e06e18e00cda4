"""A bounded, expiring cache for the resources that clients hold between calls."""

import secrets
import threading
import time
from collections.abc import Callable

from duckdb_tree.errors import TreeError


class Lease:
    """A server resource that a client refers to by `handle`."""

    def __init__(self) -> None:
        self.handle = secrets.token_bytes(16)
        self.last_used_time = time.monotonic()

    @property
    def is_busy(self) -> bool:
        return False

    def close(self) -> None:
        """Release the resource."""


class LeaseCache[Item: Lease]:
    """When full, it evicts the least recently used idle lease, so disconnected clients cannot exhaust it."""

    def __init__(self, capacity: int, idle_timeout_seconds: float, not_found_error: tuple[str, str]) -> None:
        """`not_found_error` is the reason and the hint that `require_lease` raises."""
        self._capacity = capacity
        self._timeout_seconds = idle_timeout_seconds
        self._not_found_error = not_found_error
        self._leases: dict[bytes, Item] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._leases)

    def add_lease(self, lease: Item) -> Item:
        """Add `lease` unless its handle is already present, and return the lease that has that handle."""
        with self._lock:
            lease = self._leases.setdefault(lease.handle, lease)
        self._evict_leases(lambda other: other is not lease and not other.is_busy and len(self) > self._capacity)
        return lease

    def find_lease(self, handle: bytes) -> Item | None:
        with self._lock:
            if lease := self._leases.get(handle):
                lease.last_used_time = time.monotonic()
            return lease

    def require_lease(self, handle: bytes) -> Item:
        if lease := self.find_lease(handle):
            return lease
        raise TreeError(*self._not_found_error)

    def remove_lease(self, handle: bytes) -> None:
        with self._lock:
            lease = self._leases.pop(handle, None)
        if lease:
            lease.close()

    def evict_expired_leases(self) -> None:
        cutoff_time = time.monotonic() - self._timeout_seconds
        self._evict_leases(lambda lease: lease.last_used_time < cutoff_time and not lease.is_busy)

    def close(self) -> None:
        self._evict_leases(lambda lease: True)

    def _evict_leases(self, should_evict: Callable[[Item], bool]) -> None:
        with self._lock:
            oldest_first = sorted(self._leases.values(), key=lambda lease: lease.last_used_time)
            evicted = [self._leases.pop(lease.handle) for lease in oldest_first if should_evict(lease)]
        for lease in evicted:
            lease.close()
