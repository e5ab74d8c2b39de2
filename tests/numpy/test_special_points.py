"""Derivatives of orders 1 to 3 where a formula would divide by zero: right, or refused."""

import itertools
import math

import numpy
import pytest
from numpy.polynomial import Chebyshev

import loopwright as lw
import loopwright.numpy as np
from tests.powers import POINTS, assert_partial

RNG = numpy.random.default_rng(0)
Q, R = (numpy.linalg.qr(RNG.normal(size=(n, n)))[0] for n in (3, 4))
E, F = RNG.normal(size=(2, 4, 4)) / 3
S = (E + E.T)[:3, :3]
V = E[0, :3]


def forward(f, n=0):
    def derivative(*args):
        return lw.jvp(lambda x: f(*args[:n], x, *args[n + 1 :]), (args[n],), (1.0,))[1]

    return derivative


def derivatives(f, order):
    """One for each way to nest the two modes."""
    for modes in itertools.product((forward, lw.grad), repeat=order):
        found = f
        for mode in modes:
            found = mode(found)
        yield found


def function_of(case, module):
    """A number that depends on every element of the case."""

    def f(t):
        y = eval(case, {**globals(), "np": module, "la": module.linalg, "t": t})
        return module.sum(y * numpy.cos(numpy.arange(module.size(y))).reshape(module.shape(y)))

    return f


def by_interpolation(case, order):
    """From NumPy's values near 0, and not at it."""
    fit = Chebyshev.interpolate(numpy.vectorize(function_of(case, numpy)), 11, [-0.1, 0.1])
    return pytest.approx(fit.deriv(order)(0), rel=1e-5, abs=1e-6)


def with_values(*values):
    """A matrix of 3 columns with these singular values, which rounding has blurred."""
    return R[:, :3] * values @ Q


def symmetric(*values):
    return Q * values @ Q.T


def applied(function, decomposition):
    values, vectors = decomposition
    return vectors * function(values) @ vectors.T


def product(u, s, vh):
    return u * s @ vh


SMOOTH = [
    "la.det(np.ones((2, 2)) + t * np.eye(2))",
    "la.det(t * E[:1, :1]) + la.det(t * E[:2, :2]) + la.det(t * E[:3, :3]) + la.det(t * E)",
    "la.det(np.stack([R * ([1, 2, 3][:n] + [0] * (4 - n)) @ R.T for n in range(4)]) + t * E)",
    "la.det(np.diag([3.0, 1e-9, 1e-14, 0]) + np.sin(t) * E + t * t * F)",
    "la.det(np.eye(4) + t * E)",
    "la.slogdet(np.eye(4) + t * E)[1]",
    "la.pinv(np.outer(V + t, E[1] - t * F[0]))",
    "la.pinv(with_values(2, 1.5, 0.5) + t * E[:, :3], rcond=0.5)",
    "la.pinv(with_values(2, 2, 0.5).T + t * E[:3], rtol=0.5)",
    "la.lstsq(with_values(2, 0.7, 0.5) + t * E[:, :3], F[0] + t, rcond=0.6)[0]",
    "la.svdvals(np.diag([3.0, 1, 0]) + t * S) ** 2",
    "la.norm(np.array([1.0, 0, 0]) + t * V, 4)",
    "np.prod(np.array([[0.0, 0, 2], [0, 0, 0], [0, 1, 2]]) + t * S, 1)",
    "np.cumprod(np.array([2.0, 0, 0, 0]) + t * E[0])",
    "np.vander(t * V, 5)",
    "t ** np.arange(5.0)",
    "(4 + t) ** t + (2 - t) ** (1 + t) + (3 + t) ** (2 + t)",
    "np.sinc(t * V + [0, 1, 0.5 / math.pi])",
    "np.logaddexp(t, -2 * t) + np.logaddexp2(1 + t, 1.0) + np.logaddexp(t, -np.inf)",
    "np.hypot(t, 1 + t) + np.hypot(-2.0, t)",
    "np.arctan2(t, 1 + t) + np.arctan2(1 - t, t) + np.arctan(t)",
    "np.sinh(t) + np.cosh(t) + np.arcsinh(t) + np.arctanh(t) + np.arcsin(t) + np.tan(t)",
    "np.expm1(t) + np.log1p(t) + np.log2(4 + t) + np.log10(1000 + t) + np.cbrt(t - 8)",
    "np.var(1 + t * V)",
    "np.log(np.sum(np.exp(t * V - np.max(t * V)))) + np.max(t * V)",
]


@pytest.mark.parametrize("case", SMOOTH)
def test_a_smooth_function_has_every_derivative(case):
    for order in (1, 2, 3):
        wanted = by_interpolation(case, order)
        for derivative in derivatives(function_of(case, np), order):
            assert derivative(0.0) == wanted


# Smooth functions of parts that are not, each with the order up to which it must not be refused.
COMPOSED = {
    "la.norm(t * V) ** 2": 1,
    "la.norm(t * V, 4) ** 4": 1,
    "la.norm(t * S) ** 2": 1,
    "la.norm(t * t * V)": 1,
    "np.std(1 + t * V) ** 2": 1,
    "np.hypot(t, 2 * t) ** 2": 1,
    "np.sqrt(t**4)": 0,
    "np.sum(la.eigvalsh(np.eye(3) + t * S) ** 3)": 1,
    "np.sum(la.eigvalsh(t * (1 - np.eye(3))) ** 2)": 1,
    "np.sum(np.exp(la.eigvalsh(symmetric(1, 1, 3) + t * S)))": 1,
    "la.eigh(symmetric(0, 0, 3) + t * S)[1][:, -1] ** 2": 1,
    "applied(np.sqrt, la.eigh(symmetric(1, 1, 3) + t * S))": 0,
    "applied(np.sin, la.eigh(t * S))": 0,
    "np.sum(la.svdvals(with_values(2, 2, 1) + t * E[:, :3]) ** 4)": 1,
    "np.sum(la.svdvals(with_values(2, 1, 0) + t * E[:, :3]) ** 2)": 1,
    "la.norm(np.eye(3) + t * S, 'nuc')": 1,
    "la.norm(np.outer(V, V) + t * S / 9, 2)": 1,
    "la.svd(with_values(2, 1, 0) + t * E[:, :3], False)[2][-1] ** 2": 1,
    "product(*la.svd(np.eye(3) + t * E[:3, :3]))": 0,
    "product(*la.svd(np.diag([2.0, 1, 0]) + t * E[:3, :3]))": 3,
    "product(*la.svd(with_values(2, 1, 0) + t * E[:, :3], False))": 0,
    "product(*la.svd(with_values(2, 1, 0).T + t * E[:3], False))": 0,
}


@pytest.mark.parametrize("case", COMPOSED)
def test_a_derivative_through_a_kink_is_right_or_refused(case):
    for order in (1, 2, 3):
        wanted = by_interpolation(case, order)
        for derivative in derivatives(function_of(case, np), order):
            try:
                found = derivative(0.0)
            except lw.LoopwrightError:
                found = math.nan
            assert found == wanted or (math.isnan(found) and order > COMPOSED[case])


@pytest.mark.parametrize(("x", "y"), POINTS)
def test_each_partial_derivative_of_a_power(x, y):
    for order in (1, 2, 3):
        for places in itertools.product((0, 1), repeat=order):
            for modes in itertools.product((forward, lw.grad), repeat=order):
                derivative = np.power
                for mode, n in zip(modes, places, strict=True):
                    derivative = mode(derivative, n)
                assert_partial(derivative(x, y), x, y, places)


@pytest.mark.parametrize("size", [1e200, 1e-200, numpy.float32(1e-30), numpy.float16(300)])
def test_an_angle_has_a_gradient_where_the_squares_are_out_of_range(size):
    found = lw.grad(np.arctan2, [0, 1])(3 * size, 4 * size)
    numpy.testing.assert_allclose(numpy.float64(found) * size, [0.16, -0.12], 1e-3)


def test_the_hessian_of_a_determinant_does_not_depend_on_the_scale():
    for scale, dtype in ((1e-40, "f8"), (1e40, "f8"), (1e-9, "f4")):
        a = numpy.diag([scale, 0, 0]).astype(dtype)
        second = lw.grad(lambda a: lw.grad(np.linalg.det)(a)[1, 1])(a)
        assert second.dtype == dtype
        numpy.testing.assert_allclose(second / scale, numpy.diag([0, 0, 1]), atol=1e-6)


def test_equal_eigenvalues_share_a_gradient():
    top = lw.grad(lambda a: np.linalg.eigvalsh(a)[-1])
    numpy.testing.assert_allclose(top(numpy.diag([2.0, 1, 2])), numpy.diag([0.5, 0, 0.5]))
    assert not lw.grad(np.linalg.norm)(numpy.zeros((2, 3)), "nuc").any()


def test_a_compiled_function_checks_for_repeated_eigenvalues_on_each_call():
    slope = lw.grad(lambda a: np.sum(applied(np.sqrt, np.linalg.eigh(a)) * S))
    curvature = lw.grad(lambda a: np.sum(lw.grad(lambda b: np.linalg.eigvalsh(b)[0] ** 2)(a) * S))
    for f, message in ((slope, "vectors of"), (curvature, "no second derivative")):
        compiled = lw.jit(f)
        numpy.testing.assert_allclose(compiled(symmetric(1, 2, 3)), f(symmetric(1, 2, 3)))
        with pytest.raises(lw.LoopwrightError, match=f"{message} .*at repeated eigenvalues"):
            compiled(symmetric(1, 1, 3))
