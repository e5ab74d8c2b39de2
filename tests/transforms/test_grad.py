import math

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np

close = numpy.testing.assert_allclose
X = numpy.array([0.5, -1.0, 2.0])


def test_it_goes_through_control_flow_to_any_order():
    def root(a):
        x = a
        while abs(x * x - a) > 1e-14:
            x = (x + a / x) / 2
        return x if a > 1 else -x

    close(lw.grad(root)(4.0), 0.25)
    close(lw.grad(lw.grad(root))(0.25), 2)
    close(lw.jvp(lw.grad(lw.grad(root)), (4.0,), (1.0,))[1], 3 / 8 * 4**-2.5)


def test_nested_derivatives_do_not_confuse_their_perturbations():
    assert lw.grad(lambda x: x * lw.grad(lambda y: x + y)(1.0))(1.0) == 1
    assert lw.grad(lambda x: x * lw.jvp(lambda y: x * y, (x,), (1.0,))[1])(3.0) == 6


def test_pytrees_and_several_positions():
    def f(a, unused, b, scale=1):
        return np.sum(a["w"][0] * b) * a["w"][1] * scale, {"b": b * 2}

    (db, da), (loss, aux) = lw.grad_and_loss(f, [2, 0], has_aux=True)(
        {"w": (X, 3.0), "idle": X.astype("f4")}, None, X + 1, scale=2
    )
    close(db, X * 6)
    close(da["w"][0], (X + 1) * 6)
    close([da["w"][1] * 3, aux["b"][0]], [loss, 3])
    assert da["idle"].dtype == "float32" and not da["idle"].any()


def test_gradients_are_arrays_of_their_own():
    a, b = lw.grad(lambda a, b: np.sum((a + b) * X), [0, 1])(X, X)
    a += 1
    close(b, X)
    (c,) = lw.vjp(lambda x: x, X)[1](cotangent := np.ones(3))
    c *= 2
    close(cotangent, 1)


def test_a_later_write_does_not_reach_the_tape():
    def f(x):
        total, ours, plain = 0, np.zeros(3), numpy.zeros(3)
        for n in range(3):
            ours[:] = plain[:] = n
            total = total + np.sum(x * ours + x * plain)
        return total

    close(lw.grad(f)(X), 6)
    x, scale = np.array(X), np.array(X)
    _, pullback = lw.vjp(lambda x: x * x * scale, x)
    x[:] = scale[:] = 0
    close(pullback(np.ones(3))[0], 2 * X * X)


def test_an_array_that_outlives_its_gradient_is_an_ordinary_one():
    running = np.zeros(3)

    def f(x):
        running[:] = 0.5 * running + x
        return np.sum(x)

    lw.grad(f)(X)
    lw.grad(f)(X)
    close(running, 1.5 * X)


def test_rules_of_ones_own():
    @lw.custom_derivative
    def gamma(x, times):
        return numpy.vectorize(math.gamma)(x) * times

    with pytest.raises(lw.LoopwrightError, match="gamma has no vjp rule"):
        lw.grad(lambda x: np.sum(gamma(x, 2)))(X + 2)
    gamma.defvjp(lambda g, result, x, times: (g * np.sin(x), None))
    gamma.defjvp(lambda t, result, x, times: t[0] * np.sin(x))
    first = lw.grad(lambda x: np.sum(gamma(x, 2)))
    close(first(X + 2), numpy.sin(X + 2))
    close(lw.jvp(first, (X + 2,), (X,))[1], numpy.cos(X + 2) * X)


def test_rules_and_stops_hold_under_jit():
    clipped = lw.custom_derivative(lambda x: x * 1)
    clipped.defvjp(lambda g, result, x: np.minimum(g, 1.0))
    f = lw.jit(lw.grad(lambda x: np.sum(clipped(x) * lw.stop_gradient(x))))
    close(f(X), [0.5, -1, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lw.grad(np.sin)(X), r"returns the shape \(3,\)"),
        (lambda: lw.grad(np.sin)(2), "Make it a float"),
        (lambda: lw.grad(np.sin, 1)(2.0), "argnum is 1"),
        (lambda: lw.grad(lambda x: None)(2.0), "must be an array"),
        (lambda: lw.grad(math.sin)(2.0), "would lose the derivative"),
        (lambda: lw.grad(lambda x: numpy.array(x).sum())(X), "would lose the derivative"),
        (lambda: lw.jvp(np.sin, (X,), (X[:2],)), "must have the shape"),
        (lambda: lw.vjp(lambda x: (x, x), X)[1](X), "must be nested as"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        call()
