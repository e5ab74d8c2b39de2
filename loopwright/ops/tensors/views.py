"""Primitives on tensors whose every element is the operand's, at an index that arithmetic gives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from loopwright.errors import LoopwrightError
from loopwright.ops.definitions.arguments import described, listed, some_axes
from loopwright.ops.definitions.extents import (
    extent,
    product,
    quotient,
    replaced,
    require_broadcasts,
    same,
    same_shape,
    surely,
)
from loopwright.ops.definitions.namespace import Extent, Shape, Window
from loopwright.ops.definitions.windows import windowed_shape
from loopwright.ops.tensors.lazy import AnyTensor, Index, Lazy, at


def reshape(x: AnyTensor, shape: Extent | Sequence[Extent]) -> Lazy:
    """The same elements in row-major order. One extent may be -1, for whatever is left."""
    target = _completed(tuple(map(extent, listed(shape))), x)
    old, new = _without_units(x.shape, x.shape), _without_units(target, target)

    def element(index: Index) -> Extent:
        moving = _without_units(index, target)
        found = (
            i
            for source, run in _runs(old, new)
            for i in _unravel(ravel(moving[run], new[run]), old[source])
        )
        return x(*(unit(d, index) if same(n, 1) else next(found) for d, n in enumerate(x.shape)))

    def unit(d: int, index: Index) -> Extent:
        """An axis of extent 1 keeps its index if it stays in place, counting from either end."""
        if same_shape(x.shape[: d + 1], target[: d + 1]):
            return index[d]
        return index[d - x.ndim] if same_shape(x.shape[d:], target[d - x.ndim :]) else 0

    return Lazy(target, element, x.name)


def _completed(shape: Shape, x: AnyTensor) -> Shape:
    """Fills in the -1 of `shape`, and checks that it holds the elements of `x`."""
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


def ravel(index: Sequence[Extent], shape: Sequence[Extent]) -> Extent:
    """Returns the position of `index` in row-major order."""
    position: Extent = 0
    for i, size in zip(index, shape, strict=True):
        position = position * size + i
    return position


def _unravel(position: Extent, shape: Sequence[Extent]) -> Index:
    if len(shape) <= 1:
        return (position,) * len(shape)
    return (*_unravel(position // shape[-1], shape[:-1]), position % shape[-1])


def transpose(x: AnyTensor, axes: Sequence[int] | None = None) -> Lazy:
    """Dimension d of the result is dimension `axes[d]` of `x`. By default, they are reversed."""
    order = some_axes(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise LoopwrightError(f"the axes {axes} must name each dimension of {described(x)}.")
    shape = tuple(x.shape[d] for d in order)
    return Lazy(shape, lambda i: x(*(i[order.index(d)] for d in range(x.ndim))), x.name)


def broadcast_to(x: AnyTensor, shape: Extent | Sequence[Extent]) -> Lazy:
    """Repeats `x` along new leading dimensions, and along those of extent 1."""
    require_broadcasts(x, target := tuple(map(extent, listed(shape))))
    return Lazy(target, lambda index: at(x, index, target), x.name)


def windows(x: AnyTensor, windows: Sequence[Window]) -> Lazy:
    """Each window's axis becomes its positions, and a new last axis holds its taps."""

    def element(index: Index) -> Extent:
        source = list(index[: x.ndim])
        for window, tap in zip(windows, index[x.ndim :], strict=True):
            source[window.axis] = source[window.axis] * window.stride + tap * window.dilation
        return x(*source)

    return Lazy(windowed_shape(x.shape, windows), element)
