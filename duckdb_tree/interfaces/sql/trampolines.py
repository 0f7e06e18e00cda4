"""Trampolines between DuckDB and Python: machine code that is short enough to compile on import.

DuckDB needs a function's address when it opens a database, long before a kernel is compiled. A ctypes callback is not
safe: KeyboardInterrupt can be raised before its first line, and ctypes would then skip the chunk without an error.
"""

import ctypes
import string
from collections.abc import Callable
from typing import NamedTuple

import llvmlite.binding as llvm

from duckdb_tree.interfaces.sql.c_api import api, get_function_address

# Each DuckDB thread has a zero-initialized state of int64 words for each call of a native function. These are their
# indices: the address of the kernel, that of `run_python`, the id of the job that the kernel is set up for, the
# address of the kernel's arguments, and the handle of the query's client context.
STATE_WORD_COUNT = 5
KERNEL_WORD, FALLBACK_WORD, JOB_ID_WORD, ARGUMENTS_WORD, CLIENT_CONTEXT_WORD = range(STATE_WORD_COUNT)

_LLVM_SOURCE = """
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare void @Py_DecRef(ptr)
declare void @PyErr_Clear()
declare ptr @PyMem_RawCalloc(i64, i64)
declare void @PyMem_RawFree(ptr)
declare ptr @duckdb_scalar_function_get_extra_info(ptr)
declare ptr @duckdb_scalar_function_get_state(ptr)
declare void @duckdb_scalar_function_init_set_state(ptr, ptr, ptr)
declare void @duckdb_scalar_function_init_get_client_context(ptr, ptr)
declare void @duckdb_destroy_client_context(ptr)
declare void @duckdb_scalar_function_set_error(ptr, ptr)

@two_integers = private constant [3 x i8] c"LL\\00"
@three_integers = private constant [4 x i8] c"LLL\\00"
@interrupt_message = private constant [18 x i8] c"Query interrupted\\00"

define private i1 @call_python(ptr %function, ptr %format, ptr %a, ptr %b, ptr %c) {
    %gil = call i32 @PyGILState_Ensure()
    %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %function, ptr %format, ptr %a, ptr %b, ptr %c)
    call void @Py_DecRef(ptr %result)
    call void @PyErr_Clear()
    call void @PyGILState_Release(i32 %gil)
    %has_returned = icmp ne ptr %result, null
    ret i1 %has_returned
}

define void @run_python(ptr %info, ptr %input, ptr %output) {
    %function = call ptr @duckdb_scalar_function_get_extra_info(ptr %info)
    %has_returned = call i1 @call_python(ptr %function, ptr @three_integers, ptr %info, ptr %input, ptr %output)
    br i1 %has_returned, label %done, label %failed
failed:
    call void @duckdb_scalar_function_set_error(ptr %info, ptr @interrupt_message)
    br label %done
done:
    ret void
}

define void @run_kernel(ptr %info, ptr %input, ptr %output) {
    %state = call ptr @duckdb_scalar_function_get_state(ptr %info)
    %kernel = load ptr, ptr %state
    %is_unset = icmp eq ptr %kernel, null
    %callee = select i1 %is_unset, ptr @run_python, ptr %kernel
    call void %callee(ptr %info, ptr %input, ptr %output)
    ret void
}

define void @create_state(ptr %info) {
    %state = call ptr @PyMem_RawCalloc(i64 $word_count, i64 8)
    %client_context = getelementptr i64, ptr %state, i64 $client_context_word
    call void @duckdb_scalar_function_init_get_client_context(ptr %info, ptr %client_context)
    call void @duckdb_scalar_function_init_set_state(ptr %info, ptr %state, ptr @destroy_state)
    ret void
}

define private void @destroy_state(ptr %state) {
    %kernel = load ptr, ptr %state
    %is_unset = icmp eq ptr %kernel, null
    br i1 %is_unset, label %free, label %release
release:
    call i1 @call_python(ptr inttoptr (i64 $release_state to ptr), ptr @two_integers, ptr %state, ptr null, ptr null)
    br label %free
free:
    %client_context = getelementptr i64, ptr %state, i64 $client_context_word
    call void @duckdb_destroy_client_context(ptr %client_context)
    call void @PyMem_RawFree(ptr %state)
    ret void
}
"""


class Trampolines(NamedTuple):
    """The addresses of the compiled functions."""

    run_python: int  # calls the function's extra info, a Python callable, with the three pointers
    run_kernel: int  # calls the kernel in the thread's state or, until there is one, run_python
    create_state: int


def compile_trampolines(release_state: Callable[[int, int], object]) -> Trampolines:
    """`release_state(address, 0)` is called before a state that has a kernel is freed."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    template = string.Template(_LLVM_SOURCE)
    source = template.substitute(
        word_count=STATE_WORD_COUNT, client_context_word=CLIENT_CONTEXT_WORD, release_state=pin_object(release_state)
    )
    module = llvm.parse_assembly(source)
    for name in (function.name for function in module.functions if function.is_declaration):
        c_function = getattr(api, name.removeprefix("duckdb_")) if "duckdb" in name else ctypes.pythonapi[name]
        llvm.add_symbol(name, get_function_address(c_function))
    engine = llvm.create_mcjit_compiler(module, llvm.Target.from_default_triple().create_target_machine(jit=True))
    engine.finalize_object()
    pin_object(engine)
    return Trampolines(*map(engine.get_function_address, Trampolines._fields))


def pin_object(value: object) -> int:
    """Keep an object alive forever, since a database may outlive this module, and return its address."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return id(value)
