"""Estimates the bytes that a plan moves into each cache, and the cycles that it waits for them.

Going out through the loops of the nest, the data that they touch grows. Up to the first loop whose
data overflows a cache, everything is reused there. Each run of that loop loads it all again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod, sqrt
from typing import NamedTuple

from loopwright.autotune.analysis.access import Access, Dimension, Extent
from loopwright.autotune.analysis.machine import LINE_BYTES
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.cpu.tiling import Packing, Plan, Setting
from loopwright.ir.tensor import Tensor

_PAGE_BYTES = 4096  # also the distance at which lines compete for a set of the level 1 cache
WAYS = 8
_INTERLEAVING = 0.03  # what each further stream costs
_MOST_INTERLEAVED = 12  # streams, past which more cost no more
_LARGEST_COPY = 4  # times the level 2 cache
_RAMP = 3 * LINE_BYTES  # of a run, that go by before the prefetcher helps
_MISS_CYCLES = 16  # for each line of a walk down a column
_PREFETCHED = 0.8  # of the wait for a panel, that asking for it a tile ahead saves
_OVERLAP = 4  # cycles of arithmetic that it takes to hide one of streaming

MEMORY = 3  # the level after the caches
Homes = Mapping[Tensor, int]
"""The level of memory in which each tensor is when the stage starts."""


class Traffic(NamedTuple):
    waiting: Sequence[float]  # cycles, for the lines that come into each of the three caches
    copying: float  # cycles, for the packs that are made block by block
    footprints: Sequence[float]  # bytes of one tile, one run of the inner tiles, and one block


class _Level(NamedTuple):
    """A loop of the nest, with all that is inside it."""

    dimension: Dimension
    counts: Sequence[float]
    runs: float  # how many times it runs


def traffic(
    analysis: StageAnalysis, plan: Plan, setting: Setting, homes: Homes, busy: float
) -> Traffic:
    """The stage's arithmetic takes `busy` cycles."""
    levels = _levels(analysis, plan, setting)
    accesses, core = analysis.accesses, analysis.machine.core
    packings: list[Packing] = [*plan.packing]
    packings += ("no" for _ in accesses[len(packings) :])
    extents = [
        [
            x.extent(level.counts) if how == "no" else Extent(x.volume(level.counts), 1, 0)
            for level in levels
        ]
        for x, how in zip(accesses, packings, strict=True)
    ]
    footprints = [sum(map(_crowded, column)) for column in zip(*extents, strict=True)]
    strides = (x.stride(plan.axes.columns) for x in accesses)
    is_transpose = not analysis.depth and any(x not in (0, 1, -1) for x in strides)
    waiting, copying = [0.0, 0.0, 0.0], 0.0
    overflows = [
        next((n for n, size in enumerate(footprints) if size > capacity), len(levels))
        for capacity in analysis.machine.capacities
    ]
    for access, how, touched in zip(accesses, packings, extents, strict=True):
        home, site = homes[access.tensor], len(levels)
        reach = busy / (touched[-1].bytes / core.bytes_per_cycle[home] + 1) / _OVERLAP
        exposed = 1 - _saved(analysis, plan, access, how, touched[1]) * min(reach, 1)
        if how == "block":
            site = _site(access, levels)
            copying += _copy(analysis, plan, access, levels[site], home, exposed)
            home, exposed = 0, 1
        run = touched[1 if touched[0].runs <= core.streams else 0].run
        if is_transpose:  # it has no sums to wait for, and many misses in flight at once
            run = sqrt(touched[1].run * touched[2].run) * 2
        for cache, overflow in enumerate(overflows):
            is_hidden = how == "block" and cache > 0 and core.hides_copies
            if home > cache or overflow < site - is_hidden:
                level = min(overflow, len(levels) - 1)
                moved = touched[level].bytes * levels[level].runs
                slowness = 1 + _RAMP / max(run, LINE_BYTES) * (1 if cache else 0.2)
                if overflow <= 1 and touched[0].run < LINE_BYTES < touched[2].run:
                    slowness *= 2  # a line is evicted before the rest of it is used
                slowness *= 1 + _INTERLEAVING * (min(touched[0].runs, _MOST_INTERLEAVED) - 1)
                if access is analysis.output:  # it is read in too, and a later block waits for it
                    slowness *= 3.2 if cache and plan.depth.blocks > 1 else 1.6
                elif cache + 1 == MEMORY and _is_reused(analysis, access, levels[1 : level + 1]):
                    slowness *= core.burst
                slowness *= exposed if cache else 1
                waiting[cache] += moved * slowness / core.bytes_per_cycle[cache + 1]
    return Traffic(waiting, copying, [footprints[n] for n in (0, 1, 3)])


def copy_cycles(analysis: StageAnalysis, plan: Plan, operand: Access) -> float:
    """To copy a byte of `operand`, apart from waiting for memory."""
    vector = (
        plan.axes.columns
        if operand.uses(plan.axes.columns) and not plan.axes.on_depth
        else analysis.depth
    )
    across = analysis.machine.core.transpose_cycles if 1 in operand.strides else analysis.lanes
    per_vector = 1.5 if operand.stride(vector) == 1 else across
    if plan.axes.on_depth and operand.stride(vector) != 1:
        # It goes down all the depth for each tile, and takes only a few elements of each line.
        tile = plan.columns if operand.uses(plan.axes.columns) else plan.rows
        per_vector += _MISS_CYCLES * analysis.lanes / tile.size
    return (
        per_vector
        / analysis.lanes
        / operand.tensor.type.bytes
        * (1.02 if plan.copy_rows == 1 else 1)
    )


def _levels(analysis: StageAnalysis, plan: Plan, setting: Setting) -> list[_Level]:
    """From one tile out to the whole stage. The loops of the batch axes come last, as one."""
    shape, (columns, rows, _) = setting.shape, plan.axes
    lengths: dict[str, float] = {
        "c": plan.columns.size,
        "r": plan.rows.size,
        "d": plan.depth.block,
        "b": 1,
    }
    whole = {"c": prod(shape[n] for n in columns), "r": prod(shape[n] for n in rows)}
    whole |= {
        "d": analysis.length(analysis.depth),
        "b": shape[plan.batch[-1]] if plan.batch else 1,
    }
    dimensions = {"c": columns, "r": rows, "d": analysis.depth, "b": plan.batch[-1:]}
    tiles = [("c", plan.columns.block), ("r", plan.rows.block)][:: 1 if plan.rows_outside else -1]
    growth = [("b", 1), *tiles, ("b", plan.batch_block), *((x, whole[x]) for x in "drcb")]
    outer = prod(shape[n] for n in plan.batch[:-1])
    levels: list[_Level] = []
    for name, length in growth:
        length = min(length, whole[name])
        if length == lengths[name] and len(levels) > 3:
            continue
        lengths[name] = length
        counts = plan.counts(analysis, shape, lengths["c"], lengths["r"], lengths["d"])
        for axis in dimensions["b"]:
            counts[axis] = lengths["b"]
        runs = outer * prod(max(whole[x] / lengths[x], 1) for x in whole)
        is_loop = bool(levels) and runs < levels[-1].runs
        levels.append(_Level(dimensions[name] if is_loop else (), counts, runs))
    return [*levels, _Level(plan.batch[:-1], shape, 1)] if outer > 1 else levels


def _site(operand: Access, levels: Sequence[_Level]) -> int:
    """The level that one copy serves: the outermost loop of a block that reuses the operand."""
    reusing = (
        n for n in (3, 2, 1) if levels[n].dimension and not operand.uses(levels[n].dimension)
    )
    return next(reusing, 0)


def _saved(
    analysis: StageAnalysis, plan: Plan, operand: Access, how: Packing, panel: Extent
) -> float:
    """The share of the wait that a prefetch saves. The hardware follows rows read in place."""
    has_room = 2 * panel.bytes < analysis.machine.capacities[1]
    is_ahead = how != "no" and has_room and plan.prefetches(operand, how)
    return is_ahead * _PREFETCHED * (1 - 0.3 / plan.outer.tiles)


def _is_reused(analysis: StageAnalysis, access: Access, levels: Sequence[_Level]) -> bool:
    loops = (level.dimension for level in levels if level.dimension)
    return access in analysis.operands and not all(map(access.uses, loops))


def _copy(
    analysis: StageAnalysis, plan: Plan, operand: Access, level: _Level, home: int, exposed: float
) -> float:
    """No arithmetic hides the reading, so it counts for more than a stream does."""
    source, core = operand.extent(level.counts), analysis.machine.core
    slowness = 1.5 * exposed * (1 + _RAMP / max(source.run, LINE_BYTES) * (home > 1))
    reading = source.bytes * slowness / core.bytes_per_cycle[home]
    size, each = operand.volume(level.counts), copy_cycles(analysis, plan, operand)
    if size > _LARGEST_COPY * analysis.machine.capacities[1]:
        # Each thread's own pushes the others' out to memory.
        each += 4 / core.bytes_per_cycle[MEMORY]
    return level.runs * (reading + size * each)


def _crowded(extent: Extent) -> float:
    """Runs whose pitch is a multiple of a large power of two use only a few sets of a cache."""
    alignment = min(extent.pitch & -extent.pitch, _PAGE_BYTES)
    if extent.runs <= WAYS - 2 or alignment <= extent.run:
        return extent.bytes
    return extent.runs * max(alignment, LINE_BYTES)
