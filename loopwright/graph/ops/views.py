"""Views: primitives that only compute an index into their operand, so readers can inline them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from loopwright import ops
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import (
    Array,
    Kind,
    Node,
    Operand,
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
from loopwright.ops.definitions.arguments import some_axes
from loopwright.ops.definitions.namespace import Window
from loopwright.ops.definitions.windows import Sizes, last_windows, windowed_shape
from loopwright.ops.tensors.binding import on_tensors
from loopwright.ops.tensors.views import windows as tensor_windows


def reshape(x: Operand, shape: int | Sequence[int]) -> Value:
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
    """Returns the node whose memory holds `node`: itself, or the node that it reshapes."""
    while node.primitive is RESHAPE:
        (node,) = node.operands
    return node


def runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the groups of axes that a reshape turns into each other, skipping extents of 1.

    (6, 1, 4, 5) and (2, 3, 20) give [0] for [0, 1], and [2, 3] for [2].
    """
    before, after = (iter([d for d, n in enumerate(x) if n != 1]) for x in (old, new))
    for first in before:
        these, those = [first], [next(after)]
        while (a := math.prod(old[d] for d in these)) != (b := math.prod(new[d] for d in those)):
            (these if a < b else those).append(next(before if a < b else after))
        yield these, those


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Value:
    """Axis d of the result is axis `axes[d]` of `x`. By default, they are reversed."""
    value = as_value(x)
    order = some_axes(range(value.ndim)[::-1] if axes is None else axes, value.ndim)
    return value if order == tuple(range(value.ndim)) else bind(TRANSPOSE, value, axes=order)


def _infer_transpose(x: Value, axes: tuple[int, ...]) -> Type:
    if sorted(axes) != list(range(x.ndim)):
        raise LoopwrightError(f"the axes {axes} must name each dimension of the shape {x.shape}.")
    return Type(tuple(x.shape[d] for d in axes), x.dtype)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    """Returns the order of axes that undoes the transposition `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def broadcast_to(x: Operand, shape: int | Sequence[int]) -> Value:
    """Repeats `x` along new leading dimensions, and along those of extent 1."""
    value, extents = as_value(x), valid_shape(shape)
    return value if extents == value.shape else bind(BROADCAST, value, shape=extents)


def _infer_broadcast(x: Value, shape: Shape) -> Type:
    if broadcast_shapes(x.shape, shape) != shape:
        raise LoopwrightError(f"the shape {x.shape} does not broadcast to {shape}.")
    return Type(shape, x.dtype)


def strided_slice(x: Operand, key: object) -> Value:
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


def windows(x: Operand, taps: Sequence[int], stride: Sizes = 1, dilation: Sizes = 1) -> Value:
    """Slides a window of `taps` along the last axes.

    Those axes become the window's positions, and as many new last axes hold its taps.
    """
    value = as_value(x)
    along = last_windows(value.ndim, integers(taps, "the kernel"), stride, dilation)
    return bind(WINDOWS, value, windows=along)


def _infer_windows(x: Value, windows: tuple[Window, ...]) -> Type:
    return Type(valid_shape(windowed_shape(x.shape, windows)), x.dtype)


def _evaluate_windows(x: Array, windows: tuple[Window, ...]) -> Array:
    strides = list(x.strides)
    for window in windows:
        strides[window.axis] *= window.stride
    strides += (x.strides[window.axis] * window.dilation for window in windows)
    shape, bits = _infer_windows(x, windows).shape, x.view(f"u{x.itemsize}")  # for bfloat16
    return np.lib.stride_tricks.as_strided(bits, shape, strides, writeable=False).view(x.dtype)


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
WINDOWS = Primitive(
    "windows", Kind.VIEW, _infer_windows, _evaluate_windows, on_tensors(tensor_windows)
)
