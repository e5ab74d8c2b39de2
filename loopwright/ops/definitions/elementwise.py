"""Elementwise operators that are formulas of the functions in `ir.functions`."""

from __future__ import annotations

import math

from loopwright.errors import LoopwrightError
from loopwright.ops.definitions.namespace import Array, Namespace, Scalar, Value
from loopwright.ops.definitions.precision import element_type, rounded_once


def greater(xp: Namespace, a: Array | Scalar, b: Array | Scalar) -> Value:
    """`a > b`."""
    return xp.less(b, a)


def greater_equal(xp: Namespace, a: Array | Scalar, b: Array | Scalar) -> Value:
    """`a >= b`."""
    return xp.less_equal(b, a)


def isnan(xp: Namespace, x: Array | Scalar) -> Value:
    """Whether `x` is NaN."""
    return xp.not_equal(x, x)


def isinf(xp: Namespace, x: Array | Scalar) -> Value:
    """Whether `x` is an infinity of either sign."""
    return xp.equal(xp.abs(x), math.inf)


def sign(xp: Namespace, x: Array) -> Value:
    """-1, 0 or 1 by the sign of `x`, and NaN for NaN."""
    unit = xp.subtract(xp.cast(xp.less(0, x), x.dtype), xp.cast(xp.less(x, 0), x.dtype))
    return xp.where(isnan(xp, x), x, unit) if element_type(x.dtype).is_float else unit


def trunc_divide(xp: Namespace, a: Array | Scalar, b: Array | Scalar) -> Value:
    """The quotient rounded towards zero, as in C."""
    x, y = xp.promote((a, b))
    if element_type(x.dtype).is_float:
        return xp.trunc(xp.divide(x, y))
    return xp.floor_divide(xp.subtract(x, xp.fmod(x, y)), y)


def clip(
    xp: Namespace,
    x: Array | Scalar,
    min: Array | Scalar | None = None,
    max: Array | Scalar | None = None,
) -> Value:
    """`minimum(maximum(x, min), max)`. Either bound may be None."""
    value = xp.promote([x])[0] if min is None else xp.maximum(x, min)
    return value if max is None else xp.minimum(value, max)


def relu(xp: Namespace, x: Array | Scalar) -> Value:
    """`maximum(x, 0)`."""
    return xp.maximum(x, 0)


@rounded_once
def leaky_relu(xp: Namespace, x: Value, negative_slope: Scalar = 0.01) -> Value:
    """`x` where it is positive, else `x * negative_slope`."""
    return xp.where(x > 0, x, x * negative_slope)


@rounded_once
def silu(xp: Namespace, x: Value) -> Value:
    """`x * sigmoid(x)`."""
    return x * xp.sigmoid(x)


@rounded_once
def gelu(xp: Namespace, x: Value, approximate: bool = False) -> Value:
    """`x` times the normal distribution function of `x`: by erf, or if `approximate` by tanh."""
    if approximate not in (True, False):  # PyTorch's "none" would count as true
        raise LoopwrightError(f"approximate must be True or False, got {approximate!r}.")
    if approximate:
        return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + xp.erf(x * math.sqrt(0.5)))


@rounded_once
def softplus(xp: Namespace, x: Value) -> Value:
    """`log(1 + exp(x))`, without overflow on the way."""
    return xp.where(x > 0, x, 0) + xp.log1p(xp.exp(xp.where(x > 0, -x, x)))


@rounded_once
def rsqrt(xp: Namespace, x: Value) -> Value:
    """`1 / sqrt(x)`."""
    return 1 / xp.sqrt(x)


@rounded_once
def arcsinh(xp: Namespace, x: Value) -> Value:
    """The inverse of the hyperbolic sine."""
    size = _flip_sign(xp, x, x)
    near, far = xp.minimum(size, 2e9), xp.maximum(size, 0.5e9)
    small = xp.log1p(near * (1 + near / (1 + xp.sqrt(1 + near * near))))
    return _flip_sign(xp, xp.where(size < 1e9, small, xp.log(far) + math.log(2)), x)


@rounded_once
def arccosh(xp: Namespace, x: Value) -> Value:
    """The inverse of the hyperbolic cosine."""
    near = xp.minimum(x, 2e9) - 1
    small = xp.log1p(near + xp.sqrt(near) * xp.sqrt(near + 2))
    return xp.where(x < 1e9, small, xp.log(x) + math.log(2))


@rounded_once
def arctanh(xp: Namespace, x: Value) -> Value:
    """The inverse of the hyperbolic tangent."""
    return (xp.log1p(x) - xp.log1p(-x)) / 2


def _flip_sign(xp: Namespace, value: Value, x: Value) -> Value:
    """Negates `value` where x < 0. For `x` itself that is `abs`, but with a slope of 1 at 0."""
    return xp.where(x < 0, -value, value)
