"""The primitives that move stages, and those that add them."""

import itertools

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.support import assert_multiplies, chain, integers, matmul, run


def test_tails_under_compute_at():
    A, B, C = chain(48)
    s = te.create_schedule(C.op)
    s[B].split(B.op.axis[0], 10)
    s[B].compute_at(s[C], s[C].split(C.op.axis[0], 32)[0])
    np.testing.assert_array_equal(run(s, [A, C], np.arange(48)), (np.arange(48) + 1) * 2)


def test_a_region_under_a_fused_loop_is_tight():
    A, B, C = chain(12, 6)
    s = te.create_schedule(C.op)
    s[B].compute_at(s[C], s[C].split(s[C].fuse(*C.op.axis), 12)[0])
    assert "B = allocate(float32[2, 6])" in str(lw.lower(s, [A, C]))
    a = integers(12, 6)
    np.testing.assert_array_equal(run(s, [A, C], a), (a + 1) * 2)


def test_the_consumers_loops_may_change_after_a_producer_is_attached():
    A, B, C = chain(10, 9)
    s = te.create_schedule(C.op)
    i, j = C.op.axis
    s[B].compute_at(s[C], i)
    outer, inner = s[C].split(i, 4)
    s[C].reorder(j, inner, outer)
    a = integers(10, 9)
    np.testing.assert_array_equal(run(s, [A, C], a), (a + 1) * 2)


@pytest.mark.parametrize("place", ["root", "inline", "tile", "row"])
def test_a_padded_stencil_wherever_its_stages_go(place):
    A = te.placeholder((19, 37), name="A")
    Padded = te.compute(
        (21, 39),
        lambda i, j: te.if_then_else(te.all(i >= 1, i < 20, j >= 1, j < 38), A[i - 1, j - 1], 0),
    )
    Rows = te.compute((21, 37), lambda i, j: Padded[i, j] + Padded[i, j + 1] + Padded[i, j + 2])
    Blur = te.compute((19, 37), lambda i, j: Rows[i, j] + Rows[i + 1, j] + Rows[i + 2, j])
    s = te.create_schedule(Blur.op)
    io, jo, ii, ji = s[Blur].tile(*Blur.op.axis, 4, 16)
    s[Blur].parallel(io)
    s[Blur].vectorize(ji)
    for tensor in (Padded, Rows):
        s[tensor].vectorize(tensor.op.axis[1])
        if place == "inline":
            s[tensor].compute_inline()
        elif place != "root":
            s[tensor].compute_at(s[Blur], jo if place == "tile" else ii)
    a = integers(19, 37)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(a, 1), (3, 3))
    np.testing.assert_array_equal(run(s, [A, Blur], a), windows.sum((2, 3)))


def test_the_classic_cached_matmul():
    A, B, C = matmul(37, 22, 45)
    s = te.create_schedule(C.op)
    CC = s.cache_write(C, "global")
    AA = s.cache_read(s.cache_read(A, "shared", [CC]), "local", [CC])
    io, jo, _, ji = s[C].tile(*C.op.axis, 8, 16)
    s[CC].compute_at(s[C], jo)
    ko, ki = s[CC].split(C.op.reduce_axis[0], 4)
    s[CC].reorder(ko, s[CC].op.axis[0], ki, s[CC].op.axis[1])
    s[CC].vectorize(s[CC].op.axis[1])
    s[AA].compute_at(s[CC], ko)
    s[C].vectorize(ji)
    s[C].parallel(io)
    assert_multiplies(lw.build(s, [A, B, C]), A, B, C)


def test_earlier_splits_become_the_layout_of_a_write_cache():
    A, B, C = matmul(10, 5, 7)
    s = te.create_schedule(C.op)
    s[C].tile(*C.op.axis, 4, 3)
    assert s.cache_write(C, "local").shape == (3, 3, 4, 3)
    assert_multiplies(lw.build(s, [A, B, C]), A, B, C)


def test_a_packed_constant_is_packed_at_build_time():
    a, w = integers(5, 9), integers(9, 21)
    A, W, k = te.placeholder((5, 9)), te.constant(w, name="W"), te.reduce_axis((0, 9))
    C = te.compute((5, 21), lambda i, j: te.sum(A[i, k] * W[k, j], axis=k))
    s = te.create_schedule(C.op)
    jo, ji = s[C].split(C.op.axis[1], 8)
    s.pack(W, C, [jo, k, ji])
    assert "W.packed: const(float32[3, 9, 8])" in str(lw.lower(s, [A, C]))
    np.testing.assert_array_equal(run(s, [A, C], a), a @ w)


def test_pack_gives_im2col():
    X, W, r = te.placeholder((23,)), te.placeholder((3,)), te.reduce_axis((0, 3))
    Y = te.compute((11,), lambda i: te.sum(X[2 * i + r] * W[r], axis=r))
    s = te.create_schedule(Y.op)
    assert s.pack(X, Y, [r, Y.op.axis[0]]).shape == (3, 11)
    x, w = integers(23), integers(3)
    np.testing.assert_array_equal(run(s, [X, W, Y], x, w), np.correlate(x, w)[::2])


def test_a_prefetch_past_the_end_is_harmless():
    A, B, C = matmul(9, 33, 17)
    s = te.create_schedule(C.op)
    s[C].prefetch(A, C.op.axis[0], 1000)
    kernel = lw.build(s, [A, B, C])
    assert "llvm.prefetch" in kernel.get_source()
    assert_multiplies(kernel, A, B, C)


def test_a_vector_loop_may_go_inside_a_reduction_whose_range_is_data():
    Starts, X = te.placeholder((4,), "int32"), te.placeholder((9, 21))

    def segment(i, j):
        k = te.reduce_axis((Starts[i], Starts[i + 1]))
        return te.sum(X[k, j], axis=k)

    Sums = te.compute((3, 21), segment)
    s = te.create_schedule(Sums)
    s[Sums].reorder(*Sums.op.reduce_axis, Sums.op.axis[1])
    s[Sums].vectorize(Sums.op.axis[1])
    x = integers(9, 21)
    expected = [x[:4].sum(0), x[4:4].sum(0), x[4:].sum(0)]
    np.testing.assert_array_equal(run(s, [Starts, X, Sums], [0, 4, 4, 9], x), expected)


def test_a_prefetch_leaves_out_a_load_that_data_directs():
    Table, Rows = te.placeholder((5000, 16), name="Table"), te.placeholder((64,), "int32")
    Out = te.compute((64, 16), lambda i, j: Table[Rows[i], j] + Table[i, j])
    s = te.create_schedule(Out)
    s[Out].prefetch(Table, Out.op.axis[0], 2)
    lines = [x.strip() for x in str(lw.lower(s, [Table, Rows, Out])).splitlines()]
    assert lines[1:3] == ["for i in range(64):", "prefetch(Table[i + 2, 0])"]


def test_a_scope_decides_where_a_gpu_keeps_a_stage_and_changes_nothing_on_a_cpu():
    A, B, C = chain(4, 8)
    s = te.create_schedule(C.op)
    s[B].compute_at(s[C], C.op.axis[0])
    s[B].set_scope("shared")
    np.testing.assert_array_equal(run(s, [A, C], integers(4, 8)), 2 * integers(4, 8) + 2)
    s[C].bind(C.op.axis[0], te.thread_axis("blockIdx.x"))
    assert "B = shared(" in str(lw.lower(s, [A, C]))
    s[B].set_scope("local")
    assert "B = allocate(" in str(lw.lower(s, [A, C]))
    with pytest.raises(lw.ScheduleError, match="Use one of: global, local, shared"):
        s[B].set_scope("texture")


def test_a_prefetch_of_whole_rows_is_one_run_spread_through_the_innermost_serial_loop():
    W, X = te.placeholder((4, 3, 32, 24), name="W"), te.placeholder((3, 32))
    tap, k = te.reduce_axis((0, 3), name="tap"), te.reduce_axis((0, 32), name="k")
    Y = te.compute((4, 24), lambda p, j: te.sum(W[p, tap, k, j] * X[tap, k], axis=[tap, k]))
    s = te.create_schedule(Y)
    s[Y].reorder(tap, k, Y.op.axis[1])
    s[Y].unroll(tap)
    s[Y].vectorize(Y.op.axis[1])
    s[Y].prefetch(W, Y.op.axis[0], 1)
    (hint,) = (x.strip() for x in str(lw.lower(s, [W, X, Y])).splitlines() if "prefetch" in x)
    turns = itertools.product(range(3), range(32), range(2))
    places = [
        eval(hint[len("prefetch(W") : -1], {"p": 0, "tap": a, "k": b, "line": c})
        for a, b, c in turns
    ]
    assert places == [[1, 0, 0, 16 * line] for line in range(192)]
