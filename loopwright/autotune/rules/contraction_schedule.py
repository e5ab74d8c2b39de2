"""Carries out a contraction's plan with the public primitives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from loopwright.autotune.rules.access import Access, nominal
from loopwright.autotune.rules.contraction import Contraction, Plan, Tiling
from loopwright.ir.expr import Axis
from loopwright.ir.tensor import Tensor
from loopwright.ir.visit import loads
from loopwright.schedule import Schedule, Stage

_LONGEST_UNROLLED_WINDOW = 3


class _Loops(NamedTuple):
    block: Axis
    tile: Axis
    element: Axis


def apply(contraction: Contraction, plan: Plan, s: Schedule) -> list[Stage]:
    """Schedules the contraction, and returns the stages that it adds."""
    stage = s[contraction.op]
    output = stage.tensors[0]
    column_axis, row_axis = contraction.tile_axes(plan)
    batch = [x for x in stage.op.axis if x is not column_axis and x is not row_axis]
    window = [x for x in stage.op.reduce_axis if x is not contraction.depth_axis]

    tiled = {column_axis: _tile(stage, column_axis, plan.columns)}
    if row_axis is not None:
        tiled[row_axis] = _tile(stage, row_axis, plan.rows)
    order = list(tiled)[:: -1 if plan.rows_outside else 1]  # the outer tile's axis first
    depth_block, depth = stage.split(contraction.depth_axis, plan.depth.block)
    steps = [depth]
    if plan.depth.size > 1:
        steps = list(stage.split(depth, plan.depth.size))
        stage.unroll(steps[1])
    blocks = [*batch, *(loops.block for loops in tiled.values())]
    tiles = [tiled[axis].tile for axis in order]
    elements = [loops.element for loops in reversed(tiled.values())]
    stage.reorder(*blocks, depth_block, *tiles, *steps, *window, *elements)
    if window and nominal(window[-1].extent) <= _LONGEST_UNROLLED_WINDOW:
        stage.unroll(window[-1])
    if row_axis is not None:
        stage.unroll(elements[0])
    stage.vectorize(elements[-1])
    if plan.is_parallel:
        stage.parallel(stage.fuse(*blocks))
    if plan.prefetch_output:
        stage.prefetch(output, tiles[-1], 0)

    added = []
    for operand, packing in zip(contraction.operands, plan.packing, strict=True):
        tensor, used = operand.load.source, [axis for axis in order if axis in operand.strides]
        assert isinstance(tensor, Tensor)
        if packing != "no":
            reduced = {contraction.depth_axis: (depth_block, depth), **{x: (x,) for x in window}}
            axes = _layout(operand, batch, {x: tiled[x] for x in used}, reduced, column_axis)
            packed = s.pack(tensor, output, axes)
            added.append(s[packed])
            if packing == "block":  # as deep as it can go without being copied twice
                site = depth_block if not used or used[0] is not order[0] else tiled[used[-1]].tile
                s[packed].compute_at(stage, site)
            _copy(s[packed], plan.copy_rows, packing == "whole" and plan.is_parallel)
            tensor = packed if packing == "whole" else tensor
        if plan.prefetch_panel and used == order[:1]:
            stage.prefetch(tensor, tiles[0], 1)
    return added


def _tile(stage: Stage, axis: Axis, tiling: Tiling) -> _Loops:
    tiles, element = stage.split(axis, tiling.size)
    return _Loops(*stage.split(tiles, tiling.tiles), element)


def _layout(
    operand: Access,
    batch: list[Axis],
    tiled: Mapping[Axis, _Loops],
    reduced: Mapping[Axis, tuple[Axis, ...]],
    column_axis: Axis,
) -> list[Axis]:
    """The axes of a packed operand: those of its loops, in the order in which they run."""
    parts = [loops for axis, loops in reduced.items() if axis in operand.strides]
    steps = [loops[-1] for loops in parts]
    rows = [loops.element for axis, loops in tiled.items() if axis is not column_axis]
    columns = [loops.element for axis, loops in tiled.items() if axis is column_axis]
    # Rows are read one scalar at a time, so they may keep their direction, and copy as vectors.
    keeps_rows = not columns and any(map(operand.is_contiguous, reduced))
    return [
        *(axis for axis in batch if axis in operand.strides),
        *(loops.block for loops in tiled.values()),
        *(block for loops in parts for block in loops[:-1]),
        *(loops.tile for loops in tiled.values()),
        *([*rows, *steps] if keeps_rows else [*steps, *rows, *columns]),
    ]


def _copy(stage: Stage, side_by_side: int, is_parallel: bool) -> None:
    """Writes whole vectors, and reads the source as nearly in order as that allows."""
    *outer, last = stage.op.axis
    strides = {}
    for load in loads(*stage.op.body):
        strides.update(Access.of(load, outer).strides)
    neighbour = outer[-1] if outer else None
    outer.sort(key=lambda axis: -abs(strides.get(axis) or 0))
    inner = []
    if neighbour is not None and neighbour is not outer[-1] and side_by_side > 1:
        position = next(n for n, axis in enumerate(outer) if axis is neighbour)
        outer[position], rows = stage.split(neighbour, side_by_side)
        stage.unroll(rows)
        inner = [rows]
    stage.reorder(*outer, *inner, last)
    stage.vectorize(last)
    if is_parallel and outer:
        stage.parallel(stage.fuse(*outer[: max(len(outer) - 2, 1)]))
