"""`scan` and the other loops, against Python's own control flow."""

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np
from loopwright.transforms import staging
from tests.numpy.tracing import assert_same, replayed

rng = numpy.random.default_rng(0)
X, W = rng.normal(size=(4, 3)), rng.normal(size=(3, 3))


class InPython:
    @staticmethod
    def scan(f, state, xs, reverse=False):
        ys = [None] * len(xs)
        for n in range(len(xs))[:: -1 if reverse else 1]:
            state, ys[n] = f(state, xs[n])
        return state, np.stack(ys)

    @staticmethod
    def fori_loop(lower, upper, body, state):
        for i in range(lower, upper):
            state = body(i, state)
        return state

    @staticmethod
    def while_loop(condition, body, state):
        while condition(state):
            state = body(state)
        return state

    cond = staticmethod(lambda test, first, second, x: first(x) if test else second(x))
    checkpoint = staticmethod(lambda f: f)


def recurrent(lax, x):
    def step(state, row):
        h = np.tanh(state["h"] * x + row)
        return {"total": state["total"] + h[0], "h": h}, h * lw.stop_gradient(h)

    state, ys = lax.scan(step, {"h": x, "total": 0.0}, X * x, reverse=True)
    return state["total"] + ys[1].sum()


def indexed(lax, x):
    return lax.fori_loop(1, 3, lambda i, total: np.sin(total) + x[i] * x[i - 1], 0.5)


def branching(lax, x):
    return lax.cond(x[0] > 0, lambda y: np.sum(y * x), lambda y: np.cos(y[1]), x)


def recomputed(lax, x):
    return lax.checkpoint(lambda y, n: np.sum(np.sin(y * x) ** n))(x, 2)


@pytest.mark.parametrize("program", [recurrent, indexed, branching, recomputed])
def test_it_composes_with_every_transformation(program):
    def results(lax):
        def f(x):
            return program(lax, x)

        each = lw.vmap if lax is lw else lambda g: lambda xs: np.stack([g(x) for x in xs])
        return (
            f(np.array(X[0])),
            lw.jvp(f, (X[0],), (X[1],)),
            each(lw.grad(f))(X),
            lw.hessian(f)(X[1]),
        )

    assert_same(results(lw), wanted := results(InPython))
    assert_same(replayed(lw.grad(lambda x: program(lw, x)), np.array(X[2])), wanted[2][2])


def test_each_example_of_a_while_loop_stops_on_its_own():
    def f(lax, x):
        def body(state):
            return state[0] + 1, state[1] + abs(x[state[0]])

        return lax.while_loop(lambda s: (s[0] < 3) & (s[1] < 0.7), body, (0, 0.0))

    wanted = [numpy.array(x) for x in zip(*(f(InPython, x) for x in X), strict=True)]
    assert len(set(wanted[0])) > 1
    assert_same(lw.vmap(lambda x: f(lw, x))(X), wanted)
    assert_same(*(lw.grad(lambda x, lax=lax: f(lax, x)[1] ** 2)(X[0]) for lax in (lw, InPython)))


def test_loops_nest_and_take_traced_bounds():
    def triangle(n):
        return lw.fori_loop(0, n, lambda i, t: t + lw.fori_loop(0, i, lambda j, u: u + j, 0), 0)

    assert [triangle(n) for n in (0, 5)] == [0, 10]


def test_a_body_compiles_once_for_any_values_that_it_reads():
    def power(base):
        return lw.scan(lambda x, _: (x * base, None), np.float32(1), length=3)

    assert power(2.0) == (8, None)
    count = len(staging._calls.values())
    assert power(3.0) == (27, None) and len(staging._calls.values()) == count


def test_a_python_number_takes_the_type_of_the_state():
    total, _ = lw.scan(lambda total, x: (total + x, None), 0, np.float32([1.5, 2]))
    assert (total, total.dtype) == (3.5, np.float32)


def test_a_custom_rule_holds_inside_a_loop():
    halved = lw.custom_derivative(lambda x: x * 1)
    halved.defvjp(lambda g, result, x: g / 2)
    assert lw.grad(lambda x: lw.fori_loop(0, 3, lambda _, y: halved(y), x))(1.0) == 1 / 8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lw.scan(lambda s, x: (s, x), 0.0, (X, W)), r"\(4, 3\), \(3, 3\)"),
        (lambda: lw.scan(lambda s, x: s, 0.0, X), r"\(state, y\)"),
        (lambda: lw.scan(lambda s, x: (x, x), 0.0, X), r"float64\[\] and float64\[3\]"),
        (lambda: lw.scan(lambda s, x: (s if x[0] else -s, x), 0.0, X), "traced once"),
        (lambda: lw.fori_loop(0, 2.0, lambda i, s: s, 0), "integers, got float64"),
        (lambda: lw.vmap(lambda x: lw.cond(x[0], np.sum, np.sin, x))(X), "both branches"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        call()
