"""Applies a `LoopPlan` to a stage with the public schedule primitives."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from loopwright.autotune.analysis.access import Access, Dimension
from loopwright.autotune.analysis.loops import fuse, reorder
from loopwright.autotune.analysis.sketch import Replay
from loopwright.autotune.cpu.packing import schedule_copy
from loopwright.autotune.cpu.tiling import LoopPlan, Tiling
from loopwright.ir.expr import Axis, as_int
from loopwright.ir.tensor import Tensor
from loopwright.schedule import Stage

_MOST_FIELDS = 16


class _Loops(NamedTuple):
    """The loops that a dimension was split into. Each list has one loop or none."""

    block: list[Axis]
    tile: list[Axis]
    element: list[Axis]


class LoopNest:
    """The loops of a stage. Creating it schedules `stage` into the nest that `tiling` shows."""

    def __init__(self, stage: Stage, plan: LoopPlan) -> None:
        analysis = plan.analysis
        self.stage, self._analysis, self._plan = stage, analysis, plan
        self._axes = axes = (*stage.op.axis, *stage.op.reduce_axis)
        columns, rows, on_depth = plan.axes
        tiled = (*columns, *rows, *analysis.cases)
        self._batch = [n for n in range(analysis.rank) if n not in tiled]
        dimensions = [
            *((n,) for n in (*self._batch, *analysis.cases)),
            rows,
            columns,
            *((n,) for n in analysis.trivial),
            *analysis.reduced,
            *((n,) for n in analysis.grouped),
        ]
        if any(len(dimension) > 1 for dimension in dimensions):
            reorder(stage, [axes[n] for dimension in dimensions for n in dimension])
        self._columns, self._rows = self._tile(columns, plan.columns), self._tile(rows, plan.rows)
        self._depth, self._steps_of_a_block = self._tile_depth()
        self._window = {x: self._fuse(x) for x in analysis.window}
        outer, self._inner_batch = self._split_batch()

        pairs = [(rows, self._rows), (columns, self._columns)][:: 1 if plan.rows_outside else -1]
        self._tiled = [(dimension, loops) for dimension, loops in pairs if dimension]
        taps = list(self._window.values())[len(self._window) - plan.unrolled_window :]
        steps = [axes[n] for n in analysis.trivial]
        depth = self._depth.tile + self._depth.element * (not on_depth)
        steps += (x for _, loops in self._reduce_loops(depth) for x in loops)
        cases = [axes[n] for n in analysis.cases]
        elements = [*cases, *self._rows.element, *self._columns.element]
        vector = (self._depth if on_depth else self._columns).element
        self._blocks = [*outer, *self._columns.block, *self._rows.block]
        self._tiles = [x for _, loops in self._tiled for x in loops.tile]
        if plan.panels > 1:  # `pack` still sees the whole loop, so the layout is the same
            position = self._tiles.index(self._columns.tile[0])
            self._tiles[position], panel = stage.split(self._tiles[position], plan.panels)
            elements.insert(0, panel)
        innermost = vector if on_depth else []
        if dot := analysis.dot if self._columns.element else None:
            elements[-1], lanes = stage.split(elements[-1], dot.lanes)
            innermost, vector = [lanes, *(axes[n] for n in dot.group)], []
        inside = [*self._depth.block, *self._inner_batch, *self._tiles, *steps, *elements]
        reorder(stage, [*self._blocks, *inside, *innermost])
        if dot:
            stage.tensorize(innermost[0], dot.intrinsic)
        for loop in (*taps, *self._depth.element, *elements):
            (stage.vectorize if vector and loop is vector[0] else stage.unroll)(loop)
        if plan.is_parallel:
            stage.parallel(self.top)

    @cached_property
    def top(self) -> Axis:
        """The outermost loop, over all blocks. It is fused on first use."""
        return fuse(self.stage, self._blocks)

    @property
    def step(self) -> Axis:
        """The loop that producers are attached to."""
        return [*self._inner_batch, *self._rows.tile][0] if self._plan.slides else self.top

    def pack_and_prefetch(self, replay: Replay, is_threaded: bool) -> None:
        """Adds the copies and the prefetches that the plan asks for."""
        plan, stage, sizes = self._plan, self.stage, self._analysis.program.sizes
        decoded = self._analysis.encoded[:1] if plan.decodes else []  # after the others are packed
        if plan.prefetch_output and self._tiles:
            stage.prefetch(stage.tensors[0], self._tiles[-1], 0)
        for operand, how in sorted(plan.packing, key=lambda x: x[0] in decoded):
            tensor = replay.tensor(operand.tensor)
            if how != "no":
                layout = self._layout(operand, self._analysis.indexed_by(operand))
                packed = replay.schedule.pack(tensor, stage.tensors[0], layout)
                copy = replay.schedule[packed]
                if how == "block":
                    copy.compute_at(stage, self._copy_loop(operand))
                rows = 1 if operand.tensor in self._analysis.program.constants else plan.copy_rows
                schedule_copy(copy, sizes, rows, how == "whole" and is_threaded)
                tensor = packed if how == "whole" else tensor
            if plan.prefetches(operand, how):
                stage.prefetch(tensor, self._tiles[0], 1)
            if operand in decoded:
                self._decode(operand, tensor, replay)
            if plan.prefetch_terms and operand.gathers_rows and self._depth.tile:
                ahead = -(-plan.prefetch_terms // plan.depth.size)
                stage.prefetch(tensor, self._depth.tile[0], ahead)

    def _decode(self, operand: Access, packed: Tensor, replay: Replay) -> None:
        """Decodes each panel of the weights once, for all the rows of a block."""
        named = self._analysis.indexed_by(operand).union(self._analysis.reduce_axes)
        layout, stage = self._layout(operand, named), self.stage
        copy = replay.schedule[replay.schedule.pack(packed, stage.tensors[0], layout, hoist=True)]
        copy.compute_at(stage, self._copy_loop(operand))
        *outer, last = copy.op.axis
        copy.vectorize(last)
        if outer and (as_int(outer[-1].extent) or _MOST_FIELDS + 1) <= _MOST_FIELDS:
            copy.unroll(outer[-1])  # so that each field of a word has a constant shift

    def _copy_loop(self, operand: Access) -> Axis:
        """Returns the innermost loop at which copying the operand copies nothing twice."""
        depth = self._analysis.depth
        loops = [(depth, self._depth.block), (self._plan.batch[-1:], self._inner_batch)]
        tiles = iter(self._tiles)
        loops += [(x, [next(tiles) for _ in tiled.tile]) for x, tiled in self._tiled]
        passed: list[Axis] = []
        for dimension, own in loops:
            if own and not operand.uses(dimension) and dimension != depth:
                break
            passed += own
        return passed[-1] if passed else self.top

    def _layout(self, operand: Access, named: frozenset[int]) -> list[Axis]:
        """Returns a packed operand's axes: the loops of the `named` axes, in the order they run."""
        analysis, (columns, rows, on_depth) = self._analysis, self._plan.axes

        def own(dimension: Dimension, loops: list[Axis]) -> list[Axis]:
            return loops if named.intersection(dimension) else []

        steps = [x for pair in self._reduce_loops(self._steps_of_a_block) for x in own(*pair)]
        across, along = own(rows, self._rows.element), own(columns, self._columns.element)
        # An operand that is read as scalars keeps its own order, so that its copy vectorizes.
        keeps_rows = on_depth or (not along and operand.stride(analysis.reduced[-1]) == 1)
        if dot := analysis.dot:
            keeps_rows, cut = not along, dot.before_lanes.get(operand.tensor, len(dot.group))
            steps += (self._axes[n] for n in dot.group[:cut] if n in named)
            along = [*along, *(self._axes[n] for n in dot.group[cut:] if n in named)]
        return [
            *(self._axes[n] for n in (*analysis.trivial, *self._batch) if n in named),
            *(*own(columns, self._columns.block), *own(rows, self._rows.block)),
            *own(analysis.depth, self._depth.block),
            *(x for dimension, loops in self._tiled for x in own(dimension, loops.tile)),
            *([*across, *along, *steps] if keeps_rows else [*steps, *across, *along]),
        ]

    def _reduce_loops(self, depth: list[Axis]) -> list[tuple[Dimension, list[Axis]]]:
        """Pairs each reduce dimension with its loops. For the depth, those are `depth`."""
        window = self._window
        return [(x, [window[x]] if x in window else depth) for x in self._analysis.reduced]

    def _split_batch(self) -> tuple[list[Axis], list[Axis]]:
        """Returns the batch loops outside a block, and the one inside it, if any."""
        outer, plan = [self._axes[n] for n in self._batch], self._plan
        if plan.batch_block == 1:
            return outer, []
        position = self._batch.index(plan.batch[-1])
        is_whole = plan.batch_block == plan.placement.shape[plan.batch[-1]]
        if is_whole and not self._needs_blocks(plan.batch[-1:]):
            return outer[:position] + outer[position + 1 :], [outer[position]]
        outer[position], inner = self.stage.split(outer[position], plan.batch_block)
        return outer, [inner]

    def _needs_blocks(self, dimension: Dimension) -> bool:
        """Whether a dimension needs a block loop in case its symbolic extent exceeds the guess."""
        is_depth, placement = dimension == self._analysis.depth, self._plan.placement
        is_free = not self._analysis.is_one_pass if is_depth else placement.has_blocks(dimension)
        return is_free and not self._analysis.symbolic.isdisjoint(dimension)

    def _tile(self, dimension: Dimension, tiling: Tiling) -> _Loops:
        if not dimension:
            return _Loops([], [], [])
        axis, element = self._fuse(dimension), []
        is_exact = self._analysis.symbolic.isdisjoint(dimension) and all(
            self._plan.placement.shape[n] == self._analysis.extents[n] for n in dimension
        )
        is_whole = tiling.size == self._plan.placement.length(dimension) and is_exact
        if tiling.size > 1 and tiling.blocks == tiling.tiles == 1 and is_whole:
            return _Loops([], [], [axis])
        if tiling.size > 1:
            axis, inner = self.stage.split(axis, tiling.size)
            element = [inner]
        if tiling.blocks == 1 and not self._needs_blocks(dimension):
            return _Loops([], [axis], element)
        if tiling.tiles == 1:
            return _Loops([axis], [], element)
        block, tile = self.stage.split(axis, tiling.tiles)
        return _Loops([block], [tile], element)

    def _tile_depth(self) -> tuple[_Loops, list[Axis]]:
        """Splits the depth dimension into block, tile and element loops, and returns those.

        The second result is the axis over one block's steps, before its split, for `pack` to use.
        """
        dimension, tiling = self._analysis.depth, self._plan.depth
        if not dimension:
            return _Loops([], [], []), []
        axis, block = self._fuse(dimension), []
        if tiling.blocks > 1 or self._needs_blocks(dimension):
            outer, axis = self.stage.split(axis, tiling.block)
            block = [outer]
        if tiling.size == 1:
            return _Loops(block, [axis], []), [axis]
        if tiling.tiles == 1 and self._analysis.symbolic.isdisjoint(dimension):
            return _Loops(block, [], [axis]), [axis]
        tile, element = self.stage.split(axis, tiling.size)
        return _Loops(block, [tile], [element]), [axis]

    def _fuse(self, dimension: Dimension) -> Axis:
        return fuse(self.stage, [self._axes[n] for n in dimension])
