"""Converters for operators that create, copy, view and rearrange tensors."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from loopwright import graph as G
from loopwright.bridges.common.tensors import require
from loopwright.bridges.torch.converters.operands import axes_of, positions, to_dtype
from loopwright.bridges.torch.converters.registry import OpCall, converts
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import is_float, is_symbolic
from loopwright.graph.ops.sizes import positions as grid
from loopwright.graph.ops.views import Span, inverse, sliced, with_shape
from loopwright.ir.sizes import Dim, maximum, minimum

# Operators that are one call of a function. Where `op` has the result's shape and dtype, the
# arguments that give them are not needed.
_DIRECT: dict[str, Callable[..., Any]] = {
    "constant_pad_nd": lambda op, x, widths, value: G.pad(x, _widths(x, widths), value=value),
    "copy": lambda op, old, new, _: G.broadcast_to(to_dtype(new, op.dtype), op.shape),
    "expand": lambda op, x, *_, **__: G.broadcast_to(x, op.shape),
    "flip": lambda op, x, dims: G.flip(x, axes_of(x, dims)) if dims else x,
    "full full_like": lambda op, like, value, **_: G.full(op.shape, value, op.dtype),
    "permute": lambda op, x, dims: G.transpose(x, list(dims)),
    "repeat": lambda op, x, counts: G.tile(x, list(counts)),
    "scalar_tensor": lambda op, value, **_: G.cast(value, op.dtype),
    "squeeze squeeze.dim squeeze.dims unsqueeze": lambda op, x, *_: G.reshape(x, op.shape),
    "view _unsafe_view": lambda op, x, shape: G.reshape(x, op.shape),
    "view.dtype": lambda op, x, dtype: G.bitcast(x, op.dtype),
}
for _names, _function in _DIRECT.items():
    converts(_names)(_function)


@converts("empty.memory_format empty_permuted empty_strided new_empty_strided")
def _empty(op: OpCall, *_: Any, **__: Any) -> Any:
    return G.full(op.shape, 0, op.dtype)


@converts("arange.start_step")
def _arange(op: OpCall, start: Any, stop: Any, step: Any, **_: Any) -> Any:
    dtype = "float64" if is_float(op.dtype) else "int64"
    if any(isinstance(x, G.Node | G.Size) for x in (start, step, *op.shape)):
        if is_float(op.dtype) or float in (type(start), type(step)):
            dtype = "float64"
        start, step = G.cast(start, dtype), G.cast(step, dtype)
    return G.cast(start + positions(op.shape[0], dtype) * step, op.dtype)


@converts("alias clone lift_fresh_copy _to_copy prims::convert_element_type")
def _copy(op: OpCall, x: Any, *_: Any, **__: Any) -> Any:
    return to_dtype(x, op.dtype)


def _span(extent: Dim, start: Dim | None, length: Dim, step: int) -> Span:
    """Returns a slice's positions. Its `length` is PyTorch's, which guards have made simple."""
    if type(step) is not int:
        raise LoopwrightError("its step is symbolic")
    first: Any = 0 if start is None or length == 0 else start
    if step == 1 and first + length == 0:
        return Span(extent - length, length)
    is_negative = minimum(maximum(-first, 0), 1)
    return Span(maximum(first + extent * is_negative, 0), length, step)


def _along(x: Any, dim: int, span: Span) -> Any:
    return sliced(x, [span if d == dim % x.ndim else Span(0, n) for d, n in enumerate(x.shape)])


@converts("slice.Tensor")
def _slice(op: OpCall, x: Any, dim: int, start: Any, stop: Any, step: int) -> Any:
    if not is_symbolic((x.shape[dim], start, stop, step)):
        return G.slice_along(x, dim, start, stop, step)
    return _along(x, dim, _span(x.shape[dim], start, op.shape[dim], step))


@converts("split_with_sizes")
def _split(op: OpCall, x: Any, sizes: Sequence[Dim], dim: int) -> Any:
    starts = itertools.accumulate(sizes, initial=0)
    return [_along(x, dim, span) for span in map(Span, starts, sizes)]


@converts("select.int")
def _select(op: OpCall, x: Any, dim: int, index: int) -> Any:
    return G.strided_slice(x, (*[slice(None)] * (dim % x.ndim), index))


@converts("diagonal")
def _diagonal(op: OpCall, x: Any, offset: int, first: int, second: int) -> Any:
    pair, steps = axes_of(x, [first, second]), positions(op.shape[-1])
    moved = G.transpose(x, [*(d for d in range(x.ndim) if d not in pair), *pair])
    return G.gather(moved, [steps + maximum(-offset, 0), steps + maximum(offset, 0)], -2)


@converts("unfold")
def _unfold(op: OpCall, x: Any, dim: int, size: int, step: int) -> Any:
    return G.moveaxis(G.windows(G.moveaxis(x, dim, -1), [size], step), -2, dim % x.ndim)


@converts("as_strided")
def _as_strided(
    op: OpCall, x: Any, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> Any:
    """Converts to a reshape or a gather. It must stay inside `x`, as a graph has no more memory."""
    source, result = op.operands[0], op.results[0]
    reach = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    require(
        offset is None and source.is_dense and (reach < x.size) is True, "it depends on the storage"
    )
    memory = G.reshape(G.transpose(x, source.order), x.size)
    if result.is_dense:
        stored = G.reshape(with_shape(memory, (math.prod(shape),)), result.stored_shape)
        return G.transpose(stored, inverse(result.order))
    steps = map(G.multiply, grid(tuple(shape)), strides)
    return G.take(memory, functools.reduce(G.add, steps), 0)


@converts("cat")
def _concatenate(op: OpCall, parts: Sequence[Any], dim: int) -> Any:
    """Joins `parts` along `dim`, skipping empty ones, which PyTorch allows to have any rank."""
    filled = [G.cast(x, op.dtype) for x in parts if x.size != 0]
    return G.concatenate(filled, dim) if filled else G.full(op.shape, 0, op.dtype)


def _widths(x: Any, flat: Sequence[int]) -> list[tuple[int, int]]:
    """Returns a (before, after) pair for each axis. PyTorch's flat list starts at the last axis."""
    pairs = list(zip(flat[::2], flat[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


for _rank in (1, 2, 3):
    converts(f"reflection_pad{_rank}d")(lambda op, x, pads: G.pad(x, _widths(x, pads), "reflect"))
    converts(f"replication_pad{_rank}d")(lambda op, x, pads: G.pad(x, _widths(x, pads), "edge"))


@converts("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def _replicate_backward(op: OpCall, gradient: Any, x: Any, widths: Sequence[int]) -> Any:
    total = op.promote(gradient)
    for axis, (before, after) in enumerate(_widths(x, widths)):
        if (before, after) != (0, 0):
            sources = G.clip(G.subtract(G.arange(total.shape[axis]), before), 0, x.shape[axis] - 1)
            zeros = G.full((*x.shape[: axis + 1], *total.shape[axis + 1 :]), 0, total.dtype)
            total = G.scatter(zeros, [sources], total, axis, "add")
    return op.as_results(total)


@converts("slice_scatter")
def _slice_scatter(
    op: OpCall, x: Any, new: Any, dim: int, start: int | None, stop: int | None, step: int
) -> Any:
    extent, length = x.shape[dim], new.shape[dim]
    if length == 0:
        return x
    first = _span(extent, start, length, step).start
    if step > 1:
        return G.scatter(x, [G.add(positions(length) * step, first)], new, dim)
    end = first + length
    parts = _along(x, dim, Span(0, first)), new, _along(x, dim, Span(end, extent - end))
    return _concatenate(op, parts, dim)


@converts("select_scatter")
def _select_scatter(op: OpCall, x: Any, new: Any, dim: int, index: int) -> Any:
    return _slice_scatter(op, x, G.expand_dims(new, dim), dim, index, None, 1)
