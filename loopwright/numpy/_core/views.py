"""The views that an array can apply to its storage: slices, transposes, reshapes and gathers.

Calling a view reads through it. On a NumPy array that gives NumPy's view, and on a traced value it
applies graph primitives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from loopwright import graph as G
from loopwright.graph.ir.node import Array, Shape, Value, bind
from loopwright.graph.ops.views import RESHAPE, SLICE, TRANSPOSE, Span, inverse
from loopwright.numpy._core.pairs import Pair

READ_ONLY = "assignment destination is read-only"

Strides = tuple[int, ...] | None
"""Strides in bytes. None means row-major order."""


def unless_row_major(array: Array) -> Strides:
    return None if array.flags.c_contiguous else array.strides


def strided_zeros(shape: Shape, dtype: np.dtype[Any], strides: Strides = None) -> Array:
    """Returns zeros with the given strides. A large array takes no memory until it is written."""
    if strides is None or 0 in shape:
        return np.zeros(shape, dtype)
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    memory = np.zeros(sum(map(abs, reaches)) + dtype.itemsize, np.uint8)
    return np.ndarray(shape, dtype, memory, -sum(n for n in reaches if n < 0), strides)


def strided_copy(array: Array, strides: Strides) -> Array:
    """Returns a copy of `array` with the given strides."""
    copy = strided_zeros(array.shape, array.dtype, strides)
    copy[...] = array
    return copy


def dummy(shape: Shape) -> Any:
    """Returns an array with no memory, on which NumPy can check arguments and infer shapes."""
    return np.ndarray(shape, bool, b"\0", 0, (0,) * len(shape))


class Sliced(NamedTuple):
    key: tuple[Any, ...]  # a basic index, with one ellipsis

    def __call__(self, x: Any) -> Any:
        if type(x) is np.ndarray:
            return x[self.key]
        shape, ranges = self._ranges(x.shape)
        is_whole = ranges == tuple(map(range, x.shape))
        return Reshaped(shape)(x if is_whole else bind(SLICE, x, spans=tuple(map(Span.of, ranges))))

    def put(self, old: Value, new: Value) -> Value:
        """Returns `old` with `new` in this view. Unlike a scatter, `pad` and `where` can fuse."""
        shape, ranges = self._ranges(old.shape)
        if 0 in shape:
            return old
        if new.size != 1:
            new = G.reshape(G.broadcast_to(new, shape), tuple(map(len, ranges)))
        else:
            new = G.reshape(new, (1,) * old.ndim)
        widths, masks = [(0, 0)] * old.ndim, []
        for d, (own, extent) in enumerate(zip(ranges, old.shape, strict=True)):
            if own.step < 0:
                new, own = G.flip(new, d), own[::-1]
            if len(own) == extent:
                continue
            masks.append(np.zeros((extent, *[1] * (old.ndim - d - 1)), bool))
            masks[-1][own.start : own.stop : own.step] = True
            if new.shape[d] > 1:
                new = G.repeat(new, own.step, d) if own.step > 1 else new
                widths[d] = (own.start, extent - own.start - new.shape[d])
        new = G.pad(new, widths) if any(map(any, widths)) else new
        for mask in masks:
            new = G.where(mask, new, old)
        return G.broadcast_to(new, old.shape)

    def _ranges(self, extents: Shape) -> tuple[Shape, tuple[range, ...]]:
        parts = [(x.start, x.stop, x.step) if type(x) is slice else x for x in self.key]
        return _ranges(extents, *parts)


@functools.lru_cache(4096)
def _ranges(extents: Shape, *parts: Any) -> tuple[Shape, tuple[range, ...]]:
    """Returns a basic index's result shape and its range on each axis. Slices come as tuples."""
    key = tuple(slice(*x) if type(x) is tuple else x for x in parts)
    shape = dummy(extents)[key].shape
    picks = [item for item in key if item is not None]
    gap = picks.index(...)
    picks[gap : gap + 1] = [slice(None)] * (len(extents) - len(picks) + 1)
    return shape, tuple(
        range(n)[pick] if type(pick) is slice else range(pick % n, pick % n + 1)
        for pick, n in zip(picks, extents, strict=True)
    )


class Transposed(NamedTuple):
    axes: tuple[int, ...]

    def __call__(self, x: Any) -> Any:
        if type(x) is np.ndarray:
            return x.transpose(self.axes)
        return bind(TRANSPOSE, x, axes=self.axes) if len(self.axes) > 1 else x

    def put(self, old: Value, new: Value) -> Value:
        whole = G.broadcast_to(new, [old.shape[d] for d in self.axes])
        return G.transpose(whole, inverse(self.axes))


class Reshaped(NamedTuple):
    shape: Shape

    def __call__(self, x: Any) -> Any:
        if type(x) is np.ndarray:
            return x.reshape(self.shape)
        return x if x.shape == self.shape else bind(RESHAPE, x, shape=self.shape)

    def put(self, old: Value, new: Value) -> Value:
        return G.reshape(G.broadcast_to(new, self.shape), old.shape)


class Taken(NamedTuple):
    """A gather: arrays of indices into the axes from `axis` on, or one traced integer index."""

    indices: tuple[Value, ...]
    axis: int

    def __call__(self, x: Any) -> Any:
        return G.gather(x, self.indices, self.axis)

    def put(self, old: Value, new: Value) -> Value:
        return G.scatter(old, self.indices, new, self.axis)


class ReadOnly(NamedTuple):
    """A view that may repeat elements, such as a broadcast, and so cannot be written."""

    known: Callable[[Any], Any]
    traced: Callable[[Any], Any]

    def __call__(self, x: Any) -> Any:
        return (self.known if type(x) is np.ndarray else self.traced)(x)

    def put(self, old: Value, new: Value) -> Value:
        raise ValueError(READ_ONLY)


class Part(NamedTuple):
    """The real or the imaginary part. Other views commute with it."""

    name: str

    def __call__(self, x: Any) -> Any:
        return getattr(x, self.name) if x.dtype.kind == "c" else x

    def put(self, old: Value, new: Value) -> Value:
        return G.broadcast_to(new, old.shape)


View = Sliced | Transposed | Reshaped | Taken | ReadOnly | Part
"""`view.put(old, new)` returns `old` with `new` broadcast into the elements that the view picks."""


def apply_views(views: tuple[View, ...], value: Any) -> Any:
    for view in views:
        is_by_parts = value.dtype.kind == "c" and (type(value) is Pair or type(view) is Taken)
        value = Pair.of(value).map(view) if is_by_parts and type(view) is not Part else view(value)
    return value


def write_through(views: tuple[View, ...], old: Value, new: Value) -> Value:
    """Returns `old` with `new` written into the elements that a chain of views picks."""
    if old.dtype.kind == "c":
        real, imag = Pair.of(old)
        match [view.name for view in views if type(view) is Part]:
            case ["real"]:
                return Pair(write_through(views, real, new), imag)
            case ["imag"]:
                return Pair(real, write_through(views, imag, new))
        return Pair(*map(write_through, (views, views), (real, imag), Pair.of(new)))
    if not views:
        return G.broadcast_to(new, old.shape)
    olds = [old]
    for view in views[:-1]:
        olds.append(view(olds[-1]))
    for view in reversed(views):
        new = view.put(olds.pop(), new)
    return new


def shape_through(views: tuple[View, ...], shape: Shape) -> Shape:
    """Returns the shape that a chain of views gives an array of `shape`."""
    value: Value = G.input("array", shape)
    for view in views:
        if type(view) is Taken:
            blanks = (G.input("index", x.shape, x.dtype) for x in view.indices)
            view = view._replace(indices=tuple(blanks))
        value = view(value)
    return value.shape
