"""The rule for any stage: each thread takes a few elements, and adjacent threads coalesce.

Threads lie *across* the outputs or *along* the reduction, whichever is contiguous, and the block's
second dimension takes the other. If the outputs are too few to fill the GPU, blocks take *parts* of
the reduction, and a second kernel combines them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import ceil, gcd, prod
from typing import Any, NamedTuple

from loopwright.autotune.analysis.access import Access
from loopwright.autotune.analysis.loops import fuse, reorder
from loopwright.autotune.analysis.sketch import Knobs, Replay
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.gpu.estimate import (
    VECTOR_BYTES,
    Launch,
    aligned_lanes,
    fold_instructions,
    moved_bytes,
    stored_bytes,
    wavefronts,
)
from loopwright.autotune.gpu.rule import BLOCKS, X, Y, split_and_bind
from loopwright.ir.expr import Axis, as_int
from loopwright.schedule import Schedule, Stage
from loopwright.target.gpus import WARP

LONGEST_UNROLLED_SUM = 64  # steps of a reduction
_IN_FLIGHT = 4  # steps of a longer one that are unrolled, so that their loads overlap
_BLOCK = 256


class ThreadPlan(NamedTuple):
    is_along: bool  # whether adjacent threads step along the reduction, or across the outputs
    outputs: int  # threads that take different outputs
    terms: int  # threads that share a reduction
    lanes: int  # elements in a thread's vector
    parts: int = 1  # blocks that share a reduction

    @property
    def output_lanes(self) -> int:
        return 1 if self.is_along else self.lanes

    @property
    def term_lanes(self) -> int:
        return self.lanes if self.is_along else 1


class ElementwiseRule:
    def __init__(self, analysis: StageAnalysis) -> None:
        """Defines the knobs. A stage in a scan is launched per step, so axis 0 is left out."""
        self._analysis, in_scan = analysis, analysis.scan is not None
        self._across = analysis.fusable(range(in_scan, analysis.rank))
        reduced = analysis.reduce_axes
        is_serial = analysis.is_ordered or (analysis.is_ragged and reduced[1:])
        self._along = () if is_serial else analysis.fusable(reduced)
        outside = [n for n in reduced if n not in self._along]
        self._outer = max(outside, key=analysis.extents.__getitem__, default=None)
        self._count = analysis.length(tuple(range(in_scan, analysis.rank)))
        self._steps = analysis.length(reduced)
        self._times = analysis.extents[0] if in_scan else 1
        can_part = self._along and not (analysis.is_ragged or in_scan)
        self.knobs: Knobs = {
            "along": (False, True) if self._along else (False,),
            "threads": (256, 128, 512),
            "terms": (1, 4, 8, 32, 64, 128, 256, 512) if self._along else (1,),
            "lanes": (8, 4, 2, 1),
            "parts": (1, 4, 16, 64, 256, 1024) if can_part else (1,),
        }

    def plan(self, choice: Mapping[str, Any]) -> ThreadPlan:
        analysis, is_along = self._analysis, choice["along"]
        width, depth = map(analysis.length, (self._across, self._along))
        narrowest = min(x.tensor.type.bytes for x in analysis.accesses)
        lanes = 1 if analysis.is_ragged else min(choice["lanes"], VECTOR_BYTES // narrowest)
        if is_along:
            aligned = [aligned_lanes(analysis, x, self._along, lanes) for x in analysis.operands]
            lanes = max(aligned, default=1)
        elif len(runs := analysis.runs(analysis.spatial)) != 1:
            lanes = gcd(lanes, analysis.length(runs[-1]) if runs else 1)
        lanes = min(lanes, ceil_power_of_2(depth if is_along else width))
        terms = min(choice["terms"], ceil_power_of_2(ceil(depth / (lanes if is_along else 1))))
        fewest_outputs = 1 if is_along else min(ceil_power_of_2(width), 8)
        terms = min(terms, choice["threads"] // fewest_outputs)
        outputs = min(choice["threads"] // terms, ceil(width / (1 if is_along else lanes)))
        plan = ThreadPlan(is_along, outputs, terms, lanes)
        if self._outer is not None:
            return plan._replace(parts=min(choice["parts"], analysis.extents[self._outer]))
        parts = min(choice["parts"], max(depth // (terms * plan.term_lanes), 1))
        if analysis.symbolic.isdisjoint(self._along) and parts > 1:
            parts = ceil(depth / self._part_length(plan._replace(parts=parts)))
        return plan._replace(parts=parts)

    def launches(self, plan: ThreadPlan) -> list[Launch]:
        analysis, is_along = self._analysis, plan.is_along
        width, direction = analysis.length(self._across), self._along if is_along else self._across
        each, threads = plan.output_lanes, plan.outputs * plan.terms
        blocks = self._count // width * ceil(width / (plan.outputs * each)) * plan.parts
        steps = ceil(self._steps / plan.parts / plan.terms / plan.term_lanes)
        run = (plan.terms if is_along else plan.outputs) * plan.lanes  # adjacent elements
        coalescing = min(run / min(analysis.length(direction), WARP), 1) ** 0.6

        def loads(accesses: Sequence[Access]) -> float:
            return sum(
                len(x.loads) * 3 * plan.lanes / aligned_lanes(analysis, x, direction, plan.lanes)
                for x in accesses
            )

        def traffic(accesses: Sequence[Access], count: int) -> float:
            # Reuse among the taps of a window, or the threads of a block, stays in the first cache.
            return sum(
                min(count * moved_bytes(x, direction) / coalescing, 8 * x.size) + x.size
                for x in accesses
            )

        once = [*analysis.others, analysis.output]
        instructions = (
            steps * (analysis.step_cost * plan.lanes + loads(analysis.operands))
            + analysis.final_cost * each
            + loads(once)
            + 20
            + each * fold_instructions(plan.terms, is_along)
        )
        cached = traffic(analysis.operands, self._count * self._steps) + traffic(once, self._count)
        trips = 1 + (steps / _IN_FLIGHT if steps > LONGEST_UNROLLED_SUM else steps / 16)
        distinct = stored_bytes(analysis) / self._times / max(coalescing, 0.5)
        touching = (
            sum(wavefronts(analysis, x, direction, plan.lanes, run) for x in own)
            for own in (analysis.operands, once)
        )
        first = Launch(blocks, threads, instructions, trips, cached / 2, distinct)
        first = first._replace(wavefronts=steps * next(touching) + next(touching) / plan.term_lanes)
        return [first, *combining_launch(analysis, plan.parts)]

    def apply(self, stage: Stage, plan: ThreadPlan, replay: Replay) -> None:
        rank, across = self._analysis.rank, len(self._across)
        if plan.parts == 1:
            return bind_threads(stage, plan, across, len(self._along))
        reduced = fuse(stage, stage.op.reduce_axis[self._along[0] - rank :])
        if self._outer is not None:
            _, part = stage.split(stage.op.reduce_axis[self._outer - rank], plan.parts)
        elif as_int(reduced.extent) is None:  # the length is symbolic, so interleave the parts
            rest, _ = stage.split(reduced, plan.terms * plan.term_lanes)
            _, part = stage.split(rest, plan.parts)
        else:
            part, _ = stage.split(reduced, self._part_length(plan))
        bind_threads(partial_stage(replay.schedule, stage, part, across), plan, across, 1)

    def _part_length(self, plan: ThreadPlan) -> int:
        step = plan.terms * plan.term_lanes
        return ceil(self._analysis.length(self._along) / plan.parts / step) * step


def bind_threads(stage: Stage, plan: ThreadPlan, across: int, along: int) -> None:
    """Binds a stage to the grid. It fuses the last `across` spatial and `along` reduce axes."""
    axes = stage.op.axis
    batch, group = axes[: len(axes) - across], axes[len(axes) - across :]
    threads = [(Y if plan.is_along else X, plan.outputs)]
    block, *inner = split_and_bind(stage, fuse(stage, group), threads, plan.output_lanes)
    if not group and batch:
        reorder(stage, [*batch, block])
    stage.bind(fuse(stage, [*batch, block]), BLOCKS)
    reduced = reduce_together(stage, plan, along)
    if plan.output_lanes > 1 and reduced:
        stage.reorder(*reduced, inner[-1])


def reduce_together(stage: Stage, plan: ThreadPlan, along: int) -> list[Axis]:
    """Splits the reduce loops of a stage among threads, and returns the loops that result."""
    loops = [loop for loop in stage.loops if loop.reduces]
    serial, lanes = loops, plan.term_lanes
    if plan.terms * lanes > 1:
        fused = fuse(stage, loops[-along:])
        rest, *_ = split_and_bind(stage, fused, [(X if plan.is_along else Y, plan.terms)], lanes)
        serial = [*loops[:-along], rest]
    if (
        prod(as_int(loop.extent) or LONGEST_UNROLLED_SUM + 1 for loop in serial)
        <= LONGEST_UNROLLED_SUM
    ):
        for loop in serial:
            stage.unroll(loop)
    elif not any(loop.extent.reads for loop in serial):
        stage.unroll(stage.split(serial[-1], _IN_FLIGHT)[1])
    return [loop for loop in stage.loops if loop.reduces]


def partial_stage(s: Schedule, stage: Stage, part: Axis, across: int) -> Stage:
    """Factors a reduction over `part`, and schedules the final step. Returns the partial stage."""
    partial = s.rfactor(stage.tensors[0], part)
    count = prod(as_int(axis.extent) or _BLOCK for axis in stage.op.axis)
    bind_threads(stage, _combination(count, as_int(part.extent) or 1), across, 1)
    return s[partial[0] if isinstance(partial, tuple) else partial]


def partial_bytes(analysis: StageAnalysis, parts: int) -> int:
    return analysis.elements * analysis.element_bytes * parts * (parts > 1)


def combining_launch(analysis: StageAnalysis, parts: int) -> list[Launch]:
    """Returns the launch that combines partial results, or none if there is only one part."""
    count = analysis.elements
    plan, size = _combination(count, parts), analysis.output.size + partial_bytes(analysis, parts)
    steps, threads = ceil(parts / plan.terms), plan.outputs * plan.terms
    blocks = ceil(count / plan.outputs)
    return [Launch(blocks, threads, 30 + 4 * steps, 4 + steps / 4, size, size)] * (parts > 1)


def _combination(count: int, parts: int) -> ThreadPlan:
    if count < WARP:
        return ThreadPlan(True, 1, min(ceil_power_of_2(parts), _BLOCK), 1)
    terms = 8 if parts >= WARP else 1
    return ThreadPlan(False, min(_BLOCK // terms, count), terms, 1)


def ceil_power_of_2(count: int) -> int:
    """Returns the least power of two that is not below `count`."""
    return 1 << (count - 1).bit_length()
