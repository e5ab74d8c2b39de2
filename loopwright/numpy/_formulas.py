"""What each of NumPy's universal functions does with traced values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.composites.arithmetic import rounded_once
from loopwright.graph.derivatives.tracers import primal
from loopwright.graph.node import Value, bind, is_float
from loopwright.graph.primitives.products import PRODUCT
from loopwright.numpy._reductions import root
from loopwright.numpy._ufunc import Ufunc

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
    if type(b) is np.ndarray and b.dtype.kind == "i" and (b < 0).any():
        raise ValueError("an integer cannot be raised to a negative power. Make it a float.")
    return G.power(a, b)


def _snapped(y: Value) -> Value:
    """`y`, or the integer that it misses by rounding, so that log10(1000) is 3."""
    value = primal(y)
    gap = G.subtract(G.round(value), value)
    is_near = G.less_equal(G.abs(gap), G.multiply(G.abs(value), float(np.finfo(y.dtype).eps)))
    return G.add(y, G.where(is_near, gap, 0))


def _logarithm(base: float) -> Formula:
    return rounded_once(lambda x: _snapped(G.divide(G.log(x), math.log(base))))


@rounded_once
def _cbrt(x: Value) -> Value:
    size = _snapped(G.power(G.abs(x), 1 / 3))
    return G.where(G.less(x, 0), G.negative(size), size)


def _log_of_sum(scale: float) -> Formula:
    """Each branch is the whole function, so derivatives of every order are right at a tie."""

    def formula(a: Any, b: Any) -> Value:
        is_first = G.greater(a, b)
        high, low = G.where(is_first, a, b), G.where(is_first, b, a)
        gap = G.where(G.bitwise_and(G.isinf(a), G.equal(a, b)), 0, G.subtract(low, high))
        return G.add(high, G.divide(G.log1p(G.exp(G.multiply(gap, scale))), scale))

    return formula


def _hypot(a: Value, b: Value) -> Value:
    size = G.maximum(G.abs(primal(a)), G.abs(primal(b)))
    scale = G.where(G.bitwise_and(G.greater(size, 0), _is_finite(size)), size, 1)
    x, y = G.divide(a, scale), G.divide(b, scale)  # so that the squares stay in range
    length = G.multiply(scale, root(G.add(G.multiply(x, x), G.multiply(y, y))))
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
    """In two steps, as 2**n may be out of range where the result is not."""
    half = G.floor_divide(n, 2)
    for part in (half, G.subtract(n, half)):
        x = G.multiply(x, G.power(2, G.cast(part, x.dtype)))
    return x


def _modf(x: Value) -> tuple[Value, Value]:
    whole = G.trunc(x)
    return G.where(G.isinf(x), 0, G.subtract(x, whole)), whole


def counting(product: Formula) -> Formula:
    """A sum of products of bools says whether it has any term."""

    def formula(*xs: Value) -> Any:
        if xs[0].dtype.kind != "b":
            return product(*xs)
        return G.not_equal(product(*(G.cast(x, np.int64) for x in xs)), 0)

    return formula


def matrix_product(a: Value, b: Value) -> Any:
    if len(a.shape) == len(b.shape) == 2 and a.shape[1] == b.shape[0] and a.dtype.kind == "f":
        return bind(PRODUCT, a, b, subscripts="ab,bc->ac")
    return counting(G.matmul)(a, b)


def _contraction(subscripts: str, first: int, second: int) -> Formula:
    def formula(a: Value, b: Value) -> Value:
        if a.shape[first:][:1] != b.shape[second:][:1]:
            raise ValueError(f"the shapes {a.shape} and {b.shape} do not fit {subscripts}.")
        return G.einsum(subscripts, a, b)

    return counting(formula)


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
    "modf": _modf,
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
    "float_power": _power,
    "square": lambda x: bind(G.multiply.primitive, x, x),
    "reciprocal": _on_floats(lambda x: G.divide(1, x), lambda x: G.trunc_divide(1, x)),
    "sqrt": G.sqrt,
    "cbrt": _cbrt,
    "hypot": _hypot,
    "ldexp": _ldexp,
    "exp": G.exp,
    "exp2": lambda x: G.power(2, x),
    "expm1": G.expm1,
    "log": G.log,
    "log2": _logarithm(2),
    "log10": _logarithm(10),
    "log1p": G.log1p,
    "logaddexp": _log_of_sum(1.0),
    "logaddexp2": _log_of_sum(math.log(2)),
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
    "deg2rad": lambda x: G.multiply(x, math.pi / 180),
    "radians": lambda x: G.multiply(x, math.pi / 180),
    "rad2deg": lambda x: G.multiply(x, 180 / math.pi),
    "degrees": lambda x: G.multiply(x, 180 / math.pi),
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
