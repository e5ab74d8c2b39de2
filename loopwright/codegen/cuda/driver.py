"""Generates the LLVM IR through which a GPU function finds and calls the CUDA driver.

A call runs in the thread's current CUDA context, or else in GPU 0's primary context. The first call
in a CUDA context loads the kernels and constants, and keeps their handles in a `State`. Workspaces
are allocated in stream order, from the device's default memory pool. `launching.py` runs kernels.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from loopwright import libcuda
from loopwright.codegen.cuda import launching
from loopwright.codegen.cuda.calling import Definitions, Function
from loopwright.codegen.cuda.launching import each_replay, submit_all
from loopwright.codegen.cuda.records import CONTEXT_TYPE, NEXT, Context, Program, State, Workspace
from loopwright.codegen.llvm.builder import Value, i32, i64, string
from loopwright.codegen.llvm.context import NULL
from loopwright.runtime.signature import Status

WAIT, MAP_WORDS = "@loopwright_cuda_wait", 16
_LIBC = """
@lock = internal global [8 x i64] zeroinitializer
@is_ready = internal global i64 0
declare ptr @dlopen(ptr, i32)
declare ptr @dlsym(ptr, ptr)
declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @memcmp(ptr, ptr, i64)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
"""
_DEFINITIONS = Definitions(launching.DEFINITIONS)

# From cuda.h.
_DYNAMIC_SHARED_BYTES = 8
_RELEASE_THRESHOLD = 4
_CAPTURE_UNSUPPORTED = 900
_PROMOTE_128_BYTES = 2

_OLDEST_DRIVER = 13000
_KEPT_BYTES = 256 << 20  # by default, the pool frees all its memory at each synchronization


@cache
def runtime_source() -> str:
    """Returns the runtime as one LLVM module."""
    used: dict[str, None] = {}
    functions = []
    for head, types, takes_context, body in _DEFINITIONS:
        params = [Value(x, f"%p{n}") for n, x in enumerate(types)]
        b = Function(head, params, takes_context, used)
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


@contextmanager
def _each_item(b: Function, program: Value, listed: Program) -> Iterator[tuple[Value, ...]]:
    """Emits a loop over the kernels or the constants of `program`, as `listed` says.

    Yields the item's name or data, its size in bytes, and the position of its handle in a `State`.
    """
    kernels = b.load_word("i64", program, Program.KERNEL_COUNT)
    skipped = i64(0) if listed is Program.KERNELS else kernels
    with b.loop(i64(0), b.load_word("i64", program, listed - 1)) as loop:
        item = b.offset(b.load_word("ptr", program, listed), "[2 x i64]", loop.counter)
        position = b.binary("add", b.binary("add", loop.counter, skipped), i64(State.HANDLES))
        yield b.load_word("ptr", item, 0), b.load_word("i64", item, 1), position


@_DEFINITIONS.add("hidden void @loopwright_cuda_begin", "ptr")
def _begin(b: Function, stream: Value) -> None:
    """Fills in a context for a call on a stream."""
    b.do(f"store {CONTEXT_TYPE} zeroinitializer, {b.context}")
    b.set(Context.ACQUIRE, Value("ptr", "@acquire"))
    b.set(Context.RELEASE, Value("ptr", "@release"))
    b.set(Context.STREAM, stream)
    b.call("void", "@find_driver", b.context)
    with b.if_zero(b.fetch("ptr", "cuCtxGetCurrent")):
        b.driver("cuCtxSetCurrent", b.fetch("ptr", "cuDevicePrimaryCtxRetain", i32(0)))
    b.set(Context.CUDA_CONTEXT, current := b.fetch("ptr", "cuCtxGetCurrent"))
    b.set(Context.CUDA_CONTEXT_ID, b.fetch("i64", "cuCtxGetId", before=(current,)))
    b.set(Context.CAPTURE, b.fetch("i32", "cuStreamIsCapturing", before=(stream,)))


@_DEFINITIONS.add("hidden void @loopwright_cuda_enter", "ptr")
def _enter(b: Function, program: Value) -> None:
    """Makes the state of a program the current one, and loads the program if need be."""
    b.set(Context.STATE, NULL)
    with b.if_ok(), b.locked():
        with b.each(b.load_word("ptr", program, Program.STATES)) as state:
            number = b.load_word("i64", state, State.CONTEXT_ID)
            with b.when(b.compare("icmp eq", number, b.get(Context.CUDA_CONTEXT_ID))):
                b.set(Context.STATE, state)
        with b.if_zero(b.get(Context.STATE)):
            b.call("void", "@load", b.context, program)
    with b.if_zero(b.get(Context.OWNER)):
        b.set(Context.OWNER, b.get(Context.STATE))


@_DEFINITIONS.add("internal void @load", "ptr")
def _load(b: Function, program: Value) -> None:
    """Loads a program into the current CUDA context, and adds the new state to its list."""
    kernels = b.load_word("i64", program, Program.KERNEL_COUNT)
    constants = b.load_word("i64", program, Program.CONSTANT_COUNT)
    state = b.new_record(b.binary("add", b.binary("add", kernels, constants), i64(State.HANDLES)))
    with b.if_ok():
        b.store_word(b.get(Context.CUDA_CONTEXT), state, State.CONTEXT)
        b.store_word(b.get(Context.CUDA_CONTEXT_ID), state, State.CONTEXT_ID)
        with b.if_set(constants):  # copying them would wait, which ruins the caller's capture
            b.fail_if(b.is_set(b.get(Context.CAPTURE)), Status.DRIVER_ERROR + _CAPTURE_UNSUPPORTED)
        module, stream = b.word(state, State.MODULE), b.get(Context.STREAM)
        cubin, ptx = (b.load_word("ptr", program, x) for x in (Program.CUBIN, Program.PTX))
        with b.if_ok(), b.if_set(b.attempt("cuModuleLoadData", module, cubin)):  # not this GPU's
            b.driver("cuModuleLoadData", module, ptx)
        with _each_item(b, program, Program.KERNELS) as (name, size, position):
            kernel = b.fetch("ptr", "cuModuleGetFunction", b.load("ptr", module), name)
            b.store_word(kernel, state, position)
            with b.if_set(size):
                most = b.convert("trunc", size, "i32")
                b.driver("cuFuncSetAttribute", kernel, i32(_DYNAMIC_SHARED_BYTES), most)
        with _each_item(b, program, Program.CONSTANTS) as (data, size, position), b.if_set(size):
            memory = b.fetch("ptr", "cuMemAlloc_v2", size)
            b.store_word(memory, state, position)
            b.driver("cuMemcpyHtoDAsync_v2", memory, data, size, stream)
            b.driver("cuStreamSynchronize", stream)  # since later calls may use any stream
        with b.if_set(b.get(Context.STATUS)):
            b.call("void", "@free_state", b.context, program, state)
        with b.if_ok():
            b.store_word(b.load_word("ptr", program, Program.STATES), state, NEXT)
            b.store_word(state, program, Program.STATES)
            b.set(Context.STATE, state)


@_DEFINITIONS.add("internal ptr @allocate", "i64")
def _allocate(b: Function, size: Value) -> Value:
    """Returns new memory, which no listed launch uses. It is freed when the call ends."""
    b.return_if(b.is_set(b.get(Context.STATUS)), NULL)
    state = b.get(Context.OWNER)
    with b.if_zero(b.get(Context.CAPTURE)), b.locked():
        has_pool = b.load_word("i64", state, State.HAS_POOL)
        with b.if_zero(has_pool):
            pool = b.fetch("ptr", "cuDeviceGetMemPool", b.fetch("i32", "cuCtxGetDevice"))
            threshold = (pool, i32(_RELEASE_THRESHOLD), kept := b.zeros("i64"))
            b.driver("cuMemPoolGetAttribute", *threshold)
            raised = b.call("i64", "@llvm.umax", b.load("i64", kept), i64(_KEPT_BYTES))
            b.store_word(raised, kept, 0)
            b.driver("cuMemPoolSetAttribute", *threshold)
            b.store_word(i64(1), state, State.HAS_POOL)
    workspace = b.new_record(i64(max(Workspace) + 1))
    b.return_if(b.is_zero(workspace), NULL)
    b.store_word(b.get(Context.WORKSPACES), workspace, NEXT)
    b.set(Context.WORKSPACES, workspace)
    nonzero = b.call("i64", "@llvm.umax", size, i64(1))
    memory = b.fetch("ptr", "cuMemAllocAsync", nonzero, b.get(Context.STREAM))
    b.return_if(b.is_set(b.get(Context.STATUS)), NULL)
    b.store_word(memory, workspace, Workspace.ADDRESS)
    b.store_word(size, workspace, Workspace.BYTES)
    b.store_word(i64(1), workspace, Workspace.IS_TAKEN)
    return memory


@_DEFINITIONS.add("internal ptr @acquire", "i64")
def _acquire(b: Function, size: Value) -> Value:
    """Returns memory for later launches. Kernels run in turn, so it may be an earlier one's."""
    b.return_if(b.is_set(b.get(Context.STATUS)), NULL)
    with b.each(b.get(Context.WORKSPACES)) as workspace:
        fits = b.compare("icmp uge", b.load_word("i64", workspace, Workspace.BYTES), size)
        is_free = b.is_zero(b.load_word("i64", workspace, Workspace.IS_TAKEN))
        with b.when(is_found := b.binary("and", fits, is_free)):
            b.store_word(i64(1), workspace, Workspace.IS_TAKEN)
        b.return_if(is_found, b.load_word("ptr", workspace, Workspace.ADDRESS))
    return b.call("ptr", "@allocate", b.context, size)


@_DEFINITIONS.add("internal void @release", "ptr")
def _release(b: Function, memory: Value) -> None:
    with b.each(b.get(Context.WORKSPACES)) as workspace:
        address = b.load_word("ptr", workspace, Workspace.ADDRESS)
        with b.when(b.compare("icmp eq", address, memory)):
            b.store_word(i64(0), workspace, Workspace.IS_TAKEN)


@_DEFINITIONS.add("hidden ptr @loopwright_cuda_align", "ptr i64 i64")
def _align(b: Function, given: Value, size: Value, alignment: Value) -> Value:
    """Returns an argument's pointer if it is aligned, and otherwise that of an aligned copy.

    An output is copied too, as the kernel may update it in place.
    """
    b.return_if(b.is_zero(b.binary("urem", b.convert("ptrtoint", given, "i64"), alignment)), given)
    copy = b.call("ptr", "@acquire", b.context, size)
    submit_all(b)
    b.driver("cuMemcpyDtoDAsync_v2", copy, given, size, b.get(Context.STREAM))
    return copy


@_DEFINITIONS.add("hidden void @loopwright_cuda_restore", "ptr ptr i64 i1")
def _restore(b: Function, given: Value, copy: Value, size: Value, is_output: Value) -> None:
    """Undoes `_align`: copies an output back, and releases the copy."""
    with b.when(b.compare("icmp ne", given, copy)):
        with b.when(is_output):
            submit_all(b)
            b.driver("cuMemcpyDtoDAsync_v2", given, copy, size, b.get(Context.STREAM))
        b.call("void", "@release", b.context, copy)


@_DEFINITIONS.add("hidden void @loopwright_cuda_describe", "ptr i32 i32 ptr ptr ptr ptr ptr i32")
def _describe(b: Function, place: Value, *layout: Value) -> None:
    """Writes a tensor map. Its boxes are swizzled, not interleaved, and padded with zeros."""
    aligned = b.alloca(words := f"[{MAP_WORDS} x i64]", 8 * MAP_WORDS)
    b.do(f"store {words} zeroinitializer, {aligned}")
    *shapes, swizzle = layout
    options = i32(0), swizzle, i32(_PROMOTE_128_BYTES), i32(0)
    b.driver("cuTensorMapEncodeTiled", aligned, *shapes, *options)
    b.do(f"store {b.load(words, aligned)}, {place}")


@_DEFINITIONS.add("hidden void @loopwright_cuda_need_flag")
def _need_flag(b: Function) -> None:
    """Gives the call its flag. A call that is being captured cannot wait to read one.

    There the flag stays null, so a kernel that tries to set it faults, and the error is not lost.
    """
    with b.if_zero(b.get(Context.FLAG)), b.if_zero(b.get(Context.CAPTURE)):
        b.set(Context.FLAG, flag := b.call("ptr", "@allocate", b.context, i64(4)))
        b.driver("cuMemsetD32Async", flag, i32(0), i64(1), b.get(Context.STREAM))


@_DEFINITIONS.add("hidden i32 @loopwright_cuda_end", "i32")
def _end(b: Function, status: Value) -> Value:
    """Ends a call and returns its status. It waits only for the kernels that check indices."""
    b.fail(status)
    stream = b.get(Context.STREAM)
    with b.if_set(flag := b.get(Context.FLAG)):
        b.call("void", "@submit", b.context, b.get(Context.CHECKING))
        b.driver("cuMemcpyDtoHAsync_v2", failed := b.zeros("i32"), flag, i64(4), stream)
        b.driver("cuStreamSynchronize", stream)
        b.fail_if(b.is_set(b.load("i32", failed)), Status.INDEX_OUT_OF_RANGE)
    submit_all(b)
    with b.each(b.get(Context.WORKSPACES)) as workspace:
        with b.if_set(memory := b.load_word("ptr", workspace, Workspace.ADDRESS)):
            b.always_call("cuMemFreeAsync", memory, stream)
        b.call("void", "@free", workspace)
    return b.get(Context.STATUS)


@_DEFINITIONS.add(f"hidden void {WAIT}")
def _wait(b: Function) -> None:
    submit_all(b)
    b.driver("cuStreamSynchronize", b.get(Context.STREAM))


@_DEFINITIONS.add("hidden void @loopwright_cuda_unload", "ptr", takes_context=False)
def _unload(b: Function, program: Value) -> None:
    """Frees what a program loaded into each CUDA context, skipping contexts that are gone."""
    with b.each(b.load_word("ptr", program, Program.STATES)) as state:
        b.set(Context.STATUS, i32(0))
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


@_DEFINITIONS.add("internal void @free_state", "ptr ptr")
def _free_state(b: Function, program: Value, state: Value) -> None:
    with each_replay(b, state) as replay:
        b.call("void", "@forget_replay", b.context, replay)
    with _each_item(b, program, Program.CONSTANTS) as (_, _, position):
        memory = b.load_word("ptr", state, position)
        with b.if_set(memory):
            b.always_call("cuMemFree_v2", memory)
    with b.if_set(module := b.load_word("ptr", state, State.MODULE)):
        b.always_call("cuModuleUnload", module)
    b.call("void", "@free", state)


@_DEFINITIONS.add("internal void @find_driver")  # last, when all the calls of the driver are known
def _find_driver(b: Function) -> None:
    is_ready = Value("ptr", "@is_ready")
    b.used.update(cuInit=None, cuDriverGetVersion=None)
    with b.locked(), b.if_zero(b.load("i64", is_ready)):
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
