"""How a stage's loads move through memory as its axes advance."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod

from loopwright.dtypes import INDEX
from loopwright.ir.expr import Apply, Axis, Cast, Expr, Load, Op, Select, Source, as_int
from loopwright.ir.linear import Linear
from loopwright.ir.visit import postorder

_ASSUMED_EXTENT = 1024  # of a symbolic size
_SLOW_OPS = {Op.DIV: 6, Op.SQRT: 8, Op.FLOORDIV: 16, Op.MOD: 16}


def nominal(extent: Expr) -> int:
    """The extent, or a likely one if it is symbolic."""
    known = as_int(extent)
    return _ASSUMED_EXTENT if known is None else max(known, 1)


def volume(axes: Iterable[Axis]) -> int:
    return prod(nominal(axis.extent) for axis in axes)


def size_in_bytes(source: Source) -> int:
    return prod(map(nominal, source.extents)) * source.type.bytes


@dataclass(frozen=True, eq=False)
class Access:
    """`strides` gives, in elements, the step for each axis that the load depends on.

    The step is None where it is not a constant.
    """

    load: Load
    strides: dict[Axis, int | None]

    @staticmethod
    def of(load: Load, axes: Sequence[Axis]) -> Access:
        offset = Linear({})
        for index, extent in zip(load.indices, load.source.extents, strict=True):
            offset = offset * nominal(extent) + Linear.of(index)
        return Access(load, {axis: offset.stride(axis) for axis in axes if axis in load.variables})

    def is_contiguous(self, axis: Axis) -> bool:
        return self.strides.get(axis) in (1, -1)


def data_operations(*roots: Expr) -> list[Expr]:
    """The nodes that do arithmetic on data, as opposed to indices."""
    outside_indices = postorder(roots, lambda x: () if isinstance(x, Load) else x.operands)
    return [
        node
        for node in outside_indices
        if isinstance(node, Apply | Cast | Select) and node.operands[-1].type is not INDEX
    ]


def operation_count(*roots: Expr) -> int:
    """About how many instructions the arithmetic on data takes, with multiply-adds fused."""
    count = 0
    for node in data_operations(*roots):
        count += _SLOW_OPS.get(node.op, 1) if isinstance(node, Apply) else 1
        count -= _is(Op.ADD, node) and any(_is(Op.MUL, x) for x in node.operands)
    return count


def _is(op: Op, node: Expr) -> bool:
    return isinstance(node, Apply) and node.op is op and node.type.is_float
