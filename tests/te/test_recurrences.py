import itertools

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.support import automatically, call, integers, plainly

both = pytest.mark.parametrize("run", [plainly, automatically])


def edit_table(A, B):
    def cell(D, i, j):
        change = D[i - 1, j - 1] + (A[i - 1] != B[j - 1]).astype("int32")
        best = te.min(te.min(D[i - 1, j], D[i, j - 1]) + 1, change)
        return te.if_then_else(te.any(i == 0, j == 0), i + j, best)

    return te.recurrence((A.shape[0] + 1, B.shape[0] + 1), cell, "int32", name="D")


def edit_table_in_python(a, b):
    d = np.add.outer(np.arange(len(a) + 1), np.arange(len(b) + 1))
    for i, j in np.ndindex(len(a), len(b)):
        d[i + 1, j + 1] = min(d[i, j + 1] + 1, d[i + 1, j] + 1, d[i, j] + (a[i] != b[j]))
    return d


@both
@pytest.mark.parametrize(("n", "m"), [(19, 30), (30, 11), (0, 3)])
def test_edit_distance(run, n, m):
    A, B = te.placeholder((n,), "int8"), te.placeholder((m,), "int8")
    a, b, D = integers(n, dtype="int8"), integers(m, dtype="int8"), edit_table(A, B)
    np.testing.assert_array_equal(run([A, B, D], a, b), edit_table_in_python(a, b))
    assert not lw.lower(te.create_schedule(D.op), [A, B, D]).checks


def test_symbolic_sizes_and_only_the_last_element():
    A, B = (te.placeholder((te.var(name),), "int8") for name in "nm")
    D = edit_table(A, B)
    kernel = lw.compile(args := [A, B, te.compute((), lambda: D[A.shape[0], B.shape[0]])])
    for n, m in [(0, 0), (0, 4), (5, 0), (1, 1), (40, 23)]:
        a, b = integers(n, dtype="int8"), integers(m, dtype="int8", seed=1)
        assert call(kernel, args, a, b) == edit_table_in_python(a, b)[-1, -1]


def summed_areas(X):
    def area(S, b, i, j):
        S = te.extend(S)
        return X[b, i, j] + S[b, i - 1, j] + S[b, i, j - 1] - S[b, i - 1, j - 1]

    return te.recurrence(X.shape, area)


@both
def test_a_batch_of_summed_area_tables(run):
    X, x = te.placeholder((3, 10, 21)), integers(3, 10, 21)
    np.testing.assert_array_equal(run([X, summed_areas(X)], x), x.cumsum(1).cumsum(2))


def test_its_gradient():
    X, H, h = te.placeholder((2, 4, 5)), te.placeholder((2, 4, 5)), integers(2, 4, 5)
    (dX,) = te.gradient(summed_areas(X), [X], H)
    expected = h[:, ::-1, ::-1].cumsum(1).cumsum(2)[:, ::-1, ::-1]
    np.testing.assert_array_equal(plainly([X, H, dX], h, h), expected)


@pytest.mark.parametrize(
    "offsets",
    [
        [(-1,), (-3,)],
        [(1, 0), (0, 1), (1, 1)],
        [(0, -1), (-1, 3)],
        [(0, 2), (-2, 0)],
        [(-1, -1), (0, -1), (1, -1)],
        [(0, -1, 0), (0, 0, -1), (-1, 1, 0), (-1, 0, 1)],  # sweeps of Gauss-Seidel
    ],
    ids=str,
)
def test_any_offsets_that_form_no_cycle(offsets):
    shape = (4, 6, 9)[-len(offsets[0]) :]
    X, x = te.placeholder(shape, "int64"), integers(*shape, dtype="int64")

    def cell(R, *index):
        reads = (te.extend(R)(*map(sum, zip(index, step, strict=True))) for step in offsets)
        return X[index] + sum(n * read for n, read in enumerate(reads, 1))

    known = {}

    def expected(*index):
        if index not in known and all(0 <= i < n for i, n in zip(index, shape, strict=True)):
            reads = (expected(*np.add(index, step).tolist()) for step in offsets)
            known[index] = x[index] + sum(n * read for n, read in enumerate(reads, 1))
        return known.get(index, 0)

    found = automatically([X, te.recurrence(shape, cell, "int64")], x)
    assert found.ravel().tolist() == list(itertools.starmap(expected, np.ndindex(shape)))


@both
def test_a_reduction_over_the_row_before(run):
    X, x, k = te.placeholder((6, 9)), integers(6, 9), te.reduce_axis((0, 9))

    def cell(V, t, j):
        return X[t, j] + te.if_then_else(t == 0, 0, te.max(V[t - 1, k] - te.abs(j - k), axis=k))

    expected, cost = x.copy(), np.abs(np.subtract.outer(range(9), range(9)))
    for t in range(1, 6):
        expected[t] += (expected[t - 1] - cost).max(1)
    np.testing.assert_array_equal(run([X, te.recurrence(X.shape, cell)], x), expected)


@both
def test_several_tables(run):
    def cell(tables, i, j):
        Paths, Steps = map(te.extend, tables)
        paths = te.if_then_else(i + j == 0, 1, Paths[i - 1, j] + Paths[i, j - 1])
        return paths, Steps[i, j - 1] + paths

    paths, steps = run(list(te.recurrence((3, 4), cell, ["int32", "float32"])))
    assert paths.tolist() == [[1, 1, 1, 1], [1, 2, 3, 4], [1, 3, 6, 10]]
    np.testing.assert_array_equal(steps, paths.cumsum(1).astype("float32"), strict=True)


def test_a_read_past_the_edge_that_depends_on_data_fails_the_call():
    Go = te.placeholder((3, 3), "bool")

    def cell(R, i, j):
        return te.if_then_else(Go[i, j], R[i, j - 1], te.extend(R)[i - 1, j]) + 1

    kernel = lw.compile([Go, te.recurrence((3, 3), cell)])
    assert kernel(np.tri(3, k=-1, dtype=bool).T).tolist() == [[1, 2, 3], [2, 3, 4], [3, 4, 5]]
    with pytest.raises(lw.LoopwrightError, match="out of range"):
        kernel(np.tri(3, k=-1, dtype=bool))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (lambda R, i, j: R[i, j] + 1, r"no order of the elements computes `R\[i, j\]` before"),
        (lambda R, i, j: R[i, j - 1] + R[i, j + 1], r"`R\[i, j - 1\]` and `R\[i, j \+ 1\]`"),
        (lambda R, i, j: R[j, i], r"computes `R\[j, i\]` before `R\[i, j\]`"),
        (lambda R, i, j: R[i - 1, j], r"R reads `R\[i - 1, j\]` out of range: at i = 0"),
        (lambda i, j: 0, "must take the tensor itself, and then 2 indices"),
        (lambda R, i, j: (0, 1), "gives 2 values, so dtype must list as many"),
        (lambda R, i, j: te.compute((), lambda: R[0, 0], "T")(), "T reads R before it is complete"),
    ],
)
def test_refusals(cell, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        te.recurrence((4, 4), cell, name="R")
