"""The rules for a product. A block copies tiles of the operands to shared memory, and then its
workers each accumulate a tile of the outputs in registers.

This file has what the rules share. In `register_tiles` the workers are threads, and in
`tensor_cores` they are warps.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import ceil, prod
from operator import add
from typing import NamedTuple

from loopwright.autotune.analysis.loops import fuse, reorder
from loopwright.autotune.analysis.sketch import Knobs, Replay
from loopwright.autotune.gpu.copies import (
    Threads,
    bind_blocks,
    copy_lanes,
    shared_copy,
    whole_tiles,
)
from loopwright.autotune.gpu.elementwise import combining_launch, partial_bytes, partial_stage
from loopwright.autotune.gpu.estimate import Launch, Work, stored_bytes
from loopwright.autotune.gpu.operands import Operand, Product
from loopwright.ir.expr import Axis
from loopwright.schedule import Stage
from loopwright.target.gpus import Gpu

_STRIP_ELEMENTS = 2048  # the width of the blocks that should run at once
_SHORTEST_PART = 64
_ROUND = 30  # instructions in each round of the main loop, besides its loads and products


class Side(NamedTuple):
    """One side of a thread block's tile. Each worker takes `runs` runs of `length` elements."""

    runs: int
    workers: int  # threads, or warps
    length: int

    @property
    def size(self) -> int:
        return prod(self)


class ProductPlan(NamedTuple):
    sides: tuple[Side, ...]  # the rows, then the columns
    depth: int  # the steps of the reduction in one tile of each operand
    stages: int  # such tiles that are in shared memory at a time
    parts: int  # blocks that share a reduction, as in split-K


class ProductRule(ABC):
    knobs: Knobs
    _grain = 1  # the depth of a tile is a multiple of this

    def __init__(self, product: Product, gpu: Gpu) -> None:
        self._product, self._gpu, self._analysis = product, gpu, product.analysis
        depth, is_fixed = product.shape[2], self._analysis.symbolic.isdisjoint(product.depth)
        counts = (2, 3, 4, 6, 8, 16, 32, 64) if is_fixed else ()
        self._parts = (
            1,
            *(n for n in counts if depth % (16 * n) == 0 and depth >= n * _SHORTEST_PART),
        )

    def launches(self, plan: ProductPlan) -> list[Launch]:
        analysis, (height, width, depth) = self._analysis, self._product.shape
        rows, columns = plan.sides
        batch = analysis.elements // (height * width) * plan.parts
        blocks = batch * ceil(height / rows.size) * ceil(width / columns.size)
        threads = prod(n for _, n in self._threads(plan))
        rounds = ceil(depth / plan.parts / plan.depth)
        outputs = rows.size * columns.size // threads
        work = self._work(plan, outputs)
        for operand in self._product.operands:
            work = Work(*map(add, work, self._fetching(operand, plan, threads)))
        is_copied = all(self._is_copied(x, plan) for x in self._product.operands)
        ahead = self._rounds_ahead(plan) if is_copied else min(plan.stages - 1, 1)
        partial = partial_bytes(analysis, plan.parts)
        first = Launch(
            blocks,
            threads,
            rounds * (work.instructions + _ROUND) + outputs * (analysis.final_cost + 3) + 40,
            2 + rounds / (1 + 2 * ahead),
            blocks * rounds * self._tile_bytes(plan) + analysis.output.size + partial,
            stored_bytes(analysis) + partial,
            ceil(work.registers),
            self._shared_bytes(plan),
            rounds * work.wavefronts + 2 * outputs,
            rounds * work.matrix_cycles,
            rounds * (2 if plan.stages == 1 else 1),
        )
        return [first, *combining_launch(analysis, plan.parts)]

    def apply(self, stage: Stage, plan: ProductPlan, replay: Replay) -> None:
        s, analysis = replay.schedule, self._analysis
        terms = [stage.op.reduce_axis[n - analysis.rank] for n in self._product.depth]
        reorder(stage, [*stage.op.axis, *terms])
        if plan.parts > 1:
            part, _ = stage.split(fuse(stage, terms), nparts=plan.parts)
            stage = partial_stage(s, stage, part, len(analysis.fusable(range(analysis.rank))))
        shift = len(stage.op.axis) - analysis.rank
        groups = [[stage.op.axis[n + shift] for n in side] for side in self._product.sides]
        batch = [x for x in stage.op.axis if x not in {*groups[0], *groups[1]}]
        reorder(stage, [*batch, *groups[0], *groups[1]])
        tiled = [
            whole_tiles(stage, fuse(stage, group), side.size, min(side.length, 16))
            for group, side in zip(groups, plan.sides, strict=True)
        ]
        reduced = fuse(stage, [loop for loop in stage.loops if loop.reduces])
        depth_block, step = whole_tiles(stage, reduced, plan.depth, self._grain)

        copies = []
        for operand in self._product.operands:
            (block, inside), indexed = tiled[operand.side], analysis.indexed_by(operand.access)
            axes = enumerate(stage.op.axis, -shift)  # the axis over the parts has the number -1
            used = [x for n, x in axes if x in set(batch) and (n < 0 or n in indexed)]
            layout = [inside, step] if self._is_by_lines(operand) else [step, inside]
            tensor = replay.tensor(operand.access.tensor)
            copies.append(shared_copy(s, stage, tensor, [*used, block, depth_block, *layout]))

        (down, rows), (across, columns) = tiled
        workers, inner = self._divide(stage, plan, [rows, columns], step)
        # Neighbouring blocks share the larger operand, since the cache can merge their requests.
        fast = int(plan.sides[0].size >= plan.sides[1].size)
        blocks = [down, across][:: 2 * fast - 1]
        stage.reorder(*batch, *blocks, *workers, depth_block, *inner)
        bind_blocks(
            stage, batch, blocks[0], blocks[1], max(_STRIP_ELEMENTS // plan.sides[fast].size, 1)
        )
        for loop, (thread, _) in zip(workers, self._threads(plan), strict=False):
            stage.bind(loop, thread)
        for operand, copy in zip(self._product.operands, copies, strict=True):
            copy.compute_at(stage, depth_block)
            self._schedule_copy(copy, operand, plan)
            if plan.stages > 1 and self._is_copied(operand, plan):
                copy.pipeline(plan.stages)
            elif plan.stages > 1:
                copy.double_buffer()

    def _fitted(self, sides: Sequence[Side], depth: int, stages: int, parts: int) -> ProductPlan:
        """Returns the plan with no more depth or stages than it needs, or has room for."""
        grain, length = self._grain, ceil(self._product.shape[2] / parts)
        plan = ProductPlan(tuple(sides), min(depth, ceil(length / grain) * grain), stages, parts)
        is_copied = any(self._is_copied(x, plan) for x in self._product.operands)
        rounds = ceil(length / plan.depth)
        plan = plan._replace(
            stages=1 if rounds == 1 else min(stages, rounds + 2 if is_copied else 2)
        )
        while self._shared_bytes(plan) > self._gpu.shared_bytes:
            if plan.stages > 2:
                plan = plan._replace(stages=plan.stages - 1)
            else:
                plan = plan._replace(depth=ceil(plan.depth / 2 / grain) * grain)
        return plan

    def _fetching(self, operand: Operand, plan: ProductPlan, threads: int) -> Work:
        """Returns a thread's work to fetch one tile of an operand."""
        lanes, size = self._lanes(operand, plan), self._bytes(operand, plan)
        loads = ceil(plan.sides[operand.side].size * plan.depth / threads / lanes)
        is_alike = operand.along_depth == self._is_by_lines(operand)
        stores = 0 if self._is_copied(operand, plan) else 1 if is_alike else lanes
        registers = 1 + ceil(size / 4) * bool(stores)
        wavefronts = max(size // 4, 2) * (1 + (size < 4)) + max(stores, size // 4)
        return Work(loads * (operand.work + stores), loads * wavefronts, 0, loads * registers)

    def _lanes(self, operand: Operand, plan: ProductPlan) -> int:
        size = plan.sides[operand.side].size
        contiguous = plan.depth if operand.along_depth else size
        return copy_lanes(operand.lanes, contiguous, size * plan.depth, self._threads(plan))

    def _bytes(self, operand: Operand, plan: ProductPlan) -> int:
        """Returns the bytes in each load of an operand's copy."""
        return self._lanes(operand, plan) * operand.access.tensor.type.bytes

    def _is_copied(self, operand: Operand, plan: ProductPlan) -> bool:
        """Whether an operand's tile can come by asynchronous copies, and not through registers."""
        is_alike = operand.along_depth == self._is_by_lines(operand)
        is_alike |= self._lanes(operand, plan) == 1
        is_wide = self._bytes(operand, plan) >= 4
        return self._gpu.has_async_copies and operand.is_stored and is_alike and is_wide

    def _rounds_ahead(self, plan: ProductPlan) -> int:
        return plan.stages - 1

    def _tile_bytes(self, plan: ProductPlan) -> int:
        sizes = ((x.side, x.access.tensor.type.bytes) for x in self._product.operands)
        return sum(plan.sides[side].size * size for side, size in sizes) * plan.depth

    @abstractmethod
    def _shared_bytes(self, plan: ProductPlan) -> int: ...

    @abstractmethod
    def _threads(self, plan: ProductPlan) -> Threads: ...

    @abstractmethod
    def _is_by_lines(self, operand: Operand) -> bool:
        """Whether an operand's tile has its depth as the last dimension."""

    @abstractmethod
    def _work(self, plan: ProductPlan, outputs: int) -> Work:
        """Returns a thread's work on one tile of the operands, if it has so many `outputs`."""

    @abstractmethod
    def _divide(
        self, stage: Stage, plan: ProductPlan, tile: Sequence[Axis], step: Axis
    ) -> tuple[Sequence[Axis], Sequence[Axis]]:
        """Splits a block's tile. Returns the loops over workers, and the loops of one worker."""

    @abstractmethod
    def _schedule_copy(self, copy: Stage, operand: Operand, plan: ProductPlan) -> None: ...
