"""The ufunc methods `reduce`, `accumulate`, `outer` and `at`, for traced arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.ir.node import Value
from loopwright.graph.ir.tracers import primal
from loopwright.numpy._core.access import assign, value_of
from loopwright.numpy._core.arrays import BaseArray, new_array
from loopwright.numpy._core.dispatch import OVERRIDES, ArrayLike, AsArray, implements, lnp
from loopwright.numpy._core.indexing import get_item, set_item, views_for
from loopwright.numpy._core.operands import UnsupportedError, operand
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._core.views import Taken, apply_views, shape_through, write_through
from loopwright.numpy._routines.reductions import along, axes_of


def _log_of_sum(a: Any, axis: Any, keepdims: bool = False) -> Value:
    """Implements `logaddexp.reduce`. It uses log1p, so small terms survive beside the largest."""
    dtype = np.result_type(operand(a).dtype, np.float16)
    x = operand(a, np.result_type(dtype, np.float32))
    axes = axes_of(axis, x.ndim)
    top = G.max(primal(x), axes, True)
    shift = G.where(G.isinf(top), 0, top)
    gaps, is_top = G.subtract(x, shift), G.equal(x, top)
    ties = G.subtract(G.sum(G.cast(is_top, np.int64), axes, True), 1)
    rest = G.sum(G.where(is_top, G.expm1(gaps), G.exp(gaps)), axes, True)
    total = G.cast(G.add(G.log1p(G.add(rest, ties)), shift), dtype)
    return total if keepdims else G.squeeze(total, axes)


@implements(np.add.reduce, lnp.sum, {"dtype", "initial", "where"})
@implements(np.multiply.reduce, lnp.prod, {"dtype", "initial", "where"})
@implements(np.maximum.reduce, lnp.max, {"initial", "where"})
@implements(np.minimum.reduce, lnp.min, {"initial", "where"})
@implements(np.logical_and.reduce, lnp.all, {"where"})
@implements(np.logical_or.reduce, lnp.any, {"where"})
@implements(np.logaddexp.reduce, _log_of_sum, set())
def reduce(
    reduction: Function,
    options: set[str],
    array: AsArray,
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
    return reduction(array, axis if array.ndim else None, keepdims=keepdims, **given)


def accumulate(ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None) -> Any:
    if ufunc in (np.add, np.multiply):
        return (lnp.cumsum if ufunc is np.add else lnp.cumprod)(array, axis, dtype)
    kind = ufunc.accumulate(np.ones(1, operand(array).dtype), dtype=dtype).dtype
    x, d = along(operand(array, kind), axis)
    for n in range(max(x.shape[d] - 1, 0).bit_length()):  # a log-step prefix scan
        step = 1 << n
        pair = (new_array(G.slice_along(x, d, *ends)) for ends in ((0, -step), (step, None)))
        x = G.concatenate([G.slice_along(x, d, 0, step), value_of(OVERRIDES[ufunc](*pair))], d)
    return x


def outer(ufunc: np.ufunc, a: AsArray, b: AsArray, *, dtype: Any = None) -> Any:
    return OVERRIDES[ufunc](a.reshape(a.shape + (1,) * b.ndim), b, dtype=dtype)


def at(ufunc: np.ufunc, a: Any, indices: ArrayLike, b: ArrayLike) -> None:
    if not isinstance(a, BaseArray) or a.dtype.kind == "b":
        raise UnsupportedError
    views, _ = views_for(indices if type(indices) is tuple else (indices,), a.shape)
    if type(last := views[-1]) is not Taken:
        set_item(a, indices, OVERRIDES[ufunc](get_item(a, indices), b))
        return
    if ufunc in (np.maximum, np.minimum) and a.dtype.kind in "iu":
        limits = np.iinfo(a.dtype)  # clip first, so that a losing value cannot wrap and win
        b = lnp.clip(b, limits.min, None) if ufunc is np.maximum else lnp.clip(b, None, limits.max)
    old, terms, combine = value_of(a), operand(b, a.dtype), ufunc.__name__
    if ufunc is np.subtract:
        terms, combine = G.negative(terms), "add"
    terms = G.broadcast_to(terms, shape_through(views, a.shape))
    new = G.scatter(apply_views(views[:-1], old), last.indices, terms, last.axis, combine)
    assign(a, write_through(views[:-1], old, new))


_ARITHMETIC: list[Any] = [np.add, np.multiply, np.maximum, np.minimum]
for _ufunc in (*_ARITHMETIC, np.logaddexp, np.logical_and, np.logical_or):
    implements(_ufunc.accumulate, _ufunc)(accumulate)
for _ufunc in (*_ARITHMETIC, np.subtract):
    implements(_ufunc.at, _ufunc)(at)
for _ufunc in [f for f in OVERRIDES if isinstance(f, np.ufunc)]:
    if (_ufunc.nin, _ufunc.nout, _ufunc.signature) == (2, 1, None):
        implements(_ufunc.outer, _ufunc)(outer)
