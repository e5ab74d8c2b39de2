"""The schedules that the rules offer for a program on a GPU."""

from __future__ import annotations

import itertools
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from math import log2
from typing import Any, NamedTuple

from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.analysis.order import arrange, joined
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.analysis.work import Sizes
from loopwright.autotune.gpu.elementwise import Sweeps
from loopwright.autotune.gpu.estimate import CYCLES_PER_SECOND, Demand
from loopwright.autotune.gpu.operands import Product
from loopwright.autotune.gpu.products import Products
from loopwright.autotune.gpu.rows import Rows, row_rank
from loopwright.autotune.gpu.rule import BLOCKS, Rule, X, share
from loopwright.autotune.gpu.stages import settle_stages
from loopwright.autotune.gpu.transposes import Transposes
from loopwright.autotune.space import Candidate, Choice, ProgramSpace
from loopwright.ir.tensor import Compute, Scatter, Tensor
from loopwright.ir.visit import loads
from loopwright.schedule import Schedule, Stage, create_schedule
from loopwright.schedule.lowering.attach_points import AttachPoints
from loopwright.schedule.lowering.lower import foldable
from loopwright.schedule.primitives.inline import Inliner
from loopwright.target.gpus import Gpu

_PICKS = 6
_LIKELY_BITS = 22  # of the product of a tensor's symbolic extents
_LONGEST_GROUP = 8  # statistics in one kernel
_SCATTER_THREADS = 128


class _Plan(NamedTuple):
    rule: int
    settings: Any


class _Kernel:
    """A stage and the rules that apply to it. The first knob picks the rule."""

    def __init__(self, stage: Stage, rules: Sequence[Rule], gpu: Gpu) -> None:
        self.stage, self.rules, self._gpu = stage, rules, gpu
        self.knobs = [len(rules), *(len(x) for rule in rules for x in rule.knobs.values())]
        self._starts = list(itertools.accumulate((len(rule.knobs) for rule in rules), initial=1))
        self.costs = cache(self._costs)

    def plan(self, options: Sequence[int]) -> _Plan:
        rule, own = self.rules[options[0]], options[self._starts[options[0]] :]
        choice = {
            name: values[n] for (name, values), n in zip(rule.knobs.items(), own, strict=False)
        }
        return _Plan(options[0], rule.plan(choice))

    def _costs(self, plan: _Plan) -> list[tuple[float, Demand]]:
        return [(x.cycles(self._gpu), x) for x in self.rules[plan.rule].demands(plan.settings)]

    @cached_property
    def ranking(self) -> list[tuple[int, ...]]:
        """The best options. Any two differ in their rule, their registers or their threads."""
        scored = {}
        for n, rule in enumerate(self.rules):
            for own in itertools.product(*(range(len(x)) for x in rule.knobs.values())):
                options = (n, *[0] * (self._starts[n] - 1), *own)
                options += (0,) * (len(self.knobs) - len(options))
                scored[options] = self.costs(self.plan(options))
        best: dict[object, tuple[int, ...]] = {}
        for options in sorted(scored, key=lambda x: sum(cycles for cycles, _ in scored[x])):
            first = scored[options][0][1]
            best.setdefault((options[0], first.registers // 16, first.threads), options)
        return list(best.values())[:_PICKS]


class GpuSpace(ProgramSpace):
    """The first group of a choice says whether row statistics share their reader's kernel."""

    features_version = 2

    @cached_property
    def _likely_sizes(self) -> Sizes:
        """What is sent to a GPU is large, so a size that is not given is taken to fill one."""
        ranks = (sum(bool(n.variables) for n in x.extents) for x in self.program.tensors)
        likely = max(1 << _LIKELY_BITS // max(*ranks, 1), 1024)
        return Sizes(dict.fromkeys(self.program.sizes, likely) | dict(self.sizes))

    @cached_property
    def _base(self) -> Schedule:
        settle_stages(s := create_schedule(self.program.outputs), self._likely_sizes)
        return s

    @cached_property
    def _variants(self) -> list[list[_Kernel]]:
        return _variants(self._base, self.machine, self._likely_sizes)

    def picks(self, rng: random.Random) -> list[Candidate]:
        found = [
            self.candidate(((n,), *(x.ranking[min(k, len(x.ranking) - 1)] for x in kernels)))
            for n, kernels in enumerate(self._variants)
            for k in range(_PICKS)
        ]
        return sorted({x.identity: x for x in found}.values(), key=lambda x: x.estimate)

    def knobs(self, choice: Choice) -> Sequence[Sequence[int]]:
        return [[len(self._variants)], *(kernel.knobs for kernel in self._variants[choice[0][0]])]

    def candidate(self, choice: Choice) -> Candidate:
        (n,), *groups = choice
        plans = [(x, x.plan(options)) for x, options in zip(self._variants[n], groups, strict=True)]
        costs = [cost for kernel, plan in plans for cost in kernel.costs(plan)]
        total = sum(cycles for cycles, _ in costs) + 1
        # Each launch counts by its share of the time, so the features have one length.
        rows = ([cycles / total * x for x in demand.features] for cycles, demand in costs)
        features = [*map(sum, zip(*rows, strict=True)), len(costs), log2(total)]
        return Candidate(
            choice, (n, *(plan for _, plan in plans)), total / CYCLES_PER_SECOND, features
        )

    def schedule(self, candidate: Candidate) -> Schedule:
        s = create_schedule(self._base.outputs).replay(self._base.trace.steps)
        stages = dict(zip(self._base.stages, s.stages, strict=True))

        def own(tensor: Tensor) -> Tensor:
            return stages[self._base[tensor]].tensors[tensor.value_index]

        (n,), *groups = candidate.choice
        for kernel, options in zip(self._variants[n], groups, strict=True):
            plan = kernel.plan(options)
            kernel.rules[plan.rule].apply(stages[kernel.stage], plan.settings, own)
        for stage in (x for x in stages.values() if isinstance(x.op, Scatter)):
            arrange(stage, sorted(stage.loops, key=lambda loop: loop.reduces))
            free = joined(stage, [loop for loop in stage.loops if not loop.reduces])
            stage.bind(share(stage, free, [(X, _SCATTER_THREADS)], 1)[0], BLOCKS)
        return s


def _variants(s: Schedule, machine: Machine, sizes: Sizes) -> list[list[_Kernel]]:
    sites, gpu = AttachPoints(s), machine.target.gpu
    assert gpu
    folded, inline = (
        foldable(sites).difference(s.output_stages),
        Inliner(sites.stages, of_scans=False),
    )
    analyses: dict[Stage, StageAnalysis] = {}
    readers: dict[Stage, list[Stage]] = defaultdict(list)
    for stage in (x for x in reversed(sites.stages) if not x.is_inlined and x not in folded):
        body = inline(stage.name, stage.op.expressions)
        if isinstance(stage.op, Compute):
            op = Compute(stage.name, stage.op.axis, tuple(body))
            analyses[stage] = StageAnalysis(op, stage.tensors, machine, sizes)
        for producer in dict.fromkeys(s[load.source] for load in loads(*body)):  # type: ignore[index]
            readers[producer].append(stage)

    def rules(stage: Stage) -> Iterator[Rule]:
        yield Sweeps(analyses[stage], stage in sites.scans)
        if stage in sites.scans:
            return
        if transposes := Transposes.of(analyses[stage]):
            yield transposes
        written = StageAnalysis(stage.op, stage.tensors, machine, sizes)
        if product := Product.of(written, lambda x: inline(stage.name, [x])[0], sizes):
            yield Products(product, gpu, None)
            if intrinsic := product.intrinsic(gpu):
                yield Products(product, gpu, intrinsic)

    apart = {stage: _Kernel(stage, list(rules(stage)), gpu) for stage in analyses}
    free = {x: analysis for x, analysis in analyses.items() if x not in sites.scans}
    fused = dict(apart)
    for last, (rank, members) in _row_groups(free, readers, s.output_stages).items():
        if any(analyses[x].totals for x in members):
            fused[last] = _Kernel(
                last, [Rows(analyses[last], rank, [analyses[x] for x in members])], gpu
            )
            fused = {stage: kernel for stage, kernel in fused.items() if stage not in members}
    return [list(x.values()) for x in ((fused, apart) if len(fused) < len(apart) else (apart,))]


def _row_groups(
    analyses: Mapping[Stage, StageAnalysis],
    readers: Mapping[Stage, Sequence[Stage]],
    outputs: Sequence[Stage],
) -> dict[Stage, tuple[int, list[Stage]]]:
    """For each stage with statistics of its rows that nothing else reads, its `row_rank` and those.

    `analyses` has each reader before its producers.
    """
    groups: dict[Stage, tuple[int, list[Stage]]] = {}
    homes: dict[Stage, Stage] = {}
    for stage, analysis in analyses.items():
        last, *others = {homes.get(x, x) for x in readers.get(stage, ())} or {stage}
        if others or stage in outputs or last not in analyses or analyses[last].totals:
            continue
        ranks = {x: row_rank(analyses[x], analysis) for x in readers[stage]}
        rank, members = groups.get(last, (ranks.get(last), []))
        is_fitting = all(n == (rank if x is last else analyses[x].rank) for x, n in ranks.items())
        if (
            is_fitting
            and rank is not None
            and rank < analyses[last].rank
            and len(members) < _LONGEST_GROUP
        ):
            groups[last], homes[stage] = (rank, [*members, stage]), last
    return groups
