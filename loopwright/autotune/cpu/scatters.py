"""Schedules a scatter on a CPU. Threads can share one in three ways:

    axis      they divide an axis along which updates cannot collide
    copies    they divide the updates, and each fills a private copy of the output (`rfactor`)
    shards    they divide the output, and each skips the updates of the others (`shard`)

Copies suit a small output. Shards suit a large one that is updated a row at a time, since the test
of each update is a branch that cannot be predicted.
"""

from __future__ import annotations

import copy
import itertools
from math import ceil, prod
from typing import Literal, NamedTuple

from loopwright.autotune.analysis.access import accesses
from loopwright.autotune.analysis.loops import fuse, reorder
from loopwright.autotune.analysis.machine import LINE_BYTES
from loopwright.autotune.analysis.sketch import Cost, Costs, Knobs, Options, Replay, chosen
from loopwright.autotune.analysis.stage import ProgramAnalysis
from loopwright.autotune.analysis.work import weighted
from loopwright.ir.expr import Axis, Load, Op, as_int
from loopwright.ir.tensor import Scatter
from loopwright.ir.visit import loads
from loopwright.schedule import Schedule, Stage
from loopwright.schedule.primitives.scatters import identity_of

_RANKED = 4
_UNROLLED = 4  # scalar updates in one iteration
_MOST_COPIED_BYTES = 1 << 28
_LIKELY_REPEATS = 0.15  # the share of updates that hit the same element as the last, in real data

Way = Literal["serial", "axis", "copies", "shards"]


class ScatterPlan(NamedTuple):
    way: Way
    parts: int  # the iterations of the parallel loop
    copies: int  # in each part; successive updates take turns, so a repeated index does not wait
    is_vectorized: bool


class ScatterGroup:
    """The `StageGroup` of one scatter. It has few plans, so the learned model gets no features."""

    def __init__(self, program: ProgramAnalysis, stage: Stage) -> None:
        self._program, self._stage = program, stage
        op: Scatter = stage.op
        self._op, self._sizes, threads = op, program.sizes, program.machine.threads
        self._body = program.inline(stage.name, op.body)
        lengths = [self._sizes(axis.extent) for axis in op.axis]

        def outermost_long(axes: list[int]) -> int | None:
            return max(axes, key=lambda n: min(lengths[n], 8 * threads), default=None)

        several = [n for n, length in enumerate(lengths) if length > 1]
        self._free = outermost_long([n for n in several if not op.axis[n].reduces])
        self._colliding = outermost_long([n for n in several if op.axis[n].reduces])
        self._dimension = next((d for d, x in enumerate(self._body[1:]) if x.reads), None)
        # Halves are rounded at each update, so another order would give quite another sum. A part
        # of a product of floats can overflow where the whole does not, as in 0 * (2 * 2 * ...).
        combiner, dtype = getattr(op.combined, "op", None), op.old.type
        in_order = (combiner is Op.ADD and dtype.is_half) or (combiner is Op.MUL and dtype.is_float)
        can_copy = identity_of(op) is not None and not in_order and bool(stage.tensors[0].ndim)
        can_copy = can_copy and self._colliding is not None
        ways = {
            "axis": self._free is not None,
            "copies": can_copy,
            "shards": self._colliding is not None and self._dimension is not None,
        }
        ends_free = bool(op.axis) and not op.axis[-1].reduces
        self._is_unrolled = bool(op.axis) and not ends_free and lengths[-1] >= 4 * _UNROLLED
        self._knobs: Knobs = {
            "way": ("serial", *(way for way, applies in ways.items() if applies and threads > 1)),
            "parts": (threads, 2 * threads, 4 * threads),
            "copies": (1, 2, 4) if can_copy and self._is_unrolled else (1,),
            "is_vectorized": (True, False) if ends_free else (False,),
        }
        self.knob_sizes = [len(values) for values in self._knobs.values()]
        self._measure()

    def resized(self, program: ProgramAnalysis) -> ScatterGroup:
        """Returns a group with the same plans, whose estimates are for the sizes of `program`."""
        twin = copy.copy(self)
        twin._sizes = program.sizes
        twin._measure()
        return twin

    def _measure(self) -> None:
        op, sizes, tensor = self._op, self._sizes, self._stage.tensors[0]
        self._lengths = [sizes(axis.extent) for axis in op.axis]
        (self._output,) = accesses([Load(tensor, tuple(self._body[1:]))], op.axis, sizes)
        self._inputs = accesses(loads(*self._body), op.axis, sizes)

    @property
    def ranking(self) -> list[Options]:
        every = itertools.product(*map(range, self.knob_sizes))
        distinct: dict[ScatterPlan, Options] = {}
        for options in every:
            distinct.setdefault(self._plan(options), options)
        return [distinct[plan] for plan in sorted(distinct, key=self._cycles)[:_RANKED]]

    def estimate(self, options: Options) -> tuple[ScatterPlan, Costs]:
        plan = self._plan(options)
        return plan, [Cost(self._cycles(plan))]

    def _plan(self, options: Options) -> ScatterPlan:
        plan = ScatterPlan(**chosen(self._knobs, options))
        copies = plan.copies if plan.way in ("serial", "copies") else 1
        return plan._replace(parts=1 if plan.way == "serial" else plan.parts, copies=copies)

    def _cycles(self, plan: ScatterPlan) -> float:
        machine, size = self._program.machine, self._output.size
        threads = min(plan.parts, machine.threads)
        copies = plan.copies * (plan.parts if plan.way == "copies" else 1)
        streaming = size / machine.bandwidths[machine.level(2 * size * copies)]
        cycles = (self._updating(plan) + 2 * streaming * copies) / threads
        if copies > 1:
            cycles += (copies + 1) * streaming / (threads if self._is_worth_threads(plan) else 1)
            # Any gain is doubtful with fewer updates than elements, and memory is a cost too.
            cycles *= 2 if prod(self._lengths) * self._op.old.type.bytes < size else 1
            cycles *= max(size * copies / _MOST_COPIED_BYTES, 1) ** 2
        return cycles + (threads > 1) * (machine.costs.launch + machine.costs.restart * plan.parts)

    def _updating(self, plan: ScatterPlan) -> float:
        """Estimates the cycles of the updates, added up over the threads."""
        machine, dtype, lengths = self._program.machine, self._op.old.type, list(self._lengths)
        size, last, waste = self._output.size, (len(lengths) - 1,), 1.0
        divided = {"axis": self._free, "copies": self._colliding}.get(plan.way)
        if divided is not None:
            lengths[divided] = ceil(lengths[divided] / plan.parts)
            busiest = lengths[divided] * ceil(
                self._lengths[divided] / lengths[divided] / machine.threads
            )
            waste = busiest * machine.threads / self._lengths[divided]
        held = size * plan.copies if plan.way in ("serial", "copies") else size / machine.threads
        ends_free = bool(lengths) and not self._op.axis[-1].reduces
        row = lengths[-1] if ends_free and self._output.stride(last) == 1 else 1
        is_dense = row > 1 and all(x.stride(last) in (0, 1) for x in self._inputs)
        lanes = machine.target.vector_bytes // dtype.bytes if plan.is_vectorized and is_dense else 1

        step = 1 + (len(self._inputs) + sum(weighted(*self._body).values())) / 3
        step *= 1.2 if plan.is_vectorized and not is_dense else 1
        costs = machine.costs
        miss = (0, costs.miss_l2, costs.miss_l3, costs.miss_memory)[machine.level(held)]
        each = ceil(row / lanes) * step + miss * (1 + row * dtype.bytes / 256)
        each += costs.masked_row * (row > 1)
        if row == 1:
            repeats = max(dtype.bytes / size, _LIKELY_REPEATS)
            wait = costs.repeated_float if dtype.is_float else costs.repeated_integer
            each += wait * repeats / plan.copies
        if plan.way == "shards":
            each += plan.parts * 2 + costs.misprediction * (1 + (plan.parts > 2))
            extent = self._sizes(self._stage.tensors[0].extents[self._dimension or 0])
            waste = max(machine.threads / extent, 1.1)  # data seldom falls evenly among them
            each += costs.shared_line * min(2 * LINE_BYTES * plan.parts / size, 1)
        elif plan.way == "axis" and divided is not None:
            run = max(abs(self._output.strides[divided]), 1) * lengths[divided] * dtype.bytes
            is_near = run < 1024 and machine.level(size) < 2  # the prefetcher crosses the border
            if is_near or run < LINE_BYTES:
                each += costs.shared_line * min(row * dtype.bytes, run) / run
        rows = prod(self._lengths) / row
        read = sum(min(x.size, x.volume(self._lengths)) for x in self._inputs)
        waiting = read / machine.bandwidths[machine.level(read)]
        return (rows * each + waiting / 2) * waste

    def _is_worth_threads(self, plan: ScatterPlan) -> bool:
        """Whether there is enough in the copies to combine them in parallel."""
        launch = self._program.machine.costs.launch
        return plan.parts > 1 and self._output.size * plan.parts > 32 * launch

    def apply(self, options: Options, replay: Replay) -> None:
        plan, s, stage = self._plan(options), replay.schedule, replay.stages[self._stage]
        axes, top = stage.op.axis, None
        if plan.way == "shards":
            top = s.shard(stage.tensors[0], plan.parts, self._dimension or 0)
        elif plan.way == "axis":
            top = self._divide(stage, axes[self._free or 0], plan)
        elif plan.way == "copies":
            part, _ = stage.split(axes[self._colliding or 0], nparts=plan.parts)
            stage = self._factor(s, stage, part, 0, plan)
            top = stage.op.axis[0]
        if plan.copies > 1:
            _, turn = stage.split(stage.loops[-1], plan.copies)
            stage = self._factor(s, stage, turn, int(top is not None), plan)
            turn, *rest = stage.op.axis
            stage.reorder(*rest, turn)
            stage.unroll(turn)
            top = None if top is None else rest[0]
        elif plan.is_vectorized:
            stage.vectorize(stage.loops[-1])
        elif self._is_unrolled:
            stage.unroll(stage.split(stage.loops[-1], _UNROLLED)[1])
        if top is not None:
            stage.parallel(top)

    def _divide(self, stage: Stage, axis: Axis, plan: ScatterPlan) -> Axis:
        """Splits an axis into parts, and returns their loop, which it makes the outermost."""
        length, line = as_int(axis.extent), LINE_BYTES // self._op.old.type.bytes
        if length and axis is stage.loops[-1] and length >= line * plan.parts:
            part, _ = stage.split(axis, ceil(length / plan.parts / line) * line)
        else:
            part, _ = stage.split(axis, nparts=plan.parts)
        reorder(stage, [part, *(x for x in stage.loops if x is not part)])
        return part

    def _factor(
        self, s: Schedule, stage: Stage, loop: Axis, position: int, plan: ScatterPlan
    ) -> Stage:
        """Gives `loop` private copies, and schedules their total. Returns the new scatter."""
        copies = s[s.rfactor(stage.tensors[0], loop, position)]
        *outer, last = stage.op.axis
        block, lanes = stage.split(last, 2 * LINE_BYTES // self._op.old.type.bytes)
        stage.reorder(*stage.op.reduce_axis, lanes)
        stage.vectorize(lanes)
        if self._is_worth_threads(plan):
            stage.parallel(stage.split(fuse(stage, [*outer, block]), nparts=4 * plan.parts)[0])
        return copies
