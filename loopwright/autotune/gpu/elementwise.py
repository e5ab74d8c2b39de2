"""The rule for any stage: each thread takes a few elements, and neighbours read neighbours.

Threads lie *across* the outputs, or *along* a reduction, whichever is contiguous, and the block's
second direction takes the other. Where the outputs are too few to fill the GPU, blocks take *parts*
of the reduction, and a second kernel combines those.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import ceil, gcd, prod
from typing import Any, NamedTuple

from loopwright.autotune.analysis.order import arrange, joined
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.gpu.estimate import Demand
from loopwright.autotune.gpu.rule import (
    BLOCKS,
    WIDEST,
    Own,
    X,
    Y,
    aligned_lanes,
    joinable,
    moved_bytes,
    share,
    stored_bytes,
)
from loopwright.ir.expr import Axis, as_int
from loopwright.ir.tensor import Tensor
from loopwright.schedule import Stage
from loopwright.schedule.primitives.schedule import schedule_of
from loopwright.target.gpus import WARP

_LONGEST_UNROLLED = 64  # steps of a reduction
_IN_FLIGHT = 4  # steps of a longer one that are unrolled, so that their loads overlap
_BLOCK = 256


class Sweep(NamedTuple):
    is_along: bool
    outputs: int  # threads that take different outputs
    terms: int  # threads that share a reduction
    lanes: int
    parts: int = 1


class Sweeps:
    def __init__(self, analysis: StageAnalysis, is_timed: bool) -> None:
        """A stage that `is_timed` computes one row for each step of a scan."""
        self._analysis = analysis
        self._across = joinable(analysis, range(is_timed, analysis.rank))
        reduced = range(analysis.rank, len(analysis.axes))
        self._along = () if analysis.is_ragged and reduced[1:] else joinable(analysis, reduced)
        outside = [n for n in reduced if n not in self._along]
        self._outer = max(outside, key=analysis.extents.__getitem__, default=None)
        self._count = analysis.length(tuple(range(is_timed, analysis.rank)))
        self._steps = analysis.length(tuple(reduced))
        self._times = analysis.extents[0] if is_timed else 1
        can_part = self._along and not (analysis.is_ragged or is_timed)
        self.knobs: Mapping[str, Sequence[Any]] = {
            "along": (False, True) if self._along else (False,),
            "threads": (256, 128, 512),
            "terms": (1, 4, 8, 32, 64, 128, 256, 512) if self._along else (1,),
            "lanes": (8, 4, 2, 1),
            "parts": (1, 4, 16, 64, 256, 1024) if can_part else (1,),
        }

    def plan(self, choice: Mapping[str, Any]) -> Sweep:
        analysis, is_along = self._analysis, choice["along"]
        width, depth = map(analysis.length, (self._across, self._along))
        narrowest = min(x.tensor.type.bytes for x in analysis.accesses)
        lanes = 1 if analysis.is_ragged else min(choice["lanes"], WIDEST // narrowest)
        if is_along:
            lanes = max(
                (aligned_lanes(analysis, x, self._along, lanes) for x in analysis.operands),
                default=1,
            )
        elif len(runs := analysis.runs(analysis.spatial)) != 1:
            lanes = gcd(lanes, analysis.length(runs[-1]) if runs else 1)
        lanes = min(lanes, covering_power(depth if is_along else width))
        terms = min(choice["terms"], covering_power(ceil(depth / (lanes if is_along else 1))))
        terms = min(terms, choice["threads"] // (1 if is_along else min(covering_power(width), 8)))
        outputs = min(choice["threads"] // terms, ceil(width / (1 if is_along else lanes)))
        if self._outer is not None:
            parts = min(choice["parts"], analysis.extents[self._outer])
            return Sweep(is_along, outputs, terms, lanes, parts)
        parts = min(choice["parts"], max(depth // (terms * (lanes if is_along else 1)), 1))
        if analysis.symbolic.isdisjoint(self._along) and parts > 1:
            parts = ceil(depth / self._part_length(Sweep(is_along, outputs, terms, lanes, parts)))
        return Sweep(is_along, outputs, terms, lanes, parts)

    def demands(self, plan: Sweep) -> list[Demand]:
        analysis, is_along = self._analysis, plan.is_along
        width, direction = analysis.length(self._across), self._along if is_along else self._across
        each = 1 if is_along else plan.lanes  # outputs of a thread
        blocks = self._count // width * ceil(width / (plan.outputs * each)) * plan.parts
        steps = ceil(self._steps / plan.parts / plan.terms / (plan.lanes if is_along else 1))
        run = (plan.terms if is_along else plan.outputs) * plan.lanes  # of neighbours, in a block
        neighbours = min(run / min(analysis.length(direction), WARP), 1) ** 0.6

        def loads(accesses: Any) -> float:
            return sum(
                len(x.loads) * 3 * plan.lanes / aligned_lanes(analysis, x, direction, plan.lanes)
                for x in accesses
            )

        def traffic(accesses: Any, count: int) -> float:
            # Reuse among the taps of a window, or the threads of a block, stays in the first cache.
            return sum(
                min(count * moved_bytes(x, direction) / neighbours, 8 * x.size) + x.size
                for x in accesses
            )

        instructions = (
            steps * (sum(analysis.step_work.values()) * plan.lanes + loads(analysis.operands))
            + sum(analysis.final_work.values()) * each
            + loads([*analysis.others, analysis.output])
            + 20
            + each * fold_instructions(plan.terms, is_along)
        )
        cached = traffic(analysis.operands, self._count * self._steps) + traffic(
            [*analysis.others, analysis.output], self._count
        )
        trips = 1 + (steps / _IN_FLIGHT if steps > _LONGEST_UNROLLED else steps / 16)
        first = Demand(
            blocks,
            plan.outputs * plan.terms,
            instructions,
            trips,
            cached / 2,
            stored_bytes(analysis) / self._times / max(neighbours, 0.5),
        )
        return [first, *combining(analysis, plan.parts)]

    def apply(self, stage: Stage, plan: Sweep, own: Own) -> None:
        rank, across = self._analysis.rank, len(self._across)
        if plan.parts == 1:
            return sweep(stage, plan, across, len(self._along))
        reduced = joined(stage, stage.op.reduce_axis[self._along[0] - rank :])
        if self._outer is not None:
            _, part = stage.split(stage.op.reduce_axis[self._outer - rank], plan.parts)
        elif as_int(reduced.extent) is None:  # the parts take turns, a block's worth at a time
            rest, _ = stage.split(reduced, plan.terms * (plan.lanes if plan.is_along else 1))
            _, part = stage.split(rest, plan.parts)
        else:
            part, _ = stage.split(reduced, self._part_length(plan))
        sweep(partial_stage(stage, part, across), plan, across, 1)

    def _part_length(self, plan: Sweep) -> int:
        step = plan.terms * (plan.lanes if plan.is_along else 1)
        return ceil(self._analysis.length(self._along) / plan.parts / step) * step


def sweep(stage: Stage, plan: Sweep, across: int, along: int) -> None:
    """The last `across` axes of the stage can be fused, and so can its last `along` terms."""
    axes = stage.op.axis
    batch, group = axes[: len(axes) - across], axes[len(axes) - across :]
    lanes = 1 if plan.is_along else plan.lanes
    block, *inner = share(
        stage, joined(stage, group), [(Y if plan.is_along else X, plan.outputs)], lanes
    )
    if not group and batch:
        arrange(stage, [*batch, block])
    stage.bind(joined(stage, [*batch, block]), BLOCKS)
    reduced = reduce_together(stage, plan, along)
    if lanes > 1 and reduced:
        stage.reorder(*reduced, inner[-1])


def reduce_together(stage: Stage, plan: Sweep, along: int) -> list[Axis]:
    """Shares the reduce loops of a stage among threads, and returns what they have become."""
    loops = [loop for loop in stage.loops if loop.reduces]
    lanes = plan.lanes if plan.is_along else 1
    serial = loops
    if plan.terms * lanes > 1:
        fused = joined(stage, loops[-along:])
        rest, *_ = share(stage, fused, [(X if plan.is_along else Y, plan.terms)], lanes)
        serial = [*loops[:-along], rest]
    if prod(as_int(loop.extent) or _LONGEST_UNROLLED + 1 for loop in serial) <= _LONGEST_UNROLLED:
        for loop in serial:
            stage.unroll(loop)
    elif not any(loop.extent.reads for loop in serial):
        stage.unroll(stage.split(serial[-1], _IN_FLIGHT)[1])
    return [loop for loop in stage.loops if loop.reduces]


def partial_stage(stage: Stage, part: Axis, across: int) -> Stage:
    """Gives each `part` of a reduction a result of its own, and schedules their combination."""
    partial: Tensor | tuple[Tensor, ...] = schedule_of(stage).rfactor(stage.tensors[0], part)
    count = prod(as_int(axis.extent) or _BLOCK for axis in stage.op.axis)
    sweep(stage, _combination(count, as_int(part.extent) or 1), across, 1)
    return stage.schedule[partial if isinstance(partial, Tensor) else partial[0]]


def combining(analysis: StageAnalysis, parts: int) -> list[Demand]:
    """The second kernel, if there are parts."""
    count = analysis.length(tuple(range(analysis.rank)))
    plan, size = _combination(count, parts), analysis.output.size * (2 * parts + 1)
    steps, threads = ceil(parts / plan.terms), plan.outputs * plan.terms
    second = Demand(
        ceil(count / plan.outputs), threads, 30 + 4 * steps, 1 + steps / 16, size, size / 2
    )
    return [second] if parts > 1 else []


def _combination(count: int, parts: int) -> Sweep:
    if count < WARP:
        return Sweep(True, 1, min(covering_power(parts), _BLOCK), 1)
    terms = 8 if parts >= WARP else 1
    return Sweep(False, min(_BLOCK // terms, count), terms, 1)


def fold_instructions(threads: int, is_along: bool) -> int:
    """To combine the totals of that many."""
    in_warp = min(threads, WARP) if is_along else 1
    return 4 * (in_warp.bit_length() - 1) + (20 + 3 * threads // in_warp) * (threads > in_warp)


def covering_power(count: int) -> int:
    """The least power of two that is not below `count`."""
    return 1 << (count - 1).bit_length()
