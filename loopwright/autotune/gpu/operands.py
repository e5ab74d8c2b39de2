"""Reads a reduction as a product: which axes are its rows and its columns, and what it can stage.

Rows are the axes that one operand has to itself, and columns those of another. So a convolution is
a product too, with filters for rows and pixels for columns, and the copy of a tile is its im2col.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loopwright.autotune.analysis.access import Access, Dimension, accesses
from loopwright.autotune.analysis.stage import StageAnalysis
from loopwright.autotune.analysis.work import Sizes
from loopwright.autotune.gpu.rule import WIDEST, aligned_lanes, joinable
from loopwright.ir.expr import Expr, Load
from loopwright.ir.visit import loads, rewrite_loads
from loopwright.schedule.primitives import intrinsics
from loopwright.schedule.primitives.intrinsics import Intrinsic
from loopwright.target.gpus import Gpu

_MOST_STAGED = 4


class Operand(NamedTuple):
    access: Access
    side: int  # 0 if it depends on the rows, and 1 if on the columns
    runs_deep: bool  # whether its memory is nearer along the reduction than along its side
    lanes: int  # that one load can take, that way


@dataclass(frozen=True)
class Product:
    analysis: StageAnalysis  # before inlining, so that a padded or transformed operand is one load
    sides: tuple[Dimension, Dimension]
    depth: Dimension
    operands: Sequence[Operand]

    @staticmethod
    def of(analysis: StageAnalysis, expand: Callable[[Expr], Expr], sizes: Sizes) -> Product | None:
        """`expand` inlines what is to be."""
        depth = tuple(range(analysis.rank, len(analysis.axes)))
        packable = [x for x, can in zip(analysis.operands, analysis.can_pack, strict=True) if can]
        families: dict[frozenset[Access], list[int]] = defaultdict(list)
        for n in analysis.spatial:
            families[
                frozenset(x for x in packable if analysis.axes[n] in x.loads[0].variables)
            ].append(n)
        pairs = [
            (joinable(analysis, families[x]), joinable(analysis, families[y]))
            for x in families
            for y in families
            if x and y and x.isdisjoint(y) and families[x][-1] < families[y][-1]
        ]
        if not pairs or joinable(analysis, depth) != depth:
            return None
        sides = max(pairs, key=lambda pair: min(map(analysis.length, pair)))
        operands = [
            _operand(analysis, x, side, (sides[side], depth), expand, sizes)
            for side in range(2)
            for x in packable
            if analysis.axes[sides[side][-1]] in x.loads[0].variables
        ]
        return Product(analysis, sides, depth, operands[:_MOST_STAGED])

    @property
    def shape(self) -> tuple[int, int, int]:
        """Rows, columns and depth."""
        rows, columns, depth = map(self.analysis.length, (*self.sides, self.depth))
        return rows, columns, depth

    def intrinsic(self, gpu: Gpu) -> Intrinsic | None:
        """The one that could do its work, if there is one."""
        node, first = self.analysis.op.reduction, self.operands[0].access.tensor
        if node is None or not first.type.is_half or [x.side for x in self.operands] != [0, 1]:
            return None
        found = intrinsics.wmma(first.type)
        stand_ins: dict[Expr, Load] = dict(
            zip(
                (x.access.loads[0] for x in self.operands),
                loads(*found.definition.body),
                strict=True,
            )
        )
        if any(x not in stand_ins or x.type is not first.type for x in loads(*node.values)):
            return None
        terms = [rewrite_loads(term, stand_ins.__getitem__) for term in node.values]
        fits = (
            min(self.shape) >= 16
            and gpu.arch >= found.oldest_arch
            and len(self.analysis.tensors) == 1
        )
        return (
            found
            if fits and intrinsics.matching_order(found, found.axes, node.combiner, terms)
            else None
        )


def _operand(
    analysis: StageAnalysis,
    access: Access,
    side: int,
    directions: tuple[Dimension, Dimension],
    expand: Callable[[Expr], Expr],
    sizes: Sizes,
) -> Operand:
    sources = accesses(loads(expand(access.loads[0])), analysis.axes, sizes)
    source = max(sources, key=lambda x: x.size, default=access)

    def distance(direction: Dimension) -> tuple[float, int]:
        last = next((n for n in reversed(direction) if analysis.extents[n] > 1), direction[-1])
        return abs(source.strides[last]) or float("inf"), -analysis.extents[last]

    nearest = min(directions, key=distance)
    lanes = aligned_lanes(analysis, source, nearest, WIDEST // access.tensor.type.bytes)
    return Operand(access, side, nearest is directions[1], lanes)
