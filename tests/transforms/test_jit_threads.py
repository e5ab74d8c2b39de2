"""`lw.jit` among threads and processes."""

import asyncio
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np

LOG = []


@lw.jit
def double(x):
    return x * 2


@lw.jit
def logged(x):
    LOG.append(1)
    return np.tanh(x) * 2 + 1


def elsewhere(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result(60)


def test_a_function_may_wait_for_a_thread_that_calls_another():
    f = lw.jit(lambda x: np.abs(x) + elsewhere(double, np.abs(x) + 1))
    assert [f(np.ones(2)).tolist() for _ in range(3)] == [[5, 5]] * 3


def test_another_thread_may_read_and_write_what_a_call_has_used():
    weights = np.ones(3)

    @lw.jit
    def f(x):
        before = x * weights
        elsewhere(weights.__iadd__, before)
        return before, x * weights, elsewhere(float, weights[0])

    for n in (1, 2, 4):
        before, after, first = f(np.ones(3))
        assert (before[0], after[0], first) == (n, 2 * n, 2 * n)


def test_a_context_that_is_copied_into_a_thread_records_nothing_there():
    @lw.jit
    def f(x):
        y = x + 1
        return asyncio.run(asyncio.to_thread(lambda: y * x + y))

    assert [f(np.ones(2))[0] for _ in range(3)] == [4] * 3


def by_slices(out, row, x):
    out[row : row + 1] = x + 1


def by_a_mask(out, row, x):
    out[(np.arange(len(out)) == row)[:, None] & (x >= 0)] = 1


def by_an_index(out, row, x):
    out[np.array(row)] = x + 1


@pytest.mark.parametrize("module", [np, numpy])
@pytest.mark.parametrize("fill", [by_slices, by_a_mask, by_an_index])
def test_threads_that_write_rows_of_their_own_lose_none(fill, module):
    f, x = lw.jit(fill), np.zeros(4096)
    for _ in range(20):
        out = module.zeros((4, 4096))
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(f, [out] * 4, range(4), [x] * 4))
        assert out.all()


def test_many_threads_share_one_function():
    def run(n):
        x = np.full(1 << 15, n % 5, "float32")
        return logged(x)[-1] - double(x)[-1]

    with ThreadPoolExecutor(8) as pool:
        got, n = list(pool.map(run, range(200))), numpy.arange(200) % 5
    numpy.testing.assert_allclose(got, numpy.tanh(n) * 2 + 1 - 2 * n, 1e-5)


def test_it_pickles_by_its_name_or_else_by_its_function():
    assert pickle.loads(pickle.dumps(double)) is double
    assert pickle.loads(pickle.dumps(lw.jit(numpy.negative, threads=1)))(numpy.ones(1)) == -1


def test_a_pool_may_fork_while_another_thread_is_in_a_call():
    inside, done, shared = threading.Event(), threading.Event(), []

    @lw.jit
    def waiting(x):
        shared.append(x + 1)
        inside.set(), done.wait(60)

    x = np.ones(1 << 15)
    double(x), double(x)
    (thread := threading.Thread(target=waiting, args=(x,))).start()
    inside.wait(60)
    try:
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert [y[0] for y in pool.map_async(double, [x, *shared] * 2).get(60)] == [2, 4] * 2
            assert len(pool.map_async(logged, [x] * 6).get(60)) == 6
    finally:
        done.set()
        thread.join()
