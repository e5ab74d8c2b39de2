"""Schedules the stages that only copy: those that `pack` adds, and those folded at build time."""

from __future__ import annotations

from loopwright.autotune.analysis.access import accesses
from loopwright.autotune.analysis.loops import fuse, reorder
from loopwright.autotune.analysis.work import Sizes
from loopwright.ir.expr import Axis, as_int
from loopwright.ir.visit import loads
from loopwright.schedule import Stage

_TRANSPOSED_ROWS = 8


def schedule_copy(stage: Stage, sizes: Sizes, side_by_side: int, is_parallel: bool) -> None:
    """Makes a copy write whole vectors, and read its source as nearly in order as that allows.

    It reads `side_by_side` rows of the source at once, or 8 if it transposes.
    """
    axes, inner = stage.op.axis, list[Axis]()
    if not axes or stage.op.reduction is not None:
        return
    *outer, last = axes
    if outer and (group := as_int(last.extent)) and group * stage.tensors[0].type.bytes <= 4:
        # The few terms that an intrinsic takes in each lane would fill no vector.
        stage.vectorize(fuse(stage, [outer.pop(), last]))
        if is_parallel and outer:
            stage.parallel(fuse(stage, outer[: max(len(outer) - 1, 1)]))
        return
    sources = accesses(loads(*stage.op.body), axes, sizes)
    strides = {
        axis: max((abs(x.strides[n]) for x in sources), default=0) for n, axis in enumerate(axes)
    }
    neighbour = outer[-1] if outer else None
    outer.sort(key=lambda axis: -strides[axis])
    if neighbour is not None and strides[last] > 1 and strides[outer[-1]] == 1:
        neighbour, side_by_side = outer[-1], _TRANSPOSED_ROWS
    elif neighbour is not None and neighbour is outer[-1]:
        neighbour = None
    if neighbour is not None and side_by_side > 1:
        position = next(n for n, axis in enumerate(outer) if axis is neighbour)
        outer[position], rows = stage.split(neighbour, side_by_side)
        inner = [rows]
    reorder(stage, [*outer, *inner, last])
    for axis in inner:
        stage.unroll(axis)
    stage.vectorize(last)
    if is_parallel and outer:
        stage.parallel(fuse(stage, outer[: max(len(outer) - 2, 1)]))
