"""Estimates the schedules of a sketch at other symbolic sizes than those it was made for.

A schedule fixes the length of its tiles and blocks, so at another size their number changes. That
is how a product's schedule for 1,000 rows comes to leave all threads but one idle at 10.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from loopwright.autotune.analysis.sketch import Costs, Options, Sketch, StageGroup
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.analysis.work import Sizes
from loopwright.autotune.cpu.fusion import FusionGroup
from loopwright.autotune.cpu.nests import Nest
from loopwright.autotune.cpu.scatters import ScatterGroup
from loopwright.autotune.cpu.sketches import sketch_of
from loopwright.autotune.cpu.tiling import LoopPlan, Placement, Tiling

_LARGE_CONSTANT = 128 << 10  # bytes
_HINTING_TILES = 3  # that it takes to prefetch most of the next panel


def resized(sketch: Sketch, sizes: Sizes) -> list[StageGroup]:
    """Returns groups that take the options of `sketch.groups`, and estimate them at `sizes`."""
    other = sketch_of(sketch.program.schedule, sketch.program.machine, sizes)
    groups: list[StageGroup] = []
    for planned, actual in zip(sketch.groups, other.groups, strict=True):
        if isinstance(planned, ScatterGroup):
            groups.append(planned.resized(other.program))
        elif isinstance(planned, FusionGroup) and isinstance(actual, FusionGroup):
            groups.append(_Resized(planned, actual))
        else:  # its options mean the same at any size
            groups.append(actual)
    return groups


def stage_count(group: StageGroup) -> int:
    return len(group.stages) if isinstance(group, FusionGroup) else 1


def reduces(group: StageGroup) -> bool:
    """Whether the group is a scatter, or has a reduction."""
    return not isinstance(group, FusionGroup) or any(x.reduce_axes for x in group.stages)


def blocking_knobs(group: StageGroup) -> list[int]:
    """Returns the positions of the knobs that cut a group's work into blocks."""
    stages = group._knobs if isinstance(group, FusionGroup) else ()
    names = (name for knobs in stages for name in knobs)
    return [n for n, x in enumerate(names) if x in ("row_blocks", "column_blocks", "batch_block")]


def constant_layouts(group: StageGroup, options: Options) -> Iterator[Hashable]:
    """Yields what decides the layout of each large constant. Equal layouts can share one copy."""
    nests = group.estimate(options)[0] if isinstance(group, FusionGroup) else ()
    for plan in (plan for nest in nests for plan in nest):
        for operand, how in plan.packing:
            if operand.tensor in plan.analysis.program.constants and operand.size > _LARGE_CONSTANT:
                sides = tuple(side if operand.uses(side[0]) else None for side in plan.sides)
                depth = plan.depth.blocks > 1 and plan.depth.block
                layout = sides, all(sides) and plan.rows_outside, depth, plan.axes.on_depth
                yield operand.loads[0], how == "whole" and layout


class _Resized(FusionGroup):
    """The stages of `actual`, under the plans that `planned` makes for its own sizes."""

    def __init__(self, planned: FusionGroup, actual: FusionGroup) -> None:
        super().__init__(actual.stages, actual._home)
        self._planned, self._plans = planned, dict[int, LoopPlan]()
        self._knobs, self._spans = planned._knobs, planned._spans
        self._plan = self._plan_of  # type: ignore[assignment]  # no cache: it depends on `_plans`

    def _nest_of(self, members: Sequence[int], *options: Options) -> tuple[Nest, Costs]:
        self._plans = dict(zip(members, self._planned._nest(members, *options)[0], strict=True))
        return super()._nest_of(members, *options)

    def _plan_of(self, n: int, options: Options, placement: Placement) -> LoopPlan:
        return _stretched(self._plans[n], self.stages[n], placement)


def _stretched(plan: LoopPlan, analysis: StageAnalysis, placement: Placement) -> LoopPlan:
    """Returns the loops of `plan`, as they run over the extents of `analysis`."""

    def covering(tiling: Tiling, length: int, has_blocks: bool) -> Tiling:
        count = -(-length // tiling.size)
        tiles = min(tiling.tiles, count) if has_blocks else count
        return Tiling(-(-count // tiles), tiles, tiling.size)

    is_root, shape = not placement.is_attached, placement.shape
    columns, rows = (
        covering(x, placement.length(axes), placement.has_blocks(axes)) for axes, x in plan.sides
    )
    depth = covering(plan.depth, analysis.length(analysis.depth), not analysis.is_one_pass)
    taken = {*plan.axes.columns, *plan.axes.rows, *analysis.cases, *plan.batch}
    batch = (*(n for n in range(analysis.rank) if n not in taken and shape[n] > 1), *plan.batch)
    # A loop inside the block stays one even where it runs once, as producers may be attached to it.
    last = max(shape[batch[-1]], min(plan.batch_block, 2)) if batch else 1
    packed = {operand.loads[0]: how for operand, how in plan.packing}
    inner = columns if plan.rows_outside else rows
    return plan._replace(
        analysis=analysis,
        placement=placement,
        columns=columns,
        rows=rows,
        depth=depth,
        batch=batch,
        batch_block=min(plan.batch_block, last) if is_root else last,
        prefetch_panel=plan.prefetch_panel and inner.tiles >= min(plan.inner.tiles, _HINTING_TILES),
        unrolled_window=min(plan.unrolled_window, len(analysis.window)),
        packing=tuple((x, packed.get(x.loads[0], "no")) for x in analysis.operands),
    )
