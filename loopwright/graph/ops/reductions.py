"""Primitives that combine elements. Each keeps the dtype, though it may add up in a wider one."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from loopwright import dtypes, ops, te
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import (
    Array,
    Kind,
    Operand,
    Primitive,
    Shape,
    Type,
    Value,
    as_value,
    bind,
    is_float,
    valid_shape,
)
from loopwright.graph.ops.pointwise import cast, working
from loopwright.graph.ops.views import reshape
from loopwright.ir.sizes import mismatch_error
from loopwright.ops.definitions.arguments import Axes, one_axis, some_axes
from loopwright.ops.definitions.namespace import Window
from loopwright.ops.definitions.precision import for_running_sum, limit
from loopwright.ops.definitions.windows import Sizes, last_windows, windowed_shape
from loopwright.ops.tensors import reductions as tensors
from loopwright.ops.tensors.binding import on_tensors
from loopwright.ops.tensors.contractions import overlap_add as tensor_overlap_add
from loopwright.ops.tensors.lazy import elementwise, store


def _kept(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if d in axes else n for d, n in enumerate(shape))


def _reduction(
    name: str, ufunc: np.ufunc, define: Callable[..., te.Tensor], identity: Callable[[Any], Any]
) -> Primitive:
    """Makes a reduction primitive. The reduced axes stay, with an extent of 1."""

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
    """Makes a primitive that finds a position along one axis."""

    def infer(x: Value, axes: tuple[int]) -> Type:
        if x.shape[axes[0]] == 0:
            raise LoopwrightError(f"{name} has no element to choose along axis {axes[0]}.")
        return Type(_kept(x.shape, axes), np.dtype(np.int64))

    return Primitive(
        name,
        Kind.REDUCTION,
        infer,
        lambda x, axes: evaluate(x.astype(working(x.dtype), copy=False), *axes, keepdims=True),
        lambda x, axes: define(x, axes, keepdims=True),
        requires=lambda x, axes: [x.shape[axes[0]] > 0],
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
    products = tensors.running(operator.mul, 1, x, axis, wide, "cumprod")
    return store(elementwise(lambda value: value.astype(x.type), products), "cumprod")


SUM = _reduction("sum", np.add, ops.sum, lambda dtype: 0)
PROD = _reduction("prod", np.multiply, ops.prod, lambda dtype: 1)
MAX = _reduction("max", np.maximum, ops.max, lambda dtype: limit(dtype, upper=False))
MIN = _reduction("min", np.minimum, ops.min, lambda dtype: limit(dtype, upper=True))
CENTER = Primitive(
    "center",
    Kind.REDUCTION,
    SUM.infer,
    _evaluate_center,
    on_tensors(tensors.center),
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


def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Value:
    """The sum, in the dtype of `x`. Bools give an int64."""
    return _reduce(SUM, _countable(x), axis, keepdims)


def center(x: Value, axis: Axes) -> Value:
    """Returns the mean of float32s or float64s, accurate enough to subtract. The axes stay."""
    return _reduce(CENTER, x, axis, True)


def prod(x: Operand, axis: Axes = None, keepdims: bool = False) -> Value:
    """The product, in the dtype of `x`. Bools give an int64."""
    return _reduce(PROD, _countable(x), axis, keepdims)


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Value:
    """The greatest element, or NaN if there is one. An empty axis gives the least value."""
    return _reduce(MAX, as_value(x), axis, keepdims)


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Value:
    """The least element, or NaN if there is one. An empty axis gives the greatest value."""
    return _reduce(MIN, as_value(x), axis, keepdims)


def axis_or_flat(name: str, x: Value, axis: int | EllipsisType | None) -> tuple[Value, int]:
    """Returns `x` and the axis to work along. `axis=None` flattens `x`.

    Leaving the axis out is an error unless every choice gives the same answer, since `ops` and
    NumPy would flatten where ONNX would not.
    """
    if axis is ... and x.ndim > 1:
        raise LoopwrightError(
            f"graph.{name} needs an axis for the shape {x.shape}.\n  Write axis=-1 for the last "
            "axis, axis=0 for the first, or axis=None for all elements in row-major order."
        )
    return (reshape(x, x.size), 0) if axis is None or axis is ... else (x, one_axis(axis, x.ndim))


def _position_of(
    primitive: Primitive, x: Value, axis: int | EllipsisType | None, keepdims: bool
) -> Value:
    found = _reduce(primitive, *axis_or_flat(primitive.name, x, axis), keepdims)
    return reshape(found, [1] * x.ndim) if keepdims and found.ndim != x.ndim else found


def argmax(x: Operand, axis: int | EllipsisType | None = ..., keepdims: bool = False) -> Value:
    """The int64 position of the first NaN, or else of the first greatest element.

    `axis` is required unless `x` is a vector. None means all of `x` flattened.
    """
    return _position_of(ARGMAX, as_value(x), axis, keepdims)


def argmin(x: Operand, axis: int | EllipsisType | None = ..., keepdims: bool = False) -> Value:
    """Like `argmax`, for the least element."""
    return _position_of(ARGMIN, as_value(x), axis, keepdims)


def cumsum(x: Operand, axis: int | EllipsisType | None = ...) -> Value:
    """The running sum along `axis`, which is as for `argmax`."""
    value, along = axis_or_flat("cumsum", _countable(x), axis)
    return bind(CUMSUM, value, axis=along)


def cumprod(x: Operand, axis: int = -1) -> Value:
    """The running product along `axis`."""
    value = _countable(x)
    return bind(CUMPROD, value, axis=one_axis(axis, value.ndim))


def overlap_add(x: Operand, sizes: Sequence[int], stride: Sizes = 1, dilation: Sizes = 1) -> Value:
    """The adjoint of `windows`: adds each tap back to where it came from, in axes of `sizes`."""
    value, count = as_value(x), len(sizes)
    shape = valid_shape((*value.shape[: -2 * count], *sizes))
    along = last_windows(len(shape), value.shape[-count:], stride, dilation)
    return bind(OVERLAP_ADD, value, windows=along, shape=shape)


def _infer_overlap(x: Value, windows: tuple[Window, ...], shape: Shape) -> Type:
    if x.shape != (wanted := windowed_shape(shape, windows)):
        problem = f"the shape {x.shape} is not that of the windows of {shape}."
        raise mismatch_error(problem, zip(x.shape, wanted, strict=False))
    return Type(shape, x.dtype)


def _evaluate_overlap(x: Array, windows: tuple[Window, ...], shape: Shape) -> Array:
    total, key = np.zeros(shape, working(x.dtype)), [slice(None)] * len(shape)
    for taps in itertools.product(*(range(window.taps) for window in windows)):
        for (axis, _, stride, dilation), tap in zip(windows, taps, strict=True):
            key[axis] = slice(tap * dilation, tap * dilation + x.shape[axis] * stride, stride)
        total[tuple(key)] += x[..., *taps]  # type: ignore[arg-type]
    return total.astype(x.dtype, copy=False)


OVERLAP_ADD = Primitive(
    "overlap_add",
    Kind.OPAQUE,
    _infer_overlap,
    _evaluate_overlap,
    on_tensors(tensor_overlap_add),
    takes_sizes=True,
)
