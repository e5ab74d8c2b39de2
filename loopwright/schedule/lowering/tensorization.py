"""Builds a reduction whose innermost loops are replaced by an intrinsic.

    acc = registers(float32[2, 16, 16])
    for f: with wmma(): for i, j: acc[f, i, j] = 0
    for ko, f: with wmma(): for i, j, k: acc[f, i, j] += A[...] * B[...]
    for f:
        with wmma(): for i, j: tile[i, j] = acc[f, i, j]
        for lane in threadIdx.x(32), for e: C[...] = tile[...]

Only the intrinsic knows which thread holds which accumulator. So each tile passes through shared
memory, from where ordinary loops apply the epilogue and the guards of a tail.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from loopwright.dtypes import INDEX
from loopwright.errors import ScheduleError
from loopwright.ir.expr import TRUE, ZERO, Axis, Load, Var, as_int, index
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import Allocation, Buffer, LoopKind, Memory, Stmt, block, section
from loopwright.ir.tensor import show_definition
from loopwright.ir.visit import substitute
from loopwright.schedule.lowering.domain import Loop
from loopwright.schedule.lowering.nest import NestState, assign, nest
from loopwright.schedule.lowering.reduction import Reduction, Values
from loopwright.schedule.primitives.intrinsics import matching_order
from loopwright.schedule.primitives.stage import Stage, names
from loopwright.target.gpus import WARP


class Tensorization(Reduction):
    """Lowers the reduction of a tensorized stage. The other arguments are those of `Reduction`."""

    def __init__(self, stage: Stage, *rest: Any) -> None:
        super().__init__(*rest)
        assert stage.tensorized
        self._stage, (self._axis, self._intrinsic) = stage, stage.tensorized

    def build(self, scope: Scope) -> Stmt:
        start = self._stage.position(self._stage.loops_from(self._axis)[0])
        loops = self._domain.loops
        around, replaced = loops[:start], [replace(x, kind=LoopKind.SERIAL) for x in loops[start:]]
        self._require_plain(loops[start:], around)
        first = next((n for n, loop in enumerate(around) if loop.axis.reduces), len(around))
        tile = partial(self._warp_tile, around[first:], replaced)
        return self._each_output(around[:first], [*around[first:], *replaced], scope, tile)

    def _warp_tile(
        self, around: Sequence[Loop], replaced: Sequence[Loop], state: NestState
    ) -> Stmt:
        tested, terms = self._guards_and_terms(state)
        inner = self._matched(around, replaced, tested, terms)
        tiles, (rows, columns) = [x for x in around if not x.axis.reduces], inner[:2]
        (buffer,) = self._buffers("acc", [*tiles, rows, columns], True)
        acc = Load(buffer, tuple(x.var for x in (*tiles, rows, columns)))
        name = f"{self._stage.name}.tile"
        staged = Buffer(name, buffer.type, buffer.extents[-2:], memory=Memory.WARP)

        def by_warp(loops: Sequence[Loop], do: Callable[[NestState], Stmt], at: NestState) -> Stmt:
            return section(self._intrinsic.name, nest(loops, NestState(at.scope), do))

        def update(at: NestState) -> Stmt:
            return assign([acc], self._combine([acc], terms(at.scope)), at)

        def finish(at: NestState) -> Stmt:
            spill = partial(assign, [Load(staged, (rows.var, columns.var))], [acc])
            return block([by_warp(inner[:2], spill, at), self._epilogue(staged, rows, columns, at)])

        reset = partial(assign, [acc], self._reduce.combiner.identity)
        outputs = NestState(state.scope, self._spatial(state.guards))
        steps = [
            nest(tiles, NestState(state.scope), partial(by_warp, inner[:2], reset)),
            nest(around, tested, partial(by_warp, inner, update), self._decorate, later=inner),
            nest(tiles, outputs, finish, self._decorate, later=inner),
        ]
        return block(steps, map(Allocation, (buffer, staged)))

    def _epilogue(self, staged: Buffer, rows: Loop, columns: Loop, state: NestState) -> Stmt:
        """Stores a tile from shared memory. Each lane of the warp stores consecutive elements."""
        each = (as_int(staged.size) or 0) // WARP
        lane = Loop(rows.axis, Var(INDEX, "lane"), index(WARP), LoopKind.THREAD_X)
        element = Loop(columns.axis, Var(INDEX, "element"), index(each), LoopKind.VECTORIZED)
        offset = lane.var * each + element.var
        point = {rows.var: offset // columns.extent, columns.var: offset % columns.extent}
        (output,) = self._outputs
        output = Load(output.source, tuple(substitute(i, point) for i in output.indices))
        values = [substitute(x, point) for x in self._results([Load(staged, tuple(point))])]
        inside = NestState(state.scope, [substitute(guard, point) for guard in state.guards])
        return nest([lane, element], inside, partial(assign, [output], values))

    def _matched(
        self,
        around: Sequence[Loop],
        replaced: Sequence[Loop],
        state: NestState,
        terms: Callable[[Scope], Values],
    ) -> list[Loop]:
        """Returns the `replaced` loops in the order of the intrinsic's axes, or refuses them."""
        scope, own = state.scope.over([*around, *replaced]), {loop.var for loop in replaced}
        advice = "Give the operands whole tiles with s.pack, in shared memory."
        for guard in state.guards:
            if guard.variables & own and (test := simplify(guard, scope)) is not TRUE:
                self._refuse(f"the loops would have to test `{test}`.", advice)
        axes = {x.var: Axis(INDEX, x.var.name, ZERO, x.extent, x.axis.reduces) for x in replaced}
        given = [substitute(simplify(term, scope), axes) for term in terms(scope)]
        combiner = self._reduce.combiner
        order = matching_order(self._intrinsic, list(axes.values()), combiner, given)
        if order is None or len(self._outputs) > 1:
            wanted = ", ".join(f"{x.name} < {x.extent}" for x in self._intrinsic.axes)
            ranges = ", ".join(f"{x.var.name} < {x.extent}" for x in replaced)
            self._refuse(
                "the loops do not do what the intrinsic does.",
                f"It does {show_definition(self._intrinsic.definition)}, with {wanted}.",
                f"They do {combiner.name}({', '.join(map(str, given))}), with {ranges}.",
                f"If that has a test in it: {advice[0].lower()}{advice[1:]}",
            )
        return [replaced[n] for n in order]

    def _require_plain(self, replaced: Sequence[Loop], around: Sequence[Loop]) -> None:
        stage = self._stage
        points = (x.attach_point for x in stage.schedule.stages if x.attach_point)
        taken = {stage.loops_from(axis)[-1] for parent, axis in points if parent is stage}
        if busy := [x.axis for x in replaced if x.kind.is_bound or x.axis in taken]:
            self._refuse(f"it replaces {names(busy)}, so nothing can be bound or attached there.")
        if shared := [x.axis for x in around if x.axis.reduces and x.kind.is_bound]:
            self._refuse(f"warps cannot share {names(shared)}.", "Use s.rfactor on that loop.")

    def _refuse(self, *lines: str) -> NoReturn:
        call = f"{self._stage.name}.tensorize({self._axis.name}, {self._intrinsic.name})"
        raise ScheduleError(f"{call}: " + "\n  ".join(lines))
