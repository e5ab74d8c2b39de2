"""Functions that select or assign elements by a condition, by indices or by sorted order."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.ir.node import Value
from loopwright.graph.ir.tracers import primal
from loopwright.numpy._core.arrays import BaseArray, as_result, new_array, snapshot
from loopwright.numpy._core.dispatch import ArrayLike, implements, lnp
from loopwright.numpy._core.layouts import elementwise_layout
from loopwright.numpy._core.operands import UnsupportedError, as_array, operand, promoted
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._core.tracing import to_numpy
from loopwright.numpy._routines.reductions import along


@implements(np.nonzero, np.nonzero)
@implements(np.flatnonzero, np.flatnonzero)
@implements(np.argwhere, np.argwhere)
def nonzero(original: Function, a: Any) -> Any:
    """Finds the nonzero elements in NumPy, since the shape of the result depends on data."""
    return original(to_numpy(operand(a, bool)))


@implements(np.where, arrays=3)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return lnp.nonzero(condition)
    if x is None or y is None:
        raise ValueError("where takes both x and y, or neither.")
    chosen = G.where(operand(condition), *promoted(x, y))
    return elementwise_layout(as_result(snapshot(chosen)), (condition, x, y))


@implements(np.select, arrays=3)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    result, *choices = promoted(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = G.where(operand(condition), choice, result)
    return result


def _positions(indices: Any, extent: int, mode: str) -> Value:
    value = operand(indices)
    if value.dtype.kind == "b" or (not value.size and type(indices) in (list, tuple)):
        value = G.cast(value, np.intp)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', got {mode!r}.")
    if mode == "raise":
        return value
    value = G.cast(value, np.intp)
    return G.mod(value, extent) if mode == "wrap" else G.clip(value, 0, extent - 1)


@implements(np.take, arrays=2)
def take(a: Value, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    x, d = along(a, axis)
    return G.take(x, _positions(indices, x.shape[d], mode), d)


def _grid(shape: tuple[int, ...], indices: Value, axis: int) -> list[Value]:
    if indices.ndim != len(shape):
        raise ValueError(f"indices of shape {indices.shape} need the rank of the shape {shape}.")
    return [indices if d == axis else i for d, i in enumerate(np.indices(shape, sparse=True))]


@implements(np.take_along_axis)
def take_along_axis(arr: Value, indices: Value, axis: int | None = -1) -> Any:
    x, d = along(arr, axis)
    return G.gather(x, _grid(x.shape, indices, d))


@implements(np.choose, arrays=2)
def choose(a: Any, choices: Any, *, mode: str = "raise") -> Any:
    values = promoted(*choices)
    index = _positions(a, len(values), mode)
    shape = np.broadcast_shapes(index.shape, *(x.shape for x in values))
    stacked = G.stack([G.broadcast_to(x, shape) for x in values])
    return G.gather(stacked, [index, *np.indices(shape, sparse=True)])


@implements(np.argsort)
def argsort(a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    x, d = along(a, axis)
    return G.argsort(primal(x), d)


def ordered(x: Value, axis: int) -> Value:
    return G.gather(x, _grid(x.shape, G.argsort(primal(x), axis), axis))


@implements(np.sort)
def sort(a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return ordered(*along(a, axis))


@implements(np.partition)
def partition(a: Value, kth: Any, axis: int | None = -1) -> Any:
    """Sorts the array, since a sorted array is partitioned at every position."""
    x, d = along(a, axis)
    np.partition(np.zeros(x.shape[d], bool), kth)  # NumPy checks `kth`
    return ordered(x, d)


@implements(np.bincount, arrays=2)
def bincount(x: Value, weights: Any = None, minlength: int = 0) -> Any:
    if x.ndim != 1 or x.dtype.kind not in "iu" or to_numpy(G.max(G.less(x, 0))):
        raise ValueError("bincount takes a vector of integers from 0 up.")
    length = int(to_numpy(G.maximum(G.add(G.max(G.cast(x, np.intp)), 1), minlength)))
    terms = np.ones((), np.intp) if weights is None else operand(weights, np.float64)
    return G.scatter(np.zeros(length, terms.dtype), [x], terms, 0, "add")


def _target(a: Any) -> Any:
    if not isinstance(a, BaseArray):
        raise UnsupportedError
    return a


@implements(np.copyto, arrays=2)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: ArrayLike = True) -> None:
    target = _target(dst)
    if not np.can_cast(kind := promoted(src, target)[0].dtype, target.dtype, casting):
        raise TypeError(f"cannot cast from {kind} to {target.dtype} by the rule {casting!r}.")
    target[...] = src if where is True else lnp.where(where, src, target)


@implements(np.put, arrays=3)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    _target(a).flat[new_array(_positions(ind, a.size, mode))] = v


@implements(np.putmask, arrays=3)
def putmask(a: Any, mask: Any, values: Any) -> None:
    new = lnp.resize(values, _target(a).shape)
    a[...] = lnp.where(as_array(mask).reshape(a.shape), as_array(new).astype(a.dtype), a)


@implements(np.put_along_axis, arrays=3)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    if axis is None:
        _target(arr).flat[indices] = values
        return
    grid = _grid(arr.shape, operand(indices), range(arr.ndim)[axis])
    _target(arr)[tuple(map(new_array, grid))] = values


@implements(np.fill_diagonal, arrays=2)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    marks = np.zeros(_target(a).shape, bool)
    np.fill_diagonal(marks, True, wrap)
    a[new_array(marks)] = val if np.isscalar(val) else lnp.resize(val, int(marks.sum()))
