"""Control of the C heap."""

import pyarrow as pa

_MIN_RELEASE_ELEMENTS = 1 << 18


def release_free_memory(element_count: int) -> None:
    """Return freed memory to the operating system, if arrays of `element_count` elements make that worth a call.

    malloc keeps what a thread frees for that thread alone, so the phases of a large job would otherwise add up.
    """
    if element_count >= _MIN_RELEASE_ELEMENTS:
        pa.system_memory_pool().release_unused()
