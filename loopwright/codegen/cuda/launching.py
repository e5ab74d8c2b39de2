"""Generates the LLVM IR that launches a call's kernels, as one CUDA graph if it can.

A call runs all its host code every time, and that only lists the launches. A list that has been
seen before is compared with the one in its graph, the nodes that differ are updated, and the graph
is launched. So a graph runs exactly what the call asked for, whatever its addresses and sizes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from loopwright.codegen.cuda.calling import Definitions, Function
from loopwright.codegen.cuda.records import MAX_REPLAYS, NEXT, Context, Launch, Replay, State
from loopwright.codegen.llvm.builder import Value, i32, i64
from loopwright.codegen.llvm.context import NULL, OK
from loopwright.runtime.signature import Status
from loopwright.target.gpus import MAX_EXTENTS

DEFINITIONS = Definitions()

FEWEST_NODES = 2  # a graph costs the host about as much as one launch does
MOST_NODES = 4096  # a scan may have a launch for each step, so a list is cut at this length
_EXTENTS = 7
_KEY = Replay.STREAM, Replay.KERNEL, Replay.COUNT


def submit_all(b: Function) -> None:
    """Gives the driver all the listed launches, so that what it is given next runs after them."""
    b.call("void", "@submit", b.context, b.get(Context.QUEUED))


@contextmanager
def each_replay(b: Function, state: Value) -> Iterator[Value]:
    with b.loop(i64(0), i64(MAX_REPLAYS)) as loop:
        yield b.offset(b.word(state, State.REPLAYS), f"[{len(Replay)} x i64]", loop.counter)


@DEFINITIONS.add("hidden i32 @loopwright_cuda_launch", "i64 i64 i64 i64 i32 i32 i32 i32 ptr i64 i1")
def _launch(b: Function, *arguments: Value) -> Value:
    """Lists a launch of the kernel at `position` in the current state, with `count` values."""
    position, *grid, x, y, z, shared, values, count, checks = arguments
    for extent in grid:
        b.return_if(b.is_zero(extent, "sle"), OK)
    for extent, direction in zip(grid, "xyz", strict=True):
        is_too_long = b.compare("icmp sgt", extent, i64(MAX_EXTENTS[f"blockIdx.{direction}"]))
        b.return_if(is_too_long, i32(Status.TOO_MANY_BLOCKS))
    launch = b.new_record(b.binary("add", b.binary("add", count, count), i64(Launch.VALUES)))
    b.return_if(b.is_zero(launch), b.get(Context.STATUS))
    kernel = b.load_word("ptr", b.word(b.get(Context.STATE), State.HANDLES), position)
    b.store_word(kernel, launch, Launch.KERNEL)
    for n, extent in enumerate([*(b.convert("trunc", g, "i32") for g in grid), x, y, z, shared]):
        b.do(f"store {extent}, {_extent(b, launch, n)}")
    kept = b.word(launch, Launch.VALUES)
    b.store_word(pointers := b.word(kept, count), launch, Launch.POINTERS)
    b.store_word(count, launch, Launch.COUNT)
    with b.loop(i64(0), count) as loop:
        b.store_word(b.load_word("i64", values, loop.counter), kept, loop.counter)
        b.store_word(b.word(kept, loop.counter), pointers, loop.counter)

    before, head = b.get(Context.QUEUED), b.word(b.context, Context.FIRST)
    b.store_word(launch, b.select(b.is_zero(before), head, b.get(Context.LAST)), NEXT)
    b.set(Context.LAST, launch)
    b.set(Context.QUEUED, queued := b.binary("add", before, i64(1)))
    b.set(Context.CHECKING, b.select(checks, queued, b.get(Context.CHECKING)))
    with b.when(b.compare("icmp eq", queued, i64(MOST_NODES))):
        submit_all(b)
    return b.get(Context.STATUS)


def _extent(b: Function, launch: Value, n: int) -> Value:
    return b.offset(b.word(launch, Launch.EXTENTS), "i32", i64(n))


@DEFINITIONS.add("internal void @submit", "i64")
def _submit(b: Function, count: Value) -> None:
    """Takes the first `count` launches off the list, and gives them to the driver."""
    with b.if_set(count):
        first, cursor = b.get(Context.FIRST), b.variable(b.word(b.context, Context.FIRST))
        with b.loop(i64(0), count):
            b.do(f"store {b.load_word('ptr', b.load('ptr', cursor), NEXT)}, {cursor}")
        b.set(Context.FIRST, b.load_word("ptr", last := b.load("ptr", cursor), NEXT))
        b.store_word(NULL, last, NEXT)
        for field in (Context.QUEUED, Context.CHECKING):
            b.set(field, b.call("i64", "@llvm.usub.sat", b.get(field), count))

        rest, is_long = b.variable(first), b.compare("icmp sge", count, i64(FEWEST_NODES))
        lock = b.word(b.get(Context.OWNER), State.LOCK)
        with b.if_ok(), b.when(is_long), b.if_zero(b.get(Context.CAPTURE)), b.locked(lock):
            replay = b.call("ptr", "@find_replay", b.context, first, count)
            with b.if_set(replay):
                b.call("void", "@run_replay", b.context, replay, first)
                b.do(f"store {NULL}, {rest}")
        with b.each(b.load("ptr", rest)) as launch:
            kernel, params = (
                b.load_word("ptr", launch, x) for x in (Launch.KERNEL, Launch.POINTERS)
            )
            extents = (b.load("i32", _extent(b, launch, n)) for n in range(_EXTENTS))
            b.driver("cuLaunchKernel", kernel, *extents, b.get(Context.STREAM), params, NULL)
            b.call("void", "@free", launch)


@DEFINITIONS.add("internal ptr @find_replay", "ptr i64")
def _find_replay(b: Function, first: Value, count: Value) -> Value:
    """Returns the replay for a list. If it has none, it takes the oldest for the next such list.

    The launches of one graph never overlap, so each stream has its own.
    """
    state = b.get(Context.OWNER)
    key = b.load_word("i64", b.context, Context.STREAM), b.load_word("i64", first, Launch.KERNEL)
    wanted = list(zip(_KEY, (*key, count), strict=True))
    now = b.binary("add", b.load_word("i64", state, State.CLOCK), i64(1))
    b.store_word(now, state, State.CLOCK)
    oldest = b.variable(b.word(state, State.REPLAYS))
    with each_replay(b, state) as replay:
        is_found = Value("i1", "true")
        for field, value in wanted:
            is_same = b.compare("icmp eq", b.load_word("i64", replay, field), value)
            is_found = b.binary("and", is_found, is_same)
        with b.when(is_found):
            b.store_word(now, replay, Replay.USED)
        b.return_if(is_found, replay)
        times = (b.load_word("i64", x, Replay.USED) for x in (replay, b.load("ptr", oldest)))
        with b.when(b.compare("icmp ult", *times)):
            b.do(f"store {replay}, {oldest}")
    b.call("void", "@forget_replay", b.context, taken := b.load("ptr", oldest))
    for field, value in (*wanted, (Replay.USED, now)):
        b.store_word(value, taken, field)
    return NULL


@DEFINITIONS.add("internal void @run_replay", "ptr ptr")
def _run_replay(b: Function, replay: Value, first: Value) -> None:
    """Makes the graph of `replay` hold a list, which it then owns, and launches it."""
    held = b.load_word("ptr", replay, Replay.LAUNCHES)
    with b.if_zero(held):
        _instantiate(b, replay, first)
    executable = b.load_word("ptr", replay, Replay.EXECUTABLE)
    cursor = b.variable(first)
    with b.each(held) as old:
        b.do(f"store {b.load_word('ptr', new := b.load('ptr', cursor), NEXT)}, {cursor}")
        b.store_word(node := b.load_word("ptr", old, Launch.NODE), new, Launch.NODE)
        with b.when(b.call("i1", "@differ", old, new)):  # launches that are queued do not change
            params = b.word(new, Launch.KERNEL)
            b.driver("cuGraphExecKernelNodeSetParams_v2", executable, node, params)
        b.call("void", "@free", old)
    b.store_word(first, replay, Replay.LAUNCHES)
    b.driver("cuGraphLaunch", executable, b.get(Context.STREAM))
    with b.if_set(b.get(Context.STATUS)):
        b.call("void", "@forget_replay", b.context, replay)


def _instantiate(b: Function, replay: Value, first: Value) -> None:
    """Makes a graph in which each launch waits for the one before, as it would in a stream."""
    b.store_word(graph := b.fetch("ptr", "cuGraphCreate", i32(0)), replay, Replay.GRAPH)
    before = b.zeros("ptr")
    with b.each(first) as launch:
        waits = b.convert("zext", b.is_set(b.load("ptr", before)), "i64")
        params = b.word(launch, Launch.KERNEL)
        node = b.fetch("ptr", "cuGraphAddKernelNode_v2", graph, before, waits, params)
        b.store_word(node, launch, Launch.NODE)
        b.store_word(node, before, 0)
    executable = b.fetch("ptr", "cuGraphInstantiateWithFlags", graph, i64(0))
    b.store_word(executable, replay, Replay.EXECUTABLE)


@DEFINITIONS.add("internal i1 @differ", "ptr ptr", takes_context=False)
def _differ(b: Function, old: Value, new: Value) -> Value:
    def differ(start: Launch, words: Value) -> Value:
        parts = b.word(old, start), b.word(new, start)
        return b.is_set(b.call("i32", "@memcmp", *parts, b.binary("mul", words, i64(8))))

    b.return_if(differ(Launch.COUNT, i64(Launch.POINTERS - Launch.COUNT)), Value("i1", "true"))
    return differ(Launch.VALUES, b.load_word("i64", new, Launch.COUNT))


@DEFINITIONS.add("internal void @forget_replay", "ptr")
def _forget_replay(b: Function, replay: Value) -> None:
    """Empties a replay. The driver frees a graph that is running once it has finished."""
    with b.if_set(executable := b.load_word("ptr", replay, Replay.EXECUTABLE)):
        b.always_call("cuGraphExecDestroy", executable)
    with b.if_set(graph := b.load_word("ptr", replay, Replay.GRAPH)):
        b.always_call("cuGraphDestroy", graph)
    b.free_all(b.load_word("ptr", replay, Replay.LAUNCHES))
    b.do(f"store [{len(Replay)} x i64] zeroinitializer, {replay}")
