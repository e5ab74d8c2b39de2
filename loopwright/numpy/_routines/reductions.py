"""Reductions and cumulative functions along axes, such as `sum`, `argmax`, `var` and `cumsum`."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from loopwright import graph as G
from loopwright.graph.ir.node import Value, bind, is_float
from loopwright.graph.ops.pointwise import root, working
from loopwright.graph.ops.reductions import SUM
from loopwright.graph.ops.views import RESHAPE
from loopwright.numpy._core.dispatch import ArrayLike, implements, lnp
from loopwright.numpy._core.operands import operand
from loopwright.numpy._core.pytrees import Function


def axes_of(axis: Any, rank: int) -> tuple[int, ...]:
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank)


def along(x: Value, axis: int | None) -> tuple[Value, int]:
    """Returns `x`, and `axis` as a position from 0. An axis of None flattens `x`."""
    if axis is None or not x.ndim:
        x = G.reshape(x, x.size)
    return x, normalize_axis_index(axis or 0, x.ndim)


def fractional(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Returns `dtype` if it is a float, or else float64."""
    return dtype if is_float(dtype) else np.dtype(np.float64)


@cache
def _widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.zeros(1, dtype).sum(keepdims=True).dtype  # type: ignore[no-any-return]


def _terms(x: Value, dtype: Any, where: Any = True, identity: int = 0) -> Value:
    x = G.cast(x, _widened(x.dtype) if dtype is None else np.dtype(dtype))
    return x if where is True else G.where(operand(where), x, G.cast(identity, x.dtype))


def _summed(x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    """Sums as `G.sum` does, but faster, as `axes` are already checked. Most losses end here."""
    if x.dtype.kind == "b" or not axes:
        return G.sum(x, axes, keepdims)
    total = bind(SUM, x, axes=tuple(sorted(axes)))
    shape = tuple(n for d, n in enumerate(x.shape) if d not in axes)
    return total if keepdims else bind(RESHAPE, total, shape=shape)


@implements(np.sum, np.add)
@implements(np.prod, np.multiply)
def total(
    ufunc: Any,
    a: Value,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = True,
) -> Any:
    reduce, combine = (_summed, G.add) if ufunc is np.add else (G.prod, G.multiply)
    x = _terms(a, dtype, where, ufunc.identity)
    result = reduce(x, axes_of(axis, x.ndim), keepdims)
    if initial is not None:
        result = combine(result, operand(initial, result.dtype))
    return G.cast(result, x.dtype)


@implements(np.max, G.max)
@implements(np.amax, G.max)
@implements(np.min, G.min)
@implements(np.amin, G.min)
def extreme(
    reduce: Function,
    a: Value,
    axis: Any = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = True,
) -> Any:
    axes = axes_of(axis, a.ndim)
    if initial is None:
        if where is not True or not all(a.shape[d] for d in axes):
            raise ValueError(f"{reduce.__name__} of what may be no elements needs `initial`.")
        return reduce(a, axes, keepdims)
    start = operand(initial, a.dtype)
    x = a if where is True else G.where(operand(where), a, start)
    return (G.maximum if reduce is G.max else G.minimum)(reduce(x, axes, keepdims), start)


@implements(np.argmax, G.argmax)
@implements(np.argmin, G.argmin)
def position(reduce: Function, a: Value, axis: int | None = None, *, keepdims: bool = False) -> Any:
    result = reduce(*along(a, axis), keepdims)
    return G.reshape(result, (1,) * a.ndim) if keepdims and axis is None else result


@implements(np.any, False)
@implements(np.all, True)
def truth(
    is_all: bool, a: Value, axis: Any = None, *, keepdims: bool = False, where: ArrayLike = True
) -> Any:
    x = _terms(a, bool, where, identity=is_all)
    return (G.min if is_all else G.max)(x, axes_of(axis, x.ndim), keepdims)


@implements(np.cumsum, G.cumsum)
@implements(np.cumprod, G.cumprod)
def running(accumulate: Function, a: Value, axis: int | None = None, dtype: Any = None) -> Any:
    x, d = along(a, axis)
    terms = _terms(x, dtype)
    return G.cast(accumulate(terms, d), terms.dtype)


def _average(x: Value, axes: tuple[int, ...], keepdims: bool, where: Any, ddof: float = 0) -> Value:
    if where is True:
        count = max(math.prod(x.shape[d] for d in axes) - ddof, 0)
        return bind(G.divide.primitive, _summed(x, axes, keepdims), np.asarray(count, x.dtype))
    mask = G.broadcast_to(operand(where), x.shape)
    counts = G.maximum(G.subtract(G.sum(G.cast(mask, x.dtype), axes, keepdims), float(ddof)), 0)
    return G.divide(G.sum(G.where(mask, x, 0), axes, keepdims), counts)


def _samples(x: Value, dtype: Any) -> tuple[Value, np.dtype[Any]]:
    """Returns `x` cast to the dtype to compute in, and the dtype of the result."""
    kind = fractional(x.dtype) if dtype is None else np.dtype(dtype)
    wide = working(fractional(kind))
    return x if x.dtype is wide else G.cast(x, wide), kind


@implements(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: ArrayLike = True
) -> Any:
    x, kind = _samples(operand(a), dtype)
    result = _average(x, axes_of(axis, x.ndim), keepdims, where)
    return result if result.dtype is kind else G.cast(result, kind)


@implements(np.var, lambda x: x)
@implements(np.std, root)
def spread(
    finish: Function,
    a: Value,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: ArrayLike = True,
    correction: float = 0,
) -> Any:
    x, kind = _samples(a, dtype)
    axes = axes_of(axis, x.ndim)
    x = x if where is True else G.where(operand(where), x, 0)  # what is left out may be NaN
    centered = G.subtract(x, _average(x, axes, True, where))
    squares = G.multiply(centered, centered)
    variance = _average(squares, axes, keepdims, where, ddof or correction)
    is_constant = all(x.shape[d] == 1 for d in axes)  # at 0, a root has no second derivative
    return G.cast(variance if is_constant else finish(variance), kind)


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return lnp.max(a, axis, keepdims=keepdims) - lnp.min(a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    x = operand(a, bool)
    return G.sum(x, axes_of(axis, x.ndim), keepdims)
