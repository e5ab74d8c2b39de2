"""Primitives whose every element is one of the operand's, at a place that arithmetic gives."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwright import ops, te
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import (
    Array,
    Kind,
    Node,
    Primitive,
    Shape,
    Type,
    Value,
    as_value,
    bind,
    broadcast_shapes,
    integers,
    valid_shape,
)
from loopwright.ops._arguments import some_axes


def reshape(x: Any, shape: int | Sequence[int]) -> Value:
    """The same elements in row-major order. One extent may be -1, for whatever is left."""
    value, extents = as_value(x), integers(shape, "a shape")
    if extents.count(-1) == 1 and (rest := -math.prod(extents)) > 0 and value.size % rest == 0:
        extents = tuple(value.size // rest if n == -1 else n for n in extents)
    if extents and min(extents) < 0:
        _infer_reshape(value, extents)
    return value if extents == value.shape else bind(RESHAPE, value, shape=extents)


def _infer_reshape(x: Value, shape: Shape) -> Type:
    if min(shape, default=0) < 0 or math.prod(shape) != x.size:
        raise LoopwrightError(f"cannot reshape {x.shape}, of {x.size} elements, to {shape}.")
    return Type(shape, x.dtype)


def storage(node: Node) -> Node:
    """The node whose memory holds `node`: itself, or what it is a reshape of."""
    while node.primitive is RESHAPE:
        (node,) = node.operands
    return node


def runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The axes that a reshape turns into each other, leaving out those of extent 1.

    (6, 1, 4, 5) and (2, 3, 20) give [0] for [0, 1], and [2, 3] for [2].
    """
    before, after = (iter([d for d, n in enumerate(x) if n != 1]) for x in (old, new))
    for first in before:
        these, those = [first], [next(after)]
        while (a := math.prod(old[d] for d in these)) != (b := math.prod(new[d] for d in those)):
            (these if a < b else those).append(next(before if a < b else after))
        yield these, those


def transpose(x: Any, axes: Sequence[int] | None = None) -> Value:
    """Axis d of the result is axis `axes[d]` of `x`. By default, they are reversed."""
    value = as_value(x)
    order = some_axes(range(value.ndim)[::-1] if axes is None else axes, value.ndim)
    return value if order == tuple(range(value.ndim)) else bind(TRANSPOSE, value, axes=order)


def _infer_transpose(x: Value, axes: tuple[int, ...]) -> Type:
    if sorted(axes) != list(range(x.ndim)):
        raise LoopwrightError(f"the axes {axes} must name each dimension of the shape {x.shape}.")
    return Type(tuple(x.shape[d] for d in axes), x.dtype)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    """The transposition that undoes one."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def broadcast_to(x: Any, shape: int | Sequence[int]) -> Value:
    """Repeats `x` along new leading dimensions, and along those of extent 1."""
    value, extents = as_value(x), valid_shape(shape)
    return value if extents == value.shape else bind(BROADCAST, value, shape=extents)


def _infer_broadcast(x: Value, shape: Shape) -> Type:
    if broadcast_shapes(x.shape, shape) != shape:
        raise LoopwrightError(f"the shape {x.shape} does not broadcast to {shape}.")
    return Type(shape, x.dtype)


def strided_slice(x: Any, key: Any) -> Value:
    """`x[key]` by NumPy's basic indexing: integers, slices, None and an ellipsis."""
    value, items = as_value(x), key if isinstance(key, tuple) else (key,)
    if not all(
        i is None or i is ... or (isinstance(i, slice | int | np.integer) and type(i) is not bool)
        for i in items
    ):
        raise LoopwrightError(f"{key!r} is not a basic index. Use graph.take or graph.gather.")
    try:
        shape = np.broadcast_to(False, value.shape)[items].shape
    except (IndexError, TypeError, ValueError) as error:
        raise LoopwrightError(f"cannot index the shape {value.shape}: {error}.") from None
    picks = [item for item in items if item is not None]
    gap = next((n for n, item in enumerate(picks) if item is ...), len(picks))
    after = picks[gap + 1 :]
    picks[gap:] = [*[slice(None)] * (value.ndim - gap - len(after)), *after]
    ranges = tuple(
        range(n)[pick] if isinstance(pick, slice) else range(pick % n, pick % n + 1)
        for pick, n in zip(picks, value.shape, strict=True)
    )
    is_whole = ranges == tuple(map(range, value.shape))
    return reshape(value if is_whole else bind(SLICE, value, ranges=ranges), shape)


def as_slices(ranges: Sequence[range]) -> tuple[slice, ...]:
    return tuple(
        slice(x.start, x.stop if x.stop >= 0 else None, x.step) if x else slice(0) for x in ranges
    )


def _infer_slice(x: Value, ranges: tuple[range, ...]) -> Type:
    if len(ranges) != x.ndim or any(
        own and not (own[0] in range(n) and own[-1] in range(n))
        for own, n in zip(ranges, x.shape, strict=True)
    ):
        raise LoopwrightError(f"{ranges} do not lie in the shape {x.shape}.")
    return Type(tuple(map(len, ranges)), x.dtype)


class Window(NamedTuple):
    """`taps` points, `dilation` apart, that move along an axis in steps of `stride`."""

    axis: int
    taps: int
    stride: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def places(self, extent: int) -> int:
        return (extent - self.span) // self.stride + 1

    def __str__(self) -> str:
        stride = f" stride {self.stride}" * (self.stride > 1)
        dilation = f" dilation {self.dilation}" * (self.dilation > 1)
        return f"{self.taps} along {self.axis}{stride}{dilation}"


def windowed_shape(shape: Shape, windows: Sequence[Window]) -> Shape:
    places = list(shape)
    for window in windows:
        if min(window[1:]) < 1:
            raise LoopwrightError(f"taps, strides and dilations must be positive, got {window}.")
        if window.span > shape[window.axis]:
            raise LoopwrightError(
                f"a window spans {window.span} elements, but axis {window.axis} has only "
                f"{shape[window.axis]} with its padding."
            )
        places[window.axis] = window.places(shape[window.axis])
    return (*places, *(window.taps for window in windows))


def _evaluate_windows(x: Array, windows: tuple[Window, ...]) -> Array:
    strides = list(x.strides)
    for window in windows:
        strides[window.axis] *= window.stride
    strides += (x.strides[window.axis] * window.dilation for window in windows)
    shape, bits = windowed_shape(x.shape, windows), x.view(f"u{x.itemsize}")  # for bfloat16
    return np.lib.stride_tricks.as_strided(bits, shape, strides, writeable=False).view(x.dtype)


def _define_windows(x: te.Tensor, windows: tuple[Window, ...]) -> Any:
    def element(*index: Any) -> Any:
        source = list(index[: x.ndim])
        for window, tap in zip(windows, index[x.ndim :], strict=True):
            source[window.axis] = source[window.axis] * window.stride + tap * window.dilation
        return x(*source)

    return te.compute(windowed_shape(valid_shape(x.shape), windows), element)


RESHAPE = Primitive(
    "reshape", Kind.VIEW, _infer_reshape, lambda x, shape: x.reshape(shape), ops.reshape
)
TRANSPOSE = Primitive(
    "transpose", Kind.VIEW, _infer_transpose, lambda x, axes: x.transpose(axes), ops.transpose
)
BROADCAST = Primitive(
    "broadcast",
    Kind.VIEW,
    _infer_broadcast,
    lambda x, shape: np.broadcast_to(x, shape),
    ops.broadcast_to,
)
SLICE = Primitive(
    "slice",
    Kind.VIEW,
    _infer_slice,
    lambda x, ranges: x[as_slices(ranges)],
    lambda x, ranges: ops.strided_slice(x, as_slices(ranges)),
)
# Each window's axis becomes its places, and a new last axis holds its taps.
WINDOWS = Primitive(
    "windows",
    Kind.VIEW,
    lambda x, windows: Type(windowed_shape(x.shape, windows), x.dtype),
    _evaluate_windows,
    _define_windows,
)
