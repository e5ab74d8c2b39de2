"""Builds the loops of a prefix scan, such as a running sum, whose steps are parallel or vectorized.

Threads take two passes: they total their blocks, and then each scans its block, starting from the
total of all before it. The lanes of a vector scan themselves by doubling, in 3 steps for 8 lanes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from loopwright.ir import arith
from loopwright.ir.expr import Expr, Load, as_int
from loopwright.ir.prefix import step_parts
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import Allocation, Buffer, LoopKind, Stmt, block
from loopwright.ir.tensor import reduction_in
from loopwright.schedule.lowering.domain import Domain, Loop
from loopwright.schedule.lowering.nest import Decorate, NestState, assign, nest
from loopwright.schedule.primitives.stage import MAX_REDUCED_LANES, Stage


class PrefixScan:
    """Lowers the steps of the scan `stage` over `domain`, in one `column` of its rows.

    `step` is the value of one of them.
    """

    def __init__(
        self,
        stage: Stage,
        domain: Domain,
        column: Sequence[Expr],
        step: Expr,
        decorate: Decorate,
        scope: Scope,
    ) -> None:
        (tensor,), time, loops = stage.tensors, domain.point[stage.op.scan_axis], domain.loops
        inside = scope.over(loops).assume(arith.all_of(domain.guards))
        parts = step_parts(simplify(step, inside), tensor, simplify(time, inside))
        loops = [replace(x, kind=LoopKind.SERIAL) if _fits_no_vector(x) else x for x in loops]
        self._blocks = [x for x in loops[:1] if x.kind is LoopKind.PARALLEL]
        self._lanes = [x for x in loops[-1:] if x.kind is LoopKind.VECTORIZED]
        self._steps = loops[len(self._blocks) : len(loops) - len(self._lanes)]
        is_in_order = all(loop.kind.is_in_order for loop in self._steps)
        if parts is None or not is_in_order or reduction_in([step]) is not None:
            stage.refuse(
                f"the steps of {stage.name} cannot run at once in this schedule.",
                "Parallelize only its first loop, vectorize only its last, and add no stage.",
            )
        self._combine, self._term = partial(arith.binary, parts[0]), parts[1]
        self._identity = arith.identity(parts[0], tensor.type)
        self._output = Load(tensor, (time, *column))
        self._start = Load(tensor, (stage.op.scan_axis.begin - 1, *column))
        self._decorate, self._state = decorate, NestState(scope, domain.guards)

    def build(self) -> Stmt:
        if not self._blocks:
            return self._scan(self._start, self._state)
        (loop,), inner = self._blocks, [*self._steps, *self._lanes]
        totals = self._buffer("totals", self._blocks, is_small=False)
        before, anywhere = self._buffer("before", ()), NestState(self._state.scope)
        # Each total is replaced by that of all the blocks before it.
        swap = partial(assign, [totals, before], [before, self._combine(before, totals)])
        ordered = replace(loop, kind=LoopKind.SERIAL)
        steps = [
            nest([ordered], anywhere, partial(assign, [totals], [self._identity])),
            nest([loop], self._state, partial(self._total, totals), self._decorate, inner),
            assign([before], [self._start], anywhere),
            nest([ordered], anywhere, swap),
            nest([loop], self._state, partial(self._scan, totals), self._decorate, inner),
        ]
        return _with_buffers(steps, [totals, before])

    def _total(self, total: Load, state: NestState) -> Stmt:
        """Adds the terms of one block to `total`."""
        acc, anywhere = self._buffer("acc", self._lanes), NestState(state.scope)
        add = partial(assign, [acc], [self._combine(acc, self._term)])
        in_turn = [replace(x, kind=LoopKind.UNROLLED) for x in self._lanes]
        steps = [
            nest(self._lanes, anywhere, partial(assign, [acc], [self._identity])),
            nest([*self._steps, *self._lanes], state, add, self._decorate),
            nest(in_turn, anywhere, partial(assign, [total], [self._combine(total, acc)])),
        ]
        return _with_buffers(steps, [acc])

    def _scan(self, start: Expr, state: NestState) -> Stmt:
        """Stores the running totals of one block, which follows the total `start`."""
        carry = self._buffer("carry", ())
        steps = nest(self._steps, state, partial(self._vector, carry), self._decorate, self._lanes)
        return _with_buffers([assign([carry], [start], state), steps], [carry])

    def _vector(self, carry: Load, state: NestState) -> Stmt:
        """Stores the totals of one vector of terms, or of one term, and advances `carry`."""
        anywhere, sums = NestState(state.scope), [self._buffer("lanes", self._lanes)]

        def each(target: Load, value: Expr, where: NestState = anywhere) -> Stmt:
            return nest(self._lanes, where, partial(assign, [target], [value]), self._decorate)

        steps = [each(sums[0], self._identity), each(sums[0], self._term, state)]
        last: Expr = sums[0]
        for loop in self._lanes:
            count = as_int(loop.extent) or 1
            for distance in (1 << n for n in range((count - 1).bit_length())):
                own, shifted, total = sums[-1], *(self._buffer("lanes", [loop]) for _ in "ab")
                earlier = Load(own.source, (arith.maximum(loop.var - distance, 0),))
                # The first lanes take the identity. If their sums were dropped instead, LLVM would
                # fill them from any register, and the steps would wait for each other.
                before = arith.select(loop.var >= distance, shifted, self._identity)
                steps += [each(shifted, earlier), each(total, self._combine(before, own))]
                sums += [shifted, total]
            last = Load(sums[-1].source, (loop.extent - 1,))
        steps.append(each(self._output, self._combine(carry, sums[-1]), state))
        steps.append(assign([carry], [self._combine(carry, last)], anywhere))
        return _with_buffers(steps, sums)

    def _buffer(self, role: str, loops: Sequence[Loop], is_small: bool = True) -> Load:
        """Returns the current element of a new buffer, which has one for each point of `loops`."""
        tensor, extents = self._output.source, tuple(loop.extent for loop in loops)
        buffer = Buffer(f"{tensor.name}.{role}", tensor.type, extents, is_small)
        return Load(buffer, tuple(loop.var for loop in loops))


def _fits_no_vector(loop: Loop) -> bool:
    """Whether a vectorized loop is empty, long or symbolic, as one that was fused since may be."""
    is_short = 0 < (as_int(loop.extent) or 0) <= MAX_REDUCED_LANES
    return loop.kind is LoopKind.VECTORIZED and not is_short


def _with_buffers(steps: Sequence[Stmt], elements: Sequence[Load]) -> Stmt:
    return block(steps, (Allocation(x.source) for x in elements if isinstance(x.source, Buffer)))
