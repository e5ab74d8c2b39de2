"""Weighted, ordered and NaN-skipping statistics, and covariances."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.ir.tracers import primal
from loopwright.numpy._core.dispatch import ArrayLike, implements, override_of
from loopwright.numpy._core.operands import UnsupportedError, as_array, operand
from loopwright.numpy._core.placement import all_true
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._routines import reductions as r
from loopwright.numpy._routines.selection import ordered, where


@implements(np.average)
def average(
    a: Any,
    axis: Any = None,
    weights: ArrayLike = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    x = as_array(a)
    axes = r.axes_of(axis, x.ndim)
    if weights is None:
        result = r.mean(x, axes, keepdims=keepdims)
        total = math.prod(x.shape[d] for d in axes)
    else:
        w = as_array(weights)
        if w.shape != x.shape:
            if axis is None or w.shape != tuple(x.shape[d] for d in axes):
                raise ValueError(f"weights of shape {w.shape} do not fit {x.shape} along {axis}.")
            extents = [n if d in axes else 1 for d, n in enumerate(x.shape)]
            w = w.transpose(np.argsort(axes).tolist()).reshape(extents)
        w = w.astype(np.result_type(r.fractional(x.dtype), w.dtype))
        total = r.sum(w, axes, keepdims=keepdims)
        if not all_true(G.not_equal(operand(total), 0)):
            raise ZeroDivisionError("the weights of an average sum to zero.")
        result = r.sum(x * w, axes, keepdims=keepdims) / total
    if not returned:
        return result
    return result, G.broadcast_to(operand(total, result.dtype), result.shape)


def _quantiles(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    x = operand(a)
    axes = r.axes_of(axis, x.ndim)
    rest = [d for d in range(x.ndim) if d not in axes]
    count, fractions = math.prod(x.shape[d] for d in axes), np.asarray(q, np.float64)
    if not ((fractions >= 0) & (fractions <= 1)).all():
        raise ValueError("a quantile must lie in [0, 1], and a percentile in [0, 100].")
    if not count:
        raise UnsupportedError
    kind = np.result_type(r.fractional(x.dtype), q if type(q) in (int, float) else np.asarray(q))
    lines = G.reshape(G.transpose(x, [*axes, *rest]), (count, *(x.shape[d] for d in rest)))
    lines = ordered(G.cast(lines, kind), 0)
    place = fractions * (count - 1)
    low, high = (G.take(lines, np.asarray(f(place), np.intp), 0) for f in (np.floor, np.ceil))
    share = np.asarray(place % 1, kind).reshape(place.shape + (1,) * len(rest))
    result = G.where(share == 0, low, G.add(G.multiply(low, 1 - share), G.multiply(high, share)))
    result = G.where(G.isnan(G.strided_slice(primal(lines), -1)), math.nan, result)
    return G.expand_dims(result, [place.ndim + d for d in axes]) if keepdims else result


implements(np.quantile)(_quantiles)


@implements(np.median)
def median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _quantiles(a, 0.5, axis, keepdims=keepdims)


@implements(np.percentile)
def percentile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    fraction = q / 100 if type(q) in (int, float) else np.divide(q, 100)
    return _quantiles(a, fraction, axis, keepdims=keepdims)


def _is_number(x: Any) -> Any:
    return x == x


def _filling(original: Function, plain: Function, identity: int) -> None:
    @implements(original)
    def filling(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        x = as_array(a)
        x = where(_is_number(x), x, x.dtype.type(identity))
        return plain(x, axis, dtype, **({"keepdims": True} if keepdims else {}))


def _masking(original: Function, plain: Function) -> None:
    @implements(original)
    def masking(
        a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, ddof: float = 0
    ) -> Any:
        x, options = as_array(a), {"ddof": ddof} if ddof else {}
        return plain(x, axis, dtype, keepdims=keepdims, where=_is_number(x), **options)


def _skipping(original: Function, plain: Function, worst: float) -> None:
    @implements(original)
    def skipping(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if (x := as_array(a)).dtype.kind != "f":
            return plain(x, axis, keepdims=keepdims)
        result = plain(where(_is_number(x), x, worst), axis, keepdims=keepdims)
        has_any = r.any(_is_number(x), axis, keepdims=keepdims)
        return G.where(operand(has_any), operand(result), math.nan)


_filling(np.nansum, r.sum, 0)
_filling(np.nanprod, r.prod, 1)
_filling(np.nancumsum, r.cumsum, 0)
_filling(np.nancumprod, r.cumprod, 1)
_masking(np.nanmean, r.mean)
_masking(np.nanvar, r.var)
_masking(np.nanstd, r.std)
_skipping(np.nanmax, r.max, -math.inf)
_skipping(np.nanmin, r.min, math.inf)


@implements(np.cov, arrays=2)
def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    parts = [operand(x, np.float64) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in parts):
        raise ValueError("cov takes arrays of 2 dimensions at most.")
    rows = [
        G.reshape(x, (1, x.size)) if x.ndim < 2 else x if rowvar else G.transpose(x) for x in parts
    ]
    data = G.concatenate(rows)
    centered = G.subtract(data, G.mean(data, 1, True))
    count = max(data.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return G.squeeze(G.divide(G.matmul(centered, G.transpose(centered)), float(count)))


@implements(np.corrcoef, arrays=2)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    if not (matrix := cov(x, y, rowvar)).ndim:
        return matrix / matrix
    spread = override_of(np.sqrt)(matrix.diagonal())
    value = operand(matrix / spread[:, None] / spread)
    rounding = G.subtract(G.clip(primal(value), -1, 1), primal(value))  # clips, but keeps the slope
    return G.add(value, rounding)
