"""Mirrors `scipy.stats`: the densities and distribution functions of the common distributions.

`norm`, `t`, `cauchy`, `laplace`, `logistic`, `uniform`, `expon`, `gamma`, `chi2`, `beta` and
`lognorm` have `pdf`, `cdf` and `sf`, and their logarithms. `poisson`, `binom` and `bernoulli` have
`pmf` in place of `pdf`. `multivariate_normal` and `dirichlet` have `pdf` and `logpdf`.
"""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

import scipy.stats as _original

from loopwright import numpy as np
from loopwright.numpy._core.fallbacks import fall_back
from loopwright.numpy._core.pytrees import Function
from loopwright.scipy import special as sp
from loopwright.scipy._mirrors import counterpart, instead_of, mirroring

__all__: list[str] = []
__getattr__ = mirroring(_original)

_LOG_TAU = math.log(2 * math.pi)

# What the shape parameters must satisfy, unless they are all positive.
_VALID: dict[str, Function] = {
    "poisson": lambda mu: [mu >= 0],
    "binom": lambda n, p: [n >= 0, np.floor(n) >= n, p >= 0, p <= 1],
    "bernoulli": lambda p: [p >= 0, p <= 1],
}


class _Distribution:
    """One of SciPy's distributions, with traced forms of some of its methods."""

    def __init__(self, name: str, **methods: Function) -> None:
        self._original = getattr(_original, name)
        for method, traced in methods.items():
            setattr(self, method, instead_of(getattr(self._original, method))(traced))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return counterpart(getattr(self._original, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return fall_back(self._original, args, kwargs, "a frozen distribution")


def _are_positive(*shapes: Any) -> list[Any]:
    return [x > 0 for x in shapes]


def _mirrored(f: Function) -> Function:
    return lambda z, *shapes: f(-z, *shapes)


def _exp_of(f: Function) -> Function:
    return lambda *args, **kwargs: np.exp(f(*args, **kwargs))


def _log_of(f: Function) -> Function:
    return lambda *args, **kwargs: np.log(f(*args, **kwargs))


def _evaluated(
    name: str, formula: Function, ends: Any, outside: Any, x: Any, *args: Any, **kwargs: Any
) -> Any:
    """Applies `formula(standard x, *shapes)` between the `ends`, and gives `outside` beyond."""
    original = getattr(_original, name)
    shapes, loc, scale = original._parse_args(*args, **kwargs)
    shapes, scale = [np.asarray(n, float) for n in shapes], np.asarray(scale, float)
    z, (low, high) = (np.asarray(x, float) - loc) / scale, ends(*shapes)
    is_valid = reduce(
        np.logical_and, [*_VALID.get(name, _are_positive)(*shapes), scale > 0, z == z]
    )
    inner = 0.5 if isinstance(original, _original.rv_continuous) else 0  # keeps slopes finite
    found = formula(np.where((z < low) | (z > high), inner, z), *shapes)
    if outside[1] == -math.inf and outside[0] == -math.inf:  # a log-density
        found = found - np.log(scale)
    found = np.where(z < low, outside[0], np.where(z > high, outside[1], found))
    return np.where(is_valid, found, math.nan)[()]


def _univariate(
    name: str,
    density: Function,
    cdf: Function,
    sf: Function | None = None,
    *,
    ends: Function = lambda *_: (-math.inf, math.inf),
    logcdf: Function | None = None,
    logsf: Function | None = None,
    kind: str = "pdf",
) -> _Distribution:
    """Makes a distribution from its standard form. With no `sf`, that is symmetric about 0."""
    method: Function = partial(partial, _evaluated, name)
    logcdf = logcdf or _log_of(cdf)
    logsf = logsf or (_log_of(sf) if sf else _mirrored(logcdf))
    log_density = method(density, ends, (-math.inf, -math.inf))
    return _Distribution(
        name,
        **{f"log{kind}": log_density, kind: _exp_of(log_density)},
        cdf=method(cdf, ends, (0.0, 1.0)),
        sf=method(sf or _mirrored(cdf), ends, (1.0, 0.0)),
        logcdf=method(logcdf, ends, (-math.inf, 0.0)),
        logsf=method(logsf, ends, (0.0, -math.inf)),
    )


def _gamma(z: Any, a: Any) -> Any:
    return sp.xlogy(a - 1, z) - z - sp.gammaln(a)


def _t(z: Any, df: Any) -> Any:
    return -sp.betaln(0.5, df / 2) - np.log(df) / 2 - (df + 1) / 2 * np.log1p(z * z / df)


def _laplace_cdf(z: Any) -> Any:
    tail = np.exp(np.where(z > 0, -z, z)) / 2
    return np.where(z > 0, 1 - tail, tail)


def _lognorm(z: Any, s: Any) -> Any:
    y = np.log(np.where(z == 0, 1, z))
    return np.where(z == 0, -math.inf, -((y / s) ** 2 + _LOG_TAU) / 2 - y - np.log(s))


def _at_integers(k: Any, log_mass: Any) -> Any:
    return np.where(np.floor(k) < k, -math.inf, log_mass)


def _binom(k: Any, n: Any, p: Any) -> Any:
    ways = sp.gammaln(n + 1) - sp.gammaln(k + 1) - sp.gammaln(n - k + 1)
    return _at_integers(k, ways + sp.xlogy(k, p) + sp.xlog1py(n - k, -p))


def _binom_tail(is_upper: bool, k: Any, n: Any, p: Any) -> Any:
    hits, misses = np.floor(k) + 1, np.maximum(np.floor(n - np.floor(k)), 1)
    tail = sp.betainc(hits, misses, p) if is_upper else sp.betainc(misses, hits, 1 - p)
    return np.where(k >= n, float(not is_upper), tail)


_POSITIVE, _UNIT = lambda *_: (0, math.inf), lambda *_: (0, 1)

norm = _univariate("norm", lambda z: -(z * z + _LOG_TAU) / 2, sp.ndtr, logcdf=sp.log_ndtr)
t = _univariate("t", _t, lambda z, df: sp.stdtr(df, z))
cauchy = _univariate(
    "cauchy", lambda z: -np.log1p(z * z) - math.log(math.pi), lambda z: np.arctan2(1, -z) / math.pi
)
laplace = _univariate("laplace", lambda z: -abs(z) - math.log(2), _laplace_cdf)
logistic = _univariate(
    "logistic", lambda z: sp.log_expit(z) + sp.log_expit(-z), sp.expit, logcdf=sp.log_expit
)
uniform = _univariate("uniform", lambda z: z * 0, lambda z: z, lambda z: 1 - z, ends=_UNIT)
expon = _univariate(
    "expon",
    np.negative,
    lambda z: -np.expm1(-z),
    _exp_of(np.negative),
    ends=_POSITIVE,
    logsf=np.negative,
)
gamma = _univariate(
    "gamma", _gamma, lambda z, a: sp.gammainc(a, z), lambda z, a: sp.gammaincc(a, z), ends=_POSITIVE
)
chi2 = _univariate(
    "chi2",
    lambda z, df: _gamma(z / 2, df / 2) - math.log(2),
    lambda z, df: sp.gammainc(df / 2, z / 2),
    lambda z, df: sp.gammaincc(df / 2, z / 2),
    ends=_POSITIVE,
)
beta = _univariate(
    "beta",
    lambda z, a, b: sp.xlogy(a - 1, z) + sp.xlog1py(b - 1, -z) - sp.betaln(a, b),
    lambda z, a, b: sp.betainc(a, b, z),
    lambda z, a, b: sp.betainc(b, a, 1 - z),
    ends=_UNIT,
)
lognorm = _univariate(
    "lognorm",
    _lognorm,
    lambda z, s: sp.ndtr(np.log(z) / s),
    lambda z, s: sp.ndtr(-np.log(z) / s),
    ends=_POSITIVE,
)
poisson = _univariate(
    "poisson",
    lambda k, mu: _at_integers(k, sp.xlogy(k, mu) - mu - sp.gammaln(k + 1)),
    lambda k, mu: sp.gammaincc(np.floor(k) + 1, mu),
    lambda k, mu: sp.gammainc(np.floor(k) + 1, mu),
    ends=_POSITIVE,
    kind="pmf",
)
binom = _univariate(
    "binom",
    _binom,
    partial(_binom_tail, False),
    partial(_binom_tail, True),
    ends=lambda n, p: (0, n),
    kind="pmf",
)
bernoulli = _univariate(
    "bernoulli",
    lambda k, p: _binom(k, 1.0, p),
    lambda k, p: np.where(k >= 1, 1, 1 - p),
    lambda k, p: np.where(k >= 1, 0, p),
    ends=_UNIT,
    kind="pmf",
)


def _multivariate_normal(
    x: Any, mean: Any = None, cov: Any = 1.0, allow_singular: bool = False
) -> Any:
    """Returns the log-density. A singular `cov` has no derivative, and fails to factor."""
    x, cov = np.asarray(x, float), np.asarray(cov, float)
    count = np.size(np.asarray(mean)) if mean is not None else cov.shape[0] if cov.ndim else 1
    factor = np.linalg.cholesky(cov if cov.ndim == 2 else cov * np.eye(count))
    x = x[..., None] if count == 1 and x.ndim < 2 else x
    offsets = x - (np.zeros(count) if mean is None else np.asarray(mean))
    whitened = np.linalg.solve(factor, offsets.reshape(-1, count).T)
    distances = np.sum(whitened**2, 0).reshape(offsets.shape[:-1])
    return np.squeeze(-(distances + count * _LOG_TAU) / 2 - np.sum(np.log(np.diag(factor))))[()]


def _normal_entropy(mean: Any = None, cov: Any = 1.0) -> Any:
    count = np.size(np.asarray(mean)) if mean is not None else len(np.atleast_1d(cov))
    return count / 2 - _multivariate_normal(np.zeros(count), np.zeros(count), cov)


def _dirichlet(x: Any, alpha: Any) -> Any:
    x, alpha = np.asarray(x, float), np.asarray(alpha, float)
    if len(x) == len(alpha) - 1:
        x = np.concatenate([x, 1 - np.sum(x, 0, keepdims=True)])
    found = np.sum(sp.xlogy(alpha - 1, x.T), -1).T + sp.gammaln(np.sum(alpha))
    is_valid = np.all(alpha > 0) & np.all(x >= 0, 0) & (abs(np.sum(x, 0) - 1) < 1e-6)
    return np.where(is_valid, found - np.sum(sp.gammaln(alpha)), math.nan)[()]


multivariate_normal = _Distribution(
    "multivariate_normal",
    logpdf=_multivariate_normal,
    pdf=_exp_of(_multivariate_normal),
    entropy=_normal_entropy,
)
dirichlet = _Distribution("dirichlet", logpdf=_dirichlet, pdf=_exp_of(_dirichlet))
