"""Recognizes a reduction as a matrix product: finds its rows, its columns and its operands.

Rows are the axes that index only one operand, and columns those that index only another. So a
convolution is a product too: filters are rows, pixels are columns, and copying a tile is im2col.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from loopwright.autotune.analysis.access import Access, Dimension, accesses
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.analysis.work import weighted
from loopwright.autotune.gpu.estimate import VECTOR_BYTES, aligned_lanes
from loopwright.ir import arith
from loopwright.ir.expr import Expr, Load
from loopwright.ir.visit import loads, rewrite_loads
from loopwright.schedule.intrinsics.wmma import STEP_BYTES, MatrixProduct, matching_order
from loopwright.target.gpus import Gpu

_MOST_STAGED = 4  # operands in shared memory


class Operand(NamedTuple):
    access: Access
    side: int  # 0 if it depends on the rows, and 1 if on the columns
    along_depth: bool  # whether its stride is smaller along the depth than along its side
    lanes: int  # how many elements one load can take in that direction
    is_stored: bool  # whether it is a tensor's elements as they are, perhaps with zeros around
    work: float  # the instructions that fetch one load of it


class Product(NamedTuple):
    analysis: StageAnalysis  # before inlining, so that a padded or transformed operand is one load
    sides: tuple[Dimension, Dimension]
    depth: Dimension
    operands: Sequence[Operand]

    @staticmethod
    def of(analysis: StageAnalysis) -> Product | None:
        """Recognizes a stage as a matrix product. Returns None if it is not one."""
        depth = _in_memory_order(analysis)
        packable = [x for x, can in zip(analysis.operands, analysis.can_pack, strict=True) if can]
        families: dict[frozenset[Access], list[int]] = defaultdict(list)
        for n in analysis.spatial:
            families[frozenset(x for x in packable if n in analysis.indexed_by(x))].append(n)
        pairs = [
            (analysis.fusable(families[x]), analysis.fusable(families[y]))
            for x in families
            for y in families
            if x and y and x.isdisjoint(y) and families[x][-1] < families[y][-1]
        ]
        if (
            not pairs
            or analysis.is_ordered
            or analysis.fusable(analysis.reduce_axes) != analysis.reduce_axes
        ):
            return None
        sides = max(pairs, key=lambda pair: min(map(analysis.length, pair)))
        return Product(analysis, sides, depth, ()).with_sides(sides)

    def with_sides(self, sides: tuple[Dimension, Dimension]) -> Product:
        analysis = self.analysis
        operands = [
            operand_of(analysis, x, side, sides[side], self.depth)
            for side in range(2)
            for x, can_pack in zip(analysis.operands, analysis.can_pack, strict=True)
            if can_pack and sides[side][-1] in analysis.indexed_by(x)
        ]
        return self._replace(sides=sides, operands=operands[:_MOST_STAGED])

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of rows, columns and steps of the depth."""
        rows, columns, depth = map(self.analysis.length, (*self.sides, self.depth))
        return rows, columns, depth

    def intrinsics(self, gpu: Gpu) -> list[MatrixProduct]:
        """Returns the tensor cores' products that can compute it, at their smallest shapes."""
        node, (rows, columns, depth) = self.analysis.op.reduction, self.shape
        kinds = "_".join(x.access.tensor.dtype for x in self.operands)
        step = STEP_BYTES // self.operands[0].access.tensor.type.bytes
        names = f"wmma_{kinds}_16x16x{step}", f"wgmma_{kinds}_64x16x{step}"
        found = [x for x in map(MatrixProduct.named, names) if x and x.runs_on(gpu)]
        found = [x for x in found if rows >= x.rows and columns >= x.columns and depth >= x.depth]
        if node is None or not found or [x.side for x in self.operands] != [0, 1]:
            return []
        intrinsic, own = found[0].intrinsic, (x.access.loads[0] for x in self.operands)
        pairs = zip(own, loads(*intrinsic.definition.body), strict=True)
        replacements: dict[Expr, Load] = dict(pairs)
        if len(self.analysis.tensors) > 1 or any(
            x not in replacements for x in loads(*node.values)
        ):
            return []
        terms = [rewrite_loads(term, replacements.__getitem__) for term in node.values]
        return found if matching_order(intrinsic, intrinsic.axes, node.combiner, terms) else []


def _in_memory_order(analysis: StageAnalysis) -> Dimension:
    """Returns the reduce axes, with the one along which the largest operand is contiguous last."""
    axes = analysis.reduce_axes
    if not analysis.operands or analysis.symbolic.intersection(axes):
        return axes
    largest = max(analysis.operands, key=lambda x: x.volume(analysis.extents))
    return tuple(sorted(axes, key=lambda n: (analysis.extents[n] > 1, -abs(largest.strides[n]))))


def operand_of(
    analysis: StageAnalysis, access: Access, side: int, axes: Dimension, depth: Dimension
) -> Operand:
    program, directions = analysis.program, (axes, depth)
    inlined = program.inline(analysis.stage.name, access.loads[:1])
    sources = accesses(loads(*inlined), analysis.axes, program.sizes)
    source = max(sources, key=lambda x: x.size, default=access)

    def distance(direction: Dimension) -> tuple[float, int]:
        last = next((n for n in reversed(direction) if analysis.extents[n] > 1), direction[-1])
        return abs(source.strides[last]) or float("inf"), -analysis.extents[last]

    nearest = min(directions, key=distance)
    lanes = aligned_lanes(analysis, source, nearest, VECTOR_BYTES // access.tensor.type.bytes)
    is_stored = arith.guarded_load(inlined[0]) is not None
    divisions = len(axes) + sum(analysis.extents[n] > 1 for n in depth) - 2
    work = 3 + 3 * divisions + sum(weighted(*inlined).values())
    return Operand(access, side, nearest is directions[1], lanes, is_stored, work)
