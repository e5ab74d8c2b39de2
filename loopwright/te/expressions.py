"""Builders for the expressions that have no Python operator."""

from __future__ import annotations

from loopwright import dtypes
from loopwright.dtypes import BOOL
from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import Expr, Op, Operand


def const(value: bool | int | float, dtype: object = None) -> Expr:
    """A number as an expression. Without `dtype`, it is an int32 or a float32."""
    if isinstance(value, Expr) or not arith.is_operand(value):
        raise LoopwrightError(f"te.const takes a number, got {value!r}.")
    return arith.convert(value) if dtype is None else arith.const(value, dtypes.parse(dtype))


def if_then_else(cond: Operand, t: Operand, f: Operand) -> Expr:
    """`t` where `cond` holds, else `f`. Only that branch is evaluated, so it can guard a load."""
    return arith.select(cond, t, f)


def all(*conditions: Operand) -> Expr:
    """Whether every condition holds. Each is evaluated, whatever the others give."""
    return arith.all_of(arith.cast(arith.convert(condition), BOOL) for condition in conditions)


def any(*conditions: Operand) -> Expr:
    """Whether any condition holds. Each is evaluated, whatever the others give."""
    result = arith.convert(False)
    for condition in conditions:
        result |= arith.cast(arith.convert(condition), BOOL)
    return result


def abs(x: Operand) -> Expr:
    """The absolute value."""
    return arith.unary(Op.ABS, x)


def sqrt(x: Operand) -> Expr:
    """The square root, correctly rounded."""
    return arith.unary(Op.SQRT, x)
