"""Primitives that fill a tensor, join several, or add a border."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from loopwright import dtypes, te
from loopwright.errors import LoopwrightError
from loopwright.ir import Expr, arith
from loopwright.ir.expr import Operand
from loopwright.ops.definitions.arguments import described, listed, one_axis
from loopwright.ops.definitions.extents import extent, replaced, same, same_shape, surely
from loopwright.ops.definitions.namespace import Extent, Widths
from loopwright.ops.tensors.elementwise import promote
from loopwright.ops.tensors.lazy import AnyTensor, Index, Lazy


def full(shape: Extent | Sequence[Extent], value: Operand, dtype: object = None) -> Lazy:
    """`value` everywhere. Without `dtype`, a Python number is a bool, an int32 or a float32."""
    if dtype is None:
        dtype = value.dtype if isinstance(value, np.generic) else arith.convert(value).dtype
    number = arith.convert(value, target := dtypes.parse(dtype)).astype(target)
    return Lazy(tuple(map(extent, listed(shape))), lambda _: number)


def arange(count: Extent) -> Lazy:
    return Lazy((count,), lambda index: index[0])


def concatenate(tensors: Sequence[AnyTensor], axis: int = 0) -> Lazy:
    """Joins tensors along an axis. Their other extents must match."""
    first = tensors[0]
    along = one_axis(axis, first.ndim)
    for x in tensors:
        is_alike = same_shape(replaced(x.shape, along), replaced(first.shape, along))
        if x.ndim != first.ndim or not is_alike:
            raise LoopwrightError(
                f"{described(first)} and {described(x)} may differ only along axis {axis}."
            )
    promoted = promote(tensors)
    parts = [x for x in promoted if not same(x.shape[along], 0)] or promoted[:1]
    *starts, total = itertools.accumulate((x.shape[along] for x in parts), initial=extent(0))

    def element(i: Index) -> Expr:
        moved = (replaced(i, along, i[along] - start) for start in starts)
        return piecewise(i[along], starts, [x(*at) for x, at in zip(parts, moved, strict=True)])

    return Lazy(replaced(first.shape, along, total), element)


def piecewise(position: Extent, starts: Sequence[Extent], values: Sequence[Expr]) -> Expr:
    """Selects the value of the last piece that starts at or before `position`, by bisection."""
    if not (half := len(values) // 2):
        return values[0]
    return te.if_then_else(
        position < starts[half],
        piecewise(position, starts[:half], values[:half]),
        piecewise(position, starts[half:], values[half:]),
    )


def pad(x: AnyTensor, widths: Widths, value: Operand) -> Lazy:
    """Adds a border of `value`. A negative width crops."""
    border, axes = (
        arith.convert(value, x.type).astype(x.type),
        list(zip(x.shape, widths, strict=True)),
    )

    def element(index: Index) -> Expr:
        source, inside = [], []
        for position, (size, (before, after)) in zip(index, axes, strict=True):
            source.append(i := position - before)
            inside += [i >= 0] * (not surely(before <= 0)) + [i < size] * (not surely(after <= 0))
        return te.if_then_else(te.all(*inside), x(*source), border)

    return Lazy(tuple(extent(before + size + after) for size, (before, after) in axes), element)
