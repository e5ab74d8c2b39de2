"""What the rules offer for one set of stages: their clusters, and how to schedule them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.analysis.normalize import THRIFT, normalise
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.analysis.work import Sizes
from loopwright.autotune.cpu.fusion import FusionGroup, Placed, Recurrence
from loopwright.autotune.cpu.loops import Nest
from loopwright.autotune.cpu.packing import copy_quickly
from loopwright.ir.tensor import Compute, Scatter, Tensor
from loopwright.ir.visit import loads
from loopwright.schedule import Schedule, Stage, create_schedule
from loopwright.schedule.lowering.attach_points import AttachPoints
from loopwright.schedule.lowering.lower import foldable
from loopwright.schedule.primitives.inline import Inliner

_LARGEST_CLUSTER = 8  # stages; the time to search one grows with its square
_LARGEST_PREFETCH = 8 << 10  # bytes of one tensor, for the next block


def variants(outputs: Sequence[Tensor], machine: Machine, sizes: Sizes) -> list[Variant]:
    """One for each different set of stages that normalising can leave."""
    found: list[Schedule] = []
    for cheap in THRIFT:
        normalise(s := create_schedule(outputs), machine, sizes, cheap)
        found += [s] if all(s.trace.steps != other.trace.steps for other in found) else []
    return [Variant(s, machine, sizes) for s in found]


def _separate(sites: AttachPoints, stage: Stage) -> list[int]:
    """The axes along which the scan that `stage` is the one update of can go block by block.

    A reduction could pack the state, and with a copy in its cell a scan is computed whole.
    """
    scan = sites.scans.get(stage)
    if scan is None or scan.op.updates != stage.tensors or stage.op.reduction is not None:
        return []
    return sites.separate(scan)


class Variant:
    def __init__(self, s: Schedule, machine: Machine, sizes: Sizes) -> None:
        self._base, self._sizes = s, sizes
        sites = AttachPoints(s)
        self._positions = sites.rank  # a replay of the trace gives the stages in this order
        self._folded = foldable(sites).difference(s.output_stages)
        constants = frozenset(tensor for stage in self._folded for tensor in stage.tensors)
        stored = (x for stage in sites.stages if not stage.is_inlined for x in stage.tensors)
        size = sum(map(sizes.bytes, stored))
        home = max(machine.level(size / machine.threads), 3 * (machine.level(size) == 3))

        inline = Inliner(sites.stages, of_scans=False)
        members: dict[Stage, list[StageAnalysis]] = {}  # of each cluster, by its last stage
        readers: dict[Stage, set[Stage | None]] = defaultdict(set)  # the clusters that read a stage
        timed = frozenset(tensor for stage in sites.scans for tensor in stage.tensors)
        recurrences: dict[StageAnalysis, Recurrence] = {}
        for stage in reversed(sites.stages):
            if stage.is_inlined or stage in self._folded:
                continue
            body, last = inline(stage.name, stage.op.expressions), None
            if isinstance(stage.op, Compute):
                scan = sites.scans.get(stage)
                separate = _separate(sites, stage)
                (last, *others) = readers[scan or stage] or {None}
                is_own = others or (scan or stage) in s.output_stages or (scan and not separate)
                if is_own or last is None or len(members[last]) == _LARGEST_CLUSTER:
                    last = stage
                op = Compute(stage.name, stage.op.axis, tuple(body))
                analysis = StageAnalysis(op, stage.tensors, machine, sizes, is_step=bool(scan))
                members.setdefault(last, []).append(analysis)
                if scan:
                    results = scan.tensors if stage in s.updates else ()
                    recurrences[analysis] = Recurrence(timed, results, separate)
            for load in loads(*body):
                readers[s[load.source]].add(None if stage in sites.scans else last)  # type: ignore[index]
        self.clusters = [FusionGroup(x, constants, home, recurrences) for x in members.values()]

    def schedule(self, plans: Sequence[Sequence[Placed]]) -> Schedule:
        """`plans` has the stages of each cluster."""
        s = create_schedule(self._base.outputs).replay(self._base.trace.steps)
        stages = s.stages

        def own(tensor: Tensor) -> Tensor:
            return stages[self._positions[self._base[tensor]]].tensors[tensor.value_index]

        for cluster, placed in zip(self.clusters, plans, strict=True):
            nests: list[Nest] = []
            for n, (root, setting, plan) in enumerate(placed):
                analysis = cluster.stages[n]
                stage = s[own(analysis.tensors[0])]
                nests.append(Nest(stage, analysis, plan, setting))
                if setting.is_attached:
                    parent = s[own(cluster.stages[root].tensors[0])]
                    s[own(cluster.results(n)[0])].compute_at(parent, nests[root].top)
                operands = [own(operand.tensor) for operand in analysis.operands]
                nests[-1].feed(operands, self._sizes, placed[root].plan.is_parallel)
            for n, (_, _, plan) in enumerate(placed):
                for tensor in (
                    cluster.streamed(n, placed, _LARGEST_PREFETCH) if plan.prefetch_block else ()
                ):
                    s[own(cluster.stages[n].tensors[0])].prefetch(own(tensor), nests[n].top, 1)
        for old, stage in zip(self._positions, stages, strict=True):
            if old in self._folded and isinstance(stage.op, Compute) and not stage.is_inlined:
                copy_quickly(stage, self._sizes, 1, is_parallel=False)
            elif isinstance(stage.op, Scatter) and stage.loops and not stage.loops[-1].reduces:
                stage.vectorize(stage.loops[-1])
        return s
