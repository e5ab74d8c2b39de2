"""Python's operators on whole tensors, against the same expressions on NumPy arrays."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import ops, te
from tests.support import integers, plainly

A, B = te.placeholder((3, 1, 5), name="A"), te.placeholder((4, 1), name="B")
N, S = te.placeholder((5,), "int16", name="N"), te.placeholder((), "float64", name="S")
VALUES = {
    A: integers(3, 1, 5) + 0.5,
    B: integers(4, 1) + 5,
    N: integers(5, dtype="int16"),
    S: np.array(0.3),
}


def computed(*outputs):
    return plainly([*VALUES, *outputs], *VALUES.values())


def test_operators_broadcast_and_promote():
    def results(a, b, n, s):
        floats = [a + b, a - b, a * b, a / b, a // b, a % b, b**a, a * s, s - b, s * 2 + s]
        numbers = [a * 2, 2 - a, 1 / a, 7 // b, 7 % b, 2**b, a**2, np.float32(3) * a, -a, abs(a)]
        bits = [n & 6, 1 | n, n ^ n, ~n, n << 2, 64 >> abs(n), n * a, n.astype("float32") / 4]
        return floats + numbers + bits

    for got, wanted in zip(computed(*results(*VALUES)), results(*VALUES.values()), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-6, strict=True)


def test_a_size_is_an_extent_and_an_operand():
    n = te.var("n")
    X, Row = te.placeholder((n, 2), name="X"), te.placeholder((n, 1), name="Row")
    x, row = integers(7, 2), integers(7, 1)
    got = lw.compile([X, Row, n * X - Row / n])(x, row)
    np.testing.assert_allclose(got, 7 * x - row / 7, 1e-6)


def test_it_is_the_program_that_ops_gives():
    assert te.Program([A, B, -A * B]).key == (
        te.Program([A, B, ops.multiply(ops.negative(A), B)]).key
    )


def test_it_has_a_gradient():
    (slope,) = te.gradient(ops.sum(A * A / B), [B])
    wanted = -(VALUES[A] ** 2).sum() / VALUES[B] ** 2
    np.testing.assert_allclose(computed(slope), wanted, 1e-6)


def test_a_tensor_with_no_dimensions_stands_for_its_element():
    def element(i):
        picked = te.if_then_else((S > 0) & (N[i] < S), te.max(S, 0.7), te.hypot(S, 0.1))
        return N[i] * S + S / (i + 1) + te.exp(S) + (S * 2) ** i + picked

    s, n, i = VALUES[S], VALUES[N], np.arange(5)
    wanted = n * s + s / (i + 1) + np.exp(s) + (s * 2) ** i + np.where(n < s, 0.7, np.hypot(s, 0.1))
    np.testing.assert_allclose(computed(te.compute((5,), element)), wanted, 1e-14)


def test_equality_is_still_identity():
    assert A in [B, S, A]
    assert A != B


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: A + te.placeholder((4,)), r"\(3, 1, 5\) and \(4,\) do not broadcast"),
        (lambda: N + te.placeholder((te.var("m"),)), "5 may not be m"),
        (lambda: N / 2, "Use //"),
        (lambda: A & 1, "needs integers"),
        (lambda: A + np.ones(5), "te.constant"),
        (lambda: np.ones(5) * A, "te.constant"),
        (lambda: A < B, "Read an element"),
        (lambda: te.compute((5,), lambda i: N[i] + N), "Read an element"),
        (lambda: te.compute((5,), lambda i: N * i), "Read an element"),
        (lambda: te.compute((5,), lambda i: N + 1), "Read an element"),
        (lambda: te.placeholder((2**30, 1)) + te.placeholder((2**30,)), "more than 2"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        mistake()
