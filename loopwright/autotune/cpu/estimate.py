"""The analytic cost model for CPUs: estimates the cycles of a `LoopPlan` without lowering it.

Its numbers are the machine's `CpuCosts`, and its terms are among the learned model's features.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from loopwright.autotune.analysis.access import Dimension
from loopwright.autotune.analysis.costs import CpuCosts
from loopwright.autotune.cpu.register_tile import RegisterTile
from loopwright.autotune.cpu.tiling import LoopPlan
from loopwright.autotune.cpu.traffic import Traffic, copy_cycles, traffic
from loopwright.schedule.lowering.tails import MOST_VERSIONS

_LONG_EPILOGUE = 12  # multiply-adds


class StageCost(NamedTuple):
    """The estimate of a stage on one thread, and its terms. All but the last three are cycles."""

    cycles: float
    stalled: float  # the part spent waiting for the level 3 cache or for memory
    packing: float  # for the copies that are made once beforehand, which `cycles` leaves out
    stepping: float  # in the innermost loops
    ending: float  # after them, in each tile
    overhead: float  # between tiles
    traffic: Traffic
    tile: RegisterTile
    instructions: float  # in its code


def estimate(plan: LoopPlan, tile: RegisterTile, homes: Sequence[int]) -> StageCost:
    """Adds up the arithmetic of the register tiles, loop overheads, and waiting for memory."""
    analysis, placement, machine = plan.analysis, plan.placement, plan.analysis.machine
    costs, (columns, rows, _) = machine.costs, plan.axes
    tiles = placement.length(plan.batch) * _tiles_along(plan, columns, plan.columns.size)
    tiles *= _tiles_along(plan, rows, plan.rows.size)
    steps = prod(map(analysis.length, analysis.reduced)) / tile.terms if analysis.depth else 0
    trips = (plan.depth.tiles if x == analysis.depth else analysis.length(x) for x in tile.rolled)
    loops = next((steps / n for n in trips if n > 1), 0)
    starts = min(loops, plan.depth.blocks + loops / 3)  # the ends of inner loops are predicted
    stepping = tiles * (steps * _step_cycles(plan, tile) + starts * costs.loop)
    ending = tiles * _ending_cycles(plan, tile)
    core, overhead = stepping + ending, _overhead(plan, tile, tiles, steps * tile.terms)
    if any(placement.shape[axis] < analysis.extents[axis] for axis in columns[1:]):
        overhead += core * analysis.lanes  # parts of rows are not contiguous

    moved = traffic(plan, homes, core)
    near, far = moved.waiting[0], moved.waiting[1] + moved.waiting[2]
    far *= costs.side_by_side if plan.panels > 1 else 1
    cached = (core**3 + near**3) ** (1 / 3)
    stalled = (cached**3 + far**3) ** (1 / 3) - cached + costs.exposed * far
    cycles = cached + stalled + moved.copying + overhead
    cycles += near * (costs.exposed_reused if analysis.has_reuse else costs.exposed_streamed)
    cycles *= 1 + costs.hint_drag * (
        plan.prefetch_output + plan.prefetch_panel + plan.prefetch_block
    )

    packing = 0.0
    for operand, how in plan.packing:
        if how == "whole" and operand.tensor not in analysis.program.constants:
            size = operand.packed_box(analysis.extents).run
            waiting = 4 / machine.bandwidths[machine.level(size + operand.size)]
            packing += size * (copy_cycles(plan, operand) + waiting)
    code = _instructions(plan, tile)
    return StageCost(cycles, stalled, packing, stepping, ending, overhead, moved, tile, code)


def _step_cycles(plan: LoopPlan, tile: RegisterTile) -> float:
    """Returns the cycles of one iteration of the innermost reduce loop."""
    analysis, step, costs = plan.analysis, tile.step, plan.analysis.machine.costs
    spills = max(tile.registers - analysis.machine.registers, 0)
    cycles = step.cycles(costs, costs.latency * tile.chain / plan.panels)
    cycles = (cycles + 1 / costs.issue_width + spills * tile.chain) * (
        1 + sum(step) * costs.code_drag
    )
    loading = step.loads / (step.arithmetic + 1)
    cycles *= 1 + tile.conflicts + costs.load_drag * loading
    if not analysis.has_reuse:  # more rows only compete for the cache's ways
        return cycles * (1 + costs.row_drag * plan.rows.size)
    return cycles * (1 + max(loading - costs.load_knee, 0) + costs.depth_drag * plan.axes.on_depth)


def _ending_cycles(plan: LoopPlan, tile: RegisterTile) -> float:
    """Returns the cycles that finish one tile."""
    analysis, costs, rounds = plan.analysis, plan.analysis.machine.costs, plan.depth.blocks
    copies = 1 if analysis.edged.isdisjoint(plan.axes.columns) else 4  # each edge has its own code
    drag = 2 * sum(tile.ending) * copies * costs.code_drag
    cycles = tile.ending.cycles(costs) * (1 + drag) + 2 / costs.issue_width
    is_long = analysis.dot and analysis.final_cost > _LONG_EPILOGUE
    if is_long and plan.columns.size == analysis.lanes:
        cycles *= 1 + costs.chain_drag
    if plan.axes.on_depth and analysis.is_ragged:  # each row ends in a masked vector
        has_gather = any(x.is_gathered for x in analysis.operands)
        cycles += costs.loop * (1 + analysis.lanes * has_gather)
    elif analysis.has_data_range and plan.depth.size > 1:  # there is a remainder loop
        cycles += costs.loop + costs.misprediction
    if not analysis.symbolic.isdisjoint(plan.axes.rows[1:]):  # each row's place takes a division
        cycles += rounds * plan.rows.size * costs.division
    return cycles + (rounds - 1) * tile.vectors * costs.reload


def _overhead(plan: LoopPlan, tile: RegisterTile, tiles: float, terms: float) -> float:
    """Returns the cycles that go to loops around the tiles, to the ends of rows and to decoding."""
    analysis, costs, rounds = plan.analysis, plan.analysis.machine.costs, plan.depth.blocks
    width, height, batches = map(plan.placement.length, (*plan.axes[:2], plan.batch))
    each = plan.columns.blocks * plan.rows.blocks / plan.batch_block * costs.block
    if plan.is_parallel:
        sharing = _false_sharing(plan, (width, height))
        each += sharing * (1 if analysis.has_reuse else costs.streamed_sharing)
    if not plan.axes.on_depth and width % min(plan.columns.size, analysis.lanes):
        masking = costs.masked_row + costs.masked_block * (plan.columns.blocks > 1)
        each += height * rounds * masking
    if analysis.edged:
        each += height * _edge_cycles(plan, terms)
    if plan.decodes:
        decoding = tile.decoding().total() / costs.arithmetic_ports + costs.decoded_store
        each += plan.rows.blocks * width / analysis.lanes * terms * decoding
    return batches * each + tiles / plan.inner.tiles * rounds * costs.tile


def _instructions(plan: LoopPlan, tile: RegisterTile) -> float:
    """Estimates the size of the code. Partitioning copies the tile for each edge and each tail."""
    analysis, copies = plan.analysis, 1 + (not plan.analysis.tested.isdisjoint(plan.batch))
    for dimension, tiling in plan.sides:
        has_tail = plan.placement.length(dimension) % tiling.size > 0
        copies *= 3 if not analysis.tested.isdisjoint(dimension) else 1 + has_tail
    step = sum(tile.step) * (1 + (copies - 1) / plan.depth.size) if analysis.depth else 0
    totals = tile.vectors * (bool(analysis.depth) + 4 * (plan.depth.blocks > 1))
    return (step + (sum(tile.ending) + totals) * copies) * plan.panels


def _false_sharing(plan: LoopPlan, lengths: Sequence[int]) -> float:
    """Returns the cycles lost when threads write parts of one row, and so share cache lines.

    It is far worse if they move along the row, as the hardware then prefetches past each part's
    end.
    """
    costs, cycles = plan.analysis.machine.costs, 0.0
    for (dimension, tiling), rows in zip(plan.sides, reversed(lengths), strict=True):
        if tiling.blocks > 1 and plan.analysis.output.stride(dimension) == 1:
            cycles += rows * (costs.shared_row if tiling is plan.inner else costs.shared_line)
    return cycles * min(plan.depth.blocks, 2)


def _edge_cycles(plan: LoopPlan, terms: float) -> float:
    """Returns the cycles that one row loses to clamps, if partitioning cannot fix their places.

    The tiles at each edge then test every load, and the vectors at the edge are gathered.
    """
    analysis, columns = plan.analysis, plan.axes.columns
    taps = sum(
        len(x.loads) * (terms if x in analysis.operands else 1)
        for x in analysis.accesses
        if x.edged.intersection(columns)
    )
    share = plan.placement.length(columns) / analysis.length(columns)
    is_fixed = plan.columns.blocks == 1 and share == 1 and analysis.symbolic.isdisjoint(columns)
    vectors, costs = plan.columns.size / analysis.lanes, analysis.machine.costs
    tested = costs.tested_edge * vectors + 2 * analysis.lanes
    return 2 * share * taps * (costs.fixed_edge * vectors if is_fixed else tested)


def tile_count(length: int, size: int, costs: CpuCosts) -> float:
    """Counts the tiles in `length`. A partial last tile costs most of a full one."""
    whole, rest = divmod(length, size)
    return whole + (costs.partial_tile + (1.1 - costs.partial_tile) * rest / size if rest else 0)


def _tiles_along(plan: LoopPlan, dimension: Dimension, size: int) -> float:
    """Like `tile_count`. A symbolic length stands for those near it, so it gets their average.

    Its last tile tests its loads, unless they are packed or there is a version for the rows left.
    """
    analysis, shape, length = plan.analysis, plan.placement.shape, plan.placement.length(dimension)
    costs, symbolic = analysis.machine.costs, analysis.symbolic.intersection(dimension)
    if not (
        symbolic and analysis.has_reuse and any(shape[n] == analysis.extents[n] for n in symbolic)
    ):
        return tile_count(length, size, costs)
    is_exact = dimension == plan.axes.rows and not plan.axes.on_depth and size <= MOST_VERSIONS
    is_tested = not is_exact and any(x.uses(dimension) for x, how in plan.packing if how == "no")
    if length < size:
        return tile_count(length, size, costs) * (1 + costs.tested_tile * is_tested)
    return length / size + (0.4 + costs.tested_tile * is_tested) * (size - 1) / size
