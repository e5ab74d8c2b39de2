"""The rules for a product. A block stages tiles of the operands in shared memory, and then either

- each thread keeps a tile of outputs in registers, in runs of up to four, a whole row of threads
  apart, so that a warp's wide loads from shared memory meet in no bank; or
- each warp keeps a tile of fragments, which the tensor cores update.

Tiles are packed, and so filled up with zeros: no shape puts a test into the loop that multiplies.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import ceil, gcd, prod
from typing import Any, NamedTuple

from loopwright.autotune.analysis.order import arrange, joined
from loopwright.autotune.gpu.elementwise import combining, partial_stage
from loopwright.autotune.gpu.estimate import Demand
from loopwright.autotune.gpu.operands import Operand, Product
from loopwright.autotune.gpu.rule import BLOCKS, WIDEST, Own, X, Y, Z, joinable, share, stored_bytes
from loopwright.ir.expr import Axis, as_int
from loopwright.ir.tensor import Tensor
from loopwright.schedule import Stage
from loopwright.schedule.primitives.intrinsics import Intrinsic
from loopwright.schedule.primitives.schedule import schedule_of
from loopwright.schedule.primitives.threads import ThreadAxis
from loopwright.target.gpus import WARP, Gpu

_FRAGMENT = 16
_SHARED_LOAD, _FRAGMENT_STEP = 4, 16  # what each costs, in multiply-adds


class Side(NamedTuple):
    """A block's tile along the rows or the columns: `runs` times `workers` runs of `length`."""

    runs: int
    workers: int  # threads, or warps
    length: int

    @property
    def size(self) -> int:
        return prod(self)


class Tiling(NamedTuple):
    rows: Side
    columns: Side
    depth: int
    is_doubled: bool
    parts: int


class Products:
    def __init__(self, product: Product, gpu: Gpu, intrinsic: Intrinsic | None) -> None:
        self._product, self._gpu, self._intrinsic = product, gpu, intrinsic
        self._analysis, depth = product.analysis, product.shape[2]
        tiles = (4, 2, 1) if intrinsic else (8, 4, 2, 1)
        workers = (
            ((2, 2), (4, 2), (2, 4), (1, 4), (4, 1), (1, 1))
            if intrinsic
            else ((16, 16), (8, 16), (16, 8), (8, 8), (4, 32))
        )
        is_fixed = self._analysis.symbolic.isdisjoint(product.depth)
        self.knobs: Mapping[str, Sequence[Any]] = {
            "rows": tiles,
            "columns": tiles,
            "workers": workers,
            "depth": (32, 16, 64) if intrinsic else (8, 16, 32),
            "doubled": (True, False),
            "parts": (1, *(n for n in (2, 4, 8, 16, 32, 64) if is_fixed and depth % (16 * n) == 0)),
        }

    def plan(self, choice: Mapping[str, Any]) -> Tiling:
        *lengths, depth = self._product.shape
        sides = []
        for length, each, workers in zip(
            lengths, (choice["rows"], choice["columns"]), choice["workers"], strict=True
        ):
            run = _FRAGMENT if self._intrinsic else min(each, 4, length)
            workers = min(workers, ceil(length / run))
            runs = each if self._intrinsic else ceil(each / 4)
            sides.append(Side(min(runs, ceil(length / run / workers)), workers, run))
        step, grain = choice["depth"], _FRAGMENT if self._intrinsic else 1
        step = min(step, ceil(depth / choice["parts"] / grain) * grain)
        plan = Tiling(
            sides[0],
            sides[1],
            step,
            choice["doubled"] and step * choice["parts"] < depth,
            choice["parts"],
        )
        while self._shared_bytes(plan) > self._gpu.shared_bytes * 0.8:
            plan = plan._replace(depth=ceil(plan.depth / 2 / grain) * grain)
        return plan

    def demands(self, plan: Tiling) -> list[Demand]:
        analysis, (height, width, depth) = self._analysis, self._product.shape
        rows, columns = sides = plan.rows, plan.columns
        batch = analysis.length(tuple(range(analysis.rank))) // (height * width) * plan.parts
        blocks = batch * ceil(height / rows.size) * ceil(width / columns.size)
        threads, turns = (
            prod(n for _, n in self._threads(plan)),
            ceil(depth / plan.parts / plan.depth),
        )
        tiles = [(x, sides[x.side].size * plan.depth) for x in self._product.operands]
        fetching = sum(ceil(n / threads) * (2 + 8 / self._lanes(x, plan)) for x, n in tiles)
        fetched = sum(n * x.access.tensor.type.bytes for x, n in tiles)
        outputs = rows.size * columns.size // threads
        if self._intrinsic:
            steps = rows.runs * columns.runs + rows.runs + columns.runs
            step, operands = steps * _FRAGMENT_STEP / _FRAGMENT, 4 * (rows.runs + columns.runs)
        else:
            step = outputs * sum(analysis.step_work.values()) + _SHARED_LOAD * (
                rows.runs + columns.runs
            )
            operands = 2 * (rows.runs * rows.length + columns.runs * columns.length)
        finishing = outputs * (sum(analysis.final_work.values()) + 3) + 40
        words = ceil(analysis.element_bytes / 4)
        first = Demand(
            blocks,
            threads,
            turns * (plan.depth * step + fetching + (15 if plan.is_doubled else 30)) + finishing,
            1 + turns * (0.3 if plan.is_doubled else 1),
            blocks * turns * fetched + analysis.output.size,
            stored_bytes(analysis),
            (outputs * analysis.totals + operands) * words + ceil(fetched / threads / 4) * 2 + 24,
            self._shared_bytes(plan),
        )
        return [first, *combining(analysis, plan.parts)]

    def apply(self, stage: Stage, plan: Tiling, own: Own) -> None:
        analysis = self._analysis
        if plan.parts > 1:
            part, _ = stage.split(joined(stage, stage.op.reduce_axis), nparts=plan.parts)
            stage = partial_stage(stage, part, len(joinable(analysis, range(analysis.rank))))
        shift = len(stage.op.axis) - analysis.rank
        groups = [[stage.op.axis[n + shift] for n in side] for side in self._product.sides]
        batch = [x for x in stage.op.axis if x not in {*groups[0], *groups[1]}]
        arrange(stage, [*batch, *groups[0], *groups[1]])
        sides = plan.rows, plan.columns
        tiled = [
            _whole_tiles(stage, joined(stage, x), side)
            for x, side in zip(groups, sides, strict=True)
        ]
        steps = (plan.depth // _FRAGMENT, _FRAGMENT) if self._intrinsic else (plan.depth,)
        turn, step = _whole_tiles(stage, joined(stage, stage.op.reduce_axis), steps)

        copies = []
        for operand in self._product.operands:
            (block, inside), variables = tiled[operand.side], operand.access.loads[0].variables
            used = [
                x
                for n, x in enumerate(stage.op.axis)
                if x in set(batch) and (n < shift or analysis.axes[n - shift] in variables)
            ]
            layout = [inside, step] if self._intrinsic and operand.runs_deep else [step, inside]
            copies.append(_packed(stage, own(operand.access.tensor), [*used, block, turn, *layout]))

        blocks = [*batch, *(block for block, _ in tiled)]
        runs, workers, elements = zip(
            *(_split(stage, x, side) for (_, x), side in zip(tiled, sides, strict=True)),
            strict=True,
        )
        step, *innermost = stage.split(step, _FRAGMENT) if self._intrinsic else (step,)
        stage.reorder(*blocks, *workers, turn, step, *runs, *elements, *innermost)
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
            copy.compute_at(stage, turn)
            self._fetch(copy, operand, plan)

    def _fetch(self, copy: Stage, operand: Operand, plan: Tiling) -> None:
        """Padding keeps apart in the banks the lines that a warp touches at once."""
        copy.set_scope("shared")
        slow, fast = copy.op.axis[-2:]
        is_turned, vector = (
            operand.runs_deep and not self._intrinsic,
            WIDEST // copy.tensors[0].type.bytes,
        )
        if is_turned or self._intrinsic:
            copy.storage_align(slow, 2 * vector, vector)
        if is_turned:  # a sector of each row at a time, which the padding spreads over all banks
            sectors = copy.split(slow, 2 * vector) if plan.depth % (2 * vector) == 0 else (slow,)
            copy.reorder(*sectors[:-1], fast, sectors[-1])
        rest, *_ = share(
            copy,
            copy.fuse(*copy.loops[len(copy.op.axis) - 2 :]),
            self._threads(plan),
            self._lanes(operand, plan),
        )
        copy.unroll(rest)
        if plan.is_doubled:
            copy.double_buffer()

    def _threads(self, plan: Tiling) -> list[tuple[ThreadAxis, int]]:
        counts = plan.rows.workers, plan.columns.workers
        return (
            [(Z, counts[0]), (Y, counts[1]), (X, WARP)]
            if self._intrinsic
            else [(Y, counts[0]), (X, counts[1])]
        )

    def _lanes(self, operand: Operand, plan: Tiling) -> int:
        """No wider than leaves every thread something to fetch."""
        size = (plan.rows, plan.columns)[operand.side].size
        each = max(size * plan.depth // prod(n for _, n in self._threads(plan)), 1)
        return gcd(
            operand.lanes, plan.depth if operand.runs_deep else size, 1 << each.bit_length() - 1
        )

    def _shared_bytes(self, plan: Tiling) -> int:
        sides = plan.rows, plan.columns
        sizes = (
            sides[x.side].size * plan.depth * x.access.tensor.type.bytes
            for x in self._product.operands
        )
        return sum(sizes) * (1 + plan.is_doubled) * 9 // 8


def _packed(stage: Stage, tensor: Tensor, axes: Sequence[Axis]) -> Stage:
    """`pack` would look inside an inlined operand that reads `tensor` too, so that steps aside."""
    s = schedule_of(stage)
    views = [
        x
        for x in stage.producers()
        if x.is_inlined and x is not s[tensor] and s[tensor] in x.upstream()
    ]
    for view in views:
        view.compute_root()
    packed = s.pack(tensor, stage.tensors[0], axes)
    for view in views:
        view.compute_inline()
    return s[packed]


def _whole_tiles(stage: Stage, loop: Axis, factors: Sequence[int]) -> tuple[Axis, Axis]:
    """Splits off the product of `factors`, even from a shorter loop, where `split` would not."""
    if (as_int(loop.extent) or prod(factors)) >= prod(factors):
        return stage.split(loop, prod(factors))
    parts: list[Axis] = []
    for factor in reversed(factors):
        loop, inner = stage.split(loop, factor)
        parts.insert(0, inner)
    return loop, stage.fuse(*parts)


def _split(stage: Stage, loop: Axis, side: Side) -> tuple[Axis, Axis, Axis]:
    rest, element = stage.split(loop, side.length)
    return (*stage.split(rest, side.workers), element)
