import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.support import integers, matmul, python

a, b = integers(4, 6), integers(6, 5)


@pytest.fixture(scope="module")
def kernel():
    return lw.compile(matmul(4, 6, 5), name="matmul", log="/nonexistent/log")


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


LAYOUTS = {
    "transposed": lambda x: x.T.copy().T,
    "sliced": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "unaligned": unaligned,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=list(LAYOUTS))
def test_arrays_of_any_layout(kernel, layout):
    c = layout(np.zeros((4, 5), np.float32))
    kernel(layout(a), read_only(b), c)
    np.testing.assert_array_equal(c, a @ b)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda c: (a,), r"takes 3 arguments \(A, B, C\), got 1"),
        (lambda c: (a.astype("f8"), b, c), r"1 \(A\): expected dtype float32, got float64"),
        (lambda c: (a, b.ravel(), c), r"2 \(B\): expected rank 2.*got rank 1"),
        (lambda c: (a, b[:5], c), r"2 \(B\): expected shape \(6, 5\), got \(5, 5\)"),
        (lambda c: (a, b.tolist(), c), r"2 \(B\): expected a float32 array.*got list"),
        (lambda c: (a, b, read_only(c)), r"3 \(C\): expected a writable array"),
        (lambda c: (a, c.base.reshape(6, 5), c), r"3 \(C\).*overlaps argument 2 \(B\)"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_is_written(kernel, arguments, message):
    c = np.full(30, 7, np.float32)[:20].reshape(4, 5)
    with pytest.raises(lw.LoopwrightError, match=message):
        kernel(*arguments(c))
    assert (c == 7).all()


@pytest.mark.parametrize("scale", [1j, np.complex64(1j), np.complex128(1j)])
def test_a_complex_number_is_not_cut_down_to_a_float(scale):
    A, by = te.placeholder((6,)), te.var("by", "float32")
    with pytest.raises(lw.LoopwrightError, match=r"\(by\): expected a number of type float32"):
        lw.compile([A, by, te.compute((6,), lambda i: A[i] * by)])(a[0], scale, a[0].copy())


def test_inputs_may_be_the_same_array():
    x, c = integers(5, 5), np.empty((5, 5), np.float32)
    lw.compile(matmul(5, 5, 5))(x, x, c)
    np.testing.assert_array_equal(c, x @ x)


def test_the_time_evaluator_runs_the_kernel(kernel):
    c = np.zeros((4, 5), np.float32)
    timing = kernel.time_evaluator(kernel.entry_name, lw.cpu(), number=5, repeat=3)(a, b, c)
    assert len(timing.results) == 3
    assert 0 < timing.min <= timing.median
    np.testing.assert_array_equal(c, a @ b)


PARALLEL = """
    import os, numpy as np, loopwright as lw
    from concurrent.futures import ThreadPoolExecutor
    from tests.support import integers, matmul
    from tutorials.matmul import schedule_by_hand
    args = matmul(30, 40, 600)
    kernel = lw.build(schedule_by_hand(*args), args)
    def is_right(seed):
        a, b, c = integers(30, 40, seed=seed), integers(40, 600), np.empty((30, 600), "f4")
        kernel(a, b, c)
        return np.array_equal(c, np.einsum("ik,kj", a, b))
"""


@pytest.mark.parametrize("threads", ["1", "2", "7"])
def test_several_threads_call_a_parallel_kernel(threads, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_NUM_THREADS", threads)
    job = "    print(all(ThreadPoolExecutor(4).map(is_right, range(400))))"
    assert python(PARALLEL + job).strip() == "True"


def test_a_parallel_kernel_runs_after_a_fork(monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_NUM_THREADS", "3")
    job = """
    assert is_right(0)
    if not os.fork():
        os._exit(0 if is_right(1) else 1)
    print(os.wait()[1], is_right(2))
    """
    assert python(PARALLEL + job).split() == ["0", "True"]


def test_a_bad_thread_count_is_named(monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_NUM_THREADS", "many")
    with pytest.raises(lw.LoopwrightError, match="LOOPWRIGHT_NUM_THREADS must be a number"):
        lw.compile(matmul(2, 2, 2))


def test_a_call_says_how_many_threads_it_uses():
    job = """
    def running():
        return len(os.listdir("/proc/self/task"))
    a, b, c = integers(30, 40), integers(40, 600), np.empty((30, 600), "f4")
    before = running()
    for threads in (1, 4):
        kernel(a, b, c, threads=threads)
        print(running() - before, np.array_equal(c, np.einsum("ik,kj", a, b)))
    """
    assert python(PARALLEL + job).split() == ["0", "True", "3", "True"]
