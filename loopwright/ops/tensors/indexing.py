"""Primitives that pick elements out of a tensor, by slices or by tensors of indices."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import NamedTuple

from loopwright import te
from loopwright.dtypes import INDEX
from loopwright.errors import LoopwrightError
from loopwright.ir import Expr, arith
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ops.definitions.arguments import described, integer, one_axis
from loopwright.ops.definitions.extents import (
    broadcast,
    ceildiv,
    extent,
    greatest,
    least,
    quotient,
    replaced,
    same,
    surely,
)
from loopwright.ops.definitions.namespace import Extent, Shape
from loopwright.ops.tensors.lazy import AnyTensor, Index, Lazy

Subscript = Extent | slice | EllipsisType | None


class _Range(NamedTuple):
    start: Extent
    step: int
    length: Extent


def strided_slice(x: AnyTensor, key: Subscript | tuple[Subscript, ...]) -> Lazy:
    """`x[key]` by NumPy's basic indexing, as in `strided_slice(x, np.s_[1:, ..., ::-2, None])`."""
    sizes = iter(x.shape)
    picks = [None if item is None else _pick(item, next(sizes)) for item in _expanded(key, x)]
    kept = [pick for pick in picks if pick is None or isinstance(pick, _Range)]

    def element(index: Index) -> Expr:
        moving = (p.start + i * p.step for p, i in zip(kept, index, strict=True) if p is not None)
        return x(*(next(moving) if isinstance(p, _Range) else p for p in picks if p is not None))

    return Lazy(tuple(1 if pick is None else pick.length for pick in kept), element)


def _expanded(key: Subscript | tuple[Subscript, ...], x: AnyTensor) -> list[Subscript]:
    """Returns the items of `key`, with whole slices for the dimensions that it leaves out."""
    items = list(key) if isinstance(key, tuple) else [key]
    gaps = [n for n, item in enumerate(items) if item is ...]
    used = sum(item is not None for item in items) - len(gaps)
    if len(gaps) > 1:
        raise LoopwrightError("an index may have only one ellipsis.")
    if used > x.ndim:
        raise LoopwrightError(f"{used} indices are too many for {described(x)}.")
    gap = gaps[0] if gaps else len(items)
    return [*items[:gap], *[slice(None)] * (x.ndim - used), *items[gap + 1 :]]


def _pick(item: Subscript, size: Extent) -> _Range | Extent:
    if isinstance(item, slice):
        return _range(item, size)
    position = _wrapped(item, size)
    if surely(position < 0) or surely(position >= size):
        raise LoopwrightError(f"index {item} is out of range for an extent of {size}.")
    return position


def _range(item: slice, size: Extent) -> _Range:
    """Works like `slice.indices`, for a size that may be symbolic.

    Each end is clamped only on its own side, so that `[1:]` and `[:-1]` get one length.
    """
    step = 1 if item.step is None else integer(item.step, "the step of a slice")
    if not step:
        raise LoopwrightError("the step of a slice cannot be 0.")
    # The half-open range [low, high) that the slice walks, from one end or the other.
    first, last, shift = (item.start, item.stop, 0) if step > 0 else (item.stop, item.start, 1)
    low = 0 if first is None else greatest(_wrapped(first, size) + shift, 0)
    high = size if last is None else least(_wrapped(last, size) + shift, size)
    length = arith.maximum(ceildiv(high - low, abs(step)), 0)
    length = simplify(length, Scope().assume(arith.convert(size >= 0)))
    return _Range(low if step > 0 else high - 1, step, extent(length))


def _wrapped(value: object, size: Extent) -> Extent:
    """Returns a position counted from the start. A negative `value` counts from the end."""
    position = arith.to_index(value, "an index")
    return extent(te.if_then_else(position < 0, position + size, position))


def split(x: AnyTensor, sections: int | Sequence[Extent], axis: int = 0) -> tuple[Lazy, ...]:
    """Cuts `x` into that many equal parts or, given a sequence, at those positions."""
    along = one_axis(axis, x.ndim)
    size = x.shape[along]
    if isinstance(sections, list | tuple | range):
        ends = itertools.pairwise([None, *sections, None])
        parts = [_range(slice(*pair), size) for pair in ends]
    elif (length := quotient(size, count := integer(sections, "sections", 1))) is not None:
        parts = [_Range(n * length, 1, length) for n in range(count)]
    else:
        raise LoopwrightError(f"axis {axis} of {described(x)} has no {sections} equal parts.")

    def cut(part: _Range) -> Lazy:
        shape = replaced(x.shape, along, part.length)
        return Lazy(shape, lambda i: x(*replaced(i, along, part.start + i[along])))

    return tuple(map(cut, parts))


def gather(x: AnyTensor, indices: Sequence[AnyTensor], axis: int) -> Lazy:
    """`x[:, ..., i, j, ...]`, for tensors of indices into the axes from `axis` on."""
    shape, source = gathered(x, indices, axis)
    return Lazy(shape, lambda index: x(*source(index)), x.name)


def gathered(
    x: AnyTensor, indices: Sequence[AnyTensor], axis: int
) -> tuple[Shape, Callable[[Index], Index]]:
    """Returns the shape that `gather` gives, and the map from its indices to those of `x`."""
    if wrong := [i for i in indices if i.type.kind not in ("int", "uint", "index")]:
        raise LoopwrightError(f"indices must be integers, but {wrong[0].name} is {wrong[0].dtype}.")
    shape = broadcast(*(i.shape for i in indices))
    end = axis + len(shape)

    def position(i: AnyTensor, index: Index, size: Extent) -> Extent:
        own = zip(index[end - i.ndim : end], i.shape, strict=True)
        given = i(*(0 if same(n, 1) else at for at, n in own))
        if given.type is INDEX:  # it comes from `arange`, so it is in range
            return extent(given)
        given = given.astype("int64")
        return te.if_then_else(given < 0, given + size, given) if i.type.is_signed else given

    def source(index: Index) -> Index:
        found = (position(i, index, x.shape[axis + n]) for n, i in enumerate(indices))
        return (*index[:axis], *found, *index[end:])

    return (*x.shape[:axis], *shape, *x.shape[axis + len(indices) :]), source
