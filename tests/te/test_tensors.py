import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.support import automatically, integers, plainly

A = te.placeholder((4, 6), name="A")
N = te.placeholder((4,), "int32", name="N")
k = te.reduce_axis((0, 6), name="k")


def test_tensors_describe_themselves():
    B = te.compute((4,), lambda row: te.sum(A[row, k], axis=k), name="B")
    assert (B.shape, B.dtype, B.name, B.ndim) == ((4,), "float32", "B", 1)
    assert [axis.name for axis in (*B.op.axis, *B.op.reduce_axis)] == ["row", "k"]
    assert list(B.op.input_tensors) == [A]
    assert B.op.output(0) is B


def test_the_three_ways_to_read_an_element_are_one():
    assert A[1, 2] is A[1][2] is A(1, 2)


def test_a_whole_float_counts_as_an_extent():
    assert te.placeholder((64 / 32,)).shape == (2,)


@pytest.mark.parametrize("run", [plainly, automatically])
@pytest.mark.parametrize(("ours", "theirs"), [(te.sum, np.sum), (te.min, np.min), (te.max, np.max)])
def test_reductions_match_numpy(run, ours, theirs):
    a = integers(4, 6)
    B = te.compute((4,), lambda i: ours(A[i, k], axis=k) + i)
    np.testing.assert_array_equal(run([A, B], a), theirs(a, axis=1) + np.arange(4))


def test_a_constant_is_a_copy_that_calls_do_not_pass():
    a, bias = integers(4, 6), integers(6)
    expected = a + 2 * bias
    Bias = te.constant(bias)
    bias[:] = 0
    Twice = te.compute((6,), lambda j: Bias[j] * 2)
    B = te.compute((4, 6), lambda i, j: A[i, j] + Twice[j])
    np.testing.assert_array_equal(plainly([A, B], a), expected)
    assert "* 2" not in str(lw.lower(te.create_schedule(B), [A, B]).kernel)


@pytest.mark.parametrize(
    ("expr", "dtype"),
    [
        (N[0] + A[0, 0], "float32"),
        (N[0] * 0.5, "float32"),
        (N[0].astype("int8") + 1, "int8"),
        (N[0].astype("int8") + N[0], "int32"),
        (A[0, 0].astype("float64") * 2.0 + A[0, 0], "float64"),
        (k + 1, "int32"),
        (A[0, 0] < 1, "bool"),
    ],
    ids=str,
)
def test_promotion(expr, dtype):
    assert expr.dtype == dtype


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: te.placeholder((2, -1)), "negative extent"),
        (lambda: te.placeholder((2.5,)), "must be an integer"),
        (lambda: te.placeholder((2,), "complex64"), "unsupported dtype"),
        (lambda: A[0, 0, 0], "takes 2 indices, got 3"),
        (lambda: A[0] + 1, "takes 2 indices"),
        (lambda: A[0.5, 0], "must be an integer"),
        (lambda: N[0] / 2, "Use //"),
        (lambda: te.compute((4,), lambda i: 0 < i < 3), "te.all"),
        (lambda: te.compute((4,), lambda i, j: 0), "a function of 1 indices"),
        (lambda: te.compute((4,), lambda i: A[i, k]), "Reduce over it"),
        (lambda: te.compute((4,), lambda i: te.sum(A[i, 0], axis=i)), "te.reduce_axis"),
        (lambda: te.compute((4,), lambda i: A), "Read an element"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        mistake()
