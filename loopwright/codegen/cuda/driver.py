"""Generates the LLVM IR through which a GPU function finds and calls the CUDA driver.

A call runs in the thread's current CUDA context, or else in GPU 0's primary context. The first call
in a CUDA context loads the kernels and constants, and keeps their handles in a `State`. Workspaces
are allocated in stream order, from the device's default memory pool.

Every driver call is checked. The first failure is kept in the call's `Context`, and all later
driver calls are skipped, except those that free something.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from functools import cache

from loopwright import libcuda
from loopwright.codegen.llvm.builder import Builder, Value, i32, i64, string
from loopwright.codegen.llvm.context import CONTEXT, NULL, OK
from loopwright.codegen.llvm.context import Context as Common
from loopwright.runtime.signature import Status
from loopwright.target.gpus import MAX_EXTENTS


class Context(IntEnum):
    """The layout, in 8-byte words, of a call's context. The first five words are as on a CPU."""

    ACQUIRE = Common.ACQUIRE
    RELEASE = Common.RELEASE
    STREAM = Common.STREAM
    STATE = 5
    FLAG = 6  # on the device; a kernel sets it if an index is out of range
    STATUS = 7


class Program(IntEnum):
    """The layout, in 8-byte words, of the record that lists a function's kernels and constants."""

    STATES = 0
    CUBIN = 1
    PTX = 2
    KERNEL_COUNT = 3
    KERNELS = 4  # name, bytes of dynamic shared memory
    CONSTANT_COUNT = 5
    CONSTANTS = 6  # data, bytes


class State(IntEnum):
    """The layout of a linked-list node that holds a program's handles in one CUDA context."""

    NEXT = 0
    CONTEXT_ID = 1  # unlike a context's address, it is never used again
    CONTEXT = 2
    MODULE = 3
    HAS_POOL = 4  # whether the pool has been told to keep memory between calls
    HANDLES = 5  # from here on: the kernels, then the constants


CONTEXT_TYPE = f"[{max(Context) + 1} x i64]"
WAIT = "@loopwright_cuda_wait"
_LIBC = """
@lock = internal global [8 x i64] zeroinitializer
@is_ready = internal global i64 0
declare ptr @dlopen(ptr, i32)
declare ptr @dlsym(ptr, ptr)
declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
"""
_Body = Callable[..., Value | None]
_DEFINITIONS: list[tuple[str, list[str], bool, _Body]] = []

# From cuda.h.
_OUT_OF_MEMORY = 2
_DYNAMIC_SHARED_BYTES = 8
_RELEASE_THRESHOLD = 4

_OLDEST_DRIVER = 13000
_KEPT_BYTES = 256 << 20  # by default, the pool frees all its memory at each synchronization


@cache
def runtime_source() -> str:
    """Returns the runtime as one LLVM module."""
    used: dict[str, None] = {}
    functions = []
    for head, types, takes_context, body in _DEFINITIONS:
        params = [Value(x, f"%p{n}") for n, x in enumerate(types)]
        b = _Function(head, params, takes_context, used)
        functions.append(b.finish(body(b, *params)))
    table = [f"@{x}.at = internal global ptr null\n{string(f'{x}.name', x)}" for x in used]
    return "\n".join([_LIBC, string("driver.name", libcuda.NAME), *table, *functions])


def runtime_declarations() -> str:
    """Returns the declarations that a module needs to call the runtime."""
    return "\n" + "".join(
        f"declare {head}({', '.join(['ptr'] * takes_context + types)})\n"
        for head, types, takes_context, _ in _DEFINITIONS
        if head.startswith("hidden")
    )


def _defines(head: str, types: str = "", takes_context: bool = True) -> Callable[[_Body], None]:
    """Returns a decorator that registers a Python function as the emitter of a runtime function."""
    return lambda body: _DEFINITIONS.append((head, types.split(), takes_context, body))


class _Function(Builder):
    """A function of the runtime. Its first parameter is the context, or else it makes its own."""

    def __init__(
        self, head: str, params: list[Value], takes_context: bool, used: dict[str, None]
    ) -> None:
        super().__init__(head, [CONTEXT] * takes_context + params)
        self.used = used  # the driver's functions that the runtime calls so far
        self.context = CONTEXT if takes_context else self.zeros(CONTEXT_TYPE)

    def zeros(self, type: str) -> Value:
        self.do(f"store {type} zeroinitializer, {(place := self.alloca(type))}")
        return place

    def get(self, field: Context) -> Value:
        return self.load_word("i32" if field is Context.STATUS else "ptr", self.context, field)

    def is_zero(self, value: Value, predicate: str = "eq") -> Value:
        return self.compare(f"icmp {predicate}", value, Value(value.type, "zeroinitializer"))

    def is_set(self, value: Value) -> Value:
        return self.is_zero(value, "ne")

    def if_set(self, value: Value) -> AbstractContextManager[None]:
        return self.when(self.is_set(value))

    def if_ok(self) -> AbstractContextManager[None]:
        return self.when(self.is_zero(self.get(Context.STATUS)))

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.call("i32", "@pthread_mutex_lock", Value("ptr", "@lock"))
        yield
        self.call("i32", "@pthread_mutex_unlock", Value("ptr", "@lock"))

    def fail(self, status: Value) -> None:
        with self.if_ok():
            self.store_word(status, self.context, Context.STATUS)

    def fail_if(self, condition: Value, status: Status) -> None:
        with self.when(condition):
            self.fail(i32(status))

    def attempt(self, function: str, *args: Value) -> Value:
        """Calls the driver, and returns its result for the caller to check."""
        self.used[function] = None
        return self.call("i32", self.load("ptr", Value("ptr", f"@{function}.at")).name, *args)

    def always_call(self, function: str, *args: Value) -> None:
        """Calls the driver even after an earlier failure, and records a new failure."""
        code = self.attempt(function, *args)
        with self.if_set(code):
            is_full = self.compare("icmp eq", code, i32(_OUT_OF_MEMORY))
            other = self.binary("add", code, i32(Status.DRIVER_ERROR))
            self.fail(self.select(is_full, i32(Status.OUT_OF_MEMORY), other))

    def driver(self, function: str, *args: Value) -> None:
        with self.if_ok():
            self.always_call(function, *args)

    def fetch(
        self, type: str, function: str, *args: Value, before: tuple[Value, ...] = ()
    ) -> Value:
        """Calls the driver, and returns what it stored through its output pointer, or else zero."""
        self.driver(function, *before, place := self.zeros(type), *args)
        return self.load(type, place)

    @contextmanager
    def each_item(self, program: Value, listed: Program) -> Iterator[tuple[Value, Value, Value]]:
        """Emits a loop over the kernels or the constants of `program`, as `listed` says.

        Yields the item's name or data, its size in bytes, and the position of its handle in a
        `State`.
        """
        kernels = self.load_word("i64", program, Program.KERNEL_COUNT)
        skipped = i64(0) if listed is Program.KERNELS else kernels
        with self.loop(i64(0), self.load_word("i64", program, listed - 1)) as loop:
            n = loop.counter
            item = self.offset(self.load_word("ptr", program, listed), "[2 x i64]", n)
            position = self.binary("add", self.binary("add", n, skipped), i64(State.HANDLES))
            yield self.load_word("ptr", item, 0), self.load_word("i64", item, 1), position

    @contextmanager
    def each_state(self, first: Value) -> Iterator[Value]:
        """Loops over a linked list of states. The body may free the state that it is given."""
        cursor, (test, body, after) = self.alloca("ptr"), self.labels("test", "state", "after")
        self.do(f"store {first}, {cursor}")
        self.jump(test)
        self.begin(test)
        self.branch(self.is_set(state := self.load("ptr", cursor)), body, after)
        self.begin(body)
        self.do(f"store {self.load_word('ptr', state, State.NEXT)}, {cursor}")
        yield state
        self.jump(test)
        self.begin(after)


@_defines("hidden void @loopwright_cuda_begin", "ptr ptr")
def _begin(b: _Function, program: Value, stream: Value) -> None:
    """Fills in a context for a program and a stream."""
    b.do(f"store {CONTEXT_TYPE} zeroinitializer, {b.context}")
    b.store_word(Value("ptr", "@acquire"), b.context, Context.ACQUIRE)
    b.store_word(Value("ptr", "@release"), b.context, Context.RELEASE)
    b.store_word(stream, b.context, Context.STREAM)
    b.call("void", "@find_driver", b.context)
    with b.when(b.is_zero(b.fetch("ptr", "cuCtxGetCurrent"))):
        b.driver("cuCtxSetCurrent", b.fetch("ptr", "cuDevicePrimaryCtxRetain", i32(0)))
    current = b.fetch("ptr", "cuCtxGetCurrent")
    number = b.fetch("i64", "cuCtxGetId", before=(current,))
    with b.if_ok(), b.locked():
        with b.each_state(b.load_word("ptr", program, Program.STATES)) as state:
            is_ours = b.compare("icmp eq", b.load_word("i64", state, State.CONTEXT_ID), number)
            b.store_word(b.select(is_ours, state, b.get(Context.STATE)), b.context, Context.STATE)
        with b.when(b.is_zero(b.get(Context.STATE))):
            b.call("void", "@load", b.context, program, current, number)


@_defines("internal void @load", "ptr ptr i64")
def _load(b: _Function, program: Value, current: Value, number: Value) -> None:
    """Loads a program into the current CUDA context, and adds the new state to its list."""
    kernels = b.load_word("i64", program, Program.KERNEL_COUNT)
    constants = b.load_word("i64", program, Program.CONSTANT_COUNT)
    words = b.binary("add", b.binary("add", kernels, constants), i64(State.HANDLES))
    state = b.call("ptr", "@calloc", words, i64(8))
    b.fail_if(b.is_zero(state), Status.OUT_OF_MEMORY)
    with b.if_ok():
        b.store_word(current, state, State.CONTEXT)
        b.store_word(number, state, State.CONTEXT_ID)
        module, stream = b.word(state, State.MODULE), b.get(Context.STREAM)
        cubin, ptx = (b.load_word("ptr", program, x) for x in (Program.CUBIN, Program.PTX))
        with b.if_set(b.attempt("cuModuleLoadData", module, cubin)):  # not this GPU's
            b.driver("cuModuleLoadData", module, ptx)
        with b.each_item(program, Program.KERNELS) as (name, size, position):
            kernel = b.fetch("ptr", "cuModuleGetFunction", b.load("ptr", module), name)
            b.store_word(kernel, state, position)
            with b.if_set(size):
                most = b.convert("trunc", size, "i32")
                b.driver("cuFuncSetAttribute", kernel, i32(_DYNAMIC_SHARED_BYTES), most)
        with b.each_item(program, Program.CONSTANTS) as (data, size, position), b.if_set(size):
            memory = b.fetch("ptr", "cuMemAlloc_v2", size)
            b.store_word(memory, state, position)
            b.driver("cuMemcpyHtoDAsync_v2", memory, data, size, stream)
            b.driver("cuStreamSynchronize", stream)  # since later calls may use any stream
        with b.if_set(b.get(Context.STATUS)):
            b.call("void", "@free_state", b.context, program, state)
        with b.if_ok():
            b.store_word(b.load_word("ptr", program, Program.STATES), state, State.NEXT)
            b.store_word(state, program, Program.STATES)
            b.store_word(state, b.context, Context.STATE)


@_defines("internal ptr @acquire", "i64")
def _acquire(b: _Function, wanted: Value) -> Value:
    memory = b.zeros("ptr")
    with b.if_ok():
        state = b.get(Context.STATE)
        with b.locked(), b.when(b.is_zero(b.load_word("i64", state, State.HAS_POOL))):
            pool = b.fetch("ptr", "cuDeviceGetMemPool", b.fetch("i32", "cuCtxGetDevice"))
            threshold = (pool, i32(_RELEASE_THRESHOLD), kept := b.zeros("i64"))
            b.driver("cuMemPoolGetAttribute", *threshold)
            raised = b.call("i64", "@llvm.umax", b.load("i64", kept), i64(_KEPT_BYTES))
            b.store_word(raised, kept, 0)
            b.driver("cuMemPoolSetAttribute", *threshold)
            b.store_word(i64(1), state, State.HAS_POOL)
        size = b.call("i64", "@llvm.umax", wanted, i64(1))
        b.driver("cuMemAllocAsync", memory, size, b.get(Context.STREAM))
    return b.select(b.is_zero(b.get(Context.STATUS)), b.load("ptr", memory), NULL)


@_defines("internal void @release", "ptr")
def _release(b: _Function, memory: Value) -> None:
    with b.if_set(memory):
        b.always_call("cuMemFreeAsync", memory, b.get(Context.STREAM))


@_defines("hidden ptr @loopwright_cuda_align", "ptr i64 i64")
def _align(b: _Function, given: Value, size: Value, alignment: Value) -> Value:
    """Returns an argument's pointer if it is aligned, and otherwise that of an aligned copy.

    An output is copied too, as the kernel may update it in place.
    """
    b.return_if(b.is_zero(b.binary("urem", b.convert("ptrtoint", given, "i64"), alignment)), given)
    copy = b.call("ptr", "@acquire", b.context, size)
    b.driver("cuMemcpyDtoDAsync_v2", copy, given, size, b.get(Context.STREAM))
    return copy


@_defines("hidden void @loopwright_cuda_restore", "ptr ptr i64 i1")
def _restore(b: _Function, given: Value, copy: Value, size: Value, is_output: Value) -> None:
    """Undoes `_align`: copies an output back, and frees the copy."""
    with b.when(b.compare("icmp ne", given, copy)):
        with b.when(is_output):
            b.driver("cuMemcpyDtoDAsync_v2", given, copy, size, b.get(Context.STREAM))
        b.call("void", "@release", b.context, copy)


@_defines("hidden void @loopwright_cuda_clear_flag")
def _clear_flag(b: _Function) -> None:
    b.store_word(flag := b.call("ptr", "@acquire", b.context, i64(4)), b.context, Context.FLAG)
    b.driver("cuMemsetD32Async", flag, i32(0), i64(1), b.get(Context.STREAM))


@_defines("hidden i32 @loopwright_cuda_launch", "i64 i64 i64 i64 i32 i32 i32 i32 ptr")
def _launch(b: _Function, *arguments: Value) -> Value:
    position, *grid, x, y, z, shared, params = arguments
    for extent in grid:
        b.return_if(b.is_zero(extent, "sle"), OK)
    for extent, direction in zip(grid, "xyz", strict=True):
        is_too_long = b.compare("icmp sgt", extent, i64(MAX_EXTENTS[f"blockIdx.{direction}"]))
        b.return_if(is_too_long, i32(Status.TOO_MANY_BLOCKS))
    kernel = b.load_word("ptr", b.word(b.get(Context.STATE), State.HANDLES), position)
    blocks = [b.convert("trunc", extent, "i32") for extent in grid]
    b.driver(
        "cuLaunchKernel", kernel, *blocks, x, y, z, shared, b.get(Context.STREAM), params, NULL
    )
    return b.get(Context.STATUS)


@_defines("hidden i32 @loopwright_cuda_end", "i32")
def _end(b: _Function, status: Value) -> Value:
    """Ends a call and returns its status, first waiting for any kernels that check indices."""
    b.fail(status)
    with b.if_set(flag := b.get(Context.FLAG)):
        failed, stream = b.zeros("i32"), b.get(Context.STREAM)
        b.driver("cuMemcpyDtoHAsync_v2", failed, flag, i64(4), stream)
        b.driver("cuStreamSynchronize", stream)
        b.fail_if(b.is_set(b.load("i32", failed)), Status.INDEX_OUT_OF_RANGE)
        b.call("void", "@release", b.context, flag)
    return b.get(Context.STATUS)


@_defines(f"hidden void {WAIT}")
def _wait(b: _Function) -> None:
    b.driver("cuStreamSynchronize", b.get(Context.STREAM))


@_defines("hidden void @loopwright_cuda_unload", "ptr", takes_context=False)
def _unload(b: _Function, program: Value) -> None:
    """Frees what a program loaded into each CUDA context, skipping contexts that are gone."""
    with b.each_state(b.load_word("ptr", program, Program.STATES)) as state:
        b.store_word(i32(0), b.context, Context.STATUS)
        owner = b.load_word("ptr", state, State.CONTEXT)
        number = b.fetch("i64", "cuCtxGetId", before=(owner,))
        is_gone = b.compare("icmp ne", number, b.load_word("i64", state, State.CONTEXT_ID))
        b.fail_if(is_gone, Status.NO_DRIVER)
        b.driver("cuCtxPushCurrent_v2", owner)
        with b.if_set(b.get(Context.STATUS)):
            b.call("void", "@free", state)
        with b.if_ok():
            b.driver("cuCtxSynchronize")
            b.call("void", "@free_state", b.context, program, state)
            b.always_call("cuCtxPopCurrent_v2", b.alloca("ptr"))
    b.store_word(NULL, program, Program.STATES)


@_defines("internal void @free_state", "ptr ptr")
def _free_state(b: _Function, program: Value, state: Value) -> None:
    with b.each_item(program, Program.CONSTANTS) as (_, _, position):
        memory = b.load_word("ptr", state, position)
        with b.if_set(memory):
            b.always_call("cuMemFree_v2", memory)
    with b.if_set(module := b.load_word("ptr", state, State.MODULE)):
        b.always_call("cuModuleUnload", module)
    b.call("void", "@free", state)


@_defines("internal void @find_driver")  # last, when all the calls of the driver are known
def _find_driver(b: _Function) -> None:
    is_ready = Value("ptr", "@is_ready")
    b.used.update(cuInit=None, cuDriverGetVersion=None)
    with b.locked(), b.when(b.is_zero(b.load("i64", is_ready))):
        library = b.call("ptr", "@dlopen", Value("ptr", "@driver.name"), i32(1))  # RTLD_LAZY
        b.fail_if(b.is_zero(library), Status.NO_DRIVER)
        for name in b.used:
            with b.if_ok():
                address = b.call("ptr", "@dlsym", library, Value("ptr", f"@{name}.name"))
                b.do(f"store {address}, ptr @{name}.at")
                b.fail_if(b.is_zero(address), Status.NO_DRIVER)
        version = b.fetch("i32", "cuDriverGetVersion")
        b.fail_if(b.compare("icmp slt", version, i32(_OLDEST_DRIVER)), Status.NO_DRIVER)
        b.driver("cuInit", i32(0))
        with b.if_ok():
            b.do(f"store i64 1, {is_ready}")
