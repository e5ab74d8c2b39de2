"""The cache model: estimates the bytes that a plan moves into each cache, and the wait for them.

Each loop of the nest touches more data than the one inside it. Data is reused in a cache up to the
first loop whose data overflows that cache. Each run of that loop loads all its data again.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod, sqrt
from typing import NamedTuple

from loopwright.autotune.analysis.access import Access, Dimension, Footprint
from loopwright.autotune.analysis.machine import LINE_BYTES
from loopwright.autotune.cpu.tiling import LoopPlan, Packing

PAGE_BYTES = 4096  # also the distance at which lines compete for a set of the level 1 cache
WAYS = 8
_INTERLEAVING = 0.03  # the slowdown for each further stream that is read at the same time
_MOST_INTERLEAVED = 12  # streams, past which more cost no more
_LARGEST_COPY = 4  # in sizes of the level 2 cache; a larger packed block spills to memory
_RAMP = 3 * LINE_BYTES  # how far into a run the hardware prefetcher starts to help
_MISS_CYCLES = 16  # for each line of a walk down a column
_PREFETCHED = 0.8  # the share of the wait for a panel that a prefetch saves
_OVERLAP = 4  # cycles of arithmetic that it takes to hide one of streaming

_BLOCK = 3  # the position in `_levels` of the loop that covers one block

MEMORY = 3  # the level after the caches


class Traffic(NamedTuple):
    waiting: Sequence[float]  # cycles, for the lines that come into each of the three caches
    copying: float  # cycles, for the packs that are made block by block
    footprints: Sequence[float]  # bytes of one tile, one run of the inner tiles, and one block


class _Loop(NamedTuple):
    """One loop of the nest, with the iterations of each axis that one run of it covers."""

    dimension: Dimension
    counts: Sequence[float]
    runs: float  # how many times it runs


def traffic(plan: LoopPlan, homes: Sequence[int], busy: float) -> Traffic:
    """Returns the memory costs of a stage whose arithmetic takes `busy` cycles.

    For each access, `homes` has the cache level that holds its tensor at the start, or `MEMORY`.
    """
    analysis, core, levels = plan.analysis, plan.analysis.machine.core, _levels(plan)
    accesses = list(plan.packing)
    accesses += ((x, "no") for x in (*analysis.others, analysis.output))
    by_access = [
        [
            x.footprint(level.counts) if how == "no" else Footprint(x.volume(level.counts), 1, 0)
            for level in levels
        ]
        for x, how in accesses
    ]
    footprints = [sum(map(_occupied_bytes, column)) for column in zip(*by_access, strict=True)]
    strides = (x.stride(plan.axes.columns) for x in analysis.accesses)
    is_transpose = not analysis.depth and any(x not in (0, 1, -1) for x in strides)
    waiting, copying = [0.0, 0.0, 0.0], 0.0
    local = () if analysis.scan else plan.placement.local
    slides = plan.slides or plan.placement.sliding
    overflows = [
        next((n for n, size in enumerate(footprints) if size > capacity), len(levels))
        for capacity in analysis.machine.capacities
    ]
    for (access, how), home, touched in zip(accesses, homes, by_access, strict=True):
        copy_level = len(levels)
        reach = busy / (touched[-1].bytes / core.bytes_per_cycle[home] + 1) / _OVERLAP
        exposed = 1 - _prefetch_saving(plan, access, how, touched[1]) * min(reach, 1)
        if how == "block":
            copy_level = _copy_level(access, levels)
            copying += _block_copy(plan, access, levels[copy_level], home, exposed)
            home, exposed = 0, 1
        reloading = copy_level  # an overflow inside this level makes the access load lines again
        if access.tensor in local and how == "no":  # each block, or each step, reuses the buffer
            reloading = 2 if slides else _BLOCK + 1
        run = touched[1 if touched[0].runs <= core.streams else 0].run
        if is_transpose:  # a transpose has many misses in flight at once, so its runs act longer
            run = sqrt(touched[1].run * touched[2].run) * 2
        if analysis.scan and plan.placement.is_attached and access.tensor in plan.placement.local:
            run = touched[-1].bytes  # the block's buffer has its steps side by side
        for cache, overflow in enumerate(overflows):
            is_hidden = how == "block" and cache > 0 and core.hides_copies
            if home > cache or overflow < reloading - is_hidden:
                level = min(overflow, len(levels) - 1)
                moved = touched[level].bytes * levels[level].runs
                slowness = 1 + _RAMP / max(run, LINE_BYTES) * (1 if cache else 0.2)
                if overflow <= 1 and touched[0].run < LINE_BYTES < touched[2].run:
                    slowness *= 2  # a line is evicted before the rest of it is used
                slowness *= 1 + _INTERLEAVING * (min(touched[0].runs, _MOST_INTERLEAVED) - 1)
                if access is analysis.output:  # its lines are read too, again for each depth block
                    slowness *= 3.2 if cache and plan.depth.blocks > 1 else 1.6
                elif cache + 1 == MEMORY and _is_reused(plan, access, levels[1 : level + 1]):
                    slowness *= core.burst
                slowness *= exposed if cache else 1
                waiting[cache] += moved * slowness / core.bytes_per_cycle[cache + 1]
    return Traffic(waiting, copying, [footprints[n] for n in (0, 1, 3)])


def copy_cycles(plan: LoopPlan, operand: Access) -> float:
    """Returns the cycles to pack one byte of `operand`, not counting waits for memory."""
    analysis, has_columns = plan.analysis, operand.uses(plan.axes.columns)
    vector = plan.axes.columns if has_columns and not plan.axes.on_depth else analysis.depth
    across = analysis.machine.core.transpose_cycles if 1 in operand.strides else analysis.lanes
    per_vector = 1.5 if operand.stride(vector) == 1 else across
    if plan.axes.on_depth and operand.stride(vector) != 1:
        # The copy walks the whole depth for each tile, and uses little of each cache line.
        tile = plan.columns if has_columns else plan.rows
        per_vector += _MISS_CYCLES * analysis.lanes / tile.size
    per_byte = per_vector / analysis.lanes / (4 if analysis.dot else operand.tensor.type.bytes)
    return per_byte * (1.02 if plan.copy_rows == 1 else 1)


def _levels(plan: LoopPlan) -> list[_Loop]:
    """Returns the loops from one tile outwards, over columns, rows, depth and batch (c, r, d, b).

    The outer batch axes come last, as one loop.
    """
    placement, (columns, rows, _) = plan.placement, plan.axes
    dimensions = {"c": columns, "r": rows, "d": plan.analysis.depth, "b": plan.batch[-1:]}
    lengths = {"c": plan.columns.size, "r": plan.rows.size, "d": plan.depth.block, "b": 1}
    whole = {name: placement.length(dimension) for name, dimension in dimensions.items()}
    tiles = [("c", plan.columns.block), ("r", plan.rows.block)][:: 1 if plan.rows_outside else -1]
    growth = [("b", 1), *tiles, ("b", plan.batch_block), *((x, whole[x]) for x in "drcb")]
    outer = placement.length(plan.batch[:-1])
    levels: list[_Loop] = []
    for name, length in growth:
        length = min(length, whole[name])
        if length == lengths[name] and len(levels) > 3:
            continue
        lengths[name] = length
        counts = plan.counts(lengths["c"], lengths["r"], lengths["d"])
        for axis in dimensions["b"]:
            counts[axis] = lengths["b"]
        runs = outer * prod(max(whole[x] / lengths[x], 1) for x in whole)
        is_loop = bool(levels) and runs < levels[-1].runs
        levels.append(_Loop(dimensions[name] if is_loop else (), counts, runs))
    return [*levels, _Loop(plan.batch[:-1], placement.shape, 1)] if outer > 1 else levels


def _copy_level(operand: Access, levels: Sequence[_Loop]) -> int:
    """Returns the index in `levels` of a block's outermost loop that reuses `operand`, or 0."""
    loops = (n for n in (3, 2, 1) if levels[n].dimension)
    return next((n for n in loops if not operand.uses(levels[n].dimension)), 0)


def _prefetch_saving(plan: LoopPlan, operand: Access, how: Packing, panel: Footprint) -> float:
    """Returns the share of the wait that a prefetch saves. Unpacked rows gain nothing from one."""
    has_room = 2 * panel.bytes < plan.analysis.machine.capacities[1]
    is_ahead = how != "no" and has_room and plan.prefetches(operand, how)
    return is_ahead * _PREFETCHED * (1 - 0.3 / plan.outer.tiles)


def _is_reused(plan: LoopPlan, access: Access, levels: Sequence[_Loop]) -> bool:
    loops = (level.dimension for level in levels if level.dimension)
    return access in plan.analysis.operands and not all(map(access.uses, loops))


def _block_copy(plan: LoopPlan, operand: Access, loop: _Loop, home: int, exposed: float) -> float:
    """Returns the cycles to pack `operand` block by block. No arithmetic hides those reads."""
    source, core = operand.footprint(loop.counts), plan.analysis.machine.core
    slowness = 1.5 * exposed * (1 + _RAMP / max(source.run, LINE_BYTES) * (home > 1))
    reading = source.bytes * slowness / core.bytes_per_cycle[home]
    size, each = operand.volume(loop.counts), copy_cycles(plan, operand)
    if size > _LARGEST_COPY * plan.analysis.machine.capacities[1]:
        each += 4 / core.bytes_per_cycle[MEMORY]  # each thread's copy evicts those of the others
    return loop.runs * (reading + size * each)


def _occupied_bytes(footprint: Footprint) -> float:
    """Returns the cache space that a footprint needs. A power-of-two pitch uses only a few sets."""
    alignment = min(footprint.pitch & -footprint.pitch, PAGE_BYTES)
    if footprint.runs <= WAYS - 2 or alignment <= footprint.run:
        return footprint.bytes
    return footprint.runs * max(alignment, LINE_BYTES)
