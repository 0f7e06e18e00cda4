"""Fork-join steps inside one kernel, for steps that are too short to return to Python between them.

Any number of threads run the same loop. Each step has one task for each block, and the thread that completes the last
one starts the next step. A thread takes over the tasks of absent threads, so none ever waits for a thread to start.
"""

import ctypes
import sys
from typing import Any

import numpy as np

from duckdb_tree.runtime.intrinsics import declare_external_function
from duckdb_tree.runtime.jit import Array, jit_inline
from duckdb_tree.runtime.numba_internals import intrinsic, types

STOPPED = -1
_STRIDE = 16  # between counters, which keeps each in its own cache line
_STEP = 0
_COMPLETED_COUNT = _STRIDE
_CLAIMED_STEPS = 2 * _STRIDE
_SPINS_PER_YIELD = 1024

if sys.platform == "win32":
    _c_yield = ctypes.windll.kernel32.SwitchToThread
else:
    _c_yield = ctypes.CDLL(None).sched_yield
_c_yield_address = ctypes.cast(_c_yield, ctypes.c_void_p).value or 0
_yield_processor = declare_external_function("duckdb_tree_yield", _c_yield_address, 0, 0)


def create_counters(block_count: int) -> Array:
    """Return the shared state, in which step 1 has started."""
    counters = np.zeros(_CLAIMED_STEPS + block_count * _STRIDE, np.int64)
    counters[_STEP] = 1
    return counters


@jit_inline
def wait_for_step(counters: Array, previous_step: int) -> int:
    """Return the number of a later step, or STOPPED."""
    step = previous_step
    spin_count = 0
    while step == previous_step:
        step = _load_atomic(counters, _STEP)
        spin_count += 1
        if spin_count % _SPINS_PER_YIELD == 0:  # with more threads than cores, the awaited one may need this core
            _yield_processor()
    return step


@jit_inline
def claim_task(counters: Array, step: int, block: int) -> bool:
    index = _CLAIMED_STEPS + block * _STRIDE
    return _load_atomic(counters, index) < step and _update_atomic("max", counters, index, step) < step


@jit_inline
def complete_task(counters: Array, step: int, block_count: int) -> bool:
    """Return whether that was the step's last task. The caller must then call `start_step`."""
    return _update_atomic("add", counters, _COMPLETED_COUNT, 1) + 1 == step * block_count


@jit_inline
def start_step(counters: Array, step: int) -> None:
    _update_atomic("xchg", counters, _STEP, step)


@intrinsic
def _load_atomic(_: Any, array: Any, index: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        return builder.load_atomic(pointer, "acquire", 8)

    return types.int64(array, types.int64), emit_code


@intrinsic(prefer_literal=True)
def _update_atomic(_: Any, operation: Any, array: Any, index: Any, operand: Any) -> Any:
    """Apply an operation of LLVM's atomicrmw, and return the previous value."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.gep(context.make_array(array)(context, builder, args[1]).data, [args[2]])
        return builder.atomic_rmw(operation.literal_value, pointer, args[3], "acq_rel")

    return types.int64(operation, array, types.int64, types.int64), emit_code
