"""Builds a reduction whose innermost loops are replaced by a GPU's intrinsic.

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
from functools import partial
from typing import Any

from loopwright.dtypes import INDEX
from loopwright.ir.expr import TRUE, Load, Var, as_int, index
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import Allocation, Buffer, LoopKind, Memory, Stmt, block, section
from loopwright.ir.visit import substitute
from loopwright.schedule.intrinsics.wmma import matching_order
from loopwright.schedule.lowering.domain import Loop
from loopwright.schedule.lowering.nest import NestState, assign, nest
from loopwright.schedule.lowering.reduction import Reduction, Values
from loopwright.schedule.lowering.tensorization import Replaced
from loopwright.schedule.primitives.stage import Stage, names
from loopwright.target.gpus import WARP


class WarpReduction(Reduction):
    """Lowers the reduction of a tensorized stage. The other arguments are those of `Reduction`."""

    def __init__(self, stage: Stage, *rest: Any) -> None:
        super().__init__(*rest)
        self._replaced = Replaced(stage, self._domain.loops)
        self._name = stage.name

    def build(self, scope: Scope) -> Stmt:
        around, replaced = self._replaced.around, self._replaced.loops
        if shared := [x.axis for x in around if x.axis.reduces and x.kind.is_bound]:
            advice = "Use s.rfactor on that loop."
            self._replaced.refuse(f"warps cannot share {names(shared)}.", advice)
        first = next((n for n, loop in enumerate(around) if loop.axis.reduces), len(around))
        tile = partial(self._warp_tile, around[first:])
        return self._each_output(around[:first], [*around[first:], *replaced], scope, tile)

    def _warp_tile(self, around: Sequence[Loop], state: NestState) -> Stmt:
        tested, terms = self._guards_and_terms(around, state, self._terms)
        inner = self._matched(around, tested, terms)
        tiles, (rows, columns) = [x for x in around if not x.axis.reduces], inner[:2]
        (buffer,) = self._buffers("acc", [*tiles, rows, columns], True)
        acc = Load(buffer, tuple(x.var for x in (*tiles, rows, columns)))
        name = f"{self._name}.tile"
        staged = Buffer(name, buffer.type, buffer.extents[-2:], memory=Memory.WARP)

        def by_warp(loops: Sequence[Loop], do: Callable[[NestState], Stmt], at: NestState) -> Stmt:
            return section(self._replaced.intrinsic.name, nest(loops, NestState(at.scope), do))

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
        self, around: Sequence[Loop], state: NestState, terms: Callable[[Scope], Values]
    ) -> list[Loop]:
        """Returns the replaced loops in the order of the intrinsic's axes, or refuses them."""
        replaced, combiner = self._replaced, self._reduce.combiner
        scope, own = (
            state.scope.over([*around, *replaced.loops]),
            {loop.var for loop in replaced.loops},
        )
        advice = "Give the operands whole tiles with s.pack, in shared memory."
        for guard in state.guards:
            if guard.variables & own and (test := simplify(guard, scope)) is not TRUE:
                replaced.refuse(f"the loops would have to test `{test}`.", advice)
        axes, given = replaced.as_axes(terms(scope), scope)
        order = matching_order(replaced.intrinsic, axes, combiner, given)
        if order is None or len(self._outputs) > 1:
            advice = f"If that has a test in it: {advice[0].lower()}{advice[1:]}"
            replaced.refuse_mismatch(combiner, given, advice)
        return [replaced.loops[n] for n in order]
