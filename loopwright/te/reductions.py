"""Builders for reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from loopwright import dtypes
from loopwright.dtypes import DType
from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import Axis, Combiner, Expr, Op, Operand, Reduce, Var

Axes = Axis | Sequence[Axis]


def sum(expr: Operand, axis: Axes) -> Expr:
    """The sum of `expr` over one reduce axis, or a list of them. It has the type of `expr`."""
    return _reduce("sum", expr, axis)


def min(expr: Operand, axis: Any) -> Expr:
    """The least `expr` over reduce axes or, given any other value, the lesser of the two."""
    return _reduce("min", expr, axis) if _is_axes(axis) else arith.minimum(expr, axis)


def max(expr: Operand, axis: Any) -> Expr:
    """The greatest `expr` over reduce axes or, given any other value, the greater of the two."""
    return _reduce("max", expr, axis) if _is_axes(axis) else arith.maximum(expr, axis)


def min_value(dtype: object) -> Expr:
    """The least value of a type. For a float, it is the least finite one."""
    return _limit(dtypes.parse(dtype), upper=False, finite=True)


def max_value(dtype: object) -> Expr:
    """The greatest value of a type. For a float, it is the greatest finite one."""
    return _limit(dtypes.parse(dtype), upper=True, finite=True)


def _limit(dtype: DType, upper: bool, finite: bool) -> Expr:
    if not dtype.is_float:
        return arith.const(dtype.limits[upper], dtype)
    size = dtype.largest if finite else math.inf
    return arith.const(size if upper else -size, dtype)


def _is_axes(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, Axis) and value.reduces)


@cache
def _combiner(name: str, dtype: DType) -> Combiner:
    x, y = Var(dtype, "x"), Var(dtype, "y")
    op = {"sum": Op.ADD, "min": Op.MIN, "max": Op.MAX}[name]
    identity = arith.const(0, dtype) if op is Op.ADD else _limit(dtype, op is Op.MIN, finite=False)
    return Combiner(name, (x,), (y,), (arith.binary(op, x, y),), (identity,))


def _reduce(name: str, expr: Operand, axis: Axes) -> Expr:
    axes = tuple(axis) if isinstance(axis, list | tuple) else (axis,)
    for given in axes:
        if not (isinstance(given, Axis) and given.reduces):
            raise LoopwrightError(f"te.{name} needs axes made by te.reduce_axis, got `{given}`.")
    if len(set(axes)) < len(axes):
        raise LoopwrightError(f"te.{name} was given an axis twice: {list(axes)}.")
    value = arith.convert(expr)
    value = arith.cast(value, value.type.stored)
    begins, extents = tuple(x.begin for x in axes), tuple(x.extent for x in axes)
    return Reduce(_combiner(name, value.type), axes, begins, extents, (value,), 0)
