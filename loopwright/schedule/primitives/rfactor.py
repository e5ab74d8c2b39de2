"""The rewrite behind `rfactor`: a stage of partial results along one loop, and their total."""

from __future__ import annotations

from collections.abc import Mapping

from loopwright.dtypes import INDEX
from loopwright.ir import arith
from loopwright.ir.expr import ZERO, Axis, AxisRange, Expr, Load, Reduce
from loopwright.ir.extremes import greatest
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import Compute, reducing_axis, spatial_axis
from loopwright.ir.visit import substitute, with_totals
from loopwright.schedule.primitives import relations
from loopwright.schedule.primitives.stage import Stage


def factored(stage: Stage, loop: Axis, position: int) -> tuple[Compute, Compute]:
    """Returns the partial results, with `loop` as dimension `position`, and their reduction."""
    op: Compute = stage.op
    node = op.reduction
    assert node is not None
    lengths = _lengths(stage, node, loop)
    extents = relations.all_extents(stage.relations, lengths)

    spatial = {axis: spatial_axis(axis.name, axis.extent) for axis in op.axis}
    leaves = {
        leaf: Axis(INDEX, leaf.name, ZERO, substitute(extents[leaf], spatial), leaf is not loop)
        for leaf in stage.loops
        if leaf.reduces
    }
    axes = list(spatial.values())
    axes.insert(position, leaves[loop])
    rest = tuple(axis for axis in leaves.values() if axis.reduces)
    scope = Scope().over([*axes, *rest])

    offsets, guards = relations.backward(stage.relations, leaves, extents)
    guards = [substitute(guard, spatial) for guard in guards]
    point: dict[Axis, Expr] = dict(spatial)
    for axis, begin, extent in node.ranges:
        offset = substitute(offsets[axis], spatial)
        guards.append(offset < substitute(extent, point))
        point[axis] = substitute(begin, point) + offset

    def term(value: Expr, identity: Expr) -> Expr:
        return simplify(arith.guarded(guards, substitute(value, point), identity), scope)

    terms = tuple(map(term, node.values, node.combiner.identity))
    body = Reduce.over(node.combiner, rest, terms).results if rest else terms
    partial = Compute(f"{stage.name}.rf", tuple(axes), body)

    across = reducing_axis(f"{loop.name}.v", leaves[loop].extent)
    indices = (*op.axis[:position], across, *op.axis[position:])
    total = Reduce.over(node.combiner, [across], [Load(x, indices) for x in partial.outputs])
    return partial, op.mapped(lambda value: with_totals(value, total.results))


def _lengths(stage: Stage, node: Reduce, loop: Axis) -> Mapping[Axis, Expr]:
    """Returns an extent for each reduce axis, widened as needed to give `loop` a fixed extent."""
    boxes = [AxisRange(axis, ZERO, axis.extent) for axis in stage.op.axis]
    shifted: dict[Axis, Expr] = {}
    exact, widest = {}, {}
    for axis, begin, extent in node.ranges:
        length = substitute(extent, shifted)
        most = greatest(Linear.of(length), boxes, Scope())
        widest[axis] = extent if most is None else most.expr()
        exact[axis] = widest[axis] if extent.variables & shifted.keys() else extent
        boxes.append(AxisRange(axis, ZERO, widest[axis]))
        shifted[axis] = substitute(begin, shifted) + axis

    for lengths in (exact, widest):
        lengths = {axis: simplify(arith.maximum(n, 0), Scope()) for axis, n in lengths.items()}
        size = relations.all_extents(stage.relations, lengths)[loop]
        is_fixed = not size.reads and size.variables.isdisjoint(box.var for box in boxes)
        if is_fixed and all(n.variables.isdisjoint(node.axes) for n in lengths.values()):
            break
    else:
        stage.refuse(
            f"the extent of {loop.name}, or of a loop that it depends on, is read from data.",
            "Split the axis with factor=, and factor the inner part.",
        )
    return lengths
