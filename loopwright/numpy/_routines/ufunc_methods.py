"""The ufunc methods `reduce`, `accumulate`, `outer` and `at`, for traced arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.ir.node import Value
from loopwright.graph.ir.tracers import primal
from loopwright.numpy._core.access import assign, value_of
from loopwright.numpy._core.arrays import BaseArray, new_array
from loopwright.numpy._core.dispatch import OVERRIDES, ArrayLike, implements, override_of
from loopwright.numpy._core.indexing import views_for
from loopwright.numpy._core.operands import UnsupportedError, as_array, operand
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._core.views import Taken, apply_views, shape_through, write_through
from loopwright.numpy._routines import reductions as r


def _method(ufunc: np.ufunc, name: str, arrays: int = 1) -> Callable[[Function], Function]:
    title = f"numpy.{ufunc.__name__}.{name}"
    return implements(getattr(ufunc, name), arrays=arrays, key=(ufunc, name), name=title)


def _log_of_sum(a: Any, axis: Any, keepdims: bool = False) -> Value:
    """Implements `logaddexp.reduce`. It uses log1p, so small terms survive beside the largest."""
    dtype = np.result_type(operand(a).dtype, np.float16)
    x = operand(a, np.result_type(dtype, np.float32))
    axes = r.axes_of(axis, x.ndim)
    top = G.max(primal(x), axes, True)
    shift = G.where(G.isinf(top), 0, top)
    gaps, is_top = G.subtract(x, shift), G.equal(x, top)
    ties = G.subtract(G.sum(G.cast(is_top, np.int64), axes, True), 1)
    rest = G.sum(G.where(is_top, G.expm1(gaps), G.exp(gaps)), axes, True)
    total = G.cast(G.add(G.log1p(G.add(rest, ties)), shift), dtype)
    return total if keepdims else G.squeeze(total, axes)


def _reduce(ufunc: np.ufunc, reduction: Function, options: set[str]) -> None:
    @_method(ufunc, "reduce")
    def reduce(
        array: Any,
        axis: Any = 0,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: ArrayLike = None,
        where: ArrayLike = None,
    ) -> Any:
        named = {"dtype": dtype, "initial": initial, "where": where}
        given = {key: x for key, x in named.items() if x is not None}
        if not given.keys() <= options:
            raise UnsupportedError
        x = as_array(array)
        return reduction(x, axis if x.ndim else None, keepdims=keepdims, **given)


def _accumulate(ufunc: np.ufunc, running: Function | None = None) -> None:
    @_method(ufunc, "accumulate")
    def accumulate(array: Any, axis: int = 0, dtype: Any = None) -> Any:
        if running is not None:
            return running(array, axis, dtype)
        kind = ufunc.accumulate(np.ones(1, operand(array).dtype), dtype=dtype).dtype
        x, d = r.along(array, axis, kind)
        for n in range(max(x.shape[d] - 1, 0).bit_length()):  # a log-step prefix scan
            step = 1 << n
            pair = (new_array(G.slice_along(x, d, *ends)) for ends in ((0, -step), (step, None)))
            x = G.concatenate([G.slice_along(x, d, 0, step), value_of(OVERRIDES[ufunc](*pair))], d)
        return x


def _outer(ufunc: np.ufunc) -> None:
    @_method(ufunc, "outer", arrays=2)
    def outer(a: Any, b: Any, *, dtype: Any = None) -> Any:
        x, y = as_array(a), as_array(b)
        return OVERRIDES[ufunc](x.reshape(x.shape + (1,) * y.ndim), y, dtype=dtype)


def _at(ufunc: np.ufunc, combine: str, sign: int = 1) -> None:
    @_method(ufunc, "at", arrays=3)
    def at(a: Any, indices: Any, b: Any) -> None:
        if not isinstance(a, BaseArray) or a.dtype.kind == "b":
            raise UnsupportedError
        views, _ = views_for(indices if type(indices) is tuple else (indices,), a.shape)
        if type(last := views[-1]) is not Taken:
            array: Any = a
            array[indices] = OVERRIDES[ufunc](array[indices], b)
            return
        if combine in ("maximum", "minimum") and a.dtype.kind in "iu":
            limits = np.iinfo(a.dtype)  # clip first, so that a losing value cannot wrap and win
            bounds = (limits.min, None) if ufunc is np.maximum else (None, limits.max)
            b = override_of(np.clip)(b, *bounds)
        old, terms = value_of(a), operand(b, a.dtype)
        terms = G.broadcast_to(
            G.negative(terms) if sign < 0 else terms, shape_through(views, a.shape)
        )
        new = G.scatter(apply_views(views[:-1], old), last.indices, terms, last.axis, combine)
        assign(a, write_through(views[:-1], old, new))


_reduce(np.add, r.sum, {"dtype", "initial", "where"})
_reduce(np.multiply, r.prod, {"dtype", "initial", "where"})
_reduce(np.maximum, r.max, {"initial", "where"})
_reduce(np.minimum, r.min, {"initial", "where"})
_reduce(np.logical_and, r.all, {"where"})
_reduce(np.logical_or, r.any, {"where"})
_reduce(np.logaddexp, _log_of_sum, set())
_accumulate(np.add, r.cumsum)
_accumulate(np.multiply, r.cumprod)
_ufunc: np.ufunc
for _ufunc in (np.maximum, np.minimum, np.logaddexp, np.logical_and, np.logical_or):
    _accumulate(_ufunc)
for _ufunc in (np.add, np.multiply, np.maximum, np.minimum):
    _at(_ufunc, _ufunc.__name__)
_at(np.subtract, "add", -1)
for _ufunc in [f for f in OVERRIDES if isinstance(f, np.ufunc)]:
    if (_ufunc.nin, _ufunc.nout, _ufunc.signature) == (2, 1, None):
        _outer(_ufunc)
