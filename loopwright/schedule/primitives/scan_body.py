"""The body of a scan: the stages that run once for each time step.

They are ordinary stages, computed over the rows that one step needs. Their definitions are guarded
by the scan's axis, so that no primitive and no loose region can make them read a future row.
"""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import Load
from loopwright.ir.tensor import Compute, Operation, Scan, Tensor, axes_over
from loopwright.ir.visit import loads
from loopwright.schedule.primitives.rewrites import guard_reads
from loopwright.schedule.primitives.stage import Stage


def scans_of_operations(
    ops: Sequence[Operation], outputs: Sequence[Operation]
) -> dict[Operation, Scan]:
    """Maps each state and body operation to its scan, and refuses reads from outside the scan."""
    owners: dict[Operation, Scan] = {}
    for scan in (op for op in ops if isinstance(op, Scan)):
        for op in (*scan.body_ops, *(state.op for state in scan.states)):
            if owners.setdefault(op, scan) is not scan:
                raise LoopwrightError(f"{op.name} is part of two scans. Give each its own.")
    for op in ops:
        for tensor in op.input_tensors:
            if owners.get(tensor.op, op) not in (op, owners.get(op)):
                raise outside_error(tensor.op, owners[tensor.op], f"{op.name} cannot read it")
    for op in outputs:
        if op in owners:
            raise outside_error(op, owners[op], "it cannot be an output")
    return owners


def outside_error(op: Operation, scan: Scan, consequence: str) -> LoopwrightError:
    """Returns the error for a use of `op` from outside the scan that it belongs to."""
    return LoopwrightError(
        f"{op.name} exists only inside {scan.name}, so {consequence}.\n"
        "  Use a tensor that te.scan returns. To keep more, give the scan one more state."
    )


def guarded_by_time(op: Compute, scan: Scan) -> Compute:
    """Returns `op`, guarded to read nothing before the first step or after the current one."""
    row, now = op.axis[0], scan.scan_axis
    is_live = (now.begin <= row) & (row <= now)
    return op.mapped(lambda value: guard_reads(value, is_live))


def state_definition(scan: Scan, state: Tensor) -> Compute:
    """Defines a state as the rows of the scan's result that are written so far, and else zero."""
    axes = axes_over(state.extents)
    element = Load(scan.output(scan.states.index(state)), axes)
    return Compute(state.name, axes, (arith.guarded([axes[0] < scan.scan_axis], element),))


def independent_dimensions(
    scan: Scan, body: Sequence[Compute], stored: Sequence[Tensor]
) -> list[int]:
    """Returns the dimensions along which no element reads another's state, such as a batch.

    `body` defines the tensors that each step has `stored`, with the rest of the scan inlined.
    """
    first, *others = scan.states
    if any(x.extents != first.extents for x in others):
        return []
    inside = {*scan.states, *stored}
    reads = [(op, x) for op in body for x in loads(*op.body) if x.source in inside]
    dimensions = range(1, first.ndim)
    return [n for n in dimensions if all(load.indices[n] is op.axis[n] for op, load in reads)]


def scans_of_stages(stages: Sequence[Stage]) -> dict[Stage, Stage]:
    """Maps each stage that depends on a scan's time step to the scan's stage."""
    scans = [stage for stage in stages if isinstance(stage.op, Scan)]
    by_time = {scan.op.scan_axis: scan for scan in scans}
    owners = {
        scan.schedule[tensor]: scan
        for scan in scans
        for tensor in (*scan.op.states, *scan.op.updates)
    }
    for stage in stages if scans else ():
        timed = [
            by_time[x] for value in stage.op.expressions for x in value.variables if x in by_time
        ]
        timed += (owners[producer] for producer in stage.producers() if producer in owners)
        if timed and timed[0] is not stage:
            owners[stage] = timed[0]
    return owners
