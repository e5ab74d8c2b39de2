"""The schedule of stages that no other rule claims: inlined, or else parallel and vectorized."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Set

from loopwright.autotune.machine import LAUNCH_CYCLES, Machine
from loopwright.autotune.rules.access import nominal, operation_count, size_in_bytes, volume
from loopwright.ir.expr import Load
from loopwright.ir.tensor import Compute
from loopwright.ir.visit import loads
from loopwright.schedule import Schedule, Stage

_VECTORS = 4  # of a reduction at once, to cover the latency of its combiner
_LONGEST_RUN = 1 << 16  # terms that one accumulator adds up before rounding shows
_ROW = 2048  # elements of an elementwise stage in one iteration of its parallel loop, at most


def inline_single_uses(schedule: Schedule, keep: Set[Stage], claimed: Set[Stage]) -> None:
    """Inlines the stages for which that repeats no work, except into the `claimed` ones."""
    uses: dict[Stage, list[Stage]] = defaultdict(list)
    stages = [stage for stage in schedule.stages if isinstance(stage.op, Compute)]
    for reader in schedule.stages:
        for load in loads(*reader.op.expressions):
            uses[schedule[load.source]].append(reader)  # type: ignore[index]
    for stage in stages:
        if stage in keep or stage.op.reduction is not None or len(uses[stage]) != 1:
            continue
        (reader,) = uses[stage]
        is_view = all(isinstance(value, Load) for value in stage.op.body)
        is_read_once = volume(reader.op.axis + reader.op.reduce_axis) <= 1.5 * volume(stage.op.axis)
        if reader not in claimed and (is_view or is_read_once):
            stage.compute_inline()


def cycles(op: Compute, machine: Machine) -> float:
    """A rough time for `op` under this rule, on one thread."""
    lanes = machine.target.vector_bytes / op.output(0).type.bytes
    steps = volume(op.axis + op.reduce_axis) / lanes
    traffic = sum(map(size_in_bytes, (*op.input_tensors, *op.outputs)))
    return max(steps * (1 + operation_count(*op.body) / 2), traffic / machine.bandwidth(traffic))


def apply(stage: Stage, machine: Machine) -> None:
    op: Compute = stage.op
    if len(op.reduce_axis) == 1 and nominal(op.reduce_axis[0].extent) > _LONGEST_RUN:
        runs, _ = stage.split(op.reduce_axis[0], _LONGEST_RUN)
        stage.schedule.rfactor(stage.tensors[0], runs)
        return
    outer, inner = list(op.axis), []
    is_rectangular = not any(
        x.extent.reads or x.extent.variables & set(op.axis) for x in op.reduce_axis
    )
    if outer and is_rectangular:
        lanes = machine.target.vector_bytes // op.output(0).type.bytes
        while len(outer) > 1 and nominal(outer[-1].extent) < lanes and _is_elementwise(op):
            outer[-2:] = [stage.fuse(*outer[-2:])]
        outer[-1], vector = stage.split(outer[-1], lanes * _VECTORS if op.reduce_axis else _ROW)
        stage.vectorize(vector)
        inner = [vector]
    stage.reorder(*outer, *op.reduce_axis, *inner)
    if outer and machine.threads > 1 and cycles(op, machine) > 2 * LAUNCH_CYCLES:
        stage.parallel(stage.fuse(*outer))


def _is_elementwise(op: Compute) -> bool:
    """Whether each load reads just the element being computed, so fused loops stay contiguous."""
    extents = op.output(0).extents
    return all(
        len(load.indices) == len(op.axis)
        and all(
            a is b
            for a, b in zip(
                (*load.indices, *load.source.extents), (*op.axis, *extents), strict=True
            )
        )
        for load in loads(*op.body)
    )
