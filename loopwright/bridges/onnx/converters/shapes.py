"""Converters for operators that create, reshape, slice, join and pad tensors."""

from __future__ import annotations

import itertools
import math
from typing import Any, Literal

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, require, require_shape
from loopwright.bridges.onnx.converters.operands import (
    Ints,
    extent,
    extents,
    graph_type,
    ints,
    static_value,
)
from loopwright.bridges.onnx.converters.registry import Assume, converts
from loopwright.graph.ir.node import broadcast_shapes, is_float, valid_shape
from loopwright.graph.ops.sizes import of_sizes, positions
from loopwright.graph.ops.views import Span, sliced
from loopwright.graph.passes.size_arithmetic import entries
from loopwright.ir.sizes import Size, at_least_zero, equal, estimate, maximum, minimum
from loopwright.ops.definitions.arguments import one_axis, some_axes

_LARGEST_INT32 = 2**31 - 1

converts("Shape")(lambda x, start=0, end=None: of_sizes(x.shape[start:end]))
converts("Size")(lambda x: of_sizes(x.size))
converts("Unsqueeze")(lambda x, axes: G.expand_dims(x, ints(axes)))
converts("Transpose")(lambda x, perm=None: G.transpose(x, perm))
converts("Concat", since=4)(lambda *parts, axis: G.concatenate(parts, axis))


@converts("Squeeze")
def squeeze(x: Tensor, axes: Tensor = None, *, assume: Assume) -> Tensor:
    if axes is not None:
        return G.squeeze(x, ints(axes))
    for size in (n for n in x.shape if type(n) is Size):
        assume(at_least_zero(maximum(size - 2, -size)))  # if it were 1, the rank would differ
    return G.squeeze(x)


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
    return G.full(extents(shape), 0.0 if value is None else G.reshape(value, ()))


@converts("EyeLike")
def eye_like(x: Tensor, *, k: int, dtype: int | None = None) -> Tensor:
    rows, columns = x.shape
    i, j = positions((rows, columns))
    return G.cast(G.equal(G.subtract(j, i), k), graph_type(dtype or x.dtype))


@converts("Range")
def arange(
    start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: Literal[1, 11] = 1
) -> Tensor:
    require_shape(
        (start.size, limit.size, delta.size), (1, 1, 1), "its operands must be single numbers."
    )
    require(isinstance(delta, G.Node) or delta.item(), "its step is zero.")
    wide = "float64" if start.dtype.itemsize == 8 or stash_type == 11 else "float32"
    dtype = wide if is_float(start.dtype) else "int64"
    first, last, step = (G.cast(G.reshape(x, ()), dtype) for x in (start, limit, delta))
    if is_float(start.dtype):
        # ONNX Runtime and NumPy divide in float64, so 0.3 is a little over 3 steps of 0.1.
        span = G.cast(G.subtract(last, first), "float64" if start.dtype.itemsize > 2 else wide)
        count = G.cast(G.ceil(G.divide(span, step)), "int64")
    else:
        count = G.negative(G.floor_divide(G.subtract(first, last), step))
    places = G.cast(G.arange(extent(G.maximum(count, 0), "range")), dtype)
    return G.cast(G.add(first, G.multiply(places, step)), start.dtype)


@converts("Reshape", since=5)
def reshape(x: Tensor, shape: Tensor, *, assume: Assume, allowzero: bool = False) -> Tensor:
    """Reshapes `x`. In `shape`, -1 is whatever is left, and 0 the extent that `x` has there."""
    if isinstance(shape, G.Node) and type(shape.size) is int and None in entries(shape).tolist():
        return G.reshape(x, extents(_completed(x, shape, allowzero)))
    wanted = extents(shape)
    for d, n in enumerate(() if allowzero else wanted):
        if type(n) is Size and d < x.ndim and n != x.shape[d]:
            assume(at_least_zero(maximum(n - 1, -x.shape[d])))  # a 0 would not stay one
    return G.reshape(
        x, [x.shape[d] if n == 0 and not allowzero else n for d, n in enumerate(wanted)]
    )


def _completed(x: Tensor, shape: Tensor, allowzero: bool) -> Tensor:
    """Replaces 0 and -1 in a shape that comes from data. Entries that are known stay known."""
    items = [shape[d] for d in range(shape.size)]
    for d, n in enumerate(() if allowzero else items[: x.ndim]):
        items[d] = G.where(G.equal(n, 0), x.shape[d], n)
    left = G.floor_divide(x.size, G.negative(G.prod(G.stack(items))))
    return G.stack([G.where(G.equal(n, -1), left, n) for n in items])


@converts("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    require(abs(axis) <= x.ndim, f"axis {axis} is out of range for {x.ndim} dimensions.")
    return G.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts("Expand")
def expand(x: Tensor, shape: Tensor, *, assume: Assume) -> Tensor:
    wanted, known = extents(shape), entries(shape).ravel().tolist()
    for d in range(-min(x.ndim, len(wanted)), 0):
        if known[d] is None and x.shape[d] != 1:  # data may as well say 1 as repeat the extent
            assume(equal((wanted[d] - 1) * (wanted[d] - x.shape[d]), 0))
            wanted[d] = 1
    return G.broadcast_to(x, broadcast_shapes(x.shape, valid_shape(wanted)))


@converts("Tile", since=6)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    require_shape((repeats.size,), (x.ndim,), f"it needs {x.ndim} repeats, got {repeats.size}.")
    return G.tile(x, extents(repeats))  # type: ignore[arg-type]


@converts("Split", since=2)
def split(
    x: Tensor,
    split: Tensor = None,
    *,
    axis: int,
    outputs: int,
    assume: Assume,
    num_outputs: int | None = None,
) -> Tensor:
    extent = x.shape[one_axis(axis, x.ndim)]
    if not (sizes := extents(split)):
        count = outputs if num_outputs is None else num_outputs
        require(count == outputs, f"num_outputs is {count}, but it has {outputs} outputs.")
        if num_outputs:
            each = (extent + count - 1) // count
            ends = [minimum(n * each, extent) for n in range(count)] + [extent]
            sizes = [end - start for start, end in itertools.pairwise(ends)]
        else:
            require(
                equal(extent % count, 0) is not False, f"{extent} is not a multiple of {count}."
            )
            assume(equal(extent % count, 0))
            sizes = [*[extent // count] * (count - 1), extent - extent // count * (count - 1)]
    require(len(sizes) == outputs, f"it has {len(sizes)} sizes for {outputs} outputs.")
    return tuple(G.split(x, sizes, axis))


@converts("Slice")
def strided_slice(
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor = None,
    steps: Tensor = None,
    *,
    assume: Assume,
) -> Tensor:
    def from_start(position: Any, size: Any, least: int) -> Any:
        """Counts a negative position from the end. One made of sizes is taken to keep its sign."""
        if type(position) is int and position >= _LARGEST_INT32 and type(size) is Size:
            assume(position >= 2**62 or size <= position)  # it is an exporter's "to the end"
            return size
        if type(position) is int or not any(symbol.serial for symbol in position.symbols):
            is_negative = estimate(position) < 0
            assume(position < 0 if is_negative else position >= 0)
            return maximum(position + size, least) if is_negative else position
        return maximum(position + size * minimum(maximum(-position, 0), 1), least)

    firsts, lasts = (extents(own, "position", is_signed=True) for own in (starts, ends))
    chosen = some_axes(ints(axes) or range(len(firsts)), x.ndim)
    strides, spans = ints(steps) or [1] * len(firsts), [Span(0, n) for n in x.shape]
    for d, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        require(step, "the step of a slice cannot be 0.")
        size = x.shape[d]
        start, end = from_start(start, size, 0), from_start(end, size, -1 if step < 0 else 0)
        low, high = (start, end) if step > 0 else (end + 1, start + 1)
        spans[d] = Span.between(low, minimum(high, size), step, size)
    return sliced(x, spans)


@converts("Pad", since=2)
def pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor = None,
    axes: Tensor = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Tensor:
    chosen, amounts = (
        some_axes(None if axes is None else ints(axes), x.ndim),
        extents(pads, "pad", is_signed=True),
    )
    require(len(amounts) == 2 * len(chosen), f"it needs {2 * len(chosen)} pads, got {amounts}.")
    given = {d: (amounts[n], amounts[n + len(chosen)]) for n, d in enumerate(chosen)}
    widths = [given.get(d, (0, 0)) for d in range(x.ndim)]
    if mode != "constant":  # the border repeats what is left after cropping
        cropped = G.pad(x, [(minimum(a, 0), minimum(b, 0)) for a, b in widths])
        return G.pad(cropped, [(maximum(a, 0), maximum(b, 0)) for a, b in widths], mode)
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
