"""Operators on each element, with NumPy's broadcasting. Any operand may be a number."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Protocol

from loopwright import dtypes, te
from loopwright.dtypes import FLOAT32
from loopwright.errors import LoopwrightError
from loopwright.ir import Expr, Tensor, arith
from loopwright.ir.expr import Op, Operand
from loopwright.ops import _activations
from loopwright.ops._arguments import checked, require_tensor
from loopwright.ops._extents import Index, at, broadcast
from loopwright.ops._precision import floating, working
from loopwright.ops._stages import stage


@checked
def elementwise(
    function: Callable[..., Operand], *operands: Tensor | Operand, name: str = "elementwise"
) -> Tensor:
    """Applies a function of expressions to each element of the operands, broadcast together.

    A number reaches `function` as it is, and so takes the type of whatever it meets.
    """
    if not callable(function):
        raise LoopwrightError(f"the first argument must be a function, got {function!r}.")
    for x in operands:
        if not arith.is_operand(x):
            require_tensor(x, "an operand that is not a number")

    def element(index: Index) -> Operand:
        return function(*(at(x, index) if isinstance(x, Tensor) else x for x in operands))

    return stage(broadcast(*(x.shape for x in operands if isinstance(x, Tensor))), element, name)


class Unary(Protocol):
    """An operator on each element of one operand."""

    def __call__(self, x: Tensor | Operand, *, name: str = ...) -> Tensor: ...


class Binary(Protocol):
    """An operator on each pair of elements of two operands, broadcast together."""

    def __call__(self, a: Tensor | Operand, b: Tensor | Operand, *, name: str = ...) -> Tensor: ...


def _unary(title: str, function: Callable[[Any], Operand], doc: str) -> Unary:
    def apply(x: Tensor | Operand, *, name: str = title) -> Tensor:
        return elementwise(function, x, name=name)

    apply.__name__, apply.__qualname__, apply.__doc__ = title, title, doc
    return checked(apply)


def _binary(title: str, function: Callable[[Any, Any], Operand], doc: str) -> Binary:
    def apply(a: Tensor | Operand, b: Tensor | Operand, *, name: str = title) -> Tensor:
        return elementwise(function, a, b, name=name)

    apply.__name__, apply.__qualname__, apply.__doc__ = title, title, doc
    return checked(apply)


def _rounded_once(formula: Callable[[Expr], Expr]) -> Callable[[Operand], Expr]:
    """Evaluates a formula of several steps in float32 at least."""

    def apply(operand: Operand) -> Expr:
        x = arith.convert(operand)
        dtype = floating(x.type)
        return formula(x.astype(working(dtype))).astype(dtype)

    return apply


def _divide(a: Operand, b: Operand) -> Expr:
    """Integers become floats at once, as their common type may not hold them both."""
    if not any(isinstance(x, Expr) and x.type.is_float for x in (a, b)):
        a, b = (arith.convert(x, FLOAT32).astype(FLOAT32) for x in (a, b))
    return arith.binary(Op.DIV, a, b)


def _applying(op: Op, is_swapped: bool = False) -> Callable[[Operand, Operand], Expr]:
    return lambda a, b: arith.binary(op, b, a) if is_swapped else arith.binary(op, a, b)


add = _binary("add", _applying(Op.ADD), "`a + b`.")
subtract = _binary("subtract", _applying(Op.SUB), "`a - b`.")
multiply = _binary("multiply", _applying(Op.MUL), "`a * b`.")
divide = _binary("divide", _divide, "`a / b`, which for integers is a float32.")
floor_divide = _binary("floor_divide", _applying(Op.FLOORDIV), "`a // b`, which rounds down.")
mod = _binary("mod", _applying(Op.MOD), "`a % b`, which has the sign of `b`.")
power = _binary("power", te.power, "`a ** b`, which for integers is rounded towards zero.")
minimum = _binary("minimum", arith.minimum, "The lesser of the two, or NaN if either is.")
maximum = _binary("maximum", arith.maximum, "The greater of the two, or NaN if either is.")

equal = _binary("equal", _applying(Op.EQ), "`a == b`.")
not_equal = _binary("not_equal", _applying(Op.NE), "`a != b`.")
less = _binary("less", _applying(Op.LT), "`a < b`.")
less_equal = _binary("less_equal", _applying(Op.LE), "`a <= b`.")
greater = _binary("greater", _applying(Op.LT, True), "`a > b`.")
greater_equal = _binary("greater_equal", _applying(Op.LE, True), "`a >= b`.")

logical_and = _binary("logical_and", te.all, "Whether both are nonzero.")
logical_or = _binary("logical_or", te.any, "Whether either is nonzero.")
logical_xor = _binary("logical_xor", lambda a, b: te.all(a) ^ te.all(b), "Whether just one is.")
logical_not = _unary("logical_not", lambda x: ~te.all(x), "Whether `x` is zero.")

negative = _unary("negative", operator.neg, "`-x`.")
abs = _unary("abs", te.abs, "The absolute value.")
exp = _unary("exp", te.exp, "e to the power `x`.")
log = _unary("log", te.log, "The natural logarithm.")
sqrt = _unary("sqrt", te.sqrt, "The square root.")
rsqrt = _unary("rsqrt", te.rsqrt, "`1 / sqrt(x)`.")
tanh = _unary("tanh", te.tanh, "The hyperbolic tangent.")
sigmoid = _unary("sigmoid", te.sigmoid, "`1 / (1 + exp(-x))`.")
erf = _unary("erf", te.erf, "The error function.")
sin = _unary("sin", te.sin, "The sine of an angle in radians.")
cos = _unary("cos", te.cos, "The cosine of an angle in radians.")
relu = _unary("relu", lambda x: arith.maximum(x, 0), "`maximum(x, 0)`.")
silu = _unary("silu", _rounded_once(lambda x: _activations.silu(te, x)), "`x * sigmoid(x)`.")


@checked
def leaky_relu(
    x: Tensor | Operand, negative_slope: Operand = 0.01, *, name: str = "leaky_relu"
) -> Tensor:
    """`x` where it is positive, else `x * negative_slope`."""
    formula = _rounded_once(lambda x: te.if_then_else(x > 0, x, x * negative_slope))
    return elementwise(formula, x, name=name)


@checked
def gelu(x: Tensor | Operand, approximate: bool = False, *, name: str = "gelu") -> Tensor:
    """`x` times the normal distribution function of `x`: by erf, or if `approximate` by tanh."""
    if not isinstance(approximate, bool):  # PyTorch's "none" would count as true
        raise LoopwrightError(f"approximate must be True or False, got {approximate!r}.")
    return elementwise(_rounded_once(lambda x: _activations.gelu(te, x, approximate)), x, name=name)


@checked
def where(
    condition: Tensor | Operand, a: Tensor | Operand, b: Tensor | Operand, *, name: str = "where"
) -> Tensor:
    """`a` where `condition` is nonzero, else `b`."""
    return elementwise(te.if_then_else, condition, a, b, name=name)


@checked
def clip(
    x: Tensor | Operand,
    min: Tensor | Operand | None = None,
    max: Tensor | Operand | None = None,
    *,
    name: str = "clip",
) -> Tensor:
    """`minimum(maximum(x, min), max)`. Either bound may be None."""

    def clipped(value: Operand, low: Operand, high: Operand) -> Operand:
        value = value if min is None else arith.maximum(value, low)
        return value if max is None else arith.minimum(value, high)

    return elementwise(clipped, x, 0 if min is None else min, 0 if max is None else max, name=name)


@checked
def cast(x: Tensor | Operand, dtype: object, *, name: str = "cast") -> Tensor:
    """`x` as another type."""
    target = dtypes.parse(dtype)
    like = target if target.is_float else None
    return elementwise(lambda value: arith.convert(value, like).astype(target), x, name=name)
