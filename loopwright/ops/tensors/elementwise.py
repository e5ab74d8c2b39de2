"""Elementwise primitives on tensors, with NumPy's broadcasting. Any operand may be a number."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from loopwright import dtypes, te
from loopwright.dtypes import BOOL, FLOAT32
from loopwright.ir import Expr, arith
from loopwright.ir.expr import UNARY, Op, Operand
from loopwright.ir.functions import FUNCTIONS
from loopwright.ops.definitions.precision import floating
from loopwright.ops.tensors.lazy import AnyTensor, Lazy, elementwise


def _divide(a: Operand, b: Operand) -> Expr:
    """Integers become floats at once, as their common type may not hold them both."""
    if not any(isinstance(x, Expr) and x.type.is_float for x in (a, b)):
        a, b = (arith.convert(x, FLOAT32).astype(FLOAT32) for x in (a, b))
    return arith.binary(Op.DIV, a, b)


# These three instructions take only floats, and their operators take integers too.
_EXTENDED: dict[Op, Callable[..., Expr]] = {Op.DIV: _divide, Op.POWER: te.power, Op.FMOD: te.fmod}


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


def arctan2(a: AnyTensor | Operand, b: AnyTensor | Operand) -> Lazy:
    """The angle of the point `(b, a)`, from -pi to pi, by C's `atan2`."""

    def angle(y: Expr, x: Expr) -> Expr:
        if y.type.is_half:
            return angle(y.astype(FLOAT32), x.astype(FLOAT32)).astype(y.type)
        return te.call_extern(y.type, "atan2f" if y.type is FLOAT32 else "atan2", y, x)

    return elementwise(angle, *promote((a, b), is_fractional=True))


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
