"""Complex ufuncs. Arithmetic and `exp` are formulas, which fuse. NumPy computes the others."""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.numpy._complex.rules import call, pairs_of, rule
from loopwright.numpy._core.access import viewed
from loopwright.numpy._core.arrays import BaseArray, Role, as_result, role_of
from loopwright.numpy._core.dispatch import lnp
from loopwright.numpy._core.pairs import Pair
from loopwright.numpy._core.parts import complex_of, parts_of
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._core.views import Part

_MOST_FACTORS = 8  # of a power that is multiplied out


def exp(z: Pair) -> Pair:
    size = G.exp(z.real)
    is_real = G.equal(z.imag, 0) & G.isinf(size)
    return Pair(size * G.cos(z.imag), G.where(is_real, 0, size * G.sin(z.imag)))


_FORMULAS: dict[Any, Function] = {
    np.add: lambda a, b: a + b,
    np.subtract: lambda a, b: a - b,
    np.multiply: lambda a, b: a * b,
    np.divide: lambda a, b: a / b,
    np.negative: lambda z: -z,
    np.positive: lambda z: z,
    np.square: lambda z: z * z,
    np.conjugate: Pair.conj,
    np.reciprocal: Pair.reciprocal,
    np.exp: exp,
}


def _holomorphic(ufunc: np.ufunc, *operands: Pair) -> Pair:
    def tangents(*given: Pair) -> list[Pair]:
        changes, rest = given[: ufunc.nin], given[ufunc.nin :]
        slopes = _SLOPES[ufunc](*rest)
        return [reduce(operator.add, map(operator.mul, changes, _listed(slopes)))]

    shape = np.broadcast_shapes(*(x.shape for x in operands))
    whole = [x.map(G.broadcast_to, shape) for x in operands]
    return call(f"numpy.{ufunc.__name__}", ufunc, whole, [shape], tangents)[0]


def _listed(slopes: Pair | list[Pair]) -> list[Pair]:
    return slopes if isinstance(slopes, list) else [slopes]


def _power_slopes(a: Pair, b: Pair, y: Pair) -> list[Pair]:
    """At a base of 0, the result does not change with the exponent, nor 0 ** 0 with the base."""
    is_zero = G.equal(a.real, 0) & G.equal(a.imag, 0)
    logarithm = _holomorphic(np.log, Pair(G.where(is_zero, 1, a.real), a.imag))
    is_one = is_zero & G.equal(b.real, 0) & G.equal(b.imag, 0)
    base = Pair(G.where(is_one, 1, a.real), a.imag)
    return [b * _holomorphic(np.power, base, b - 1), y * logarithm]


# Each gives the derivative, from the argument and the result. The inverse functions take theirs
# from the result, so that it is for the same side of a branch cut.
_SLOPES: dict[Any, Function] = {
    np.power: _power_slopes,
    np.sqrt: lambda z, y: y.reciprocal() * 0.5,
    np.exp2: lambda z, y: y * math.log(2),
    np.expm1: lambda z, y: exp(z),
    np.log: lambda z, y: z.reciprocal(),
    np.log2: lambda z, y: z.reciprocal() / math.log(2),
    np.log10: lambda z, y: z.reciprocal() / math.log(10),
    np.log1p: lambda z, y: (z + 1).reciprocal(),
    np.sin: lambda z, y: _holomorphic(np.cos, z),
    np.cos: lambda z, y: -_holomorphic(np.sin, z),
    np.tan: lambda z, y: y * y + 1,
    np.sinh: lambda z, y: _holomorphic(np.cosh, z),
    np.cosh: lambda z, y: _holomorphic(np.sinh, z),
    np.tanh: lambda z, y: -(y * y) + 1,
    np.arcsin: lambda z, y: _holomorphic(np.cos, y).reciprocal(),
    np.arccos: lambda z, y: -_holomorphic(np.sin, y).reciprocal(),
    np.arctan: lambda z, y: (z * z + 1).reciprocal(),
    np.arcsinh: lambda z, y: _holomorphic(np.cosh, y).reciprocal(),
    np.arccosh: lambda z, y: _holomorphic(np.sinh, y).reciprocal(),
    np.arctanh: lambda z, y: (-(z * z) + 1).reciprocal(),
}


def _ufunc(ufunc: np.ufunc, *operands: Any) -> Pair:
    pairs = pairs_of(*operands)
    if ufunc is np.power and type(n := operands[1]) is int and 0 < n <= _MOST_FACTORS:
        return reduce(operator.mul, pairs[:1] * n)
    return _FORMULAS[ufunc](*pairs) if ufunc in _FORMULAS else _holomorphic(ufunc, *pairs)


def add_holomorphic(ufunc: np.ufunc, slope: Function) -> None:
    """Gives another library's ufunc a derivative, `slope(argument, result)`."""
    _SLOPES[ufunc] = slope
    rule(ufunc, ufunc)(_ufunc)


for _original in (*_FORMULAS, *_SLOPES):
    rule(_original, _original)(_ufunc)


@rule(np.real, "real")
@rule(np.imag, "imag")
def _part(name: str, val: Any) -> Any:
    is_array = isinstance(val, BaseArray) and role_of(val) is Role.ARRAY
    return viewed(val, Part(name)) if is_array else lnp.asarray(parts_of(val)[name == "imag"])[()]


@rule(np.real_if_close, takes_reals=True)
def _real_if_close(a: Any, tol: float = 100) -> Any:
    if (a := lnp.asarray(a)).dtype.kind != "c":
        return a
    bound = tol * np.finfo(a.dtype).eps if tol > 1 else tol
    return a.real if lnp.all(abs(a.imag) < bound) else a


@rule(np.absolute)
def _absolute(z: Any) -> Any:
    return lnp.hypot(*parts_of(z))


@rule(np.angle, takes_reals=True)
def _angle(z: Any, deg: bool = False) -> Any:
    real, imag = parts_of(z)
    return lnp.arctan2(imag, real) * (180 / math.pi if deg else 1)


@rule(np.sign)
def _sign(z: Any) -> Any:
    size = lnp.absolute(z)
    return z / lnp.where(size == 0, 1, size)


@rule(np.isnan, np.isnan, operator.or_)
@rule(np.isinf, np.isinf, operator.or_)
@rule(np.isfinite, np.isfinite, operator.and_)
@rule(np.equal, np.equal, operator.and_)
@rule(np.not_equal, np.not_equal, operator.or_)
def _test(test: Function, join: Function, *operands: Any) -> Any:
    parts = zip(*pairs_of(*operands), strict=True)
    return join(*(test(*map(as_result, own)) for own in parts))


@rule(np.maximum, 1)
@rule(np.minimum, -1)
def _extreme(sign: int, a: Any, b: Any) -> Any:
    """NumPy orders complex numbers by their real parts, and then by their imaginary parts."""
    real, imag = parts_of(lnp.subtract(a, b) * sign)
    return lnp.where((real > 0) | ((real == 0) & (imag >= 0)) | lnp.isnan(a), a, b)[()]


@rule(np.round)
@rule(np.rint)
def _round(z: Any, decimals: int = 0) -> Any:
    return complex_of(*(lnp.round(x, decimals) for x in parts_of(z)))
