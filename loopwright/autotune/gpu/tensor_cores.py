"""The rule for a product in which each warp, or group of four, has a tile on the tensor cores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

from loopwright.autotune.gpu.copies import Threads, fetch_together
from loopwright.autotune.gpu.estimate import Work, matrix_work
from loopwright.autotune.gpu.operands import Operand, Product
from loopwright.autotune.gpu.products import ProductPlan, ProductRule, Side
from loopwright.autotune.gpu.rule import X, Y, Z
from loopwright.ir.expr import Axis
from loopwright.schedule import Stage
from loopwright.schedule.intrinsics.wmma import MatrixProduct
from loopwright.target.gpus import Gpu

_MOST_SUMS = 128  # in a thread


class TensorCoreRule(ProductRule):
    def __init__(self, product: Product, gpu: Gpu, smallest: MatrixProduct) -> None:
        """`smallest` is the intrinsic at its smallest shape."""
        super().__init__(product, gpu)
        self._smallest, self._grain = smallest, smallest.depth
        is_by_group = smallest.is_by_group
        self.knobs = {
            "rows": (64, 128) if is_by_group else (64, 32, 16),
            "columns": (128, 256, 64, 32) if is_by_group else (64, 32, 16),
            "workers": (
                ((2, 1), (1, 1), (1, 2))
                if is_by_group
                else ((2, 2), (2, 4), (4, 2), (1, 4), (4, 1), (1, 2))
            ),
            "depth": tuple(n * smallest.depth for n in (4, 2, 8)),
            "stages": (4, 3, 6, 2),
            "parts": self._parts,
        }

    def plan(self, choice: Mapping[str, Any]) -> ProductPlan:
        most = _MOST_SUMS * self._smallest.threads // choice["rows"]
        sides, tile = [], (choice["rows"], min(choice["columns"], most))
        for total, length, workers in zip(
            self._product.shape, tile, choice["workers"], strict=False
        ):
            room = ceil(total / 16) * 16
            while length > room:
                length //= 2
            sides.append(Side(1, min(workers, room // length), length))
        return self._fitted(sides, choice["depth"], choice["stages"], choice["parts"])

    def _intrinsic(self, plan: ProductPlan) -> MatrixProduct:
        rows, columns = (side.length for side in plan.sides)
        return self._smallest._replace(rows=rows, columns=columns, depth=plan.depth)

    def _rounds_ahead(self, plan: ProductPlan) -> int:
        return plan.stages - 1 - (self._smallest.is_by_group and plan.stages > 2)

    def _shared_bytes(self, plan: ProductPlan) -> int:
        return self._tile_bytes(plan) * plan.stages + 1024

    def _threads(self, plan: ProductPlan) -> Threads:
        return [(Z, plan.sides[0].workers), (Y, plan.sides[1].workers), (X, self._smallest.threads)]

    def _is_by_lines(self, operand: Operand) -> bool:
        return operand.along_depth or self._smallest.types[0].bytes != 2  # only halves transpose

    def _work(self, plan: ProductPlan, outputs: int) -> Work:
        work = matrix_work(self._intrinsic(plan), self._gpu)
        is_waiting = self._smallest.is_by_group and plan.stages < 3  # for each product in turn
        cycles = work.matrix_cycles * plan.sides[0].workers * plan.sides[1].workers
        return work._replace(
            matrix_cycles=cycles * (1 + 0.4 * is_waiting), registers=work.registers + outputs + 28
        )

    def _divide(
        self, stage: Stage, plan: ProductPlan, tile: Sequence[Axis], step: Axis
    ) -> tuple[Sequence[Axis], Sequence[Axis]]:
        workers, own = zip(
            *(stage.split(tile[n], plan.sides[n].length) for n in range(2)), strict=True
        )
        stage.tensorize(own[0], self._intrinsic(plan).intrinsic)
        return workers, [*own, step]

    def _schedule_copy(self, copy: Stage, operand: Operand, plan: ProductPlan) -> None:
        copy.swizzle()
        if self._is_by_lines(operand) != operand.along_depth:
            copy.reorder(*reversed(copy.op.axis[-2:]))
        fetch_together(copy, 2, self._threads(plan), self._lanes(operand, plan))
