"""What each of NumPy's universal functions does with traced values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.autodiff.rules import root
from loopwright.graph.ir.node import Value, bind, is_float
from loopwright.graph.ir.tracers import primal
from loopwright.graph.ops.products import PRODUCT
from loopwright.numpy._core.ufunc import Ufunc

Formula = Callable[..., Any]


def _on_bools(logical: Formula, arithmetic: Formula) -> Formula:
    return lambda a, b: (logical if a.dtype.kind == "b" else arithmetic)(a, b)


def _logical(bitwise: Formula) -> Formula:
    return lambda *xs: bitwise(*(G.cast(x, bool) for x in xs))


def _on_floats(formula: Formula, otherwise: Formula = lambda x: x) -> Formula:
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


def _widely(formula: Formula, least: type = np.float32) -> Formula:
    """A formula of several steps, in `least` or wider. Its result is rounded once."""

    def rounded(*xs: Value) -> Value:
        wide = np.promote_types(xs[0].dtype, least)
        with np.errstate(all="ignore"):
            return G.cast(formula(*(G.cast(x, wide) for x in xs)), xs[0].dtype)

    return rounded


def _odd(formula: Formula) -> Formula:
    """Extends a formula for operands from +0 up."""

    def extended(x: Any) -> Value:
        is_negative = _signbit(x)
        size = formula(G.where(is_negative, -x, x))
        return G.where(is_negative, -size, size)

    return extended


def _cbrt(x: Any) -> Any:
    """For a float64. 1 / 3 is inexact, which a step of Halley's method makes up for.

    The step starts from 23 bits of the root. Those are all the bits that an exact root has.
    """
    rough: Any = G.power(x, 1 / 3)
    size, start = primal(x), primal(rough)
    bits = G.bitwise_and(G.add(G.bitcast(start, np.int64), 1 << 29), -1 << 30)
    short: Any = G.bitcast(bits, np.float64)
    other = G.divide(size, short * short)
    better = short + short * G.divide(other - short, short + short + other)
    return rough + G.where(G.greater(size, 0) & _is_finite(size), better - start, 0)


def _log_of_sum(exp: Formula, scale: float) -> Formula:
    """Each branch is the whole function, so derivatives of every order are right at a tie."""

    def formula(a: Any, b: Any) -> Value:
        is_first = G.greater(a, b)
        high, low = G.where(is_first, a, b), G.where(is_first, b, a)
        gap = G.where(G.bitwise_and(G.isinf(a), G.equal(a, b)), 0, G.subtract(low, high))
        return G.add(high, G.divide(G.log1p(exp(gap)), scale))

    return _widely(formula)


def _exp2(x: Value) -> Value:
    return G.power(2, x)


def _hypot(a: Value, b: Value) -> Value:
    """For float64s. A power of two keeps the squares in range, and rounds nothing."""
    size = G.maximum(G.abs(primal(a)), G.abs(primal(b)))
    scale = G.where(G.less(size, 2.0**-400), np.float64(2.0**600), 1)
    scale = G.where(G.greater(size, 2.0**400), 2.0**-600, scale)
    x, y = G.multiply(a, scale), G.multiply(b, scale)
    length = G.divide(root(G.add(G.multiply(x, x), G.multiply(y, y))), scale)
    return G.where(G.bitwise_or(G.isinf(a), G.isinf(b)), math.inf, length)


def _is_finite(x: Value) -> Value:
    return G.less(G.abs(x), math.inf)


def _signbit(x: Value) -> Value:
    return G.less(G.bitcast(primal(x), f"int{8 * x.dtype.itemsize}"), 0)


def _copysign(a: Value, b: Value) -> Value:
    return G.where(G.equal(_signbit(a), _signbit(b)), a, G.negative(a))


def _ignoring_nan(choose: Formula) -> Formula:
    return lambda a, b: choose(G.where(G.isnan(a), b, a), G.where(G.isnan(b), a, b))


def _ldexp(x: Value, n: Value) -> Value:
    """In three steps, as 2**n may be out of range where the result is not. Only the last rounds."""
    info, steps = np.finfo(x.dtype), list[Value]()
    for _ in range(3):
        steps.append(G.clip(n, info.minexp - info.nmant, info.maxexp - 1))
        n = G.subtract(n, steps[-1])
    for step in reversed(steps):
        x = G.multiply(x, _exp2(G.cast(step, x.dtype)))
    return x


@_odd
def _fraction(x: Value) -> Value:
    return G.where(G.isinf(x), 0, G.subtract(x, G.trunc(x)))


def allowing_bools(product: Formula) -> Formula:
    """A sum of products of bools says whether it has any term."""

    def formula(*xs: Value) -> Any:
        if xs[0].dtype.kind != "b":
            return product(*xs)
        return G.not_equal(product(*(G.cast(x, np.int64) for x in xs)), 0)

    return formula


def matrix_product(a: Value, b: Value) -> Any:
    if len(a.shape) == len(b.shape) == 2 and a.shape[1] == b.shape[0] and a.dtype.kind == "f":
        return bind(PRODUCT, a, b, subscripts="ab,bc->ac")
    return allowing_bools(G.matmul)(a, b)


def _contraction(subscripts: str, first: int, second: int) -> Formula:
    def formula(a: Value, b: Value) -> Value:
        if a.shape[first:][:1] != b.shape[second:][:1]:
            raise ValueError(f"the shapes {a.shape} and {b.shape} do not fit {subscripts}.")
        return G.einsum(subscripts, a, b)

    return allowing_bools(formula)


Ufunc(np.add, _on_bools(G.bitwise_or, G.add), G.add.primitive)
Ufunc(np.multiply, _on_bools(G.bitwise_and, G.multiply), G.multiply.primitive)
Ufunc(np.absolute, lambda x: x if x.dtype.kind in "bu" else G.abs(x), G.abs.primitive)

_FORMULAS: dict[str, Formula] = {
    "subtract": G.subtract,
    "divide": G.divide,
    "floor_divide": G.floor_divide,
    "remainder": G.mod,
    "fmod": G.fmod,
    "divmod": lambda a, b: (G.floor_divide(a, b), G.mod(a, b)),
    "modf": lambda x: (_fraction(x), G.trunc(x)),
    "negative": G.negative,
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "fabs": G.abs,
    "sign": lambda x: G.sign(primal(x)),
    "signbit": _signbit,
    "copysign": _copysign,
    "heaviside": lambda x, at: G.where(G.equal(x, 0), at, G.maximum(G.sign(primal(x)), 0)),
    "maximum": G.maximum,
    "minimum": G.minimum,
    "fmax": _ignoring_nan(G.maximum),
    "fmin": _ignoring_nan(G.minimum),
    "power": _power,
    "float_power": G.power,
    "square": lambda x: bind(G.multiply.primitive, x, x),
    "reciprocal": _on_floats(lambda x: G.divide(1, x), lambda x: G.trunc_divide(1, x)),
    "sqrt": G.sqrt,
    "cbrt": _widely(_odd(_cbrt), np.float64),
    "hypot": _widely(_hypot, np.float64),
    "ldexp": _ldexp,
    "exp": G.exp,
    "exp2": _exp2,
    "expm1": G.expm1,
    "log": G.log,
    "log2": G.log2,
    "log10": G.log10,
    "log1p": G.log1p,
    "logaddexp": _log_of_sum(G.exp, 1.0),
    "logaddexp2": _log_of_sum(_exp2, math.log(2)),
    "sin": G.sin,
    "cos": G.cos,
    "tan": G.tan,
    "arcsin": G.arcsin,
    "arccos": G.arccos,
    "arctan": G.arctan,
    "arctan2": G.arctan2,
    "sinh": G.sinh,
    "cosh": G.cosh,
    "tanh": G.tanh,
    "arcsinh": G.arcsinh,
    "arccosh": G.arccosh,
    "arctanh": G.arctanh,
    **dict.fromkeys(("deg2rad", "radians"), _widely(lambda x: G.multiply(x, math.pi / 180))),
    **dict.fromkeys(("rad2deg", "degrees"), _widely(lambda x: G.multiply(x, 180 / math.pi))),
    "floor": _on_floats(G.floor),
    "ceil": _on_floats(G.ceil),
    "trunc": _on_floats(G.trunc),
    "rint": G.round,
    "isnan": _on_floats(G.isnan, _never),
    "isinf": _on_floats(G.isinf, _never),
    "isfinite": _on_floats(_is_finite, lambda x: ~_never(x)),
    "equal": G.equal,
    "not_equal": G.not_equal,
    "less": G.less,
    "less_equal": G.less_equal,
    "greater": G.greater,
    "greater_equal": G.greater_equal,
    "logical_and": _logical(G.bitwise_and),
    "logical_or": _logical(G.bitwise_or),
    "logical_xor": _logical(G.bitwise_xor),
    "logical_not": _logical(G.invert),
    "bitwise_and": G.bitwise_and,
    "bitwise_or": G.bitwise_or,
    "bitwise_xor": G.bitwise_xor,
    "invert": G.invert,
    "left_shift": G.left_shift,
    "right_shift": G.right_shift,
    "matmul": matrix_product,
    "vecdot": _contraction("...i,...i->...", -1, -1),
    "matvec": _contraction("...ij,...j->...i", -1, -1),
    "vecmat": _contraction("...i,...ij->...j", -1, -2),
}

for _name, _formula in _FORMULAS.items():
    if hasattr(np, _name):  # matvec and vecmat came with NumPy 2.2
        Ufunc(getattr(np, _name), _formula)
