"""The rule for a stage that reads statistics of its own rows, as softmax and the norms do.

A few warps take a row. They reduce it together as often as the statistics need, keep those in
registers, and write the row. After the first pass, it comes from the cache.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import ceil, prod
from typing import Any

from loopwright.autotune.analysis.access import Dimension
from loopwright.autotune.analysis.order import joined
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.gpu.elementwise import (
    Sweep,
    covering_power,
    fold_instructions,
    reduce_together,
)
from loopwright.autotune.gpu.estimate import Demand
from loopwright.autotune.gpu.rule import (
    BLOCKS,
    Own,
    X,
    Y,
    aligned_lanes,
    joinable,
    moved_bytes,
    share,
    stored_bytes,
)
from loopwright.ir.expr import ONE, Axis, Const, as_int
from loopwright.ir.visit import loads
from loopwright.schedule import Stage

_LONGEST_UNROLLED = 8  # vectors of a row that one thread writes


def row_rank(reader: StageAnalysis, statistic: StageAnalysis) -> int | None:
    """How many leading axes of `reader` pick the one element of `statistic` that it reads."""
    places = {x.indices for x in loads(*reader.op.body) if x.source in statistic.tensors}
    if len(places) != 1 or statistic.is_ragged:
        return None
    given = [
        i
        for i in places.pop()
        if not (isinstance(i, Const) or (isinstance(i, Axis) and i.extent is ONE))
    ]
    long = [n for n, axis in enumerate(reader.op.axis) if axis.extent is not ONE]
    leading = [reader.op.axis[n] for n in long[: len(given)]]
    if len(given) > len(long) or not all(x is y for x, y in zip(given, leading, strict=True)):
        return None
    return long[len(given)] if len(given) < len(long) else reader.rank


class Rows:
    def __init__(self, last: StageAnalysis, rank: int, statistics: Sequence[StageAnalysis]) -> None:
        """The first `rank` axes of `last` pick a row."""
        self._last, self._rank, self._statistics = last, rank, statistics
        self._rows = joinable(last, range(rank))
        self._passes: list[tuple[StageAnalysis, Dimension]] = [
            (last, joinable(last, range(rank, last.rank)))
        ]
        self._passes += (
            (x, joinable(x, range(x.rank, len(x.axes)))) for x in statistics if x.totals
        )
        self.knobs: Mapping[str, Sequence[Any]] = {
            "threads": (128, 256, 512),
            "terms": (32, 64, 128, 256, 512, 16, 8, 4),
            "lanes": (8, 4, 2, 1),
        }

    def plan(self, choice: Mapping[str, Any]) -> Sweep:
        last, along = self._passes[0]
        lanes = aligned_lanes(last, last.output, along, choice["lanes"])
        longest = max(x.length(along) for x, along in self._passes)
        terms = min(choice["terms"], covering_power(ceil(longest / lanes)))
        return Sweep(
            True, min(max(choice["threads"] // terms, 1), last.length(self._rows)), terms, lanes
        )

    def demands(self, plan: Sweep) -> list[Demand]:
        count, rows = self._last.length(tuple(range(self._rank))), self._last.length(self._rows)
        own = {tensor for x in self._statistics for tensor in x.tensors}
        instructions, trips, cached = 20.0, 0.0, 0.0
        for x, along in self._passes:
            length = prod(x.extents[self._rank if x is self._last else x.rank :])
            steps = ceil(length / plan.terms / plan.lanes)
            touched = [access for access in x.accesses if access.tensor not in own]
            work = sum((x.step_work or x.final_work).values()) * plan.lanes
            loading = sum(3 * plan.lanes / aligned_lanes(x, y, along, plan.lanes) for y in touched)
            instructions += (
                steps * (work + loading) + fold_instructions(plan.terms, True) * x.totals
            )
            trips += 0.5 + steps / 8
            cached += (
                count
                * length
                * sum(moved_bytes(y, along) for y in touched)
                / 2
                / min(plan.terms * plan.lanes / 8, 1)
            )
        blocks, size = (
            count // rows * ceil(rows / plan.outputs),
            stored_bytes(self._last, *self._statistics),
        )
        return [Demand(blocks, plan.outputs * plan.terms, instructions, trips, cached, size, 40)]

    def apply(self, stage: Stage, plan: Sweep, own: Own) -> None:
        axes, along = stage.op.axis, self._passes[0][1]
        batch, rows = axes[: self._rank - len(self._rows)], [axes[n] for n in self._rows]
        block, *threads = share(stage, joined(stage, rows), [(Y, plan.outputs)], 1)
        stage.bind(block := joined(stage, [*batch, block]), BLOCKS)
        rest, *_ = share(
            stage, joined(stage, [axes[n] for n in along]), [(X, plan.terms)], plan.lanes
        )
        if (as_int(rest.extent) or _LONGEST_UNROLLED + 1) <= _LONGEST_UNROLLED:
            stage.unroll(rest)
        for statistic in self._statistics:
            attached = stage.schedule[own(statistic.tensors[0])]
            attached.compute_at(stage, [block, *threads][-1])
            attached.set_scope("local")
            if along := dict(self._passes).get(statistic, ()):
                reduce_together(attached, plan, len(along))
