"""The rule for a scatter. Threads take the updates that cannot collide, or else all, atomically.

On a deterministic target, a sum of floats is never atomic. Its updates are divided among private
copies of the output instead, if those are small.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import ceil, prod
from typing import Any, NamedTuple

from loopwright.autotune.analysis.loops import fuse, reorder
from loopwright.autotune.analysis.sketch import Knobs, Replay
from loopwright.autotune.analysis.stage import ProgramAnalysis
from loopwright.autotune.gpu.elementwise import partial_stage
from loopwright.autotune.gpu.estimate import Launch
from loopwright.autotune.gpu.rule import BLOCKS, X, split_and_bind
from loopwright.ir.expr import as_int
from loopwright.schedule import Stage
from loopwright.schedule.primitives import scatters

_THREADS = 256
_FEW_COLLISIONS, _MANY_THREADS = 16, 1 << 16  # either way, the order costs little
_MOST_SHARED_BYTES, _MOST_PRIVATE_BYTES = 32 << 10, 64 << 20
_ATOMIC, _SHARED_ATOMIC, _CONTENDED = 40, 12, 2  # instructions, and cycles for the same element


class ScatterPlan(NamedTuple):
    scope: str | None  # of the atomics, if it has any
    each: int  # updates of one thread
    copies: int = 1


class ScatterRule:
    def __init__(self, program: ProgramAnalysis, stage: Stage) -> None:
        op, sizes, tensor = stage.op, program.sizes, stage.tensors[0]
        self._colliding = sizes.volume(x for x in op.axis if x.reduces)
        self._free = sizes.volume(x for x in op.axis if not x.reduces)
        self._elements, self._bytes = prod(map(sizes, tensor.extents)), sizes.bytes(tensor)
        is_fixed = all(as_int(n) for n in tensor.extents)
        is_plain = all(
            x.extent.variables.isdisjoint(op.axis) and not x.extent.reads for x in op.axis
        )
        is_slow = is_plain and self._colliding > _FEW_COLLISIONS and self._free < _MANY_THREADS
        is_barred = program.machine.target.is_deterministic and scatters.is_float_sum(op)
        scopes: list[str | None] = [None]
        if is_slow and scatters.can_be_atomic(op) and not is_barred:
            scopes = ["global", *["shared"] * (is_fixed and self._bytes <= _MOST_SHARED_BYTES)]
        can_copy = is_slow and scatters.identity_of(op) is not None and scopes == [None]
        most = min(_MOST_PRIVATE_BYTES // self._bytes, self._colliding // _FEW_COLLISIONS)
        copies = [n for n in (16, 128, 1024, 8192) if can_copy and is_fixed and n <= most]
        self.knobs: Knobs = {"scope": scopes, "each": (1, 4, 16, 64), "copies": (1, *copies)}

    def plan(self, choice: Mapping[str, Any]) -> ScatterPlan:
        return ScatterPlan(
            choice["scope"], choice["each"] if choice["scope"] else 1, choice["copies"]
        )

    def launches(self, plan: ScatterPlan) -> list[Launch]:
        updates, size = self._colliding * self._free, self._bytes * plan.copies
        fill = Launch(ceil(self._elements * plan.copies / _THREADS), _THREADS, 10, 1, size, size)
        if not plan.scope:
            steps, blocks = self._colliding / plan.copies, ceil(self._free * plan.copies / _THREADS)
            main = Launch(blocks, _THREADS, 20 * steps, steps, 64 * updates, 4 * updates + size)
            return [fill, main, *[fill] * (plan.copies > 1)]
        blocks = ceil(updates / _THREADS / plan.each)
        is_shared = plan.scope == "shared"
        flushed = min(blocks * self._elements, updates) if is_shared else updates
        work = plan.each * (10 + _SHARED_ATOMIC * is_shared) + flushed / blocks / _THREADS * _ATOMIC
        work += is_shared * 10 * self._elements / _THREADS
        waiting = _CONTENDED * flushed / ceil(self._bytes / 32)
        trips = 1 + plan.each * (0.25 + is_shared) + waiting / 450
        return [fill, Launch(blocks, _THREADS, work, trips, 32 * flushed, 4 * updates + size)]

    def apply(self, stage: Stage, plan: ScatterPlan, replay: Replay) -> None:
        s = replay.schedule
        if plan.scope:
            s.atomic(stage.tensors[0], plan.scope)
            *outer, rest = stage.loops
            rest, _ = split_and_bind(stage, fuse(stage, [*outer, rest]), [(X, _THREADS)], 1)
            blocks, steps = stage.split(rest, plan.each)
            stage.bind(blocks, BLOCKS)
            stage.unroll(stage.split(steps, 8)[1])
            return
        if plan.copies > 1:
            _, part = stage.split(next(x for x in stage.loops if x.reduces), plan.copies)
            stage = partial_stage(s, stage, part, stage.tensors[0].ndim)
        reorder(stage, sorted(stage.loops, key=lambda loop: loop.reduces))
        free = fuse(stage, [loop for loop in stage.loops if not loop.reduces])
        stage.bind(split_and_bind(stage, free, [(X, _THREADS // 2)], 1)[0], BLOCKS)
