import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.cuda.support import BX, BY, TX, TY, TZ, assert_multiplies, run
from tests.support import integers, matmul
from tutorials.gpu import on_tensor_cores, stage_tiles


def straight_from_memory(C, intrinsic, tile=(16, 16, 16)):
    s = te.create_schedule(C.op)
    rows, columns, i, j = s[C].tile(*C.op.axis, *tile[:2])
    steps, k = s[C].split(C.op.reduce_axis[0], tile[2])
    s[C].reorder(steps, k, j, i)  # the intrinsic's loops may come in any order
    s[C].bind(rows, BY)
    s[C].bind(columns, BX)
    s[C].tensorize(k, intrinsic)
    return s


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("float16", (16, 16, 16)), ("bfloat16", (32, 8, 16)), ("float16", (8, 32, 16))],
)
def test_each_shape_multiplies(dtype, shape):
    A = te.placeholder((64, 32), dtype, name="A")
    B = te.placeholder((32, 32), dtype, name="B")
    k = te.reduce_axis((0, 32), name="k")
    C = te.compute((64, 32), lambda i, j: te.sum(B[j, k] * A[i, k], axis=k).astype("float32") + 1)
    s = straight_from_memory(C, te.wmma(dtype, shape), shape)
    assert "mma.sync" in lw.build(s, [A, B, C], "cuda").get_source("ptx")
    a, b = integers(64, 32), integers(32, 32, seed=1)
    np.testing.assert_array_equal(run(s, [A, B, C], a, b), a @ b.T + 1)


@pytest.mark.sanitized
def test_packed_tiles_take_any_size_and_the_script_replays():
    s, args = on_tensor_cores(70)
    names = {"te": te}
    exec(s.script(args), names)
    assert_multiplies(names["schedule"](*args), *args)


def test_a_warp_may_keep_several_tiles():
    A, B, C = matmul(70, 70, 70, "float16")
    s = te.create_schedule(C.op)
    rows, columns, tile, steps = stage_tiles(s, A, B, C, 32, {TX: 32, TY: 2, TZ: 2})
    z, y, rows, columns = s[C].tile(rows, columns, 32, 32)
    down, across, i, j = s[C].tile(rows, columns, 16, 16)
    step, k = s[C].split(steps, 16)
    s[C].reorder(z, y, tile, step, down, across, i, j, k)
    s[C].bind(z, TZ)
    s[C].bind(y, TY)
    s[C].unroll(across)
    s[C].tensorize(i, te.wmma("float16"))
    assert_multiplies(s, A, B, C)


def test_the_loops_mean_the_same_in_the_interpreter():
    args = matmul(16, 32, 16, "float16")
    assert lw.check(straight_from_memory(args[2], te.wmma()), args, target="cuda").is_interpreted


def product(term, reducer=te.sum, sizes=(32, 32, 32), dtype="float16", pitch=None):
    A = te.placeholder((sizes[0], pitch or sizes[1]), dtype, name="A")
    B = te.placeholder(sizes[1:], dtype, name="B")
    k = te.reduce_axis((0, sizes[1]), name="k")
    return (
        A,
        B,
        te.compute(sizes[::2], lambda i, j: reducer(term(A[i, k], B[k, j]), axis=k), name="C"),
    )


@pytest.mark.parametrize(
    ("args", "tile", "message"),
    [
        (
            product(lambda a, b: a + b),
            16,
            r"It does C\[i, j\] = sum\(float32\(A\[i, k\]\) \* float32",
        ),
        (product(lambda a, b: a * a), 16, "do not do what the intrinsic does"),
        (product(lambda a, b: a * b, te.max), 16, "They do max"),
        (product(lambda a, b: a * b, dtype="float32"), 16, "do not do what"),
        (product(lambda a, b: a * b, dtype="bfloat16"), 16, "do not do what"),
        (product(lambda a, b: a * b), 8, "with i < 16(.|\n)*with k.inner < 8"),
        (product(lambda a, b: a * b, sizes=(32, 40, 32)), 16, "would have to test(.|\n)*s.pack"),
        (product(lambda a, b: a * b, sizes=(40, 32, 32)), 16, "s.pack"),
    ],
)
def test_loops_that_are_not_the_intrinsic_are_refused(args, tile, message):
    with pytest.raises(lw.ScheduleError, match=message):
        lw.build(straight_from_memory(args[2], te.wmma(), [tile] * 3), args, "cuda")


def test_the_warp_cannot_also_be_a_loop():
    args = matmul(32, 32, 32, "float16")
    s = straight_from_memory(args[2], te.wmma())
    s[args[2]].bind(s[args[2]].loops[1], TX)
    with pytest.raises(lw.ScheduleError, match=r"threadIdx.x is used inside a loop that is bound"):
        lw.build(s, args, "cuda")


def test_bfloat16_needs_sm_80():
    args = matmul(32, 32, 32, "bfloat16")
    with pytest.raises(lw.ScheduleError, match="needs sm_80 or later, not sm_75"):
        lw.build(straight_from_memory(args[2], te.wmma("bfloat16")), args, "cuda -arch=sm_75")
