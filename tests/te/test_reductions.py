import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.fuzz.programs import ARGMAX
from tests.support import automatically, integers, plainly, run, sum_of

A, a = te.placeholder((7, 13), name="A"), integers(7, 13)
k = te.reduce_axis((0, 13), name="k")
both = pytest.mark.parametrize("run", [plainly, automatically])


@both
def test_where_and_init(run):
    B = te.compute((7,), lambda i: te.sum(A[i, k], axis=k, where=k > i, init=A[i, 0]))
    np.testing.assert_array_equal(run([A, B], a), np.triu(a, 1).sum(1) + a[:, 0])


@both
def test_several_reductions_in_one_expression_and_one_inside_another(run):
    j = te.reduce_axis((0, 13))
    B = te.compute(
        (7,), lambda i: te.sum(A[i, k] - te.max(A[i, j], axis=j), axis=k) * te.min(A[0, k], axis=k)
    )
    np.testing.assert_array_equal(run([A, B], a), (a - a.max(1)[:, None]).sum(1) * a[0].min())


@both
def test_a_reduction_under_a_condition_reads_only_where_that_holds(run):
    B = te.compute((9,), lambda i: te.if_then_else(i < 7, te.sum(A[i, k], axis=k), -1))
    np.testing.assert_array_equal(run([A, B], a), [*a.sum(1), -1, -1])


@both
def test_a_reducer_of_ones_own(run):
    product = te.comm_reducer(lambda x, y: x * y, lambda dtype: te.const(1, dtype), "product")
    B = te.compute((7,), lambda i: product(A[i, k].astype("int64") | 1, axis=k))
    np.testing.assert_array_equal(run([A, B], a), (a.astype("i8") | 1).prod(1))


def test_suffix_sums_with_a_split_read_nothing_past_the_end():
    X = te.placeholder((10,))
    B = te.compute((10,), lambda i: te.sum(X[(r := te.reduce_axis((i, 10)))], axis=r))
    s = te.create_schedule(B.op)
    s[B].vectorize(s[B].split(B.op.axis[0], 4)[1])
    np.testing.assert_array_equal(run(s, [X, B], np.arange(10)), np.arange(10)[::-1].cumsum()[::-1])


@both
def test_a_sparse_product_reads_its_ranges_from_data(run):
    Starts, Columns = te.placeholder((5,), "int32"), te.placeholder((6,), "int32")
    Values, X = te.placeholder((6,)), te.placeholder((3,))

    def row(i):
        e = te.reduce_axis((Starts[i], Starts[i + 1]))
        return te.sum(Values[e] * X[Columns[e]], axis=e)

    args = [Starts, Columns, Values, X, te.compute((4,), row)]
    got = run(args, [0, 2, 2, 5, 6], [0, 2, 0, 1, 2, 1], [1, 2, 3, 4, 5, 6], [1, 10, 100])
    assert got.tolist() == [201, 0, 543, 60]
    with pytest.raises(lw.LoopwrightError, match="out of range"):
        run(args, [0, 2, 2, 5, 7], [0] * 6, [0] * 6, [0] * 3)


def test_argmax_over_an_inlined_producer_factored():
    B = te.compute((7, 13), lambda i, j: abs(A[i, j]))
    Position, Top = te.compute((7,), lambda i: ARGMAX((k, B[i, k]), axis=k))
    s = te.create_schedule(Position.op)
    s[B].compute_inline()
    partial, _ = s.rfactor(Position, s[Position].split(k, 4)[1])
    s[partial].vectorize(partial.op.axis[0])
    position, top = run(s, [A, Position, Top], a)
    np.testing.assert_array_equal(position, abs(a).argmax(1))
    np.testing.assert_array_equal(top, abs(a).max(1))


@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.parametrize("factor_axis", [0, 1])
def test_rfactor_after_a_spatial_split_with_a_tail_and_again(part, factor_axis):
    B = te.compute((7,), lambda i: te.sum(A[i, k], axis=k))
    s = te.create_schedule(B.op)
    s[B].split(B.op.axis[0], 3)
    partial = s.rfactor(B, s[B].split(k, 4)[part], factor_axis)
    assert partial.shape == [(4, 7), (7, 4)][factor_axis]
    s[partial].parallel(s[partial].op.axis[factor_axis])
    s.rfactor(partial, s[partial].split(s[partial].op.reduce_axis[0], 3)[1])
    s.rfactor(B, s[B].split(s[B].op.reduce_axis[0], 3)[0])
    np.testing.assert_array_equal(run(s, [A, B], a), a.sum(1))


def test_a_long_float32_sum_stays_accurate_under_the_automatic_schedule():
    values = np.random.default_rng(0).random(10**7, np.float32)
    assert automatically(sum_of(10**7), values) == pytest.approx(values.sum(dtype="f8"), rel=1e-5)


@both
def test_a_reduction_over_nothing_gives_its_identity(run):
    X, r = te.placeholder((3, 0)), te.reduce_axis((0, 0))
    args = [X, te.compute((3,), lambda i: te.max(X[i, r], axis=r))]
    assert run(args, np.zeros((3, 0))).tolist() == [-np.inf] * 3


@both
@pytest.mark.parametrize("ends", [lambda i: (0, i), lambda i: (i + 7, 13), lambda i: (0, i % 3)])
def test_an_element_with_no_terms_is_the_identity(run, ends):
    B = te.compute((7,), lambda i: te.sum(A[0, (r := te.reduce_axis(ends(i)))], axis=r))
    np.testing.assert_array_equal(run([A, B], a), [a[0, slice(*ends(i))].sum() for i in range(7)])


def test_a_reduction_inside_another_over_the_same_axis():
    B = te.compute((7,), lambda i: te.sum(A[i, k] - te.max(A[i, k], axis=k), axis=k))
    np.testing.assert_array_equal(plainly([A, B], a), a.sum(1) - 13 * a.max(1))


def test_a_reduction_inside_one_whose_range_is_data():
    Starts = te.placeholder((3,), "int32")

    def segment(i):
        r = te.reduce_axis((Starts[i], Starts[i + 1]))
        return te.sum(te.max(A[r, k], axis=k), axis=r)

    got = plainly([A, Starts, te.compute((2,), segment)], a, [0, 3, 7])
    assert got.tolist() == [a[:3].max(1).sum(), a[3:].max(1).sum()]


@pytest.mark.parametrize("lanes", [2, 5, 8, 13])
def test_a_vectorized_reduce_loop_keeps_a_total_for_each_lane(lanes):
    Position, Top = te.compute((7,), lambda i: ARGMAX((k, A[i, k]), axis=k))
    s = te.create_schedule(Position.op)
    s[Position].vectorize(s[Position].split(k, lanes)[1])
    np.testing.assert_array_equal(run(s, [A, Position, Top], a), [a.argmax(1), a.max(1)])


def test_a_long_reduce_loop_must_be_split_to_be_vectorized():
    total = sum_of(1000)[1]
    with pytest.raises(lw.ScheduleError, match="vectorize an inner part of up to 128"):
        te.create_schedule(total)[total].vectorize(total.op.reduce_axis[0])
