"""The rule for a product in which each thread accumulates a tile of outputs.

A thread's tile is runs of up to four elements that are a whole row of threads apart, so that a
warp's vector loads have no bank conflicts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

from loopwright.autotune.analysis.loops import split
from loopwright.autotune.gpu.copies import Threads, fetch_together
from loopwright.autotune.gpu.estimate import VECTOR_BYTES, Work
from loopwright.autotune.gpu.operands import Operand, Product
from loopwright.autotune.gpu.products import ProductPlan, ProductRule, Side
from loopwright.autotune.gpu.rule import X, Y
from loopwright.ir.expr import Axis
from loopwright.schedule import Stage
from loopwright.target.gpus import Gpu

_CACHED_INSTRUCTIONS = 2048


class RegisterTileRule(ProductRule):
    def __init__(self, product: Product, gpu: Gpu) -> None:
        super().__init__(product, gpu)
        self.knobs = {
            "rows": (8, 16, 4, 2, 1),
            "columns": (8, 16, 4, 2, 1),
            "workers": ((16, 16), (8, 16), (16, 8), (8, 8), (4, 32)),
            "depth": (16, 8, 32),
            "stages": (2, 3),
            "parts": self._parts,
        }

    def plan(self, choice: Mapping[str, Any]) -> ProductPlan:
        sides, tile = [], (choice["rows"], choice["columns"])
        for length, each, workers in zip(
            self._product.shape, tile, choice["workers"], strict=False
        ):
            run = min(each, 4, length)
            workers = min(workers, ceil(length / run))
            sides.append(Side(min(ceil(each / 4), ceil(length / run / workers)), workers, run))
        return self._fitted(sides, choice["depth"], choice["stages"], choice["parts"])

    def _shared_bytes(self, plan: ProductPlan) -> int:
        padding = len(self._product.operands) * plan.depth * 2 * VECTOR_BYTES
        return (self._tile_bytes(plan) + padding) * plan.stages

    def _threads(self, plan: ProductPlan) -> Threads:
        return [(Y, plan.sides[0].workers), (X, plan.sides[1].workers)]

    def _is_by_lines(self, operand: Operand) -> bool:
        return False

    def _work(self, plan: ProductPlan, outputs: int) -> Work:
        analysis, (rows, columns) = self._analysis, plan.sides
        words, loads = ceil(analysis.element_bytes / 4), rows.runs + columns.runs
        operands = 2 * (rows.runs * rows.length + columns.runs * columns.length)
        step = outputs * analysis.step_cost + loads
        registers = (outputs * analysis.accumulators + operands) * words + 16
        # Code that outgrows the instruction cache runs a little slower, and is slow to compile.
        slowdown = 1 + max(plan.depth * step / _CACHED_INSTRUCTIONS - 0.75, 0) / 16
        return Work(plan.depth * step * slowdown, plan.depth * loads * 2 * words, 0, registers)

    def _divide(
        self, stage: Stage, plan: ProductPlan, tile: Sequence[Axis], step: Axis
    ) -> tuple[Sequence[Axis], Sequence[Axis]]:
        splits = [split(stage, tile[n], plan.sides[n][1:]) for n in range(2)]
        runs, workers, elements = zip(*splits, strict=True)
        for loop in (step, *runs, elements[0]):
            stage.unroll(loop)
        stage.vectorize(elements[1])
        return workers, [step, *runs, *elements]

    def _schedule_copy(self, copy: Stage, operand: Operand, plan: ProductPlan) -> None:
        if (
            operand.along_depth
        ):  # read one sector of each row at a time; padding spreads their banks
            slow, fast = copy.op.axis[-2:]
            vector = VECTOR_BYTES // copy.tensors[0].type.bytes
            copy.storage_align(slow, 2 * vector, vector)
            sectors = copy.split(slow, 2 * vector) if plan.depth % (2 * vector) == 0 else (slow,)
            copy.reorder(*sectors[:-1], fast, sectors[-1])
        fetch_together(copy, 2, self._threads(plan), self._lanes(operand, plan))
