"""Decides which stages run inside the blocks of a later stage, while their results are in cache.

A *fusion group* is a stage and the producers that nothing else reads. Each producer is either a
*root*, with a parallel loop of its own, or is *attached* to the root that all its readers run in.
So softmax, attention or a chain of stencils can become one loop over row blocks or overlapping
tiles. So can a running sum: its whole scan is attached, and runs over the rows of one block.

Where blocks would overlap, the root can *slide*: its producers are then computed row by row as it
goes down a block, and keep only the rows that are still needed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, pairwise
from math import ceil, log2, prod

from loopwright.autotune.analysis.machine import LAUNCH_CYCLES, LINE_BYTES
from loopwright.autotune.analysis.sketch import Costs, Knobs, Options, Replay, chosen
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.cpu import tiling
from loopwright.autotune.cpu.descent import optima
from loopwright.autotune.cpu.estimate import estimate
from loopwright.autotune.cpu.loops import LoopNest
from loopwright.autotune.cpu.regions import Regions, Shape, computed_at_once, results
from loopwright.autotune.cpu.tiling import LoopPlan, Placement
from loopwright.autotune.cpu.traffic import MEMORY, PAGE_BYTES, WAYS
from loopwright.ir import Tensor
from loopwright.schedule.lowering.placement import attached_regions

_IN_FLIGHT = 8 << 10  # bytes that can be on their way from memory while other stages compute
_TEMPORARY_BYTES = 20 << 20  # for each thread, past which memory counts against a schedule
_RESTART_CYCLES = 100  # until the hardware prefetcher follows a new run
_LARGEST_PREFETCH = 8 << 10  # bytes of one tensor, for the next block

Nest = Sequence[LoopPlan]
"""The plan of a root, and then those of the stages that are attached to it."""


class FusionGroup:
    """The CPU's `StageGroup`. Methods name a stage by its position `n` in `stages`.

    Each reader comes before its producers. Tensors from outside start in the cache level `home`.
    """

    def __init__(self, stages: Sequence[StageAnalysis], home: int) -> None:
        self.stages, self._home, self._program = stages, home, stages[0].program
        self._regions = Regions(stages)
        slides = {"slides": (False, True)} if self._regions.overlap else {}
        self._knobs: list[Knobs] = [
            {"attached": (False, True) if n else (False,), **tiling.knobs(stage), **slides}
            for n, stage in enumerate(stages)
        ]
        self.knob_sizes = [len(values) for knobs in self._knobs for values in knobs.values()]
        self._spans = [slice(*x) for x in pairwise(accumulate(map(len, self._knobs), initial=0))]
        self._plan, self._cost = cache(self._plan_of), cache(estimate)
        self._nest = cache(self._nest_of)

    @property
    def ranking(self) -> list[Options]:
        while True:
            found = optima(self._knobs, cache(lambda x: sum(n for n, _ in self.estimate(x)[1])))
            if not self._is_corrected_by_lowering(found[0]):
                return found
            self._nest.cache_clear()

    def estimate(self, options: Options) -> tuple[tuple[Nest, ...], Costs]:
        members: dict[int, list[int]] = defaultdict(list)  # of each root's nest
        roots: list[int] = []
        for n, span in enumerate(self._spans):
            around = {roots[reader] for reader in self._regions.readers[n]}
            roots.append(around.pop() if n and options[span.start] and len(around) == 1 else n)
            members[roots[n]].append(n)
        own = [options[span] for span in self._spans]
        nests = [self._nest(tuple(x), *(own[n] for n in x)) for x in members.values()]
        return tuple(nest for nest, _ in nests), [cost for _, costs in nests for cost in costs]

    def apply(self, options: Options, replay: Replay) -> None:
        nests, _ = self.estimate(options)
        plans = {plan.analysis: (plan, nest[0]) for nest in nests for plan in nest}
        padded = {plan.analysis for nest in nests for plan in _aliased(nest)}
        loops: dict[LoopPlan, LoopNest] = {}
        for plan, root in (plans[stage] for stage in self.stages):
            loops[plan] = LoopNest(replay.stages[plan.analysis.stage], plan)
            if plan is not root:
                attached, host = replay.stage(results(plan.analysis)[0]), loops[root]
                attached.compute_at(host.stage, host.step)
                if root.slides:
                    attached.store_at(host.stage, host.top)
                if plan.analysis in padded:
                    lanes = LINE_BYTES // plan.analysis.tensors[0].type.bytes
                    attached.storage_align(attached.op.axis[-2], 2 * lanes, lanes)
            loops[plan].pack_and_prefetch(replay, root.is_parallel)
        for nest in (x for x in nests if x[0].prefetch_block):
            for tensor in self._streamed(nest):
                loops[nest[0]].stage.prefetch(replay.tensor(tensor), loops[nest[0]].top, 1)

    def _is_corrected_by_lowering(self, options: Options) -> bool:
        """Lowers the group, and tells the estimate of any region that is larger than it thought.

        That is the safety net against computing a whole stage again for each block.
        """
        nests = [nest for nest in self.estimate(options)[0] if len(nest) > 1]
        if not nests:
            return False
        self.apply(options, replay := Replay(self._program.schedule))
        roots = [replay.stage(results(nest[0].analysis)[0]) for nest in nests]
        real = attached_regions(replay.schedule, roots)
        corrections = []
        for nest in nests:
            members = [self.stages.index(plan.analysis) for plan in nest]
            for n, shape in list(
                zip(members, self._regions.shapes(members, nest[0].step), strict=True)
            )[1:]:
                region = real.get(replay.stages[self.stages[n].stage], ())
                corrections.append(self._regions.correct(n, shape, region))
        return any(corrections)

    def _streamed(self, nest: Nest) -> list[Tensor]:
        """Returns the outside tensors worth prefetching: each block touches a small part of them.

        A gathered tensor is left out, because a prefetch would have to cover all of it.
        """
        blocks = [nest[0].block, *(plan.placement.shape for plan in nest[1:])]
        touched, size = _touched(nest, blocks), self._program.sizes.bytes
        gathered = {x.tensor for stage in self.stages for x in stage.accesses if x.is_gathered}
        unsuited = {*nest[0].placement.local, *self._program.constants, *gathered}
        outside = (x for x in touched if x not in unsuited)
        return [x for x in outside if touched[x] <= min(_LARGEST_PREFETCH, size(x) / 8)]

    def _nest_of(self, members: Sequence[int], *options: Options) -> tuple[Nest, Costs]:
        """Plans and estimates the root `members[0]` and the stages that are attached to it."""
        stages = [self.stages[n] for n in members]
        local = frozenset(x for stage in stages[1:] for x in results(stage))
        if any(stage.scan for stage in stages):  # with the tensors that change from step to step
            local = local.union(*(stage.tensors for stage in self._program.points.scans))
        whole = computed_at_once(stages[0], stages[0].extents)
        unsplit = self._regions.unsplittable(members)
        root = self._plan(members[0], options[0], Placement(whole, False, local, unsplit=unsplit))
        if root.slides and (len(stages) == 1 or any(stage.scan for stage in stages)):
            root = root._replace(slides=False)
        shapes, steps = (self._regions.shapes(members, x) for x in (root.block, root.step))
        nest = [root]
        for n, own, shape, step in list(zip(members, options, shapes, steps, strict=True))[1:]:
            sliding = frozenset(d for d, size in enumerate(step) if size < shape[d])
            nest.append(self._plan(n, own, Placement(shape, True, local, sliding)))
        shares = self._shares(members, shapes)
        costs = self._costs(nest, _touched(nest, steps), shares)
        penalty = self._memory_penalty(nest, steps, is_last=members[0] == 0)
        return tuple(nest), [(cycles * penalty, features) for cycles, features in costs]

    def _memory_penalty(self, nest: Nest, shapes: Sequence[Shape], is_last: bool) -> float:
        """Returns a factor on the cost of a nest that keeps large temporaries, if it has a choice.

        It makes attention over many tokens take fewer rows at a time, at little cost in time.
        """
        if len(self.stages) == 1:
            return 1
        threads, size = self._program.machine.threads, self._program.sizes.bytes
        own = [
            prod(shape[: plan.analysis.rank]) * sum(x.type.bytes for x in plan.analysis.tensors)
            for plan, shape in zip(nest[1:], shapes[1:], strict=True)
        ]
        copies = (x.tensor for plan in nest for x, how in plan.packing if how == "whole")
        total = threads * sum(own) + sum(
            size(x) for x in copies if x not in self._program.constants
        )
        total += 0 if is_last else sum(map(size, nest[0].analysis.tensors))
        return 1 + log2(max(total / (_TEMPORARY_BYTES * max(threads, 2)), 1))

    def _shares(self, members: Sequence[int], shapes: Sequence[Shape]) -> list[float]:
        """Returns the part of each stage's region that its readers' masks leave to compute."""
        shares, read = [1.0], {members[0]: 1.0}
        for n, shape in zip(members, shapes, strict=True):
            stage = self.stages[n]
            if n != members[0]:
                shares.append(max(read[reader] for reader in self._regions.readers[n]))
            box = (*shape[: stage.rank], *[stage.lanes] * len(stage.reduce_axes))
            read[n] = stage.mask.density(box) if stage.mask else shares[-1]
        return shares

    def _costs(
        self, nest: Nest, touched: Mapping[Tensor, float], shares: Sequence[float]
    ) -> Iterator[tuple[float, list[float]]]:
        root, machine = nest[0], self._program.machine
        last, placement, block = root.analysis, root.placement, root.block
        batches = prod(ceil(placement.shape[n] / block[n]) for n in root.batch)
        tasks = root.columns.blocks * root.rows.blocks * batches
        threads = machine.threads if root.is_parallel else 1
        # The busiest thread has whole blocks, and some of them may be fuller than the average.
        share = prod(min(x.block / placement.length(dimension), 1) for dimension, x in root.sides)
        share *= prod(block[n] / placement.shape[n] for n in root.batch)
        fullness = min(share * ceil(tasks / threads), 1)
        if any(plan.analysis.mask for plan in nest):  # and under a mask they are far from equal
            fullness = min(max(fullness, 1 / threads + 0.7 / tasks), 1)

        level = machine.level(sum(touched.values()))
        # A small block's memory traffic overlaps with the arithmetic of its other stages.
        streamed = sum(size for tensor, size in touched.items() if tensor not in placement.local)
        overlap = min(_IN_FLIGHT / (streamed + 1), 1) * (len(nest) > 1 and not root.slides)
        hidden = (0.9 if root.prefetch_block else 0.6) * overlap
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
                steps = plan.placement._replace(shape=_over_time(plan, plan.placement.shape))
                plan = plan._replace(placement=steps, batch=(0, *plan.batch), batch_block=inner)
                times = 1
            each = self._cost(plan, homes)
            serial = (each.cycles - hidden * each.stalled) * (tasks if is_attached else 1)
            serial += 0 if is_attached else tasks * self._restarts(nest) * _RESTART_CYCLES
            if stage.mask:
                seen = _density(plan)
            cycles = seen * serial * max(fullness, 1 / threads) * times
            cycles += each.packing / threads + LAUNCH_CYCLES * (each.packing > 0 and threads > 1)
            cycles += LAUNCH_CYCLES * plan.is_parallel * (1 if _starts_once(plan) else times)
            repeats = tasks * prod(plan.placement.shape) / prod(stage.extents) if is_attached else 1
            group = [len(nest), log2(tasks), fullness * threads, log2(sum(touched.values()) + 1)]
            yield cycles, [*each.features, *group, threads, repeats]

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

    def _plan_of(self, n: int, options: Options, placement: Placement) -> LoopPlan:
        return tiling.plan(self.stages[n], chosen(self._knobs[n], options), placement)


def _aliased(nest: Nest) -> Iterator[LoopPlan]:
    """Yields the attached stages whose rows are whole pages apart, and so compete for cache sets.

    There are none if a loop runs over several rows as one, since padding would break that.
    """
    if all(
        len(dimension) < 2 for plan in nest for dimension in (*plan.axes[:2], plan.analysis.depth)
    ):
        for plan in (x for x in nest[1:] if x.analysis.rank > 1 and not x.analysis.scan):
            rows, length = plan.placement.shape[: plan.analysis.rank][-2:]
            if rows > WAYS and length * plan.analysis.tensors[0].type.bytes % PAGE_BYTES == 0:
                yield plan


def _starts_once(plan: LoopPlan) -> bool:
    """Whether each thread runs all the steps of a scan: the blocks cut one independent axis."""
    cut = [n for n in range(plan.analysis.rank) if plan.block[n] < plan.placement.shape[n]]
    is_fused = any(len(dimension) > 1 and tiling.blocks > 1 for dimension, tiling in plan.sides)
    return len(cut) == 1 and cut[0] in plan.analysis.independent and not is_fused


def _density(plan: LoopPlan) -> float:
    """Returns the share of a stage's register tiles and steps that its masks leave."""
    return plan.analysis.mask.density(
        tuple(plan.counts(plan.columns.size, plan.rows.size, plan.depth.size))
    )


def _touched(nest: Nest, shapes: Sequence[Shape]) -> dict[Tensor, float]:
    """Returns the bytes of each tensor that the stages of a nest touch to compute `shapes`."""
    boxes = [shapes[0], *map(_over_time, nest[1:], shapes[1:])]
    pairs = zip(nest, boxes, strict=True)
    return {x.tensor: x.box(box).bytes for plan, box in pairs for x in plan.analysis.accesses}


def _over_time(plan: LoopPlan, shape: Shape) -> Shape:
    """Returns `shape` with all the steps of the plan's scan, if it is in one."""
    return (plan.analysis.extents[0], *shape[1:]) if plan.analysis.scan else shape
