import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np
from tests.graph.support import assert_close, normal
from tests.wrapped import SOURCES, A, B

X, W = normal(4, 8), normal(8, 8) / 4


def test_results_stay_on_the_gpu_until_the_host_needs_them(count):
    launches, copies = count("launches"), count("copies")
    with lw.cuda(0):
        y = np.tanh(X)
        for _ in range(3):
            y = np.tanh(y.reshape(8, 4)).reshape(4, 8)
    assert (count("launches") - launches, count("copies") - copies) == (4, 1)
    assert_close(y + 1, numpy.tanh(numpy.tanh(numpy.tanh(numpy.tanh(X)))) + 1)
    assert repr(y) == repr(numpy.asarray(y))
    assert (count("launches") - launches, count("copies") - copies) == (4, 2)


def test_the_host_can_look_inside_the_block():
    with lw.cuda(0):
        y = np.tanh(X)
        total = y.sum()
        assert float(total) == pytest.approx(numpy.tanh(X).sum(), abs=1e-4)
        assert f"{total:.2f}" == f"{float(total):.2f}"
        assert str(y) == str(numpy.asarray(y))
        assert bool(total > -100)


def test_writes_reach_views_and_no_earlier_result():
    given = X.copy()
    with lw.cuda(0):
        y = np.tanh(given)
        row, before = y[1], y.copy()
        y[1:3] = 5
        given[...] = 0
    y[0] = 7
    assert_close(row, numpy.full(8, 5, "float32"))
    assert_close(y[:, 0], numpy.float32([7, 5, 5, numpy.tanh(X[3, 0])]))
    assert_close(before, numpy.tanh(X))


def test_what_a_gpu_cannot_run_runs_on_the_cpu(count):
    with lw.cuda(0):
        y, launches = np.tanh(X), count("launches")
        assert_close(np.linalg.pinv(y), numpy.linalg.pinv(numpy.tanh(X)), 1e-3)
        assert_close(np.exp(numpy.zeros((0, 3))), numpy.zeros((0, 3)))
        assert list(np.exp(numpy.zeros(2, complex))) == [1, 1]
        with lw.cpu():
            assert_close(y * y, numpy.tanh(X) ** 2)
    assert count("launches") == launches


def test_an_index_out_of_range_is_an_error():
    with lw.cuda(0), pytest.raises((IndexError, lw.LoopwrightError), match="out of"):
        np.tanh(X)[np.array([0, 4]) + 0]


def loss(w, x):
    return np.sum(np.tanh(x @ w))


def gradient_of_loss(w):
    return X.T @ (1 - numpy.tanh(X @ w) ** 2)


def test_a_gradient_is_computed_on_the_gpu(count):
    with lw.cuda(0):
        launches = count("launches")
        gradient = lw.grad(loss)(np.array(W), np.array(X))
        assert count("launches") - launches >= 6
        _, pullback = lw.vjp(lambda w: loss(w, X), W)
    assert_close(gradient, gradient_of_loss(W))
    assert_close(pullback(numpy.float32(1))[0], gradient_of_loss(W))


def test_a_compiled_loop_copies_nothing(count):
    @lw.jit
    def step(w):
        w -= 0.1 * lw.grad(loss)(w, x)

    wanted = W
    with lw.cuda(0):
        w, x = np.array(W) + 0, np.array(X) + 0
        step(w), step(w)
        launches, copies = count("launches"), count("copies")
        for _ in range(3):
            step(w)
        assert count("launches") > launches
        assert count("copies") == copies
    for _ in range(5):
        wanted = wanted - 0.1 * gradient_of_loss(wanted)
    assert_close(w, wanted)
    launches = count("launches")
    step(w)
    assert_close(w, wanted - 0.1 * gradient_of_loss(wanted))
    assert count("launches") == launches


def test_compiled_branches_scalars_and_collectives():
    f = lw.jit(lambda x: np.mpi.all_reduce(x + x) + x)
    g = lw.jit(lambda x: (x + x).max() if x[0, 0] > 0 else x.max())
    with lw.cuda(0):
        for x in (abs(X), -abs(X), abs(X)):
            assert_close(f(np.array(x) + 0), 3 * x)
            assert g(np.array(x) + 0) == x.max() * (2 if x[0, 0] > 0 else 1)


def test_a_compiled_function_notices_two_views_of_what_it_writes():
    @lw.jit
    def f(a, b):
        a += 1
        return b + 0

    with lw.cuda(0):
        y = np.array(X) + 0
        for n in (1, 2, 3):
            assert_close(f(y, y[:]), X + n)
        assert "shares memory" in f.explain()


@pytest.mark.parametrize("source", ["graph", "tensors"])
def test_a_wrapped_kernel_runs_on_the_gpu(count, source):
    f, launches = np.wrap(SOURCES[source]()), count("launches")
    with lw.cuda(0):
        y = f(A, B)
    assert count("launches") > launches
    assert_close(y, numpy.tanh(A @ B))
