"""Operators that make, rearrange and pick elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Value, as_value, bind, integers
from loopwright.graph.ops.calls import host
from loopwright.graph.ops.moves import PAD, concatenate, gather
from loopwright.graph.ops.pointwise import cast
from loopwright.graph.ops.views import broadcast_to, reshape, strided_slice, transpose
from loopwright.ops._arguments import one_axis, some_axes

_BORDERS = ("constant", "edge", "reflect", "symmetric", "wrap")


def full(shape: int | Sequence[int], value: Any, dtype: object = None) -> Value:
    """`value` everywhere. It takes no memory."""
    return broadcast_to(value if dtype is None else cast(value, dtype), shape)


def expand_dims(x: Any, axis: int | Sequence[int]) -> Value:
    """Adds dimensions of extent 1, at these positions of the result."""
    value, given = as_value(x), integers(axis, "the axes")
    rank, old = value.ndim + len(given), iter(value.shape)
    added = some_axes(given, rank)
    return reshape(value, [1 if d in added else next(old) for d in range(rank)])


def squeeze(x: Any, axis: int | Sequence[int] | None = None) -> Value:
    """Drops dimensions of extent 1: those named, or all of them."""
    value = as_value(x)
    units = [d for d, n in enumerate(value.shape) if n == 1]
    dropped = units if axis is None else some_axes(axis, value.ndim)
    if wrong := [d for d in dropped if d not in units]:
        raise LoopwrightError(f"axis {wrong[0]} of the shape {value.shape} does not have extent 1.")
    return reshape(value, [n for d, n in enumerate(value.shape) if d not in dropped])


def moveaxis(x: Any, source: int, destination: int) -> Value:
    """Moves one axis, and keeps the order of the others."""
    value = as_value(x)
    order = list(range(value.ndim))
    order.insert(one_axis(destination, value.ndim), order.pop(one_axis(source, value.ndim)))
    return transpose(value, order)


def slice_along(x: Any, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    """`start:stop:step` along one axis."""
    value = as_value(x)
    before = [slice(None)] * one_axis(axis, value.ndim)
    return strided_slice(value, (*before, slice(start, stop, step)))


def flip(x: Any, axis: int | Sequence[int] | None = None) -> Value:
    """Reverses the order along the axes named, or along all of them."""
    value = as_value(x)
    axes = some_axes(axis, value.ndim)
    steps = (-1 if d in axes else 1 for d in range(value.ndim))
    return strided_slice(value, tuple(slice(None, None, step) for step in steps))


def split(x: Any, sizes: Sequence[int], axis: int = 0) -> list[Value]:
    """Cuts `x` into parts of these sizes along `axis`."""
    value, lengths = as_value(x), integers(sizes, "the sizes")
    if min(lengths, default=0) < 0 or sum(lengths) != value.shape[one_axis(axis, value.ndim)]:
        raise LoopwrightError(f"the sizes {lengths} do not make up axis {axis} of {value.shape}.")
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [slice_along(value, axis, start, stop) for start, stop in ends]


def stack(values: Sequence[Any], axis: int = 0) -> Value:
    """Joins values of one shape along a new axis."""
    return concatenate([expand_dims(x, axis) for x in values], axis)


def tile(x: Any, reps: int | Sequence[int]) -> Value:
    """Repeats all of `x`, `reps[d]` times along each of the last dimensions."""
    value, counts = as_value(x), integers(reps, "reps")
    rank = max(value.ndim, len(counts))
    pairs = list(zip(*((1,) * (rank - len(n)) + n for n in (counts, value.shape)), strict=True))
    apart = reshape(value, [n for _, extent in pairs for n in (1, extent)])
    repeated = broadcast_to(apart, [n for pair in pairs for n in pair])
    return reshape(repeated, [count * extent for count, extent in pairs])


def repeat(x: Any, repeats: int, axis: int) -> Value:
    """Repeats each element in place along `axis`."""
    value = as_value(x)
    d, shape = one_axis(axis, value.ndim), value.shape
    repeated = broadcast_to(expand_dims(value, d + 1), (*shape[: d + 1], repeats, *shape[d + 1 :]))
    return reshape(repeated, (*shape[:d], shape[d] * repeats, *shape[d + 1 :]))


def take(x: Any, indices: Any, axis: int = 0) -> Value:
    """Gathers along `axis`. A negative index counts from the end."""
    return gather(x, [indices], axis)


def along_axis(indices: Any, axis: int) -> list[Value]:
    """For `gather` and `scatter`: `indices` on one axis, and each element's own on the others."""
    value = as_value(indices)
    grid: list[Value] = list(np.indices(value.shape, sparse=True))
    grid[one_axis(axis, value.ndim)] = value
    return grid


def pad(x: Any, widths: Sequence[Sequence[int]], mode: str = "constant", value: Any = 0) -> Value:
    """Adds a border, with a (before, after) pair of widths for each axis. A negative one crops.

    `mode` is "constant", for a border of the number `value`, or else NumPy's "edge", "reflect",
    "symmetric" or "wrap".
    """
    result, pairs = as_value(x), [integers(pair, "the widths") for pair in widths]
    if mode not in _BORDERS:
        raise LoopwrightError(f"mode must be one of {', '.join(_BORDERS)}, got {mode!r}.")
    if len(pairs) != result.ndim or any(
        len(pair) != 2 or n + sum(pair) < 0 for pair, n in zip(pairs, result.shape, strict=True)
    ):
        raise LoopwrightError(f"cannot pad the shape {result.shape} by {widths}.")
    added = tuple((max(a, 0), max(b, 0)) for a, b in pairs)
    if mode == "constant" and any(map(any, added)):
        result = bind(PAD, result, widths=added, value=np.asarray(cast(value, result.dtype)).item())
    for d, pair in enumerate(added):
        if mode != "constant" and any(pair):
            if not result.shape[d]:
                raise LoopwrightError(f"the shape {result.shape} has no element to pad with.")
            result = take(result, np.pad(np.arange(result.shape[d]), pair, mode), d)  # type: ignore[call-overload]
    return strided_slice(result, tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in pairs))


def argsort(x: Any, axis: int = -1, descending: bool = False) -> Value:
    """The int64 positions that sort `x`. Ties keep their order. It runs as a host step."""
    value = as_value(x)
    along = one_axis(axis, value.ndim)

    def argsort(array: Any) -> Any:
        keys = array.astype(np.float32) if array.dtype.kind == "V" else array
        if not descending:
            return np.argsort(keys, along, kind="stable")
        backwards = np.argsort(np.flip(keys, along), along, kind="stable")
        return array.shape[along] - 1 - np.flip(backwards, along)

    positions: Value = host(argsort, [value], [(value.shape, "int64")])
    return positions


def shifted(x: Value, axis: int, by: int, fill: int) -> Value:
    """Each element moves `by` places on, and `fill` takes those that are left."""
    return pad(x, [(by, -by) if d == axis else (0, 0) for d in range(x.ndim)], value=fill)
