"""Lists the sketches of a program on a CPU: its normalized stages, divided into fusion groups."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.analysis.sketch import Replay, Sketch, StageGroup
from loopwright.autotune.analysis.stage import ProgramAnalysis, StageAnalysis
from loopwright.autotune.analysis.work import Sizes
from loopwright.autotune.cpu import prefix_scans, step_blocks
from loopwright.autotune.cpu.fusion import FusionGroup
from loopwright.autotune.cpu.normalize import normalize
from loopwright.autotune.cpu.packing import schedule_copy
from loopwright.autotune.cpu.prefix_scans import RowScanGroup
from loopwright.autotune.cpu.scatters import ScatterGroup
from loopwright.autotune.cpu.step_blocks import StepBlockGroup
from loopwright.ir.tensor import Compute, Loops, Scan, Scatter, Tensor
from loopwright.schedule import Schedule, Stage, create_schedule

_CHEAP = (2, 6)  # the costs of a stage up to which inlining always pays, and is worth a try
_LARGEST_GROUP = 12  # stages; the time to search a group grows with the square of its size


def cpu_sketches(outputs: Sequence[Tensor], machine: Machine, sizes: Sizes) -> Iterator[Sketch]:
    """Yields a sketch for each distinct set of stages that normalizing can leave."""
    traces = []
    for cheap in _CHEAP:
        normalize(s := create_schedule(outputs), machine, sizes, cheap)
        if s.trace.steps not in traces:
            traces.append(s.trace.steps)
            yield sketch_of(s, machine, sizes)


def sketch_of(s: Schedule, machine: Machine, sizes: Sizes) -> Sketch:
    """Divides the stages of a normalized schedule into groups. Sizes do not change which."""
    program = ProgramAnalysis(s, machine, sizes)
    scatters = (x for x in s.stages if isinstance(x.op, Scatter) and x not in program.folded)
    scans = list(_scan_groups(program))
    groups: list[StageGroup] = [
        *_fusion_groups(program, {stage for group in scans for stage in group.stages}),
        *scans,
        *(ScatterGroup(program, x) for x in scatters),
    ]
    return Sketch(program, groups, _finish)


def _scan_groups(program: ProgramAnalysis) -> Iterator[StepBlockGroup | RowScanGroup]:
    """Yields a group for the scans that have a rule of their own, each with its reader."""
    along_rows: dict[Stage, list[Stage]] = defaultdict(list)
    for scan in program.schedule.stages:
        if not isinstance(scan.op, Scan) or scan in program.folded:
            continue
        if step_blocks.has_buffer(scan):
            yield StepBlockGroup(program, scan)
        elif prefix_scans.is_along_rows(scan, program):
            along_rows[program.readers[scan][0]].append(scan)
    yield from (RowScanGroup(program, *pair) for pair in along_rows.items())


def _fusion_groups(program: ProgramAnalysis, taken: set[Stage]) -> list[FusionGroup]:
    s, machine = program.schedule, program.machine
    members: dict[Stage, list[StageAnalysis]] = defaultdict(list)  # by the group's last stage
    group_of: dict[Stage, Stage] = {}  # omits a scan that is alone, as nothing is attached in one
    for stage, analysis in program.stages.items():
        if stage in taken:
            continue
        scan, separable = analysis.scan, analysis.separable
        last, *others = {group_of.get(x) for x in program.readers[scan or stage]} or {None}
        is_alone = others or (scan or stage) in s.output_stages or (scan and not separable)
        is_alone = is_alone or not analysis.rank  # every block would compute all of it
        if is_alone or last is None or len(members[last]) == _LARGEST_GROUP:
            last = stage
        members[last].append(analysis)
        if not scan or last is not stage:
            group_of[stage] = last
        if scan and last is not stage and _reads_only_for_its_steps(program, scan, stage):
            group_of[scan] = last

    stored = (x for stage in s.stages if not stage.is_inlined for x in stage.tensors)
    size = sum(map(program.sizes.bytes, stored))
    home = max(machine.level(size / machine.threads), 3 * (machine.level(size) == 3))
    return [FusionGroup(x, home) for x in members.values()]


def _reads_only_for_its_steps(program: ProgramAnalysis, scan: Stage, update: Stage) -> bool:
    """Whether the update too reads each stage that the scan's first rows are computed from."""
    readers = (x for stage, x in program.readers.items() if isinstance(stage.op, Loops))
    return all(update in own for own in readers if scan in own)


def _finish(program: ProgramAnalysis, replay: Replay) -> None:
    """Schedules the stages that are folded at build time, and the running sums."""
    for original, stage in replay.stages.items():
        if original in program.folded and isinstance(stage.op, Compute) and not stage.is_inlined:
            schedule_copy(stage, program.sizes, 1, is_parallel=False)
        elif prefix_scans.is_one_row(stage):
            prefix_scans.schedule_one_row(stage, program)
