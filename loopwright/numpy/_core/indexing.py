"""Implements `x[key]` and `x[key] = value`, for basic and advanced indices."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Shape, Traced, Value
from loopwright.graph.ir.tracers import primal
from loopwright.numpy._core import arrays
from loopwright.numpy._core.access import assign, is_patched, peek, value_of, viewed, writable
from loopwright.numpy._core.arrays import BaseArray, Role, as_result, new_array, role_of
from loopwright.numpy._core.layouts import layout_from_numpy
from loopwright.numpy._core.operands import UnsupportedError, operand, static
from loopwright.numpy._core.pairs import Pair
from loopwright.numpy._core.parts import parts_of
from loopwright.numpy._core.placement import all_true, compute_pending, is_traced
from loopwright.numpy._core.pytrees import map_nested
from loopwright.numpy._core.tracing import to_numpy
from loopwright.numpy._core.views import Sliced, Taken, Transposed, View, apply_views, shape_through

_ALL = slice(None)
_SCALARS = frozenset((*arrays.NUMBERS, *np.sctypeDict.values()))


def get_item(x: Any, key: Any) -> Any:
    items = key if type(key) is tuple else (key,)
    value = None if is_patched(x) and all(map(_is_basic, items)) else peek(x)
    if type(value) is np.ndarray and len(items) == value.ndim and _are_ints(items):
        return value[key]
    if all(map(_is_basic, items)):
        if ... in items:
            return viewed(x, Sliced(items))
        view = Sliced((*items, ...))
        is_element = len(items) == len(x.shape) and all(map(_is_integer, items))
        if not is_element:
            return viewed(x, view)
        return as_result(peek(viewed(x, view)) if value is None else apply_views((view,), value))
    if type(value) is np.ndarray and not is_traced(items):
        result = value[plain := map_nested(_plain, key)]
        if type(result) is not np.ndarray:
            return result
        items = plain if type(plain) is tuple else (plain,)
        if all(map(_is_basic, items)):
            return get_item(x, items)
        return new_array(result)
    if compute_pending((x, items)):  # the result's shape, or an error, depends on the indices
        return get_item(x, key)
    views, is_view = views_for(items, x.shape)
    if not is_view:
        result = as_result(arrays.snapshot(apply_views(views, value_of(x))))
        return layout_from_numpy(operator.getitem, result, ((x, items), {}), len(items) > 1)
    for step in views:
        x = viewed(x, step)
    return x if x.shape or any(item is ... for item in items) else as_result(value_of(x))


def set_item(x: Any, key: Any, new: Any) -> None:
    if x._role is not Role.ARRAY:
        raise TypeError(f"a scalar of {x.dtype} does not support item assignment")
    items = key if type(key) is tuple else (key,)
    if type(new) in _SCALARS and _are_ints(items) and (target := writable(x)) is not None:
        target[key] = new
        return
    if not (is_traced(new) or is_traced(key)) and (target := writable(x)) is not None:
        target[map_nested(_plain, key)] = peek(new)
        return
    if compute_pending((x, key, new)):
        set_item(x, key, new)
        return
    if x.dtype.kind == "c":
        for part, own in zip(parts := parts_of(x), parts_of(new), strict=True):
            set_item(part, key, own)
        assign(x, Pair(*map(peek, parts)))
        return
    try:
        value = operand(new, x.dtype)
    except UnsupportedError:
        raise LoopwrightError(
            f"cannot trace this write to an array of {x.dtype}: only numbers and bools can be "
            "traced, and a complex value needs a complex array."
        ) from None
    if role_of(new) is Role.SCALAR and all(map(_is_basic, items)):
        _check_range(operand(new), x.dtype)
    if len(items) == 1 and (mask := mask_of(items[0], x.shape)) is not None:
        rest = x.shape[mask.ndim :]
        if value.size == 1 or value.ndim <= len(rest):
            mask, value = G.reshape(mask, mask.shape + (1,) * len(rest)), _fitted(value, (1, *rest))
            value = G.reshape(value, value.shape[1:]) if value.ndim > len(rest) else value
            assign(x, G.where(mask, value, value_of(x)))
            return
    views, _ = views_for(items, x.shape)
    assign(x, _fitted(value, shape_through(views, x.shape)), views)


def _check_range(scalar: Value, dtype: np.dtype[Any]) -> None:
    """Raises NumPy's error if a scalar does not fit a signed `dtype`. Arrays are not checked."""
    if dtype.kind != "i" or np.can_cast(scalar.dtype, dtype):
        return
    whole, bound = G.trunc(G.cast(primal(scalar), np.float64)), float(np.iinfo(dtype).max + 1)
    if not all_true(G.bitwise_and(whole >= -bound, whole < bound)):
        np.empty(1, dtype)[0] = to_numpy(primal(scalar))[()]


def mask_of(item: Any, shape: Shape) -> Value | None:
    """Returns the value of `item` if it is a boolean mask over the leading axes, or else None."""
    is_mask = isinstance(item, BaseArray | np.ndarray) and item.dtype.kind == "b"
    return operand(item) if is_mask and item.shape == shape[: len(item.shape)] else None


def _fitted(value: Value, shape: Shape) -> Value:
    """Drops the extra leading axes of extent 1, and checks that `value` broadcasts to `shape`."""
    extra = max(value.ndim - len(shape), 0)
    pairs = zip(value.shape[::-1], shape[::-1], strict=False)
    if any(n != 1 for n in value.shape[:extra]) or any(n not in (1, m) for n, m in pairs):
        raise ValueError(f"cannot assign values of shape {value.shape} to the shape {shape}.")
    return G.reshape(value, value.shape[extra:])


def _are_ints(items: tuple[Any, ...]) -> bool:
    """Whether all items are Python integers. It is a fast path for loops over elements."""
    return {int}.issuperset(map(type, items))


def _is_basic(item: Any) -> bool:
    if (kind := type(item)) is slice:
        return all(n is None or _is_integer(n) for n in (item.start, item.stop, item.step))
    return kind is int or item is None or item is ... or _is_integer(item)


def _is_integer(item: Any) -> bool:
    return type(item) is int or issubclass(type(item), np.integer)


def _plain(item: Any) -> Any:
    if isinstance(item, BaseArray):
        return peek(item) if item._role is Role.ARRAY else peek(item)[()]
    return item


def views_for(given: tuple[Any, ...], shape: Shape) -> tuple[tuple[View, ...], bool]:
    """Converts an index to a chain of views, and says whether NumPy's result would be a view."""
    items = [_item(x) for x in given]
    spans = [_span(x) for x in items]
    if sum(spans) > len(shape):
        raise IndexError(f"{sum(spans)} indices are too many for the shape {shape}.")
    if (gaps := sum(x is ... for x in items)) > 1:
        raise IndexError("an index may have only one ellipsis.")
    is_view = all(
        not _is_array(item) or (role_of(x) is not Role.ARRAY and _is_position(item))
        for x, item in zip(given, items, strict=True)
    )
    views: list[View] = []
    key: list[Any] = []  # the basic index, which keeps the axes that arrays index
    indices: dict[int, Any] = {}  # by the axis that `key` leaves
    extents: dict[int, int] = {}
    slots, axis = [], 0
    for slot, (item, span) in enumerate(zip(items, spans, strict=True)):
        if item is ...:
            span = len(shape) - sum(spans)
            key += [_ALL] * span
        elif type(item) is slice:
            key.append(static(item, "a slice"))
        elif is_view and _is_array(item):
            views.append(Taken((G.reshape(item, 1),), axis))
            key.append(0)
        elif is_view or item is None:
            key.append(item)
        else:
            slots.append(slot)
            for index in _positions(item, shape[axis : axis + span]):
                indices[len(key)] = index
                if span == 1:
                    extents[len(key)] = shape[axis]
                key.append(_ALL if span else None)
        axis += span
    views.append(Sliced((*key, ...)))
    if indices:
        try:
            places = np.broadcast_shapes(*(index.shape for index in indices.values()))
        except ValueError:
            shapes = " and ".join(str(index.shape) for index in indices.values())
            raise IndexError(f"indices of the shapes {shapes} do not broadcast.") from None
        if 0 in places:  # nothing is picked, so no index is out of bounds
            indices = dict.fromkeys(indices, np.zeros(places, np.intp))
        else:
            for d, extent in extents.items():
                _check_bounds(indices[d], extent)
        if is_apart := slots[-1] - slots[0] >= len(slots):  # NumPy then puts their axes first
            rank = len(key) + (0 if gaps else len(shape) - axis)
            views.append(Transposed((*indices, *(d for d in range(rank) if d not in indices))))
        views.append(Taken(tuple(indices.values()), 0 if is_apart else min(indices)))
    return tuple(views), is_view


def _item(x: Any) -> Any:
    """Normalizes an index item to an int, a slice, None, `...`, or a value of integers or bools."""
    if x is None or x is ... or type(x) is slice:
        return x
    if not isinstance(x, BaseArray | np.ndarray | np.bool | bool) and hasattr(x, "__index__"):
        return operator.index(x)
    value = operand(x) if is_traced(x) else np.array(x)
    if type(x) in (list, tuple) and not value.size:
        return G.cast(value, np.intp)
    if value.dtype.kind not in "iub":
        raise IndexError(f"an index must be made of integers or bools, got {value.dtype}.")
    return value


def _is_array(item: Any) -> bool:
    return isinstance(item, Traced | np.ndarray)


def _is_position(item: Value) -> bool:
    return not item.shape and item.dtype.kind != "b"


def _span(item: Any) -> int:
    """Returns how many axes an index item consumes."""
    if item is None or item is ...:
        return 0
    return item.ndim if _is_array(item) and item.dtype.kind == "b" else 1


def _positions(item: Any, extents: Shape) -> list[Any]:
    """Returns an integer index array for each axis that `item` covers. A 0-d bool adds an axis."""
    index = np.asarray(item) if type(item) is int else item
    if index.dtype.kind == "b":
        if index.shape != extents:
            raise IndexError(f"a mask of shape {index.shape} cannot index the extents {extents}.")
        return list(np.nonzero(np.atleast_1d(to_numpy(index))))
    return [index]


def _check_bounds(index: Value, extent: int) -> None:
    if type(index) is np.ndarray and not -extent <= int(index.min()) <= int(index.max()) < extent:
        raise IndexError(f"an index is out of bounds for an axis of size {extent}.")
