"""Primitives that move elements by a test or by indices: pad, concatenate, gather and scatter."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopwright import ops, te
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import (
    Array,
    Kind,
    Operand,
    Primitive,
    Shape,
    Type,
    Value,
    as_value,
    bind,
    broadcast_shapes,
    is_symbolic,
)
from loopwright.graph.ops.pointwise import cast, unified
from loopwright.graph.ops.sizes import positions
from loopwright.graph.ops.views import Span, broadcast_to, sliced
from loopwright.ir import Expr
from loopwright.ir.broadcasting import surely
from loopwright.ir.sizes import maximum, mismatch_error
from loopwright.ops.definitions.arguments import one_axis
from loopwright.ops.tensors import indexing
from loopwright.ops.tensors.lazy import store

Widths = tuple[tuple[Any, Any], ...]

_COMBINERS: dict[str, tuple[np.ufunc, Callable[[Expr, Expr], Expr]]] = {
    "add": (np.add, operator.add),
    "multiply": (np.multiply, operator.mul),
    "maximum": (np.maximum, te.max),
    "minimum": (np.minimum, te.min),
}


def pad(x: Value, widths: Sequence[tuple[Any, Any]], value: Any = 0) -> Value:
    """Adds a border of the number `value`. A negative width crops."""
    shape = [n + a + b for n, (a, b) in zip(x.shape, widths, strict=True)]
    added = tuple((maximum(a, 0), maximum(b, 0)) for a, b in widths)
    if any(pair != (0, 0) for pair in added):
        x = bind(PAD, x, widths=added, value=np.asarray(cast(value, x.dtype)).item())
    lengths = (max(n, 0) if type(n) is int else n for n in shape)
    return sliced(x, [Span(maximum(-a, 0), n) for (a, _), n in zip(widths, lengths, strict=True)])


def shifted(x: Value, axis: int, by: int, fill: int) -> Value:
    """Moves each element `by` places along `axis`, and fills the places that this leaves empty."""
    return pad(x, [(by, -by) if d == axis else (0, 0) for d in range(x.ndim)], fill)


def _infer_pad(x: Value, widths: Widths, value: float) -> Type:
    if len(widths) != x.ndim or any(surely(n < 0) for pair in widths for n in pair):
        raise LoopwrightError(f"cannot pad the shape {x.shape} by {widths}.")
    return Type(tuple(n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)), x.dtype)


def _evaluate_pad(x: Array, widths: Widths, value: float) -> Array:
    padded = np.full(_infer_pad(x, widths, value).shape, value, x.dtype)
    padded[tuple(slice(a, a + n) for (a, _), n in zip(widths, x.shape, strict=True))] = x
    return padded


def concatenate(values: Sequence[Operand], axis: int = 0) -> Value:
    """Joins values along an axis. Their other extents must match."""
    if not isinstance(values, list | tuple) or not values:
        raise LoopwrightError(f"concatenate takes a list of one value or more, got {values!r}.")
    parts = unified(values)
    along = one_axis(axis, parts[0].ndim)
    return parts[0] if len(parts) == 1 else bind(CONCATENATE, *parts, axis=along)


def _infer_concatenate(*parts: Value, axis: int) -> Type:
    if len({(x.shape[:axis], x.shape[axis + 1 :], x.ndim, x.dtype) for x in parts}) > 1:
        shapes = ", ".join(str(x.shape) for x in parts)
        rests = [x.shape[:axis] + x.shape[axis + 1 :] for x in parts]
        pairs = (pair for rest in rests for pair in zip(rests[0], rest, strict=False))
        raise mismatch_error(f"the shapes {shapes} may differ only along axis {axis}.", pairs)
    shape, total = parts[0].shape, sum(x.shape[axis] for x in parts)
    return Type((*shape[:axis], total, *shape[axis + 1 :]), parts[0].dtype)


def gather(x: Operand, indices: Sequence[Operand], axis: int = 0) -> Value:
    """`x[:, ..., i, j, ...]`, for arrays of indices into the axes from `axis` on.

    The indices broadcast together, and their shape takes the place of those axes. A negative one
    counts from the end, and one that is out of range fails the run.
    """
    value = as_value(x)
    return bind(GATHER, value, *_indices(indices), axis=one_axis(axis, value.ndim))


def scatter(
    x: Operand,
    indices: Sequence[Operand],
    updates: Operand,
    axis: int = 0,
    combine: str | None = None,
) -> Value:
    """A copy of `x` with `updates` where `gather(x, indices, axis)` would read.

    Where indices repeat, the last update stays, unless `combine` is "add", "multiply", "maximum" or
    "minimum".
    """
    if combine is not None and combine not in _COMBINERS:
        raise LoopwrightError(f"combine must be one of {', '.join(_COMBINERS)}, got {combine!r}.")
    value, places = as_value(x), _indices(indices)
    start = one_axis(axis, value.ndim)
    new = broadcast_to(cast(updates, value.dtype), _infer_gather(value, *places, axis=start).shape)
    return bind(SCATTER, value, new, *places, axis=start, combine=combine)


def along_axis(indices: Operand, axis: int) -> list[Value]:
    """Returns indices for `gather` or `scatter` that act as in `numpy.take_along_axis`."""
    value = as_value(indices)
    grid: list[Value] = positions(value.shape)
    grid[one_axis(axis, value.ndim)] = value
    return grid


def as_slice(indices: Array, extent: int) -> slice | None:
    """Returns an equivalent slice, if the indices are in range and evenly spaced."""
    if (
        not indices.size
        or type(extent) is not int
        or indices.min() < -extent
        or indices.max() >= extent
    ):
        return None
    places = indices.ravel().astype(np.int64) % extent
    step = int(places[1] - places[0]) if len(places) > 1 else 1
    if not step or (np.diff(places) != step).any():
        return None
    stop = int(places[-1]) + step
    return slice(int(places[0]), stop if stop >= 0 else None, step)


def _indices(given: Sequence[Any]) -> list[Value]:
    if not isinstance(given, list | tuple) or not given:
        raise LoopwrightError(f"expected a list with the indices of each axis, got {given!r}.")
    return list(map(as_value, given))


def _infer_gather(x: Value, *indices: Value, axis: int) -> Type:
    if axis + len(indices) > x.ndim:
        raise LoopwrightError(f"{len(indices)} indices from axis {axis} overrun {x.shape}.")
    if wrong := [i.dtype.name for i in indices if i.dtype.kind not in "iu"]:
        raise LoopwrightError(f"indices must be integers, got {wrong[0]}.")
    places = broadcast_shapes(*(i.shape for i in indices))
    if 0 not in places and not is_symbolic(places) and 0 in x.shape[axis : axis + len(indices)]:
        raise LoopwrightError(f"an index is out of range: the shape {x.shape} is empty there.")
    return Type((*x.shape[:axis], *places, *x.shape[axis + len(indices) :]), x.dtype)


def _infer_scatter(x: Value, new: Value, *indices: Value, axis: int, combine: str | None) -> Type:
    if (new.shape, new.dtype) != (wanted := _infer_gather(x, *indices, axis=axis)):
        pairs = zip(new.shape, wanted.shape, strict=False)
        raise mismatch_error(f"the updates of this scatter must be {wanted}.", pairs)
    return Type(x.shape, x.dtype)


def _key(shape: Shape, indices: Sequence[Array], axis: int) -> tuple[Any, ...]:
    for index, extent in zip(indices, shape[axis:], strict=False):
        if index.size and not -extent <= int(index.min()) <= int(index.max()) < extent:
            worst = int(index.max()) if int(index.max()) >= extent else int(index.min())
            raise LoopwrightError(f"index {worst} is out of range for an extent of {extent}.")
    return (*[slice(None)] * axis, *indices)


def _evaluate_scatter(
    x: Array, updates: Array, *indices: Array, axis: int, combine: str | None
) -> Array:
    result, key = x.copy(), _key(x.shape, indices, axis)
    if combine is None:
        result[key] = updates
    else:
        _COMBINERS[combine][0].at(result, key, updates)
    return result


def _define_scatter(
    x: te.Tensor, updates: te.Tensor, *indices: te.Tensor, axis: int, combine: str | None
) -> te.Tensor:
    shape, place = indexing.gathered(x, indices, axis)
    combiner = _COMBINERS[combine][1] if combine else None
    return te.scatter(x, shape, lambda *index: (place(index), updates(*index)), combiner)


PAD = Primitive(
    "pad",
    Kind.INJECTIVE,
    _infer_pad,
    _evaluate_pad,
    lambda x, widths, value: ops.pad(x, widths, value=te.const(value, x.type)),
    takes_sizes=True,
)
CONCATENATE = Primitive(
    "concatenate",
    Kind.INJECTIVE,
    _infer_concatenate,
    lambda *parts, axis: np.concatenate(parts, axis),
    lambda *parts, axis: ops.concatenate(parts, axis),
)
GATHER = Primitive(
    "gather",
    Kind.INJECTIVE,
    _infer_gather,
    lambda x, *indices, axis: x[_key(x.shape, indices, axis)],
    lambda x, *indices, axis: store(indexing.gather(x, indices, axis), "gather"),
)
SCATTER = Primitive("scatter", Kind.OPAQUE, _infer_scatter, _evaluate_scatter, _define_scatter)
