"""Decides which stages run inside the blocks of a later one, with their results still in cache.

A *cluster* is a stage and the producers that nothing else reads. Each producer is either attached,
to the *group* that all its readers are in, or starts a group of its own. A group is one parallel
loop, over the blocks of its last stage. So softmax, attention and a chain of stencils each come out
as one loop over row blocks or overlapping tiles, if that is estimated or measured to be faster.
So does a running sum, whose whole scan is attached, and runs over the rows of one block.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from math import ceil, log2, prod
from typing import Any, NamedTuple

from loopwright.autotune.analysis.machine import LAUNCH_CYCLES
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.cpu import estimate as cost
from loopwright.autotune.cpu import tiling
from loopwright.autotune.cpu.tiling import Plan, Setting
from loopwright.autotune.cpu.traffic import MEMORY
from loopwright.ir.expr import Apply, Const, Load, Op, Var
from loopwright.ir.linear import Linear
from loopwright.ir.tensor import Tensor

_IN_FLIGHT = 8 << 10  # bytes

Options = tuple[int, ...]
"""For each knob of a cluster, the position of the option that is taken."""


class Placed(NamedTuple):
    root: int  # the last stage of its group, by position in the cluster
    setting: Setting
    plan: Plan


class Recurrence(NamedTuple):
    """What is known of a stage that runs at each step of a scan."""

    cell: frozenset[Tensor]  # all that changes from step to step
    results: Sequence[Tensor]  # for an update, the scan's tensors, which keep every step
    separate: Sequence[int]  # the axes of which it can compute a part, if it is attached


class Estimate(NamedTuple):
    cycles: float
    stages: tuple[Placed, ...]
    parts: Sequence[tuple[float, list[float]]]  # each stage's cycles and features


class FusionGroup:
    """`stages` has each reader before its producers. Tensors from outside are at level `home`."""

    def __init__(
        self,
        stages: Sequence[StageAnalysis],
        constants: frozenset[Tensor],
        home: int,
        recurrences: Mapping[StageAnalysis, Recurrence],
    ) -> None:
        self.stages, self._constants, self._home = stages, constants, home
        self._recurrences = {n: recurrences[x] for n, x in enumerate(stages) if x in recurrences}
        self._machine = stages[0].machine
        self.knobs: list[tuple[int, str, tuple[Any, ...]]] = []  # stage, name, options
        self._spans: list[slice] = []
        for n, stage in enumerate(stages):
            own = {"attached": (False, True)[: 2 if n else 1], **tiling.knobs(stage, constants)}
            self._spans.append(slice(len(self.knobs), len(self.knobs) + len(own)))
            self.knobs += ((n, name, options) for name, options in own.items())
        self._reads = [list(_reads(self.results(n), stages[:n])) for n in range(len(stages))]
        self._plan, self._cost = cache(self._plan_of), cache(self._cost_of)
        self._region, self._group = cache(self._region_of), cache(self._group_of)
        self._readers = [{reader for reader, _ in reads} for reads in self._reads]

    def results(self, n: int) -> Sequence[Tensor]:
        """What the readers of stage `n` read. Attaching those attaches the stage."""
        return self._kept(n) or self.stages[n].tensors

    def estimate(self, options: Options) -> Estimate:
        groups: dict[int, list[int]] = defaultdict(list)
        roots: list[int] = []
        for n, span in enumerate(self._spans):
            around = {roots[reader] for reader in self._readers[n]}
            roots.append(around.pop() if n and options[span.start] and len(around) == 1 else n)
            groups[roots[n]].append(n)
        placed: dict[int, Placed] = {}
        parts: list[tuple[float, list[float]]] = []
        for members in groups.values():
            own, costs = self._group(tuple(members), *(options[self._spans[n]] for n in members))
            placed |= own
            parts += costs
        stages = tuple(placed[n] for n in range(len(roots)))
        return Estimate(sum(cycles for cycles, _ in parts), stages, parts)

    def streamed(self, root: int, placed: Sequence[Placed], most: int) -> list[Tensor]:
        """The tensors outside a group of which each block touches a part, of up to `most` bytes.

        Where data decides which part, a prefetch would have to ask for the whole tensor.
        """
        touched = self._touched(
            [n for n, x in enumerate(placed) if x.root == root], dict(enumerate(placed))
        )
        sizes = {x.tensor: x.size for stage in self.stages for x in stage.accesses}
        gathered = {x.tensor for stage in self.stages for x in stage.accesses if x.is_gathered}
        unsuited = {*placed[root].setting.near, *self._constants, *gathered}
        outside = (x for x in touched if x not in unsuited)
        return [x for x in outside if touched[x] <= min(most, sizes[x] / 8)]

    def _touched(self, members: Sequence[int], placed: Mapping[int, Placed]) -> dict[Tensor, float]:
        """The bytes of each tensor in one block of a group."""
        _, setting, plan = placed[members[0]]
        shapes = [_block(self.stages[members[0]], plan, setting.shape)]
        shapes += (self._over_time(n, placed[n].setting.shape) for n in members[1:])
        return {
            access.tensor: access.extent(shape).bytes
            for n, shape in zip(members, shapes, strict=True)
            for access in self.stages[n].accesses
        }

    def _kept(self, n: int) -> Sequence[Tensor]:
        return self._recurrences[n].results if n in self._recurrences else ()

    def _over_time(self, n: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.stages[n].extents[0], *shape[1:]) if n in self._recurrences else shape

    def _one_step(self, n: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        """What a stage computes at a time, to give its readers a region of `shape`."""
        if n not in self._recurrences:
            return shape
        separate, extents = self._recurrences[n].separate, self.stages[n].extents
        return 1, *((shape if d in separate else extents)[d] for d in range(1, len(shape)))

    def _group_of(
        self, members: Sequence[int], *options: Options
    ) -> tuple[dict[int, Placed], list[tuple[float, list[float]]]]:
        root = members[0]
        cells = (self._recurrences[n].cell for n in members if n in self._recurrences)
        near = frozenset(x for n in members[1:] for x in self.results(n)).union(*cells)
        placed: dict[int, Placed] = {}
        blocks: dict[int, tuple[int, ...]] = {}  # the extents of each stage in one block
        for n, own in zip(members, options, strict=True):
            stage = self.stages[n]
            shape = stage.extents
            if n != root:
                shape = self._region(n, tuple(blocks[reader] for reader, _ in self._reads[n]))
            shape = self._one_step(n, shape)
            setting = Setting(shape, n != root, near)
            placed[n] = Placed(root, setting, self._plan(n, own, setting))
            blocks[n] = shape if n != root else _block(stage, placed[n].plan, shape)
        return placed, list(self._costs(members, placed))

    def _costs(
        self, members: Sequence[int], placed: Mapping[int, Placed]
    ) -> Iterator[tuple[float, list[float]]]:
        last, (_, setting, plan) = self.stages[members[0]], placed[members[0]]
        block = _block(last, plan, setting.shape)
        tasks = (
            plan.columns.blocks
            * plan.rows.blocks
            * prod(ceil(setting.shape[n] / block[n]) for n in plan.batch)
        )
        threads = self._machine.threads if plan.is_parallel else 1
        # The busiest thread has whole blocks, and some of them may be fuller than the average.
        share = prod(
            min(x.block / prod(setting.shape[n] for n in dimension), 1)
            for x, dimension in zip((plan.columns, plan.rows), plan.axes[:2], strict=True)
        ) * prod(block[n] / setting.shape[n] for n in plan.batch)
        fullness = min(share * ceil(tasks / threads), 1)

        touched = self._touched(members, placed)
        level = self._machine.level(sum(touched.values()))
        # What a small block reads and writes is on its way while the block's other stages compute.
        streamed = sum(size for tensor, size in touched.items() if tensor not in setting.near)
        hidden = (
            (0.9 if plan.prefetch_block else 0.6)
            * min(_IN_FLIGHT / (streamed + 1), 1)
            * (len(members) > 1)
        )
        warm = set(setting.near).difference(last.tensors if self._kept(members[0]) else ())
        for n in reversed(members):
            stage, (_, own, tiled) = self.stages[n], placed[n]
            homes = tuple(
                level
                if x.tensor in warm or (own.is_attached and touched[x.tensor] >= x.size)
                else self._home_of(x.tensor)
                for x in stage.accesses
            )
            warm.update(x.tensor for x in stage.accesses)
            times = stage.extents[0] if n in self._recurrences else 1
            if times > 1 and own.is_attached:  # its steps are one more loop, and share cache lines
                inner = tiled.batch_block if tiled.batch else times
                tiled = tiled._replace(batch=(0, *tiled.batch), batch_block=inner)
                own, times = own._replace(shape=self._over_time(n, own.shape)), 1
            each = self._cost(n, tiled, own, homes)
            cycles = (
                (each.cycles - hidden * each.stalled)
                * (tasks if own.is_attached else 1)
                * max(fullness, 1 / threads)
                * times
            )
            cycles += each.packing / threads + LAUNCH_CYCLES * (each.packing > 0 and threads > 1)
            cycles += LAUNCH_CYCLES * tiled.is_parallel * times
            repeats = tasks * prod(own.shape) / prod(stage.extents) if own.is_attached else 1
            group = [len(members), log2(tasks), fullness * threads, log2(sum(touched.values()) + 1)]
            yield cycles, [*each.features, *group, threads, repeats]

    def _home_of(self, tensor: Tensor) -> int:
        """Between two calls, the rest of a model pushes a kernel's weights out of every cache."""
        return MEMORY if tensor in self._constants else self._home

    def _plan_of(self, n: int, options: Options, setting: Setting) -> Plan:
        knobs = zip(self.knobs[self._spans[n]], options, strict=True)
        choice = {name: values[position] for (_, name, values), position in knobs}
        return tiling.plan(self.stages[n], choice, setting)

    def _cost_of(self, n: int, plan: Plan, setting: Setting, homes: Sequence[int]) -> cost.Cost:
        stage = self.stages[n]
        places = {access.tensor: home for access, home in zip(stage.accesses, homes, strict=True)}
        return cost.estimate(stage, plan, setting, places, self._constants)

    def _region_of(self, n: int, blocks: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        """The extents of stage `n` that its readers need, given their own."""
        shape = list(self.stages[n].extents)
        for d in range(self.stages[n].rank):
            ends = []
            for (reader, load), block in zip(self._reads[n], blocks, strict=True):
                form, counts = (
                    Linear.of(load.indices[d]),
                    dict(zip(self.stages[reader].axes, block, strict=True)),
                )
                ends += [form.constant, form.constant + _span(form, counts) - 1]
            shape[d] = int(min(max(ends) - min(ends) + 1, shape[d]))
        return tuple(shape)


def _reads(
    tensors: Sequence[Tensor], readers: Sequence[StageAnalysis]
) -> Iterator[tuple[int, Load]]:
    for n, reader in enumerate(readers):
        for access in (*reader.operands, *reader.others):
            yield from ((n, load) for load in access.loads if access.tensor in tensors)


def _block(stage: StageAnalysis, plan: Plan, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The extent of each axis in one block. A block of joined axes needs the inner ones whole."""
    block = list(shape)
    for axis in plan.batch:
        block[axis] = plan.batch_block if axis == plan.batch[-1] else 1
    for dimension, length in zip(plan.axes[:2], (plan.columns.block, plan.rows.block), strict=True):
        if dimension:
            whole, rest = divmod(length, prod(shape[axis] for axis in dimension[1:]))
            block[dimension[0]] = min(whole + 2 * (rest > 0), shape[dimension[0]])
    return tuple(block)


def _span(form: Linear, counts: Mapping[Any, int]) -> float:
    """How many values `form` spans while each axis takes `counts` of its own."""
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
