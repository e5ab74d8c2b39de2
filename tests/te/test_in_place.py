"""Scans and scatters."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.support import automatically, integers, plainly, run

X, x = te.placeholder((9, 21), name="X"), integers(9, 21)
both = pytest.mark.parametrize("run", [plainly, automatically])


def cumulative(step=lambda State, t, i: State[t - 1, i] + X[t, i]):
    State = te.placeholder(X.shape, name="State")
    Init = te.compute((1, 21), lambda _, i: X[0, i], name="Init")
    Update = te.compute(X.shape, lambda t, i: step(State, t, i), name="Update")
    return Init, Update, te.scan(Init, Update, State, inputs=[X])


def test_the_init_and_the_update_are_scheduled_as_stages():
    Init, Update, Scan = cumulative()
    s = te.create_schedule(Scan.op)
    for tensor in (Init, Update):
        outer, inner = s[tensor].split(tensor.op.axis[1], 8)
        s[tensor].parallel(outer)
        s[tensor].vectorize(inner)
    np.testing.assert_array_equal(run(s, [X, Scan], x), x.cumsum(0))


@both
def test_two_states_and_two_rows_to_start_from(run):
    A, B = (te.placeholder((12,), "int64") for _ in range(2))
    inits = [te.compute((2,), lambda t: t.astype("int64")) for _ in range(2)]
    updates = [
        te.compute((12,), lambda t: A[t - 1] + A[t - 2]),
        te.compute((12,), lambda t: B[t - 1] + A[t - 1]),
    ]
    fibonacci, sums = run(list(te.scan(inits, updates, [A, B])))
    assert fibonacci.tolist() == [0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89]
    assert sums.tolist() == [0, *(fibonacci.cumsum()[:-1] + 1)]


def test_a_scan_cannot_read_its_future():
    *_, Scan = cumulative(lambda State, t, i: State[t, i])
    with pytest.raises(lw.LoopwrightError, match="State has only the rows before t"):
        plainly([X, Scan], x)


def test_time_can_be_parallel_only_in_a_running_sum():
    *_, Scan = cumulative()
    s = te.create_schedule(Scan.op)
    s[Scan].parallel(Scan.op.scan_axis)
    np.testing.assert_array_equal(run(s, [X, Scan], x), x.cumsum(0))
    *_, Scan = cumulative(lambda State, t, i: State[t - 1, 20 - i] + X[t, i])
    with pytest.raises(lw.ScheduleError, match="threads would race"):
        te.create_schedule(Scan.op)[Scan].parallel(Scan.op.scan_axis)


@both
@pytest.mark.parametrize(
    ("combiner", "expected"),
    [
        (None, [4, 0, 3, 0]),
        (te.sum, [6, 0, 4, 0]),
        (lambda old, new: old * 10 + new, [24, 0, 13, 0]),
    ],
)
def test_duplicates_of_a_scatter_apply_in_order(run, combiner, expected):
    Where, Zeros = te.placeholder((4,), "int64"), te.compute((4,), lambda i: 0)
    Out = te.scatter(Zeros, (4,), lambda i: (Where[i], i + 1), combiner)
    assert run([Where, Out], [2, 0, 2, 0]).tolist() == expected


def test_only_the_axes_of_a_scatter_that_cannot_collide_run_at_once():
    Rows = te.placeholder((5,), "int32")
    Out = te.scatter(X, (5, 21), lambda r, j: ((Rows[r], j), X[r, j]), te.sum, name="Out")
    s = te.create_schedule(Out.op)
    with pytest.raises(lw.ScheduleError, match="would race"):
        s[Out].parallel(Out.op.axis[0])
    s[Out].vectorize(Out.op.axis[1])
    expected = x.copy()
    np.add.at(expected, [3, 3, 0, 8, 3], x[:5])
    np.testing.assert_array_equal(run(s, [X, Rows, Out], x, [3, 3, 0, 8, 3]), expected)
