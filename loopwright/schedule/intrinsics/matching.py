"""Matches a loop nest against an intrinsic's definition, whose loads stand for any operand.

    int32(a[k]) * int32(b[j, k])    matches    int32(A[i, 2*ko + k]) * (int32(B[j, 2*ko + k]) - 8)

There `b[j, k]` stands for `int16(B[j, 2*ko + k]) - 8`, since that fits `b`'s type.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations, product
from math import gcd
from typing import NamedTuple

from loopwright.dtypes import FLOAT32, DType
from loopwright.ir import arith
from loopwright.ir.expr import (
    Apply,
    Axis,
    Cast,
    Combiner,
    Const,
    Expr,
    Load,
    Op,
    Select,
    as_int,
    index,
)
from loopwright.ir.linear import Linear
from loopwright.ir.ranges import Range, is_integer_data, value_ranges
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.small_sums import SmallSums
from loopwright.ir.tensor import Compute, Tensor, operations
from loopwright.ir.visit import combine, loads, rewrite, substitute
from loopwright.schedule.intrinsics.intrinsic import Intrinsic

Operands = Mapping[Load, Expr]
"""For each load in an intrinsic's definition, what it stands for, over the intrinsic's axes."""


class Match(NamedTuple):
    order: Sequence[int]  # the position among the loops of each of the intrinsic's axes
    operands: Operands


def matches(
    intrinsic: Intrinsic, loops: Sequence[Axis], combiner: Combiner | None, term: Expr
) -> Iterator[Match]:
    """Yields the ways in which `term`, over `loops`, is what the intrinsic computes."""
    if len(loops) != len(intrinsic.axes) or not _combines_alike(intrinsic, combiner):
        return
    term = _contracted(term)
    for order in permutations(range(len(loops))):
        axes = {loops[n]: axis for n, axis in zip(order, intrinsic.axes, strict=True)}
        if all(x.extent is y.extent and x.reduces == y.reduces for x, y in axes.items()):
            found = _unify(intrinsic.term, substitute(term, axes), {}, frozenset(intrinsic.axes))
            yield from (Match(order, x) for x in found if _is_one_value_each(x))


def out_of_range(intrinsic: Intrinsic, operands: Operands) -> tuple[Load, Range] | None:
    """Returns an operand that may leave the range that the intrinsic needs, with its own range."""
    for load, operand in operands.items():
        if (allowed := intrinsic.ranges.get(load.source)) is not None:  # type: ignore[call-overload]
            low, high = range_of(operand)
            if (low < allowed[0] or high > allowed[1]) and not _has_small_sums(intrinsic, operand):
                return load, (low, high)
    return None


def _has_small_sums(intrinsic: Intrinsic, operand: Expr) -> bool:
    """Whether the intrinsic's terms are one run of a `SmallSums`, or of a padded copy."""
    while True:
        match operand:
            case Select(condition, x, Const(_, 0)) if not condition.reads:
                operand = x
            case Cast(dtype, x) if dtype.kind == "int" and x.type.kind == "int":
                operand = x
            case Load(Tensor(op=Compute(reduction=None) as op, value_index=n), indices):
                operand = op.at(indices, n)
            case Load(Tensor(op=SmallSums(dimension=d, run=run)), indices) if intrinsic.run:
                summed = intrinsic.definition.reduce_axis
                term = Linear.of(arith.ravel(summed, [x.extent for x in summed]))
                start = Linear.of(simplify(indices[d], Scope().over(summed))) - term
                others = (*start.terms, *indices[:d], *indices[d + 1 :])
                is_aligned = gcd(run, start.constant, *start.terms.values()) % intrinsic.run == 0
                return is_aligned and all(x.variables.isdisjoint(summed) for x in others)
            case _:
                return False


def range_of(value: Expr) -> Range:
    """Bounds an integer, using the definitions of the tensors that it reads."""
    stored: dict[Tensor, Range] = {}
    for op in operations(x.source.op for x in loads(value) if isinstance(x.source, Tensor)):
        if isinstance(op, Compute) and op.reduction is None:
            pairs = zip(op.outputs, op.body, strict=True)
            stored |= {x: value_ranges(y, stored)[y] for x, y in pairs if is_integer_data(y)}  # type: ignore[arg-type]
    return value_ranges(value, stored)[value]  # type: ignore[arg-type]


def narrowed(value: Expr, dtype: DType) -> Expr:
    """Returns the integer `value` as a `dtype`, with as much as possible computed in that type."""
    match value:
        case Cast(via, x) if is_integer_data(x) and via.bits >= dtype.bits and x.dtype != "bool":
            return narrowed(x, dtype) if x.type.bits >= dtype.bits else arith.cast(x, dtype)
        case Apply(Op.ADD | Op.SUB as op, (a, b)) if value.type.bits >= dtype.bits:
            return arith.binary(op, narrowed(a, dtype), narrowed(b, dtype))
        case Select(condition, a, b):
            return arith.select(condition, narrowed(a, dtype), narrowed(b, dtype))
    return arith.cast(value, dtype)


def _combines_alike(intrinsic: Intrinsic, combiner: Combiner | None) -> bool:
    if (node := intrinsic.definition.reduction) is None or combiner is None:
        return node is None and combiner is None
    own = node.combiner
    if len(combiner.identity) != 1 or combiner.identity[0] is not own.identity[0]:
        return False
    (given,) = combine(combiner, own.left, own.right)
    return any(True for _ in _unify(own.results[0], given, {}, frozenset()))


def _contracted(term: Expr) -> Expr:
    """Drops roundings, and widens `float32(a * b)` on halves, as a multiply-add may."""

    def widen(node: Expr) -> Expr:
        match node:
            case Apply(Op.ROUNDED, (x,)) if not x.type.is_half:
                return x
            case Cast(dtype, Apply(Op.MUL, (a, b))) if a.type.is_half and dtype is FLOAT32:
                return arith.cast(a, dtype) * arith.cast(b, dtype)
        return node

    return rewrite(term, widen)


def _unify(wanted: Expr, given: Expr, known: Operands, axes: frozenset[Axis]) -> Iterator[Operands]:
    """Yields `known`, with the operands added that make `wanted` equal `given`."""
    if wanted.type is not given.type:
        return
    match wanted:
        case Load():
            if given.variables & axes <= wanted.variables and known.get(wanted, given) is given:
                yield {**known, wanted: given}
        case Cast(_, Load() as x) if is_integer_data(wanted) and is_integer_data(x):
            at_a_glance = value_ranges(given)[given]
            if all(map(x.type.holds, at_a_glance)) or all(map(x.type.holds, range_of(given))):
                yield from _unify(x, narrowed(given, x.type), known, axes)
        case _ if not wanted.reads and given.variables <= wanted.variables and not given.reads:
            is_swapped = _commutes(wanted) and wanted.with_operands(wanted.operands[::-1]) is given
            if is_swapped or simplify(wanted, Scope()) is simplify(given, Scope()):
                yield known
        case _ if type(wanted) is type(given) and _function(wanted) == _function(given):
            for order in permutations(given.operands) if _commutes(wanted) else [given.operands]:
                found = [known]
                for pair in zip(wanted.operands, order, strict=True):
                    found = [more for each in found for more in _unify(*pair, each, axes)]
                yield from found


def _function(node: Expr) -> tuple[object, ...]:
    """Returns what a node does to its operands. A leaf is like nothing but itself."""
    own = (getattr(node, field, None) for field in ("op", "function", "library"))
    return *own, len(node.operands) or id(node)


def _commutes(node: Expr) -> bool:
    return isinstance(node, Apply) and node.op in (Op.ADD, Op.MUL, Op.AND, Op.OR, Op.XOR)


def _is_one_value_each(operands: Operands) -> bool:
    """Whether the points that read one element of an input, as in `a[i + k]`, agree on it."""
    sources = [load.source for load in operands]
    values: dict[object, Expr] = {}
    for load, operand in operands.items():
        if sources.count(load.source) == 1 and dense_order(load) is not None:
            continue
        axes = [x for x in load.variables if isinstance(x, Axis)]
        for point in product(*(map(index, range(as_int(x.extent) or 0)) for x in axes)):
            at = dict(zip(axes, point, strict=True))
            element, value = (simplify(substitute(x, at), Scope()) for x in (load, operand))
            if values.setdefault(element, value) is not value:
                return False
    return True


def dense_order(load: Load) -> list[Axis] | None:
    """Returns the axes, outermost first, in whose loops `load` reads its whole input in order."""
    form = Linear.of(arith.ravel(load.indices, load.source.extents))
    axes, size = sorted(form.terms, key=form.terms.__getitem__), 1
    for axis in axes:
        if not isinstance(axis, Axis) or form.terms[axis] != size:
            return None
        size *= as_int(axis.extent) or 0
    is_whole = not form.constant and size == as_int(arith.product(load.source.extents))
    return axes[::-1] if is_whole else None  # type: ignore[return-value]
