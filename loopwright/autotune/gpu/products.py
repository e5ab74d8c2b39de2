"""The rule for a product. A block copies tiles of the operands to shared memory, and then either

- each thread accumulates a tile of outputs in registers, as runs of up to four elements that are a
  whole row of threads apart, so that a warp's vector loads have no bank conflicts; or
- each warp accumulates a tile of fragments on the tensor cores.

The copies are padded with zeros, so the inner loop has no bounds checks, whatever the shape.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import ceil, gcd, prod
from typing import Any, NamedTuple

from loopwright.autotune.analysis.loops import fuse, reorder, split
from loopwright.autotune.analysis.sketch import Knobs, Replay
from loopwright.autotune.gpu.elementwise import combining_launch, partial_stage
from loopwright.autotune.gpu.estimate import Launch, stored_bytes
from loopwright.autotune.gpu.operands import Operand, Product
from loopwright.autotune.gpu.rule import BLOCKS, VECTOR_BYTES, X, Y, Z, split_and_bind
from loopwright.ir.expr import Axis, as_int
from loopwright.ir.tensor import Tensor
from loopwright.schedule import Schedule, Stage
from loopwright.schedule.intrinsics.intrinsic import Intrinsic
from loopwright.schedule.primitives.threads import ThreadAxis
from loopwright.target.gpus import WARP, Gpu

_FRAGMENT = 16
_SHARED_LOAD, _FRAGMENT_STEP = 4, 16  # what each costs, in multiply-adds
_WARP_GRIDS = ((2, 2), (4, 2), (2, 4), (1, 4), (4, 1), (1, 1))
_THREAD_GRIDS = ((16, 16), (8, 16), (16, 8), (8, 8), (4, 32))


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
    depth: int  # the steps of the reduction that are in shared memory at a time
    is_double_buffered: bool
    parts: int  # blocks that share a reduction, as in split-K


class ProductRule:
    def __init__(self, product: Product, gpu: Gpu, intrinsic: Intrinsic | None) -> None:
        self._product, self._gpu, self._intrinsic = product, gpu, intrinsic
        self._analysis, depth = product.analysis, product.shape[2]
        tiles = (4, 2, 1) if intrinsic else (8, 4, 2, 1)
        is_fixed = self._analysis.symbolic.isdisjoint(product.depth)
        self.knobs: Knobs = {
            "rows": tiles,
            "columns": tiles,
            "workers": _WARP_GRIDS if intrinsic else _THREAD_GRIDS,
            "depth": (32, 16, 64) if intrinsic else (8, 16, 32),
            "double_buffer": (True, False),
            "parts": (1, *(n for n in (2, 4, 8, 16, 32, 64) if is_fixed and depth % (16 * n) == 0)),
        }

    def plan(self, choice: Mapping[str, Any]) -> ProductPlan:
        *lengths, depth = self._product.shape
        sides, parts, tile = [], choice["parts"], (choice["rows"], choice["columns"])
        for length, each, workers in zip(lengths, tile, choice["workers"], strict=True):
            run = _FRAGMENT if self._intrinsic else min(each, 4, length)
            workers = min(workers, ceil(length / run))
            runs = each if self._intrinsic else ceil(each / 4)
            sides.append(Side(min(runs, ceil(length / run / workers)), workers, run))
        step, grain = choice["depth"], _FRAGMENT if self._intrinsic else 1
        step = min(step, ceil(depth / parts / grain) * grain)
        is_double_buffered = choice["double_buffer"] and step * parts < depth
        plan = ProductPlan(tuple(sides), step, is_double_buffered, parts)
        while self._shared_bytes(plan) > self._gpu.shared_bytes * 0.8:
            plan = plan._replace(depth=ceil(plan.depth / 2 / grain) * grain)
        return plan

    def launches(self, plan: ProductPlan) -> list[Launch]:
        analysis, (height, width, depth) = self._analysis, self._product.shape
        rows, columns = plan.sides
        batch = analysis.elements // (height * width) * plan.parts
        blocks = batch * ceil(height / rows.size) * ceil(width / columns.size)
        threads = prod(n for _, n in self._threads(plan))
        rounds = ceil(depth / plan.parts / plan.depth)
        tiles = [(x, plan.sides[x.side].size * plan.depth) for x in self._product.operands]
        fetching = sum(ceil(n / threads) * (2 + 8 / self._lanes(x, plan)) for x, n in tiles)
        fetched = self._tile_bytes(plan)
        outputs = rows.size * columns.size // threads
        if self._intrinsic:
            steps = rows.runs * columns.runs + rows.runs + columns.runs
            step, operands = steps * _FRAGMENT_STEP / _FRAGMENT, 4 * (rows.runs + columns.runs)
        else:
            step = outputs * analysis.step_cost + _SHARED_LOAD * (rows.runs + columns.runs)
            operands = 2 * (rows.runs * rows.length + columns.runs * columns.length)
        finishing = outputs * (analysis.final_cost + 3) + 40
        words = ceil(analysis.element_bytes / 4)
        barriers, waits = (15, 0.3) if plan.is_double_buffered else (30, 1)
        accumulators = outputs * analysis.accumulators
        first = Launch(
            blocks,
            threads,
            rounds * (plan.depth * step + fetching + barriers) + finishing,
            1 + rounds * waits,
            blocks * rounds * fetched + analysis.output.size,
            stored_bytes(analysis),
            (accumulators + operands) * words + ceil(fetched / threads / 4) * 2 + 24,
            self._shared_bytes(plan),
        )
        return [first, *combining_launch(analysis, plan.parts)]

    def apply(self, stage: Stage, plan: ProductPlan, replay: Replay) -> None:
        s, analysis = replay.schedule, self._analysis
        if plan.parts > 1:
            part, _ = stage.split(fuse(stage, stage.op.reduce_axis), nparts=plan.parts)
            stage = partial_stage(s, stage, part, len(analysis.fusable(range(analysis.rank))))
        shift = len(stage.op.axis) - analysis.rank
        groups = [[stage.op.axis[n + shift] for n in side] for side in self._product.sides]
        batch = [x for x in stage.op.axis if x not in {*groups[0], *groups[1]}]
        reorder(stage, [*batch, *groups[0], *groups[1]])
        tiled = [_whole_tiles(stage, fuse(stage, groups[n]), plan.sides[n]) for n in range(2)]
        steps = (plan.depth // _FRAGMENT, _FRAGMENT) if self._intrinsic else (plan.depth,)
        depth_block, step = _whole_tiles(stage, fuse(stage, stage.op.reduce_axis), steps)

        copies = []
        for operand in self._product.operands:
            (block, inside), indexed = tiled[operand.side], analysis.indexed_by(operand.access)
            axes = enumerate(stage.op.axis, -shift)  # the axis over the parts has the number -1
            used = [x for n, x in axes if x in set(batch) and (n < 0 or n in indexed)]
            layout = [inside, step] if self._intrinsic and operand.along_depth else [step, inside]
            tensor = replay.tensor(operand.access.tensor)
            copies.append(_packed(s, stage, tensor, [*used, block, depth_block, *layout]))

        blocks = [*batch, *(block for block, _ in tiled)]
        splits = [split(stage, tiled[n][1], plan.sides[n][1:]) for n in range(2)]
        runs, workers, elements = zip(*splits, strict=True)
        step, *innermost = stage.split(step, _FRAGMENT) if self._intrinsic else (step,)
        stage.reorder(*blocks, *workers, depth_block, step, *runs, *elements, *innermost)
        stage.bind(stage.fuse(*blocks), BLOCKS)
        for loop, (thread, _) in zip(workers, self._threads(plan), strict=False):
            stage.bind(loop, thread)
        for loop in (step, *runs):
            stage.unroll(loop)
        if self._intrinsic:
            stage.tensorize(elements[0], self._intrinsic)
        else:
            stage.unroll(elements[0])
            stage.vectorize(elements[1])
        for operand, copy in zip(self._product.operands, copies, strict=True):
            copy.compute_at(stage, depth_block)
            self._schedule_copy(copy, operand, plan)

    def _schedule_copy(self, copy: Stage, operand: Operand, plan: ProductPlan) -> None:
        """Schedules an operand's copy to shared memory, padded to avoid bank conflicts."""
        copy.set_scope("shared")
        slow, fast = copy.op.axis[-2:]
        is_transposed = operand.along_depth and not self._intrinsic
        vector = VECTOR_BYTES // copy.tensors[0].type.bytes
        if is_transposed or self._intrinsic:
            copy.storage_align(slow, 2 * vector, vector)
        if is_transposed:  # read one sector of each row at a time; the padding spreads their banks
            sectors = copy.split(slow, 2 * vector) if plan.depth % (2 * vector) == 0 else (slow,)
            copy.reorder(*sectors[:-1], fast, sectors[-1])
        tile = copy.fuse(*copy.loops[len(copy.op.axis) - 2 :])
        rest, *_ = split_and_bind(copy, tile, self._threads(plan), self._lanes(operand, plan))
        copy.unroll(rest)
        if plan.is_double_buffered:
            copy.double_buffer()

    def _threads(self, plan: ProductPlan) -> list[tuple[ThreadAxis, int]]:
        down, across = (side.workers for side in plan.sides)
        return [(Z, down), (Y, across), (X, WARP)] if self._intrinsic else [(Y, down), (X, across)]

    def _lanes(self, operand: Operand, plan: ProductPlan) -> int:
        """Returns the vector width of a copy, narrow enough to give every thread some work."""
        size = plan.sides[operand.side].size
        each = max(size * plan.depth // prod(n for _, n in self._threads(plan)), 1)
        contiguous = plan.depth if operand.along_depth else size
        return gcd(operand.lanes, contiguous, 1 << each.bit_length() - 1)

    def _tile_bytes(self, plan: ProductPlan) -> int:
        sizes = ((x.side, x.access.tensor.type.bytes) for x in self._product.operands)
        return sum(plan.sides[side].size * size for side, size in sizes) * plan.depth

    def _shared_bytes(self, plan: ProductPlan) -> int:
        return self._tile_bytes(plan) * (1 + plan.is_double_buffered) * 9 // 8  # with padding


def _packed(s: Schedule, stage: Stage, tensor: Tensor, axes: Sequence[Axis]) -> Stage:
    """Packs `tensor` for `stage`, and returns the copy.

    Inlined stages that also read `tensor` are un-inlined meanwhile, or `pack` would rewrite them
    too.
    """
    inlined = (x for x in stage.producers() if x.is_inlined and x is not s[tensor])
    views = [x for x in inlined if s[tensor] in x.upstream()]
    for view in views:
        view.compute_root()
    packed = s.pack(tensor, stage.tensors[0], axes)
    for view in views:
        view.compute_inline()
    return s[packed]


def _whole_tiles(stage: Stage, loop: Axis, factors: Sequence[int]) -> tuple[Axis, Axis]:
    """Splits off a tile of the product of `factors`, even from a loop that is shorter than that."""
    if (as_int(loop.extent) or prod(factors)) >= prod(factors):
        return stage.split(loop, prod(factors))
    loop, *parts = split(stage, loop, factors)
    return loop, stage.fuse(*parts)
