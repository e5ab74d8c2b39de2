"""The cache model: estimates the bytes that a plan moves into each cache, and the wait for them.

Each loop of the nest touches more data than the one inside it. Data is reused in a cache up to the
first loop whose data overflows that cache. Each run of that loop loads all its data again.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from math import prod, sqrt
from operator import attrgetter
from typing import NamedTuple

from loopwright.autotune.analysis.access import Access, Dimension, Footprint
from loopwright.autotune.analysis.machine import LINE_BYTES
from loopwright.autotune.cpu.tiling import LoopPlan

_MOST_INTERLEAVED = 12  # streams, past which more cost no more
_LARGEST_COPY = 4  # in sizes of the level 2 cache; a larger packed block spills to memory
_BLOCK = 3  # the position in `_levels` of the loop that covers one block

MEMORY = 3  # the level after the caches

_occupied = attrgetter("occupied")


class Traffic(NamedTuple):
    waiting: Sequence[float]  # cycles, for the lines that come into each of the three caches
    copying: float  # cycles, for the packs that are made block by block
    footprints: Sequence[float]  # bytes of one tile, and of each loop around it
    touched: Sequence[Sequence[Footprint]]  # the same for each access, the output last


class _Loop(NamedTuple):
    """One loop of the nest, with the iterations of each axis that one run of it covers."""

    dimension: Dimension
    counts: tuple[float, ...]
    runs: float  # how many times it runs


def traffic(plan: LoopPlan, homes: Sequence[int], busy: float) -> Traffic:
    """Returns the memory costs of a stage whose arithmetic takes `busy` cycles.

    For each access, `homes` has the cache level that holds its tensor at the start, or `MEMORY`.
    """
    analysis, levels = plan.analysis, _levels(plan)
    costs, bandwidths = analysis.machine.costs, analysis.machine.bandwidths
    accesses = [*plan.packing, *[(x, "no") for x in (*analysis.others, analysis.output)]]
    boxes, last = [level.counts for level in levels], len(levels) - 1
    by_access = [list(map(x.box if how == "no" else x.packed_box, boxes)) for x, how in accesses]
    footprints = [sum(map(_occupied, column)) for column in zip(*by_access, strict=True)]
    strides = (x.stride(plan.axes.columns) for x in analysis.accesses)
    is_transpose = not analysis.depth and any(x not in (0, 1, -1) for x in strides)
    waiting, copying = [0.0, 0.0, 0.0], 0.0
    local = () if analysis.scan else plan.placement.local
    slides, rising = plan.slides or plan.placement.sliding, list(accumulate(footprints, max))
    overflows = [bisect_right(rising, capacity) for capacity in analysis.machine.capacities]
    for (access, how), home, touched in zip(accesses, homes, by_access, strict=True):
        copy_level, exposed, tile = last + 1, 1.0, touched[0]
        if how != "no" and plan.prefetches(access, how):  # unpacked rows gain nothing from one
            reach = busy / (touched[-1].bytes / bandwidths[home] + 1) / costs.overlap
            exposed -= _prefetch_saving(plan, touched[1]) * min(reach, 1)
        if how == "block":
            copy_level = _copy_level(access, levels)
            copying += _block_copy(plan, access, levels[copy_level], home, exposed)
            home, exposed = 0, 1
        reloading = copy_level  # an overflow inside this level makes the access load lines again
        if access.tensor in local and how == "no":  # each block, or each step, reuses the buffer
            reloading = 2 if slides else _BLOCK + 1
        run = touched[1 if tile.runs <= costs.streams else 0].run
        if is_transpose:  # a transpose has many misses in flight at once, so its runs act longer
            run = sqrt(touched[1].run * touched[2].run) * 2
        if analysis.scan and plan.placement.is_attached and access.tensor in plan.placement.local:
            run = touched[-1].bytes  # the block's buffer has its steps side by side
        ramp = costs.ramp / max(run, LINE_BYTES)
        interleaving = 1 + costs.stream_drag * (min(tile.runs, _MOST_INTERLEAVED) - 1)
        for cache, overflow in enumerate(overflows):
            if home <= cache and overflow >= reloading:
                continue
            level = min(overflow, last)
            slowness = interleaving * (
                (1 + ramp) * exposed if cache else 1 + ramp * costs.near_ramp
            )
            if how == "block" and cache and overflow == reloading - 1:
                slowness *= costs.copy_readback
            if overflow <= 1 and tile.run < LINE_BYTES < touched[2].run:
                slowness *= 1 + costs.eviction_drag
            if access is analysis.output:
                is_rewritten = cache and plan.depth.blocks > 1
                slowness *= 1 + (costs.rewrite_drag if is_rewritten else costs.write_drag)
            elif cache + 1 == MEMORY and _is_reused(plan, access, levels[1 : level + 1]):
                slowness *= 1 + costs.burst_drag
            moved = touched[level].bytes * levels[level].runs
            waiting[cache] += moved * slowness / bandwidths[cache + 1]
    return Traffic(waiting, copying, footprints, by_access)


def copy_cycles(plan: LoopPlan, operand: Access) -> float:
    """Returns the cycles to pack one byte of `operand`, not counting waits for memory."""
    analysis, has_columns = plan.analysis, operand.uses(plan.axes.columns)
    vector = plan.axes.columns if has_columns and not plan.axes.on_depth else analysis.depth
    costs = analysis.machine.costs
    across = costs.transpose if 1 in operand.strides else analysis.lanes
    per_vector = costs.copy if operand.stride(vector) == 1 else across
    if plan.axes.on_depth and operand.stride(vector) != 1:
        # The copy walks the whole depth for each tile, and uses little of each cache line.
        tile = plan.columns if has_columns else plan.rows
        per_vector += costs.column_miss * analysis.lanes / tile.size
    per_byte = per_vector / analysis.lanes / (4 if analysis.dot else operand.tensor.type.bytes)
    return per_byte * (1 + costs.stream_drag * (plan.copy_rows == 1))


def _levels(plan: LoopPlan) -> list[_Loop]:
    """Returns the loops from one tile outwards. The outer batch axes come last, as one loop."""
    placement, counts = plan.placement, plan.counts
    columns, rows, depth, batch = range(4)
    dimensions = plan.axes.columns, plan.axes.rows, plan.analysis.depth, plan.batch[-1:]
    lengths = [plan.columns.size, plan.rows.size, plan.depth.block, 1]
    whole = list(map(placement.length, dimensions))
    tiles = [(columns, plan.columns.block), (rows, plan.rows.block)]
    growth = [*tiles[:: 1 if plan.rows_outside else -1], (batch, plan.batch_block)]
    growth += [(x, whole[x]) for x in (depth, rows, columns, batch)]
    outer = placement.length(plan.batch[:-1])
    trips = [max(a / b, 1) for a, b in zip(whole, lengths, strict=True)]
    levels = [_Loop((), counts(tuple(lengths)), outer * prod(trips))]
    for n, length in growth:
        length = min(length, whole[n])
        if length == lengths[n] and len(levels) > _BLOCK:
            continue
        is_loop = length > lengths[n]
        lengths[n], trips[n] = length, max(whole[n] / length, 1)
        levels.append(_Loop(dimensions[n] * is_loop, counts(tuple(lengths)), outer * prod(trips)))
    return [*levels, _Loop(plan.batch[:-1], placement.shape, 1)] if outer > 1 else levels


def _copy_level(operand: Access, levels: Sequence[_Loop]) -> int:
    """Returns the index in `levels` of a block's outermost loop that reuses `operand`, or 0."""
    loops = (n for n in (3, 2, 1) if levels[n].dimension)
    return next((n for n in loops if not operand.uses(levels[n].dimension)), 0)


def _prefetch_saving(plan: LoopPlan, panel: Footprint) -> float:
    """Returns the share of the wait that a prefetch saves. Nothing prefetches the first panel."""
    machine = plan.analysis.machine
    has_room = 2 * panel.bytes < machine.capacities[1]
    return has_room * min(machine.costs.prefetched, 1) * (1 - 0.3 / plan.outer.tiles)


def _is_reused(plan: LoopPlan, access: Access, levels: Sequence[_Loop]) -> bool:
    loops = (level.dimension for level in levels if level.dimension)
    return access in plan.analysis.operands and not all(map(access.uses, loops))


def _block_copy(plan: LoopPlan, operand: Access, loop: _Loop, home: int, exposed: float) -> float:
    """Returns the cycles to pack `operand` block by block. No arithmetic hides those reads."""
    source, machine = operand.box(loop.counts), plan.analysis.machine
    ramp = machine.costs.ramp / max(source.run, LINE_BYTES) * (home > 1)
    slowness = (1 + machine.costs.copy_drag) * exposed * (1 + ramp)
    reading = source.bytes * slowness / machine.bandwidths[home]
    size, each = operand.packed_box(loop.counts).run, copy_cycles(plan, operand)
    if size > _LARGEST_COPY * machine.capacities[1]:
        each += 4 / machine.bandwidths[MEMORY]  # each thread's copy evicts those of the others
    return loop.runs * (reading + size * each)
