"""Functions that make arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.numpy._core.access import value_of
from loopwright.numpy._core.arrays import BaseArray, Role, layout_of, new_array, snapshot
from loopwright.numpy._core.dispatch import OVERRIDES, ArrayLike, implements, lnp
from loopwright.numpy._core.fallbacks import call_numpy, name_of, named_after
from loopwright.numpy._core.layouts import copy_layout
from loopwright.numpy._core.operands import UnsupportedError, as_array, operand, static
from loopwright.numpy._core.placement import is_traced
from loopwright.numpy._core.pytrees import Function


def _without_elements(x: Any) -> Any:
    """Replaces a traced array by a known one with the same shape, dtype and strides."""
    if not is_traced(x):
        return x
    if isinstance(x, BaseArray) and x._role is Role.NUMBER:
        return x.dtype.type().item()
    return layout_of(as_array(x))


def _always_in_numpy(original: Function, reads_elements: bool) -> None:
    """Overrides a function that NumPy can always run, once its arguments are made known."""
    name = name_of(original)

    @named_after(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        given = static(args, name) if reads_elements else list(map(_without_elements, args))
        return call_numpy(original, given, static(kwargs, name))

    OVERRIDES[original] = function


# The values of their arguments decide the shape of the result, so they must be static.
_CONSTRUCTORS = """
zeros ones empty eye identity tri arange indices tril_indices triu_indices diag_indices ix_ fromiter
from_dlpack hanning hamming blackman bartlett broadcast_shapes
"""
# These read only the shapes and dtypes of their arguments.
_METADATA_READERS = """
zeros_like ones_like empty_like shape ndim size result_type iscomplexobj isrealobj tril_indices_from
triu_indices_from diag_indices_from
"""
for _name in _CONSTRUCTORS.split():
    _always_in_numpy(getattr(np, _name), reads_elements=True)
for _name in _METADATA_READERS.split():
    _always_in_numpy(getattr(np, _name), reads_elements=False)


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
    return lnp.array(a, dtype, copy=copy, order=order)


@implements(np.copy)
def copy(a: Any, order: Any = "K") -> Any:
    return copy_layout(new_array(value_of(a) if isinstance(a, BaseArray) else operand(a)), a, order)


@implements(np.astype)
def astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Any:
    if not copy and x.dtype == dtype:
        return x
    role = Role.SCALAR if isinstance(x, BaseArray) and x._role is not Role.ARRAY else Role.ARRAY
    return copy_layout(new_array(operand(x, dtype), role), x, "K")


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
    kind = lnp.result_type(*(x if np.isscalar(x) else as_array(x) for x in (start, stop)), 1.0)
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
    return base ** lnp.linspace(start, stop, num, endpoint)


@implements(np.meshgrid, arrays=0)
def meshgrid(*xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> Any:
    values = list(map(operand, xi))
    grids = np.meshgrid(*(np.empty(x.size, bool) for x in values), sparse=True, indexing=indexing)
    shape = np.broadcast_shapes(*(grid.shape for grid in grids))
    lines = (G.reshape(x, grid.shape) for x, grid in zip(values, grids, strict=True))
    return tuple(x if sparse else G.broadcast_to(x, shape) for x in lines)
