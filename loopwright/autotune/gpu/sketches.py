"""Lists the sketches of a program on a GPU: its kernels, each with the rules that apply to it."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from functools import cache, cached_property

from loopwright.autotune.analysis.loops import fuse, reorder
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.analysis.sketch import Cost, Costs, Options, Replay, Sketch, chosen
from loopwright.autotune.analysis.stage import ProgramAnalysis, StageAnalysis
from loopwright.autotune.analysis.work import Sizes
from loopwright.autotune.gpu.elementwise import ElementwiseRule
from loopwright.autotune.gpu.estimate import Launch
from loopwright.autotune.gpu.normalize import normalize
from loopwright.autotune.gpu.operands import Product
from loopwright.autotune.gpu.products import ProductRule
from loopwright.autotune.gpu.rows import RowRule, row_rank
from loopwright.autotune.gpu.rule import BLOCKS, Rule, X, split_and_bind
from loopwright.autotune.gpu.transposes import TransposeRule
from loopwright.ir.tensor import Scatter, Tensor
from loopwright.schedule import Stage, create_schedule
from loopwright.target.gpus import Gpu

_RANKED = 6  # options of each kernel
_MOST_STATISTICS = 8  # in one kernel
_SCATTER_THREADS = 128


def gpu_sketches(outputs: Sequence[Tensor], machine: Machine, sizes: Sizes) -> Iterator[Sketch]:
    """Yields a sketch with row statistics fused into their readers, if any, and one without."""
    normalize(s := create_schedule(outputs), sizes)
    program, gpu = ProgramAnalysis(s, machine, sizes), machine.target.gpu
    assert gpu
    unfused = {x: _Kernel(x, list(_rules(own, gpu)), gpu) for x, own in program.stages.items()}
    fused = dict(unfused)
    for last, (rank, members) in _row_groups(program).items():
        statistics = [program.stages[x] for x in members]
        if any(x.accumulators for x in statistics):
            fused[last] = _Kernel(last, [RowRule(program.stages[last], rank, statistics)], gpu)
            fused = {stage: kernel for stage, kernel in fused.items() if stage not in members}
    for kernels in (fused, unfused) if len(fused) < len(unfused) else (unfused,):
        yield Sketch(program, list(kernels.values()), _bind_scatters)


def _rules(analysis: StageAnalysis, gpu: Gpu) -> Iterator[Rule]:
    """Yields the rules that can schedule this stage as a kernel of its own."""
    yield ElementwiseRule(analysis)
    if analysis.scan:
        return
    if transpose := TransposeRule.of(analysis):
        yield transpose
    if product := Product.of(StageAnalysis(analysis.program, analysis.stage, analysis.stage.op)):
        yield ProductRule(product, gpu, None)
        if intrinsic := product.intrinsic(gpu):
            yield ProductRule(product, gpu, intrinsic)


class _Kernel:
    """The GPU's `StageGroup`. Its first knob picks a rule, and each rule's own knobs follow."""

    def __init__(self, stage: Stage, rules: Sequence[Rule], gpu: Gpu) -> None:
        self._stage, self._rules, self._gpu = stage, rules, gpu
        self.knob_sizes = [len(rules), *(len(x) for rule in rules for x in rule.knobs.values())]
        self._starts = list(itertools.accumulate((len(rule.knobs) for rule in rules), initial=1))
        self._launches = cache(self._launches_of)

    @cached_property
    def ranking(self) -> list[Options]:
        """The best options, of which any two differ in their rule, registers or threads."""
        scored = {}
        for n, rule in enumerate(self._rules):
            for own in itertools.product(*(range(len(x)) for x in rule.knobs.values())):
                options = (n, *[0] * (self._starts[n] - 1), *own)
                options += (0,) * (len(self.knob_sizes) - len(options))
                scored[options] = self._launches(*self._plan(options))
        best: dict[object, Options] = {}
        for options in sorted(scored, key=lambda x: sum(cycles for cycles, _ in scored[x])):
            first = scored[options][0][1]
            best.setdefault((options[0], first.registers // 16, first.threads), options)
        return list(best.values())[:_RANKED]

    def estimate(self, options: Options) -> tuple[Hashable, Costs]:
        plan = self._plan(options)
        return plan, [Cost(cycles, launch.features) for cycles, launch in self._launches(*plan)]

    def apply(self, options: Options, replay: Replay) -> None:
        n, plan = self._plan(options)
        self._rules[n].apply(replay.stages[self._stage], plan, replay)

    def _plan(self, options: Options) -> tuple[int, Hashable]:
        rule = self._rules[n := options[0]]
        return n, rule.plan(chosen(rule.knobs, options[self._starts[n] :]))

    def _launches_of(self, n: int, plan: Hashable) -> list[tuple[float, Launch]]:
        return [(x.cycles(self._gpu), x) for x in self._rules[n].launches(plan)]


def _row_groups(program: ProgramAnalysis) -> dict[Stage, tuple[int, list[Stage]]]:
    """Maps a stage to its `row_rank` and the statistics of its rows that nothing else reads."""
    stages = {x: analysis for x, analysis in program.stages.items() if not analysis.scan}
    groups: dict[Stage, tuple[int, list[Stage]]] = {}
    group_of: dict[Stage, Stage] = {}
    for stage in (x for x in stages if x not in program.schedule.output_stages):
        last, *others = {group_of.get(x, x) for x in program.readers[stage]} or {stage}
        if others or last not in stages or stages[last].accumulators:
            continue
        ranks = {x: row_rank(stages[x], stages[stage]) for x in program.readers[stage]}
        rank, members = groups.get(last, (ranks.get(last), []))
        if rank is None or rank >= stages[last].rank or len(members) == _MOST_STATISTICS:
            continue
        if all(n == (rank if x is last else stages[x].rank) for x, n in ranks.items()):
            groups[last], group_of[stage] = (rank, [*members, stage]), last
    return groups


def _bind_scatters(program: ProgramAnalysis, replay: Replay) -> None:
    for stage in (x for x in replay.stages.values() if isinstance(x.op, Scatter)):
        reorder(stage, sorted(stage.loops, key=lambda loop: loop.reduces))
        free = fuse(stage, [loop for loop in stage.loops if not loop.reduces])
        stage.bind(split_and_bind(stage, free, [(X, _SCATTER_THREADS)], 1)[0], BLOCKS)
