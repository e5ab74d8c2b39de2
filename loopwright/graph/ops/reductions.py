"""Primitives that combine elements. Each keeps the dtype, though it may add up in a wider one."""

from __future__ import annotations

import builtins
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopwright import dtypes, ops, te
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import (
    Array,
    Kind,
    Primitive,
    Shape,
    Type,
    Value,
    as_value,
    bind,
    is_float,
)
from loopwright.graph.ops.pointwise import cast
from loopwright.graph.ops.views import Window, reshape, windowed_shape
from loopwright.ops._arguments import Axes, one_axis, some_axes
from loopwright.ops._precision import for_running_sum
from loopwright.ops._stages import Rows, running


def working(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of intermediates, so that a half is rounded only once."""
    return np.dtype(np.float32) if dtype.itemsize == 2 and is_float(dtype) else dtype


def limit(dtype: np.dtype[Any], upper: bool) -> Any:
    """The greatest or the least value of a dtype. For a float, it is an infinity."""
    ends = (-math.inf, math.inf) if is_float(dtype) else dtypes.parse(dtype).limits
    return bool(upper) if dtype.kind == "b" else ends[upper]


def _kept(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if d in axes else n for d, n in enumerate(shape))


def _reduction(
    name: str, ufunc: np.ufunc, define: Callable[..., te.Tensor], identity: Callable[[Any], Any]
) -> Primitive:
    """The reduced axes stay, with an extent of 1."""

    def evaluate(x: Array, axes: tuple[int, ...]) -> Any:
        # NumPy adds in pairs only along the last axis, and along any other it would drift.
        is_rounding = ufunc in (np.add, np.multiply) and is_float(x.dtype)
        wide = np.float64 if is_rounding else working(x.dtype)
        total = ufunc.reduce(x, axes, wide, keepdims=True, initial=identity(x.dtype))
        return total.astype(x.dtype, copy=False)

    return Primitive(
        name,
        Kind.REDUCTION,
        lambda x, axes: Type(_kept(x.shape, axes), x.dtype),
        evaluate,
        lambda x, axes: _as(define(x, axes, keepdims=True), x),
    )


def _as(result: te.Tensor, like: te.Tensor) -> te.Tensor:
    return result if result.type is like.type else ops.cast(result, like.type)


def _position(name: str, evaluate: Callable[..., Any], define: Callable[..., Any]) -> Primitive:
    """It takes one axis."""

    def infer(x: Value, axes: tuple[int]) -> Type:
        if not x.shape[axes[0]]:
            raise LoopwrightError(f"{name} has no element to choose along axis {axes[0]}.")
        return Type(_kept(x.shape, axes), np.dtype(np.int64))

    return Primitive(
        name,
        Kind.REDUCTION,
        infer,
        lambda x, axes: evaluate(x.astype(working(x.dtype), copy=False), *axes, keepdims=True),
        lambda x, axes: define(x, axes, keepdims=True),
    )


def _evaluate_center(x: Array, axes: tuple[int, ...]) -> Array:
    total = np.add.reduce(x, axes, np.float64, keepdims=True)
    mean: Array = total / math.prod(x.shape[d] for d in axes)
    return mean.astype(x.dtype, copy=False)


def _evaluate_cumsum(x: Array, axis: int) -> Array:
    wide = for_running_sum(dtypes.parse(x.dtype), x.shape[axis])
    return np.cumsum(x, axis, wide.numpy).astype(x.dtype, copy=False)


def _define_cumprod(x: te.Tensor, axis: int) -> te.Tensor:
    wide = dtypes.parse(working(x.type.numpy))
    return running(operator.mul, 1, x, axis, wide, x.type, "cumprod")


SUM = _reduction("sum", np.add, ops.sum, lambda dtype: 0)
PROD = _reduction("prod", np.multiply, ops.prod, lambda dtype: 1)
MAX = _reduction("max", np.maximum, ops.max, lambda dtype: limit(dtype, upper=False))
MIN = _reduction("min", np.minimum, ops.min, lambda dtype: limit(dtype, upper=True))
CENTER = Primitive(
    "center",
    Kind.REDUCTION,
    SUM.infer,
    _evaluate_center,
    lambda x, axes: Rows(x.shape, axes, True).center(lambda index: x(*index), "center"),
)
ARGMAX = _position("argmax", np.argmax, ops.argmax)
ARGMIN = _position("argmin", np.argmin, ops.argmin)
CUMSUM = Primitive(
    "cumsum",
    Kind.OPAQUE,
    lambda x, axis: Type(x.shape, x.dtype),
    _evaluate_cumsum,
    lambda x, axis: _as(ops.cumsum(x, axis), x),
)
CUMPROD = Primitive(
    "cumprod",
    Kind.OPAQUE,
    CUMSUM.infer,
    lambda x, axis: np.cumprod(x, axis, working(x.dtype)).astype(x.dtype, copy=False),
    _define_cumprod,
)


def _reduce(primitive: Primitive, x: Value, axis: Axes, keepdims: bool) -> Value:
    axes = tuple(sorted(some_axes(axis, x.ndim)))
    kept = bind(primitive, x, axes=axes) if axes else x
    return kept if keepdims else reshape(kept, [n for d, n in enumerate(x.shape) if d not in axes])


def _countable(x: Any) -> Value:
    value = as_value(x)
    return cast(value, "int64") if value.dtype.kind == "b" else value


def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Value:
    """The sum. That of bools is an int64."""
    return _reduce(SUM, _countable(x), axis, keepdims)


def center(x: Value, axis: Axes) -> Value:
    """The mean of float32s or float64s with its axes kept, accurate enough to subtract."""
    return _reduce(CENTER, x, axis, True)


def prod(x: Any, axis: Axes = None, keepdims: bool = False) -> Value:
    """The product. That of bools is an int64."""
    return _reduce(PROD, _countable(x), axis, keepdims)


def max(x: Any, axis: Axes = None, keepdims: bool = False) -> Value:
    """The greatest element, or NaN if there is one. Of no elements, the dtype's least value."""
    return _reduce(MAX, as_value(x), axis, keepdims)


def min(x: Any, axis: Axes = None, keepdims: bool = False) -> Value:
    """The least element, or NaN if there is one. Of no elements, the dtype's greatest value."""
    return _reduce(MIN, as_value(x), axis, keepdims)


def argmax(x: Any, axis: int = -1, keepdims: bool = False) -> Value:
    """The int64 position of the first NaN, or else of the first greatest element."""
    value = as_value(x)
    return _reduce(ARGMAX, value, one_axis(axis, value.ndim), keepdims)


def argmin(x: Any, axis: int = -1, keepdims: bool = False) -> Value:
    """As `argmax`, for the least element."""
    value = as_value(x)
    return _reduce(ARGMIN, value, one_axis(axis, value.ndim), keepdims)


def cumsum(x: Any, axis: int = -1) -> Value:
    """The running sum along `axis`."""
    value = _countable(x)
    return bind(CUMSUM, value, axis=one_axis(axis, value.ndim))


def cumprod(x: Any, axis: int = -1) -> Value:
    """The running product along `axis`."""
    value = _countable(x)
    return bind(CUMPROD, value, axis=one_axis(axis, value.ndim))


def _infer_overlap(x: Value, windows: tuple[Window, ...], shape: Shape) -> Type:
    if x.shape != windowed_shape(shape, windows):
        raise LoopwrightError(f"the shape {x.shape} is not that of the windows of {shape}.")
    return Type(shape, x.dtype)


def _evaluate_overlap(x: Array, windows: tuple[Window, ...], shape: Shape) -> Array:
    total, key = np.zeros(shape, working(x.dtype)), [slice(None)] * len(shape)
    for taps in itertools.product(*(range(window.taps) for window in windows)):
        for (axis, _, stride, dilation), tap in zip(windows, taps, strict=True):
            key[axis] = slice(tap * dilation, tap * dilation + x.shape[axis] * stride, stride)
        total[tuple(key)] += x[..., *taps]  # type: ignore[arg-type]
    return total.astype(x.dtype, copy=False)


def _define_overlap(x: te.Tensor, windows: tuple[Window, ...], shape: Shape) -> Any:
    """An element visits only the taps that can land on it, which are a stride apart."""
    periods = [window.stride // math.gcd(window.stride, window.dilation) for window in windows]
    steps = [
        te.reduce_axis((0, builtins.max(-(-window.taps // period), 1)), "k")
        for window, period in zip(windows, periods, strict=True)
    ]

    def element(*index: Any) -> Any:
        places, taps, hits = list(index), [], []
        for (axis, count, stride, dilation), period, k in zip(windows, periods, steps, strict=True):
            pitch, i = stride // period, index[axis]
            taps.append(i // pitch * pow(dilation // pitch, -1, period) % period + k * period)
            places[axis] = place = (i - taps[-1] * dilation) // stride
            hits += [i % pitch == 0, taps[-1] < count, place >= 0, place < x.shape[axis]]
        term = te.if_then_else(te.all(*hits), x(*places, *taps), te.const(0, x.type))
        return te.sum(term, axis=steps)

    return te.compute(shape, element)


# The adjoint of `windows`: each tap of each window is added to the place that it came from.
OVERLAP_ADD = Primitive(
    "overlap_add", Kind.OPAQUE, _infer_overlap, _evaluate_overlap, _define_overlap
)
