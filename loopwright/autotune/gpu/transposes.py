"""The rule for a stage that reads along one axis and writes along another, such as a transpose.

A tile goes through shared memory, so that both the loads and the stores coalesce. Its rows are
padded to avoid bank conflicts.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import ceil
from typing import Any, NamedTuple

from loopwright.autotune.analysis.access import Access
from loopwright.autotune.analysis.loops import fuse, reorder
from loopwright.autotune.analysis.sketch import Knobs, Replay
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.gpu.estimate import Launch, stored_bytes
from loopwright.autotune.gpu.rule import BLOCKS, X, Y, split_and_bind
from loopwright.schedule import Stage
from loopwright.target.gpus import WARP

_SHORTEST = 4  # extent of either axis; below it, one memory sector spans both anyway
_BANK_BYTES = 4
_MOST_TILES = 3


class TransposePlan(NamedTuple):
    rows: int
    columns: int
    threads: tuple[int, int]  # along y and x


class TransposeRule:
    def __init__(self, analysis: StageAnalysis, axes: list[int], crossing: list[Access]) -> None:
        """The `crossing` loads are contiguous along `axes[0]`, and the output along `axes[1]`."""
        self._analysis, self._axes, self._crossing = analysis, axes, crossing
        self._tile_bytes = sum(x.tensor.type.bytes for x in crossing)  # for each element
        self.knobs: Knobs = {"rows": (32, 64), "columns": (32, 64), "warps": (8, 4, 16)}

    @staticmethod
    def of(analysis: StageAnalysis) -> TransposeRule | None:
        long = [n for n in range(analysis.rank) if analysis.extents[n] >= _SHORTEST]
        for down in () if analysis.accumulators else reversed(long[:-1]):
            far = (x for x in analysis.others if abs(x.strides[long[-1]]) >= _SHORTEST)
            if crossing := [x for x in far if abs(x.strides[down]) == 1 and analysis.is_alone(x)]:
                return TransposeRule(analysis, [down, long[-1]], crossing[:_MOST_TILES])
        return None

    def plan(self, choice: Mapping[str, Any]) -> TransposePlan:
        height, width = (self._analysis.extents[n] for n in self._axes)
        rows = min(WARP if self._tile_bytes > 8 else choice["rows"], height)
        columns = min(choice["columns"], width)
        return TransposePlan(rows, columns, (min(choice["warps"], rows), min(WARP, columns)))

    def launches(self, plan: TransposePlan) -> list[Launch]:
        analysis, threads = self._analysis, plan.threads[0] * plan.threads[1]
        height, width = (analysis.extents[n] for n in self._axes)
        batch = analysis.elements // (height * width)
        blocks = batch * ceil(height / plan.rows) * ceil(width / plan.columns)
        each, size = plan.rows * plan.columns / threads, stored_bytes(analysis)
        work = analysis.final_cost + 3 * len(analysis.accesses) + 4 * len(self._crossing)
        shared = plan.rows * plan.columns * self._tile_bytes
        return [Launch(blocks, threads, 30 + each * work, 1 + each / 16, size, size, 32, shared)]

    def apply(self, stage: Stage, plan: TransposePlan, replay: Replay) -> None:
        s, axes = replay.schedule, stage.op.axis
        down, across = (axes[n] for n in self._axes)
        batch = [n for n in range(len(axes)) if n not in self._axes]
        *tiles, rows, columns = stage.tile(down, across, plan.rows, plan.columns)
        reorder(stage, [*(axes[n] for n in batch), *tiles, rows, columns])
        staged = []
        for access in self._crossing:
            used = [axes[n] for n in batch if n in self._analysis.indexed_by(access)]
            layout = [*used, *tiles, columns, rows]
            staged.append(s[s.pack(replay.tensor(access.tensor), stage.tensors[0], layout)])
        stage.bind(block := fuse(stage, [*(axes[n] for n in batch), *tiles]), BLOCKS)
        for loop, thread, count in zip((rows, columns), (Y, X), plan.threads, strict=True):
            stage.unroll(split_and_bind(stage, loop, [(thread, count)], 1)[0])
        for copy in staged:
            copy.set_scope("shared")
            copy.compute_at(stage, block)
            step = max(_BANK_BYTES // copy.tensors[0].type.bytes, 1)
            copy.storage_align(copy.op.axis[-2], 2 * step, step)
            threads = list(zip((Y, X), plan.threads, strict=True))
            copy.unroll(split_and_bind(copy, copy.fuse(*copy.op.axis[-2:]), threads, 1)[0])
