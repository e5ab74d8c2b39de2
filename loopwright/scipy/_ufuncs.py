"""The derivatives of SciPy's special functions. Their values come from SciPy."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import special

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import HOST, Type, Value, bind_call, broadcast_shapes
from loopwright.graph.ops.calls import HostCall
from loopwright.numpy._complex.elementwise import add_holomorphic, exp
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._core.ufunc import Ufunc

_ROOT_PI = math.sqrt(math.pi)


@dataclass(frozen=True, eq=False, repr=False)
class _Elementwise(HostCall):
    partials: Sequence[Function | None]  # by each operand, of `(result, *operands)`
    takes_stacks = True

    def jvp(self, tangents: Any, operands: Any, results: Any) -> Any:  # type: ignore[override]
        given = ((n, t) for n, t in enumerate(tangents) if t is not None)
        terms = (G.multiply(t, self._slope(n, *results, *operands)) for n, t in given)
        return [functools.reduce(operator.add, terms)]

    def vjp(self, cotangents: Any, operands: Any, results: Any, wanted: Any) -> Any:  # type: ignore[override]
        return [
            G.multiply(cotangents[0], self._slope(n, *results, *operands)) if is_wanted else None
            for n, is_wanted in enumerate(wanted)
        ]

    def _slope(self, n: int, *values: Value) -> Any:
        if (partial := self.partials[n]) is None:
            raise LoopwrightError(f"{self.name} has no derivative by its argument {n}.")
        with np.errstate(all="ignore"):
            return partial(*values)


def _formula(name: str, partials: Sequence[Function | None], *operands: Any) -> Value:
    last = operands[-1]
    values = [G.cast(x, last.dtype) for x in operands]
    result = Type(broadcast_shapes(*(x.shape for x in values)), last.dtype)

    def function(*arrays: Any) -> Any:
        return np.asarray(getattr(special, name)(*arrays), result.dtype)

    call = _Elementwise(f"scipy.special.{name}", function, (result,), partials)
    return bind_call(HOST, call, [G.broadcast_to(x, result.shape) for x in values])[0]


def _gamma_density(a: Any, x: Any) -> Any:
    return G.exp(S.xlogy(a - 1, x) - x - S.gammaln(a))


def _beta_density(y: Any, a: Any, b: Any, x: Any) -> Any:
    return G.exp(S.xlogy(a - 1, x) + S.xlog1py(b - 1, -x) - S.betaln(a, b))


def _ratio(x: Any, y: Any) -> Any:
    """`x / y`, but 0 where both are."""
    return x / G.where(G.equal(x, 0) & G.equal(y, 0), 1, y)


_PARTIALS: dict[str, Sequence[Function | None]] = {
    "gammaln": [lambda y, x: S.psi(x)],
    "gamma": [lambda y, x: y * S.psi(x)],
    "rgamma": [lambda y, x: -y * S.psi(x)],
    "gammasgn": [lambda y, x: 0.0],
    "psi": [lambda y, x: S.polygamma(1, x)],
    "polygamma": [None, lambda y, n, x: S.polygamma(n + 1, x)],
    "gammainc": [None, lambda y, a, x: _gamma_density(a, x)],
    "gammaincc": [None, lambda y, a, x: -_gamma_density(a, x)],
    "betaln": [lambda y, a, b: S.psi(a) - S.psi(a + b), lambda y, a, b: S.psi(b) - S.psi(a + b)],
    "beta": [
        lambda y, a, b: y * (S.psi(a) - S.psi(a + b)),
        lambda y, a, b: y * (S.psi(b) - S.psi(a + b)),
    ],
    "betainc": [None, None, _beta_density],
    "stdtr": [
        None,
        lambda y, n, t: G.exp(-(n + 1) / 2 * G.log1p(t * t / n) - S.betaln(0.5, n / 2)) / G.sqrt(n),
    ],
    "erfc": [lambda y, x: G.exp(-x * x) * (-2 / _ROOT_PI)],
    "erfcx": [lambda y, x: 2 * x * y - 2 / _ROOT_PI],
    "erfinv": [lambda y, x: G.exp(y * y) * (_ROOT_PI / 2)],
    "erfcinv": [lambda y, x: G.exp(y * y) * (-_ROOT_PI / 2)],
    "ndtr": [lambda y, x: G.exp(-x * x / 2) / math.sqrt(2 * math.pi)],
    "log_ndtr": [lambda y, x: G.exp(-x * x / 2 - y) / math.sqrt(2 * math.pi)],
    "ndtri": [lambda y, x: G.exp(y * y / 2) * math.sqrt(2 * math.pi)],
    "logit": [lambda y, x: 1 / (x * (1 - x))],
    "xlogy": [lambda r, x, y: G.log(y), lambda r, x, y: _ratio(x, y)],
    "xlog1py": [lambda r, x, y: G.log1p(y), lambda r, x, y: _ratio(x, 1 + y)],
    "jv": [None, lambda y, v, x: (S.jv(v - 1, x) - S.jv(v + 1, x)) / 2],
    "yv": [None, lambda y, v, x: (S.yv(v - 1, x) - S.yv(v + 1, x)) / 2],
    "yn": [None, lambda y, v, x: (S.yn(v - 1, x) - S.yn(v + 1, x)) / 2],
    "iv": [None, lambda y, v, x: (S.iv(v - 1, x) + S.iv(v + 1, x)) / 2],
    "kv": [None, lambda y, v, x: (S.kv(v - 1, x) + S.kv(v + 1, x)) / -2],
    "ive": [None, lambda y, v, x: (S.ive(v - 1, x) + S.ive(v + 1, x)) / 2 - G.sign(x) * y],
    "j0": [lambda y, x: -S.j1(x)],
    "j1": [lambda y, x: (S.j0(x) - S.jv(2, x)) / 2],
    "y0": [lambda y, x: -S.y1(x)],
    "y1": [lambda y, x: (S.y0(x) - S.yv(2, x)) / 2],
    "i0": [lambda y, x: S.i1(x)],
    "i1": [lambda y, x: (S.i0(x) + S.iv(2, x)) / 2],
    "k0": [lambda y, x: -S.k1(x)],
    "k1": [lambda y, x: (S.k0(x) + S.kv(2, x)) / -2],
    "i0e": [lambda y, x: S.i1e(x) - G.sign(x) * y],
    "i1e": [lambda y, x: (S.i0e(x) + S.ive(2, x)) / 2 - G.sign(x) * y],
}

S: Any = SimpleNamespace(
    erf=G.erf,
    expit=G.sigmoid,
    log_expit=lambda x: -G.softplus(-x),
    **{name: functools.partial(_formula, name, own) for name, own in _PARTIALS.items()},
)
"""Each function on graph values."""

for _name, _function in vars(S).items():
    if isinstance(_original := getattr(special, _name), np.ufunc):
        Ufunc(_original, _function)
add_holomorphic(special.erf, lambda z, y: exp(-(z * z)) * (2 / _ROOT_PI))
add_holomorphic(special.erfc, lambda z, y: exp(-(z * z)) * (-2 / _ROOT_PI))
