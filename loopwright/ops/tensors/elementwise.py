"""Elementwise primitives on tensors, with NumPy's broadcasting. Any operand may be a number."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from loopwright import dtypes, te
from loopwright.dtypes import BOOL
from loopwright.ir import Expr, arith
from loopwright.ir.expr import UNARY, Op, Operand
from loopwright.ir.functions import FUNCTIONS
from loopwright.ops.definitions.precision import floating
from loopwright.ops.tensors.lazy import AnyTensor, Lazy, elementwise

# These instructions take only floats, and their operators take integers too.
_FRACTIONAL = (Op.DIV, Op.COPYSIGN, Op.ATAN2, Op.HYPOT)
_EXTENDED: dict[Op, Callable[..., Expr]] = {
    Op.POWER: te.power,
    Op.FMOD: te.fmod,
    **{op: functools.partial(arith.on_floats, op) for op in _FRACTIONAL},
}


def function_of(op: Op) -> Callable[..., Lazy]:
    """Returns the primitive for a row of the table `ir.functions`."""
    scalar = functools.partial(arith.unary if op in UNARY else arith.binary, op)

    def unary(x: AnyTensor | Operand) -> Lazy:
        return elementwise(scalar, x)

    def binary(a: AnyTensor | Operand, b: AnyTensor | Operand) -> Lazy:
        return elementwise(_EXTENDED.get(op, scalar), a, b)

    function = unary if op in UNARY else binary
    function.__name__, function.__doc__ = FUNCTIONS[op].name, FUNCTIONS[op].doc
    return function


def logical_and(a: AnyTensor | Operand, b: AnyTensor | Operand) -> Lazy:
    """Whether both are nonzero."""
    return elementwise(te.all, a, b)


def logical_or(a: AnyTensor | Operand, b: AnyTensor | Operand) -> Lazy:
    """Whether either is nonzero."""
    return elementwise(te.any, a, b)


def logical_xor(a: AnyTensor | Operand, b: AnyTensor | Operand) -> Lazy:
    """Whether exactly one is nonzero."""
    return elementwise(lambda x, y: te.all(x) ^ te.all(y), a, b)


def logical_not(x: AnyTensor | Operand) -> Lazy:
    """Whether `x` is zero."""
    return elementwise(lambda value: ~te.all(value), x)


def where(condition: AnyTensor | Operand, a: AnyTensor | Operand, b: AnyTensor | Operand) -> Lazy:
    """`a` where `condition` is nonzero, else `b`."""
    return elementwise(te.if_then_else, condition, a, b)


def cast(x: AnyTensor | Operand, dtype: object) -> Lazy:
    """Converts `x` to another type."""
    target = dtypes.parse(dtype)
    like = target if target.is_float else None
    return elementwise(lambda value: arith.convert(value, like).astype(target), x)


def promote(operands: Sequence[AnyTensor | Operand], is_fractional: bool = False) -> list[Lazy]:
    """Casts the operands to their common type. A number counts only if no operand is a tensor."""
    tensors = [x for x in operands if isinstance(x, AnyTensor)] or map(arith.convert, operands)
    dtype = functools.reduce(dtypes.promote, (x.type.stored for x in tensors), BOOL)
    return [cast(x, floating(dtype) if is_fractional else dtype) for x in operands]
