"""One allocator for memory and for memory-mapped files, so that no kernel has to know which it has."""

import contextlib
import math
import mmap
import os
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from duckdb_tree.errors import Argument, TreeError

MIN_MEMORY_LIMIT = 16_000_000
_MAX_UNTRACKED_BYTES = 1 << 16
# Fractions of the limit up to which arrays stay in memory. The rest is for small arrays that are not tracked.
_SEQUENTIAL_FRACTION = 0.5
_RANDOM_ACCESS_FRACTION = 0.75
_MEMORY_LIMIT = Argument("memory_limit")


class SpillingAllocator:
    """Allocates arrays in memory while `limit` (in bytes) allows, and then as mapped files in `spill_directory`."""

    def __init__(self, limit: float = math.inf, spill_directory: str = "") -> None:
        if limit < MIN_MEMORY_LIMIT:
            raise TreeError(t"a {_MEMORY_LIMIT} of {limit:,} bytes is too small", "give at least '16MB'")
        self.limit = limit
        #: Random-access arrays of this many bytes in total are guaranteed to stay in memory.
        self.random_access_budget = limit * (_RANDOM_ACCESS_FRACTION - _SEQUENTIAL_FRACTION)
        self._spill_directory = spill_directory
        self._live_sizes: dict[object, int] = {}
        self._lock = threading.Lock()

    def allocate_array(self, shape: int | tuple[int, ...], dtype: DTypeLike, random_access: bool = False) -> np.ndarray:
        """Return an uninitialized array. A `random_access` array would be slow on disk, so it spills last."""
        size = int(math.prod(shape) if isinstance(shape, tuple) else shape) * np.dtype(dtype).itemsize
        if size <= _MAX_UNTRACKED_BYTES:
            return np.empty(shape, dtype)
        budget = self.limit * (_RANDOM_ACCESS_FRACTION if random_access else _SEQUENTIAL_FRACTION)
        with self._lock:
            if sum(self._live_sizes.copy().values()) + size <= budget:
                array = np.empty(shape, dtype)
                key = object()
                self._live_sizes[key] = size
                weakref.finalize(array, self._live_sizes.pop, key)
                return array
        return np.frombuffer(self._map_temporary_file(size), dtype).reshape(shape)

    def _map_temporary_file(self, size: int) -> mmap.mmap:
        """The file has no name, so no other process can open it, and it is deleted with its array or the process."""
        if not self._spill_directory:
            reason = t"the job exceeds {_MEMORY_LIMIT} and DuckDB has no temp_directory"
            raise TreeError(reason, "set one, or raise the limit")
        directory = Path(self._spill_directory)
        try:
            # DuckDB creates and removes its directory on demand. While it does not exist, use its parent.
            with tempfile.TemporaryFile(dir=directory if directory.exists() else directory.parent) as file:
                if hasattr(os, "posix_fallocate"):  # without it, a full disk is a crash at the first write
                    os.posix_fallocate(file.fileno(), 0, size)
                file.truncate(size)
                mapping = mmap.mmap(file.fileno(), size)
        except OSError as error:
            raise TreeError(
                t"the job exceeds {_MEMORY_LIMIT} and cannot spill to the temp_directory {self._spill_directory!r} "
                t"({error.strerror})",
                "choose another directory, free disk space, or raise the limit",
            ) from None
        # Writeback makes pages read-only. Without huge pages, each 4 kB of an array that is rewritten would then fault.
        with contextlib.suppress(AttributeError, OSError):  # only Linux has them
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return mapping
