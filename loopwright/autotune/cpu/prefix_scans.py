"""The rules for running sums and their kin, which are vectorized along their steps.

One long row is also divided among the threads. Of many rows, such as those of `cumsum(X, axis=-1)`,
each is scanned just before its reader needs it, so nothing is transposed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from loopwright.autotune.analysis.loops import fuse
from loopwright.autotune.analysis.sketch import Cost, Costs, Options, Replay
from loopwright.autotune.analysis.stage import ProgramAnalysis
from loopwright.ir.expr import ONE, as_int
from loopwright.ir.prefix import is_prefix_scan
from loopwright.ir.visit import loads
from loopwright.schedule import Stage

_STEPS_FOR_A_THREAD = 1 << 15  # of one row, to repay starting it twice
_LONG_ROW = 1024  # steps
_ELEMENTS_IN_A_TASK = 1 << 14


def is_one_row(scan: Stage) -> bool:
    """Whether a stage is a prefix scan of single numbers, with no reduction merged into it."""
    if not is_prefix_scan(scan.op) or scan.schedule[scan.op.updates[0]].op.reduction is not None:
        return False
    return all(extent is ONE for extent in scan.tensors[0].extents[1:])


def schedule_one_row(scan: Stage, program: ProgramAnalysis) -> None:
    (time,), machine = scan.loops, program.machine
    lanes = machine.target.vector_bytes // scan.tensors[0].type.bytes
    steps = 2**62 if (known := as_int(time.extent)) is None else known  # a symbolic row may be long
    threads = min(machine.threads, steps // _STEPS_FOR_A_THREAD)
    if threads > 1 and not scan.attach_point:
        blocks, time = scan.split(time, nparts=threads)
        scan.parallel(blocks)
    if steps >= 4 * lanes:
        scan.vectorize(scan.split(time, lanes)[1])


def is_along_rows(scan: Stage, program: ProgramAnalysis) -> bool:
    """Whether a prefix scan's steps lie along long rows, in its operands and in its only reader.

    Many short rows are faster transposed, with one in each lane. A symbolic row may be long.
    """
    if not is_prefix_scan(scan.op) or is_one_row(scan) or scan in program.schedule.output_stages:
        return False
    update = program.stages.get(program.schedule[scan.op.updates[0]])
    reader, *others = map(program.stages.get, program.readers[scan] or [scan])
    if others or not update or not reader or update.reduce_axes or not update.separable:
        return False
    if reader.scan or reader.reduce_axes or reader.rank < 2:
        return False
    steps, *counts = (as_int(x.extent) or math.inf for x in update.op.axis)
    if steps < (_LONG_ROW if math.prod(counts) >= update.lanes else 8 * update.lanes):
        return False

    time, (*rows, column) = update.op.axis[0], reader.op.axis
    terms = [x for x in loads(*update.op.body) if x.source not in scan.op.states]
    if not terms or any(time in i.variables for x in terms for i in x.indices[:-1]):
        return False
    places = (x.indices[1:] for x in loads(*reader.op.body) if x.source in scan.tensors)
    own = {x for x in rows if x.extent is not ONE}
    return all(own <= set(x) and not any(column in i.variables for i in x) for x in places)


class RowScanGroup:
    """The `StageGroup` of a stage and the scans along rows that it reads. Its knob is threads."""

    def __init__(self, program: ProgramAnalysis, reader: Stage, scans: Sequence[Stage]) -> None:
        self._reader, self._threads = reader, program.machine.threads
        self._costs = program.machine.costs
        self._updates = {x: program.stages[program.schedule[x.op.updates[0]]] for x in scans}
        self.stages = (reader, *(update.stage for update in self._updates.values()))
        self.knob_sizes = [min(self._threads, 2)]

    @property
    def ranking(self) -> list[Options]:
        return sorted([(n,) for n in range(self.knob_sizes[0])], key=self._cycles)

    def _cycles(self, options: Options) -> float:
        vectors = sum(x.elements / x.lanes for x in self._updates.values())
        serial = vectors * self._costs.scan_vector
        return serial / self._threads + self._costs.launch if options[0] else serial

    def estimate(self, options: Options) -> tuple[Options, Costs]:
        return options, [Cost(self._cycles(options))]

    def apply(self, options: Options, replay: Replay) -> None:
        reader, steps = (
            replay.stages[self._reader],
            sum(x.extents[0] for x in self._updates.values()),
        )
        *rows, column = reader.op.axis
        count = max(_ELEMENTS_IN_A_TASK // steps, 1)
        tasks, row = reader.split(fuse(reader, rows), count)
        if options[0]:
            reader.parallel(tasks)
        reader.vectorize(column)
        for original, update in self._updates.items():
            scan = replay.stages[original]
            scan.compute_at(reader, row)
            scan.vectorize(scan.split(scan.loops[0], update.lanes)[1])
