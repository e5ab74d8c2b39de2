"""What no GPU could run is refused, with the numbers."""

import pytest

import loopwright as lw
from loopwright import te
from tests.cuda.support import BX, BY, TX, TY, TZ, VTHREAD, fetch_together, spread
from tests.support import chain, matmul


def bound(*shape_and_tags):
    shape, tags = zip(*shape_and_tags, strict=True)
    A, B, C = chain(*shape)
    s = te.create_schedule(C.op)
    s[B].compute_inline()
    for axis, tag in zip(C.op.axis, tags, strict=True):
        s[C].bind(axis, tag)
    return s, [A, C]


def staged(size, scope, tag=None):
    A, B, _ = chain(size)
    C = te.compute((size,), lambda i: B[size - 1 - i], name="C")
    s = te.create_schedule(C.op)
    s[C].bind(block := s[C].fuse(), BX)
    s[B].compute_at(s[C], block)
    s[B].set_scope(scope)
    if tag is not None:
        s[B].bind(B.op.axis[0], tag)
    return s, [A, C]


def unbound():
    A, _, C = chain(30)
    spread((s := te.create_schedule(C.op))[C])
    return s, [A, C]


def shared_from_private():
    A, B, C = chain(64)
    s = te.create_schedule(C.op)
    Tile = s.cache_read(B, "shared", [C])
    thread = spread(s[C])[1]
    for stage in (s[B], s[Tile]):
        stage.compute_at(s[C], thread)
    return s, [A, C]


def shared_in_a_ragged_loop():
    Ends, X = te.placeholder((32,), "int32", name="Ends"), te.placeholder((64,), name="X")

    def element(i):
        k = te.reduce_axis((0, Ends[i]), name="k")
        return te.sum(X[k % 64], axis=k)

    C = te.compute((32,), element, name="C")
    s = te.create_schedule(C.op)
    Tile = s.cache_read(X, "shared", [C])
    s[C].bind(C.op.axis[0], TX)
    s[Tile].compute_at(s[C], s[C].split(s[C].op.reduce_axis[0], 8)[0])
    fetch_together(s[Tile], [(TX, 32)])
    return s, [Ends, X, C]


def dropping_stores():
    s, args = bound((8, TX))
    s[args[1]].set_store_predicate(TX.var == 0)
    return s, args


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: bound((64, TX), (32, TY)),
            "64 x 32 x 1 = 2,048 threads in a block, and the limit is 1,024",
        ),
        (lambda: bound((2000, TX)), "2,000 iterations, and the limit of threadIdx.x is 1,024"),
        (lambda: bound((65, TZ)), "65 iterations, and the limit of threadIdx.z is 64"),
        (lambda: bound((70_000, BY)), "70,000 iterations, and the limit of blockIdx.y is 65,535"),
        (lambda: bound((te.var("n"), TX)), "`n`, is not known until the kernel is called"),
        (lambda: bound((4, TX), (4, TX)), "i0 is bound to threadIdx.x already"),
        (lambda: bound((4, "threadIdx.x")), "expected a te.thread_axis"),
        (lambda: bound((4, te.thread_axis("warp"))), "unknown thread axis 'warp'"),
        (
            lambda: staged(50_000, "shared"),
            "200,000 bytes of shared memory in a block, and the limit of sm_80 is 166,912",
        ),
        (lambda: staged(200_000, "local"), "800,000 bytes of local memory in a thread"),
        (lambda: staged(te.var("n"), "shared"), "B would need `n` elements"),
        (lambda: staged(8, "local", TX), "B is private to each thread(.|\n)*shared"),
        (lambda: staged(8, "shared", BY), "cannot bind i0 to blockIdx.y"),
        (unbound, "B is not bound(.|\n)*i0 of 30"),
        (shared_from_private, "B.shared is shared, so it cannot read B"),
        (shared_in_a_ragged_loop, "may run k.outer a different number of times"),
        (dropping_stores, "would leave some unwritten"),
    ],
)
def test_a_schedule_is_refused(make, message):
    with pytest.raises(lw.ScheduleError, match=message):
        lw.build(*make(), "cuda -arch=sm_80")


def test_the_limit_on_shared_memory_is_the_architectures_own():
    kernel = lw.build(*staged(50_000, "shared"), "cuda -arch=sm_90")
    assert "200000 bytes of dynamic shared memory" in kernel.get_source("cu")


@pytest.mark.parametrize("tag", [BX, VTHREAD])
def test_only_threads_can_share_a_reduction(tag):
    *_, C = matmul(4, 4, 4)
    with pytest.raises(lw.ScheduleError, match=r"would race(.|\n)*rfactor"):
        te.create_schedule(C.op)[C].bind(C.op.reduce_axis[0], tag)


def test_a_bound_loop_cannot_be_split():
    s, (_, C) = bound((8, TX))
    with pytest.raises(lw.ScheduleError, match="Split and fuse first"):
        s[C].split(C.op.axis[0], 2)


def test_a_cpu_does_not_take_a_bound_schedule():
    with pytest.raises(lw.ScheduleError, match='Build it with target="cuda"'):
        lw.build(*bound((8, TX)))


@pytest.mark.parametrize(
    ("text", "message"),
    [("cuda -arch=sm_35", "sm_75, sm_80"), ("cuda -mcpu=x", "The options are: -arch=")],
)
def test_a_bad_target_is_named(text, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        lw.target.Target(text)
