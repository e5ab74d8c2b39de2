"""Views: primitives that only compute an index into their operand, so readers can inline them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from loopwright import ops, te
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
    is_symbolic,
    valid_shape,
)
from loopwright.ir import Expr
from loopwright.ir.broadcasting import same, surely
from loopwright.ir.sizes import (
    Condition,
    Dim,
    Size,
    at_least_zero,
    equal,
    is_nonnegative,
    maximum,
    minimum,
    mismatch_error,
)
from loopwright.ops.definitions.arguments import some_axes
from loopwright.ops.definitions.namespace import Window
from loopwright.ops.definitions.windows import Sizes, last_windows, windowed_shape
from loopwright.ops.tensors.binding import on_tensors
from loopwright.ops.tensors.lazy import Index, Lazy, store
from loopwright.ops.tensors.views import windows as tensor_windows


class Span(NamedTuple):
    """`length` positions along an axis, `step` apart. Unlike a `range`, it may be symbolic."""

    start: Any
    length: Any
    step: int = 1

    @staticmethod
    def of(positions: range) -> Span:
        return Span(positions.start, len(positions), positions.step)

    @staticmethod
    def between(low: Dim, high: Dim, step: int, extent: Dim) -> Span:
        """Walks the part [low, high) of an axis, from its high end if `step` is negative."""
        count = extent if (low, high) == (0, extent) else maximum(high - low, 0)
        return Span(low if step > 0 else high - 1, (count + abs(step) - 1) // abs(step), step)

    @property
    def last(self) -> Any:
        return self.start + (self.length - 1) * self.step

    def within(self, outer: Span) -> Span:
        """Returns the positions that this span picks out of those of `outer`."""
        return Span(outer.start + self.start * outer.step, self.length, outer.step * self.step)

    def as_slice(self) -> slice:
        stop = self.start + self.length * self.step
        return (
            slice(self.start, stop if stop >= 0 else None, self.step) if self.length else slice(0)
        )

    def __str__(self) -> str:
        stop = self.start + self.length * self.step
        return f"{self.start}:{stop}" + f":{self.step}" * (self.step != 1)


def reshape(x: Operand, shape: Dim | Sequence[Dim]) -> Value:
    """The same elements in row-major order. One extent may be -1, for whatever is left."""
    value, extents = as_value(x), integers(shape, "a shape")
    if extents.count(-1) == 1 and not surely((rest := -math.prod(extents)) <= 0):
        left = value.size // rest
        if not surely(left * rest != value.size) or is_symbolic((value.size, rest)):
            extents = tuple(left if n == -1 else n for n in extents)
    if any(type(n) is int and n < 0 for n in extents):
        _infer_reshape(value, extents)
    return value if extents == value.shape else bind(RESHAPE, value, shape=extents)


def _infer_reshape(x: Value, shape: Shape) -> Type:
    if any(surely(n < 0) for n in shape) or equal(math.prod(shape), x.size) is False:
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
    before, after = ([d for d, n in enumerate(x) if n != 1] for x in (old, new))
    while before or after:
        ends = {n: b for b, n in enumerate(accumulate((new[d] for d in after), mul), 1)}
        starts = enumerate(accumulate((old[d] for d in before), mul), 1)
        a, b = next(((a, ends[n]) for a, n in starts if n in ends), (len(before), len(after)))
        yield before[:a], after[:b]
        before, after = before[a:], after[b:]


def is_plain_reshape(node: Node) -> bool:
    """Whether `node` is a reshape whose `runs` are equal in size at any symbolic sizes."""
    return node.primitive is RESHAPE and node.size == node.operands[0].size != 0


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


def broadcast_to(x: Operand, shape: Dim | Sequence[Dim]) -> Value:
    """Repeats `x` along new leading dimensions, and along those of extent 1."""
    value, extents = as_value(x), valid_shape(shape)
    return value if extents == value.shape else bind(BROADCAST, value, shape=extents)


def _infer_broadcast(x: Value, shape: Shape) -> Type:
    if (common := broadcast_shapes(x.shape, shape)) != shape:
        problem = f"the shape {x.shape} does not broadcast to {shape}."
        raise mismatch_error(problem, zip(common[::-1], shape[::-1], strict=False))
    return Type(shape, x.dtype)


def strided_slice(x: Operand, key: object) -> Value:
    """`x[key]` by NumPy's basic indexing: integers, slices, None and an ellipsis."""
    value, items = as_value(x), key if isinstance(key, tuple) else (key,)
    if not all(
        i is None
        or i is ...
        or (isinstance(i, slice | int | np.integer | Size) and type(i) is not bool)
        for i in items
    ):
        raise LoopwrightError(f"{key!r} is not a basic index. Use graph.take or graph.gather.")
    picks = [item for item in items if item is not None]
    gaps = [n for n, item in enumerate(picks) if item is ...]
    if len(gaps) > 1 or (left := value.ndim - len(picks) + len(gaps)) < 0:
        raise LoopwrightError(
            f"cannot index the shape {value.shape}: {key!r} has too many indices."
        )
    spans: list[Span] = []
    shape: list[Dim] = []
    for item in items if gaps else (*items, ...):
        for pick in [slice(None)] * left if item is ... else [item]:
            spans += [] if pick is None else [_span(pick, value.shape, len(spans))]
            shape += [1] if pick is None else [spans[-1].length] * isinstance(pick, slice)
    return reshape(sliced(value, spans), shape)


def sliced(x: Value, spans: Sequence[Span]) -> Value:
    """Takes a span of each axis. They must lie in `x`: nothing is clamped."""
    is_whole = list(spans) == [Span(0, n) for n in x.shape]
    return x if is_whole else bind(SLICE, x, spans=tuple(spans))


def with_shape(x: Value, shape: Shape) -> Value:
    """Takes the start of each axis. Unlike a reshape to equal extents, it divides no index."""
    return sliced(x, [Span(0, n) for n in shape])


def _span(pick: Any, shape: Shape, axis: int) -> Span:
    """Returns the positions that one item of a basic index picks, as `slice.indices` would."""
    extent, is_slice = shape[axis], isinstance(pick, slice)
    parts = (pick.start, pick.stop, pick.step) if is_slice else (pick,)
    try:
        if not is_symbolic((extent, *parts)):
            return Span.of(range(extent)[pick]) if is_slice else Span(range(extent)[pick], 1)
        if not is_slice:
            return Span(_from_start(pick, extent), 1)
        step = range(0, 0, 1 if pick.step is None else pick.step).step
    except (IndexError, TypeError, ValueError) as error:
        is_outside = isinstance(error, IndexError)
        why = f"index {pick} is out of bounds for axis {axis}" if is_outside else error
        raise LoopwrightError(f"cannot index the shape {shape}: {why}.") from None
    first, last, shift = (pick.start, pick.stop, 0) if step > 0 else (pick.stop, pick.start, 1)
    low = 0 if first is None else maximum(_from_start(first, extent) + shift, 0)
    high = extent if last is None else minimum(_from_start(last, extent) + shift, extent)
    return Span.between(low, high, step, extent)


def _from_start(position: Any, extent: Dim) -> Dim:
    """Adds `extent` to a position that is negative."""
    (given,) = integers(position, "an index")
    return given + extent * minimum(maximum(-given, 0), 1)  # type: ignore[no-any-return]


def as_slices(spans: Sequence[Span]) -> tuple[slice, ...]:
    return tuple(x.as_slice() for x in spans)


def _inside(x: Value, spans: tuple[Span, ...]) -> Iterator[Condition | bool]:
    """Yields the conditions for each span to be empty, or to lie in its axis."""
    for span, extent in zip(spans, x.shape, strict=True):
        low, high = (span.start, span.last) if span.step > 0 else (span.last, span.start)
        for slack in (low, extent - 1 - high):
            yield is_nonnegative(slack) or at_least_zero(maximum(slack, -span.length))


def _infer_slice(x: Value, spans: tuple[Span, ...]) -> Type:
    if len(spans) != x.ndim or any(is_inside is False for is_inside in _inside(x, spans)):
        raise LoopwrightError(f"[{', '.join(map(str, spans))}] is outside the shape {x.shape}.")
    return Type(tuple(span.length for span in spans), x.dtype)


def _define_slice(x: te.Tensor, spans: tuple[Span, ...]) -> te.Tensor:
    def element(index: Index) -> Expr:
        if any(same(n, 0) for n in x.shape):  # a symbolic span of it is empty in any valid run
            return te.const(0, x.type)
        return x(*(span.start + i * span.step for span, i in zip(spans, index, strict=True)))

    return store(Lazy(tuple(span.length for span in spans), element), "strided_slice")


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
    "reshape",
    Kind.VIEW,
    _infer_reshape,
    lambda x, shape: x.reshape(shape),
    ops.reshape,
    takes_sizes=True,
    requires=lambda x, shape: [equal(x.size, math.prod(shape))],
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
    takes_sizes=True,
)
SLICE = Primitive(
    "slice",
    Kind.VIEW,
    _infer_slice,
    lambda x, spans: x[as_slices(spans)],
    _define_slice,
    takes_sizes=True,
    requires=_inside,
)
WINDOWS = Primitive(
    "windows",
    Kind.VIEW,
    _infer_windows,
    _evaluate_windows,
    on_tensors(tensor_windows),
    takes_sizes=True,
    requires=lambda x, windows: [x.shape[w.axis] >= w.span for w in windows],
)
