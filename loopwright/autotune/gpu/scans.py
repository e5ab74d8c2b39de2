"""The rule for a running sum that `tree_scan` has rewritten. A block takes a run of one column.

It works out the levels of the tree in shared memory, given the totals of the blocks before it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import ceil, prod
from typing import Any

from loopwright.autotune.analysis.loops import fuse, reorder
from loopwright.autotune.analysis.sketch import Knobs, Replay
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.gpu.estimate import Launch, stored_bytes
from loopwright.autotune.gpu.rule import BLOCKS, X, Y, split_and_bind
from loopwright.ir.expr import as_int
from loopwright.schedule import Stage
from loopwright.target.gpus import WARP

_RUN = 4  # terms in the lowest group, which is one wide load


def tree_factors(length: int) -> list[int]:
    """Returns the sizes of the groups for a scan of `length` steps."""
    groups = ceil(length / _RUN)
    return [_RUN, WARP, min(ceil(groups / WARP), WARP)] if groups > WARP else [_RUN, max(groups, 2)]


class ScanRule:
    def __init__(
        self,
        last: StageAnalysis,
        axis: int,
        factors: Sequence[int],
        levels: Sequence[StageAnalysis],
    ) -> None:
        """`last` reads the running totals along its `axis`. `levels` are what a block computes."""
        self._last, self._axis, self._factors, self._levels = last, axis, factors, levels
        self.knobs: Knobs = {"warps": (16, 8, 32)}

    def plan(self, choice: Mapping[str, Any]) -> int:
        return min(int(choice["warps"]), ceil(prod(self._factors[1:]) / WARP))

    def launches(self, warps: int) -> list[Launch]:
        last, length = self._last, self._last.extents[self._axis]
        blocks = last.elements // length * ceil(length / prod(self._factors))
        each, size = prod(self._factors[1:]) / WARP / warps, stored_bytes(last)
        launch = Launch(
            blocks,
            warps * WARP,
            instructions=each * (_RUN * (last.final_cost + 4) + 3 * WARP) + 100,
            round_trips=4 + 2 * each,
            cache_bytes=2 * size,
            memory_bytes=size,
            registers=40,
            shared_bytes=16 * prod(self._factors[1:]),
            wavefronts=3 * WARP * each,
            barriers=5,
        )
        return [launch]

    def apply(self, stage: Stage, warps: int, replay: Replay) -> None:
        threads, time = [(Y, warps), (X, WARP)], stage.op.axis[self._axis]
        others = [x for x in stage.op.axis if x is not time]
        reorder(stage, [*others, time])
        block, run = stage.split(time, prod(self._factors))
        stage.unroll(split_and_bind(stage, run, threads, _RUN)[0])
        stage.bind(block := fuse(stage, [*others, block]), BLOCKS)
        for analysis in self._levels:
            level = replay.stages[analysis.stage]
            level.compute_at(stage, block)
            level.set_scope("shared")
            position, (terms,) = level.op.axis[-1], level.op.reduce_axis
            is_lowest = analysis.extents[-2] >= ceil(self._last.extents[self._axis] / _RUN)
            if is_lowest:  # a thread for each group
                split_and_bind(level, position, threads, 1)
                level.vectorize(terms) if as_int(terms.extent) == _RUN else level.unroll(terms)
            else:  # a warp for each
                split_and_bind(level, position, threads[:1], 1)
                split_and_bind(level, terms, threads[1:], 1)
