"""The rewrite behind `narrow`, which makes a sum of products fit a dot-product instruction.

    sum(int32(A[i, k] - z) * int32(B[k, j]))            becomes, for vpdpbusd,
    sum(int32(A[i, 4 * ko + ki]) * int32(B[4 * ko + ki, j])) - z * sum(B[k, j])

An operand that is not of the instruction's type gets a stage, which may shift it by 128 and pads
its depth with zeros. Integers wrap, so taking a zero point out of the sum is exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from loopwright import dtypes
from loopwright.dtypes import DType
from loopwright.ir import arith
from loopwright.ir.expr import Apply, Axis, Cast, Const, Expr, Load, Op, Reduce, Select, as_int
from loopwright.ir.linear import Linear
from loopwright.ir.ranges import Range
from loopwright.ir.small_sums import SmallSums
from loopwright.ir.tensor import (
    Compute,
    Constant,
    Placeholder,
    Tensor,
    operations,
    reducing_axis,
    spatial_axis,
)
from loopwright.ir.visit import is_check, loads, nodes, substitute, with_totals
from loopwright.schedule.intrinsics.intrinsic import Intrinsic
from loopwright.schedule.intrinsics.matching import range_of
from loopwright.schedule.primitives.merging import over_indices

_BYTES = dtypes.parse("int8"), dtypes.parse("uint8")


class _Narrow(NamedTuple):
    """An operand as `value - zero`. The value fits `type`, and all terms share the zero."""

    value: Expr
    zero: Expr | None
    type: DType


def is_box(node: Reduce) -> bool:
    """Whether each reduce axis runs from 0 over its own extent, which no data or axis changes."""
    return all(
        as_int(begin) == 0
        and n is axis.extent
        and not (n.reads or any(isinstance(x, Axis) for x in n.variables))
        for axis, begin, n in node.ranges
    )


def factors(op: Compute) -> tuple[Expr, Expr] | None:
    """Returns the factors of a plain sum of products: one to broadcast, and one for the lanes.

    The second varies along a spatial axis where the first does not. Weights take that place.
    """
    if (node := op.reduction) is None or not node.combiner.is_sum or not is_box(node):
        return None
    match node.values:
        case (Apply(Op.MUL, (x, y)) as term,) if not any(map(is_check, nodes(term))):
            axes = [axis for axis in op.axis if as_int(axis.extent) != 1]

            def rank(pair: tuple[Expr, Expr]) -> tuple[bool, int]:
                own = pair[1].variables - pair[0].variables
                last = max((n for n, axis in enumerate(axes) if axis in own), default=-1)
                return last >= 0 and reads_weights(pair[1]), last

            best = max((x, y), (y, x), key=rank)
            are_summed = all(side.variables & set(node.axes) for side in best)
            return best if rank(best)[1] >= 0 and are_summed else None
    return None


def reads_weights(value: Expr) -> bool:
    """Whether `value` reads a tensor that is known at build time."""

    def is_known(tensor: Tensor) -> bool:
        upstream = operations([tensor.op])
        has_constant = any(isinstance(op, Constant) for op in upstream)
        return has_constant and not any(isinstance(op, Placeholder) for op in upstream)

    return any(isinstance(x.source, Tensor) and is_known(x.source) for x in loads(value))


def as_dot(op: Compute, intrinsic: Intrinsic) -> tuple[list[Compute], Compute] | None:
    """Returns new stages, and `op` rewritten to read them. Returns None if it cannot fit."""
    if (pair := factors(op)) is None or not is_plain_dot(intrinsic):
        return None
    node, (few, many) = op.reduction, intrinsic.inputs
    assert node is not None
    if node.type is not intrinsic.output.type:
        return None
    # Bytes that the instruction takes as 16 bits are widened in registers.
    stored = (*_BYTES, many.type) if many.type.name == "int16" else (many.type,)
    x = _narrow(pair[0], node.axes, [few.type], intrinsic.ranges.get(few))
    y = _narrow(pair[1], node.axes, stored, intrinsic.ranges.get(many))
    group, depth = intrinsic.terms, _depth(node, pair, intrinsic.terms)
    if y is None and (along := _runs_along(pair[1], intrinsic.run)) in set(node.axes):
        y, depth = _Narrow(pair[1], None, many.type), along
    if x is None or y is None or depth is None:
        return None
    outer = reducing_axis(f"{depth.name}.group", arith.ceildiv(depth.extent, group))
    inner = [reducing_axis(f"{depth.name}.term", x.extent) for x in intrinsic.axes[1:]]
    stages: list[Compute] = []
    sides = [
        _stored(op, x, depth, outer.extent * group, stages, is_broadcast=True).astype(node.type),
        _stored(op, y, depth, outer.extent * group, stages, is_broadcast=False).astype(node.type),
    ]
    axes = [*(outer if axis is depth else axis for axis in node.axes), *inner]
    term = substitute(sides[0] * sides[1], {depth: outer * group + arith.ravel(inner, few.extents)})
    total: Expr = Reduce.over(node.combiner, axes, [term])
    if x.zero is not None:
        rest = _total(op, sides[1], stages)
        count = arith.cast(arith.product(node.extents), node.type)
        total -= x.zero * (rest if y.zero is None else rest - count * y.zero)
    if y.zero is not None:
        total -= y.zero * _total(op, sides[0], stages)
    return stages, op.mapped(lambda value: with_totals(value, [total]))


def is_plain_dot(intrinsic: Intrinsic) -> bool:
    """Whether it has the form `c[j] += sum(a[k] * b[j, k])`, in which k may be several axes."""
    match intrinsic.inputs, intrinsic.definition.axis, intrinsic.term:
        case (a, b), (j,), Apply(Op.MUL, (Cast(_, x), Cast(_, y))) if intrinsic.accumulates:
            *outer, k = summed = intrinsic.definition.reduce_axis
            return {x, y} == {Load(a, summed), Load(b, (*outer, j, k))}
    return False


def _runs_along(weights: Expr, run: int) -> Axis | None:
    """Returns the axis along which `weights` have small sums for runs of that length, if any."""
    match weights:
        case Cast(_, Load(Tensor(op=SmallSums() as op), indices)) if run and op.run % run == 0:
            axis = indices[op.dimension]
            is_alone = sum(axis in i.variables for i in indices) == 1
            return axis if isinstance(axis, Axis) and is_alone else None
    return None


def _narrow(
    operand: Expr, summed: Sequence[Axis], types: Sequence[DType], allowed: Range | None
) -> _Narrow | None:
    """Fits an operand to the first of `types` that will do, with no zero point if it can."""
    if operand.type.is_float:
        value = _before_widening(operand, types[0])
        return None if value is None else _Narrow(value, None, types[0])
    for size in sorted({x.bits for x in types}):
        for value, zero in ((operand, None), _without_zero(operand, summed)):
            low, high = range_of(value)
            ends = [(x, allowed or x.limits) for x in types if x.bits == size]
            for dtype, (least, most) in ends:
                if least <= low and high <= most:
                    return _Narrow(value, zero, dtype)
            dtype, (least, most) = ends[0]
            if high - low <= most - least:
                shift = arith.const(low - least, value.type)
                return _Narrow(value - shift, -shift if zero is None else zero - shift, dtype)
    return None


def _before_widening(value: Expr, dtype: DType) -> Expr | None:
    match value:
        case Cast(_, x) if x.type is dtype:
            return x
        case Select(condition, x, Const(_, 0)) if (own := _before_widening(x, dtype)) is not None:
            return arith.guarded([condition], own)
    return None


def _without_zero(operand: Expr, summed: Sequence[Axis]) -> tuple[Expr, Expr | None]:
    """Splits an operand into `value - zero`. Padding with 0 becomes padding with the zero point."""
    match operand:
        case Apply(Op.SUB, (value, zero)) if zero.variables.isdisjoint(summed):
            return value, zero
        case Select(condition, inside, Const(_, 0)):
            value, found = _without_zero(inside, summed)
            # The zero point is read outside the condition from now on.
            if found is not None and found.variables.isdisjoint(condition.variables):
                return arith.select(condition, value, found), found
    return operand, None


def _depth(node: Reduce, pair: Sequence[Expr], group: int) -> Axis | None:
    """Returns the reduce axis to take in groups: the least padded, and then the most contiguous."""
    indices = _main_load(pair[0]).operands

    def rank(axis: Axis) -> tuple[float, int]:
        length = as_int(axis.extent)
        filled = 1 if length is None else length / (-(-length // group) * group or 1)
        return round(filled, 1), max(n for n, i in enumerate(indices) if axis in i.variables)

    shared = [x for x in node.axes if x in pair[1].variables & _main_load(pair[0]).variables]
    return max(shared, key=rank, default=None)


def _main_load(value: Expr) -> Expr:
    return max(loads(value), key=lambda x: len(x.variables), default=value)


def _stored(
    op: Compute,
    operand: _Narrow,
    depth: Axis,
    padded: Expr,
    stages: list[Compute],
    is_broadcast: bool,
) -> Expr:
    """Returns a load of the operand that stays in range while `depth` is below `padded`.

    Past the depth's end, it is zero for the lanes. For a broadcast, the depth is contiguous.
    """
    value, extra = operand.value, (Linear.of(padded) - Linear.of(depth.extent)).expr()
    plain = value.value if isinstance(value, Cast) else value
    if isinstance(plain, Load) and plain.type is operand.type and as_int(extra) == 0:
        is_last = _along(plain, depth) == len(plain.indices) - 1
        if not any(i.reads for i in plain.indices) and (is_last or not is_broadcast):
            return plain
    main = _main_load(value)
    found = over_indices(op, value, main) if isinstance(main, Load) else None
    d = found and _along(found[1], depth)
    if not found or d is None or not (is_broadcast or found[1].indices[d] is depth):
        used = [x for x in (*op.axis, *op.reduce_axis) if x in value.variables]
        own = tuple(spatial_axis(x.name, x.extent) for x in used)
        each = Compute("operand", own, (substitute(value, dict(zip(used, own, strict=True))),))
        found, d = (each, Load(each.output(0), tuple(used))), used.index(depth)
    wide, load = found
    axes = [spatial_axis(x.name, x.extent + extra * int(n == d)) for n, x in enumerate(wide.axis)]
    element = arith.cast(wide.at(axes), operand.type)
    element = (
        element if as_int(extra) == 0 else arith.guarded([axes[d] < wide.axis[d].extent], element)
    )
    order = sorted(range(len(axes)), key=lambda n: is_broadcast and n == d)
    name = f"{main.source.name if isinstance(main, Load) else op.name}.narrow"
    stages.append(Compute(name, tuple(axes[n] for n in order), (element,)))
    return Load(stages[-1].output(0), tuple(load.indices[n] for n in order))


def _along(load: Load, axis: Axis) -> int | None:
    """Returns the one dimension of `load` that `axis` moves along, if it takes steps of 1."""
    moved = [n for n, i in enumerate(load.indices) if axis in i.variables]
    return (
        moved[0]
        if len(moved) == 1 and Linear.of(load.indices[moved[0]]).stride(axis) == 1
        else None
    )


def _total(op: Compute, operand: Expr, stages: list[Compute]) -> Expr:
    """Adds a stage that sums one operand over all the terms, and returns its load."""
    assert op.reduction is not None
    used = [x for x in op.axis if x in operand.variables]
    own = {x: spatial_axis(x.name, x.extent) for x in used}
    summed = {x: reducing_axis(x.name, x.extent) for x in op.reduce_axis}
    term = substitute(operand, own | summed)
    total = Reduce.over(op.reduction.combiner, list(summed.values()), [term])
    stages.append(Compute(f"{op.name}.offsets", tuple(own.values()), (total,)))
    return Load(stages[-1].output(0), tuple(used))
