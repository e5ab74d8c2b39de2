"""Recognises reductions with reuse, whatever their reducer and body, and lists their tilings.

A reduction has reuse if one of its loads leaves out a spatial axis, so neighbouring outputs share
it. Matrix products, convolutions and pairwise distances all do. Two spatial axes make the register
tile: `columns` runs along vectors and `rows` across them. The rest are batch axes.

    parallel for batch axes, column block, row block:
        for depth block:                    # of the longest reduce axis
            for outer tile:                 # rows or columns; its operands stay in level 1
                for inner tile:             # the other; its operands stream from level 2
                    for depth, other reduce axes:
                        unrolled rows, vectorized columns
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from loopwright.autotune.machine import Machine
from loopwright.autotune.rules.access import Access, nominal, operation_count
from loopwright.ir.expr import Axis
from loopwright.ir.tensor import Compute
from loopwright.ir.visit import loads, substitute
from loopwright.schedule.accesses import audit

Packing = Literal["no", "block", "whole"]
"""An operand is read where it is, copied block by block as it is needed, or copied beforehand."""

_BLOCK_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024)
_DEPTHS = (4, 8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 512, 768, 1024, 2048, 4096)


class Tiling(NamedTuple):
    """An axis as `blocks` of `tiles` of `size` elements. The last ones may overhang."""

    blocks: int
    tiles: int
    size: int

    @staticmethod
    def of(extent: int, size: int, blocks: int) -> Tiling:
        """Blocks of equal length, as near to `blocks` of them as whole tiles allow."""
        size = min(size, extent)
        count = -(-extent // size)
        tiles = -(-count // blocks)
        return Tiling(-(-count // tiles), tiles, size)

    @property
    def block(self) -> int:
        return self.tiles * self.size


class Plan(NamedTuple):
    """One schedule of a contraction. Axes are given by position; a row axis of -1 is none."""

    column_axis: int
    row_axis: int
    columns: Tiling
    rows: Tiling
    depth: Tiling  # a tile is the unrolled part
    rows_outside: bool
    packing: tuple[Packing, ...]  # for each operand
    copy_rows: int  # how many runs of an operand a copy reads side by side
    prefetch_output: bool
    prefetch_panel: bool  # the next outer tile's operands
    is_parallel: bool


@dataclass(frozen=True, eq=False)
class Contraction:
    op: Compute
    machine: Machine
    operands: tuple[Access, ...]
    can_pack: tuple[bool, ...]
    depth_axis: Axis
    operations: int  # for each term, the combiner's included
    element_bytes: int

    @staticmethod
    def match(op: Compute, machine: Machine) -> Contraction | None:
        checked = audit(op).op  # a load that is checked at run time cannot be packed
        assert isinstance(checked, Compute)
        reduce = checked.reduction
        if reduce is None or not reduce.axes:
            return None
        axes = {*op.axis, *reduce.axes}
        if any(x.reads or x.variables & axes for x in (*reduce.begins, *reduce.extents)):
            return None
        found = [Access.of(load, op.axis + reduce.axes) for load in loads(*reduce.values)]
        operands = tuple(x for x in found if not x.load.variables.isdisjoint(reduce.axes))
        spatial = [axis for axis in op.axis if nominal(axis.extent) > 1]
        if not any(axis not in operand.strides for operand in operands for axis in spatial):
            return None
        everything = list(loads(*checked.body))
        can_pack = tuple(
            not any(index.reads for index in x.load.indices)
            and not any(
                other is not x.load
                and other.source is x.load.source
                and other.variables & axes <= x.load.variables
                for other in everything
            )
            for x in operands
        )
        combiner = reduce.combiner
        terms = dict(zip(combiner.right, reduce.values, strict=True))
        operations = operation_count(*(substitute(result, terms) for result in combiner.results))
        depth_axis = max(reduce.axes, key=lambda axis: nominal(axis.extent))
        element_bytes = max(value.type.bytes for value in reduce.values)
        return Contraction(op, machine, operands, can_pack, depth_axis, operations, element_bytes)

    @property
    def lanes(self) -> int:
        return self.machine.target.vector_bytes // self.element_bytes

    def knobs(self) -> dict[str, tuple[Any, ...]]:
        """Each decision with its options. Neighbouring options are alike."""
        spatial = [n for n, axis in enumerate(self.op.axis) if nominal(axis.extent) > 1]
        pairs = [(c, r) for c in spatial for r in spatial if r != c] or [(spatial[0], -1)]
        longest = max(nominal(axis.extent) for axis in self.op.axis)
        counts = tuple(count for count in _BLOCK_COUNTS if count == 1 or count <= longest // 4)
        depth = nominal(self.depth_axis.extent)
        return {
            "axes": tuple(pairs),
            "tile": tuple(self._tiles()),
            "column_blocks": counts,
            "row_blocks": counts,
            "depth": tuple(size for size in _DEPTHS if size < 2 * depth) or _DEPTHS[:1],
            "unroll": (1, 2, 4, 8),
            "rows_outside": (True, False),
            **{f"pack{n}": ("no", "block", "whole") for n, can in enumerate(self.can_pack) if can},
            "copy_rows": (1, 4, 8),
            "prefetch_output": (False, True),
            "prefetch_panel": (False, True),
            "is_parallel": (True, False) if self.machine.threads > 1 else (False,),
        }

    def _tiles(self) -> Iterator[tuple[int, int]]:
        """(rows, vectors) that leave registers for the operands, and for any temporary."""
        assert self.op.reduction is not None
        target = self.machine.target
        spare = 1 if self.operations == 1 and target.has_fma else 2
        for vectors in (1, 2, 3, 4, 5, 6, 8):
            for rows in range(1, 15):
                held = rows * vectors * len(self.op.reduction.values)
                if held + min(rows, vectors) + spare <= target.registers or rows == vectors == 1:
                    yield rows, vectors

    def plan(self, choice: Mapping[str, Any]) -> Plan:
        """Many choices give the same plan, which is measured once."""
        (column_axis, row_axis), (height, vectors) = choice["axes"], choice["tile"]
        extents = [*(nominal(axis.extent) for axis in self.op.axis), 1]
        columns = Tiling.of(extents[column_axis], vectors * self.lanes, choice["column_blocks"])
        rows = Tiling.of(extents[row_axis], height, choice["row_blocks"])
        length = nominal(self.depth_axis.extent)
        unroll = choice["unroll"] if len(self.op.reduce_axis) == 1 else 1
        depth = Tiling.of(length, unroll, -(-length // choice["depth"]))
        packing = tuple(choice.get(f"pack{n}", "no") for n in range(len(self.operands)))
        rows_outside = choice["rows_outside"] or min(rows.tiles, columns.tiles) == 1
        outer_tiles = (rows if rows_outside else columns).tiles
        return Plan(
            column_axis,
            row_axis,
            columns,
            rows,
            depth,
            rows_outside,
            packing,
            copy_rows=choice["copy_rows"] if set(packing) != {"no"} else 1,
            prefetch_output=choice["prefetch_output"],
            prefetch_panel=choice["prefetch_panel"] and outer_tiles > 1,
            is_parallel=choice["is_parallel"],
        )

    def tile_axes(self, plan: Plan) -> tuple[Axis, Axis | None]:
        """The column axis and the row axis."""
        axes = self.op.axis
        return axes[plan.column_axis], axes[plan.row_axis] if plan.row_axis >= 0 else None
