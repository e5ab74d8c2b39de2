"""Builds expressions from what users write: converts numbers, promotes types, folds indices."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from loopwright import dtypes
from loopwright.dtypes import BOOL, FLOAT32, INDEX, INT32, INT64, DType
from loopwright.errors import LoopwrightError
from loopwright.ir.expr import (
    COMPARISONS,
    FALSE,
    ON_FLOATS,
    ON_INTEGERS,
    ONE,
    ROUNDINGS,
    TRUE,
    ZERO,
    Apply,
    Bitcast,
    Cast,
    Const,
    Expr,
    Op,
    Operand,
    Select,
    as_int,
    index,
)

_ON_INDICES: dict[Op, Callable[[Any, Any], int]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.FLOORDIV: lambda a, b: a // b if b else 0,
    Op.MOD: lambda a, b: a % b if b else 0,
    Op.MIN: min,
    Op.MAX: max,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
}
_ORDERINGS = COMPARISONS | {Op.MIN, Op.MAX}
_ON_BOOLS = {Op.ADD: Op.OR, Op.MAX: Op.OR, Op.MUL: Op.AND, Op.MIN: Op.AND}
_NOT_ON_BOOLS = frozenset({Op.SUB, Op.NEG, Op.FLOORDIV, Op.MOD, Op.SHL, Op.SHR, Op.POPCOUNT})
_MOST_FACTORS = 64


def is_operand(value: object) -> bool:
    """Whether `convert` takes `value`."""
    return isinstance(value, Expr | int | float | np.number | np.bool_) or _is_bfloat16(value)


def _is_bfloat16(value: object) -> bool:
    return isinstance(value, np.generic) and value.dtype.name == "bfloat16"


def const(value: bool | int | float, dtype: DType) -> Const:
    """The constant of `dtype` nearest to `value`. An integer must fit."""
    if dtype is BOOL:
        return Const(BOOL, bool(value))
    if dtype.is_float:
        with np.errstate(over="ignore"):
            is_huge = isinstance(value, int) and abs(value) >= 2**1023
            number = (math.inf if value > 0 else -math.inf) if is_huge else float(value)
            return Const(dtype, float(dtype.numpy.type(number)))
    low, high = dtype.limits
    if not low <= value <= high:
        raise LoopwrightError(f"{value} does not fit in {dtype}, which holds {low} to {high}.")
    return Const(dtype, int(value))


def limit(dtype: DType, upper: bool, finite: bool = False) -> Const:
    """The greatest or the least value of a type. For a float it is infinite, unless `finite`."""
    if not dtype.is_float:
        return const(dtype.limits[upper], dtype)
    size = dtype.largest if finite else math.inf
    return const(size if upper else -size, dtype)


def convert(value: object, like: DType | None = None) -> Expr:
    """Makes `value` an expression. A Python number takes the type `like` if its kind allows."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, bool | np.bool_):
        return Const(BOOL, bool(value))
    if isinstance(value, int | np.integer):
        return const(int(value), INDEX if like in (None, BOOL) else like)
    if isinstance(value, float | np.floating) or _is_bfloat16(value):
        return const(float(value), like if like and like.is_float else FLOAT32)  # type: ignore[arg-type]
    hint = getattr(value, "hint_as_operand", "")
    raise LoopwrightError(f"expected an expression or a number, got {value!r}.{hint}")


def cast(value: Expr, dtype: DType) -> Expr:
    """`value` as `dtype`. A constant is converted at once, if it fits."""
    if value.type is dtype:
        return value
    if isinstance(value, Const):
        number = value.value
        if dtype is BOOL or (value.type.is_float and dtype.is_float):
            return const(number, dtype)
        low, high = (-(2**53), 2**53) if dtype.is_float else dtype.limits
        if low <= number <= high:
            return const(number, dtype)
    return Cast(dtype, value)


def bitcast(value: Expr, dtype: DType) -> Expr:
    """The bits of `value` as another type of the same width."""
    value = cast(value, value.type.stored)
    if value.type.bits != dtype.bits:
        raise LoopwrightError(f"`{value}` is {value.dtype}, which is not as wide as {dtype}.")
    return value if value.type is dtype else Bitcast(dtype, value)


def to_index(value: object, what: str) -> Expr:
    """Makes an integer of any type an index. `what` names it in the error."""
    expr = convert(value)
    if expr.type.is_float or expr.type is BOOL:
        raise LoopwrightError(f"{what} must be an integer, but `{expr}` is {expr.dtype}.")
    return _as_index(expr) if expr.type is INT64 and not expr.reads else cast(expr, INDEX)


def _as_index(root: Expr) -> Expr:
    """Arithmetic on int64 sizes is that of indices, and as such the index algebra can read it."""
    from loopwright.ir.visit import postorder

    def parts(node: Expr) -> tuple[Expr, ...]:
        return node.operands if isinstance(node, Apply) and node.op in _ON_INDICES else ()

    done: dict[Expr, Expr] = {}
    for node in postorder((root,), parts):
        if isinstance(node, Apply) and parts(node):
            done[node] = binary(node.op, *(done[x] for x in node.operands))
        else:
            is_widened = isinstance(node, Cast) and node.value.type is INDEX
            done[node] = cast(node.operands[0] if is_widened else node, INDEX)
    return done[root]


def unify(a: object, b: object) -> tuple[Expr, Expr]:
    """Converts two operands to their common type."""
    x = convert(a, b.type if isinstance(b, Expr) else None)
    y = convert(b, a.type if isinstance(a, Expr) else None)
    if x.type is y.type:
        return x, y
    common = dtypes.promote(x.type, y.type)
    # Users know axes as int32, so `i + te.const(1, "int32")` is as much an index as `i + 1`.
    if {x.type, y.type} == {INDEX, INT32} and isinstance(x if x.type is INT32 else y, Const):
        common = INDEX
    return cast(x, common), cast(y, common)


def binary(op: Op, left: Operand, right: Operand) -> Expr:
    """`op` on two operands, in their common type. Only indices and conditions are folded."""
    if op in COMPARISONS:
        left, right = _widen_index(left, right), _widen_index(right, left)
    if op in _ORDERINGS and (exact := _across_ranges(op, left, right)) is not None:
        return exact
    a, b = unify(left, right)
    if a.type is BOOL:
        op = _ON_BOOLS.get(op, op)
    _require_type(op, a, b)
    if a.type is INDEX and op in (Op.SHL, Op.SHR):
        if (count := as_int(b)) is not None and 0 <= count < 62:
            return binary(Op.MUL if op is Op.SHL else Op.FLOORDIV, a, 1 << count)
        a, b = cast(a, INT32), cast(b, INT32)
    if a.type is INDEX:
        return _fold_indices(op, a, b)
    if a.type is BOOL and op in (Op.AND, Op.OR):
        neutral = TRUE if op is Op.AND else FALSE
        for x, y in ((a, b), (b, a)):
            if isinstance(x, Const) or x is y:
                return y if x is neutral else x
    return Apply(op, (a, b))


def _across_ranges(op: Op, left: Operand, right: Operand) -> Expr | None:
    """A comparison, minimum or maximum of integers that their common type may not both hold.

    For example -1 is less than every uint8, although as a uint8 it is 255. None for other operands.
    """
    for side, (x, other) in enumerate(((left, right), (right, left))):
        if not isinstance(other, Expr) or other.type.is_float:
            continue
        if isinstance(x, int | np.integer) and not other.type.holds(int(x)):
            result = _ON_INDICES[op](*((0, int(x)) if side else (int(x), 0)))
            if op in COMPARISONS:
                return Const(BOOL, bool(result))
            return other if result == 0 and other.type is not BOOL else None
        if isinstance(x, Expr) and dtypes.loses_sign(x.type, other.type):
            a, b = unify(left, right)
            if op not in COMPARISONS:
                return select(binary(Op.LT, left, right), *((a, b) if op is Op.MIN else (b, a)))
            return binary(op, select(x < 0, side, a), select(x < 0, 1 - side, b))
    return None


def _widen_index(value: Operand, other: Operand) -> Operand:
    """An index that is compared with integer data keeps its value, rather than wrap to int32."""
    if not (isinstance(value, Expr) and value.type is INDEX and isinstance(other, Expr)):
        return value
    is_size = other.type is INDEX or (other.type is INT32 and isinstance(other, Const))
    return value if is_size or other.type.is_float else cast(value, INT64)


def _fold_indices(op: Op, a: Expr, b: Expr) -> Expr:
    if isinstance(a, Const) and isinstance(b, Const) and op in _ON_INDICES:
        value = _ON_INDICES[op](a.value, b.value)
        return Const(BOOL, bool(value)) if op in COMPARISONS else index(value)
    if (b is ZERO and op in (Op.ADD, Op.SUB)) or (b is ONE and op in (Op.MUL, Op.FLOORDIV)):
        return a
    if (a is ZERO and op is Op.ADD) or (a is ONE and op is Op.MUL):
        return b
    return Apply(op, (a, b))


def unary(op: Op, value: Operand) -> Expr:
    """`op` on one operand. An integer becomes a float32 for a function of floats."""
    a = convert(value)
    if op in ROUNDINGS and not a.type.is_float:
        return a
    if op in ON_FLOATS and not a.type.is_float:
        a = cast(a, FLOAT32)
    if op is Op.POPCOUNT:
        a = cast(a, a.type.stored)
    _require_type(op, a)
    if op is Op.NOT and a.type is BOOL:
        return _negate(a)
    if a.type is INDEX:
        return {Op.NEG: ZERO - a, Op.NOT: -1 - a, Op.ABS: maximum(a, ZERO - a)}[op]
    return a if op is Op.ABS and a.type.kind in ("uint", "bool") else Apply(op, (a,))


def power(base: Operand, exponent: Operand) -> Expr:
    """Integers wrap. To a negative power, they give the true value rounded towards zero."""
    a, b = unify(base, exponent)
    if a.type.is_float:
        return a * a if isinstance(b, Const) and b.value == 2 else Apply(Op.POWER, (a, b))
    if (count := as_int(b)) is not None and 0 <= count <= _MOST_FACTORS:
        one: Expr = const(1, a.type)
        return reduce(operator.mul, [a] * count, one)
    a, b = (cast(x, INT32 if x.type is BOOL else x.type.stored) for x in (a, b))
    result: Expr = const(1, a.type)
    square = a
    for bit in range(b.type.bits):
        result, square = select((b >> bit) & 1, result * square, result), square * square
    return select((b < 0) & (abs(a) != 1), 0, result)


def rounded(value: Expr) -> Expr:
    """`value`, safe from being contracted into a multiply-add with whatever uses it."""
    is_product = isinstance(value, Apply) and value.op is Op.MUL and value.type.is_float
    return Apply(Op.ROUNDED, (value,)) if is_product else value


def _negate(condition: Expr) -> Expr:
    match condition:
        case Const(_, value):
            return Const(BOOL, not value)
        case Apply(Op.NOT, (inner,)):
            return inner
        case Apply(Op.EQ | Op.NE as op, operands):
            return Apply(Op.NE if op is Op.EQ else Op.EQ, operands)
        case Apply(Op.LT | Op.LE as op, (a, b)) if not a.type.is_float:  # NaN is in no order
            return Apply(Op.LE if op is Op.LT else Op.LT, (b, a))
    return Apply(Op.NOT, (condition,))


def _require_type(op: Op, *operands: Expr) -> None:
    dtype = operands[0].type
    if op is Op.DIV and not dtype.is_float:
        problem = "divides two integers. Use // to round down, or .astype('float32') first."
    elif op in ON_INTEGERS and dtype.is_float:
        problem = f"needs integers, not {dtype}."
    elif op in _NOT_ON_BOOLS and dtype is BOOL:
        problem = "is not defined on bool. Use .astype('int32') first."
    else:
        return
    raise LoopwrightError(f"`{Apply(op, operands)}` {problem}")


def select(condition: Operand, then: Operand, otherwise: Operand) -> Expr:
    """A `Select` in the common type of its branches, unless only one can be taken."""
    test = cast(convert(condition), BOOL)
    a, b = unify(then, otherwise)
    if isinstance(test, Const) or a is b:
        return a if test is TRUE else b
    return Select(test, a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return binary(Op.MIN, a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return binary(Op.MAX, a, b)


def ceildiv(a: Expr, b: Expr | int) -> Expr:
    return (a + (b - 1)) // b


def product(factors: Iterable[Expr]) -> Expr:
    result: Expr = ONE
    return reduce(operator.mul, factors, result)


def all_of(conditions: Iterable[Expr]) -> Expr:
    """The conjunction of `conditions`, which for none is true."""
    result: Expr = TRUE
    return reduce(operator.and_, conditions, result)


def in_range(indices: Iterable[Expr], extents: Iterable[Expr]) -> Expr:
    """The condition that each index is in [0, extent)."""
    return all_of((i >= 0) & (i < n) for i, n in zip(indices, extents, strict=True))


def conjuncts(condition: Expr) -> Iterator[Expr]:
    """The simplest conditions that all hold exactly when `condition` does."""
    pending = [condition]
    while pending:
        match pending.pop():
            case Apply(Op.AND, (a, b)):
                pending += (b, a)
            case Apply(Op.NOT, (Apply(Op.OR, (a, b)),)):
                pending += (_negate(b), _negate(a))
            case part if part is not TRUE:
                yield part
