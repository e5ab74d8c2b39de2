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
from typing import Any, NamedTuple

from loopwright.autotune.analysis.machine import LAUNCH_CYCLES
from loopwright.autotune.analysis.sketch import Costs, Knobs, Options, Replay, chosen
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.analysis.work import Sizes
from loopwright.autotune.cpu import tiling
from loopwright.autotune.cpu.descent import optima
from loopwright.autotune.cpu.estimate import StageCost, estimate
from loopwright.autotune.cpu.loops import LoopNest
from loopwright.autotune.cpu.tiling import LoopPlan, Placement
from loopwright.autotune.cpu.traffic import MEMORY
from loopwright.ir.expr import Apply, Const, Load, Op, Var
from loopwright.ir.linear import Linear
from loopwright.ir.tensor import Tensor

_IN_FLIGHT = 8 << 10  # bytes that can be on their way from memory while other stages compute
_LARGEST_PREFETCH = 8 << 10  # bytes of one tensor, for the next block


class PlacedStage(NamedTuple):
    root: int  # the position in the group of the stage that it is attached to, or its own
    placement: Placement
    plan: LoopPlan


class ScanStep(NamedTuple):
    """Describes a stage that runs at each step of a scan."""

    body: frozenset[Tensor]  # the tensors that change from step to step
    results: Sequence[Tensor]  # for an update, the scan's tensors, which keep every step
    separable: Sequence[int]  # the axes along which it can compute just a part, if it is attached


class FusionGroup:
    """The CPU's `StageGroup`. Methods name a stage by its position `n` in `stages`.

    Each reader comes before its producers. Tensors from outside start in the cache level `home`.
    """

    def __init__(
        self,
        stages: Sequence[StageAnalysis],
        constants: frozenset[Tensor],
        home: int,
        scan_steps: Mapping[StageAnalysis, ScanStep],
        sizes: Sizes,
    ) -> None:
        self.stages, self._constants, self._home, self._sizes = stages, constants, home, sizes
        self._scan_steps = {n: scan_steps[x] for n, x in enumerate(stages) if x in scan_steps}
        self._machine = stages[0].machine
        self._knobs: list[Knobs] = [
            {"attached": (False, True) if n else (False,), **tiling.knobs(stage, constants)}
            for n, stage in enumerate(stages)
        ]
        self.knob_sizes = [len(values) for knobs in self._knobs for values in knobs.values()]
        self._spans = [slice(*x) for x in pairwise(accumulate(map(len, self._knobs), initial=0))]
        self._reads = [list(_reads(self._results(n), stages[:n])) for n in range(len(stages))]
        self._plan, self._cost = cache(self._plan_of), cache(self._cost_of)
        self._region, self._nest = cache(self._region_of), cache(self._nest_of)
        self._readers = [{reader for reader, _ in reads} for reads in self._reads]

    @property
    def ranking(self) -> list[Options]:
        return optima(self._knobs, cache(lambda x: sum(n for n, _ in self.estimate(x)[1])))

    def estimate(self, options: Options) -> tuple[tuple[PlacedStage, ...], Costs]:
        nests: dict[int, list[int]] = defaultdict(list)  # each root, then the stages attached to it
        roots: list[int] = []
        for n, span in enumerate(self._spans):
            around = {roots[reader] for reader in self._readers[n]}
            roots.append(around.pop() if n and options[span.start] and len(around) == 1 else n)
            nests[roots[n]].append(n)
        placed: dict[int, PlacedStage] = {}
        costs: list[tuple[float, Sequence[float]]] = []
        for members in nests.values():
            own, own_costs = self._nest(tuple(members), *(options[self._spans[n]] for n in members))
            placed |= own
            costs += own_costs
        return tuple(placed[n] for n in range(len(roots))), costs

    def apply(self, options: Options, replay: Replay) -> None:
        placed, _ = self.estimate(options)
        stages = [replay.stage(x.tensors[0]) for x in self.stages]
        nests: list[LoopNest] = []
        for n, (root, placement, plan) in enumerate(placed):
            nests.append(LoopNest(stages[n], self.stages[n], plan, placement))
            if placement.is_attached:
                replay.stage(self._results(n)[0]).compute_at(stages[root], nests[root].top)
            nests[n].pack_and_prefetch(replay, self._sizes, placed[root].plan.is_parallel)
        for n, (_, _, plan) in enumerate(placed):
            for tensor in self._streamed(n, placed) if plan.prefetch_block else ():
                stages[n].prefetch(replay.tensor(tensor), nests[n].top, 1)

    def _results(self, n: int) -> Sequence[Tensor]:
        """Returns what the readers of stage `n` read: its own tensors, or those of its scan."""
        return self._scan_results(n) or self.stages[n].tensors

    def _streamed(self, root: int, placed: Sequence[PlacedStage]) -> list[Tensor]:
        """Returns the outside tensors worth prefetching: each block touches a small part of them.

        A gathered tensor is left out, because a prefetch would have to cover all of it.
        """
        members = [n for n, x in enumerate(placed) if x.root == root]
        touched = self._touched(members, dict(enumerate(placed)))
        sizes = {x.tensor: x.size for stage in self.stages for x in stage.accesses}
        gathered = {x.tensor for stage in self.stages for x in stage.accesses if x.is_gathered}
        unsuited = {*placed[root].placement.local, *self._constants, *gathered}
        outside = (x for x in touched if x not in unsuited)
        return [x for x in outside if touched[x] <= min(_LARGEST_PREFETCH, sizes[x] / 8)]

    def _touched(
        self, members: Sequence[int], placed: Mapping[int, PlacedStage]
    ) -> dict[Tensor, float]:
        """Returns the bytes of each tensor that one block of the root `members[0]` touches."""
        _, placement, plan = placed[members[0]]
        shapes = [_block(self.stages[members[0]], plan, placement.shape)]
        shapes += (self._over_time(n, placed[n].placement.shape) for n in members[1:])
        return {
            access.tensor: access.footprint(shape).bytes
            for n, shape in zip(members, shapes, strict=True)
            for access in self.stages[n].accesses
        }

    def _scan_results(self, n: int) -> Sequence[Tensor]:
        return self._scan_steps[n].results if n in self._scan_steps else ()

    def _over_time(self, n: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns `shape` with all the steps of the stage's scan, if it is in one."""
        return (self.stages[n].extents[0], *shape[1:]) if n in self._scan_steps else shape

    def _one_step(self, n: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the extents that a stage computes at a time, to give its readers `shape`."""
        if n not in self._scan_steps:
            return shape
        separable, extents = self._scan_steps[n].separable, self.stages[n].extents
        return 1, *((shape if d in separable else extents)[d] for d in range(1, len(shape)))

    def _nest_of(
        self, members: Sequence[int], *options: Options
    ) -> tuple[dict[int, PlacedStage], Costs]:
        """Plans and estimates the root `members[0]` and the stages that are attached to it."""
        root = members[0]
        bodies = (self._scan_steps[n].body for n in members if n in self._scan_steps)
        local = frozenset(x for n in members[1:] for x in self._results(n)).union(*bodies)
        placed: dict[int, PlacedStage] = {}
        blocks: dict[int, tuple[int, ...]] = {}  # the extents of each stage in one block
        for n, own in zip(members, options, strict=True):
            stage = self.stages[n]
            shape = stage.extents
            if n != root:
                shape = self._region(n, tuple(blocks[reader] for reader, _ in self._reads[n]))
            shape = self._one_step(n, shape)
            placement = Placement(shape, n != root, local)
            placed[n] = PlacedStage(root, placement, self._plan(n, own, placement))
            blocks[n] = shape if n != root else _block(stage, placed[n].plan, shape)
        return placed, list(self._costs(members, placed))

    def _costs(
        self, members: Sequence[int], placed: Mapping[int, PlacedStage]
    ) -> Iterator[tuple[float, list[float]]]:
        last, (_, placement, plan) = self.stages[members[0]], placed[members[0]]
        block = _block(last, plan, placement.shape)
        batches = prod(ceil(placement.shape[n] / block[n]) for n in plan.batch)
        tasks = plan.columns.blocks * plan.rows.blocks * batches
        threads = self._machine.threads if plan.is_parallel else 1
        # The busiest thread has whole blocks, and some of them may be fuller than the average.
        share = prod(min(x.block / placement.length(dimension), 1) for dimension, x in plan.sides)
        share *= prod(block[n] / placement.shape[n] for n in plan.batch)
        fullness = min(share * ceil(tasks / threads), 1)

        touched = self._touched(members, placed)
        level = self._machine.level(sum(touched.values()))
        # A small block's memory traffic overlaps with the arithmetic of its other stages.
        streamed = sum(size for tensor, size in touched.items() if tensor not in placement.local)
        overlap = min(_IN_FLIGHT / (streamed + 1), 1) * (len(members) > 1)
        hidden = (0.9 if plan.prefetch_block else 0.6) * overlap
        kept = last.tensors if self._scan_results(members[0]) else ()  # a scan keeps every step
        warm = set(placement.local).difference(kept)
        for n in reversed(members):
            stage, (_, own, tiled) = self.stages[n], placed[n]
            if own.is_attached:  # every block reads these whole, so they stay in the cache
                warm.update(x.tensor for x in stage.accesses if touched[x.tensor] >= x.size)
            tensors = [x.tensor for x in stage.accesses]
            residence = tuple(level if x in warm else self._home_of(x) for x in tensors)
            warm.update(tensors)
            times = stage.extents[0] if n in self._scan_steps else 1
            if times > 1 and own.is_attached:  # its steps are one more loop, and share cache lines
                inner = tiled.batch_block if tiled.batch else times
                tiled = tiled._replace(batch=(0, *tiled.batch), batch_block=inner)
                own, times = own._replace(shape=self._over_time(n, own.shape)), 1
            each = self._cost(n, tiled, own, residence)
            serial = (each.cycles - hidden * each.stalled) * (tasks if own.is_attached else 1)
            cycles = serial * max(fullness, 1 / threads) * times
            cycles += each.packing / threads + LAUNCH_CYCLES * (each.packing > 0 and threads > 1)
            cycles += LAUNCH_CYCLES * tiled.is_parallel * times
            repeats = tasks * prod(own.shape) / prod(stage.extents) if own.is_attached else 1
            group = [len(members), log2(tasks), fullness * threads, log2(sum(touched.values()) + 1)]
            yield cycles, [*each.features, *group, threads, repeats]

    def _home_of(self, tensor: Tensor) -> int:
        """Returns a tensor's cache level. Weights are in memory, as other layers evict them."""
        return MEMORY if tensor in self._constants else self._home

    def _plan_of(self, n: int, options: Options, placement: Placement) -> LoopPlan:
        return tiling.plan(self.stages[n], chosen(self._knobs[n], options), placement)

    def _cost_of(
        self, n: int, plan: LoopPlan, placement: Placement, residence: Sequence[int]
    ) -> StageCost:
        stage = self.stages[n]
        levels = {x.tensor: level for x, level in zip(stage.accesses, residence, strict=True)}
        return estimate(stage, plan, placement, levels, self._constants)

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


def _reads(
    tensors: Sequence[Tensor], readers: Sequence[StageAnalysis]
) -> Iterator[tuple[int, Load]]:
    for n, reader in enumerate(readers):
        for access in (*reader.operands, *reader.others):
            yield from ((n, load) for load in access.loads if access.tensor in tensors)


def _block(stage: StageAnalysis, plan: LoopPlan, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the extent of each axis in one block. Of fused axes, the inner ones count whole."""
    block = list(shape)
    for axis in plan.batch:
        block[axis] = plan.batch_block if axis == plan.batch[-1] else 1
    for dimension, tiles in plan.sides:
        if dimension:
            whole, rest = divmod(tiles.block, prod(shape[axis] for axis in dimension[1:]))
            block[dimension[0]] = min(whole + 2 * (rest > 0), shape[dimension[0]])
    return tuple(block)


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
