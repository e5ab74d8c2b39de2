"""The rule for a stage that reads along one axis and writes along another.

A tile goes through shared memory, so that the loads and the stores are both coalesced. Its rows are
padded, so that a column does not fall into one bank.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any, NamedTuple

from loopwright.autotune.analysis.access import Access
from loopwright.autotune.analysis.order import arrange, joined
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.gpu.estimate import Demand
from loopwright.autotune.gpu.rule import BLOCKS, Own, X, Y, share, stored_bytes
from loopwright.schedule import Stage
from loopwright.schedule.primitives.schedule import schedule_of
from loopwright.target.gpus import WARP

_SHORTEST = 4  # of either axis; below it, a sector holds both directions anyway
_BANK_BYTES = 4
_MOST_TILES = 3


class Tile(NamedTuple):
    rows: int
    columns: int
    threads: tuple[int, int]  # along y and x


class Transposes:
    def __init__(
        self, analysis: StageAnalysis, down: int, across: int, crossing: list[Access]
    ) -> None:
        """The `crossing` accesses are contiguous along the axis `down`."""
        self._analysis, self._axes, self._crossing = analysis, (down, across), crossing
        self.knobs: Mapping[str, Sequence[Any]] = {
            "rows": (32, 64),
            "columns": (32, 64),
            "warps": (8, 4, 16),
        }

    @staticmethod
    def of(analysis: StageAnalysis) -> Transposes | None:
        long = [n for n in range(analysis.rank) if analysis.extents[n] >= _SHORTEST]
        for down in () if analysis.totals else reversed(long[:-1]):
            far = (x for x in analysis.others if abs(x.strides[long[-1]]) >= _SHORTEST)
            if crossing := [x for x in far if abs(x.strides[down]) == 1 and analysis.is_alone(x)]:
                return Transposes(analysis, down, long[-1], crossing[:_MOST_TILES])
        return None

    def plan(self, choice: Mapping[str, Any]) -> Tile:
        height, width = (self._analysis.extents[n] for n in self._axes)
        is_large = sum(x.tensor.type.bytes for x in self._crossing) > 8
        rows, columns = (
            min(WARP if is_large else choice["rows"], height),
            min(choice["columns"], width),
        )
        return Tile(rows, columns, (min(choice["warps"], rows), min(WARP, columns)))

    def demands(self, plan: Tile) -> list[Demand]:
        analysis, threads = self._analysis, plan.threads[0] * plan.threads[1]
        height, width = (analysis.extents[n] for n in self._axes)
        batch = analysis.length(tuple(range(analysis.rank))) // (height * width)
        blocks = batch * ceil(height / plan.rows) * ceil(width / plan.columns)
        each, size = plan.rows * plan.columns / threads, stored_bytes(analysis)
        work = (
            sum(analysis.final_work.values()) + 3 * len(analysis.accesses) + 4 * len(self._crossing)
        )
        shared = plan.rows * plan.columns * sum(x.tensor.type.bytes for x in self._crossing)
        return [Demand(blocks, threads, 30 + each * work, 1 + each / 16, size, size, 32, shared)]

    def apply(self, stage: Stage, plan: Tile, own: Own) -> None:
        s, axes = schedule_of(stage), stage.op.axis
        down, across = (axes[n] for n in self._axes)
        batch = [n for n in range(len(axes)) if n not in self._axes]
        *tiles, rows, columns = stage.tile(down, across, plan.rows, plan.columns)
        arrange(stage, [*(axes[n] for n in batch), *tiles, rows, columns])
        staged = []
        for access in self._crossing:
            used = [axes[n] for n in batch if self._analysis.axes[n] in access.loads[0].variables]
            staged.append(
                s[s.pack(own(access.tensor), stage.tensors[0], [*used, *tiles, columns, rows])]
            )
        stage.bind(block := joined(stage, [*(axes[n] for n in batch), *tiles]), BLOCKS)
        for loop, thread, count in zip((rows, columns), (Y, X), plan.threads, strict=True):
            stage.unroll(share(stage, loop, [(thread, count)], 1)[0])
        for copy in staged:
            copy.set_scope("shared")
            copy.compute_at(stage, block)
            step = max(_BANK_BYTES // copy.tensors[0].type.bytes, 1)
            copy.storage_align(copy.op.axis[-2], 2 * step, step)
            threads = list(zip((Y, X), plan.threads, strict=True))
            copy.unroll(share(copy, copy.fuse(*copy.op.axis[-2:]), threads, 1)[0])
