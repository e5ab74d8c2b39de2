"""The native runtime of a GPU's functions, as LLVM IR: it finds the CUDA driver, and calls it.

A call runs in the thread's current context or, if it has none, in the primary one of GPU 0. The
first call in a context loads the kernels and the constants, and keeps them in a *state*. Workspaces
are allocated in the order of the stream, from the device's own pool, which all functions share.

Every call of the driver is checked. The first failure is kept in the context, and all later calls
are skipped, except those that give something back.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache

from loopwright import libcuda
from loopwright.codegen.llvm.builder import Builder, Value, i64, string
from loopwright.codegen.llvm.context import Context as Common
from loopwright.runtime.signature import Status
from loopwright.target.gpus import MAX_EXTENTS


class Context(IntEnum):
    """The words of a call's context. The first five are as on a CPU."""

    ACQUIRE = Common.ACQUIRE
    RELEASE = Common.RELEASE
    STREAM = Common.STREAM
    STATE = 5
    FLAG = 6  # on the device; a kernel sets it if an index is out of range
    STATUS = 7


class Program(IntEnum):
    """The words that describe a function's device code. Each list has two words to an item."""

    STATES = 0
    CUBIN = 1
    PTX = 2
    KERNEL_COUNT = 3
    KERNELS = 4  # name, bytes of dynamic shared memory
    CONSTANT_COUNT = 5
    CONSTANTS = 6  # data, bytes


class State(IntEnum):
    NEXT = 0
    CONTEXT_ID = 1  # unlike a context's address, it is never used again
    CONTEXT = 2
    MODULE = 3
    HAS_POOL = 4  # whether the pool has been told to keep memory between calls
    HANDLES = 5  # from here on: the kernels, then the constants


DECLARATIONS = """
declare hidden void @loopwright_cuda_begin(ptr, ptr, ptr)
declare hidden ptr @loopwright_cuda_align(ptr, ptr, i64, i64, i1)
declare hidden void @loopwright_cuda_restore(ptr, ptr, ptr, i64, i1)
declare hidden void @loopwright_cuda_clear_flag(ptr)
declare hidden i32 @loopwright_cuda_launch(ptr, i64, i64, i64, i64, i32, i32, i32, i32, ptr)
declare hidden i32 @loopwright_cuda_end(ptr, i32)
declare hidden void @loopwright_cuda_wait(ptr)
declare hidden void @loopwright_cuda_unload(ptr)
"""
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
NULL, _CONTEXT = Value("ptr", "null"), Value("ptr", "%context")

# From cuda.h.
_OUT_OF_MEMORY = 2
_DYNAMIC_SHARED_BYTES = 8
_RELEASE_THRESHOLD = 4

_OLDEST_DRIVER = 13000
_KEPT_BYTES = 256 << 20  # by default, the pool gives all back whenever anything waits for the GPU


def i32(value: int) -> Value:
    return Value("i32", str(int(value)))


@cache
def runtime_source() -> str:
    used: dict[str, None] = {}
    parts = (_begin, _load, _acquire, _release, _align, _restore, _clear_flag, _launch, _end)
    functions = [part(used) for part in (*parts, _wait, _unload, _free_state)]
    functions.append(_find_driver(used))
    table = [f"@{x}.at = internal global ptr null\n{string(f'{x}.name', x)}" for x in used]
    return "\n".join(
        [_LIBC, string("driver.name", libcuda.NAME), *table, *(b.text() for b in functions)]
    )


class _Function(Builder):
    """Its first parameter is the context, unless it `owns` one."""

    def __init__(self, used: dict[str, None], head: str, params: str, owns: bool = False) -> None:
        self.params = [Value(x, f"%p{n}") for n, x in enumerate(params.split())]
        super().__init__(head, self.params if owns else [_CONTEXT, *self.params])
        self._used = used
        self.context = self.zeros(f"[{max(Context) + 1} x i64]") if owns else _CONTEXT

    def zeros(self, type: str) -> Value:
        self.do(f"store {type} zeroinitializer, {(place := self.alloca(type))}")
        return place

    def get(self, field: Context) -> Value:
        return self.load_word("i32" if field is Context.STATUS else "ptr", self.context, field)

    def word(self, array: Value, position: int | Value) -> Value:
        return self.offset(array, "i64", i64(position) if isinstance(position, int) else position)

    def load(self, type: str, place: Value) -> Value:
        return self.value(type, f"load {type}, {place}")

    def is_zero(self, value: Value, predicate: str = "eq") -> Value:
        return self.compare(f"icmp {predicate}", value, Value(value.type, "zeroinitializer"))

    def is_set(self, value: Value) -> Value:
        return self.is_zero(value, "ne")

    @contextmanager
    def if_well(self) -> Iterator[None]:
        with self.when(self.is_zero(self.get(Context.STATUS))):
            yield

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.call("i32", "@pthread_mutex_lock", Value("ptr", "@lock"))
        yield
        self.call("i32", "@pthread_mutex_unlock", Value("ptr", "@lock"))

    def fail(self, status: Value) -> None:
        with self.if_well():
            self.store_word(status, self.context, Context.STATUS)

    def attempt(self, function: str, *args: Value) -> Value:
        """Calls the driver, and returns its result for the caller to check."""
        self._used[function] = None
        return self.call("i32", self.load("ptr", Value("ptr", f"@{function}.at")).name, *args)

    def give_back(self, function: str, *args: Value) -> None:
        """Calls the driver even after a failure."""
        code = self.attempt(function, *args)
        with self.when(self.is_set(code)):
            is_full = self.compare("icmp eq", code, i32(_OUT_OF_MEMORY))
            other = self.binary("add", code, i32(Status.DRIVER_ERROR))
            self.fail(self.select(is_full, i32(Status.OUT_OF_MEMORY), other))

    def driver(self, function: str, *args: Value) -> None:
        with self.if_well():
            self.give_back(function, *args)

    def fetch(
        self, type: str, function: str, *args: Value, before: tuple[Value, ...] = ()
    ) -> Value:
        """The result that the driver stores through a pointer, or zero."""
        self.driver(function, *before, place := self.zeros(type), *args)
        return self.load(type, place)

    def done(self, result: Value | None = None) -> _Function:
        self.do(f"ret {result or 'void'}")
        return self

    @contextmanager
    def items(self, program: Value, listed: Program) -> Iterator[tuple[Value, Value, Value]]:
        """For each kernel or constant: its pointer, its bytes, and its position in a state."""
        kernels = self.load_word("i64", program, Program.KERNEL_COUNT)
        skipped = i64(0) if listed is Program.KERNELS else kernels
        with self.loop(i64(0), self.load_word("i64", program, listed - 1)) as n:
            item = self.offset(self.load_word("ptr", program, listed), "[2 x i64]", n)
            position = self.binary("add", self.binary("add", n, skipped), i64(State.HANDLES))
            yield self.load_word("ptr", item, 0), self.load_word("i64", item, 1), position

    @contextmanager
    def chain(self, first: Value) -> Iterator[Value]:
        """Repeats what is written inside for each state in a list. It may free that state."""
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


def _find_driver(used: dict[str, None]) -> _Function:
    b, is_ready = _Function(used, "internal void @find_driver", ""), Value("ptr", "@is_ready")
    used.update(cuInit=None, cuDriverGetVersion=None)
    with b.locked(), b.when(b.is_zero(b.load("i64", is_ready))):
        library = b.call("ptr", "@dlopen", Value("ptr", "@driver.name"), i32(1))  # RTLD_LAZY
        with b.when(b.is_zero(library)):
            b.fail(i32(Status.NO_DRIVER))
        for name in used:
            with b.if_well():
                address = b.call("ptr", "@dlsym", library, Value("ptr", f"@{name}.name"))
                b.do(f"store {address}, ptr @{name}.at")
                with b.when(b.is_zero(address)):
                    b.fail(i32(Status.NO_DRIVER))
        with b.when(
            b.compare("icmp slt", b.fetch("i32", "cuDriverGetVersion"), i32(_OLDEST_DRIVER))
        ):
            b.fail(i32(Status.NO_DRIVER))
        b.driver("cuInit", i32(0))
        with b.if_well():
            b.do(f"store i64 1, {is_ready}")
    return b.done()


def _begin(used: dict[str, None]) -> _Function:
    """Fills in a context for a program and a stream."""
    b = _Function(used, "hidden void @loopwright_cuda_begin", "ptr ptr")
    program, stream = b.params
    b.do(f"store [{max(Context) + 1} x i64] zeroinitializer, {b.context}")
    b.store_word(Value("ptr", "@acquire"), b.context, Context.ACQUIRE)
    b.store_word(Value("ptr", "@release"), b.context, Context.RELEASE)
    b.store_word(stream, b.context, Context.STREAM)
    b.call("void", "@find_driver", b.context)
    with b.when(b.is_zero(b.fetch("ptr", "cuCtxGetCurrent"))):
        b.driver("cuCtxSetCurrent", b.fetch("ptr", "cuDevicePrimaryCtxRetain", i32(0)))
    current = b.fetch("ptr", "cuCtxGetCurrent")
    number = b.fetch("i64", "cuCtxGetId", before=(current,))
    with b.if_well(), b.locked():
        with b.chain(b.load_word("ptr", program, Program.STATES)) as state:
            is_ours = b.compare("icmp eq", b.load_word("i64", state, State.CONTEXT_ID), number)
            b.store_word(b.select(is_ours, state, b.get(Context.STATE)), b.context, Context.STATE)
        with b.when(b.is_zero(b.get(Context.STATE))):
            b.call("void", "@load", b.context, program, current, number)
    return b.done()


def _load(used: dict[str, None]) -> _Function:
    b = _Function(used, "internal void @load", "ptr ptr i64")
    program, current, number = b.params
    counts = (
        b.load_word("i64", program, x) for x in (Program.KERNEL_COUNT, Program.CONSTANT_COUNT)
    )
    words = b.binary("add", b.binary("add", *counts), i64(State.HANDLES))
    state = b.call("ptr", "@calloc", words, i64(8))
    with b.when(b.is_zero(state)):
        b.fail(i32(Status.OUT_OF_MEMORY))
    with b.if_well():
        b.store_word(current, state, State.CONTEXT)
        b.store_word(number, state, State.CONTEXT_ID)
        module, stream = b.word(state, State.MODULE), b.get(Context.STREAM)
        cubin, ptx = (b.load_word("ptr", program, x) for x in (Program.CUBIN, Program.PTX))
        with b.when(b.is_set(b.attempt("cuModuleLoadData", module, cubin))):  # for another GPU
            b.driver("cuModuleLoadData", module, ptx)
        with b.items(program, Program.KERNELS) as (name, size, position):
            kernel = b.fetch("ptr", "cuModuleGetFunction", b.load("ptr", module), name)
            b.do(f"store {kernel}, {b.word(state, position)}")
            with b.when(b.is_set(size)):
                most = b.convert("trunc", size, "i32")
                b.driver("cuFuncSetAttribute", kernel, i32(_DYNAMIC_SHARED_BYTES), most)
        with b.items(program, Program.CONSTANTS) as (data, size, position), b.when(b.is_set(size)):
            memory = b.fetch("ptr", "cuMemAlloc_v2", size)
            b.do(f"store {memory}, {b.word(state, position)}")
            b.driver("cuMemcpyHtoDAsync_v2", memory, data, size, stream)
            b.driver("cuStreamSynchronize", stream)  # since later calls may use any stream
        with b.when(b.is_set(b.get(Context.STATUS))):
            b.call("void", "@free_state", b.context, program, state)
        with b.if_well():
            b.store_word(b.load_word("ptr", program, Program.STATES), state, State.NEXT)
            b.store_word(state, program, Program.STATES)
            b.store_word(state, b.context, Context.STATE)
    return b.done()


def _free_state(used: dict[str, None]) -> _Function:
    b = _Function(used, "internal void @free_state", "ptr ptr")
    program, state = b.params
    with (
        b.items(program, Program.CONSTANTS) as (_, _, position),
        b.when(b.is_set(memory := b.load("ptr", b.word(state, position)))),
    ):
        b.give_back("cuMemFree_v2", memory)
    with b.when(b.is_set(module := b.load_word("ptr", state, State.MODULE))):
        b.give_back("cuModuleUnload", module)
    b.call("void", "@free", state)
    return b.done()


def _unload(used: dict[str, None]) -> _Function:
    """A context that has gone, or been reset, took its share of a program with it."""
    b = _Function(used, "hidden void @loopwright_cuda_unload", "ptr", owns=True)
    (program,) = b.params
    with b.chain(b.load_word("ptr", program, Program.STATES)) as state:
        b.store_word(i32(0), b.context, Context.STATUS)
        owner = b.load_word("ptr", state, State.CONTEXT)
        number = b.fetch("i64", "cuCtxGetId", before=(owner,))
        with b.when(b.compare("icmp ne", number, b.load_word("i64", state, State.CONTEXT_ID))):
            b.fail(i32(Status.NO_DRIVER))
        b.driver("cuCtxPushCurrent_v2", owner)
        with b.when(b.is_set(b.get(Context.STATUS))):
            b.call("void", "@free", state)
        with b.if_well():
            b.driver("cuCtxSynchronize")
            b.call("void", "@free_state", b.context, program, state)
            b.give_back("cuCtxPopCurrent_v2", b.alloca("ptr"))
    b.store_word(NULL, program, Program.STATES)
    return b.done()


def _acquire(used: dict[str, None]) -> _Function:
    b = _Function(used, "internal ptr @acquire", "i64")
    memory = b.zeros("ptr")
    with b.if_well():
        state = b.get(Context.STATE)
        with b.locked(), b.when(b.is_zero(b.load_word("i64", state, State.HAS_POOL))):
            pool = b.fetch("ptr", "cuDeviceGetMemPool", b.fetch("i32", "cuCtxGetDevice"))
            threshold = (pool, i32(_RELEASE_THRESHOLD), kept := b.zeros("i64"))
            b.driver("cuMemPoolGetAttribute", *threshold)
            b.store_word(
                b.call("i64", "@llvm.umax", b.load("i64", kept), i64(_KEPT_BYTES)), kept, 0
            )
            b.driver("cuMemPoolSetAttribute", *threshold)
            b.store_word(i64(1), state, State.HAS_POOL)
        size = b.call("i64", "@llvm.umax", b.params[0], i64(1))
        b.driver("cuMemAllocAsync", memory, size, b.get(Context.STREAM))
    return b.done(b.select(b.is_zero(b.get(Context.STATUS)), b.load("ptr", memory), NULL))


def _release(used: dict[str, None]) -> _Function:
    b = _Function(used, "internal void @release", "ptr")
    with b.when(b.is_set(b.params[0])):
        b.give_back("cuMemFreeAsync", b.params[0], b.get(Context.STREAM))
    return b.done()


def _align(used: dict[str, None]) -> _Function:
    """An argument as it is, or else an aligned stand-in for it."""
    b = _Function(used, "hidden ptr @loopwright_cuda_align", "ptr i64 i64 i1")
    given, size, alignment, is_output = b.params
    b.return_if(b.is_zero(b.binary("urem", b.convert("ptrtoint", given, "i64"), alignment)), given)
    copy = b.call("ptr", "@acquire", b.context, size)
    with b.when(b.is_zero(is_output)):
        b.driver("cuMemcpyDtoDAsync_v2", copy, given, size, b.get(Context.STREAM))
    return b.done(copy)


def _restore(used: dict[str, None]) -> _Function:
    b = _Function(used, "hidden void @loopwright_cuda_restore", "ptr ptr i64 i1")
    given, copy, size, is_output = b.params
    with b.when(b.compare("icmp ne", given, copy)):
        with b.when(is_output):
            b.driver("cuMemcpyDtoDAsync_v2", given, copy, size, b.get(Context.STREAM))
        b.call("void", "@release", b.context, copy)
    return b.done()


def _clear_flag(used: dict[str, None]) -> _Function:
    b = _Function(used, "hidden void @loopwright_cuda_clear_flag", "")
    b.store_word(flag := b.call("ptr", "@acquire", b.context, i64(4)), b.context, Context.FLAG)
    b.driver("cuMemsetD32Async", flag, i32(0), i64(1), b.get(Context.STREAM))
    return b.done()


def _launch(used: dict[str, None]) -> _Function:
    b = _Function(used, "hidden i32 @loopwright_cuda_launch", "i64 i64 i64 i64 i32 i32 i32 i32 ptr")
    position, *grid, x, y, z, shared, params = b.params
    for extent in grid:
        b.return_if(b.is_zero(extent, "sle"), i32(Status.OK))
    for extent, direction in zip(grid, "xyz", strict=True):
        is_too_long = b.compare("icmp sgt", extent, i64(MAX_EXTENTS[f"blockIdx.{direction}"]))
        b.return_if(is_too_long, i32(Status.TOO_MANY_BLOCKS))
    kernel = b.load("ptr", b.word(b.word(b.get(Context.STATE), State.HANDLES), position))
    blocks = [b.convert("trunc", extent, "i32") for extent in grid]
    b.driver(
        "cuLaunchKernel", kernel, *blocks, x, y, z, shared, b.get(Context.STREAM), params, NULL
    )
    return b.done(b.get(Context.STATUS))


def _wait(used: dict[str, None]) -> _Function:
    b = _Function(used, f"hidden void {WAIT}", "")
    b.driver("cuStreamSynchronize", b.get(Context.STREAM))
    return b.done()


def _end(used: dict[str, None]) -> _Function:
    """The status of the call. If it checks indices, that has to wait for its kernels."""
    b = _Function(used, "hidden i32 @loopwright_cuda_end", "i32")
    b.fail(b.params[0])
    with b.when(b.is_set(flag := b.get(Context.FLAG))):
        failed, stream = b.zeros("i32"), b.get(Context.STREAM)
        b.driver("cuMemcpyDtoHAsync_v2", failed, flag, i64(4), stream)
        b.driver("cuStreamSynchronize", stream)
        with b.when(b.is_set(b.load("i32", failed))):
            b.fail(i32(Status.INDEX_OUT_OF_RANGE))
        b.call("void", "@release", b.context, flag)
    return b.done(b.get(Context.STATUS))
