"""Builds expressions from what users write: converts numbers, promotes types, folds indices.

The builders that Python's operators call, such as `binary` and `cast`, are defined in `expr`,
beside those operators. Other modules take every builder from here.
"""

# mypy: implicit-reexport

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from loopwright.dtypes import BOOL, FLOAT32, INDEX, INT64, DType
from loopwright.errors import LoopwrightError
from loopwright.ir.dag import postorder
from loopwright.ir.expr import (  # noqa: F401
    ON_INDICES,
    ONE,
    TRUE,
    ZERO,
    Apply,
    Bitcast,
    Broadcast,
    Cast,
    Const,
    Expr,
    Load,
    Op,
    Operand,
    Select,
    as_scalar,
    binary,
    cast,
    const,
    convert,
    is_operand,
    power,
    select,
    unary,
    unify,
)


def limit(dtype: DType, upper: bool, finite: bool = False) -> Const:
    """Returns the greatest or the least value of a type: for a float infinity, unless `finite`."""
    if not dtype.is_float:
        return const(dtype.limits[upper], dtype)
    size = dtype.largest if finite else math.inf
    return const(size if upper else -size, dtype)


def bitcast(value: Expr, dtype: DType) -> Expr:
    """Reinterprets the bits of `value` as another type of the same width."""
    value = cast(value, value.type.stored)
    if value.type.bits != dtype.bits:
        raise LoopwrightError(f"`{value}` is {value.dtype}, which is not as wide as {dtype}.")
    return value if value.type is dtype else Bitcast(dtype, value)


def to_index(value: object, what: str) -> Expr:
    """Converts an integer of any type to an index. `what` names it in the error."""
    expr = convert(value)
    if expr.type.is_float or expr.type is BOOL:
        raise LoopwrightError(f"{what} must be an integer, but `{expr}` is {expr.dtype}.")
    return _as_index(expr) if expr.type is INT64 and not expr.reads else cast(expr, INDEX)


def _as_index(root: Expr) -> Expr:
    """Rebuilds arithmetic on int64 sizes in the index type, so that `Linear` can analyse it."""

    def parts(node: Expr) -> tuple[Expr, ...]:
        return node.operands if isinstance(node, Apply) and node.op in ON_INDICES else ()

    done: dict[Expr, Expr] = {}
    for node in postorder((root,), parts):
        if isinstance(node, Apply) and parts(node):
            done[node] = binary(node.op, *(done[x] for x in node.operands))
        else:
            is_widened = isinstance(node, Cast) and node.value.type is INDEX
            done[node] = cast(node.operands[0] if is_widened else node, INDEX)
    return done[root]


def on_floats(op: Op, a: Operand, b: Operand) -> Expr:
    """Applies a function of two floats. Two integers become float32, each from its own type."""
    if not any(isinstance(x, Expr) and x.type.is_float for x in map(as_scalar, (a, b))):
        a, b = (cast(convert(x, FLOAT32), FLOAT32) for x in (a, b))
    return binary(op, a, b)


def rounded(value: Expr) -> Expr:
    """Marks a float product to be rounded on its own, and never fused into a multiply-add."""
    is_product = isinstance(value, Apply) and value.op is Op.MUL and value.type.is_float
    return Apply(Op.ROUNDED, (value,)) if is_product else value


def guarded(conditions: Sequence[Expr], value: Expr, otherwise: Expr | None = None) -> Expr:
    """Returns `value` where all conditions hold, and else `otherwise`, which is zero by default.

    A condition is evaluated only where those before it hold.
    """
    for condition in reversed(conditions):
        value = select(condition, value, const(0, value.type) if otherwise is None else otherwise)
    return value


def guarded_load(value: Expr) -> tuple[Expr, Load] | None:
    """Returns (condition, load) if `value` is that load where the condition holds, and else +0."""
    condition: Expr = TRUE
    while isinstance(value, Select) and not value.condition.reads:
        fill = value.otherwise
        if (fill.value if isinstance(fill, Broadcast) else fill) is not const(0, value.type.scalar):
            return None
        condition, value = condition & value.condition, value.then
    return (condition, value) if isinstance(value, Load) else None


def minimum(a: Operand, b: Operand) -> Expr:
    return binary(Op.MIN, a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return binary(Op.MAX, a, b)


def ceildiv(a: Expr, b: Expr | int) -> Expr:
    return (a + (b - 1)) // b


def product(factors: Iterable[Expr]) -> Expr:
    result: Expr = ONE
    return reduce(operator.mul, factors, result)


def ravel(indices: Iterable[Expr], extents: Iterable[Expr]) -> Expr:
    """Returns the position of `indices` in row-major order."""
    position: Expr = ZERO
    for i, extent in zip(indices, extents, strict=True):
        position = position * extent + i
    return position


def unravel(position: Expr, extents: Sequence[Expr]) -> tuple[Expr, ...]:
    """Returns the indices at a row-major position. The first is not wrapped at its extent."""
    if len(extents) <= 1:
        return (position,) * len(extents)
    return (*unravel(position // extents[-1], extents[:-1]), position % extents[-1])


def all_of(conditions: Iterable[Expr]) -> Expr:
    """Returns the conjunction of `conditions`, which is true if there are none."""
    result: Expr = TRUE
    return reduce(operator.and_, conditions, result)


def in_range(indices: Iterable[Expr], extents: Iterable[Expr]) -> Expr:
    """Returns the condition that each index is in [0, extent)."""
    return all_of((i >= 0) & (i < n) for i, n in zip(indices, extents, strict=True))


def in_bounds(load: Load) -> Expr:
    """Returns the condition that `load` reads an element that exists."""
    return in_range(load.indices, load.source.extents)


def conjuncts(condition: Expr) -> Iterator[Expr]:
    """Yields the parts of a conjunction. For example `a & ~(b | c)` gives a, ~b and ~c."""
    pending = [condition]
    while pending:
        match pending.pop():
            case Apply(Op.AND, (a, b)):
                pending += (b, a)
            case Apply(Op.NOT, (Apply(Op.OR, (a, b)),)):
                pending += (~b, ~a)
            case part if part is not TRUE:
                yield part


def identity(op: Op, dtype: DType) -> Expr:
    """Returns the operand with which an associative operation changes nothing."""
    if op in (Op.MIN, Op.MAX):
        return limit(dtype, upper=op is Op.MIN)
    if op is Op.AND:
        return const(-1 if dtype.is_signed else dtype.limits[1], dtype)
    zero = -0.0 if dtype.is_float else 0  # as -0.0 + 0.0 is 0.0
    return const(1 if op is Op.MUL else zero, dtype)
