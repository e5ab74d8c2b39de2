"""Describes a stage's plan to the learned model.

Sizes are in units of the machine, such as shares of a cache or of the registers, so that what is
learned on one CPU means something on another. After a change here, train the shipped model again,
and raise `features_version` in `search.space`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import log2
from typing import NamedTuple

from loopwright.autotune.analysis.access import Access, Dimension
from loopwright.autotune.analysis.machine import LINE_BYTES, PAGE_BYTES, WAYS
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.cpu.estimate import StageCost
from loopwright.autotune.cpu.tiling import LoopPlan
from loopwright.ir.expr import Apply, Op, as_int
from loopwright.ir.visit import nodes

_ABSENT = -16.0  # below the logarithm of anything that is present
_INTERLEAVINGS = range(2, 10)
_PACKINGS = ("no", "block", "whole")


class Surroundings(NamedTuple):
    """What a stage shares with the others of its nest."""

    root: LoopPlan
    stages: int
    tasks: int
    fullness: float  # the busiest thread's share of the work
    held: float  # the bytes that a block touches
    homes: Sequence[int]  # the cache level of each access
    cycles: float  # of the stage, on all threads


def features(plan: LoopPlan, cost: StageCost, around: Surroundings) -> list[float]:
    """Returns equally many numbers for every stage. The first says whether it `_is_unusual`."""
    columns, rows, _ = plan.axes
    operands = (
        _operand(plan, cost, around, *sides) for sides in ((columns, rows), (rows, columns))
    )
    return [
        _is_unusual(plan.analysis),
        *_terms(plan, cost, around),
        *_tile(plan, cost),
        *_blocks(plan, cost, around),
        *(x for own in operands for x in own),
        *_access(plan, cost, around, len(plan.analysis.accesses) - 1),
    ]


def _is_unusual(analysis: StageAnalysis) -> bool:
    """Whether the stage is of a kind that no generated program has, so that nothing was learned."""
    is_gathered = any(
        x.is_gathered or (not analysis.depth and _is_resampled(x)) for x in analysis.accesses
    )
    is_decoded = analysis.encoded and not analysis.dot
    return bool(
        analysis.scan or analysis.has_data_range or analysis.cases or is_gathered or is_decoded
    )


def _is_resampled(access: Access) -> bool:
    """Whether an index is irregular in another way than an interleaving's, such as `i // 2`."""
    operations = (x for x in nodes(*access.plain[0].indices) if x.operands)
    return bool(access.irregular) and not all(
        isinstance(x, Apply)
        and x.op in (Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, Op.MOD)
        and (x.op is not Op.FLOORDIV or as_int(x.operands[1]) in _INTERLEAVINGS)
        for x in operations
    )


def _terms(plan: LoopPlan, cost: StageCost, around: Surroundings) -> Iterator[float]:
    """Yields where the analytic model thinks that the time goes."""
    moved, machine = cost.traffic, plan.analysis.machine
    parts = (cost.stepping, cost.ending, cost.overhead, cost.stalled, cost.packing, moved.copying)
    yield from (part / cost.cycles for part in (*parts, *moved.waiting))
    yield _log(around.cycles / machine.costs.launch)
    yield from (_log(cost.instructions), machine.target.vector_bytes / LINE_BYTES)


def _tile(plan: LoopPlan, cost: StageCost) -> Iterator[float]:
    analysis, tile, (columns, rows, on_depth) = plan.analysis, cost.tile, plan.axes
    step, machine, length = tile.step, analysis.machine, plan.placement.length
    yield from (analysis.has_reuse, on_depth, len(columns), len(rows), len(analysis.runs(rows)))
    yield from (analysis.step_cost, analysis.final_cost, len(analysis.accesses))
    yield from (_log(step.arithmetic), step.loads / (step.arithmetic + 1), tile.conflicts)
    yield from (_log(sum(tile.ending)), tile.ending.arithmetic / tile.vectors)
    yield from (tile.ending.loads / tile.vectors, tile.ending.stores / tile.vectors)
    yield from (tile.registers / machine.registers, tile.vectors / machine.registers)
    yield from (plan.columns.size / analysis.lanes, plan.rows.size, _log(tile.terms))
    yield from (plan.depth.size / (analysis.lanes if on_depth else 1), plan.unrolled_window)
    for dimension, tiling in (*plan.sides, (analysis.depth, plan.depth)):
        yield length(dimension) % tiling.size / length(dimension)  # the share in a partial tile
        yield not analysis.tested.isdisjoint(dimension)
    yield length(columns) % analysis.lanes > 0
    yield _log(length(columns) / analysis.lanes)
    yield from (_log(length(rows)), _log(analysis.length(analysis.reduce_axes)), plan.panels)


def _blocks(plan: LoopPlan, cost: StageCost, around: Surroundings) -> Iterator[float]:
    machine, root, sizes = plan.analysis.machine, around.root, cost.traffic.footprints
    first, second, third = machine.target.cpu.caches
    yield from (_log(sizes[0] / first), _log(sizes[1] / first), _log(sizes[1] / second))
    yield from (_log(sizes[2] / second), _log(sizes[3] / second), _log(sizes[-1] / third))
    for tiling in (plan.columns, plan.rows, plan.depth):
        yield from (_log(tiling.blocks), _log(tiling.tiles))
    yield from (_log(plan.batch_block), plan.rows_outside, _log(plan.inner.tiles), plan.copy_rows)
    yield from (plan.prefetch_output, plan.prefetch_panel, root.prefetch_block)
    threads = machine.threads if root.is_parallel else 1
    yield from (threads / machine.threads, _log(around.tasks / threads), around.fullness * threads)
    yield from (around.stages, plan.placement.is_attached, root.slides, _log(around.held / second))


def _operand(
    plan: LoopPlan, cost: StageCost, around: Surroundings, along: Dimension, across: Dimension
) -> Iterator[float]:
    """Describes the largest input that runs `along` one side of the tile, and best not `across`."""
    inputs = plan.analysis.operands or plan.analysis.others
    keys = [(x.uses(along), not x.uses(across), x.size) for x in inputs]
    return _access(plan, cost, around, keys.index(max(keys)) if keys else -1)


def _access(plan: LoopPlan, cost: StageCost, around: Surroundings, n: int) -> Iterator[float]:
    analysis, (tile, run, block, *_) = plan.analysis, cost.traffic.touched[n]
    access, (first, second, _) = analysis.accesses[n], analysis.machine.target.cpu.caches
    yield _PACKINGS.index(dict(plan.packing).get(access, "no"))
    yield from (access.tensor in analysis.program.constants, around.homes[n], len(access.loads))
    yield from (_log(access.size / second), _log(run.bytes / first), _log(block.bytes / second))
    yield from (_log(tile.runs), _log(tile.run / LINE_BYTES), _log(block.run / PAGE_BYTES))
    yield from (tile.occupied / tile.bytes, access.stride(plan.axes.columns) is None)
    for dimension in (*plan.axes[:2], analysis.depth):
        stride = abs(access.stride(dimension) or 0) * access.tensor.type.bytes
        yield _log(min(stride, PAGE_BYTES) / LINE_BYTES)
        yield _log(min(stride & -stride, second) / LINE_BYTES)  # how far it is aligned
    # A walk down a column fills only some sets of a cache, if its pitch is a power of two.
    pitch = max(abs(access.stride(x) or 0) for x in plan.axes[:2]) * access.tensor.type.bytes
    yield from (_log(run.runs), _log(run.run / LINE_BYTES), _log(run.occupied / first))
    yield _log(run.runs * min(pitch & -pitch, second // WAYS) / second)


def _log(x: float) -> float:
    return log2(x) if x > 0 else _ABSENT
