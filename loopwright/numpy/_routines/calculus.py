"""Differences, integrals, convolutions, interpolation and polynomials."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from loopwright import graph as G
from loopwright.graph.ir.node import Value, is_float
from loopwright.graph.ir.tracers import primal
from loopwright.numpy._core.dispatch import ArrayLike, AsArray, implements, lnp
from loopwright.numpy._core.formulas import matrix_product
from loopwright.numpy._core.operands import UnsupportedError, as_array, common_values, operand
from loopwright.numpy._core.placement import all_true
from loopwright.numpy._routines.reductions import axes_of, fractional

_MAX_LINEAR_SEARCH = 64  # knots of `interp`; with more, a binary search in NumPy is cheaper


def _part(x: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), slice(start, stop))]


@implements(np.diff)
def diff(
    a: AsArray, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None
) -> Any:
    if n < 0:
        raise ValueError(f"the order of a difference must be 0 or more, got {n}.")
    d = normalize_axis_index(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        parts = [as_array(part) for part in (prepend, a, append) if part is not None]
        edge = (*a.shape[:d], 1, *a.shape[d + 1 :])
        a = lnp.concatenate([x if x.ndim else lnp.broadcast_to(x, edge) for x in parts], d)
    for _ in range(n):
        after, before = _part(a, d, 1, None), _part(a, d, None, -1)
        a = after != before if a.dtype.kind == "b" else after - before
    return a


@implements(np.gradient)
def gradient(f: AsArray, *varargs: ArrayLike, axis: Any = None, edge_order: int = 1) -> Any:
    x, axes = f.astype(fractional(f.dtype)), axes_of(axis, f.ndim)
    steps = (varargs or (1.0,)) * (len(axes) if len(varargs) < 2 else 1)
    if edge_order != 1 or any(as_array(step).ndim for step in steps):
        raise UnsupportedError
    results = []
    for d, step in zip(axes, steps, strict=True):
        if x.shape[d] < 2:
            raise ValueError(f"a gradient needs 2 elements along axis {d} of {x.shape}.")
        first, last = lnp.diff(_part(x, d, 0, 2), 1, d), lnp.diff(_part(x, d, -2, None), 1, d)
        middle = (_part(x, d, 2, None) - _part(x, d, None, -2)) / 2
        results.append((lnp.concatenate([first, middle, last], d) / step).astype(x.dtype))
    return results[0] if len(results) == 1 else tuple(results)


@implements(np.trapezoid, arrays=3)
def trapezoid(y: AsArray, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    d = normalize_axis_index(axis, y.ndim)
    if x is not None and (places := as_array(x)).ndim == 1:
        dx = lnp.diff(places).reshape(-1, *[1] * (y.ndim - d - 1))
    elif x is not None:
        dx = lnp.diff(places, 1, axis)
    return lnp.sum(dx * (_part(y, d, 1, None) + _part(y, d, None, -1)) / 2.0, axis)


def _require_finite(x: Value) -> None:
    """Falls back unless `x` is finite. It guards formulas that add `0 * x` where NumPy does not."""
    if is_float(x.dtype) and not all_true(G.less(G.abs(primal(x)), np.inf)):
        raise UnsupportedError


def _correlation(long: Value, short: Value, mode: str) -> Value:
    """Returns the correlation of the vector `long` with `short`, which must not be longer."""
    taps = short.size
    margins = {"valid": (0, 0), "same": (taps // 2, (taps - 1) // 2), "full": (taps - 1, taps - 1)}
    if mode not in margins:
        raise ValueError(f"mode must be 'valid', 'same' or 'full', got {mode!r}.")
    if mode != "valid":
        _require_finite(short)
    windows = G.windows(G.pad(long, [margins[mode]]), [taps])
    return matrix_product(windows, short)  # type: ignore[no-any-return]


def _signals(a: Any, v: Any) -> list[Value]:
    values = common_values(a, v)
    if any(x.ndim > 1 or not x.size for x in values):
        raise ValueError("expected two vectors that are not empty.")
    return [G.reshape(x, x.size) for x in values]


@implements(np.convolve, arrays=2)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    long, short = sorted(_signals(a, v), key=lambda x: -x.size)
    return _correlation(long, G.flip(short), mode)


@implements(np.correlate, arrays=2)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    x, y = _signals(a, v)
    return _correlation(x, y, mode) if x.size >= y.size else G.flip(_correlation(y, x, mode))


@implements(np.interp, arrays=5)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    at, knots, heights = (operand(array, np.float64) for array in (x, xp, fp))
    if knots.ndim != 1 or knots.shape != heights.shape or not knots.size:
        raise ValueError("xp and fp must be vectors of one length, and not empty.")
    _require_finite(heights)
    if knots.size <= _MAX_LINEAR_SEARCH:
        passed = G.sum(G.less_equal(knots, G.expand_dims(primal(at), -1)), -1)
    else:
        passed = G.host(_knots_passed, [primal(knots), primal(at)], [(at.shape, np.int64)])
    low = G.clip(G.subtract(passed, 1), 0, max(knots.size - 2, 0))
    high = G.minimum(G.add(low, 1), knots.size - 1)
    x0, x1, y0, y1 = (G.take(array, i, 0) for array in (knots, heights) for i in (low, high))
    is_before, is_after = G.less(at, x0), G.greater(at, x1)
    is_flat = G.equal(x0, x1)
    inside = G.where(is_before | is_after, x0, at)  # so that an infinite x makes no NaN
    share = G.divide(G.subtract(inside, x0), G.where(is_flat, 1, G.subtract(x1, x0)))
    result = G.where(is_flat, y1, G.add(y0, G.multiply(share, G.subtract(y1, y0))))
    result = G.where(is_before, y0 if left is None else operand(left, np.float64), result)
    return G.where(is_after, y1 if right is None else operand(right, np.float64), result)


def _knots_passed(knots: Any, at: Any) -> Any:
    return np.searchsorted(knots, at, "right").astype(np.int64)


@implements(np.polyval)
def polyval(p: AsArray, x: AsArray) -> Any:
    result = lnp.zeros_like(x)
    for coefficient in p:
        result = result * x + coefficient
    return result


@implements(np.vander)
def vander(x: Value, N: int | None = None, increasing: bool = False) -> Any:
    if x.ndim != 1:
        raise ValueError(f"vander takes a vector, got the shape {x.shape}.")
    value, count = G.cast(x, np.result_type(x.dtype, int)), x.size if N is None else N
    repeated = G.broadcast_to(G.expand_dims(value, 1), (value.size, count))
    powers = G.cumprod(G.where(np.arange(count) == 0, 1, repeated), 1)
    return powers if increasing else G.flip(powers, 1)
