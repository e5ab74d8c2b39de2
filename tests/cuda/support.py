import os
import random

import numpy as np

import loopwright as lw
from loopwright import te
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.search.space import RuleSpace
from tests.support import integers, poisoned

BX, BY, BZ = (te.thread_axis(f"blockIdx.{x}") for x in "xyz")
TX, TY, TZ = (te.thread_axis(f"threadIdx.{x}") for x in "xyz")
VTHREAD = te.thread_axis("vthread")


def call(kernel, args, *inputs, shapes=None):
    """Calls `kernel` on arrays on the GPU, and returns what it wrote."""
    outputs = args[len(inputs) :]
    shapes = shapes or [tensor.shape for tensor in outputs]
    given = [
        lw.nd.array(np.asarray(value, arg.dtype), lw.cuda())
        if isinstance(arg, te.Tensor)
        else value
        for arg, value in zip(args, inputs, strict=False)
    ]
    pairs = zip(shapes, outputs, strict=True)
    written = [lw.nd.array(poisoned(shape, x.dtype), lw.cuda()) for shape, x in pairs]
    kernel(*given, *written)
    results = [array.numpy() for array in written]
    return results[0] if len(results) == 1 else results


def run(schedule, args, *inputs, shapes=None, passes=None):
    return call(lw.build(schedule, args, "cuda", passes=passes), args, *inputs, shapes=shapes)


def automatically(args, *inputs, shapes=None):
    return call(lw.compile(args, "cuda"), args, *inputs, shapes=shapes)


def offered(args, target="cuda", count=3, plan="Plan"):
    """Builds the rules' first pick, and then others at random. A GPU has the time for many more."""
    space, rng = RuleSpace(te.Program(args), Machine.of(target)), random.Random(0)
    picks = space.picks(rng)
    first = next((x for x in picks if plan in repr(x.identity)), picks[0])
    found = {first.identity: first}
    count *= 1 if "STAND_IN_FOLDER" in os.environ else 4
    for _ in range(10 * count):
        knobs = space.knobs(first.choice)[1:]
        choice = (first.choice[0], *(tuple(map(rng.randrange, own)) for own in knobs))
        other = space.candidate(choice)
        if (
            len(found) < count
            and other.estimate < 4 * first.estimate
            and plan in repr(other.identity)
        ):
            found.setdefault(other.identity, other)
    return [lw.build(space.schedule(x), args, target) for x in found.values()]


def source(schedule, args):
    return lw.build(schedule, args, "cuda").get_source("cu")


def spread(stage, threads=64):
    """One thread for each element."""
    block, thread = stage.split(stage.fuse(*stage.op.axis), threads)
    stage.bind(block, BX)
    stage.bind(thread, TX)
    return block, thread


def plain(*outputs):
    """Every stage as a kernel of its own."""
    s = te.create_schedule(outputs)
    for stage in s.stages:
        if isinstance(stage.op, lw.ir.tensor.Compute):
            spread(stage)
    return s


def fetch_together(stage, threads, lanes=1):
    """`threads` lists (tag, extent), the outermost first."""
    rest, lane = stage.split(stage.fuse(*stage.op.axis), lanes)
    stage.vectorize(lane)
    for tag, extent in reversed(threads):
        rest, thread = stage.split(rest, extent)
        stage.bind(thread, tag)


def assert_multiplies(schedule, A, B, C, passes=None):
    a, b = integers(*A.shape, dtype=A.dtype), integers(*B.shape, dtype=B.dtype, seed=1)
    wanted = (a.astype("f4") @ b.astype("f4")).astype(C.dtype)
    np.testing.assert_array_equal(run(schedule, [A, B, C], a, b, passes=passes), wanted)


def classic_matmul(A, B, C, doubled=False):
    """Tiles of 32 x 32 with virtual threads, staged through shared and local memory."""
    s = te.create_schedule(C.op)
    shared = [s.cache_read(x, "shared", [C]) for x in (A, B)]
    local = [s.cache_read(x, "local", [C]) for x in shared]
    Sums = s.cache_write(C, "local")
    levels = []
    for axis, block, thread in zip(C.op.axis, (BY, BX), (TY, TX), strict=True):
        outer, inner = s[C].split(axis, 32)
        virtual, inner = s[C].split(inner, nparts=2)
        own, inner = s[C].split(inner, nparts=4)
        for loop, tag in ((outer, block), (virtual, VTHREAD), (own, thread)):
            s[C].bind(loop, tag)
        levels.append((outer, virtual, own, inner))
    s[C].reorder(*(loop for level in zip(*levels, strict=True) for loop in level))
    s[Sums].compute_at(s[C], levels[1][2])
    tile, step = s[Sums].split(s[Sums].op.reduce_axis[0], 8)
    s[Sums].reorder(tile, step, *s[Sums].op.axis)
    for staged, held in zip(shared, local, strict=True):
        s[staged].compute_at(s[Sums], tile)
        s[held].compute_at(s[Sums], step)
        fetch_together(s[staged], [(TY, 4), (TX, 4)], lanes=4)
        if doubled:
            s[staged].double_buffer()
    return s
