"""Symbolic shapes and scalar arguments, and sizes at the extremes."""

import mmap

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.support import automatically, call, chain, integers, matmul, plainly, python

n, m = te.var("n"), te.var("m")


def test_one_parallel_vectorized_build_serves_every_size():
    args = matmul(n, te.var("depth"), m)
    kernel = lw.compile(args)
    assert " x float>" in kernel.get_source()
    for rows, depth, columns in [(1, 1, 1), (0, 3, 4), (5, 0, 2), (7, 300, 33), (130, 70, 1030)]:
        a, b = integers(rows, depth), integers(depth, columns)
        np.testing.assert_array_equal(call(kernel, args, a, b, shapes=[(rows, columns)]), a @ b)


def test_sizes_that_disagree_are_named():
    A, _, C = chain(n, n + 1)
    with pytest.raises(lw.LoopwrightError, match=r"\(n, n \+ 1\), which here is \(3, 4\), got"):
        lw.compile([A, C])(np.zeros((3, 4), "f4"), np.zeros((3, 5), "f4"))


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float32", "int8", "int32", "uint64", "bool"]
)
def test_a_scalar_argument(dtype):
    scale, A = te.var("scale", dtype), te.placeholder((n,), dtype)
    B, a = te.compute((n,), lambda i: A[i] * scale), np.arange(11).astype(dtype)
    value = True if dtype == "bool" else 3
    assert automatically([scale, A, B], value, a, shapes=[(11,)]).tolist() == (a * value).tolist()


def test_a_size_that_no_call_gives_is_an_error():
    with pytest.raises(lw.LoopwrightError, match="Add n to the argument list"):
        lw.compile([te.compute((4,), lambda i: i + n)])


@pytest.mark.parametrize("run", [plainly, automatically])
def test_an_empty_tensor(run):
    A, _, C = chain(0, 10)
    assert run([A, C], np.zeros((0, 10))).shape == (0, 10)


def test_an_index_past_two_to_the_31():
    size = 2**31 + 8
    Full = te.compute((size,), lambda i: te.if_then_else(i >= 2**31, 7, 1).astype("uint8"))
    array = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
    lw.compile([Full])(array)
    assert array[-10:].tolist() == [1, 1, *[7] * 8]


def test_running_out_of_memory_is_an_error():
    job = """
        import resource, numpy as np, loopwright as lw
        from loopwright import te
        n = te.var("n")
        Huge, k = te.compute((n, n), lambda i, j: i + j), te.reduce_axis((0, n))
        Trace = te.compute((), lambda: te.sum(Huge[k, k], axis=k))
        kernel, out = lw.build(te.create_schedule(Trace), [n, Trace]), np.zeros((), "i4")
        resource.setrlimit(resource.RLIMIT_AS, (2**34, 2**34))
        for size in (10**5, 2**31 - 1, 3):
            try:
                print(kernel(size, out) or out)
            except lw.LoopwrightError as error:
                print("out of memory" in str(error))
    """
    assert python(job).split() == ["True", "True", "6"]
