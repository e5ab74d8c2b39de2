"""Elementwise functions that are not ufuncs, such as `clip`, and comparisons of whole arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.ir.node import Value, is_float
from loopwright.numpy._core.arrays import Role, new_array, role_of
from loopwright.numpy._core.dispatch import ArrayLike, AsArray, implements, lnp
from loopwright.numpy._core.formulas import rounded_once
from loopwright.numpy._core.operands import UnsupportedError, as_array, operand, promoted, weak_type
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._routines.reductions import fractional


@implements(np.clip, arrays=3)
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: ArrayLike = None, max: ArrayLike = None
) -> Any:
    x = as_array(a)
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    if x.dtype.kind in "iu":  # a Python integer beyond the dtype is no bound at all
        limits = np.iinfo(x.dtype)
        low, high = _within(low, G.maximum, limits.min), _within(high, G.minimum, limits.max)
    x = x.copy() if low is None else lnp.maximum(x, low)
    return x if high is None else lnp.minimum(x, high)


def _within(bound: Any, nearer: Function, limit: int) -> Any:
    if type(bound) is int:
        return (max if nearer is G.maximum else min)(bound, limit)
    if role_of(bound) is Role.NUMBER and weak_type(bound) is int:
        return new_array(nearer(operand(bound), limit), Role.NUMBER)
    return bound


@implements(np.round)
@implements(np.around)
def round(a: Value, decimals: int = 0) -> Any:
    if decimals >= 0 and a.dtype.kind in "iu":
        return a
    if a.dtype.kind == "b":
        raise UnsupportedError
    value, scale = G.cast(a, fractional(a.dtype)), 10.0 ** abs(decimals)
    there, back = (G.multiply, G.divide) if decimals > 0 else (G.divide, G.multiply)
    result = back(G.round(there(value, scale)), scale) if decimals else G.round(value)
    return G.cast(result, a.dtype)


@rounded_once
def _sinc(x: Any) -> Any:
    """Computes sinc. Near 0 it uses a series, since the quotient's derivatives cancel there."""
    angle = x * math.pi
    is_near = abs(angle) < 0.5
    near, far = G.where(is_near, angle, 0), G.where(is_near, 1, angle)
    square = G.multiply(near, near)
    series: Any = 1.0
    for n in range(16, 0, -2):
        series = 1 - square * series / (n * (n + 1))
    return G.where(is_near, series, G.divide(G.sin(far), far))


@implements(np.sinc)
def sinc(x: Value) -> Any:
    return _sinc(G.cast(x, fractional(x.dtype)))


@implements(np.nan_to_num)
def nan_to_num(
    x: Any,
    copy: bool = True,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike = None,
    neginf: ArrayLike = None,
) -> Any:
    value = operand(x)
    if is_float(value.dtype):
        most = float(np.finfo(value.dtype).max)
        for found, new in (
            (G.isnan(value), nan),
            (G.equal(value, math.inf), most if posinf is None else posinf),
            (G.equal(value, -math.inf), -most if neginf is None else neginf),
        ):
            value = G.where(found, operand(new, value.dtype), value)
    if copy or role_of(x) is not Role.ARRAY:
        return value
    x[...] = new_array(value)
    return x


@implements(np.imag)
def imag(val: Value) -> Any:
    return np.zeros(val.shape, val.dtype)


@implements(np.isclose, arrays=4)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    x, y = (G.cast(value, fractional(value.dtype)) for value in promoted(a, b))
    bound = G.add(operand(atol, y.dtype), G.multiply(operand(rtol, y.dtype), G.abs(y)))
    is_near = G.less_equal(G.abs(G.subtract(x, y)), bound) & ~G.isinf(y)
    result = is_near | G.equal(x, y)
    return result | (G.isnan(x) & G.isnan(y)) if equal_nan else result


@implements(np.allclose, arrays=4)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return _truth(operand(lnp.isclose(a, b, rtol, atol, equal_nan)))


@implements(np.array_equal)
def array_equal(a1: AsArray, a2: AsArray, equal_nan: bool = False) -> Any:
    if a1.shape != a2.shape:
        return False
    return _truth(operand((a1 == a2) | ((a1 != a1) & (a2 != a2)) if equal_nan else a1 == a2))


def _truth(tests: Any) -> Any:
    """Returns whether all `tests` hold, as a Python bool or as a traced value that imitates one."""
    value = G.min(tests)
    return bool(value) if type(value) is np.ndarray else new_array(value, Role.NUMBER)
