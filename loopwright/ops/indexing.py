"""Operators that pick elements out of a tensor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

from loopwright import te
from loopwright.errors import LoopwrightError
from loopwright.ir import Expr, Tensor, arith
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ops._arguments import (
    Axes,
    checked,
    described,
    integer,
    one_axis,
    some_axes,
)
from loopwright.ops._extents import (
    Extent,
    Index,
    ceildiv,
    extent,
    greatest,
    least,
    quotient,
    replaced,
    surely,
)
from loopwright.ops._stages import stage
from loopwright.ops.shapes import flatten

Subscript = Extent | slice | EllipsisType | None


class _Range(NamedTuple):
    start: Extent
    step: int
    length: Extent


@checked
def strided_slice(
    x: Tensor, key: Subscript | tuple[Subscript, ...], *, name: str = "strided_slice"
) -> Tensor:
    """`x[key]` by NumPy's basic indexing, as in `strided_slice(x, np.s_[1:, ..., ::-2, None])`."""
    sizes = iter(x.shape)
    picks = [None if item is None else _pick(item, next(sizes)) for item in _expanded(key, x)]
    kept = [pick for pick in picks if pick is None or isinstance(pick, _Range)]

    def element(index: Index) -> Expr:
        moving = (p.start + i * p.step for p, i in zip(kept, index, strict=True) if p is not None)
        return x(*(next(moving) if isinstance(p, _Range) else p for p in picks if p is not None))

    return stage([1 if pick is None else pick.length for pick in kept], element, name)


def _expanded(key: Subscript | tuple[Subscript, ...], x: Tensor) -> list[Subscript]:
    """The items of `key`, with whole slices for the dimensions that it leaves out."""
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
    """`slice.indices`, for a size that may be symbolic.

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
    return _Range(low if step > 0 else high - 1, step, length)


def _wrapped(value: object, size: Extent) -> Extent:
    """A position that counts from the end if it is negative."""
    position = arith.to_index(value, "an index")
    return extent(te.if_then_else(position < 0, position + size, position))


@checked
def flip(x: Tensor, axis: Axes = None, *, name: str = "flip") -> Tensor:
    """Reverses the order along the axes named, or along all of them."""
    flipped = some_axes(axis, x.ndim)
    key = tuple(slice(None, None, -1 if d in flipped else 1) for d in range(x.ndim))
    return strided_slice(x, key, name=name)


@checked
def split(
    x: Tensor, sections: int | Sequence[Extent], axis: int = 0, *, name: str = "split"
) -> tuple[Tensor, ...]:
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

    def cut(n: int, part: _Range) -> Tensor:
        shape = replaced(x.shape, along, part.length)
        return stage(shape, lambda i: x(*replaced(i, along, part.start + i[along])), f"{name}.{n}")

    return tuple(itertools.starmap(cut, enumerate(parts)))


@checked
def take(x: Tensor, indices: Tensor, axis: int | None = None, *, name: str = "take") -> Tensor:
    """Gathers along `axis`, or from all of `x` flattened.

    A negative index counts from the end. One that is out of range fails the call.
    """
    if indices.type.kind not in ("int", "uint"):
        raise LoopwrightError(f"indices must be integers, but {indices.name} is {indices.dtype}.")
    if axis is None:
        x, axis = flatten(x, name=f"{name}.flat"), 0
    start = one_axis(axis, x.ndim)
    end = start + indices.ndim

    def element(index: Index) -> Expr:
        given = indices(*index[start:end])
        position = _wrapped(given, x.shape[start]) if indices.type.is_signed else given
        return x(*index[:start], position, *index[end:])

    return stage(replaced(x.shape, start, *indices.shape), element, name)
