"""An attached scan runs only over the lanes that are read, if no lane reads another."""

import contextlib
import random

import numpy as np
import pytest

import loopwright as lw
from loopwright import ops, te
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.search.evolution import random_choice
from loopwright.autotune.search.space import RuleSpace
from tests.fuzz.schedules import random_schedule
from tests.support import integers, run

STEPS, ROWS, COLUMNS = 6, 11, 7

# The row and the column of the state that a lane reads, and the part that two rows then need.
NEIGHBOURS = {
    "its own": (lambda i, j: (i, j), "[6, 2, 7]"),
    "another column": (lambda i, j: (i, COLUMNS - 1 - j), "[6, 2, 7]"),
    "another row": (lambda i, j: ((i + 1) % ROWS, j), "[6, 11, 7]"),
}


def recurrence(neighbour, view, rows=ROWS, is_paired=False):
    """A second-order recurrence and a reader of it, with what NumPy gives for an input."""
    X = te.placeholder((STEPS, rows, COLUMNS), name="X")
    S, T = te.placeholder(X.shape), te.placeholder(X.shape)
    First = te.compute((2, rows, COLUMNS), lambda t, i, j: X[t, i, j] * 2)
    Other = T if is_paired else S
    Next = te.compute(
        X.shape, lambda t, i, j: S(t - 1, *neighbour(i, j)) - Other[t - 2, i, j] + X[t, i, j]
    )
    if is_paired:
        Copy = te.compute(X.shape, lambda t, i, j: Next[t, i, j])
        R, _ = te.scan([First, First], [Next, Copy], [S, T], name="R")
    else:
        R = te.scan(First, Next, S, name="R")
    Y = te.compute((rows, COLUMNS, STEPS), lambda i, j, t: R[t, view(i, rows), j], name="Y")

    def expected(x):
        r, (i, j) = x * 2, np.indices(x.shape[1:])
        for t in range(2, STEPS):
            r[t] = r[t - 1][neighbour(i, j)] - r[t - 2] + x[t]
        return r[:, view(np.arange(ROWS), ROWS)].transpose(1, 2, 0)

    return [X, Y], R, expected


@pytest.mark.parametrize(("neighbour", "part"), NEIGHBOURS.values(), ids=list(NEIGHBOURS))
def test_an_attached_scan_computes_the_lanes_that_its_reader_depends_on(neighbour, part):
    (X, Y), R, expected = recurrence(neighbour, lambda i, n: n - 1 - i)
    s, x = te.create_schedule(Y.op), integers(STEPS, ROWS, COLUMNS)
    s[R].compute_at(s[Y], s[Y].split(Y.op.axis[0], 2)[0])
    assert f"R = allocate(float32{part})" in str(lw.lower(s, [X, Y]))
    np.testing.assert_array_equal(run(s, [X, Y], x), expected(x))


def try_schedules(seed):
    rng = random.Random(seed)
    neighbour, _ = rng.choice(list(NEIGHBOURS.values()))
    view = rng.choice((lambda i, n: i, lambda i, n: n - 1 - i, lambda i, n: i // 3))
    is_symbolic = neighbour is not NEIGHBOURS["another row"][0] and rng.random() < 0.3
    args, _, expected = recurrence(
        neighbour, view, te.var("n") if is_symbolic else ROWS, is_paired=rng.random() < 0.3
    )
    space, x = RuleSpace(te.Program(args), Machine.of("llvm", 2)), integers(STEPS, ROWS, COLUMNS)
    schedules = [space.schedule(space.candidate(random_choice(space, ((0,),), rng)))]
    with contextlib.suppress(lw.ScheduleError):
        lw.lower(s := random_schedule(rng, args[1:]), args)
        schedules.append(s)
    for s in schedules:
        got = run(s, args, x, shapes=[(ROWS, COLUMNS, STEPS)])
        np.testing.assert_array_equal(got, expected(x), s.script())


@pytest.mark.parametrize("seed", range(12))
def test_scans_are_right_under_random_schedules_and_the_tuners(seed):
    try_schedules(seed)


def test_a_running_sum_along_rows_is_one_parallel_loop_over_blocks_of_rows():
    X, x = te.placeholder((500, 3000)), integers(500, 3000)
    args = [X, ops.cumsum(X, 1)]
    space = RuleSpace(te.Program(args), Machine.of("llvm", 2))
    s = space.schedule(space.picks(random.Random(0))[0])
    text = str(lw.lower(s, args))
    assert text.index("parallel(") < text.index("cumsum.scan = allocate(")
    assert "[3001, 500]" not in text
    np.testing.assert_array_equal(run(s, args, x), x.cumsum(1))


def test_a_running_sum_whose_vector_loop_became_symbolic_runs_in_order():
    X = te.placeholder((te.var("n"),))
    Total = te.placeholder(X.shape)
    Next = te.compute(X.shape, lambda t: Total[t - 1] + X[t])
    All = te.scan(te.compute((1,), lambda _: X[0]), Next, Total)
    s = te.create_schedule(All.op)
    outer, lanes = s[All].split(All.op.scan_axis, 4)
    s[All].vectorize(lanes)
    s[All].fuse(outer, lanes)
    for x in (integers(1), integers(10)):
        np.testing.assert_array_equal(run(s, [X, All], x, shapes=[x.shape]), np.cumsum(x))


def shortest_paths(n):
    A, D = te.placeholder((n, n)), te.placeholder((n + 1, n, n), name="D")
    Next = te.compute(
        D.shape, lambda t, i, j: te.min(D[t - 1, i, j], D[t - 1, i, t - 1] + D[t - 1, t - 1, j])
    )
    All = te.scan(te.compute((1, n, n), lambda _, i, j: A[i, j]), Next, D, name="All")
    return A, D, Next, te.compute(A.shape, lambda i, j: All[n, i, j])


@pytest.mark.parametrize(("pivots", "rows"), [("read", 2), ("copied", 1), ("copied late", 2)])
def test_a_scan_is_updated_in_place_only_if_no_old_value_is_read_after_it_is_gone(pivots, rows):
    A, D, Next, Last = shortest_paths(12)
    s, (t, i, j) = te.create_schedule(Last.op), Next.op.axis
    for axis in (i, j) if pivots != "read" else ():
        copy = s.pack(D, Next, [t, axis])
        if pivots == "copied late":
            s[copy].compute_at(s[Next], i)
    assert f"All = allocate(float32[{rows}, 12, 12])" in str(lw.lower(s, [A, Last]))
    expected = a = integers(12, 12)  # with negative cycles, so that the pivots change in a step
    for k in range(12):
        expected = np.minimum(expected, expected[:, k, None] + expected[k])
    np.testing.assert_array_equal(run(s, [A, Last], a), expected)


@pytest.mark.parametrize("factor", [3, 6])
def test_blocks_of_steps_keep_every_row_that_is_reread(factor):
    W, X = te.placeholder((7, 7)), te.placeholder((7,))

    def step(t):
        k = te.reduce_axis((0, t - 1))
        return 1 + te.sum(W[t, k] * X[k], axis=k)

    All = te.scan(te.compute((1,), lambda _: 2.0), te.compute((7,), step), X)
    s = te.create_schedule((Last := te.compute((), lambda: All[6])).op)
    s.block_steps(All, factor)
    w, x = integers(7, 7), [2.0]
    for t in range(1, 7):
        x.append(1 + w[t, : t - 1] @ np.float32(x[: t - 1]))
    assert run(s, [W, Last], w) == x[6]
