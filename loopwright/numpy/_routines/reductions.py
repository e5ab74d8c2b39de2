"""Reductions and cumulative functions along axes, such as `sum`, `argmax`, `var` and `cumsum`."""

from __future__ import annotations

import builtins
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
from loopwright.numpy._core.dispatch import ArrayLike, implements
from loopwright.numpy._core.operands import operand
from loopwright.numpy._core.pytrees import Function


def axes_of(axis: Any, rank: int) -> tuple[int, ...]:
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank)


def along(a: Any, axis: int | None, dtype: Any = None) -> tuple[Value, int]:
    """Returns `a` as a value, and `axis` as a position from 0. An axis of None flattens `a`."""
    x = operand(a, dtype)
    if axis is None or not x.ndim:
        x = G.reshape(x, x.size)
    return x, normalize_axis_index(axis or 0, x.ndim)


def fractional(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Returns `dtype` if it is a float, or else float64."""
    return dtype if is_float(dtype) else np.dtype(np.float64)


@cache
def _widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.zeros(1, dtype).sum(keepdims=True).dtype  # type: ignore[no-any-return]


def _terms(a: Any, dtype: Any, where: Any = True, identity: int = 0) -> Value:
    x = operand(a)
    x = G.cast(x, _widened(x.dtype) if dtype is None else np.dtype(dtype))
    return x if where is True else G.where(operand(where), x, G.cast(identity, x.dtype))


def _summed(x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    """Is a faster `G.sum` for axes that are already checked. Nearly every loss ends in a sum."""
    if x.dtype.kind == "b" or not axes:
        return G.sum(x, axes, keepdims)
    total = bind(SUM, x, axes=tuple(sorted(axes)))
    shape = tuple(n for d, n in enumerate(x.shape) if d not in axes)
    return total if keepdims else bind(RESHAPE, total, shape=shape)


def _total(original: Function, reduce: Function, combine: Function, identity: int) -> Function:
    @implements(original)
    def total(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: ArrayLike = None,
        where: ArrayLike = True,
    ) -> Any:
        x = _terms(a, dtype, where, identity)
        result = reduce(x, axes_of(axis, x.ndim), keepdims)
        if initial is not None:
            result = combine(result, operand(initial, result.dtype))
        return G.cast(result, x.dtype)

    return total


def _extreme(original: Function, reduce: Function, combine: Function) -> Function:
    @implements(original)
    def extreme(
        a: Any,
        axis: Any = None,
        *,
        keepdims: bool = False,
        initial: ArrayLike = None,
        where: ArrayLike = True,
    ) -> Any:
        x = operand(a)
        axes = axes_of(axis, x.ndim)
        if initial is None:
            if where is not True or not builtins.all(x.shape[d] for d in axes):
                raise ValueError(f"{original.__name__} of what may be no elements needs `initial`.")
            return reduce(x, axes, keepdims)
        start = operand(initial, x.dtype)
        x = x if where is True else G.where(operand(where), x, start)
        return combine(reduce(x, axes, keepdims), start)

    return extreme


def _position(original: Function, reduce: Function) -> Function:
    @implements(original)
    def position(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
        result = reduce(*along(a, axis), keepdims)
        return G.reshape(result, (1,) * np.ndim(a)) if keepdims and axis is None else result

    return position


def _truth(original: Function, reduce: Function, identity: bool) -> Function:
    @implements(original)
    def truth(a: Any, axis: Any = None, *, keepdims: bool = False, where: ArrayLike = True) -> Any:
        x = _terms(a, bool, where, identity)
        return reduce(x, axes_of(axis, x.ndim), keepdims)

    return truth


def _running(original: Function, accumulate: Function) -> Function:
    @implements(original)
    def running(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
        x, d = along(a, axis)
        kind = _widened(x.dtype) if dtype is None else np.dtype(dtype)
        return G.cast(accumulate(G.cast(x, kind), d), kind)

    return running


sum, prod = _total(np.sum, _summed, G.add, 0), _total(np.prod, G.prod, G.multiply, 1)
max, amax = (_extreme(f, G.max, G.maximum) for f in (np.max, np.amax))
min, amin = (_extreme(f, G.min, G.minimum) for f in (np.min, np.amin))
argmax, argmin = _position(np.argmax, G.argmax), _position(np.argmin, G.argmin)
any, all = _truth(np.any, G.max, False), _truth(np.all, G.min, True)
cumsum, cumprod = _running(np.cumsum, G.cumsum), _running(np.cumprod, G.cumprod)


def _average(x: Value, axes: tuple[int, ...], keepdims: bool, where: Any, ddof: float = 0) -> Value:
    if where is True:
        count = builtins.max(math.prod(x.shape[d] for d in axes) - ddof, 0)
        return bind(G.divide.primitive, _summed(x, axes, keepdims), np.asarray(count, x.dtype))
    mask = G.broadcast_to(operand(where), x.shape)
    counts = G.maximum(G.subtract(G.sum(G.cast(mask, x.dtype), axes, keepdims), float(ddof)), 0)
    return G.divide(G.sum(G.where(mask, x, 0), axes, keepdims), counts)


def _samples(a: Any, dtype: Any) -> tuple[Value, np.dtype[Any]]:
    """Returns `a` cast to the dtype to compute in, and the dtype of the result."""
    x = operand(a)
    kind = fractional(x.dtype) if dtype is None else np.dtype(dtype)
    wide = working(fractional(kind))
    return x if x.dtype is wide else G.cast(x, wide), kind


@implements(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: ArrayLike = True
) -> Any:
    x, kind = _samples(a, dtype)
    result = _average(x, axes_of(axis, x.ndim), keepdims, where)
    return result if result.dtype is kind else G.cast(result, kind)


def _spread(original: Function, finish: Function) -> Function:
    @implements(original)
    def spread(
        a: Any,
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
        return G.cast(finish(_average(squares, axes, keepdims, where, ddof or correction)), kind)

    return spread


var, std = _spread(np.var, lambda x: x), _spread(np.std, root)


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    x = operand(a, bool)
    return G.sum(x, axes_of(axis, x.ndim), keepdims)
