"""Integers of any types compare by their true values, at every level. Python is the oracle."""

import functools
import itertools
import operator

import numpy as np
import pytest

import loopwright as lw
import loopwright.numpy
from loopwright import graph as G
from loopwright import ops, te
from tests.graph.support import graph_of
from tests.numpy.tracing import assert_same, replayed, traced
from tests.support import elementwise, plainly
from tests.te.test_arithmetic import INTEGERS

ORACLES = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "maximum": max,
    "minimum": min,
}
COMPARISONS = list(ORACLES)[:6]
NUMBERS = [s * 2**n + d for n in (0, 7, 8, 31, 32, 53, 63, 64) for s in (1, -1) for d in (-1, 0, 1)]
OUTSIDE = [-1, 256, -129, 2**63, 2**64, -(2**63) - 1, 10**400]


def values(dtype):
    return np.array([n for n in NUMBERS if lw.dtypes.parse(dtype).holds(n)], dtype)


def assert_true(got, name, a, b):
    """A minimum is the true one, converted to the common type."""
    wanted = np.frompyfunc(ORACLES[name], 2, 1)(*(np.asarray(x).astype(object) for x in (a, b)))
    np.testing.assert_array_equal(got, (wanted % 2**64).astype("u8").astype(got.dtype), name)


@pytest.mark.parametrize("first", ["bool", *INTEGERS])
@pytest.mark.parametrize("second", ["bool", *INTEGERS])
def test_every_pair_of_types_folds(first, second):
    a, b = values(first)[:, None], values(second)
    for name in ORACLES:
        assert_true(getattr(G, name)(a, b), name, a, b)
        assert_same(traced(getattr(lw.numpy, name), a, b), getattr(np, name)(a, b), 0)


@pytest.mark.parametrize(
    "dtypes", [("int8", "uint8"), ("uint32", "int8"), ("int64", "uint64"), ("uint64", "int32")]
)
def test_kernels(dtypes):
    a, b = (x.ravel() for x in np.meshgrid(*map(values, dtypes)))
    A, B = (te.placeholder(x.shape, x.dtype) for x in (a, b))
    by_ops = plainly([A, B, *(getattr(ops, name)(A, B) for name in ORACLES)], a, b)
    graph = graph_of(lambda x, y: G.stack([getattr(G, name)(x, y) for name in ORACLES]), a, b)
    for results in (by_ops, *graph.compile().run([a, b])):
        for name, got in zip(ORACLES, results, strict=True):
            assert_true(got, name, a, b)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int64", "uint64"])
def test_python_integers_out_of_range(dtype):
    a, cases = values(dtype), list(itertools.product(COMPARISONS, OUTSIDE))
    for order in (lambda x, n: (x, n), lambda x, n: (n, x)):
        kernels = elementwise(lambda x: [ORACLES[f](*order(x, n)) for f, n in cases], a)  # noqa: B023
        for (name, n), compiled in zip(cases, kernels, strict=True):
            function = getattr(lw.numpy, name)
            (by_numpy,) = traced(lambda x: function(*order(x, n)), a)  # noqa: B023
            for got in (compiled, getattr(G, name)(*order(a, n)), by_numpy):
                assert_true(got, name, *order(a, n))


def test_a_bound_beyond_the_type_clips_nothing_or_is_refused():
    a, A = np.uint8([0, 7, 255]), te.placeholder((3,), "uint8")
    assert plainly([A, ops.clip(A, -1, 300)], a).tolist() == G.clip(a, -1, 300).tolist() == [*a]
    for refused in (lambda: ops.maximum(A, 300), lambda: G.minimum(-1, a)):
        with pytest.raises(lw.LoopwrightError, match="does not fit in uint8"):
            refused()


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint32", "uint64"])
def test_an_index_beside_data(dtype):
    A, a = te.placeholder((4,), dtype), np.ones(4, dtype)
    B = te.compute((4,), lambda i: ((i - 1) * 2**32 < A[i], (i - 1) * 2**32 < te.const(1, dtype)))
    np.testing.assert_array_equal(plainly([A, *B], a), [[True, True, False, False]] * 2)


def test_a_quotient_of_mixed_signs_keeps_its_sign():
    A, B = te.placeholder((1,), "int8"), te.placeholder((1,), "uint8")
    assert plainly([A, B, ops.divide(A, B), ops.divide(B, -400)], [-6], [200]) == [
        np.float32(-0.03),
        -0.5,
    ]


def test_jit_on_both_64_bit_types():
    def f(np, x, y):
        return x < y, np.array_equal(x[2:], y[2:]), x == y

    a, b = np.uint64([2**63, 5, 2**53 + 1]), np.int64([-1, 6, 2**53])
    assert_same(replayed(lambda x, y: f(lw.numpy, x, y), a, b), f(np, a, b), 0)


def test_jit_with_a_python_integer():
    def f(np, x, n):
        return x < n, x == n, np.clip(x, -n, n)

    a, compiled = (
        np.uint8([0, 44, 255]),
        functools.partial(replayed, lambda x, n: f(lw.numpy, x, n)),
    )
    for n in (1, 2, 3, 4, 300, 256, 44):
        assert_same(compiled(a, n), f(np, a, n), 0)


def test_updates_at_indices_do_not_wrap_before_they_are_compared():
    def f(np, x, y):
        np.maximum.at(x := x.copy(), [2, 0, 0], y)
        return x

    a, b = np.int8([1, 2, 3]), np.int64([-200, -250, 0])
    assert_same(replayed(lambda x, y: f(lw.numpy, x, y), a, b), f(np, a, b), 0)
