"""Estimates a *nest*: a root stage, and the stages that are attached inside its blocks.

`estimate` gives the cost of each stage alone. This adds what they share: threads, caches and masks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, partial
from math import ceil, log2, prod

from loopwright.autotune.analysis.sketch import Cost
from loopwright.autotune.analysis.stage import ProgramAnalysis
from loopwright.autotune.cpu.estimate import StageCost, estimate
from loopwright.autotune.cpu.features import Surroundings, features
from loopwright.autotune.cpu.regions import Shape, over_time
from loopwright.autotune.cpu.register_tile import RegisterTile
from loopwright.autotune.cpu.tiling import LoopPlan
from loopwright.autotune.cpu.traffic import MEMORY
from loopwright.ir import Tensor

_TEMPORARY_BYTES = 20 << 20  # for each thread, past which memory counts against a schedule

Nest = Sequence[LoopPlan]
"""The plan of a root, and then those of the stages that are attached to it."""


class NestModel:
    """Estimates the nests of one program. Tensors from outside start in the cache level `home`."""

    def __init__(self, program: ProgramAnalysis, home: int) -> None:
        self._program, self._home, self._cost = program, home, cache(self._cost_of)
        self._tiles: dict[object, RegisterTile] = {}
        stages = program.stages.values()
        # A transpose suffers far more, as it walks down their columns.
        self._spilling = program.machine.costs.spill_drag * (
            1 + 5 * any(x.is_transpose for x in stages)
        )
        self._spilling *= not any(x.has_reuse for x in stages)

    def costs(self, nest: Nest, steps: Sequence[Shape], shares: Sequence[float]) -> Iterator[Cost]:
        """Yields each stage's cost, producers first.

        `steps` is what each stage holds at a time, and `shares` the part of it that masks leave.
        """
        root, machine, touched = nest[0], self._program.machine, bytes_touched(nest, steps)
        last, placement, block = root.analysis, root.placement, root.block
        costs = machine.costs
        batches = prod(ceil(placement.shape[n] / block[n]) for n in root.batch)
        tasks = root.columns.blocks * root.rows.blocks * batches
        threads = machine.threads if root.is_parallel else 1
        # The busiest thread has whole blocks, and some of them may be fuller than the average.
        share = prod(min(x.block / placement.length(dimension), 1) for dimension, x in root.sides)
        share *= prod(block[n] / placement.shape[n] for n in root.batch)
        fullness = min(share * ceil(tasks / threads), 1)
        if last.symbolic and tasks > (fixed := _fixed_blocks(root)) and fixed % threads:
            fullness = min(max(fullness, 1 / threads + costs.uneven * share), 1)
        if any(plan.analysis.mask for plan in nest):  # and under a mask they are far from equal
            fullness = min(max(fullness, 1 / threads + 0.7 / tasks), 1)

        level = machine.level(held := sum(touched.values()))
        # A small block's memory traffic overlaps with the arithmetic of its other stages.
        streamed = sum(size for tensor, size in touched.items() if tensor not in placement.local)
        overlap = min(costs.in_flight / (streamed + 1), 1) * (len(nest) > 1 and not root.slides)
        hidden = min(costs.hidden_by_hints if root.prefetch_block else costs.hidden, 1) * overlap
        kept = last.tensors if last.is_update else ()  # a step reads all of the one before
        warm = set(placement.local).difference(kept)
        for plan, seen in zip(reversed(nest), reversed(shares), strict=True):
            stage, is_attached = plan.analysis, plan is not root
            if is_attached:  # every block reads these whole, so they stay in the cache
                warm.update(x.tensor for x in stage.accesses if touched[x.tensor] >= x.size)
            tensors = [x.tensor for x in stage.accesses]
            homes = tuple(level if x in warm else self._home_of(x) for x in tensors)
            warm.update(tensors)
            times = stage.extents[0] if stage.scan else 1
            if times > 1 and is_attached:  # its steps are one more loop, and share cache lines
                inner = plan.batch_block if plan.batch else times
                steps_too = plan.placement._replace(shape=over_time(stage, plan.placement.shape))
                plan = plan._replace(placement=steps_too, batch=(0, *plan.batch), batch_block=inner)
                times = 1
            each = self._cost(plan, homes)
            serial = (each.cycles - hidden * each.stalled) * (tasks if is_attached else 1)
            serial += 0 if is_attached else tasks * self._restarts(nest) * costs.restart
            if stage.mask:
                seen = _density(plan)
            cycles = seen * serial * max(fullness, 1 / threads) * times
            cycles += each.packing / threads + costs.launch * (each.packing > 0 and threads > 1)
            cycles += (
                costs.launch * plan.is_parallel * (1 if times == 1 or _starts_once(plan) else times)
            )
            around = Surroundings(root, len(nest), tasks, fullness, held, homes, cycles)
            yield Cost(cycles, partial(features, plan, each, around), each.instructions)

    def _cost_of(self, plan: LoopPlan, homes: Sequence[int]) -> StageCost:
        if (key := RegisterTile.key(plan)) not in self._tiles:
            self._tiles[key] = RegisterTile(plan)
        return estimate(plan, self._tiles[key], homes)

    def memory_penalty(self, nest: Nest, shapes: Sequence[Shape], is_last: bool) -> float:
        """Returns a factor on the cost of a nest that keeps large temporaries.

        It makes attention over many tokens take fewer rows at a time, at little cost in time. With
        no reuse to gain, it starts at the level 2 cache, as the next is shared and often crowded.
        """
        threads, size = self._program.machine.threads, self._program.sizes.bytes
        own = [
            prod(shape[: plan.analysis.rank]) * sum(x.type.bytes for x in plan.analysis.tensors)
            for plan, shape in zip(nest[1:], shapes[1:], strict=True)
        ]
        constants = self._program.constants
        copies = (x.tensor for plan in nest for x, how in plan.packing if how == "whole")
        total = threads * sum(own) + sum(size(x) for x in copies if x not in constants)
        total += 0 if is_last else sum(map(size, nest[0].analysis.tensors))
        penalty = 1 + log2(max(total / (_TEMPORARY_BYTES * max(threads, 2)), 1))
        spilled = total / threads / self._program.machine.capacities[1]
        return penalty + self._spilling * log2(max(spilled, 1))

    def _restarts(self, nest: Nest) -> float:
        """Counts the runs of memory that a fused block streams, if it has only parts of rows."""
        root = nest[0]
        if len(nest) == 1 or root.columns.blocks == 1 or self._home < MEMORY - 1:
            return 0
        boxes = [root.block, *(plan.placement.shape for plan in nest[1:])]
        runs = {
            x.tensor: x.box(box).runs
            for plan, box in zip(nest, boxes, strict=True)
            for x in plan.analysis.accesses
            if x.tensor not in root.placement.local and not plan.analysis.has_reuse
        }
        return sum(runs.values())

    def _home_of(self, tensor: Tensor) -> int:
        """Returns a tensor's cache level. Weights are in memory, as other layers evict them."""
        return MEMORY if tensor in self._program.constants else self._home


def _starts_once(plan: LoopPlan) -> bool:
    """Whether each thread runs all the steps of a scan: the blocks cut one independent axis."""
    cut = [n for n in range(plan.analysis.rank) if plan.block[n] < plan.placement.shape[n]]
    is_fused = any(len(dimension) > 1 and tiling.blocks > 1 for dimension, tiling in plan.sides)
    return len(cut) == 1 and cut[0] in plan.analysis.independent and not is_fused


def _density(plan: LoopPlan) -> float:
    """Returns the share of a stage's register tiles and steps that its masks leave."""
    tile = plan.counts((plan.columns.size, plan.rows.size, plan.depth.size, 1))
    return plan.analysis.mask.density(tile)


def bytes_touched(nest: Nest, shapes: Sequence[Shape]) -> dict[Tensor, float]:
    """Returns the bytes of each tensor that the stages of a nest touch to compute `shapes`."""
    boxes = [shapes[0], *map(over_time, (plan.analysis for plan in nest[1:]), shapes[1:])]
    pairs = zip(nest, boxes, strict=True)
    return {x.tensor: x.box(box).bytes for plan, box in pairs for x in plan.analysis.accesses}


def _fixed_blocks(root: LoopPlan) -> int:
    """Counts the blocks along the axes whose extents are the same in every call."""
    shape, block = root.placement.shape, root.block
    counts = [(axes, tiling.blocks) for axes, tiling in root.sides]
    counts += (((n,), ceil(shape[n] / block[n])) for n in root.batch)
    return prod(count for axes, count in counts if root.analysis.symbolic.isdisjoint(axes))
