"""Defines the loop nest that every stage gets on a CPU, its knobs, and the plan that they give.

Two spatial dimensions make the register tile: `columns` run along vectors, and `rows` across them.

    parallel for batch axes, column block, row block:      # producers may be attached here
        for depth block:                                   # of the longest reduce dimension
            for the rest of the innermost batch axis:
                for outer tile:                            # rows or columns
                    for inner tile:                        # the other
                        for depth and window:
                            unrolled cases, unrolled rows, vectorized columns

A matrix product or a convolution uses all of it. An elementwise stage has no depth. A transpose
takes its source's contiguous axis as rows. A sum along rows vectorizes the depth (`on_depth`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any, Literal, NamedTuple

from loopwright.autotune.analysis.access import Access, Dimension
from loopwright.autotune.analysis.sketch import Knobs
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.ir import Tensor
from loopwright.target.weights import STREAMED_BYTES

Packing = Literal["no", "block", "whole"]
"""Whether an operand is read in place, copied block by block as needed, or copied beforehand."""

_BLOCK_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 4096)
_UNLIMITED = 2**20
_BATCH_BLOCKS = (1, 2, 4, 8, 16, 24, 32, 48, 96, 512)
_DEPTHS = (4096, 2048, 1024, 768, 512, 384, 320, 256, 192, 128, 96, 64, 32, 16, 8, 4)
_WORTH_SHARING = 4  # operations for each column
_MOST_CHANNELS = 4  # of a pixel that is too short to vectorize, so that vectors run across pixels
_SHORT_PANEL = 12 << 10  # bytes, below which panels side by side keep restarting their streams
_MOST_TAPS = 49  # the largest window that is unrolled


class Tiling(NamedTuple):
    """A dimension split into `blocks` of `tiles` of `size` elements. The last may overhang."""

    blocks: int
    tiles: int
    size: int

    @staticmethod
    @lru_cache(1024)
    def of(extent: int, size: int, blocks: int) -> Tiling:
        """Returns equal blocks, as near to `blocks` of them as whole tiles allow."""
        size = min(size, extent)
        count = -(-extent // size)
        tiles = -(-count // blocks)
        return Tiling(-(-count // tiles), tiles, size)

    @property
    def block(self) -> int:
        return self.tiles * self.size


class Axes(NamedTuple):
    """The dimensions of the register tile."""

    columns: Dimension
    rows: Dimension
    on_depth: bool  # whether vectors run along the depth, and not along the columns


class Placement(NamedTuple):
    """Where a stage is computed, and how much of it at a time."""

    shape: tuple[int, ...]  # the extent of each axis that is computed at a time
    is_attached: bool  # inside another stage's block, so with no blocks or threads of its own
    local: frozenset[Tensor]  # the tensors computed in the same block, or the same step of a scan
    sliding: frozenset[int] = frozenset()  # the axes of which it computes only new rows at a time
    unsplit: frozenset[int] = frozenset()  # the axes that each block must cover whole

    def contiguous(self, dimension: Dimension) -> Dimension:
        """Drops a sliding axis and those before it: its rows come one by one, and lie apart."""
        if not self.sliding:
            return dimension
        cuts = [n + 1 for n, axis in enumerate(dimension) if axis in self.sliding]
        return dimension[max(cuts, default=0) :]

    def has_blocks(self, dimension: Dimension) -> bool:
        """Whether `dimension` may be cut into blocks."""
        return not self.is_attached and self.unsplit.isdisjoint(dimension)

    def length(self, dimension: Dimension) -> int:
        return prod(map(self.shape.__getitem__, dimension))


class LoopPlan(NamedTuple):
    """Every decision about one stage's loop nest."""

    analysis: StageAnalysis
    placement: Placement
    axes: Axes
    columns: Tiling
    rows: Tiling
    depth: Tiling  # a tile is the part that is unrolled, or vectorized
    batch: Dimension  # the other spatial axes that have more than one iteration
    batch_block: int  # how many iterations of the last batch axis a block has
    unrolled_window: int  # how many of the window's innermost dimensions are unrolled
    rows_outside: bool
    packing: tuple[tuple[Access, Packing], ...]  # each operand, and how it is packed
    copy_rows: int  # how many runs of an operand a copy reads side by side
    prefetch_output: bool
    prefetch_panel: bool  # the next outer tile's operands
    prefetch_block: bool  # what the next block reads and writes
    prefetch_terms: int  # how many terms ahead to prefetch the rows that are gathered, or 0
    is_parallel: bool
    slides: bool  # whether producers are computed for each `step`, and not for each block
    decodes: bool  # whether narrow weights are decoded a panel at a time, and not in registers

    @property
    def sides(self) -> tuple[tuple[Dimension, Tiling], ...]:
        """The columns and the rows, each with its tiling."""
        return (self.axes.columns, self.columns), (self.axes.rows, self.rows)

    @property
    def outer(self) -> Tiling:
        return self.rows if self.rows_outside else self.columns

    @property
    def inner(self) -> Tiling:
        return self.columns if self.rows_outside else self.rows

    @property
    def panels(self) -> int:
        """How many tiles of columns run side by side, each with its own panel of a packed operand.

        A lone row waits for memory, which gives a few streams a seventh more than it gives one.
        """
        analysis, tiles = self.analysis, self.columns.tiles
        if self.rows.size > 1 or self.axes.on_depth or self.slides or self.columns.size == 1:
            return 1
        packed = (x for x, how in self.packing if how == "whole" and x.size > STREAMED_BYTES)
        count = self.columns.blocks * tiles
        if not any(x.uses(self.axes.columns) and x.size > count * _SHORT_PANEL for x in packed):
            return 1
        held = -(-self.columns.size // analysis.lanes) * max(
            analysis.accumulators, len(analysis.encoded)
        )
        counts = [n for n in (4, 3, 2) if n * held < analysis.machine.target.registers - 2]
        return next((n for n in counts if tiles % n == 0 or tiles > 4 * n), 1)

    def prefetches(self, operand: Access, how: Packing) -> bool:
        """Whether the operand's next panel, the part that the next outer tile reads, is prefetched.

        A prefetch covers a box, and the box around a tile of fused axes is many times the tile.
        """
        if not self.prefetch_panel:
            return False
        outer, inner = self.axes[1::-1] if self.rows_outside else self.axes[:2]
        is_panel = bool(inner) and operand.uses(outer) and not operand.uses(inner)
        is_box = how == "whole" or (len(outer) == 1 and not operand.is_gathered)
        return is_panel and is_box and self.panels == 1

    @property
    def block(self) -> tuple[int, ...]:
        """The extent of each axis in one block. Of fused axes, the inner ones count whole."""
        return _block(self.placement.shape, self.sides, self.batch, self.batch_block)

    @property
    def step(self) -> tuple[int, ...]:
        """The extent of each axis for which the producers are computed at a time."""
        step = list(self.block)
        if self.slides and self.batch_block > 1:
            step[self.batch[-1]] = 1
        elif self.slides:
            step[self.axes.rows[0]] = self.rows.size
        return tuple(step)

    @property
    def counts(self) -> Callable[[tuple[float, ...]], tuple[float, ...]]:
        """Gives each axis's iterations in a box, from its columns, rows, depth and inner batch."""
        dimensions = self.axes.columns, self.axes.rows, self.analysis.depth, self.batch[-1:]
        return _counter(self.placement.shape, dimensions, self.batch)


@lru_cache(1024)
def _block(
    shape: Sequence[int], sides: Sequence[tuple[Dimension, Tiling]], batch: Dimension, last: int
) -> tuple[int, ...]:
    block = list(shape)
    for axis in batch:
        block[axis] = last if axis == batch[-1] else 1
    for dimension, tiles in sides:
        if dimension:
            whole, rest = divmod(tiles.block, prod(shape[axis] for axis in dimension[1:]))
            block[dimension[0]] = min(whole + 2 * (rest > 0), shape[dimension[0]])
    return tuple(block)


@lru_cache(256)
def _counter(
    shape: Sequence[int], dimensions: Sequence[Dimension], batch: Dimension
) -> Callable[[tuple[float, ...]], tuple[float, ...]]:
    @lru_cache(256)
    def counted(lengths: Sequence[float]) -> tuple[float, ...]:
        counts: list[float] = [1 if axis in batch else n for axis, n in enumerate(shape)]
        for dimension, length in zip(dimensions, lengths, strict=True):
            for axis in reversed(dimension):
                counts[axis] = min(max(length, 1), shape[axis])
                length /= shape[axis]
        return tuple(counts)

    return counted


def knobs(analysis: StageAnalysis) -> Knobs:
    """Returns the knobs of a stage's loop nest."""
    longest = max(map(analysis.length, analysis.runs(analysis.spatial)), default=1)
    counts = (*(count for count in _BLOCK_COUNTS if count < 2 * longest), _UNLIMITED)
    options: Knobs = {"axes": tuple(_axes(analysis)), "tile": tuple(_tiles(analysis))}
    for n, operand in enumerate(analysis.operands):
        if analysis.can_pack[n]:
            is_free = operand.tensor in analysis.program.constants
            ways = ("whole", "no") if is_free else ("no", "block", "whole")
            options[f"pack{n}"] = tuple(
                x for x in ways if x != "no" or not analysis.fills_lanes(operand)
            )
    options["is_parallel"] = (True, False) if analysis.machine.threads > 1 else (False,)
    options |= {"row_blocks": counts, "column_blocks": counts}
    has_batch = any(n > 0 or not analysis.scan for n in analysis.pinned)
    longest_batch = (
        max(analysis.extents[: analysis.rank], default=1) if not analysis.symbolic else _UNLIMITED
    )
    batch_blocks = (*(x for x in _BATCH_BLOCKS if x < longest_batch), _UNLIMITED)
    options["batch_block"] = batch_blocks if len(analysis.spatial) > 1 or has_batch else (1,)
    options |= {"rows_outside": (True, False), "prefetch_block": (False, True)}
    if analysis.depth:
        depth = analysis.length(analysis.depth)
        options["depth"] = tuple(x for x in _DEPTHS if x < 2 * depth) or _DEPTHS[-1:]
        options["unroll"] = (4, 8, 1, 2)
        options["window"] = tuple(range(min(len(analysis.reduced), 3)))
    gathered = [x.size for x in analysis.operands if x.gathers_rows]
    if gathered and analysis.is_ragged:
        is_far = analysis.machine.level(max(gathered)) > 1
        options["prefetch_terms"] = (12, 24, 0, 6) if is_far else (0, 6, 12)
    if analysis.encoded and analysis.has_reuse and not analysis.dot:
        options["decodes"] = (True, False)
    if analysis.has_reuse:
        options["copy_rows"] = (4, 8, 1)
        options |= dict.fromkeys(("prefetch_output", "prefetch_panel"), (False, True))
    return options


def _axes(analysis: StageAnalysis) -> Iterator[Axes]:
    """Yields the choices of columns and rows that are worth trying."""
    singles = [(axis,) for axis in analysis.spatial]
    runs = analysis.runs(analysis.spatial)
    dimensions = list(dict.fromkeys([*runs, *singles]))

    def suits_vectors(dimension: Dimension) -> bool:
        pairs = zip(analysis.operands, analysis.can_pack, strict=True)
        packable = [can for operand, can in pairs if operand.uses(dimension)]
        is_near = (x.stride(dimension) in (1, -1) for x in analysis.accesses)
        is_wide = analysis.length(dimension) >= analysis.lanes / 2
        has_pixels = 1 < (analysis.output.stride(dimension) or 0) <= _MOST_CHANNELS
        return any(is_near) or (is_wide and (has_pixels or (bool(packable) and all(packable))))

    def suits_rows(rows: Dimension, columns: Dimension) -> bool:
        """Whether an operand read along `columns` is reused or contiguous along `rows`.

        Rows are also worth it if they share arithmetic, such as a column's interpolation weights.
        """
        shared = (n for axes, n in analysis.final_work.items() if axes and axes <= set(columns))
        if sum(shared) > _WORTH_SHARING:
            return True
        for access in (x for x in analysis.accesses if x.uses(columns)):
            stride = access.stride(rows)
            overlaps = stride and (len(access.loads) > 1 or access.strides.count(stride) > 1)
            if stride in (0, 1) or overlaps:
                return True
        return False

    possible_rows = (*reversed(dimensions), *analysis.families)
    is_wanted = analysis.dot.lane_axes.issuperset if analysis.dot else suits_vectors
    for columns in list(filter(is_wanted, reversed(dimensions))) or runs[-1:] or [()]:
        others = [x for x in possible_rows if set(x).isdisjoint(columns)]
        useful = [x for x in others if suits_rows(x, columns)] or others[:1]
        for rows in dict.fromkeys([*useful, ()]) if not analysis.cases else [()]:
            yield Axes(columns, rows, False)
    is_contiguous = any(x.stride(analysis.depth) in (1, -1) for x in analysis.operands)
    if is_contiguous and not (analysis.is_ordered or analysis.dot):
        last = [(), *runs[-2:]] if analysis.has_reuse else [(), *singles[-1:]]
        pairs = dict.fromkeys((c, r) for c in last for r in last if set(c).isdisjoint(r))
        yield from (Axes(c, r, True) for c, r in pairs if r or not c)


def _tiles(analysis: StageAnalysis) -> Iterator[tuple[int, int]]:
    """Yields tile shapes as (rows, vectors). A reduction leaves registers for its operands."""
    registers = analysis.machine.target.registers
    each, spare = (dot.vectors, dot.intrinsic.cost.registers) if (dot := analysis.dot) else (1, 1)
    for vectors in (1,) if analysis.cases else (2, 3, 4, 5, 6, 8, 1):
        if not analysis.depth:
            rows = (1,) if analysis.cases else (1, 2, 4, 8, 16)
            if vectors.bit_count() == 1 or vectors in analysis.periodic_vectors:
                yield from ((n, vectors) for n in rows if n * vectors <= 32)
            continue
        for count in range(1, 15):
            held = count * vectors * analysis.accumulators
            if held + each * vectors * (count > 1) + spare <= registers or count == vectors == 1:
                yield count, vectors


def _can_decode(
    analysis: StageAnalysis, axes: Axes, packing: Sequence[tuple[Access, Packing]], rows: Tiling
) -> bool:
    """Whether the weights are packed along the columns, and several tiles of rows share them."""
    weights = [(x, how) for x, how in packing if x in analysis.encoded]
    are_panels = all(how == "whole" and not x.uses(axes.rows) for x, how in weights)
    return (
        are_panels
        and rows.tiles > 1
        and not axes.on_depth
        and analysis.encoded[0].uses(axes.columns)
    )


def plan(analysis: StageAnalysis, choice: Mapping[str, Any], placement: Placement) -> LoopPlan:
    """Turns knob values into a plan. Many values give the same plan, which is measured once."""
    axes, (height, vectors) = choice["axes"], choice["tile"]
    shape, is_root = placement.shape, not placement.is_attached
    if placement.local:  # a part of two fused axes has no constant box if the inner is symbolic
        axes = axes._replace(rows=analysis.fusable(axes.rows))
    axes = Axes(placement.contiguous(axes.columns), placement.contiguous(axes.rows), axes.on_depth)

    def tiled(dimension: Dimension, size: int, blocks: int) -> Tiling:
        count = blocks if placement.has_blocks(dimension) else 1
        return Tiling.of(placement.length(dimension), size, count)

    width = vectors * (1 if axes.on_depth else analysis.lanes)
    columns = tiled(axes.columns, width, choice["column_blocks"])
    if analysis.dot:  # an intrinsic fills whole vectors
        columns = columns._replace(size=-(-columns.size // analysis.lanes) * analysis.lanes)
    rows = tiled(axes.rows, height, choice["row_blocks"])
    taken = {*axes.columns, *axes.rows, *analysis.cases}
    batch = tuple(n for n in range(analysis.rank) if n not in taken and shape[n] > 1)
    last = shape[batch[-1]] if batch else 1
    batch_block = min(choice["batch_block"], last) if placement.has_blocks(batch[-1:]) else last

    length, per_step = analysis.length(analysis.depth), analysis.lanes if axes.on_depth else 1
    blocks = 1 if analysis.is_one_pass else -(-length // (choice.get("depth", 1) * per_step))
    depth = Tiling.of(length, min(choice.get("unroll", 1) * per_step, 128), blocks)
    window = list(map(analysis.length, analysis.window))
    unrolled = choice.get("window", 0) * (not analysis.is_ragged)
    while unrolled and prod(window[-unrolled:]) > _MOST_TAPS:
        unrolled -= 1
    if window and depth.size < length:  # the depth stays a loop, so only what is inside it counts
        inside = analysis.reduced[::-1].index(analysis.depth)
        unrolled = min(unrolled, inside)
        if inside and not axes.on_depth:
            depth = Tiling.of(length, 1, blocks)  # the window is unrolled instead

    partial = [x for x in axes[:2] if any(shape[i] < analysis.extents[i] for i in x)]

    def packed(n: int, operand: Access) -> Packing:
        # A copy is tiled from the start of each axis, so it cannot serve a part of a tiled axis.
        if any(map(operand.uses, partial)):
            return "no"
        asked: Packing = choice.get(f"pack{n}", "no")
        return "block" if asked == "whole" and operand.tensor in placement.local else asked

    packing = tuple((operand, packed(n, operand)) for n, operand in enumerate(analysis.operands))
    rows_outside = choice["rows_outside"] or min(rows.tiles, columns.tiles) == 1
    outer = rows if rows_outside else columns
    tasks = columns.blocks * rows.blocks * placement.length(batch) / batch_block
    goes_down = batch_block > 1 or (rows_outside and rows.tiles > 1 and len(axes.rows) == 1)
    # A copy that serves all steps would be made before the producers' first one.
    copied = (x for x, how in packing if how != "no" and x.tensor in placement.local)
    goes_down &= all(x.uses(batch[-1:] if batch_block > 1 else axes.rows) for x in copied)
    copies = any(how != "no" and x.tensor not in analysis.program.constants for x, how in packing)
    return LoopPlan(
        analysis,
        placement,
        axes,
        columns,
        rows,
        depth,
        batch,
        batch_block,
        unrolled,
        rows_outside,
        packing,
        copy_rows=choice.get("copy_rows", 1) if copies else 1,
        prefetch_output=choice.get("prefetch_output", False) and is_root,
        prefetch_panel=choice.get("prefetch_panel", False) and outer.tiles > 1,
        prefetch_block=choice["prefetch_block"] and is_root and tasks >= 32,
        prefetch_terms=choice.get("prefetch_terms", 0) * (not axes.on_depth),
        is_parallel=choice["is_parallel"] and is_root and tasks > 1,
        slides=choice.get("slides", False) and is_root and goes_down and depth.blocks == 1,
        decodes=choice.get("decodes", False) and _can_decode(analysis, axes, packing, rows),
    )
