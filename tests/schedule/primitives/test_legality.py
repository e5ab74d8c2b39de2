"""What is refused, and how the refusal reads."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.support import automatically, call, chain, integers, matmul, plainly, run


def test_a_race_names_the_stage_the_axis_the_reason_and_the_way_out():
    *_, C = matmul(8, 8, 8)
    s = te.create_schedule(C.op)
    with pytest.raises(lw.ScheduleError) as caught:
        s[C].parallel(C.op.reduce_axis[0])
    assert str(caught.value) == (
        "C.parallel(k): iterations of k all combine into C[i, j], so threads would race.\n"
        "  Loops of C: i, j, k\n"
        "  Parallelize i or j, or split k and use s.rfactor(C, ...)."
    )


A, B, C = matmul(8, 8, 8)
D = te.compute((8, 8), lambda y, x: C[y, x] + 1, name="D")
(i, j), (k,), (y, x) = C.op.axis, C.op.reduce_axis, D.op.axis


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: s.merge(C, C), "C does not read C"),
        (lambda s: s.hoist(A, C), "does nothing to A"),
        (lambda s: s[C].split(i, 0), "factor must be at least 1, got 0"),
        (lambda s: s[C].split(i, 2, 2), "either factor= or nparts="),
        (lambda s: s[C].split(x, 2), "x is not a loop of C"),
        (lambda s: (s[C].split(i, 2), s[C].unroll(i)), "i has become i.outer, i.inner"),
        (lambda s: s[C].fuse(j, i), "only adjacent loops"),
        (lambda s: s[C].reorder(i, i), "given twice"),
        (lambda s: s[C].compute_inline(), "needs loops of its own"),
        (lambda s: s[D].compute_inline(), "D is an output"),
        (lambda s: s[A].compute_at(s[C], i), "A is an input"),
        (lambda s: s[C].compute_at(s[C], i), "does not depend on C"),
        (lambda s: s.rfactor(C, i), "not a reduce loop(.|\n)*Factor k"),
        (lambda s: s.cache_read(A, "local", [D]), "D does not read A(.|\n)*Stages that read A: C"),
        (lambda s: s.cache_read(A, "warp", [C]), "Use 'shared' or 'local'"),
        (lambda s: s.pack(B, C, [k]), "do not determine j"),
        (lambda s: s[C].set_store_predicate(i < 4), "would leave some unwritten"),
    ],
)
def test_a_refused_primitive_says_why_and_leaves_the_schedule_sound(mistake, message):
    s = te.create_schedule(D.op)
    with pytest.raises(lw.ScheduleError, match=message):
        mistake(s)
    a = integers(8, 8)
    np.testing.assert_array_equal(run(s, [A, B, D], a, a), a @ a + 1)


def test_a_producer_cannot_hide_from_its_other_reader():
    X, P, Q = chain(8)
    R = te.compute((8,), lambda r: P[r] + Q[r], name="R")
    s = te.create_schedule(R.op)
    s[P].compute_at(s[Q], Q.op.axis[0])
    with pytest.raises(lw.ScheduleError, match=r"B.compute_at\(C, i0\): B is also read outside"):
        lw.lower(s, [X, R])


def test_an_argument_that_would_be_unwritten_lowers_and_does_not_build():
    X, P, Q = chain(8)
    s = te.create_schedule(Q.op)
    s[P].compute_inline()
    assert "B: float32[8]" in str(lw.lower(s, [X, P, Q]))
    with pytest.raises(lw.LoopwrightError, match="leave its argument B unwritten"):
        lw.build(s, [X, P, Q])


def test_a_load_that_is_provably_out_of_range_is_named():
    X = te.placeholder((2, 2), name="X")
    with pytest.raises(
        lw.LoopwrightError, match=r"Y reads `X\[j, i\]` out of range: at i = 0, j = 2"
    ):
        lw.compile([X, te.compute((2, 3), lambda i, j: X[j, i], name="Y")])
    with pytest.raises(lw.LoopwrightError, match=r"\(5, 0\), ends before it begins"):
        te.reduce_axis((5, 0))


@pytest.mark.parametrize("run", [plainly, automatically])
@pytest.mark.parametrize("bad", [7, 5, -1, 2**40])
def test_an_index_from_data_is_checked(run, bad):
    X, Where = te.placeholder((5,), name="X"), te.placeholder((19,), "int64", name="Where")
    gather = te.compute((19,), lambda i: X[Where[i]])
    for Out in (gather, te.scatter(X, (19,), lambda i: (Where[i], 1))):
        with pytest.raises(lw.LoopwrightError, match=r"out of range(.|\n)*Where\[i\]"):
            run([X, Where, Out], np.zeros(5), [*[4] * 18, bad])


def test_a_load_that_depends_on_sizes_is_checked_before_anything_is_written():
    X = te.placeholder((te.var("n"),))
    args = [X, te.compute((te.var("m"),), lambda i: X[i + 1])]
    kernel, out = lw.compile(args), np.zeros(4, "f4")
    assert call(kernel, args, np.arange(5), shapes=[(4,)]).tolist() == [1, 2, 3, 4]
    with pytest.raises(lw.LoopwrightError, match="out of range"):
        kernel(np.ones(4, "f4"), out)
    assert not out.any()


def test_vectorized_padding_touches_nothing_outside_the_array():
    X = te.placeholder((13,))
    Y = te.compute((29,), lambda i: te.if_then_else(te.all(i >= 8, i < 21), X[i - 8], 0))
    s = te.create_schedule(Y.op)
    s[Y].vectorize(Y.op.axis[0])
    np.testing.assert_array_equal(run(s, [X, Y], integers(13)), np.pad(integers(13), 8))


def test_arithmetic_on_axes_that_outgrows_an_index_is_refused():
    Hash = te.compute((8,), lambda i: (i * 1103515245 + 1) * (i * 1103515245 + 1) % 1000)
    with pytest.raises(lw.LoopwrightError, match="outgrow the 64 bits"):
        plainly([Hash])


def test_a_load_outside_the_reduction_cannot_be_packed_by_a_reduce_axis():
    Shifted = te.compute((8,), lambda i: te.sum(A[i, k], axis=k) + B[i, 0])
    with pytest.raises(lw.ScheduleError, match="outside the reduction, where k has no value"):
        te.create_schedule(Shifted).pack(B, Shifted, [Shifted.op.axis[0], k])


def test_a_range_that_varies_cannot_be_packed_even_through_a_write_cache():
    Prefix = te.compute((8,), lambda i: te.sum(A[0, (r := te.reduce_axis((0, i)))], axis=r))
    s = te.create_schedule(Prefix)
    cached = s.cache_write(Prefix, "local")
    with pytest.raises(lw.ScheduleError, match="varies, so it cannot be a dimension"):
        s.pack(A, cached, cached.op.reduce_axis)


def test_stages_that_depend_on_each_other_are_not_computed_together():
    A = te.placeholder((8,))
    B = te.compute((8,), lambda i: A[i] + 1, name="B")
    C = te.compute((8,), lambda i: B[i] * 2, name="C")
    s = te.create_schedule((B + C).op)
    with pytest.raises(lw.ScheduleError, match="C depends on B"):
        s.compute_with(B, C)


def test_steps_are_not_blocked_if_a_term_reads_a_row_that_moves():
    X, W = te.placeholder((20, 8)), te.placeholder((20,))

    def step(t, j):
        k = te.reduce_axis((0, t))
        return te.sum(W[k] * X[t - 1 - k, j], axis=k)

    All = te.scan(te.compute((1, 8), lambda *_: 1.0), te.compute(X.shape, step), X, name="All")
    with pytest.raises(lw.ScheduleError, match="term k must read row k"):
        te.create_schedule(All.op).block_steps(All, 4)
