"""Operators that rearrange, repeat, pick or pad elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, get_args

from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.sizes import Size, mismatch_error
from loopwright.ops.definitions.arguments import (
    Axes,
    described,
    listed,
    one_axis,
    per_dimension,
    some_axes,
)
from loopwright.ops.definitions.extents import (
    extent,
    greatest,
    product,
    replaced,
    same,
    same_shape,
    surely,
)
from loopwright.ops.definitions.namespace import Array, Extent, Namespace, Scalar, Value

PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


def expand_dims(xp: Namespace, x: Array, axis: int | Sequence[int]) -> Value:
    """Adds dimensions of extent 1, at these positions of the result."""
    rank, old = x.ndim + len(listed(axis)), iter(x.shape)
    added = some_axes(listed(axis), rank)
    return xp.reshape(x, [1 if d in added else next(old) for d in range(rank)])


def squeeze(xp: Namespace, x: Array, axis: Axes = None) -> Value:
    """Drops dimensions of extent 1: those named, or all of them."""
    units = [d for d, size in enumerate(x.shape) if same(size, 1)]
    dropped = units if axis is None else some_axes(axis, x.ndim)
    if wrong := [d for d in dropped if d not in units]:
        problem = f"axis {wrong[0]} of {described(x)} does not have extent 1."
        raise mismatch_error(problem, [(x.shape[wrong[0]], 1)])
    return xp.reshape(x, [size for d, size in enumerate(x.shape) if d not in dropped])


def flatten(xp: Namespace, x: Array, start_axis: int = 0, end_axis: int = -1) -> Value:
    """Merges the dimensions from `start_axis` to `end_axis`, both included."""
    shape = x.shape or (1,)
    start, end = one_axis(start_axis, len(shape)), one_axis(end_axis, len(shape)) + 1
    if start >= end:
        raise LoopwrightError(f"start_axis, {start_axis}, comes after end_axis, {end_axis}.")
    return xp.reshape(x, (*shape[:start], product(shape[start:end]), *shape[end:]))


def along_or_flat(xp: Namespace, x: Array, axis: int | None) -> tuple[Value, int]:
    """Returns `x` and the axis to work along. As in NumPy, `axis=None` flattens `x` first."""
    return (xp.stage(flatten(xp, x), "flat"), 0) if axis is None else (x, one_axis(axis, x.ndim))


def moveaxis(xp: Namespace, x: Array, source: int, destination: int) -> Value:
    """Moves one axis, and keeps the order of the others."""
    order = list(range(x.ndim))
    order.insert(one_axis(destination, x.ndim), order.pop(one_axis(source, x.ndim)))
    return xp.transpose(x, order)


def slice_along(
    xp: Namespace, x: Array, axis: int, start: int | None, stop: int | None, step: int = 1
) -> Value:
    """Takes the slice `start:stop:step` along one axis."""
    before = [slice(None)] * one_axis(axis, x.ndim)
    return xp.strided_slice(x, (*before, slice(start, stop, step)))


def flip(xp: Namespace, x: Array, axis: Axes = None) -> Value:
    """Reverses the order along the axes named, or along all of them."""
    flipped = some_axes(axis, x.ndim)
    steps = (-1 if d in flipped else 1 for d in range(x.ndim))
    return xp.strided_slice(x, tuple(slice(None, None, step) for step in steps))


def stack(xp: Namespace, tensors: Sequence[Array], axis: int = 0) -> Value:
    """Joins arrays of one shape along a new axis."""
    for x in tensors[1:]:
        if not same_shape(x.shape, tensors[0].shape):
            problem = f"{described(tensors[0])} and {described(x)} must have one shape."
            raise mismatch_error(problem, zip(x.shape, tensors[0].shape, strict=False))
    return xp.concatenate([expand_dims(xp, x, axis) for x in tensors], axis)


def tile(xp: Namespace, x: Array, reps: Extent | Sequence[Extent]) -> Value:
    """Repeats all of `x`, `reps[d]` times along each of the last dimensions."""
    counts = tuple(_count(count, "reps") for count in listed(reps))
    rank = max(x.ndim, len(counts))
    pairs = list(zip(*((1,) * (rank - len(n)) + n for n in (counts, x.shape)), strict=True))
    apart = xp.reshape(x, [n for _, size in pairs for n in (1, size)])
    repeated = xp.broadcast_to(apart, [n for pair in pairs for n in pair])
    return xp.reshape(repeated, [size * count for count, size in pairs])


def repeat(xp: Namespace, x: Array, repeats: Extent, axis: int | None = None) -> Value:
    """Repeats each element in place, along `axis` or along all of `x` flattened."""
    (x, d), count = along_or_flat(xp, x, axis), _count(repeats, "repeats")
    repeated = xp.broadcast_to(expand_dims(xp, x, d + 1), replaced(x.shape, d, x.shape[d], count))
    return xp.reshape(repeated, replaced(x.shape, d, x.shape[d] * count))


def _count(value: object, what: str) -> Extent:
    if surely((count := extent(value, what)) < 0):
        raise LoopwrightError(f"{what} cannot be negative, got {value}.")
    return count


def take(xp: Namespace, x: Array, indices: Array, axis: int | None = None) -> Value:
    """Gathers along `axis`, or from all of `x` flattened.

    A negative index counts from the end. One that is out of range fails the call.
    """
    x, along = along_or_flat(xp, x, axis)
    return xp.gather(x, [indices], along)


def pad(
    xp: Namespace,
    x: Array,
    pad_width: Extent | Sequence[Extent] | Sequence[Sequence[Extent]],
    mode: PadMode = "constant",
    value: Scalar = 0,
) -> Value:
    """Adds a border of `value`, or of elements of `x` picked as by that mode of `numpy.pad`.

    `pad_width` is a number, a (before, after) pair, or such a pair for each dimension. A negative
    width crops.
    """
    if not isinstance(mode, str) or mode not in get_args(PadMode):
        raise LoopwrightError(f"mode must be one of {', '.join(get_args(PadMode))}, got {mode!r}.")
    widths = _widths(pad_width, x.ndim)
    if any(surely(size + sum(pair) < 0) for size, pair in zip(x.shape, widths, strict=True)):
        raise LoopwrightError(f"cannot pad {described(x)} by {pad_width}.")
    if mode == "constant":
        return xp.pad(x, widths, value)
    for d, (size, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        if same_shape((before, after), (0, 0)):
            continue
        if same(size, 0) and not same(before + after, 0):
            raise LoopwrightError(f"{described(x)} has no element for mode {mode!r} to copy.")
        positions = xp.arange(extent(before + size + after)) - before
        x = xp.gather(x, [_sources(xp, mode, positions, size, greatest(before, after))], d)
    return x


def _widths(given: object, rank: int) -> list[tuple[Extent, Extent]]:
    is_flat = all(arith.is_operand(x) or isinstance(x, Size) for x in listed(given))
    pairs = [listed(x) for x in per_dimension([given] if is_flat else given, rank, "the widths")]
    if any(len(pair) not in (1, 2) for pair in pairs):
        raise LoopwrightError(f"the widths must be (before, after) pairs, got {given!r}.")
    return [(extent(pair[0], "a width"), extent(pair[-1], "a width")) for pair in pairs]


def _sources(xp: Namespace, mode: PadMode, i: Value, size: Extent, width: Extent) -> Value:
    """Maps positions that lie up to `width` outside [0, size) to the elements that they copy."""
    if mode == "edge":
        return xp.minimum(xp.maximum(i, 0), size - 1)
    if mode == "wrap":
        return xp.mod(i, size)
    if mode == "symmetric":
        return xp.minimum(xp.mod(i, 2 * size), xp.mod(-1 - i, 2 * size))
    distance = xp.maximum(i, -i)
    if not surely(width < size):  # the border may bounce off both ends
        distance = xp.mod(distance, greatest(2 * (size - 1), 1))
    return xp.minimum(distance, xp.subtract(2 * (size - 1), distance))
