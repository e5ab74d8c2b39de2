"""Weighted, ordered and NaN-skipping statistics, and covariances."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.ir.node import Value
from loopwright.graph.ir.tracers import primal
from loopwright.numpy._core.dispatch import ArrayLike, AsArray, implements, lnp
from loopwright.numpy._core.operands import UnsupportedError, as_array, operand
from loopwright.numpy._core.placement import all_true
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._routines.reductions import axes_of, fractional
from loopwright.numpy._routines.selection import ordered


@implements(np.average)
def average(
    a: AsArray,
    axis: Any = None,
    weights: ArrayLike = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    axes = axes_of(axis, a.ndim)
    if weights is None:
        result = lnp.mean(a, axes, keepdims=keepdims)
        total = math.prod(a.shape[d] for d in axes)
    else:
        w = as_array(weights)
        if w.shape != a.shape:
            if axis is None or w.shape != tuple(a.shape[d] for d in axes):
                raise ValueError(f"weights of shape {w.shape} do not fit {a.shape} along {axis}.")
            extents = [n if d in axes else 1 for d, n in enumerate(a.shape)]
            w = w.transpose(np.argsort(axes).tolist()).reshape(extents)
        w = w.astype(np.result_type(fractional(a.dtype), w.dtype))
        total = lnp.sum(w, axes, keepdims=keepdims)
        if not all_true(G.not_equal(operand(total), 0)):
            raise ZeroDivisionError("the weights of an average sum to zero.")
        result = lnp.sum(a * w, axes, keepdims=keepdims) / total
    if not returned:
        return result
    return result, G.broadcast_to(operand(total, result.dtype), result.shape)


@implements(np.quantile)
def quantile(a: Value, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    axes = axes_of(axis, a.ndim)
    rest = [d for d in range(a.ndim) if d not in axes]
    count, fractions = math.prod(a.shape[d] for d in axes), np.asarray(q, np.float64)
    if not ((fractions >= 0) & (fractions <= 1)).all():
        raise ValueError("a quantile must lie in [0, 1], and a percentile in [0, 100].")
    if not count:
        raise UnsupportedError
    kind = np.result_type(fractional(a.dtype), q if type(q) in (int, float) else np.asarray(q))
    lines = G.reshape(G.transpose(a, [*axes, *rest]), (count, *(a.shape[d] for d in rest)))
    lines = ordered(G.cast(lines, kind), 0)
    place = fractions * (count - 1)
    low, high = (G.take(lines, np.asarray(f(place), np.intp), 0) for f in (np.floor, np.ceil))
    share = np.asarray(place % 1, kind).reshape(place.shape + (1,) * len(rest))
    result = G.where(share == 0, low, G.add(G.multiply(low, 1 - share), G.multiply(high, share)))
    result = G.where(G.isnan(G.strided_slice(primal(lines), -1)), math.nan, result)
    return G.expand_dims(result, [place.ndim + d for d in axes]) if keepdims else result


@implements(np.median)
def median(a: Value, axis: Any = None, *, keepdims: bool = False) -> Any:
    return quantile(a, 0.5, axis, keepdims=keepdims)


@implements(np.percentile)
def percentile(a: Value, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    fraction = q / 100 if type(q) in (int, float) else np.divide(q, 100)
    return quantile(a, fraction, axis, keepdims=keepdims)


def _is_number(x: Any) -> Any:
    return x == x


@implements(np.nansum, lnp.sum, 0)
@implements(np.nanprod, lnp.prod, 1)
@implements(np.nancumsum, lnp.cumsum, 0)
@implements(np.nancumprod, lnp.cumprod, 1)
def filling_nans(
    plain: Any, fill: int, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Any:
    x = as_array(a)
    x = lnp.where(_is_number(x), x, x.dtype.type(fill))
    return plain(x, axis, dtype, **({"keepdims": True} if keepdims else {}))


def _masking(original: Function, plain: Function) -> None:
    @implements(original)
    def masking(
        a: AsArray, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, ddof: float = 0
    ) -> Any:
        options = {"ddof": ddof} if ddof else {}
        return plain(a, axis, dtype, keepdims=keepdims, where=_is_number(a), **options)


_masking(np.nanmean, lnp.mean)
_masking(np.nanvar, lnp.var)
_masking(np.nanstd, lnp.std)


@implements(np.nanmax, lnp.max, -math.inf)
@implements(np.nanmin, lnp.min, math.inf)
def skipping_nans(
    plain: Function, worst: float, a: AsArray, axis: Any = None, *, keepdims: bool = False
) -> Any:
    if a.dtype.kind != "f":
        return plain(a, axis, keepdims=keepdims)
    result = plain(lnp.where(_is_number(a), a, worst), axis, keepdims=keepdims)
    has_any = lnp.any(_is_number(a), axis, keepdims=keepdims)
    return G.where(operand(has_any), operand(result), math.nan)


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
    if not (matrix := lnp.cov(x, y, rowvar)).ndim:
        return matrix / matrix
    spread = lnp.sqrt(matrix.diagonal())
    value = operand(matrix / spread[:, None] / spread)
    rounding = G.subtract(G.clip(primal(value), -1, 1), primal(value))  # clips, but keeps the slope
    return G.add(value, rounding)
