"""Decides which stages run inside the blocks of a later stage, while their results are in cache.

A *fusion group* is a stage and the producers that nothing else reads. Each producer is either a
*root*, with a parallel loop of its own, or is *attached* to the root that all its readers run in.
So softmax, attention or a chain of stencils can become one loop over row blocks or overlapping
tiles. So can a running sum: its whole scan is attached, and runs over the rows of one block.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, pairwise
from math import ceil, log2, prod
from typing import Any

from loopwright.autotune.analysis.machine import LAUNCH_CYCLES
from loopwright.autotune.analysis.sketch import Costs, Knobs, Options, Replay, chosen
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.cpu import tiling
from loopwright.autotune.cpu.descent import optima
from loopwright.autotune.cpu.estimate import estimate
from loopwright.autotune.cpu.loops import LoopNest
from loopwright.autotune.cpu.tiling import LoopPlan, Placement
from loopwright.autotune.cpu.traffic import MEMORY
from loopwright.ir import Apply, Const, Load, Op, Tensor, Var
from loopwright.ir.linear import Linear

_IN_FLIGHT = 8 << 10  # bytes that can be on their way from memory while other stages compute
_LARGEST_PREFETCH = 8 << 10  # bytes of one tensor, for the next block

Nest = Sequence[LoopPlan]
"""The plan of a root, and then those of the stages that are attached to it."""


class FusionGroup:
    """The CPU's `StageGroup`. Methods name a stage by its position `n` in `stages`.

    Each reader comes before its producers. Tensors from outside start in the cache level `home`.
    """

    def __init__(self, stages: Sequence[StageAnalysis], home: int) -> None:
        self.stages, self._home, self._program = stages, home, stages[0].program
        self._knobs: list[Knobs] = [
            {"attached": (False, True) if n else (False,), **tiling.knobs(stage)}
            for n, stage in enumerate(stages)
        ]
        self.knob_sizes = [len(values) for knobs in self._knobs for values in knobs.values()]
        self._spans = [slice(*x) for x in pairwise(accumulate(map(len, self._knobs), initial=0))]
        self._reads = [list(_reads(x, stages[:n])) for n, x in enumerate(stages)]
        self._plan, self._cost = cache(self._plan_of), cache(estimate)
        self._region, self._nest = cache(self._region_of), cache(self._nest_of)
        self._readers = [{reader for reader, _ in reads} for reads in self._reads]

    @property
    def ranking(self) -> list[Options]:
        return optima(self._knobs, cache(lambda x: sum(n for n, _ in self.estimate(x)[1])))

    def estimate(self, options: Options) -> tuple[tuple[Nest, ...], Costs]:
        members: dict[int, list[int]] = defaultdict(list)  # of each root's nest
        roots: list[int] = []
        for n, span in enumerate(self._spans):
            around = {roots[reader] for reader in self._readers[n]}
            roots.append(around.pop() if n and options[span.start] and len(around) == 1 else n)
            members[roots[n]].append(n)
        own = [options[span] for span in self._spans]
        nests = [self._nest(tuple(x), *(own[n] for n in x)) for x in members.values()]
        return tuple(nest for nest, _ in nests), [cost for _, costs in nests for cost in costs]

    def apply(self, options: Options, replay: Replay) -> None:
        nests, _ = self.estimate(options)
        plans = {plan.analysis: (plan, nest[0]) for nest in nests for plan in nest}
        loops: dict[LoopPlan, LoopNest] = {}
        for plan, root in (plans[stage] for stage in self.stages):
            loops[plan] = LoopNest(replay.stages[plan.analysis.stage], plan)
            if plan is not root:
                attached = replay.stage(_results(plan.analysis)[0])
                attached.compute_at(loops[root].stage, loops[root].top)
            loops[plan].pack_and_prefetch(replay, root.is_parallel)
        for nest in (x for x in nests if x[0].prefetch_block):
            for tensor in self._streamed(nest):
                loops[nest[0]].stage.prefetch(replay.tensor(tensor), loops[nest[0]].top, 1)

    def _streamed(self, nest: Nest) -> list[Tensor]:
        """Returns the outside tensors worth prefetching: each block touches a small part of them.

        A gathered tensor is left out, because a prefetch would have to cover all of it.
        """
        touched, size = _touched(nest), self._program.sizes.bytes
        gathered = {x.tensor for stage in self.stages for x in stage.accesses if x.is_gathered}
        unsuited = {*nest[0].placement.local, *self._program.constants, *gathered}
        outside = (x for x in touched if x not in unsuited)
        return [x for x in outside if touched[x] <= min(_LARGEST_PREFETCH, size(x) / 8)]

    def _nest_of(self, members: Sequence[int], *options: Options) -> tuple[Nest, Costs]:
        """Plans and estimates the root `members[0]` and the stages that are attached to it."""
        root, stages = members[0], [self.stages[n] for n in members]
        local = frozenset(x for stage in stages[1:] for x in _results(stage))
        if any(stage.scan for stage in stages):  # with the tensors that change from step to step
            local = local.union(*(stage.tensors for stage in self._program.points.scans))
        nest: list[LoopPlan] = []
        blocks: dict[int, tuple[int, ...]] = {}  # the extents of each stage in one block
        for n, stage, own in zip(members, stages, options, strict=True):
            shape = whole = stage.extents
            if n != root:
                shape = self._region(n, tuple(blocks[reader] for reader, _ in self._reads[n]))
            if stage.scan:  # it computes one step at a time, and only part of a separable axis
                rest = ((shape if d in stage.separable else whole)[d] for d in range(1, len(whole)))
                shape = (1, *rest)
            nest.append(self._plan(n, own, Placement(shape, n != root, local)))
            blocks[n] = shape if n != root else nest[0].block
        return tuple(nest), list(self._costs(nest))

    def _costs(self, nest: Nest) -> Iterator[tuple[float, list[float]]]:
        root, machine = nest[0], self._program.machine
        last, placement, block = root.analysis, root.placement, root.block
        batches = prod(ceil(placement.shape[n] / block[n]) for n in root.batch)
        tasks = root.columns.blocks * root.rows.blocks * batches
        threads = machine.threads if root.is_parallel else 1
        # The busiest thread has whole blocks, and some of them may be fuller than the average.
        share = prod(min(x.block / placement.length(dimension), 1) for dimension, x in root.sides)
        share *= prod(block[n] / placement.shape[n] for n in root.batch)
        fullness = min(share * ceil(tasks / threads), 1)

        touched = _touched(nest)
        level = machine.level(sum(touched.values()))
        # A small block's memory traffic overlaps with the arithmetic of its other stages.
        streamed = sum(size for tensor, size in touched.items() if tensor not in placement.local)
        overlap = min(_IN_FLIGHT / (streamed + 1), 1) * (len(nest) > 1)
        hidden = (0.9 if root.prefetch_block else 0.6) * overlap
        kept = last.tensors if last.is_update else ()  # a scan keeps every step
        warm = set(placement.local).difference(kept)
        for plan in reversed(nest):
            stage, is_attached = plan.analysis, plan is not root
            if is_attached:  # every block reads these whole, so they stay in the cache
                warm.update(x.tensor for x in stage.accesses if touched[x.tensor] >= x.size)
            tensors = [x.tensor for x in stage.accesses]
            homes = tuple(level if x in warm else self._home_of(x) for x in tensors)
            warm.update(tensors)
            times = stage.extents[0] if stage.scan else 1
            if times > 1 and is_attached:  # its steps are one more loop, and share cache lines
                inner = plan.batch_block if plan.batch else times
                steps = plan.placement._replace(shape=_over_time(plan))
                plan = plan._replace(placement=steps, batch=(0, *plan.batch), batch_block=inner)
                times = 1
            each = self._cost(plan, homes)
            serial = (each.cycles - hidden * each.stalled) * (tasks if is_attached else 1)
            cycles = serial * max(fullness, 1 / threads) * times
            cycles += each.packing / threads + LAUNCH_CYCLES * (each.packing > 0 and threads > 1)
            cycles += LAUNCH_CYCLES * plan.is_parallel * times
            repeats = tasks * prod(plan.placement.shape) / prod(stage.extents) if is_attached else 1
            group = [len(nest), log2(tasks), fullness * threads, log2(sum(touched.values()) + 1)]
            yield cycles, [*each.features, *group, threads, repeats]

    def _home_of(self, tensor: Tensor) -> int:
        """Returns a tensor's cache level. Weights are in memory, as other layers evict them."""
        return MEMORY if tensor in self._program.constants else self._home

    def _plan_of(self, n: int, options: Options, placement: Placement) -> LoopPlan:
        return tiling.plan(self.stages[n], chosen(self._knobs[n], options), placement)

    def _region_of(self, n: int, blocks: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        """Returns the extents of stage `n` that its readers need, given their own `blocks`."""
        shape = list(self.stages[n].extents)
        for d in range(self.stages[n].rank):
            ends = []
            for (reader, load), block in zip(self._reads[n], blocks, strict=True):
                form = Linear.of(load.indices[d])
                counts = dict(zip(self.stages[reader].axes, block, strict=True))
                ends += [form.constant, form.constant + _span(form, counts) - 1]
            shape[d] = int(min(max(ends) - min(ends) + 1, shape[d]))
        return tuple(shape)


def _results(stage: StageAnalysis) -> Sequence[Tensor]:
    """Returns what the readers of a stage read: its own tensors, or those of its scan."""
    return stage.scan.tensors if stage.scan and stage.is_update else stage.tensors


def _reads(stage: StageAnalysis, readers: Sequence[StageAnalysis]) -> Iterator[tuple[int, Load]]:
    for n, reader in enumerate(readers):
        for access in (*reader.operands, *reader.others):
            yield from ((n, load) for load in access.loads if access.tensor in _results(stage))


def _touched(nest: Nest) -> dict[Tensor, float]:
    """Returns the bytes of each tensor that one block of a nest touches."""
    pairs = zip(nest, [nest[0].block, *map(_over_time, nest[1:])], strict=True)
    return {x.tensor: x.footprint(box).bytes for plan, box in pairs for x in plan.analysis.accesses}


def _over_time(plan: LoopPlan) -> tuple[int, ...]:
    """Returns the shape that a plan computes, with all the steps of its scan, if it is in one."""
    shape = plan.placement.shape
    return (plan.analysis.extents[0], *shape[1:]) if plan.analysis.scan else shape


def _span(form: Linear, counts: Mapping[Any, int]) -> float:
    """Returns the length of the range that `form` covers while each axis takes `counts` values."""
    total = 1.0
    for atom, c in form.terms.items():
        match atom:
            case Var():
                span: float = counts.get(atom, 1)
            case Apply(Op.FLOORDIV, (inner, Const(_, int(divisor)))) if divisor > 0:
                span = _span(Linear.of(inner), counts)
                span = 1 if span == 1 else span // divisor + 2 * (span % divisor > 0)
            case _:
                is_fixed = not atom.reads and all(counts.get(x, 1) == 1 for x in atom.variables)
                span = 1 if is_fixed else 2**40
        total += abs(c) * (span - 1)
    return total
