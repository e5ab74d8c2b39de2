"""Lists the sketches of a program on a GPU: its kernels, each with the rules that apply to it."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property

from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.analysis.sketch import Cost, Costs, Options, Replay, Sketch, chosen
from loopwright.autotune.analysis.stage import ProgramAnalysis, StageAnalysis
from loopwright.autotune.analysis.work import Sizes
from loopwright.autotune.gpu.attention import Attention
from loopwright.autotune.gpu.elementwise import ElementwiseRule
from loopwright.autotune.gpu.estimate import Launch
from loopwright.autotune.gpu.normalize import is_joined, normalize
from loopwright.autotune.gpu.operands import Product
from loopwright.autotune.gpu.register_tiles import RegisterTileRule
from loopwright.autotune.gpu.rows import RowRule, row_rank
from loopwright.autotune.gpu.rule import Rule
from loopwright.autotune.gpu.scans import ScanRule
from loopwright.autotune.gpu.scatters import ScatterRule
from loopwright.autotune.gpu.tensor_cores import TensorCoreRule
from loopwright.autotune.gpu.transposes import TransposeRule
from loopwright.driver import lower
from loopwright.driver.artifacts import pipeline
from loopwright.errors import ScheduleError
from loopwright.ir.program import Program
from loopwright.ir.tensor import Scatter, Tensor
from loopwright.schedule import Stage, create_schedule
from loopwright.target.gpus import Gpu

_RANKED = 6  # options of each kernel
_MOST_STATISTICS = 8  # in one kernel


def gpu_sketches(program: Program, machine: Machine, sizes: Sizes) -> list[Sketch]:
    """Returns a sketch with row statistics fused into their readers, if any, and one without."""
    # Attention's kernel needs its stages to line up tile for tile, as only lowering can tell.
    with suppress(ScheduleError):
        if ruled := _ruled(program.outputs, machine, sizes, is_online=True):
            first, *_ = sketches = list(_sketches(*ruled))
            if any(map(is_joined, first.program.stages)):
                s = first.schedule([group.ranking[0] for group in first.groups])
                list(pipeline(lower(s, program.args), machine.target, None))
            return sketches
    plain = _ruled(program.outputs, machine, sizes, is_online=False)
    assert plain
    return list(_sketches(*plain))


def _sketches(program: ProgramAnalysis, rules: dict[Stage, list[Rule]]) -> Iterator[Sketch]:
    gpu = program.machine.target.gpu
    assert gpu
    unfused = {stage: KernelGroup(stage, own, gpu) for stage, own in rules.items()}
    fused = dict(unfused)
    plain = {x for x, own in rules.items() if isinstance(own[0], ElementwiseRule)}
    for last, (rank, members) in _row_groups(program, plain).items():
        statistics = [program.stages[x] for x in members]
        if any(x.accumulators for x in statistics):
            fused[last] = KernelGroup(last, [RowRule(program.stages[last], rank, statistics)], gpu)
            fused = {stage: kernel for stage, kernel in fused.items() if stage not in members}
    for kernels in (fused, unfused) if len(fused) < len(unfused) else (unfused,):
        yield Sketch(program, list(kernels.values()), lambda program, replay: None)


def _ruled(
    outputs: Sequence[Tensor], machine: Machine, sizes: Sizes, is_online: bool
) -> tuple[ProgramAnalysis, dict[Stage, list[Rule]]] | None:
    """Normalizes a program, and returns the rules for each kernel's last stage.

    Returns None if it has an online softmax that cannot be one kernel.
    """
    trees, gpu = normalize(s := create_schedule(outputs), sizes, is_online), machine.target.gpu
    program, inner = ProgramAnalysis(s, machine, sizes), set[Stage]()
    assert gpu
    rules: dict[Stage, list[Rule]] = {}
    for stage in filter(is_joined, program.stages):
        attention = Attention.of(program, stage)
        if not (attention and (own := list[Rule](attention.rules(gpu)))):
            return None
        rules[stage] = own
        inner.add(attention.scores.analysis.stage)
    for tree in (x for x in trees if x.host in program.stages):
        last, axis = program.stages[tree.host], tree.axis
        rules[tree.host] = [
            ScanRule(last, axis, tree.factors, [program.stages[x] for x in tree.levels])
        ]
        inner.update(tree.levels)
    for stage, analysis in program.stages.items():
        if stage not in inner and stage not in rules:
            rules[stage] = list(_rules(analysis, gpu))
    for stage in (x for x in s.stages if isinstance(x.op, Scatter)):
        rules[stage] = [ScatterRule(program, stage)]
    return program, rules


def _rules(analysis: StageAnalysis, gpu: Gpu) -> Iterator[Rule]:
    """Yields the rules that can schedule this stage as a kernel of its own."""
    yield ElementwiseRule(analysis)
    if analysis.scan:
        return
    if transpose := TransposeRule.of(analysis):
        yield transpose
    if product := Product.of(StageAnalysis(analysis.program, analysis.stage, analysis.stage.op)):
        rules: list[Rule] = [
            TensorCoreRule(product, gpu, x) for x in product.intrinsics(gpu) if x.uses_tensor_cores
        ]
        yield from rules or [RegisterTileRule(product, gpu)]


class KernelGroup:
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

    def launches(self, options: Options) -> list[Launch]:
        return [launch for _, launch in self._launches(*self._plan(options))]

    def apply(self, options: Options, replay: Replay) -> None:
        n, plan = self._plan(options)
        self._rules[n].apply(replay.stages[self._stage], plan, replay)

    def _plan(self, options: Options) -> tuple[int, Hashable]:
        rule = self._rules[n := options[0]]
        return n, rule.plan(chosen(rule.knobs, options[self._starts[n] :]))

    def _launches_of(self, n: int, plan: Hashable) -> list[tuple[float, Launch]]:
        return [(x.cycles(self._gpu), x) for x in self._rules[n].launches(plan)]


def _row_groups(
    program: ProgramAnalysis, plain: set[Stage]
) -> dict[Stage, tuple[int, list[Stage]]]:
    """Maps a stage to its `row_rank` and the statistics of its rows that nothing else reads."""
    stages = {
        x: analysis for x, analysis in program.stages.items() if x in plain and not analysis.scan
    }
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
