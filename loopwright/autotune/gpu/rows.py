"""The rule for a stage that reads statistics of its own rows, such as softmax or layer norm.

A few warps take each row. They reduce it once for each statistic, keep the statistics in registers,
and then write the row. Every pass after the first reads the row from the cache.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import ceil, prod
from typing import Any

from loopwright.autotune.analysis.loops import fuse
from loopwright.autotune.analysis.sketch import Knobs, Replay
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.gpu.elementwise import (
    LONGEST_UNROLLED_SUM,
    ThreadPlan,
    ceil_power_of_2,
    reduce_together,
)
from loopwright.autotune.gpu.estimate import (
    Launch,
    aligned_lanes,
    fold_instructions,
    moved_bytes,
    stored_bytes,
    wavefronts,
)
from loopwright.autotune.gpu.rule import BLOCKS, X, Y, split_and_bind
from loopwright.ir.expr import ONE, Axis, Const, as_int
from loopwright.ir.visit import loads
from loopwright.schedule import Stage
from loopwright.target.gpus import WARP

_LONGEST_UNROLLED = 8  # vectors of a row that one thread writes
_RESIDENT_THREADS, _CACHED_BYTES = 2048, 256 << 10  # of one multiprocessor


def row_rank(reader: StageAnalysis, statistic: StageAnalysis) -> int | None:
    """Returns how many leading axes of `reader` select a row, as i does in `x[i, j] - top[i]`.

    Returns None unless `reader` indexes `statistic` by just its leading axes, in order.
    """
    places = {x.indices for x in loads(*reader.op.body) if x.source in statistic.tensors}
    if len(places) != 1 or statistic.is_one_pass:
        return None
    varying = (i for i in places.pop() if not isinstance(i, Const))
    given = [i for i in varying if not (isinstance(i, Axis) and i.extent is ONE)]
    long = [n for n, axis in enumerate(reader.op.axis) if axis.extent is not ONE]
    leading = [reader.op.axis[n] for n in long[: len(given)]]
    if len(given) > len(long) or not all(x is y for x, y in zip(given, leading, strict=True)):
        return None
    return long[len(given)] if len(given) < len(long) else reader.rank


class RowRule:
    def __init__(self, last: StageAnalysis, rank: int, statistics: Sequence[StageAnalysis]) -> None:
        """The first `rank` axes of `last`, the stage that reads the statistics, select a row."""
        self._last, self._rank, self._statistics = last, rank, statistics
        self._rows = last.fusable(range(rank))
        # Each stage that loops over the row, with the axes that it does so along.
        self._passes = {last: last.fusable(range(rank, last.rank))}
        self._passes |= {x: x.fusable(x.reduce_axes) for x in statistics if x.accumulators}
        self.knobs: Knobs = {
            "threads": (128, 256, 512),
            "terms": (32, 64, 128, 256, 512, 16, 8, 4),
            "lanes": (8, 4, 2, 1),
        }

    def plan(self, choice: Mapping[str, Any]) -> ThreadPlan:
        last = self._last
        lanes = aligned_lanes(last, last.output, self._passes[last], choice["lanes"])
        longest = max(x.length(along) for x, along in self._passes.items())
        terms = min(choice["terms"], ceil_power_of_2(ceil(longest / lanes)))
        rows = min(max(choice["threads"] // terms, 1), last.length(self._rows))
        return ThreadPlan(True, rows, terms, lanes)

    def launches(self, plan: ThreadPlan) -> list[Launch]:
        count, rows = self._last.length(tuple(range(self._rank))), self._last.length(self._rows)
        own = {tensor for x in self._statistics for tensor in x.tensors}
        instructions, trips, cached, fronts = 20.0, 0.0, 0.0, 0.0
        run = plan.terms * plan.lanes
        for x, along in self._passes.items():
            length = prod(x.extents[self._rank if x is self._last else x.rank :])
            steps = ceil(length / plan.terms / plan.lanes)
            touched = [access for access in x.accesses if access.tensor not in own]
            work = sum((x.step_work or x.final_work).values()) * plan.lanes
            loading = sum(3 * plan.lanes / aligned_lanes(x, y, along, plan.lanes) for y in touched)
            folding = fold_instructions(plan.terms, True) * x.accumulators
            instructions += steps * (work + loading) + folding
            fronts += steps * sum(wavefronts(x, y, along, plan.lanes, run) for y in touched)
            trips += 0.5 + steps / 8
            moved = count * length * sum(moved_bytes(y, along) for y in touched)
            cached += moved / 2 / min(plan.terms * plan.lanes / 8, 1)
        blocks = count // rows * ceil(rows / plan.outputs)
        size = stored_bytes(self._last, *self._statistics)
        # The compiler keeps a thread's part of the row in registers, if its loops are unrolled.
        longest = max(x.length(along) for x, along in self._passes.items())
        held = ceil(longest / plan.terms) * (longest <= run * LONGEST_UNROLLED_SUM)
        row_bytes, passes = self._last.output.size / count, len(self._passes)
        if (
            row_bytes * _RESIDENT_THREADS / plan.terms > _CACHED_BYTES
            and longest > run * _LONGEST_UNROLLED
        ):
            size += size * (passes - 1) // 2
        launch = Launch(
            blocks, plan.outputs * plan.terms, instructions, trips, cached, size, 24 + held
        )
        return [launch._replace(wavefronts=fronts, barriers=(passes - 1) * (plan.terms > WARP))]

    def apply(self, stage: Stage, plan: ThreadPlan, replay: Replay) -> None:
        axes, along = stage.op.axis, self._passes[self._last]
        batch, rows = axes[: self._rank - len(self._rows)], [axes[n] for n in self._rows]
        block, *threads = split_and_bind(stage, fuse(stage, rows), [(Y, plan.outputs)], 1)
        stage.bind(block := fuse(stage, [*batch, block]), BLOCKS)
        row = fuse(stage, [axes[n] for n in along])
        rest, *_ = split_and_bind(stage, row, [(X, plan.terms)], plan.lanes)
        if (as_int(rest.extent) or _LONGEST_UNROLLED + 1) <= _LONGEST_UNROLLED:
            stage.unroll(rest)
        for statistic in self._statistics:
            attached = replay.stages[statistic.stage]
            attached.compute_at(stage, [block, *threads][-1])
            attached.set_scope("local")
            if along := self._passes.get(statistic, ()):
                reduce_together(attached, plan, len(along))
