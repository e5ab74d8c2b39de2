"""The rule for a scan in which each column rereads all its earlier rows, as in a triangular solve.

Each thread takes a panel of columns, which is one register tile wide and has a buffer of its own.
It goes down the panel in blocks of steps, so nearly all its work is a matrix product.
"""

from __future__ import annotations

from itertools import product
from math import ceil, prod

from loopwright.autotune.analysis.loops import fuse, reorder
from loopwright.autotune.analysis.sketch import Cost, Costs, Options, Replay
from loopwright.autotune.analysis.stage import ProgramAnalysis
from loopwright.autotune.analysis.work import Sizes
from loopwright.ir.tensor import Scan
from loopwright.schedule import Stage
from loopwright.schedule.lowering.attach_points import AttachPoints
from loopwright.schedule.primitives.schedule import schedule_of
from loopwright.schedule.primitives.step_blocks import blocked

_FEWEST_STEPS, _FEWEST_COLUMNS = 32, 4
_UNROLLED = 4  # terms
_RANKED = 4


def suits(scan: Stage, sizes: Sizes) -> bool:
    """Whether a stage is a scan that this rule applies to."""
    if not isinstance(scan.op, Scan) or blocked(scan, 1) is None:
        return False
    steps, *row = map(sizes, scan.tensors[0].extents)
    is_separate = len(row) in AttachPoints(schedule_of(scan)).separate(scan)
    return is_separate and steps >= _FEWEST_STEPS and row[-1] >= _FEWEST_COLUMNS


def has_buffer(scan: Stage) -> bool:
    """Whether `normalize` found that the rule suits a scan, and gave it a buffer of its own."""
    return scan.scope == "local" and blocked(scan, 1) is not None


class StepBlockGroup:
    """The `StageGroup` of a scan's update, and of the stage that copies the scan out.

    Its knobs are the tile, as (steps, vectors), and whether it uses threads.
    """

    def __init__(self, program: ProgramAnalysis, scan: Stage) -> None:
        self._scan, self._machine, self._sizes = scan, program.machine, program.sizes
        self._update = program.stages[program.schedule[scan.op.updates[0]]]
        self.stages = (*program.readers[scan], self._update.stage)
        free = program.machine.target.registers - 2
        held = self._update.accumulators
        self._tiles = [
            (steps, vectors)
            for vectors in (1, 2, 3, 4)
            for steps in (1, 2, 3, 4, 5, 6, 8, 12)
            if (steps * held + 1) * vectors <= free or steps == vectors == 1
        ]
        self.knob_sizes = [len(self._tiles), min(program.machine.threads, 2)]

    @property
    def ranking(self) -> list[Options]:
        every = product(*map(range, self.knob_sizes))
        return sorted(every, key=self._cycles)[:_RANKED]

    def estimate(self, options: Options) -> tuple[Options, Costs]:
        return options, [Cost(self._cycles(options))]

    def _cycles(self, options: Options) -> float:
        (steps, vectors), threads = self._tiles[options[0]], self._machine.threads ** options[1]
        length, *others, width = map(self._sizes, self._scan.tensors[0].extents)
        panels = prod(others) * ceil(width / (vectors * self._update.lanes))
        costs = self._machine.costs
        arithmetic = steps * vectors * self._update.step_cost / costs.arithmetic_ports
        term = max(arithmetic, costs.latency) + (1 + steps + vectors) / costs.issue_width
        panel = length * (length / 2 * term / steps + costs.scan_row + steps * vectors)
        return float(ceil(panels / threads) * panel) + costs.launch * options[1]

    def apply(self, options: Options, replay: Replay) -> None:
        steps, vectors = self._tiles[options[0]]
        scan, (out, update) = replay.stages[self._scan], map(replay.stages.get, self.stages)
        assert out and update
        rows, *others, columns = out.op.axis
        panels, lanes = out.split(columns, vectors * self._update.lanes)
        batch = [x for n, x in enumerate(others, 1) if n in self._update.independent]
        reorder(out, [*batch, panels, rows, *(x for x in others if x not in set(batch)), lanes])
        out.vectorize(lanes)
        scan.compute_at(out, panels := fuse(out, [*batch, panels]))
        if options[1]:
            out.parallel(panels)

        found = replay.schedule.block_steps(scan.tensors[0], steps)
        earlier = replay.schedule[found[0] if isinstance(found, tuple) else found]
        rows, *others, columns = earlier.op.axis
        terms, unrolled = earlier.split(earlier.op.reduce_axis[0], _UNROLLED)
        earlier.reorder(*others, terms, unrolled, rows, columns)
        earlier.unroll(unrolled)
        earlier.unroll(rows)
        earlier.vectorize(columns)
        update.reorder(*update.op.reduce_axis, update.op.axis[-1])
        update.vectorize(update.op.axis[-1])
