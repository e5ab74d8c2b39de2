"""Guesses good knob values in closed form, so that the descent starts near an optimum."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import ceil, inf, prod
from typing import Any

from loopwright.autotune.analysis.access import Access
from loopwright.autotune.analysis.sketch import Knobs
from loopwright.autotune.cpu.estimate import tile_count
from loopwright.autotune.cpu.tiling import Axes, LoopPlan

Tile = tuple[int, int]  # rows and vectors
Setting = dict[str, Any]  # a value for some knobs; for a count, the nearest that the knob has

_TASKS = 4  # for each thread, where a block need not be large
_FEW_ROWS = 8
_STRIPE = 32, 512  # the columns and rows of a transposed block
_DEPTH = 256  # of a block whose panel stays in the level 1 cache


def best_tiles(plan: LoopPlan, axes: Axes, tiles: Sequence[Tile]) -> list[tuple[float, Tile]]:
    """Ranks the distinct tiles by the rough cycles that a product would take with them."""
    analysis, costs = plan.analysis, plan.analysis.machine.costs
    width, height = plan.placement.length(axes.columns), plan.placement.length(axes.rows)
    lanes, ranked = 1 if axes.on_depth else analysis.lanes, dict[Tile, tuple[float, Tile]]()
    for tile in tiles:
        rows, columns = min(tile[0], height), min(tile[1] * lanes, width)
        vectors = ceil(columns / lanes)
        arithmetic = rows * vectors * max(analysis.step_cost, 1) / costs.arithmetic_ports
        loads = (rows + vectors) / costs.load_ports
        step = max(arithmetic, loads, costs.latency) + loads / 4
        count = tile_count(width, columns, costs) / width * tile_count(height, rows, costs) / height
        ranked.setdefault((rows, columns), (count * step * lanes / analysis.lanes, tile))
    return sorted(ranked.values())


def settings(plan: LoopPlan, axes: Axes, knobs: Knobs) -> Iterator[Setting]:
    """Yields starting points with these `axes`, for a stage that is placed as in `plan`."""
    analysis = plan.analysis
    common: Setting = {"axes": axes, "depth": inf, "unroll": 4, "window": 0, "batch_block": 1}
    common |= {"row_blocks": 1, "column_blocks": 1, "rows_outside": True, "prefetch_panel": False}
    vector = analysis.depth if axes.on_depth else axes.columns
    for n, operand in enumerate(analysis.operands):
        is_strided = operand.stride(vector) not in (0, 1, -1) or analysis.fills_lanes(operand)
        is_constant = operand.tensor in analysis.program.constants
        common[f"pack{n}"] = "whole" if is_constant else "block" if is_strided else "no"
    if analysis.depth:
        tiles = [best_tiles(plan, axes, knobs["tile"])[0][1]]
        tiles += [(1, 2)] * (not analysis.has_reuse)
    else:  # a tall tile is for transposing
        tiles = [(1, 2), (8, 1)] if axes.rows else [(1, 2)]
        tiles += [(8, 2)] * analysis.is_transpose
        tiles += [(1, n) for n in analysis.periodic_vectors]
    for tile in tiles:
        for blocking in _blockings(plan, axes):
            yield common | {"tile": tile} | blocking


def _blockings(plan: LoopPlan, axes: Axes) -> Iterator[Setting]:
    """Yields a blocking for the threads alone, and the two usual loop orders of a product.

    In one, a block of the columns' operand stays in the cache while the rows go by. In the other,
    the rows' operand stays, and the columns' operand is prefetched a panel ahead.
    """
    analysis, shape, machine = plan.analysis, plan.placement.shape, plan.analysis.machine
    tiled = {*axes.columns, *axes.rows, *analysis.cases}
    batches = prod(shape[n] for n in range(analysis.rank) if n not in tiled)
    parts = (
        1 if batches % machine.threads == 0 or batches > 8 * machine.threads else machine.threads
    )
    is_tall = plan.placement.length(axes.rows) >= 2 * _TASKS * parts
    tasks = ceil(_TASKS * machine.threads / batches)
    yield {"row_blocks" if is_tall else "column_blocks": tasks}
    if not axes.on_depth and any(_is_read_once(x, plan, axes) for x in analysis.operands):
        yield {"depth": 4, "column_blocks": parts}  # a few of its rows at a time, from end to end
    if analysis.is_transpose and axes.rows:  # a narrow block uses each line before it is evicted
        columns, rows = (
            ceil(plan.placement.length(x) / n) for x, n in zip(axes[:2], _STRIPE, strict=True)
        )
        yield {"column_blocks": columns, "row_blocks": rows, "rows_outside": False}
    if not (analysis.has_reuse and axes.rows):
        return
    counts = tuple(
        n if axis in tiled or axis >= analysis.rank else 1 for axis, n in enumerate(shape)
    )
    packs = {
        f"pack{n}": "block"
        for n, x in enumerate(analysis.operands)
        if x.uses(axes.columns) and x.tensor not in analysis.program.constants
    }
    for kept, other, is_columns in ((axes.columns, "row", True), (axes.rows, "column", False)):
        size = sum(x.box(counts).bytes for x in analysis.operands if x.uses(kept))
        share = 1 if is_columns else min(_DEPTH / analysis.length(analysis.reduce_axes), 1)
        blocks = max(ceil(size * share / machine.capacities[1]), 1)
        setting: Setting = {"rows_outside": is_columns, "prefetch_panel": not is_columns, **packs}
        setting |= {"depth": share * analysis.length(analysis.depth)} if share < 1 else {}
        if blocks == 1:
            yield setting | {f"{other}_blocks": parts}
        yield setting | {
            f"{'column' if is_columns else 'row'}_blocks": ceil(blocks / parts) * parts
        }


def _is_read_once(operand: Access, plan: LoopPlan, axes: Axes) -> bool:
    """Whether an operand is a matrix that the depth goes down, and that a single tile reuses."""
    is_down = operand.stride(axes.columns) == 1 and operand.uses(plan.analysis.depth)
    return is_down and (operand.uses(axes.rows) or plan.placement.length(axes.rows) <= _FEW_ROWS)
