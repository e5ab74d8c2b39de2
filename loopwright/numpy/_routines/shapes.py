"""Functions that return views, such as `reshape`, `transpose` and `split`."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
from numpy.lib import stride_tricks
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import bind
from loopwright.graph.ops.views import WINDOWS
from loopwright.numpy._core.access import viewed
from loopwright.numpy._core.arrays import layout_of, strides_of
from loopwright.numpy._core.dispatch import ArrayLike, AsArray, implements, lnp
from loopwright.numpy._core.operands import UnsupportedError, as_array
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._core.views import ReadOnly, Reshaped, Transposed, dummy
from loopwright.numpy._routines.reductions import axes_of
from loopwright.ops.definitions.namespace import Window


def _reshaped(x: Any, function: Function, *args: Any) -> Any:
    return viewed(x, Reshaped(function(dummy(x.shape), *args).shape))


@implements(np.reshape, is_view=True)
def reshape(a: AsArray, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    if order == "F":
        return lnp.reshape(a.T, dummy(a.shape).reshape(shape).shape[::-1], copy=copy).T
    if order != "C" or copy is False:
        raise UnsupportedError
    return _reshaped(a.copy() if copy else a, np.ndarray.reshape, shape)


@implements(np.ravel, is_view=True)
def ravel(a: AsArray, order: str = "C") -> Any:
    if order not in ("C", "F"):
        raise UnsupportedError
    x = a if order == "C" else a.T
    return lnp.reshape(x if strides_of(x) is None else x.copy(), -1)


@implements(np.squeeze, np.squeeze, is_view=True)
@implements(np.expand_dims, np.expand_dims, is_view=True)
def change_unit_axes(original: Function, a: AsArray, axis: Any = None) -> Any:
    return _reshaped(a, original, axis)


@implements(np.atleast_1d, np.atleast_1d, is_view=True)
@implements(np.atleast_2d, np.atleast_2d, is_view=True)
@implements(np.atleast_3d, np.atleast_3d, is_view=True)
def at_least(original: Function, *arys: ArrayLike) -> Any:
    results = tuple(_reshaped(as_array(x), original) for x in arys)
    return results[0] if len(results) == 1 else results


def _permuting(original: Any) -> None:
    """Registers an override for a function that permutes axes, such as `np.moveaxis`.

    It calls `original` on an array with the strides 0, 1, 2..., which come back as the permutation.
    """

    @implements(original, is_view=True)
    @functools.wraps(original)  # so that `implements` sees NumPy's signature
    def permute(a: Any, *args: Any, **kwargs: Any) -> Any:
        x = as_array(a)
        probe = np.ndarray((1,) * x.ndim, bool, b"\0", 0, range(x.ndim))
        return viewed(x, Transposed(original(probe, *args, **kwargs).strides))


for _original in (np.transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.matrix_transpose):
    _permuting(_original)
_permuting(np.linalg.matrix_transpose)


@implements(np.flip, is_view=True)
def flip(m: AsArray, axis: Any = None) -> Any:
    axes = axes_of(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if d in axes else 1) for d in range(m.ndim))]


@implements(np.rot90, is_view=True)
def rot90(m: AsArray, k: int = 1, axes: Any = (0, 1)) -> Any:
    x = m[...]
    first, second = normalize_axis_tuple(axes, x.ndim)
    for _ in range(k % 4):
        x = lnp.swapaxes(lnp.flip(x, second), first, second)
    return x


@implements(np.broadcast_to, is_view=True)
def broadcast_to(array: Any, shape: Any) -> Any:
    x = as_array(array)
    to = np.broadcast_to(dummy(x.shape), shape).shape
    return viewed(x, ReadOnly(lambda y: np.broadcast_to(y, to), lambda y: G.broadcast_to(y, to)))


@implements(np.broadcast_arrays, is_view=True)
def broadcast_arrays(*args: ArrayLike) -> Any:
    arrays = list(map(as_array, args))
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x if x.shape == shape else lnp.broadcast_to(x, shape) for x in arrays)


@implements(np.diagonal, is_view=True)
def diagonal(a: AsArray, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    count = dummy(a.shape).diagonal(offset, axis1, axis2).shape[-1]

    def traced(y: Any) -> Any:
        """Returns the diagonal as a strided slice, whose derivative needs no scatter."""
        *batch, rows, columns = y.shape
        start = offset if offset >= 0 else -offset * columns
        line = G.slice_along(G.reshape(y, (*batch, rows * columns)), -1, start, None, columns + 1)
        return G.slice_along(line, -1, 0, count)

    last = lnp.moveaxis(a, (axis1, axis2), (-2, -1))
    return viewed(last, ReadOnly(lambda y: y.diagonal(offset, -2, -1), traced))


@implements(stride_tricks.sliding_window_view, is_view=True)
def sliding_window_view(x: AsArray, window_shape: Any, axis: Any = None) -> Any:
    def known(y: Any) -> Any:
        return stride_tricks.sliding_window_view(y, window_shape, axis)

    def traced(y: Any) -> Any:
        axes = range(y.ndim) if axis is None else normalize_axis_tuple(axis, y.ndim, None, True)
        for d, taps in zip(axes, np.atleast_1d(window_shape), strict=True):
            y = bind(WINDOWS, y, windows=(Window(d, int(taps)),))
        return y

    known(dummy(x.shape))
    return viewed(x, ReadOnly(known, traced))


@implements(stride_tricks.as_strided)
def as_strided(x: Any, shape: Any = None, strides: Any = None, *, writeable: bool = True) -> Any:
    """Gathers the elements whose byte offsets match, since a traced array has no memory."""
    array = as_array(x)
    own = layout_of(array).strides
    to = array.shape if shape is None else tuple(shape)
    if strides is None:
        strides = own if shape is None else np.empty(to, array.dtype).strides
    known, wanted = _addresses(array.shape, own).ravel(), _addresses(to, strides)
    if not np.isin(wanted, known).all():
        raise LoopwrightError(f"as_strided reaches outside an array of shape {array.shape}.")
    order = np.argsort(known)
    positions = order[np.searchsorted(known, wanted, sorter=order)]

    def traced(y: Any) -> Any:
        return G.take(G.reshape(y, y.size), positions, 0)

    return viewed(array, ReadOnly(lambda y: np.broadcast_to(traced(y), to), traced))


def _addresses(shape: Any, strides: Any) -> Any:
    terms = zip(np.indices(shape, sparse=True), strides, strict=True)
    return np.broadcast_to(sum(index * stride for index, stride in terms), shape)


@implements(np.split, np.split, is_view=True)
@implements(np.array_split, np.array_split, is_view=True)
def split(original: Function, ary: AsArray, indices_or_sections: Any, axis: int = 0) -> Any:
    d = normalize_axis_index(axis, ary.ndim)
    if np.ndim(indices_or_sections):
        ends = [None, *map(int, indices_or_sections), None]
    else:
        parts = original(dummy((ary.shape[d],)), indices_or_sections)
        ends = list(itertools.accumulate(map(len, parts), initial=0))
    return [ary[(*[slice(None)] * d, slice(*pair))] for pair in itertools.pairwise(ends)]


@implements(np.hsplit, is_view=True)
def hsplit(ary: Any, indices_or_sections: Any) -> Any:
    return lnp.split(ary, indices_or_sections, int(np.ndim(ary) > 1))


@implements(np.vsplit, is_view=True)
def vsplit(ary: Any, indices_or_sections: Any) -> Any:
    if np.ndim(ary) < 2:
        raise ValueError("vsplit needs an array of 2 dimensions or more.")
    return lnp.split(ary, indices_or_sections, 0)
