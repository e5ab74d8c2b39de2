"""Turns a stage's splits and fuses into loops, the index values that they give, and guards."""

from __future__ import annotations

from dataclasses import dataclass, replace

from loopwright.dtypes import INDEX
from loopwright.ir import arith
from loopwright.ir.expr import ZERO, Axis, AxisRange, Expr, Reduce, Var, as_int
from loopwright.ir.extremes import greatest
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import LoopKind
from loopwright.ir.visit import substitute
from loopwright.schedule.lowering.region import Region, Span
from loopwright.schedule.primitives import relations
from loopwright.schedule.primitives.relations import Fuse
from loopwright.schedule.primitives.stage import Stage

_MAX_AUTO_UNROLLED = 512  # steps; the pragma is a hint, and should not run into a limit


@dataclass(frozen=True, slots=True, eq=False)
class Loop:
    """A loop that is yet to be built. `var` counts from 0 through the stage's `axis`."""

    axis: Axis
    var: Var
    extent: Expr
    kind: LoopKind


@dataclass(frozen=True, slots=True, eq=False)
class Domain:
    """The iteration domain of a stage: its loops, and the guards that they need.

    Where all `guards` hold, `loops` reach each point of the region exactly once. A guard may read
    memory only where the guards before it hold.
    """

    loops: list[Loop]
    point: dict[Axis, Expr]  # each axis of the operation, in terms of the loops
    guards: list[Expr]
    facts: Expr  # holds inside the loops, although the simplifier may be unable to prove it
    values: dict[Axis, Expr]  # every axis, intermediate ones too, counted from 0
    attached: frozenset[Axis] = frozenset()  # the loops that hold another stage


def domain_of(stage: Stage, reduction: Reduce | None, region: Region, scope: Scope) -> Domain:
    """Returns the loops and guards of `stage` over `region`. Pass `reduction` after inlining."""
    variables = {axis: Var(INDEX, axis.name) for axis in stage.loops}
    extents: dict[Axis, Expr] = {}
    point: dict[Axis, Expr] = {}
    guards: list[Expr] = []
    facts: list[Expr] = []
    values: dict[Axis, Expr] = {}

    def resolve(spans: dict[Axis, Span]) -> list[Loop]:
        lengths = {axis: simplify(arith.maximum(x.extent, 0), scope) for axis, x in spans.items()}
        extents.update(relations.all_extents(stage.relations, lengths))
        known = {axis: var for axis, var in variables.items() if axis in extents}
        found, split_guards = relations.backward(stage.relations, known, extents)
        values.update(found)
        point.update({axis: span.at(values[axis]) for axis, span in spans.items()})
        guards.extend(guard for guard in split_guards if not any(guard is g for g in guards))
        for fuse in (x for x in stage.relations if isinstance(x, Fuse) and x.new[0] in known):
            if as_int(extents[fuse.new[0]]) is None:
                facts.extend(arith.in_range([values[x]], [extents[x]]) for x in fuse.old)
        return [
            Loop(axis, var, simplify(extents[axis], scope), stage.kinds.get(axis, LoopKind.SERIAL))
            for axis, var in known.items()
        ]

    spans = dict(zip(stage.op.axis, region, strict=True))
    loops = resolve(spans)
    guards += arith.conjuncts(
        arith.all_of(
            arith.in_range([point[axis]], [axis.extent])
            for axis, span in spans.items()
            if span.base is not axis.begin or span.extent is not axis.extent
        )
    )
    guards += arith.conjuncts(arith.all_of(x.wants(values[axis]) for axis, x in spans.items()))
    if reduction is not None:
        ranges = reduction.ranges
        lengths = _rectangular_extents(stage, ranges, point, loops, scope)
        loops = resolve({axis: Span(ZERO, length) for axis, length in lengths.items()})
        if any(length.reads for length in lengths.values()):  # only a point that exists may read
            guards += (axis.extent > 0 for axis in stage.op.axis)
        for axis, begin, extent in ranges:
            if (extent := substitute(extent, point)) is not lengths[axis]:
                guards.append(point[axis] < extent)
            point[axis] += substitute(begin, point)
    return Domain(_auto_unrolled(stage, loops), point, guards, arith.all_of(facts), values)


def _auto_unrolled(stage: Stage, loops: list[Loop]) -> list[Loop]:
    for axis, budget in stage.unroll_budgets.items():
        steps = 1
        for n in reversed(range(stage.position(stage.loops_from(axis)[0]), len(loops))):
            if loops[n].kind is not LoopKind.VECTORIZED:
                steps *= as_int(loops[n].extent) or budget + 1
            if steps <= min(budget, _MAX_AUTO_UNROLLED) and loops[n].kind is LoopKind.SERIAL:
                loops[n] = replace(loops[n], kind=LoopKind.UNROLLED)
    return loops


def _rectangular_extents(
    stage: Stage,
    ranges: list[AxisRange],
    point: dict[Axis, Expr],
    spatial: list[Loop],
    scope: Scope,
) -> dict[Axis, Expr]:
    """Returns an extent for each reduce axis that is valid in any order of the loops.

    An extent that depends on other axes is replaced by its upper bound, and a guard skips the extra
    iterations. Loop partitioning shortens the loop again where the order allows.
    """
    around: list[Loop] = list(spatial)
    point = dict(point)
    lengths = {}
    for axis, begin, extent in ranges:
        length = substitute(extent, point)
        if not length.reads and as_int(length) is None:
            most = greatest(Linear.of(simplify(length, scope)), around, scope)
            if most is None and extent.variables.isdisjoint(x for x, *_ in ranges):
                most = greatest(Linear.of(extent), stage.op.axis, Scope())
            length = length if most is None else most.expr()
        first = stage.position(stage.loops_from(axis)[0])
        inner = {loop.axis for loop in spatial if stage.position(loop.axis) > first}
        late = [
            x for x in around if x.var in length.variables and (x.axis.reduces or x.axis in inner)
        ]
        if late:
            culprit = late[0].axis
            stage.refuse(
                f"the extent of {axis.name}, `{extent}`, is known only at run time, and cannot be "
                f"worked out before {culprit.name} is.",
                f"Reorder the loops of {axis.name} inside {culprit.name}.",
            )
        lengths[axis] = length
        around.append(Loop(axis, Var(INDEX, axis.name), length, LoopKind.SERIAL))
        point[axis] = substitute(begin, point) + around[-1].var
    return lengths
