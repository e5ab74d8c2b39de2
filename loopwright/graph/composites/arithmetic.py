"""Functions of each element, and statistics."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import numpy as np

from loopwright.graph.ir.node import Value, as_value, is_float
from loopwright.graph.ops import pointwise as p
from loopwright.graph.ops import reductions
from loopwright.graph.ops.reductions import working
from loopwright.ops import _activations
from loopwright.ops._arguments import Axes, some_axes

_P = ParamSpec("_P")


def rounded_once(
    formula: Callable[Concatenate[Any, _P], Any],
) -> Callable[Concatenate[Any, _P], Value]:
    """The formula gets its first operand as a float32 at least, and gives that one's float type."""

    @functools.wraps(formula)
    def apply(x: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> Value:
        (value,) = p.unified([x], is_fractional=True)
        with np.errstate(all="ignore"):
            result = formula(p.cast(value, working(value.dtype)), *args, **kwargs)
        return p.cast(result, value.dtype)

    return apply


def greater(a: Any, b: Any) -> Value:
    """`a > b`."""
    return p.less(b, a)


def greater_equal(a: Any, b: Any) -> Value:
    """`a >= b`."""
    return p.less_equal(b, a)


def isnan(x: Any) -> Value:
    """Whether `x` is NaN."""
    return p.not_equal(x, x)


def isinf(x: Any) -> Value:
    """Whether `x` is an infinity of either sign."""
    return p.equal(p.abs(x), math.inf)


def sign(x: Any) -> Value:
    """-1, 0 or 1, and NaN for NaN."""
    value = as_value(x)
    unit = p.subtract(p.cast(p.less(0, value), value.dtype), p.cast(p.less(value, 0), value.dtype))
    return p.where(isnan(value), value, unit) if is_float(value.dtype) else unit


def trunc_divide(a: Any, b: Any) -> Value:
    """The quotient rounded towards zero, as in C."""
    x, y = p.unified((a, b))
    if is_float(x.dtype):
        return p.trunc(p.divide(x, y))
    return p.floor_divide(p.subtract(x, p.fmod(x, y)), y)


def clip(x: Any, low: Any = None, high: Any = None) -> Value:
    """`minimum(maximum(x, low), high)`. Either bound may be None."""
    value = as_value(x) if low is None else p.maximum(x, low)
    return value if high is None else p.minimum(value, high)


def relu(x: Any) -> Value:
    """`maximum(x, 0)`."""
    return p.maximum(x, 0)


@rounded_once
def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`."""
    return 1 / p.sqrt(x)


@rounded_once
def silu(x: Any) -> Any:
    """`x * sigmoid(x)`."""
    return _activations.silu(p, x)


@rounded_once
def gelu(x: Any, approximate: bool = False) -> Any:
    """`x` times the normal distribution function of `x`: by erf, or if `approximate` by tanh."""
    return _activations.gelu(p, x, approximate)


@rounded_once
def softplus(x: Any) -> Any:
    """`log(1 + exp(x))`, without overflow on the way."""
    return p.where(x > 0, x, 0) + p.log1p(p.exp(p.where(x > 0, -x, x)))


@rounded_once
def tan(x: Any) -> Any:
    """The tangent."""
    return p.sin(x) / p.cos(x)


@rounded_once
def arcsin(x: Any) -> Any:
    """The inverse of the sine."""
    return p.arctan2(x, p.sqrt((1 - x) * (1 + x)))


@rounded_once
def arccos(x: Any) -> Any:
    """The inverse of the cosine."""
    return p.arctan2(p.sqrt((1 - x) * (1 + x)), x)


def arctan(x: Any) -> Value:
    """The inverse of the tangent."""
    return p.arctan2(x, 1)


def _size(x: Any) -> Any:
    """`abs(x)`, but with a slope of 1 at 0, which an odd or even function of it needs there."""
    return p.where(x < 0, -x, x)


def _with_sign(size: Any, x: Any) -> Any:
    return p.where(x < 0, -size, size)


# From here on exp(-x) is nothing beside exp(x), and exp(x) / 2 is taken as exp(x - 1) * (e / 2), so
# that only the result can overflow.
_FAR = 40


@rounded_once
def sinh(x: Any) -> Any:
    """The hyperbolic sine."""
    is_far = (size := _size(x)) > _FAR
    t: Any = p.expm1(p.where(is_far, size - 1, size))
    return _with_sign(p.where(is_far, t * (math.e / 2), (t + t / (t + 1)) / 2), x)


@rounded_once
def cosh(x: Any) -> Any:
    """The hyperbolic cosine."""
    is_far = (size := _size(x)) > _FAR
    power: Any = p.exp(p.where(is_far, size - 1, size))
    return p.where(is_far, power * (math.e / 2), (power + 1 / power) / 2)


@rounded_once
def arcsinh(x: Any) -> Any:
    """The inverse of the hyperbolic sine."""
    size = _size(x)
    near, far = p.minimum(size, 2e9), p.maximum(size, 0.5e9)
    small = p.log1p(near * (1 + near / (1 + p.sqrt(1 + near * near))))
    return _with_sign(p.where(size < 1e9, small, p.log(far) + math.log(2)), x)


@rounded_once
def arccosh(x: Any) -> Any:
    """The inverse of the hyperbolic cosine."""
    near = p.minimum(x, 2e9) - 1
    small = p.log1p(near + p.sqrt(near) * p.sqrt(near + 2))
    return p.where(x < 1e9, small, p.log(x) + math.log(2))


@rounded_once
def arctanh(x: Any) -> Any:
    """The inverse of the hyperbolic tangent."""
    return (p.log1p(x) - p.log1p(-x)) / 2


@rounded_once
def mean(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """The mean. That of integers is a float32."""
    count = math.prod(x.shape[d] for d in some_axes(axis, x.ndim))
    return p.divide(reductions.sum(x, axis, keepdims), count)


@rounded_once
def var(x: Any, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Any:
    """The sum of the squared differences from the mean, over their count less `ddof`."""
    count = math.prod(x.shape[d] for d in some_axes(axis, x.ndim))
    centered = x - reductions.center(x, axis)
    return p.divide(reductions.sum(centered * centered, axis, keepdims), max(count - ddof, 0))
