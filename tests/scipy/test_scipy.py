"""Each function against SciPy, and its derivatives against finite differences and under `vmap`."""

import runpy

import numpy
import pytest
import scipy.integrate
import scipy.linalg
import scipy.signal
import scipy.special
import scipy.stats

import loopwright as lw
import loopwright.numpy as np
import loopwright.scipy as ours
from tests.numpy.tracing import assert_same, replayed
from tests.support import ROOT

rng = numpy.random.default_rng(0)
X = rng.uniform(0.2, 0.8, (3, 3))
UNARY = """gammaln gamma rgamma gammasgn digamma erf erfc erfcx erfinv erfcinv ndtr log_ndtr ndtri
expit log_expit logit j0 j1 y0 y1 i0 i1 k0 k1 i0e i1e logsumexp softmax log_softmax"""
SHAPES = dict.fromkeys(("norm", "cauchy", "laplace", "logistic", "uniform", "expon"), "")
SHAPES |= {"t": "3,", "gamma": "2.5,", "chi2": "3,", "beta": "2, 3,", "lognorm": "x[0],"}
COUNTS = {"poisson": "x", "binom": "2, x", "bernoulli": "x"}
CASES = [
    *(f"special.{name}(x)" for name in UNARY.split()),
    *(f"special.{name}(x, x[0])" for name in ("beta", "betaln", "xlogy", "xlog1py")),
    *(
        f"special.{x}(2, x + 1)"
        for x in ["jv", "yv", "yn", "iv", "kv", "ive", "gammainc", "gammaincc", "polygamma"]
    ),
    "special.betainc(2, 3, x) + special.multigammaln(x + 2, 3) + special.xlogy(0, x * 0)",
    "special.logsumexp(x * 900, 1, x * [1, 0, 2], keepdims=True) / 900",
    *(
        f"stats.{name}.{method}(x * 3 - 1, {shapes} x[1] / 4, scale=x[2] + 0.5)"
        for name, shapes in SHAPES.items()
        for method in ("pdf", "cdf", "sf")
    ),
    *(f"stats.norm.{method}(x * 9, x[1])" for method in ("logpdf", "logcdf", "logsf")),
    "stats.t.logpdf(x, x[0] * 9) + stats.gamma.logpdf(x, x[1]) + stats.beta.logpdf(x, x.T, x[2])",
    *(
        f"stats.{name}.{method}(np.array([-1, 0, 0.5, 1, 2, 3])[:, None, None], {shapes})"
        for name, shapes in COUNTS.items()
        for method in ("pmf", "cdf", "sf")
    ),
    "stats.multivariate_normal.logpdf(x, x[0], x @ x.T + np.eye(3))",
    "stats.multivariate_normal.pdf(x[1], x[2], x[0])",
    "stats.multivariate_normal.pdf(x[0], cov=x[0, 0]) + stats.multivariate_normal.pdf(x[1], 1)",
    "stats.multivariate_normal.entropy(x[0], x @ x.T + np.eye(3))",
    "stats.dirichlet.logpdf(x / x.sum(0), x[0] * 5) + stats.dirichlet.pdf(x[0, :2] / 2, x[1])",
    "linalg.solve_triangular(x, x[0]) + linalg.solve_triangular(x, x, 'T', True, True)",
    "linalg.cho_solve(linalg.cho_factor(x @ x.T + np.eye(3)), x[0])",
    "linalg.cho_solve((linalg.cholesky(x @ x.T + np.eye(3), True), True), x)",
    "linalg.lu_factor(x + np.eye(3)[::-1])[0]",
    *(f"linalg.lu_solve(linalg.lu_factor(x + np.eye(3)[[1, 2, 0]]), x[0], {n})" for n in (0, 1)),
    "linalg.expm(x) + linalg.sqrtm(x + np.eye(3))",
    "linalg.solve(x + np.eye(3), x) + linalg.inv(x + np.eye(3)) + linalg.det(x)",
    *(f"signal.convolve(x, x[:2, 1:], '{mode}')" for mode in ("full", "same", "valid")),
    *(f"signal.correlate(x[:2, 1:], x, '{mode}')" for mode in ("full", "same", "valid")),
]


def function_of(case, package, module):
    parts = {name: getattr(package, name) for name in ours.__all__}
    return eval(f"lambda x: {case}", {"np": module, **parts})


@pytest.mark.parametrize("case", CASES)
def test_values_and_derivatives_in_every_mode(case):
    function, wanted = function_of(case, ours, np), function_of(case, scipy, numpy)
    u, v = rng.normal(size=(2, 3, 3))

    def loss(f):
        return lambda x: np.sum(np.sin(f(x) / 4 + 1))

    def difference(f, direction):
        return (f(X + 1e-6 * direction) - f(X - 1e-6 * direction)) / 2e-6

    assert_same([function(np.array(X)), lw.jvp(function, (X,), (u,))[0]], [wanted(X)] * 2)
    assert_same(lw.vmap(function)(numpy.stack([X, X.T])), numpy.stack([wanted(X), wanted(X.T)]))
    slope, gradient = difference(loss(wanted), u), lw.grad(loss(function))
    assert_same([lw.jvp(loss(function), (X,), (u,))[1], np.vdot(gradient(X), u)], [slope] * 2, 1e-5)
    assert_same(np.tensordot(lw.hessian(loss(function))(X), v), difference(gradient, v), 1e-4)


def test_a_likelihood_is_replayed():
    def likelihood(p):
        return np.sum(ours.stats.gamma.logpdf(X, p[0], scale=p[1])) + ours.special.gammaln(p[0])

    assert_same(replayed(lw.grad(likelihood), np.array(X[0])), lw.grad(likelihood)(X[0]))


def test_draws_are_not_frozen_by_jit():
    draw = lw.jit(lambda x: x + ours.stats.norm.rvs())
    assert len({float(draw(np.zeros(2))[0]) for _ in range(4)}) == 4


def test_invalid_parameters_give_nan():
    assert numpy.isnan(
        lw.vmap(lambda s: ours.stats.gamma.pdf(1, s[0], scale=s[1]))(np.array([[-1.0, 1], [1, -1]]))
    ).all()


def test_what_has_no_derivative_says_so():
    with pytest.raises(lw.LoopwrightError, match="gammainc has no derivative by its argument 0"):
        lw.grad(ours.special.gammainc)(1.0, 2.0)
    with pytest.raises(lw.LoopwrightError, match="falls back"):
        lw.grad(ours.stats.norm.ppf)(0.3)


@pytest.mark.parametrize("start", [0.0, 1.5])  # from 0, the solution alone would allow huge steps
def test_an_ode_has_the_derivatives_of_its_closed_form(start):
    def solved(x):
        slope = lambda y, t, own, sign: sign * own["rate"] * t * y  # noqa: E731
        return ours.integrate.odeint(slope, x[0], x[2:], ({"rate": x[1]}, -1), rtol=1e-10)[:, 0]

    def closed(x):
        return x[0] * np.exp(-x[1] * (x[2:] ** 2 - x[2] ** 2) / 2)

    x = numpy.array([start, 2.0, 0.3, 0.8, 1.4])
    assert_same(*(lw.jvp(f, (x,), (x + 1,)) for f in (solved, closed)), 1e-6)
    gradients = [lw.grad(lambda x, f=f: np.sum(np.sin(f(x) + 1))) for f in (solved, closed)]
    assert_same(*(lw.jvp(f, (x,), (x + 1,)) for f in gradients), 1e-5)


def test_the_tutorial_finds_the_parameters():
    names = runpy.run_path(ROOT / "tutorials" / "likelihood.py")
    assert_same(names["fit"].x, names["truth"], 0.05)
    numpy.testing.assert_allclose(names["errors"], names["robust"], 0.1)
