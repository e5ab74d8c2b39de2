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
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import accumulate, pairwise
from math import log1p

from loopwright.autotune.analysis.machine import LINE_BYTES, PAGE_BYTES, WAYS
from loopwright.autotune.analysis.sketch import Cost, Costs, Knobs, Options, Replay, chosen
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.cpu import tiling
from loopwright.autotune.cpu.descent import Descent, optima
from loopwright.autotune.cpu.loops import LoopNest
from loopwright.autotune.cpu.nests import Nest, NestModel, bytes_touched
from loopwright.autotune.cpu.regions import Regions, computed_at_once, results
from loopwright.autotune.cpu.tiling import LoopPlan, Placement
from loopwright.ir import Tensor
from loopwright.schedule.lowering.placement import attached_regions

_LARGEST_PREFETCH = 8 << 10  # bytes of one tensor, for the next block
_CLOSE = 1.35  # the estimate, over the best, up to which the learned model may prefer a point
_CHARGE = 0.04  # the share of the run time for which much code may grow by a factor of e
_LITTLE_CODE = 450  # instructions, which take about 0.15 s to compile


class FusionGroup:
    """The CPU's `StageGroup`. Methods name a stage by its position `n` in `stages`.

    Each reader comes before its producers. Tensors from outside start in the cache level `home`.
    """

    def __init__(self, stages: Sequence[StageAnalysis], home: int) -> None:
        self.stages, self._home, self._program = stages, home, stages[0].program
        self._regions = Regions(stages)
        slides = {"slides": (False, True)} if self._regions.can_slide else {}
        self._knobs: list[Knobs] = [
            {"attached": (False, True) if n else (False,), **tiling.knobs(stage), **slides}
            for n, stage in enumerate(stages)
        ]
        self.knob_sizes = [len(values) for knobs in self._knobs for values in knobs.values()]
        self._spans = [slice(*x) for x in pairwise(accumulate(map(len, self._knobs), initial=0))]
        self._plan, self._nest = cache(self._plan_of), cache(self._nest_of)
        self._lowered: list[object] = []  # the blockings whose regions have been checked
        self._model, self._costs = NestModel(self._program, home), dict[Nest, Costs]()

    @property
    def knob_values(self) -> list[Sequence[object]]:
        return [values for knobs in self._knobs for values in knobs.values()]

    @property
    def ranking(self) -> list[Options]:
        return self._descended[0]

    @property
    def passed(self) -> list[Options]:
        """The points that the descent estimated and that came close, the best first."""
        visited = self._descended[1]
        limit = _CLOSE * min(visited.values())
        return sorted((x for x in visited if visited[x] <= limit), key=visited.__getitem__)

    @cached_property
    def _descended(self) -> tuple[list[Options], dict[Options, float]]:
        while True:
            found = optima(descent := Descent(self._knobs, self.objective, self.plan))
            if not self.is_corrected_by_lowering(found[0]):
                return found, descent.visited

    def objective(self, options: Options) -> float:
        costs = self.estimate(options)[1]
        return charged(sum([cost.cycles for cost in costs]), costs)

    def plan(self, options: Options, n: int) -> LoopPlan:
        nests, stage = self.estimate(options)[0], self.stages[n]
        return next(plan for nest in nests for plan in nest if plan.analysis is stage)

    def estimate(self, options: Options) -> tuple[tuple[Nest, ...], Costs]:
        members: dict[int, list[int]] = defaultdict(list)  # of each root's nest
        roots: list[int] = []
        for n, span in enumerate(self._spans):
            around = {roots[reader] for reader in self._regions.readers[n]}
            can_attach = len(around) == 1 and not self.stages[min(around)].scan
            roots.append(around.pop() if can_attach and options[span.start] else n)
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

    def is_corrected_by_lowering(self, options: Options) -> bool:
        """Lowers the group, and tells the estimate of any region that is larger than it thought.

        That is the safety net against computing a whole stage again for each block.
        """
        nests = [nest for nest in self.estimate(options)[0] if len(nest) > 1]
        layout = [(x[0].axes, x[0].step, x[0].slides, *(y.analysis for y in x)) for x in nests]
        if not nests or layout in self._lowered:
            return False
        self._lowered.append(layout)
        self.apply(options, replay := Replay(self._program.schedule))
        roots = [replay.stage(results(nest[0].analysis)[0]) for nest in nests]
        real = attached_regions(replay.schedule, roots)
        corrections = []
        for nest in nests:
            members = [self.stages.index(plan.analysis) for plan in nest]
            shapes = self._regions.shapes(members, nest[0].step)
            for n, shape in zip(members[1:], shapes[1:], strict=True):
                region = real.get(replay.stages[self.stages[n].stage], ())
                corrections.append(self._regions.correct(n, shape, region))
        if any(corrections):
            self._nest.cache_clear()
        return any(corrections)

    def _streamed(self, nest: Nest) -> list[Tensor]:
        """Returns the outside tensors worth prefetching: each block touches a small part of them.

        One that is gathered or resampled is left out, since a prefetch might cover all of it.
        """
        blocks = [nest[0].block, *(plan.placement.shape for plan in nest[1:])]
        touched, size = bytes_touched(nest, blocks), self._program.sizes.bytes
        gathered = {
            x.tensor
            for stage in self.stages
            for x in stage.accesses
            if x.is_gathered or x.irregular
        }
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
        shapes = self._regions.shapes(members, root.block)
        steps = self._regions.shapes(members, root.step) if root.slides else shapes
        nest = [root]
        for n, own, shape, step in list(zip(members, options, shapes, steps, strict=True))[1:]:
            sliding = frozenset(d for d, size in enumerate(step) if size < shape[d])
            nest.append(self._plan(n, own, Placement(shape, True, local, sliding)))
        if (key := tuple(nest)) not in self._costs:  # many options give the same plans
            costs = self._model.costs(nest, steps, self._regions.shares(members, shapes))
            has_choice, is_last = len(self.stages) > 1, members[0] == 0
            penalty = self._model.memory_penalty(nest, steps, is_last) if has_choice else 1
            self._costs[key] = [Cost(x.cycles * penalty, *x[1:]) for x in costs]
        return key, self._costs[key]

    def _plan_of(self, n: int, options: Options, placement: Placement) -> LoopPlan:
        return tiling.plan(self.stages[n], chosen(self._knobs[n], options), placement)


def charged(cycles: float, costs: Costs) -> float:
    """Adds to the cycles of some stages a charge for the time that their code takes to compile."""
    return cycles * (1 + _CHARGE * log1p(sum([x.instructions for x in costs]) / _LITTLE_CODE))


def _aliased(nest: Nest) -> Iterator[LoopPlan]:
    """Yields the attached stages whose rows are whole pages apart, and so compete for cache sets.

    There are none if a loop runs over several rows as one, since padding would break that.
    """
    dimensions = (x for plan in nest for x in (*plan.axes[:2], plan.analysis.depth))
    if all(len(dimension) < 2 for dimension in dimensions):
        for plan in (x for x in nest[1:] if x.analysis.rank > 1 and not x.analysis.scan):
            rows, length = plan.placement.shape[: plan.analysis.rank][-2:]
            if rows > WAYS and length * plan.analysis.tensors[0].type.bytes % PAGE_BYTES == 0:
                yield plan
