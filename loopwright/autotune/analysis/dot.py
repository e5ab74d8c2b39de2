"""Finds the intrinsic that can do the innermost steps of a stage's reduction, by structure."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from math import prod
from typing import NamedTuple

from loopwright.dtypes import INDEX
from loopwright.ir.expr import ZERO, Axis, Expr, Load, Reduce, Source, as_int
from loopwright.ir.linear import Linear
from loopwright.ir.ranges import is_integer_data
from loopwright.ir.tensor import Compute
from loopwright.ir.visit import loads, substitute
from loopwright.schedule.intrinsics import catalog, matching
from loopwright.schedule.intrinsics.intrinsic import Intrinsic
from loopwright.schedule.primitives.dot_products import is_box
from loopwright.target import Target


class Dot(NamedTuple):
    """An intrinsic that fills one vector of a stage's output. Axes are positions, as elsewhere."""

    intrinsic: Intrinsic
    group: tuple[int, ...]  # the last reduce axes, which it replaces
    lane_axes: frozenset[int]  # the spatial axes that its vector can run along
    # For each tensor that fills lanes, how many of the group's axes come before those in a tile.
    before_lanes: Mapping[Source, int]
    is_widened: bool  # whether the weights are widened or unpacked in registers

    @property
    def lanes(self) -> int:
        return as_int(self.intrinsic.axes[0].extent) or 0

    @property
    def vectors(self) -> int:
        """How many registers the operand for one vector of outputs takes."""
        return max(self.intrinsic.terms * self.intrinsic.inputs[1].type.bytes // 4, 1)


def candidates(target: Target) -> list[Intrinsic]:
    """Returns the CPU's intrinsics that fill one vector, those with the most work a cycle first.

    The instructions for bfloat16 take subnormal numbers as zero, so no rule picks them.
    """
    own = (x for x in catalog.intrinsics(target) if x.output.ndim == 1)
    exact = (x for x in own if not x.inputs[0].type.is_half)
    return sorted(exact, key=lambda x: x.cost.slots / prod(as_int(y.extent) or 0 for y in x.axes))


def dot_of(op: Compute, target: Target) -> Dot | None:
    """Returns the best intrinsic for the last reduce axes of `op`, if any fits."""
    if (node := op.reduction) is None or target.gpu or len(node.axes) < 2:
        return None
    is_narrow = any(is_integer_data(x) and x.type.bits <= 16 for x in loads(*node.values))
    return _found(op.axis, node, target) if is_narrow and len(node.values) == 1 else None


@lru_cache(64)
def _found(spatial: tuple[Axis, ...], node: Reduce, target: Target) -> Dot | None:
    if not is_box(node):
        return None
    for intrinsic in candidates(target):
        first = len(node.axes) - len(intrinsic.axes) + 1
        if first < 1 or all(as_int(n) == 1 for n in node.extents[:first]):
            continue
        long = ((n, x) for n, x in enumerate(spatial) if as_int(x.extent) != 1)
        found = {n: own for n, axis in long if (own := _along(axis, node, first, intrinsic))}
        if found:
            group = tuple(range(len(spatial) + first, len(spatial) + len(node.axes)))
            layouts = found[max(found)]
            along = frozenset(n for n in found if found[n] == layouts)
            # Bytes become 16 bits, or else the halves of a byte become bytes.
            is_widened = len(intrinsic.inputs) > 2 or all(
                x.type.bits < intrinsic.inputs[1].type.bits for x in layouts
            )
            return Dot(intrinsic, group, along, layouts, is_widened)
    return None


def _along(axis: Axis, node: Reduce, first: int, intrinsic: Intrinsic) -> dict[Source, int]:
    """Matches with `axis` in the lanes. Returns `Dot.before_lanes`, or nothing if that fails."""
    lane = Axis(INDEX, "lane", ZERO, intrinsic.axes[0].extent, False)
    term, loops = substitute(node.values[0], {axis: lane}), [lane, *node.axes[first:]]
    for order, operands in matching.matches(intrinsic, loops, node.combiner, term):
        if list(order) != sorted(order) or matching.out_of_range(intrinsic, operands):
            continue
        lane = intrinsic.axes[0]
        shared = (y for x, y in operands.items() if lane not in x.variables)
        if all(_is_contiguous(x, intrinsic.axes[-1]) for x in shared):
            return {
                load.source: (matching.dense_order(wanted) or [lane]).index(lane)
                for wanted, given in operands.items()
                for load in loads(given)
                if lane in load.variables and lane in wanted.variables
            }
    return {}


def _is_contiguous(operand: Expr, axis: Axis) -> bool:
    """Whether an operand can be broadcast straight from memory."""
    return isinstance(operand, Load) and Linear.of(operand.indices[-1]).stride(axis) == 1
