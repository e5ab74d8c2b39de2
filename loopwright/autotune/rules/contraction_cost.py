"""Estimates the time of a contraction's plan from first principles, without lowering it.

The estimate ranks plans before anything is measured. Its parts are also the features from which
the learned model predicts what it gets wrong.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from loopwright.autotune.machine import LAUNCH_CYCLES, LINE_BYTES
from loopwright.autotune.rules.access import Access, nominal, size_in_bytes, volume
from loopwright.autotune.rules.contraction import Contraction, Packing, Plan
from loopwright.ir.tensor import Constant, Tensor

_PORTS = 2  # for vector arithmetic, and as many for loads
_ISSUE_WIDTH = 4.5
_LATENCY = 4  # of the combiner
_TILE_CYCLES = 30  # to start a tile's loop, and to mispredict its end
_PAGE_BYTES = 4096  # also the distance at which lines compete for a set of the level 1 cache
_WAYS = 8
_STREAMS = 8  # that the hardware prefetcher follows well


class Cost(NamedTuple):
    """Cycles. The others are on one thread, or for one step of the register tile, as named."""

    total: float
    step_arithmetic: float
    step_loads: float
    step_streaming: float
    kernel: float
    copying: float
    fetching: float
    output: float
    imbalance: float
    panel_bytes: float
    block_bytes: float


class _Traffic(NamedTuple):
    """What one operand costs."""

    loads: float  # in each step
    streaming: float  # cycles in each step to bring it to level 1, overlapped with the arithmetic
    fetching: float  # cycles in all, waiting for its first touch in each block
    copying: float  # cycles in all
    panel_bytes: float
    block_bytes: float


def estimate(contraction: Contraction, plan: Plan) -> Cost:
    op, machine = contraction.op, contraction.machine
    column_axis, row_axis = contraction.tile_axes(plan)
    batches = volume(x for x in op.axis if x is not column_axis and x is not row_axis)
    row_tiles = -(-nominal(row_axis.extent) // plan.rows.size) if row_axis is not None else 1
    column_tiles = -(-nominal(column_axis.extent) // plan.columns.size)
    tiles = batches * row_tiles * column_tiles
    vectors = plan.rows.size * -(-plan.columns.size // contraction.lanes)

    parts = [
        _traffic(contraction, plan, operand, packing, tiles)
        for operand, packing in zip(contraction.operands, plan.packing, strict=True)
    ]
    loads, streaming, fetching, copying, panel_bytes, block_bytes = map(
        sum, zip(*parts, strict=True)
    )
    operations = vectors * contraction.operations
    arithmetic = max(operations / _PORTS, _LATENCY * 1.1)
    issue = (operations + loads + 3 / plan.depth.size) / _ISSUE_WIDTH
    limits = (arithmetic, loads / _PORTS, issue, streaming)
    step = sum(limit**6 for limit in limits) ** (1 / 6)  # limits that are close add up a little
    if machine.level(panel_bytes) > 0:  # the outer tile's operands no longer stay in level 1
        step *= 1.02
    code = 1 + operations * plan.depth.size * 1e-4
    kernel = tiles * volume(op.reduce_axis) * step * code

    output = tiles * plan.depth.blocks * _tile_output(contraction, plan, vectors)
    tasks = batches * plan.columns.blocks * plan.rows.blocks
    threads = machine.threads if plan.is_parallel else 1
    # The busiest thread has whole blocks, and some of them may be fuller than the average.
    fullest = -(-tasks // threads) * plan.columns.tiles * plan.rows.tiles
    imbalance = min(fullest, tiles) * threads / tiles
    launches = plan.is_parallel * (1 + plan.packing.count("whole"))
    total = (kernel + copying + fetching + output) * imbalance / threads + launches * LAUNCH_CYCLES
    times = (arithmetic, loads, streaming, kernel, copying, fetching, output)
    return Cost(total, *times, imbalance, panel_bytes, block_bytes)


def features(contraction: Contraction, plan: Plan, cost: Cost) -> list[float]:
    """Numbers that mean the same for every contraction, so that what is learned carries over."""
    column_axis, _ = contraction.tile_axes(plan)
    packing = {True: 0, False: 0}
    for operand, how in zip(contraction.operands, plan.packing, strict=True):
        packing[column_axis in operand.strides] = ("no", "block", "whole").index(how)
    work = cost.kernel + cost.copying + cost.fetching + cost.output
    return [
        *(part / work for part in (cost.copying, cost.fetching, cost.output)),
        *(part / cost.step_arithmetic for part in (cost.step_loads, cost.step_streaming)),
        *(cost.total, cost.step_arithmetic, cost.imbalance, cost.panel_bytes, cost.block_bytes),
        *(*plan.columns, *plan.rows, *plan.depth, plan.depth.block, *packing.values()),
        *(plan.rows_outside, plan.copy_rows, plan.prefetch_output, plan.prefetch_panel),
        *(plan.is_parallel, column_axis is contraction.op.axis[-1], contraction.operations),
    ]


def _tile_output(contraction: Contraction, plan: Plan, vectors: int) -> float:
    """Cycles to merge one tile's accumulators into the output."""
    op, machine = contraction.op, contraction.machine
    later = op.axis[plan.column_axis + 1 :]
    if volume(later) > 1:  # its lanes are not neighbours in the output
        return _TILE_CYCLES + vectors * contraction.lanes * 3.0
    stored = plan.rows.size * max(plan.columns.size * contraction.element_bytes, LINE_BYTES)
    waiting = stored / machine.bandwidth(size_in_bytes(op.output(0)) / machine.threads)
    is_foreseen = plan.prefetch_output or (plan.rows_outside and plan.columns.tiles > 3)
    return (
        _TILE_CYCLES
        + vectors * 1.5
        + waiting * (0.4 if is_foreseen else 1.5)
        + plan.prefetch_output * plan.rows.size
    )


def _traffic(
    contraction: Contraction, plan: Plan, operand: Access, packing: Packing, tiles: int
) -> _Traffic:
    machine, source = contraction.machine, operand.load.source
    column_axis, row_axis = contraction.tile_axes(plan)
    has_columns, has_rows = column_axis in operand.strides, row_axis in operand.strides
    width = plan.columns.size if has_columns else 1
    height = plan.rows.size if has_rows else 1
    reduced = [axis for axis in contraction.op.reduce_axis if axis in operand.strides]
    steps = prod(
        plan.depth.block if x is contraction.depth_axis else nominal(x.extent) for x in reduced
    )

    # A panel serves one tile, and a block is what stays in cache from one outer tile to the next.
    inner, has_inner = (plan.columns, has_columns) if plan.rows_outside else (plan.rows, has_rows)
    outer, has_outer = (plan.rows, has_rows) if plan.rows_outside else (plan.columns, has_columns)
    step_bytes = width * height * source.type.bytes
    panel = step_bytes * steps
    block = panel * (inner.tiles if has_inner else 1)
    reuse = (1 if has_inner else inner.tiles) * (1 if has_outer else outer.tiles)
    fetched = tiles * plan.depth.blocks * panel / reuse

    # Memory is read in runs. Short ones waste their last line, and outrun the prefetcher.
    along_columns = has_columns and operand.is_contiguous(column_axis)
    along_depth = any(map(operand.is_contiguous, reduced))
    if along_depth and not along_columns:
        run = steps * source.type.bytes
    else:
        is_swept = has_inner and (packing != "no" or steps <= _STREAMS)
        run = (
            (width if along_columns else height)
            * source.type.bytes
            * (inner.tiles if is_swept else 1)
        )
    size = size_in_bytes(source)
    from_source = (1 + 3 * LINE_BYTES / run * (machine.level(size) > 1)) / machine.bandwidth(size)

    loads: float = height * -(-width // contraction.lanes)
    copying, footprint = 0.0, float(block)
    if packing == "no":
        if has_columns and not along_columns:
            loads = height * width * 2
        elif has_columns and nominal(column_axis.extent) % contraction.lanes:
            loads *= 1.3  # its vectors straddle cache lines
        footprint *= _crowding(operand, contraction, plan, along_depth)
        fetching = fetched * from_source * (0.7 if reuse > 1 else 0.1)
        if reuse == 1:
            footprint = size
    else:
        is_straight = along_columns if has_columns else along_depth or height >= contraction.lanes
        per_byte = (2 / contraction.lanes if is_straight else 1.5) / source.type.bytes
        per_byte *= 1.02 if plan.copy_rows == 1 else 1
        if packing == "block":
            copying, fetching = fetched * per_byte, fetched * from_source
        else:
            whole = volume(operand.strides) * source.type.bytes
            is_free = isinstance(source, Tensor) and isinstance(source.op, Constant)
            copying = 0 if is_free else whole * (per_byte + 2.5 / machine.bandwidth(whole + size))
            fetching = fetched * 0.5 / machine.bandwidth(whole)
    if plan.prefetch_panel and has_outer and not has_inner:
        fetching = fetching * 0.9 + fetched / LINE_BYTES
    is_resident = machine.level(footprint) == 0
    streaming = 0 if is_resident else step_bytes / machine.bandwidth(footprint)
    if packing == "no" and not along_depth and not is_resident:
        streaming *= 1.5 if reuse > 1 else 1 + 3 * LINE_BYTES / run
    return _Traffic(
        loads, streaming, fetching, copying, 0 if has_inner else panel, block * has_inner
    )


def _crowding(operand: Access, contraction: Contraction, plan: Plan, along_depth: bool) -> float:
    """How much more cache an operand takes unpacked, if its stride uses few of the cache's sets."""
    _, row_axis = contraction.tile_axes(plan)
    axis = row_axis if along_depth else contraction.depth_axis
    stride = abs(operand.strides.get(axis) or 0) if axis is not None else 0
    stride *= operand.load.source.type.bytes
    alignment = min(stride & -stride, _PAGE_BYTES)
    if along_depth:  # a few long rows compete only if they all fall on the same sets
        return 8 if alignment == _PAGE_BYTES and plan.rows.size > _WAYS // 2 else 1
    return max(alignment / max(plan.columns.size * contraction.element_bytes, LINE_BYTES), 1)
