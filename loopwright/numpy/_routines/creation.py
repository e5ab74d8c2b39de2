"""Functions that make arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.numpy._core.arrays import (
    BaseArray,
    Role,
    layout_of,
    new_array,
    snapshot,
    value_of,
)
from loopwright.numpy._core.dispatch import OVERRIDES, ArrayLike, implements
from loopwright.numpy._core.fallbacks import call_numpy, name_of, named_after
from loopwright.numpy._core.layouts import copy_layout
from loopwright.numpy._core.operands import (
    Function,
    UnsupportedError,
    as_array,
    is_traced,
    operand,
    static,
)


def _of_known(original: Function) -> Function:
    """For a function whose arguments decide the shape of its result, and so must be known."""

    @named_after(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return call_numpy(original, *static((args, kwargs), name_of(original)))

    OVERRIDES[original] = function
    return function


_OF_KNOWN: tuple[Function, ...] = (
    *(np.zeros, np.ones, np.empty, np.eye, np.identity, np.tri, np.arange, np.indices),
    *(np.tril_indices, np.triu_indices, np.diag_indices, np.ix_),
    *(
        np.fromiter,
        np.from_dlpack,
        np.hanning,
        np.hamming,
        np.blackman,
        np.bartlett,
        np.broadcast_shapes,
    ),
)
for _original in _OF_KNOWN:
    _of_known(_original)


def _of_type(original: Function) -> None:
    """For a function that reads only the shapes and dtypes of arrays."""

    def blank(x: Any) -> Any:
        if not is_traced(x):
            return x
        if isinstance(x, BaseArray) and x._role is Role.NUMBER:
            return x.dtype.type().item()
        return layout_of(as_array(x))

    @named_after(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return call_numpy(original, list(map(blank, args)), static(kwargs, name_of(original)))

    OVERRIDES[original] = function


_OF_TYPE: tuple[Function, ...] = (
    *(np.zeros_like, np.ones_like, np.empty_like, np.shape, np.ndim, np.size, np.result_type),
    *(np.iscomplexobj, np.isrealobj, np.tril_indices_from, np.triu_indices_from),
    np.diag_indices_from,
)
for _original in _OF_TYPE:
    _of_type(_original)


@implements(np.array)
def array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0
) -> Any:
    is_same = isinstance(object, BaseArray) and object._role is Role.ARRAY
    is_same = is_same and (dtype is None or dtype == object.dtype)
    if is_same and not copy and order in ("C", "F"):
        is_same = layout_of(object).flags[order]
    if is_same and not copy:
        return object[(None,) * (ndmin - object.ndim)] if ndmin > object.ndim else object
    value = operand(object, dtype)
    value = snapshot(G.reshape(value, (1,) * (ndmin - value.ndim) + value.shape))
    return copy_layout(new_array(value), object, order)


@implements(np.asarray)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return array(a, dtype, copy=copy, order=order)


@implements(np.asanyarray)
def asanyarray(a: Any, dtype: Any = None, order: Any = None) -> Any:
    return array(a, dtype, copy=None, order=order)


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.asfortranarray)
def asfortranarray(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@implements(np.copy)
def copy(a: Any, order: Any = "K") -> Any:
    return copy_layout(new_array(value_of(a) if isinstance(a, BaseArray) else operand(a)), a, order)


@implements(np.astype)
def astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Any:
    if not copy and x.dtype == dtype:
        return x
    is_array = not isinstance(x, BaseArray) or x._role is Role.ARRAY
    return copy_layout(
        new_array(operand(x, dtype), Role.ARRAY if is_array else Role.SCALAR), x, "K"
    )


@implements(np.full, arrays=0)
def full(shape: Any, fill_value: ArrayLike, dtype: Any = None, order: str = "C") -> Any:
    return copy_layout(new_array(_filled(shape, operand(fill_value, dtype))), None, order)


@implements(np.full_like)
def full_like(a: Any, fill_value: ArrayLike, dtype: Any = None, *, shape: Any = None) -> Any:
    model = as_array(a)
    value = operand(fill_value, model.dtype if dtype is None else dtype)
    return copy_layout(new_array(_filled(model.shape if shape is None else shape, value)), a, "K")


def _filled(shape: Any, value: Any) -> Any:
    return np.full(shape, value) if type(value) is np.ndarray else G.broadcast_to(value, shape)


@implements(np.linspace, arrays=2)
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    kind = OVERRIDES[np.result_type](
        *(x if np.isscalar(x) else as_array(x) for x in (start, stop)), 1.0
    )
    first, last = operand(start, kind), operand(stop, kind)
    rank, steps = max(first.ndim, last.ndim), num - endpoint
    counts = np.linspace(0, num - 1, num, dtype=kind).reshape(-1, *[1] * rank)
    step = G.divide(G.subtract(last, first), max(steps, 1))
    result = G.add(G.multiply(counts, step), first)
    result = G.where(counts == steps, last, result) if endpoint and num > 1 else result
    result = G.moveaxis(result, 0, axis)
    if dtype is not None:
        result = G.cast(G.floor(result) if np.dtype(dtype).kind in "iu" else result, dtype)
    return (result, step if steps > 0 else np.nan) if retstep else result


@implements(np.logspace, arrays=2)
def logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: ArrayLike = 10.0
) -> Any:
    if np.ndim(base):
        raise UnsupportedError
    return base ** linspace(start, stop, num, endpoint)


@implements(np.meshgrid, arrays=0)
def meshgrid(*xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> Any:
    values = list(map(operand, xi))
    grids = np.meshgrid(*(np.empty(x.size, bool) for x in values), sparse=True, indexing=indexing)
    shape = np.broadcast_shapes(*(grid.shape for grid in grids))
    lines = (G.reshape(x, grid.shape) for x, grid in zip(values, grids, strict=True))
    return tuple(x if sparse else G.broadcast_to(x, shape) for x in lines)
