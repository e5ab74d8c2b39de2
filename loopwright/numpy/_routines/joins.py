"""Functions that join, repeat and pad arrays."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from loopwright import graph as G
from loopwright.graph.ir.node import Value
from loopwright.numpy._core import operands
from loopwright.numpy._core.arrays import BaseArray
from loopwright.numpy._core.dispatch import ArrayLike, implements, lnp
from loopwright.numpy._core.operands import UnsupportedError, as_array, common_values, operand
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._routines.reductions import along


@implements(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Any:
    parts = common_values(*arrays, dtype=dtype)
    if axis is None:
        return G.concatenate([G.reshape(x, x.size) for x in parts])
    return G.concatenate(parts, normalize_axis_index(axis, parts[0].ndim))


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    parts = common_values(*arrays, dtype=dtype)
    return G.stack(parts, normalize_axis_index(axis, parts[0].ndim + 1))


@implements(np.vstack)
def vstack(tup: Any, *, dtype: Any = None) -> Any:
    return lnp.concatenate([lnp.atleast_2d(x) for x in tup], 0, dtype=dtype)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None) -> Any:
    parts = [lnp.atleast_1d(x) for x in tup]
    return lnp.concatenate(parts, int(parts[0].ndim > 1), dtype=dtype)


@implements(np.column_stack)
def column_stack(tup: Any) -> Any:
    return lnp.concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(as_array, tup)], 1)


@implements(np.block)
def block(arrays: Any) -> Any:
    def depth(x: Any) -> int:
        return 1 + depth(x[0]) if type(x) is list else 0

    def rank(x: Any) -> int:
        return max(map(rank, x)) if type(x) is list else int(as_array(x).ndim)

    def joined(x: Any, levels: int) -> Any:
        if (type(x) is list) != (levels > 0):
            raise ValueError("the lists of a block must be nested equally deep.")
        if levels:
            return lnp.concatenate([joined(part, levels - 1) for part in x], -levels)
        array = as_array(x)
        return array.reshape((1,) * (total - array.ndim) + array.shape)

    total = max(depth(arrays), rank(arrays))
    return joined(arrays, depth(arrays)).copy()


@implements(np.tile)
def tile(A: Value, reps: Any) -> Any:
    return G.tile(A, reps)


@implements(np.repeat)
def repeat(a: Value, repeats: Any, axis: int | None = None) -> Any:
    x, d = along(a, axis)
    if np.ndim(repeats) or repeats < 0:
        return G.take(x, np.repeat(np.arange(x.shape[d]), repeats), d)
    return G.repeat(x, int(repeats), d)


@implements(np.roll)
def roll(a: Value, shift: ArrayLike, axis: Any = None) -> Any:
    result = G.reshape(a, a.size) if axis is None else a
    axes = normalize_axis_tuple(0 if axis is None else axis, result.ndim, allow_duplicate=True)
    shifts = G.reshape(operand(shift, np.int64), -1)
    for i, d in np.broadcast(range(shifts.size), axes):
        if not (extent := result.shape[d]):
            continue
        if type(shifts) is np.ndarray:
            cut = -int(shifts[i]) % extent
            result = G.concatenate(G.split(result, [cut, extent - cut], d)[::-1], d)
        else:
            result = G.take(result, G.mod(G.subtract(np.arange(extent), shifts[i]), extent), d)
    return G.reshape(result, a.shape)


@implements(np.pad)
def pad(
    array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: ArrayLike = 0
) -> Any:
    x = operand(array)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or type(pad_width) is dict:
        raise UnsupportedError
    widths = np.broadcast_to(pad_width, (x.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad_width must be made of integers from 0 up, got {pad_width}.")
    border = operand(constant_values, x.dtype)
    if mode != "constant" or (type(border) is np.ndarray and not border.shape):
        return G.pad(x, widths.tolist(), mode, border)
    border = G.broadcast_to(border, (x.ndim, 2))
    for d, pair in enumerate(widths.tolist()):
        before, after = (
            G.broadcast_to(G.strided_slice(border, (d, side)), (*x.shape[:d], n, *x.shape[d + 1 :]))
            for side, n in enumerate(pair)
        )
        x = G.concatenate([before, x, after], d)
    return x


def rearranged(function: Function, *values: Value) -> Value:
    """Traces a `function` that only moves elements, by running it on indices and then gathering."""
    starts = itertools.accumulate((x.size for x in values), initial=0)
    numbers = (n + np.arange(x.size).reshape(x.shape) for n, x in zip(starts, values, strict=False))
    return G.take(G.concatenate([G.reshape(x, x.size) for x in values]), function(*numbers), 0)


@implements(np.delete)
def delete(arr: Value, obj: Any, axis: int | None = None) -> Any:
    x, d = along(arr, axis)
    return G.take(x, np.delete(np.arange(x.shape[d]), obj), d)


@implements(np.insert)
def insert(arr: Value, obj: Any, values: ArrayLike, axis: int | None = None) -> Any:
    added = operand(values, arr.dtype)
    return rearranged(lambda old, new: np.insert(old, obj, new, axis), arr, added)


@implements(np.resize)
def resize(a: Value, new_shape: Any) -> Any:
    if not a.size:
        return np.zeros(new_shape, a.dtype)
    return rearranged(lambda numbers: np.resize(numbers, new_shape), a)


@implements(np.apply_along_axis, arrays=3)
def apply_along_axis(func1d: Function, axis: int, arr: Any, *args: ArrayLike) -> Any:
    d = normalize_axis_index(axis, (x := as_array(arr)).ndim)
    rows = lnp.moveaxis(x, d, -1)
    results = lnp.stack([func1d(rows[index], *args) for index in np.ndindex(rows.shape[:-1])])
    added = range(results.ndim - 1)
    results = results.reshape(rows.shape[:-1] + results.shape[1:])
    return lnp.moveaxis(results, [x.ndim - 1 + n for n in added], [d + n for n in added])


def joined_by_key(original: Any, key: Any) -> Any:
    """Implements `r_[key]` and `c_[key]` for a key that holds traced arrays."""
    items = key if type(key) is tuple else (key,)
    if any(isinstance(x, str) for x in items):
        raise UnsupportedError
    parts = [as_array(np.r_[x]) if type(x) is slice else x for x in items]
    arrays = [x if isinstance(x, BaseArray) or np.isscalar(x) else as_array(x) for x in parts]
    dtype = operands.promoted(*arrays)[0].dtype
    lines = [lnp.atleast_1d(as_array(x).astype(dtype)) for x in arrays]
    return lnp.concatenate(lines) if original is np.r_ else lnp.column_stack(lines)
