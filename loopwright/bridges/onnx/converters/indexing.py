"""Converters for operators that read and write at indices, or under a mask."""

from __future__ import annotations

from typing import Literal

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, along, require, scatter, wide
from loopwright.bridges.onnx.converters.operands import extent
from loopwright.bridges.onnx.converters.registry import converts
from loopwright.graph.ir.node import is_float
from loopwright.graph.ops.moves import as_slice
from loopwright.graph.ops.sizes import positions
from loopwright.ir.sizes import Size
from loopwright.ops.definitions.arguments import one_axis

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]

_COMBINERS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@converts("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """Turns evenly spaced constant indices into a slice, whose derivative needs no scatter."""
    d = one_axis(axis, x.ndim)
    if isinstance(indices, np.ndarray) and (run := as_slice(indices, x.shape[d])):
        picked = G.slice_along(x, d, run.start, run.stop, run.step)
        return G.reshape(picked, (*x.shape[:d], *indices.shape, *x.shape[d + 1 :]))
    if isinstance(indices, np.ndarray) and indices.ndim == 0 and type(x.shape[d]) is Size:
        return G.strided_slice(x, (*[slice(None)] * d, int(indices)))
    return G.take(x, indices, d)


def _elements(x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    require(indices.ndim == x.ndim, f"indices of the shape {indices.shape} cannot index {x.shape}.")
    return G.along_axis(indices, axis)


def _coordinates(indices: Tensor) -> list[Tensor]:
    return [G.strided_slice(indices, (..., n)) for n in range(indices.shape[-1])]


@converts("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return G.gather(x, _elements(x, indices, axis))


@converts("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require(0 <= batch_dims < indices.ndim, f"batch_dims is {batch_dims} for {indices.shape}.")
    batch = positions(indices.shape[:-1])[:batch_dims]
    return G.gather(x, [*batch, *_coordinates(indices)])


@converts("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: Reduction = "none"
) -> Tensor:
    return _scatter(x, _elements(x, indices, axis), updates, reduction)


@converts("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    if not indices.shape[-1]:  # each update addresses the whole tensor
        whole = G.full(indices.shape[:-1], 0)
        return _scatter(G.expand_dims(x, 0), [whole], updates, reduction)[0, ...]
    return _scatter(x, _coordinates(indices), updates, reduction)


def _scatter(x: Tensor, indices: list[Tensor], updates: Tensor, reduction: str) -> Tensor:
    if reduction == "mean":
        require(x.dtype.kind != "b", "bools have no mean.")
        exact = wide(x) if is_float(x.dtype) else G.cast(x, np.dtype(f"{x.dtype.kind}8"))
        totals = G.scatter(exact, indices, updates, combine="add")
        counts = G.scatter(G.full(x.shape, 1, exact.dtype), indices, 1, combine="add")
        return G.cast((G.divide if is_float(x.dtype) else G.floor_divide)(totals, counts), x.dtype)
    return scatter(x, indices, updates, _COMBINERS[reduction])


@converts("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor = None,
    *,
    axis: int,
    mode: Literal["linear", "circular"],
) -> Tensor:
    d = one_axis(axis, cache.ndim)
    require(d, "its axis cannot be that of the batch.")
    grid: list[Tensor] = positions(update.shape[: d + 1])
    if starts is not None:
        grid[d] = G.add(grid[d], along(starts, 0, d + 1))
    if mode == "circular":
        grid[d] = G.mod(grid[d], cache.shape[d])
    return G.scatter(cache, grid, update)


@converts("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int, version: int) -> Tensor:
    count, places = (
        extent(G.cast(depth, "int64"), "depth"),
        G.expand_dims(G.cast(indices, "int64"), axis),
    )
    if version >= 11:
        places = G.where(G.less(places, 0), G.add(places, count), places)
    classes = along(G.arange(count), one_axis(axis, places.ndim), places.ndim)
    return G.where(G.equal(places, classes), values[1], values[0])


@converts("Trilu")
def trilu(x: Tensor, k: Tensor = None, *, upper: bool) -> Tensor:
    rows, columns = positions(x.shape[-2:])
    offsets = G.subtract(columns, rows)
    compare = G.greater_equal if upper else G.less_equal
    return G.where(compare(offsets, 0 if k is None else G.reshape(k, ())), x, G.cast(0, x.dtype))


@converts("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1], time_axis: Literal[0, 1]
) -> Tensor:
    require(batch_axis != time_axis, "batch_axis and time_axis must differ.")
    grid: list[Tensor] = positions(x.shape[:2])
    time, ends = grid[time_axis], along(G.cast(lengths, "int64"), batch_axis, 2)
    grid[time_axis] = G.where(G.less(time, ends), ends - 1 - time, time)
    return G.gather(x, grid)
