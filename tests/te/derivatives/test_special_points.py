"""Derivatives that must agree with themselves on a winner, and those of powers near zero."""

import itertools
import os
import random

import numpy as np
import pytest

import loopwright as lw
from loopwright import ops, te
from tests.fuzz.schedules import random_schedule
from tests.powers import POINTS, assert_partial
from tests.support import automatically, plainly, run

SCHEDULES = int(os.environ.get("FUZZ_EXAMPLES", 200)) // 200
N = 37
X, W = te.placeholder((N, N), name="X"), te.placeholder((N,), name="W")


def reduced(reducer, term):
    k = te.reduce_axis((0, N), "k")
    return te.compute((N,), lambda i: reducer(term(i, k), axis=k))


def staged(term):
    terms = te.compute((N, N), term, "terms")
    return lambda i, k: terms[i, k]


def scattered(term):
    start = te.compute((N,), lambda i: te.const(-np.inf))
    return te.scatter(start, (N, N), lambda k, i: (i, term(i, k)), te.max)


def with_position(term, axis):
    def better(x, y):
        wins = (x[0] > y[0]) | ((x[0] == y[0]) & (x[1] < y[1]))
        return tuple(te.if_then_else(wins, a, b) for a, b in zip(x, y, strict=True))

    argmax = te.comm_reducer(better, lambda a, b: (te.min_value(a), te.max_value(b)))
    return argmax((term, axis), axis=axis)[0]


def squared(i, k):
    return X[i, k] + W[k] * W[k]


def against_a_copy():
    peak = reduced(te.max, squared)
    return reduced(te.max, lambda i, k: te.max(squared(i, k), peak[i]))


WINNERS = {
    "max": (lambda: reduced(te.max, squared), np.square),
    "min": (lambda: ops.negative(reduced(te.min, lambda i, k: -X[i, k] - W[k] * W[k])), np.square),
    "staged": (lambda: reduced(te.max, staged(squared)), np.square),
    "cubed": (lambda: reduced(te.max, lambda i, k: X[i, k] + W[k] ** 3), lambda w: w**3),
    "exp": (lambda: reduced(te.max, lambda i, k: X[i, k] + te.exp(W[k])), np.exp),
    "guarded": (
        lambda: reduced(te.max, lambda i, k: X[i, k] + te.if_then_else(k > 4, W[k] * W[k], 0.0)),
        lambda w: np.where(np.arange(N) > 4, w * w, 0),
    ),
    "scatter": (lambda: scattered(squared), np.square),
    "reducer": (lambda: reduced(with_position, squared), np.square),
    "both sides": (against_a_copy, np.square),
}


@pytest.mark.parametrize("name", WINNERS)
def test_no_schedule_loses_the_winner_of_a_maximum(name):
    build, of_w = WINNERS[name]
    output, rng = build(), np.random.default_rng(0)
    head, tangent = te.placeholder((N,), name="head"), te.placeholder((N, N), name="tangent")
    results = [*te.gradient(output, X, head), te.jvp(output, X, tangent)]
    args = [X, W, head, tangent, *results]
    x, w, h, t = arrays = [rng.standard_normal(arg.shape, "f4") for arg in args[:4]]
    wins = np.eye(N)[(x + of_w(w)).argmax(1)]
    found = [automatically(args, *arrays)]
    for seed in range(SCHEDULES):
        try:
            found.append(run(random_schedule(random.Random(seed), results), args, *arrays))
        except lw.ScheduleError:
            continue
    for backward, forward in found:
        np.testing.assert_allclose(backward, wins * h[:, None], 1e-5)
        np.testing.assert_allclose(forward, (wins * t).sum(1), 1e-5)


def test_terms_that_tie_share_the_gradient_whatever_their_rounding():
    w = np.random.default_rng(0).standard_normal(N, "f4")
    w[[3, 17, 36]] = 4.1
    x = np.broadcast_to(np.linspace(0, 1, N, dtype="f4")[:, None], (N, N))
    found = automatically([X, W, *te.gradient(ops.sum(reduced(te.max, squared)), X)], x, w)
    np.testing.assert_allclose(found, np.broadcast_to(w > 4, (N, N)) / 3, 1e-6)


def test_more_halves_may_tie_than_a_half_can_count():
    A = te.placeholder((4096,), "float16")
    found = plainly([A, *te.gradient(ops.max(A), A)], np.ones(4096))
    np.testing.assert_array_equal(found, np.float16(1 / 4096))


@pytest.mark.parametrize("is_forward", [False, True])
def test_each_partial_derivative_of_a_power(is_forward):
    operands = [te.placeholder((len(POINTS),)) for _ in range(2)]
    ones, found = te.constant(np.ones(len(POINTS), "f4")), {(): ops.power(*operands)}
    for order in (1, 2, 3):
        for *before, n in itertools.product((0, 1), repeat=order):
            given = found[tuple(before)], operands[n], ones
            found[*before, n] = te.jvp(*given) if is_forward else te.gradient(*given)[0]
    results = plainly([*operands, *found.values()], *np.transpose(POINTS))
    for places, values in zip(found, results, strict=True):
        for (x, y), value in zip(POINTS, values, strict=True):
            assert_partial(value, x, y, places)


@pytest.mark.parametrize("exponent", [0, 1, 3])
def test_a_whole_power_is_a_polynomial_even_at_zero(exponent):
    A, ones = te.placeholder((3,)), te.constant(np.ones(3, "f4"))
    found, x = [te.compute((3,), lambda i: te.power(A[i], exponent))], np.array([0, 1e-30, -2])
    for _ in range(5):
        found += te.gradient(found[-1], A, ones)
    for order, values in enumerate(plainly([A, *found], x)):
        wanted = np.polynomial.Polynomial.basis(exponent).deriv(order)(x)
        np.testing.assert_allclose(values, wanted, atol=1e-37)
