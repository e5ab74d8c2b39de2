"""Convolution and pooling, forward and backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.bridges.torch.converters.registry import OpCall, converts, require
from loopwright.graph.ir.node import Array, Shape
from loopwright.graph.ops.reductions import limit
from loopwright.ops._arguments import per_dimension

Sizes = Sequence[int]


class _Windows:
    """Windows over last axes of `sizes`, with just the padding that makes them take `places`."""

    def __init__(
        self, sizes: Shape, places: Shape, taps: Sizes, stride: Sizes, padding: Sizes, dilation: Any
    ) -> None:
        self.rank, self.sizes, self.places = len(sizes), sizes, places
        self.taps, self.stride, self.before, self.dilation = (
            per_dimension(x, self.rank, "sizes") for x in (taps, stride or taps, padding, dilation)
        )
        self.tap_axes = range(-self.rank, 0)
        self.spans = [(k - 1) * d + 1 for k, d in zip(self.taps, self.dilation, strict=True)]
        along = zip(places, self.stride, self.spans, strict=True)
        self._covered = [(count - 1) * step + span for count, step, span in along]
        ends = zip(self._covered, sizes, self.before, strict=True)
        self.widths = [(before, covered - size - before) for covered, size, before in ends]

    def of(self, x: Any, border: Any = 0) -> Any:
        padded = G.pad(x, [(0, 0)] * (x.ndim - self.rank) + self.widths, value=border)
        return G.windows(padded, self.taps, self.stride, self.dilation)

    def for_each_tap(self, x: Any) -> Any:
        return G.expand_dims(x, self.tap_axes)

    def added_back(self, terms: Any) -> Any:
        every = G.broadcast_to(terms, (*terms.shape[: -self.rank], *self.taps))
        total = G.overlap_add(every, self._covered, self.stride, self.dilation)
        return G.pad(
            total, [(0, 0)] * (total.ndim - self.rank) + [(-a, -b) for a, b in self.widths]
        )

    def positions(self) -> Any:
        """Where each tap is in a flattened image. A tap on the padding is past the end."""
        area = math.prod(self.sizes)
        flat = np.arange(area, dtype=np.int32 if area < 2**31 else np.int64)
        return self.of(flat.reshape(self.sizes), area)


@converts("convolution")
def _convolution(
    op: OpCall,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    is_transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Any:
    if is_transposed:
        return G.conv_transpose(x, weight, bias, stride, padding, output_padding, dilation, groups)
    return G.conv(x, weight, bias, stride, padding, dilation, groups)


@converts("convolution_backward")
def _convolution_backward(
    op: OpCall,
    gradient: Any,
    x: Any,
    weight: Any,
    bias_shape: Any,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    is_transposed: bool,
    output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    """A transposed convolution is the same relation, with the image and the features swapped."""
    image, features = (gradient, x) if is_transposed else (x, gradient)
    taps = weight.shape[2:]
    windows = _Windows(image.shape[2:], features.shape[2:], taps, stride, padding, dilation)
    if is_transposed:
        of_x = G.conv(gradient, weight, None, stride, windows.widths, dilation, groups)
    else:
        of_x = _image_gradient(gradient, weight, windows, groups)
        if wanted[0] and max(windows.stride) == 1 and max(taps) > 1:
            # The zeros around the gradient would spread such a weight along the border.
            op.fall_back_if(G.invert(G.less(G.abs(weight), math.inf)), "a weight was not finite")

    def grouped(value: Any) -> Any:
        batch, channels, *rest = value.shape
        return (
            value if groups == 1 else G.reshape(value, (batch, groups, channels // groups, *rest))
        )

    g, at, tap = "g" * (groups > 1), "xyz"[: windows.rank], "uvw"[: windows.rank]
    subscripts = f"n{g}o{at},n{g}c{at}{tap}->{g}oc{tap}"
    of_weight = G.einsum(subscripts, grouped(features), windows.of(grouped(image)))
    of_bias = G.sum(gradient, [0, *range(2, x.ndim)])
    return of_x, G.reshape(of_weight, weight.shape), of_bias


def _image_gradient(gradient: Any, weight: Any, windows: _Windows, groups: int) -> Any:
    if max(windows.stride) > 1:
        return G.conv_transpose(
            gradient, weight, None, windows.stride, windows.widths, 0, windows.dilation, groups
        )
    # At stride 1 it is a convolution too, which needs no buffer for the terms of each tap.
    outputs, depth, *taps = weight.shape
    swapped = G.moveaxis(G.reshape(weight, (groups, outputs // groups, depth, *taps)), 1, 2)
    mirrored = G.flip(G.reshape(swapped, (groups * depth, -1, *taps)), windows.tap_axes)
    widths = [
        (n - 1 - a, n - 1 - b) for n, (a, b) in zip(windows.spans, windows.widths, strict=True)
    ]
    return G.conv(gradient, mirrored, None, 1, widths, windows.dilation, groups)


def _max_pool(rank: int, op: OpCall, x: Any, *geometry: Any) -> Any:
    return _greatest(op, x, _Windows(x.shape[-rank:], op.shape[-rank:], *geometry[:4]))


def _greatest(op: OpCall, x: Any, windows: _Windows) -> Any:
    """The greatest element of each window, and its first place in the flattened image.

    Of NaNs the last is taken, so their places are complemented, which puts that one first.
    """
    taps = windows.of(x, limit(x.dtype, upper=False))
    peak = G.max(taps, windows.tap_axes)
    places = windows.positions()
    peaks = G.where(G.equal(taps, windows.for_each_tap(peak)), places, math.prod(windows.sizes))
    first = G.min(G.where(G.isnan(taps), G.invert(places), peaks), windows.tap_axes)
    return op.as_results(peak, G.maximum(first, G.invert(first)))


def _max_pool_backward(rank: int, op: OpCall, gradient: Any, x: Any, *rest: Any) -> Any:
    windows = _Windows(x.shape[-rank:], gradient.shape[-rank:], *rest[:4])
    return _to_chosen(gradient, rest[-1], windows)


def _to_chosen(gradient: Any, chosen: Any, windows: _Windows) -> Any:
    positions = windows.positions()
    is_chosen = G.equal(positions, windows.for_each_tap(G.cast(chosen, positions.dtype)))
    return windows.added_back(G.where(is_chosen, windows.for_each_tap(gradient), 0))


def _tiles(sizes: Shape, places: Shape) -> _Windows | None:
    """The windows of an adaptive pool, if they are all alike."""
    if any(not count or size % count for size, count in zip(sizes, places, strict=True)):
        return None
    taps = [size // count for size, count in zip(sizes, places, strict=True)]
    return _Windows(sizes, places, taps, taps, [0], 1)


def _adaptive_max_pool(rank: int, op: OpCall, x: Any, size: Any) -> Any:
    windows: Any = _tiles(x.shape[-rank:], op.shape[-rank:])
    require(windows, "its windows differ in size")
    return _greatest(op, x, windows)


def _adaptive_max_pool_backward(rank: int, op: OpCall, gradient: Any, x: Any, chosen: Any) -> Any:
    windows: Any = _tiles(x.shape[-rank:], gradient.shape[-rank:])
    require(windows, "its windows differ in size")
    return _to_chosen(gradient, chosen, windows)


def _divisors(windows: _Windows, counts_padding: bool, override: int | None) -> Any:
    """What each window's sum is divided by. What `ceil_mode` adds never counts."""
    if override:
        return override
    counts = []
    for size, places, taps, stride, padding in zip(
        windows.sizes, windows.places, windows.taps, windows.stride, windows.before, strict=True
    ):
        starts, margin = np.arange(places) * stride - padding, padding * counts_padding
        counts.append(np.minimum(starts + taps, size + margin) - np.maximum(starts, -margin))
    total = functools.reduce(np.multiply.outer, counts)
    return int(total.max()) if total.min() == total.max() else total


def _average_pool(rank: int, op: OpCall, x: Any, *geometry: Any) -> Any:
    taps, stride, padding, _, *counting = geometry
    windows = _Windows(x.shape[-rank:], op.shape[-rank:], taps, stride, padding, 1)
    totals = G.sum(windows.of(op.promote(x)), windows.tap_axes)
    require(totals.dtype.kind == "f", "only floats are averaged")
    return op.as_results(G.divide(totals, op.promote(_divisors(windows, *counting))))


def _average_pool_backward(rank: int, op: OpCall, gradient: Any, x: Any, *geometry: Any) -> Any:
    taps, stride, padding, _, *counting = geometry
    windows = _Windows(x.shape[-rank:], gradient.shape[-rank:], taps, stride, padding, 1)
    shares = G.divide(op.promote(gradient), op.promote(_divisors(windows, *counting)))
    return op.as_results(windows.added_back(windows.for_each_tap(shares)))


def _shares(size: int, places: int) -> Array:
    """The weight of each element in each window of an adaptive average."""
    place, element = np.ogrid[:places, :size]
    is_inside = (place * size // places <= element) & (element < -(-(place + 1) * size // places))
    shares: Array = is_inside / is_inside.sum(1, keepdims=True)
    return shares


def _banded(x: Any, axis: int, matrix: Array) -> Any:
    """Multiplies by `matrix` along an axis from the end. It skips zeros, so NaNs stay put."""
    is_used = matrix != 0
    columns = np.argsort(~is_used, axis=1, kind="stable")[:, : is_used.sum(1).max()]
    weights = np.take_along_axis(matrix, columns, 1).reshape(*columns.shape, *[1] * (-1 - axis))
    terms = G.multiply(G.take(x, columns, axis), G.cast(weights, x.dtype))
    return G.sum(G.where(weights != 0, terms, 0), axis)


def _adaptive_average_pool(rank: int, op: OpCall, x: Any, size: Any) -> Any:
    require(x.size and math.prod(op.shape), "a tensor is empty")
    if windows := _tiles(x.shape[-rank:], op.shape[-rank:]):
        return G.mean(windows.of(x), windows.tap_axes)
    x = op.promote(x)
    for axis in range(-rank, 0):
        x = _banded(x, axis, _shares(x.shape[axis], op.shape[axis]))
    return op.as_results(x)


def _adaptive_average_pool_backward(rank: int, op: OpCall, gradient: Any, x: Any) -> Any:
    require(x.size and gradient.size, "a tensor is empty")
    gradient = op.promote(gradient)
    for axis in range(-rank, 0):
        factor, rest = divmod(x.shape[axis], gradient.shape[axis])
        if rest:
            gradient = _banded(gradient, axis, _shares(x.shape[axis], gradient.shape[axis]).T)
        else:
            gradient = G.repeat(gradient / factor, factor, axis)
    return op.as_results(gradient)


_POOLS: dict[str, Any] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _adaptive_max_pool_backward,
    "avg_pool{}d": _average_pool,
    "avg_pool{}d_backward": _average_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_average_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_average_pool_backward,
}
for _name, _pool in _POOLS.items():
    for _rank in (2, 3):
        converts(_name.format(_rank))(functools.partial(_pool, _rank))
