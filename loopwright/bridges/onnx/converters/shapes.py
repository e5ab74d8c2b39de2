"""Converters for operators that create, reshape, slice, join and pad tensors."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, require
from loopwright.bridges.onnx.converters.operands import Ints, graph_type, ints, number, static_value
from loopwright.bridges.onnx.converters.registry import converts
from loopwright.graph.ir.node import broadcast_shapes, is_float, valid_shape
from loopwright.ops.definitions.arguments import one_axis, some_axes

converts("Shape")(lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64))
converts("Size")(lambda x: np.array(x.size, np.int64))
converts("Squeeze")(lambda x, axes=None: G.squeeze(x, None if axes is None else ints(axes)))
converts("Unsqueeze")(lambda x, axes: G.expand_dims(x, ints(axes)))
converts("Transpose")(lambda x, perm=None: G.transpose(x, perm))
converts("Concat", since=4)(lambda *parts, axis: G.concatenate(parts, axis))


@converts("Constant")
def constant(
    *,
    value: Tensor = None,
    sparse_value: Tensor = None,
    value_int: int | None = None,
    value_ints: Ints = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Tensor:
    given = [x for x in (value, sparse_value) if x is not None]
    given += [np.array(x, np.int64) for x in (value_int, value_ints) if x is not None]
    given += [np.array(x, np.float32) for x in (value_float, value_floats) if x is not None]
    require(len(given) == 1, f"it must have one value, and has {len(given)}.")
    return given[0]


@converts("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor = None) -> Tensor:
    return G.full(ints(shape), 0.0 if value is None else G.reshape(value, ()))


@converts("EyeLike")
def eye_like(x: Tensor, *, k: int, dtype: int | None = None) -> Tensor:
    rows, columns = x.shape
    return np.eye(rows, columns, k, graph_type(dtype or x.dtype))


@converts("Range")
def arange(
    start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: Literal[1, 11] = 1
) -> Tensor:
    first, last, step = number(start), number(limit), number(delta)
    require(step, "its step is zero.")
    if not is_float(start.dtype):
        (count,) = valid_shape(max(-((first - last) // step), 0))
        return G.cast(first + np.arange(count) * step, start.dtype)
    real: Any = np.float64 if start.dtype.itemsize == 8 or stash_type == 11 else np.float32
    (count,) = valid_shape(max(math.ceil((real(last) - real(first)) / real(step)), 0))
    return G.cast(real(first) + np.arange(count, dtype=real) * real(step), start.dtype)


@converts("Reshape", since=5)
def reshape(x: Tensor, shape: Tensor, *, allowzero: bool = False) -> Tensor:
    return G.reshape(x, [n if n or allowzero else x.shape[d] for d, n in enumerate(ints(shape))])


@converts("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    require(abs(axis) <= x.ndim, f"axis {axis} is out of range for {x.ndim} dimensions.")
    return G.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return G.broadcast_to(x, broadcast_shapes(x.shape, valid_shape(ints(shape))))


@converts("Tile", since=6)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    require(repeats.size == x.ndim, f"it needs {x.ndim} repeats, got {repeats.size}.")
    return G.tile(x, ints(repeats))


@converts("Split", since=2)
def split(
    x: Tensor, split: Tensor = None, *, axis: int, outputs: int, num_outputs: int | None = None
) -> Tensor:
    extent = x.shape[one_axis(axis, x.ndim)]
    if not (sizes := ints(split)):
        count = outputs if num_outputs is None else num_outputs
        require(count == outputs, f"num_outputs is {count}, but it has {outputs} outputs.")
        require(num_outputs or extent % count == 0, f"{extent} is not a multiple of {count}.")
        each = -(-extent // count)
        sizes = [max(min(each, extent - n * each), 0) for n in range(count)]
    require(len(sizes) == outputs, f"it has {len(sizes)} sizes for {outputs} outputs.")
    return tuple(G.split(x, sizes, axis))


@converts("Slice")
def strided_slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor = None, steps: Tensor = None
) -> Tensor:
    key, firsts = [slice(None)] * x.ndim, ints(starts)
    chosen = some_axes(ints(axes) or range(len(firsts)), x.ndim)
    strides = ints(steps) or [1] * len(firsts)
    for d, start, end, step in zip(chosen, firsts, ints(ends), strides, strict=True):
        # With a negative step, a start before element 0 means element 0. Python would take nothing.
        key[d] = slice(max(start, -x.shape[d]), end, step)
    return G.strided_slice(x, tuple(key))


@converts("Pad", since=2)
def pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor = None,
    axes: Tensor = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Tensor:
    chosen, amounts = some_axes(None if axes is None else ints(axes), x.ndim), ints(pads)
    require(len(amounts) == 2 * len(chosen), f"it needs {2 * len(chosen)} pads, got {amounts}.")
    given = {d: (amounts[n], amounts[n + len(chosen)]) for n, d in enumerate(chosen)}
    widths = [given.get(d, (0, 0)) for d in range(x.ndim)]
    if mode != "constant":  # the border repeats what is left after cropping
        cropped = G.pad(x, [(min(a, 0), min(b, 0)) for a, b in widths])
        return G.pad(cropped, [(max(a, 0), max(b, 0)) for a, b in widths], mode)
    if isinstance(value, G.Node):
        is_inside = G.pad(G.full(x.shape, True), widths)
        return G.where(is_inside, G.pad(x, widths), G.reshape(value, ()))
    is_given = value is not None and static_value(value).size
    return G.pad(x, widths, value=static_value(value).reshape(()) if is_given else 0)


@converts("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    depth: Any = (b, b, c // b**2) if mode == "DCR" else (c // b**2, b, b)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    blocks = G.transpose(G.reshape(x, (n, *depth, h, w)), order)
    return G.reshape(blocks, (n, c // b**2, h * b, w * b))


@converts("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = G.transpose(G.reshape(x, (n, c, h // b, b, w // b, b)), order)
    return G.reshape(blocks, (n, c * b * b, h // b, w // b))
