"""Operators that keep the elements, and change how they are arranged."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from loopwright import dtypes
from loopwright.errors import LoopwrightError
from loopwright.ir import Expr, Tensor, arith
from loopwright.ir.expr import Operand
from loopwright.ops._arguments import Axes, checked, described, listed, one_axis, some_axes
from loopwright.ops._extents import (
    Extent,
    Index,
    Shape,
    as_shape,
    at,
    product,
    quotient,
    ravel,
    replaced,
    require_broadcasts,
    same,
    surely,
    unravel,
)
from loopwright.ops._stages import stage


@checked
def reshape(x: Tensor, shape: Extent | Sequence[Extent], *, name: str = "reshape") -> Tensor:
    """The same elements in row-major order. One extent may be -1, for whatever is left."""
    target = _completed(as_shape(shape), x)
    old, new = _without_units(x.shape, x.shape), _without_units(target, target)

    def element(index: Index) -> Expr:
        moving = _without_units(index, target)
        found = (
            i
            for source, run in _runs(old, new)
            for i in unravel(ravel(moving[run], new[run]), old[source])
        )
        return x(*[0 if same(size, 1) else next(found) for size in x.shape])

    return stage(target, element, name)


def _completed(shape: Shape, x: Tensor) -> Shape:
    count = product(x.shape)
    if negative := [d for d, size in enumerate(shape) if surely(size < 0)]:
        if len(negative) > 1 or not same(shape[negative[0]], -1):
            raise LoopwrightError(f"a shape may have one -1 and no other negative, got {shape}.")
        if (left := quotient(count, product(replaced(shape, negative[0])))) is not None:
            return replaced(shape, negative[0], left)
    elif same(product(shape), count):
        return shape
    raise LoopwrightError(
        f"{described(x)} has {count} elements, which do not fill {shape} exactly."
    )


def _without_units(items: Index, shape: Shape) -> Index:
    return tuple(item for item, size in zip(items, shape, strict=True) if not same(size, 1))


def _runs(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Cuts both shapes into runs of equal size, so that only merged dimensions need a division.

    (n, 6, 4, 5) and (n, 2, 3, 20) give n | 6 | 4, 5 and n | 2, 3 | 20.
    """
    i = j = 0
    for a in range(1, len(old)):
        ends = (b for b in range(j + 1, len(new)) if same(product(old[i:a]), product(new[j:b])))
        if b := next(ends, None):
            yield slice(i, a), slice(j, b)
            i, j = a, b
    yield slice(i, None), slice(j, None)


@checked
def flatten(x: Tensor, start_axis: int = 0, end_axis: int = -1, *, name: str = "flatten") -> Tensor:
    """Merges the dimensions from `start_axis` to `end_axis`, both included."""
    shape = x.shape or (1,)
    start, end = one_axis(start_axis, len(shape)), one_axis(end_axis, len(shape)) + 1
    if start >= end:
        raise LoopwrightError(f"start_axis, {start_axis}, comes after end_axis, {end_axis}.")
    return reshape(x, (*shape[:start], product(shape[start:end]), *shape[end:]), name=name)


@checked
def squeeze(x: Tensor, axis: Axes = None, *, name: str = "squeeze") -> Tensor:
    """Drops dimensions of extent 1: those named, or all of them."""
    units = [d for d, size in enumerate(x.shape) if same(size, 1)]
    dropped = units if axis is None else some_axes(axis, x.ndim)
    if wrong := [d for d in dropped if d not in units]:
        raise LoopwrightError(f"axis {wrong[0]} of {described(x)} does not have extent 1.")
    return reshape(x, [size for d, size in enumerate(x.shape) if d not in dropped], name=name)


@checked
def expand_dims(x: Tensor, axis: int | Sequence[int], *, name: str = "expand_dims") -> Tensor:
    """Adds dimensions of extent 1, at these positions of the result."""
    rank, old = x.ndim + len(listed(axis)), iter(x.shape)
    added = some_axes(listed(axis), rank)
    return reshape(x, [1 if d in added else next(old) for d in range(rank)], name=name)


@checked
def transpose(x: Tensor, axes: Sequence[int] | None = None, *, name: str = "transpose") -> Tensor:
    """Dimension d of the result is dimension `axes[d]` of `x`. By default, they are reversed."""
    order = some_axes(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise LoopwrightError(f"the axes {axes} must name each dimension of {described(x)}.")
    shape = [x.shape[d] for d in order]
    return stage(shape, lambda i: x(*(i[order.index(d)] for d in range(x.ndim))), name)


@checked
def broadcast_to(
    x: Tensor, shape: Extent | Sequence[Extent], *, name: str = "broadcast_to"
) -> Tensor:
    """Repeats `x` along new leading dimensions, and along those of extent 1."""
    require_broadcasts(x, target := as_shape(shape))
    return stage(target, lambda index: at(x, index), name)


@checked
def full(
    shape: Extent | Sequence[Extent], value: Operand, dtype: object = None, *, name: str = "full"
) -> Tensor:
    """`value` everywhere. Without `dtype`, a Python number is a bool, an int32 or a float32."""
    if dtype is None:
        dtype = value.dtype if isinstance(value, np.generic) else arith.convert(value).dtype
    target = dtypes.parse(dtype)
    return stage(as_shape(shape), lambda _: arith.convert(value, target).astype(target), name)
