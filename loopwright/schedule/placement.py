"""Puts the nests of a schedule's stages together.

Consumers are lowered first, against tensors. Wherever producers are attached, the accesses just
emitted give each producer's region. The producer is lowered over that region, the region gets a
buffer, and the accesses move to the buffer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from loopwright.errors import ScheduleError
from loopwright.ir.expr import Axis, Load, Reduce, Source
from loopwright.ir.scope import Scope
from loopwright.ir.stmt import NOTHING, Allocation, Buffer, Stmt, block
from loopwright.ir.tensor import Compute, Tensor
from loopwright.ir.visit import map_accesses, nodes, substitute
from loopwright.schedule.domain import Loop, unfold
from loopwright.schedule.inline import Inliner
from loopwright.schedule.nest import Place, assign, nest
from loopwright.schedule.prefetch import prefetch
from loopwright.schedule.reduction import Reduction
from loopwright.schedule.region import Footprint, Region, covering, whole
from loopwright.schedule.schedule import Schedule
from loopwright.schedule.stage import Stage, names

MAX_LOOP_DEPTH = 100


class Placement:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        stages = schedule.stages
        self._inline = Inliner(stages)
        self._roots: list[Stage] = []
        self._attached: dict[tuple[Stage, Axis], list[Stage]] = defaultdict(list)
        depth: dict[Stage, int] = {}
        for stage in reversed(stages):  # consumers first, here and in each list
            if not isinstance(stage.op, Compute) or stage.is_inlined:
                continue
            depth[stage] = len(stage.loops)
            if stage.site is None:
                self._roots.append(stage)
            else:
                parent, loop = stage.site.stage, _loop_at(stage)
                self._attached[parent, loop].append(stage)
                depth[stage] += depth[parent] - len(parent.loops) + parent.position(loop) + 1
            if depth[stage] > MAX_LOOP_DEPTH:
                raise ScheduleError(
                    f"the loops of {stage.name} nest {depth[stage]} deep, and the limit is "
                    f"{MAX_LOOP_DEPTH}.\n  Attach a chain of stages to one loop, not to each other."
                )

    def root(
        self,
        wanted: Sequence[Tensor],
        homes: Mapping[Tensor, Buffer],
        skip: set[Stage],
        scope: Scope,
    ) -> tuple[Stmt, tuple[Tensor, ...]]:
        """Computes the `wanted` tensors, using the stages that are not in `skip`.

        A tensor is stored in its buffer in `homes`, if it has one. Tensors that are read, have no
        home and are not computed here are left as they are, and returned.
        """
        roots = [stage for stage in self._roots if stage not in skip]
        body = self._place(roots, NOTHING, scope, homes, {self._schedule[t] for t in wanted})
        left = [tensor for tensor in Footprint().add(body) if isinstance(tensor, Tensor)]
        for tensor in left:
            if self._schedule[tensor].site:
                self._refuse_stray_read(self._schedule[tensor])
        return body, tuple(left)

    def _place(
        self,
        stages: Sequence[Stage],
        body: Stmt,
        scope: Scope,
        homes: Mapping[Tensor, Buffer],
        wanted: set[Stage],
    ) -> Stmt:
        """Puts before `body` those of `stages` that it needs or that are `wanted`."""
        footprint = Footprint().add(body)
        moves: dict[Source, tuple[Buffer, Region]] = {t: (b, whole(t)) for t, b in homes.items()}
        steps, allocations = [body], []
        for stage in stages:
            touched = [access for tensor in stage.tensors for access in footprint[tensor]]
            if not touched and stage not in wanted:
                continue
            region = covering(touched, scope) if stage.site else whole(stage.tensors[0])
            steps.append(self._compute(stage, region, scope))
            footprint.add(steps[-1])
            for tensor in reversed(stage.tensors):
                if tensor not in moves:
                    buffer = Buffer(tensor.name, tensor.type, tuple(s.extent for s in region))
                    moves[tensor] = (buffer, region)
                    allocations.append(Allocation(buffer))

        def move(element: Load) -> Load:
            if element.source not in moves:
                return element
            buffer, region = moves[element.source]
            offsets = (i - span.base for i, span in zip(element.indices, region, strict=True))
            return Load(buffer, tuple(offsets))

        return map_accesses(block(reversed(steps), reversed(allocations)), move)

    def _compute(self, stage: Stage, region: Region, scope: Scope) -> Stmt:
        body = [self._inline(value) for value in stage.op.body]
        reduce = next((node for node in nodes(*body) if isinstance(node, Reduce)), None)
        domain = unfold(stage, reduce, region, scope)
        element = tuple(domain.point[axis] for axis in stage.op.axis)
        outputs = [Load(tensor, element) for tensor in stage.tensors]
        decorate = partial(self._decorate, stage)
        if reduce is not None:
            return Reduction(domain, outputs, body, reduce, decorate).build(scope)
        values = [substitute(value, domain.point) for value in body]
        place = Place(scope, domain.guards)
        return nest(domain.loops, (), place, decorate, lambda at: assign(outputs, values, at.scope))

    def _decorate(self, stage: Stage, loop: Loop, body: Stmt, scope: Scope) -> Stmt:
        if producers := self._attached.get((stage, loop.axis)):
            body = self._place(producers, body, scope, {}, set())
        hints = [
            prefetch(Footprint().add(body)[tensor], loop.var, offset, scope)
            for tensor, axis, offset in stage.lookaheads
            if stage.loops_from(axis)[-1] is loop.axis
        ]
        return block([*hints, body])

    def _refuse_stray_read(self, stage: Stage) -> None:
        assert stage.site
        parent, axis = stage.site
        raise ScheduleError(
            f"{stage.name}.compute_at({parent.name}, {axis.name}): {stage.name} is also read "
            f"outside that loop, where it would not exist.\n"
            f"  Stages that read {stage.name}: {names(self._schedule.readers(stage))}\n"
            f"  Attach every reader inside {parent.name}.{axis.name}, attach {stage.name} further "
            "out, or give each reader its own copy with cache_read."
        )


def _loop_at(stage: Stage) -> Axis:
    """The loop that `stage` is attached to. If its axis was split since, it is the inner part."""
    assert stage.site
    parent, axis = stage.site
    loops = parent.loops_from(axis)
    if parent.is_inlined or not loops:
        fate = "was inlined" if parent.is_inlined else "has had its loops replaced"
        raise ScheduleError(
            f"{stage.name}.compute_at({parent.name}, {axis.name}): {parent.name} {fate} since.\n"
            f"  Attach {stage.name} to a loop that exists now, or call compute_root."
        )
    return loops[-1]
