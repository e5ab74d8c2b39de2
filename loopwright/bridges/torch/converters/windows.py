"""Converters for convolution and pooling, forward and backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import require
from loopwright.bridges.common.windows import Windows
from loopwright.bridges.torch.converters.registry import OpCall, converts
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, Shape
from loopwright.ops.definitions.arguments import per_dimension
from loopwright.ops.definitions.precision import limit

Sizes = Sequence[int]


def _windows(
    image: Shape, counts: Shape, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Any = 1
) -> Windows:
    """Returns the windows for PyTorch's arguments, padded so that there are `counts` of them."""
    given = kernel, stride or kernel, padding, dilation
    taps, steps, before, gaps = (per_dimension(x, len(image), "sizes") for x in given)
    return Windows(image, taps, steps, [(n, n) for n in before], gaps).fitted(counts)


def _positions(windows: Windows) -> Any:
    """Returns each tap's index in the flattened image. A tap on the padding is past the end."""
    area = math.prod(windows.image)
    flat = np.arange(area, dtype=np.int32 if area < 2**31 else np.int64)
    return windows.extract(flat.reshape(windows.image), area)


@converts("convolution")
def _convolution(op: OpCall, x: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    stride, padding, dilation, is_transposed, output_padding, groups = geometry
    if is_transposed:
        return G.conv_transpose(x, weight, bias, stride, padding, output_padding, dilation, groups)
    return G.conv(x, weight, bias, stride, padding, dilation, groups)


@converts("convolution_backward")
def _convolution_backward(op: OpCall, gradient: Any, x: Any, weight: Any, *rest: Any) -> Any:
    """Returns the gradients of `x`, `weight` and the bias. Transposing swaps input and output."""
    _bias_shape, stride, padding, dilation, is_transposed, _output_padding, groups, wanted = rest
    image, features = (gradient, x) if is_transposed else (x, gradient)
    taps = weight.shape[2:]
    windows = _windows(image.shape[2:], features.shape[2:], taps, stride, padding, dilation)
    if is_transposed:
        padded = G.pad(gradient, [(0, 0), (0, 0), *windows.pads])
        d_x = G.conv(padded, weight, None, stride, 0, dilation, groups)
    else:
        d_x = _image_gradient(gradient, weight, windows, groups)
        if wanted[0] and max(windows.strides) == 1 and max(taps) > 1:
            # The gradient is padded with zeros, and 0 * inf would put NaN along the border.
            op.fall_back_if(G.invert(G.less(G.abs(weight), math.inf)), "a weight was not finite")

    def grouped(value: Any) -> Any:
        batch, channels, *spatial = value.shape
        shape = (batch, groups, channels // groups, *spatial)
        return value if groups == 1 else G.reshape(value, shape)

    g, at, tap = "g" * (groups > 1), "xyz"[: len(taps)], "uvw"[: len(taps)]
    subscripts = f"n{g}o{at},n{g}c{at}{tap}->{g}oc{tap}"
    d_weight = G.einsum(subscripts, grouped(features), windows.extract(grouped(image)))
    d_bias = G.sum(gradient, [0, *range(2, x.ndim)])
    return d_x, G.reshape(d_weight, weight.shape), d_bias


def _image_gradient(gradient: Any, weight: Any, windows: Windows, groups: int) -> Any:
    if max(windows.strides) > 1:
        return G.conv_transpose(
            gradient, weight, None, windows.strides, windows.pads, 0, windows.dilations, groups
        )
    # At stride 1 it is a convolution too, which needs no buffer for the terms of each tap.
    outputs, depth, *taps = weight.shape
    swapped = G.moveaxis(G.reshape(weight, (groups, outputs // groups, depth, *taps)), 1, 2)
    mirrored = G.flip(G.reshape(swapped, (groups * depth, -1, *taps)), windows.tap_axes)
    widths = [(n - 1 - a, n - 1 - b) for n, (a, b) in zip(windows.spans, windows.pads, strict=True)]
    padded = G.pad(gradient, [(0, 0), (0, 0), *widths])  # a width may be negative
    return G.conv(padded, mirrored, None, 1, 0, windows.dilations, groups)


def _uniform_windows(sizes: Shape, counts: Shape) -> Windows | None:
    """Returns the windows of an adaptive pool if they all have one size, and otherwise None."""
    if any(not count or size % count for size, count in zip(sizes, counts, strict=True)):
        return None
    taps = [size // count for size, count in zip(sizes, counts, strict=True)]
    return _windows(sizes, counts, taps, taps, [0])


def _max_windows(sizes: Shape, counts: Shape, geometry: Sequence[Any]) -> Windows:
    """Returns the windows of a max pool. An adaptive one has no `geometry`."""
    windows = _windows(sizes, counts, *geometry) if geometry else _uniform_windows(sizes, counts)
    if windows is None:
        raise LoopwrightError("its windows differ in size")
    return windows


def _max_pool(rank: int, op: OpCall, x: Any, *rest: Any) -> Any:
    """Returns the maximum of each window, and its first index in the flattened image.

    Among NaNs, PyTorch takes the last. Inverting the bits of their indices makes that the minimum.
    """
    *geometry, _ = rest  # the last is `ceil_mode` or the output size, which `op.shape` reflects
    windows = _max_windows(x.shape[-rank:], op.shape[-rank:], geometry)
    taps = windows.extract(x, limit(x.dtype, upper=False))
    peak = G.max(taps, windows.tap_axes)
    positions, is_peak = _positions(windows), G.equal(taps, G.expand_dims(peak, windows.tap_axes))
    peaks = G.where(is_peak, positions, math.prod(windows.image))
    first = G.min(G.where(G.isnan(taps), G.invert(positions), peaks), windows.tap_axes)
    return op.as_results(peak, G.maximum(first, G.invert(first)))


def _max_pool_backward(rank: int, op: OpCall, gradient: Any, x: Any, *rest: Any) -> Any:
    """Adds each window's gradient at its maximum's index, which is the last item of `rest`."""
    *geometry, chosen = rest
    windows = _max_windows(x.shape[-rank:], gradient.shape[-rank:], geometry[:4])
    positions = _positions(windows)
    is_chosen = G.equal(positions, G.expand_dims(G.cast(chosen, positions.dtype), windows.tap_axes))
    return windows.overlap_add(G.where(is_chosen, G.expand_dims(gradient, windows.tap_axes), 0))


def _divisors(windows: Windows, counts_padding: bool, override: int | None) -> Any:
    """Returns what to divide each window's sum by. Padding that `ceil_mode` adds never counts."""
    if override:
        return override
    counts = []
    for size, count, taps, stride, (padding, _) in zip(
        windows.image, windows.counts, windows.kernel, windows.strides, windows.pads, strict=True
    ):
        starts, margin = np.arange(count) * stride - padding, padding * counts_padding
        counts.append(np.minimum(starts + taps, size + margin) - np.maximum(starts, -margin))
    total = functools.reduce(np.multiply.outer, counts)
    return int(total.max()) if total.min() == total.max() else total


def _average_pool(rank: int, op: OpCall, x: Any, *geometry: Any) -> Any:
    taps, stride, padding, _, *counting = geometry
    windows = _windows(x.shape[-rank:], op.shape[-rank:], taps, stride, padding)
    totals = G.sum(windows.extract(op.promote(x)), windows.tap_axes)
    require(totals.dtype.kind == "f", "only floats are averaged")
    return op.as_results(G.divide(totals, op.promote(_divisors(windows, *counting))))


def _average_pool_backward(rank: int, op: OpCall, gradient: Any, x: Any, *geometry: Any) -> Any:
    taps, stride, padding, _, *counting = geometry
    windows = _windows(x.shape[-rank:], gradient.shape[-rank:], taps, stride, padding)
    shares = G.divide(op.promote(gradient), op.promote(_divisors(windows, *counting)))
    return op.as_results(windows.overlap_add(G.expand_dims(shares, windows.tap_axes)))


def _averaging_matrix(size: int, count: int) -> Array:
    """Returns the weight of each element (column) in each window (row) of an adaptive average."""
    window, element = np.ogrid[:count, :size]
    is_inside = (window * size // count <= element) & (element < -(-(window + 1) * size // count))
    shares: Array = is_inside / is_inside.sum(1, keepdims=True)
    return shares


def _banded(x: Any, axis: int, matrix: Array) -> Any:
    """Multiplies by `matrix` along a negative `axis`. It skips zeros, so NaNs do not spread."""
    is_used = matrix != 0
    columns = np.argsort(~is_used, axis=1, kind="stable")[:, : is_used.sum(1).max()]
    weights = np.take_along_axis(matrix, columns, 1).reshape(*columns.shape, *[1] * (-1 - axis))
    terms = G.multiply(G.take(x, columns, axis), G.cast(weights, x.dtype))
    return G.sum(G.where(weights != 0, terms, 0), axis)


def _adaptive_average_pool(rank: int, op: OpCall, x: Any, size: Any) -> Any:
    require(x.size and math.prod(op.shape), "a tensor is empty")
    if windows := _uniform_windows(x.shape[-rank:], op.shape[-rank:]):
        return G.mean(windows.extract(x), windows.tap_axes)
    x = op.promote(x)
    for axis in range(-rank, 0):
        x = _banded(x, axis, _averaging_matrix(x.shape[axis], op.shape[axis]))
    return op.as_results(x)


def _adaptive_average_pool_backward(rank: int, op: OpCall, gradient: Any, x: Any) -> Any:
    require(x.size and gradient.size, "a tensor is empty")
    gradient = op.promote(gradient)
    for axis in range(-rank, 0):
        size, count = x.shape[axis], gradient.shape[axis]
        if size % count:
            gradient = _banded(gradient, axis, _averaging_matrix(size, count).T)
        else:
            gradient = G.repeat(gradient / (size // count), size // count, axis)
    return op.as_results(gradient)


_POOLS: dict[str, Any] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d": _max_pool,
    "adaptive_max_pool{}d_backward": _max_pool_backward,
    "avg_pool{}d": _average_pool,
    "avg_pool{}d_backward": _average_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_average_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_average_pool_backward,
}
for _name, _pool in _POOLS.items():
    for _rank in (2, 3):
        converts(_name.format(_rank))(functools.partial(_pool, _rank))
