"""Analyses a normalized schedule: which stages run in a call, and which read which."""

from __future__ import annotations

from collections import defaultdict

from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.analysis.work import Sizes
from loopwright.ir.tensor import Compute
from loopwright.ir.visit import loads
from loopwright.schedule import Schedule, Stage
from loopwright.schedule.lowering.attach_points import AttachPoints
from loopwright.schedule.lowering.lower import foldable
from loopwright.schedule.primitives.inline import Inliner


class ProgramAnalysis:
    """The facts that the rules of both targets start from. Inlined stages are seen through."""

    def __init__(self, s: Schedule, machine: Machine, sizes: Sizes) -> None:
        self.schedule, self.machine, self.sizes = s, machine, sizes
        self.points = AttachPoints(s)
        self.scans = self.points.scans  # for each stage in the body of a scan, that scan
        self.folded = foldable(self.points).difference(s.output_stages)  # computed at build time
        self.inline = Inliner(s.stages, of_scans=False)
        self.stages: dict[Stage, StageAnalysis] = {}  # each reader comes before its producers
        self.readers: dict[Stage, list[Stage]] = defaultdict(list)
        for stage in (x for x in reversed(s.stages) if not x.is_inlined and x not in self.folded):
            body = self.inline(stage.name, stage.op.expressions)
            if isinstance(stage.op, Compute):
                op = Compute(stage.name, stage.op.axis, tuple(body))
                pins_time = stage in self.scans and not machine.target.gpu
                self.stages[stage] = StageAnalysis(op, stage.tensors, machine, sizes, pins_time)
            for producer in dict.fromkeys(s[load.source] for load in loads(*body)):  # type: ignore[index]
                self.readers[producer].append(stage)
