"""Operators that make a larger tensor: out of several, out of copies of one, or with a border."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Literal

from loopwright import te
from loopwright.errors import LoopwrightError
from loopwright.ir import Expr, Tensor, arith
from loopwright.ir.expr import Operand
from loopwright.ops._arguments import (
    checked,
    described,
    listed,
    one_axis,
    per_dimension,
    require_tensor,
)
from loopwright.ops._extents import (
    Extent,
    Index,
    extent,
    greatest,
    least,
    replaced,
    same,
    same_shape,
    surely,
)
from loopwright.ops._precision import common
from loopwright.ops._stages import stage
from loopwright.ops.shapes import flatten


@checked
def concatenate(tensors: Sequence[Tensor], axis: int = 0, *, name: str = "concatenate") -> Tensor:
    """Joins tensors along an axis. Their other extents must match."""
    first = _first(tensors)
    along, dtype = one_axis(axis, first.ndim), common(*tensors)
    for x in tensors:
        is_alike = same_shape(replaced(x.shape, along), replaced(first.shape, along))
        if x.ndim != first.ndim or not is_alike:
            raise LoopwrightError(
                f"{described(first)} and {described(x)} may differ only along axis {axis}."
            )
    parts = [x for x in tensors if not same(x.shape[along], 0)] or [first]
    *starts, total = itertools.accumulate((x.shape[along] for x in parts), initial=extent(0))

    def element(i: Index) -> Expr:
        moved = (replaced(i, along, i[along] - start) for start in starts)
        values = [x(*index).astype(dtype) for x, index in zip(parts, moved, strict=True)]
        return _piecewise(i[along], starts, values)

    return stage(replaced(first.shape, along, total), element, name)


@checked
def stack(tensors: Sequence[Tensor], axis: int = 0, *, name: str = "stack") -> Tensor:
    """Joins tensors of one shape along a new axis."""
    first = _first(tensors)
    along, dtype = one_axis(axis, first.ndim + 1), common(*tensors)
    for x in tensors:
        if not same_shape(x.shape, first.shape):
            raise LoopwrightError(f"{described(first)} and {described(x)} must have one shape.")

    def element(i: Index) -> Expr:
        values = [x(*replaced(i, along)).astype(dtype) for x in tensors]
        return _piecewise(i[along], range(len(values)), values)

    return stage((*first.shape[:along], len(tensors), *first.shape[along:]), element, name)


def _first(tensors: Sequence[Tensor]) -> Tensor:
    if not isinstance(tensors, Sequence) or not tensors:
        raise LoopwrightError(f"expected a list of one tensor or more, got {tensors!r}.")
    for x in tensors:
        require_tensor(x, "each item of the list")
    return tensors[0]


def _piecewise(position: Extent, starts: Sequence[Extent], values: Sequence[Expr]) -> Expr:
    """The value of the last piece that starts at or before `position`, found by bisection."""
    if not (half := len(values) // 2):
        return values[0]
    return te.if_then_else(
        position < starts[half],
        _piecewise(position, starts[:half], values[:half]),
        _piecewise(position, starts[half:], values[half:]),
    )


@checked
def tile(x: Tensor, reps: Extent | Sequence[Extent], *, name: str = "tile") -> Tensor:
    """Repeats all of `x`, `reps[d]` times along each of the last dimensions."""
    counts = [_count(count, "reps") for count in listed(reps)]
    added = max(len(counts) - x.ndim, 0)
    counts = [1] * (x.ndim - len(counts)) + counts
    shape = [size * count for size, count in zip((1,) * added + x.shape, counts, strict=True)]

    def element(index: Index) -> Expr:
        own = zip(index[added:], x.shape, counts[added:], strict=True)
        return x(*(i if same(count, 1) else i % size for i, size, count in own))

    return stage(shape, element, name)


@checked
def repeat(x: Tensor, repeats: Extent, axis: int | None = None, *, name: str = "repeat") -> Tensor:
    """Repeats each element in place, along `axis` or along all of `x` flattened."""
    if axis is None:
        x, axis = flatten(x, name=f"{name}.flat"), 0
    along, count = one_axis(axis, x.ndim), _count(repeats, "repeats")
    shape = replaced(x.shape, along, x.shape[along] * count)
    return stage(shape, lambda i: x(*replaced(i, along, i[along] // count)), name)


def _count(value: object, what: str) -> Extent:
    if surely((count := extent(value, what)) < 0):
        raise LoopwrightError(f"{what} cannot be negative, got {value}.")
    return count


@checked
def pad(
    x: Tensor,
    pad_width: Extent | Sequence[Extent] | Sequence[Sequence[Extent]],
    mode: Literal["constant", "edge", "reflect"] = "constant",
    value: Operand = 0,
    *,
    name: str = "pad",
) -> Tensor:
    """Adds a border of `value`, of the nearest element, or of the mirror image about that one.

    `pad_width` is a number, a (before, after) pair, or such a pair for each dimension.
    """
    if not isinstance(mode, str) or mode not in _SOURCES:
        raise LoopwrightError(f"mode must be one of {', '.join(_SOURCES)}, got {mode!r}.")
    widths = _widths(pad_width, x.ndim)
    padded = [d for d, pair in enumerate(widths) if not same_shape(pair, (0, 0))]
    if mode != "constant" and any(same(x.shape[d], 0) for d in padded):
        raise LoopwrightError(f"{described(x)} has no element for mode {mode!r} to copy.")

    def element(index: Index) -> Expr:
        source, inside = list(index), []
        for d in padded:
            (before, after), size = widths[d], x.shape[d]
            i = index[d] - before
            source[d] = _SOURCES[mode](i, size, greatest(before, after))
            inside += [i >= 0] * (not same(before, 0)) + [i < size] * (not same(after, 0))
        if mode != "constant":
            return x(*source)
        border = arith.convert(value, x.type).astype(x.type)
        return te.if_then_else(te.all(*inside), x(*source), border)

    shape = [before + size + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    return stage(shape, element, name)


def _widths(given: object, rank: int) -> list[tuple[Extent, ...]]:
    is_flat = all(map(arith.is_operand, listed(given)))
    pairs = [listed(x) for x in per_dimension([given] if is_flat else given, rank, "pad_width")]
    if any(len(pair) not in (1, 2) for pair in pairs):
        raise LoopwrightError(f"pad_width must be made of (before, after) pairs, got {given!r}.")
    return [(_count(pair[0], "pad_width"), _count(pair[-1], "pad_width")) for pair in pairs]


def _reflected(i: Extent, size: Extent, width: Extent) -> Extent:
    last, distance = size - 1, greatest(i, -i)
    if not surely(width <= last):  # the border may bounce off both ends
        distance %= greatest(2 * last, 1)
    return least(distance, 2 * last - distance)


# Where each mode reads position i, given the extent and the widest border.
_SOURCES: dict[str, Callable[[Extent, Extent, Extent], Extent]] = {
    "constant": lambda i, size, width: i,
    "edge": lambda i, size, width: least(greatest(i, 0), size - 1),
    "reflect": _reflected,
}
