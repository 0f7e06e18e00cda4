"""Every use of numba's internals. They are why its version has an upper bound: review them on each upgrade."""

import functools
import hashlib
import importlib.machinery
import pickle
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from duckdb_tree.runtime import kernel_cache
from duckdb_tree.runtime.cpu_targets import Processor, find_supported_targets
from duckdb_tree.runtime.interrupts import defer_interrupts

with defer_interrupts():  # after a partial import, every later import of numba fails. So import it only from here.
    import llvmlite.binding
    import numba
    from numba.core import caching, ccallback, cgutils, codegen, compiler, serialize, sigutils, targetconfig
    from numba.core.compiler_lock import global_compiler_lock

COMPILER_SETTINGS = f"{numba.__version__} {llvmlite.__version__} {numba.config.BOUNDSCHECK}"
_PYTHON_ABI = importlib.machinery.EXTENSION_SUFFIXES[0]  # unlike `cache_tag`, it differs in a free-threaded build

# For intrinsics.
intrinsic = numba.extending.intrinsic
typeof = numba.typeof
types = numba.types
emit_alloca = cgutils.alloca_once
emit_loop = cgutils.for_range
declare_function = cgutils.get_or_insert_function

# Kernels never allocate. Without numba's runtime (_nrt), passing an array costs no atomic reference count.
_C_FUNCTION_FLAGS = {"error_model": "numpy", "_nrt": False, "forceinline": False}
_JIT_FLAGS = _C_FUNCTION_FLAGS | {"no_cfunc_wrapper": True}

# These passes serve array expressions, closures, `with`, inlining of numba's IR, and reference counts.
_UNUSED_PASSES = {"nopython_rewrites", "inline_closure_likes", "with_lifting", "inline_overloads", "ir_legalization"}

_address_by_signature: dict[tuple[Any, bytes], int] = {}


def create_kernel(function: Callable[..., Any], release_gil: bool) -> Any:
    kernel = numba.njit(nogil=release_gil, pipeline_class=_KernelCompiler, **_JIT_FLAGS)(function)
    kernel._cache = _KernelCache(function)
    kernel.compile = functools.partial(kernel._cache.compile_once, kernel.compile)
    return kernel


def register_internal_function(function: Callable[..., Any], inline: bool) -> Any:
    flags = _JIT_FLAGS | {"forceinline": inline}
    return numba.extending.register_jitable(pipeline_class=_LinkOnlyCompiler, **flags)(function)


def compile_c_function(signature: str, function: Callable[..., Any]) -> Any:
    """Compile, immediately, a function that C calls at the result's `address`."""
    parsed_signature = sigutils.normalize_signature(signature)
    c_function: Any = ccallback.CFunc(function, parsed_signature, {}, _C_FUNCTION_FLAGS, _KernelCompiler)
    c_function._cache = _KernelCache(function)
    c_function._cache.compile_once(lambda _: c_function.compile(), c_function._sig)
    return c_function


def get_processor() -> Processor:
    """Return what this process compiles for: the host, unless NUMBA_CPU_NAME or NUMBA_CPU_FEATURES is set."""
    return Processor(*numba.core.registry.cpu_target.target_context.codegen().magic_tuple())


@functools.cache
def _list_loadable_processors() -> list[Processor]:
    """Return the processors whose kernels this process may load, in order of preference."""
    processor = get_processor()
    if numba.config.CPU_NAME is not None or numba.config.CPU_FEATURES is not None:
        return [processor]
    return [processor, *find_supported_targets(processor).values()]


class BoundKernel(NamedTuple):
    """A kernel that another calls by its address. A direct call would compile it again, as part of the caller."""

    address: int
    arguments: tuple[Any, ...]  # those after `start` and `stop`


def bind_kernel(kernel: Any, *arguments: Any) -> BoundKernel:
    """`kernel` takes two integers and then `arguments`, and returns None."""
    key = kernel, numba._dispatcher.compute_fingerprint(arguments)  # many times faster than typeof
    if key not in _address_by_signature:
        kernel.compile(signature := (types.int64, types.int64, *map(typeof, arguments)))
        result = kernel.overloads[signature]
        _address_by_signature[key] = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
    return BoundKernel(_address_by_signature[key], arguments)


@intrinsic
def call_bound_kernel(_: Any, kernel: Any, start: Any, stop: Any) -> Any:
    """Call a BoundKernel, and propagate its exception."""
    argument_types = types.int64, types.int64, *kernel[1]

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        convention = context.call_conv
        pointer_type = convention.get_function_type(types.none, argument_types).as_pointer()
        function = builder.inttoptr(builder.extract_value(args[0], 0), pointer_type)
        values = [*args[1:], *(builder.extract_value(args[0], [1, index]) for index in range(len(kernel[1])))]
        status, _ = convention.call_function(builder, function, types.none, argument_types, values)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)

    return types.void(kernel, types.int64, types.int64), emit_code


class _KernelCache(caching.NullCache):
    """Has a file for each signature. numba's own cache has an index, which concurrent processes corrupt.

    It also loads machine code without first loading numba's compiler, which takes longer than most jobs.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        self._directory = kernel_cache.find_cache_directory(function.__module__, COMPILER_SETTINGS)
        self._bundled_directory = kernel_cache.BUNDLED_ROOT / self._directory.name

    def compile_once(self, load_or_compile: Callable[[Any], Any], signature: Any) -> Any:
        """Wait for any other process that is compiling `signature`, and then load its result."""
        with global_compiler_lock:
            paths = self._list_paths(signature)
            with kernel_cache.lock_missing_entry(next(filter(Path.exists, paths), paths[0])):
                return load_or_compile(signature)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        for path in self._list_paths(signature):
            if content := kernel_cache.read_entry(path):
                return compiler.CompileResult._rebuild(target_context, *pickle.loads(content))
        kernel_cache.handle_cache_miss()
        with defer_interrupts():
            target_context.refresh()  # imports the compiler
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # addresses are valid in this process only
            kernel_cache.write_entry(self._list_paths(signature)[0], serialize.dumps(result._reduce()))

    def _list_paths(self, signature: Any) -> list[Path]:
        """Return the files that may hold `signature`, in order of preference. This process writes only the first."""
        function = self._function
        closure = serialize.dumps([cell.cell_contents for cell in function.__closure__ or ()])
        kernel_key = repr((function.__code__.co_firstlineno, closure, str(signature), _PYTHON_ABI))
        paths = []
        for processor in _list_loadable_processors():
            digest = hashlib.sha256(f"{kernel_key} {processor}".encode()).hexdigest()[:16]
            file_name = f"{function.__name__}-{digest}"
            paths += [self._directory / file_name, self._bundled_directory / file_name]
        return paths


class _KernelLibrary(codegen.JITCodeLibrary):
    """Optimizes kernels as numba does, but neither declarations nor the wrapper that unboxes Python's arguments."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration and module.name != "wrapper":
                pass_manager, pass_builder = self._codegen._function_pass_manager()
                pass_manager.run(function, pass_builder)

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if function.name.startswith("_ZN7cpython"):
                function.attributes.add("noinline")
                function.attributes.add("optnone")
        super().add_ir_module(module)

    def _finalize_final_module(self) -> None:
        """Make a kernel call its own copies of its callees, instead of the first that the process loaded.

        That one may be for another processor, which passes vectors in other registers.
        """
        for function in self._final_module.functions:
            if function.linkage == llvmlite.binding.Linkage.linkonce_odr:
                function.linkage = llvmlite.binding.Linkage.internal
        super()._finalize_final_module()


class _LinkOnlyLibrary(_KernelLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    @property
    def codegen(self) -> Any:
        """Without machine code, there is no global variable in which to store the function's Python environment."""
        return SimpleNamespace(set_env=lambda name, environment: None)


class _KernelCompiler(compiler.Compiler):
    library_class = _KernelLibrary

    def define_pipelines(self) -> Any:
        self.state.library = self.library_class(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        self.state.library.enable_object_caching()
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0].name() not in _UNUSED_PASSES]
        pipeline.finalize()
        run_pipeline = pipeline.run

        def run_with_shared_flags(state: Any) -> None:
            """numba compiles a callee again for each combination of its callers' flags, such as `nogil`."""
            flags = compiler.Flags()
            flags.error_model = "numpy"
            flags.nrt = False
            flags.forceinline = True  # numba's own functions, such as `min`, inherit these flags
            with targetconfig.ConfigStack().enter(flags):
                run_pipeline(state)

        pipeline.run = run_with_shared_flags
        return [pipeline]


class _LinkOnlyCompiler(_KernelCompiler):
    """Defers the optimization and code generation of a function to the kernel that it is linked into.

    numba would do both for the function itself and again in every caller, which doubles the compile time.
    """

    library_class = _LinkOnlyLibrary
