"""Builds a reduction whose innermost loops are replaced by a GPU's matrix product.

    acc = fragment(float32[64, 64])
    with by_warp(): for i, j: acc[i, j] = 0
    for ko: with wmma(): for i, j, k: acc[i, j] += A[...] * B[...]
    with by_warp(): for i, j: C[...] = epilogue(acc[i, j])

These are loops over whole tiles. A pass later gives each lane of the warp its elements.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from loopwright.dtypes import DType
from loopwright.ir.expr import TRUE, Load
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import Allocation, Buffer, For, Memory, Role, Stmt, block, section
from loopwright.schedule.intrinsics.wmma import matching_order
from loopwright.schedule.lowering.domain import Loop
from loopwright.schedule.lowering.nest import NestState, assign, nest
from loopwright.schedule.lowering.reduction import Reduction, Values
from loopwright.schedule.lowering.tensorization import Replaced
from loopwright.schedule.primitives.stage import Stage, names


def by_warp(
    loops: Sequence[Loop], do: Callable[[NestState], Stmt], at: NestState, role: str = Role.BY_WARP
) -> Stmt:
    """Builds a section for a warp to share. Guards go innermost, as all lanes enter its loops."""
    body = nest([], NestState(at.scope.over(loops), at.guards), do)
    for loop in reversed(loops):
        body = For(loop.var, loop.extent, loop.kind, body)
    return section(role, body)


def allocations(*elements: Load) -> list[Allocation]:
    return [Allocation(x.source) for x in elements if isinstance(x.source, Buffer)]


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
        tiles = [x for x in around if not x.axis.reduces]
        acc = self._fragment("acc", self._terms[0].type, [*tiles, *inner[:2]])

        def multiply(at: NestState) -> Stmt:
            def update(at: NestState) -> Stmt:
                return assign([acc], self._combine([acc], terms(at.scope)), at)

            return by_warp(inner, update, NestState(at.scope), self._replaced.intrinsic.name)

        reset = partial(assign, [acc], self._reduce.combiner.identity)
        finish = partial(assign, self._outputs, self._results([acc]))
        outputs = NestState(state.scope, self._spatial(state.guards))
        steps = [
            nest(tiles, NestState(state.scope), partial(by_warp, inner[:2], reset)),
            nest(around, tested, multiply, self._decorate, later=inner),
            nest(tiles, outputs, partial(by_warp, inner[:2], finish), self._decorate, later=inner),
        ]
        return block(steps, allocations(acc))

    def _fragment(self, role: str, dtype: DType, loops: Sequence[Loop]) -> Load:
        """Returns the current element of a new fragment, with one for each point of `loops`."""
        extents = tuple(loop.extent for loop in loops)
        buffer = Buffer(f"{self._name}.{role}", dtype, extents, memory=Memory.FRAGMENT)
        return Load(buffer, tuple(loop.var for loop in loops))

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
