"""Builds the loops of a scatter whose updates are atomic on a GPU.

With the scope "shared", the blocks do not fight over a small output:

    for block in blockIdx.x:
        H.shared = shared(float32[256])
        with cooperative(): for n: H.shared[n] = 0
        with cooperative(): for i: with atomic(): H.shared[bin(i)] += 1
        with cooperative(): for n: if H.shared[n] != 0: with atomic(): H[n] += H.shared[n]
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from loopwright.dtypes import INDEX
from loopwright.errors import ScheduleError
from loopwright.ir import arith
from loopwright.ir.expr import Apply, Expr, Load, Var
from loopwright.ir.stmt import (
    BLOCKS,
    THREADS,
    Allocation,
    Buffer,
    LoopKind,
    Memory,
    Role,
    Stmt,
    block,
    branch,
    section,
)
from loopwright.schedule.lowering.domain import Loop
from loopwright.schedule.lowering.nest import Decorate, NestState, assign, nest
from loopwright.schedule.primitives.stage import Stage


def atomic_loops(
    stage: Stage, loops: Sequence[Loop], parts: Sequence[Expr], state: NestState, decorate: Decorate
) -> Stmt:
    """Builds the scatter's `loops`. `parts` has the value of an update, and then its indices."""
    (tensor,), op, (value, *indices) = stage.tensors, stage.op.combined.op, parts

    def update(element: Load, term: Expr, at: NestState) -> Stmt:
        return section(Role.ATOMIC, assign([element], [Apply(op, (element, term))], at))

    if stage.atomic_scope != "shared":
        return nest(loops, state, partial(update, Load(tensor, tuple(indices)), value), decorate)
    count = sum(loop.kind in BLOCKS for loop in loops)
    outer, inner = loops[:count], loops[count:]
    if any(loop.kind in BLOCKS for loop in inner):
        raise ScheduleError(
            f"{stage.name} is atomic in shared memory, so its loops over blocks must come first."
        )
    copy = Buffer(f"{tensor.name}.shared", tensor.type, tensor.extents, memory=Memory.SHARED)
    identity = arith.identity(op, tensor.type)
    threads = [replace(x, var=Var(INDEX, x.var.name)) for x in inner if x.kind in THREADS]

    def each_element(do: Callable[[tuple[Expr, ...], NestState], Stmt], at: NestState) -> Stmt:
        rounds = arith.ceildiv(copy.size, arith.product(x.extent for x in threads))
        own = [Loop(loops[0].axis, Var(INDEX, "n"), rounds, LoopKind.SERIAL), *threads]
        position = arith.ravel([x.var for x in own], [x.extent for x in own])
        point = arith.unravel(position, copy.extents)
        return nest(own, NestState(at.scope, [position < copy.size]), partial(do, point))

    def flush(point: tuple[Expr, ...], at: NestState) -> Stmt:
        total = Load(copy, point)
        return branch(~total.equal(identity), update(Load(tensor, point), total, at))

    def one_block(at: NestState) -> Stmt:
        steps = [
            each_element(lambda point, at: assign([Load(copy, point)], [identity], at), at),
            nest(inner, at, partial(update, Load(copy, tuple(indices)), value), decorate),
            each_element(flush, at),
        ]
        return block((section(Role.COOPERATIVE, x) for x in steps), [Allocation(copy)])

    return nest(outer, state, one_block, decorate, inner)
