"""The formula of each NumPy ufunc in terms of graph functions, for use on traced values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.ir.node import Value, bind, is_float
from loopwright.graph.ir.tracers import primal
from loopwright.graph.ops.products import PRODUCT
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._core.ufunc import Ufunc


def _on_bools(logical: Function, arithmetic: Function) -> Function:
    return lambda a, b: (logical if a.dtype.kind == "b" else arithmetic)(a, b)


def _logical(bitwise: Function) -> Function:
    return lambda *xs: bitwise(*(G.cast(x, bool) for x in xs))


def _on_floats(formula: Function, otherwise: Function = lambda x: x) -> Function:
    return lambda x: formula(x) if is_float(x.dtype) else otherwise(x)


def _never(x: Value) -> Value:
    return np.zeros(x.shape, bool)


def _power(a: Value, b: Value) -> Value:
    if type(b) is np.ndarray and not b.shape and b.item() == 2:
        return bind(G.multiply.primitive, a, a)
    if type(b) is np.ndarray and not b.shape and b.item() == 0.5:  # as NumPy does
        return G.sqrt(a)
    if type(b) is np.ndarray and b.dtype.kind == "i" and (b < 0).any():
        raise ValueError("an integer cannot be raised to a negative power. Make it a float.")
    return G.power(a, b)


def rounded_once(formula: Function, least: type = np.float32) -> Function:
    """Wraps `formula` to compute in the dtype `least` or wider, and round only its result."""

    def rounded(*xs: Value) -> Value:
        wide = np.promote_types(xs[0].dtype, least)
        with np.errstate(all="ignore"):
            return G.cast(formula(*(G.cast(x, wide) for x in xs)), xs[0].dtype)

    return rounded


def _odd(formula: Function) -> Function:
    """Extends a formula for x >= +0 to an odd function: f(-x) = -f(x)."""

    def extended(x: Any) -> Value:
        is_negative = _signbit(x)
        size = formula(G.where(is_negative, -x, x))
        return G.where(is_negative, -size, size)

    return extended


def _cbrt(x: Any) -> Any:
    """Returns the cube root of a float64 >= 0. A Halley step corrects for 1 / 3 being inexact.

    The step starts from the root rounded to 23 bits. The root of a perfect cube fits in 23 bits, so
    it comes out exact.
    """
    rough: Any = G.power(x, 1 / 3)
    size, start = primal(x), primal(rough)
    bits = G.bitwise_and(G.add(G.bitcast(start, np.int64), 1 << 29), -1 << 30)
    short: Any = G.bitcast(bits, np.float64)
    other = G.divide(size, short * short)
    better = short + short * G.divide(other - short, short + short + other)
    return rough + G.where(G.greater(size, 0) & _is_finite(size), better - start, 0)


def _log_of_sum(exp: Function, scale: float) -> Function:
    """Builds `logaddexp`. Each branch is the whole function, so derivatives are right at ties."""

    def formula(a: Any, b: Any) -> Value:
        is_first = G.greater(a, b)
        high, low = G.where(is_first, a, b), G.where(is_first, b, a)
        gap = G.where(G.bitwise_and(G.isinf(a), G.equal(a, b)), 0, G.subtract(low, high))
        return G.add(high, G.divide(G.log1p(exp(gap)), scale))

    return rounded_once(formula)


def _is_finite(x: Value) -> Value:
    return G.less(G.abs(x), math.inf)


def _signbit(x: Value) -> Value:
    return G.less(G.bitcast(primal(x), f"int{8 * x.dtype.itemsize}"), 0)


def _ignoring_nan(choose: Function) -> Function:
    return lambda a, b: choose(G.where(G.isnan(a), b, a), G.where(G.isnan(b), a, b))


def _ldexp(x: Value, n: Value) -> Value:
    """Returns x * 2**n in three steps, as 2**n alone may be out of range. Only the last rounds."""
    info, steps = np.finfo(x.dtype), list[Value]()
    for _ in range(3):
        steps.append(G.clip(n, info.minexp - info.nmant, info.maxexp - 1))
        n = G.subtract(n, steps[-1])
    for step in reversed(steps):
        x = G.multiply(x, G.exp2(G.cast(step, x.dtype)))
    return x


@_odd
def _fraction(x: Value) -> Value:
    return G.where(G.isinf(x), 0, G.subtract(x, G.trunc(x)))


def allowing_bools(product: Function) -> Function:
    """Extends a sum of products to bools, where it says whether any product is true."""

    def formula(*xs: Value) -> Any:
        if xs[0].dtype.kind != "b":
            return product(*xs)
        return G.not_equal(product(*(G.cast(x, np.int64) for x in xs)), 0)

    return formula


def matrix_product(a: Value, b: Value) -> Any:
    if len(a.shape) == len(b.shape) == 2 and a.shape[1] == b.shape[0] and a.dtype.kind == "f":
        return bind(PRODUCT, a, b, subscripts="ab,bc->ac")
    return allowing_bools(G.matmul)(a, b)


def _contraction(subscripts: str, first: int, second: int) -> Function:
    def formula(a: Value, b: Value) -> Value:
        if a.shape[first:][:1] != b.shape[second:][:1]:
            raise ValueError(f"the shapes {a.shape} and {b.shape} do not fit {subscripts}.")
        return G.einsum(subscripts, a, b)

    return allowing_bools(formula)


Ufunc(np.add, _on_bools(G.bitwise_or, G.add), G.add.primitive)
Ufunc(np.multiply, _on_bools(G.bitwise_and, G.multiply), G.multiply.primitive)
Ufunc(np.absolute, lambda x: x if x.dtype.kind in "bu" else G.abs(x), G.abs.primitive)

# These mean the same as the graph functions with the same names.
_AS_IN_GRAPH = """
subtract divide floor_divide fmod negative maximum minimum sqrt exp expm1 log log2 log10 log1p sin
cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh equal not_equal less
less_equal greater greater_equal bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
exp2 hypot copysign
"""

_FORMULAS: dict[str, Function] = {
    **{name: getattr(G, name) for name in _AS_IN_GRAPH.split()},
    "remainder": G.mod,
    "divmod": lambda a, b: (G.floor_divide(a, b), G.mod(a, b)),
    "modf": lambda x: (_fraction(x), G.trunc(x)),
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "fabs": G.abs,
    "sign": lambda x: G.sign(primal(x)),
    "signbit": _signbit,
    "heaviside": lambda x, at: G.where(G.equal(x, 0), at, G.maximum(G.sign(primal(x)), 0)),
    "fmax": _ignoring_nan(G.maximum),
    "fmin": _ignoring_nan(G.minimum),
    "power": _power,
    "float_power": G.power,
    "square": lambda x: bind(G.multiply.primitive, x, x),
    "reciprocal": _on_floats(lambda x: G.divide(1, x), lambda x: G.trunc_divide(1, x)),
    "cbrt": rounded_once(_odd(_cbrt), np.float64),
    "ldexp": _ldexp,
    "logaddexp": _log_of_sum(G.exp, 1.0),
    "logaddexp2": _log_of_sum(G.exp2, math.log(2)),
    **dict.fromkeys(("deg2rad", "radians"), rounded_once(lambda x: G.multiply(x, math.pi / 180))),
    **dict.fromkeys(("rad2deg", "degrees"), rounded_once(lambda x: G.multiply(x, 180 / math.pi))),
    "floor": _on_floats(G.floor),
    "ceil": _on_floats(G.ceil),
    "trunc": _on_floats(G.trunc),
    "rint": G.round,
    "isnan": _on_floats(G.isnan, _never),
    "isinf": _on_floats(G.isinf, _never),
    "isfinite": _on_floats(_is_finite, lambda x: ~_never(x)),
    "logical_and": _logical(G.bitwise_and),
    "logical_or": _logical(G.bitwise_or),
    "logical_xor": _logical(G.bitwise_xor),
    "logical_not": _logical(G.invert),
    "matmul": matrix_product,
    "vecdot": _contraction("...i,...i->...", -1, -1),
    "matvec": _contraction("...ij,...j->...i", -1, -1),
    "vecmat": _contraction("...i,...ij->...j", -1, -2),
}

for _name, _formula in _FORMULAS.items():
    if hasattr(np, _name):  # matvec and vecmat came with NumPy 2.2
        Ufunc(getattr(np, _name), _formula)
