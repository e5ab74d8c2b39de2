"""Pooling, channels first. The stride defaults to the kernel."""

from __future__ import annotations

import functools
from typing import NamedTuple

from loopwright.ops.definitions.arguments import integers
from loopwright.ops.definitions.extents import ceildiv, extent, greatest, least, same, surely
from loopwright.ops.definitions.namespace import Array, Extent, Namespace, Scalar, Value, Window
from loopwright.ops.definitions.normalization import mean
from loopwright.ops.definitions.precision import limit, rounded_once
from loopwright.ops.definitions.windows import (
    Padding,
    Sizes,
    input_padding,
    last_windows,
    padded,
    spatial_rank,
)


class _PooledAxis(NamedTuple):
    """One spatial axis of a pool."""

    window: Window
    size: Extent
    before: Extent
    after: Extent
    overhang: Extent  # how far past the padding `ceil_mode` lets the last window reach


def max_pool(
    xp: Namespace,
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Value:
    """The greatest element of each window. Padding never wins, and NaN always does."""
    axes = _pooled_axes(x, kernel_size, stride, padding, dilation, ceil_mode)
    windows = _windows(xp, x, axes, limit(x.dtype, upper=False))
    return xp.max(windows, range(x.ndim, windows.ndim), False)


@rounded_once
def avg_pool(
    xp: Namespace,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    dilation: Sizes = 1,
) -> Value:
    """The mean of each window. What `ceil_mode` adds past the padding never counts."""
    axes = _pooled_axes(x, kernel_size, stride, padding, dilation, ceil_mode)
    windows = _windows(xp, x, axes, 0)
    totals = xp.sum(windows, range(x.ndim, windows.ndim), False)
    counts = (_counted_taps(xp, axis, totals, count_include_pad) for axis in axes)
    return xp.divide(totals, xp.cast(functools.reduce(xp.multiply, counts), x.dtype))


def global_avg_pool(xp: Namespace, x: Array) -> Value:
    """The mean of each channel. The spatial dimensions stay, with extent 1."""
    return mean(xp, x, range(2, 2 + spatial_rank(x)), keepdims=True)


def _pooled_axes(
    x: Array, kernel: Sizes, stride: Sizes | None, padding: Padding, dilation: Sizes, ceil: bool
) -> list[_PooledAxis]:
    taps = integers(kernel, spatial_rank(x), "kernel_size", 1)
    windows = last_windows(x.ndim, taps, taps if stride is None else stride, dilation)
    axes = []
    for window, (before, after) in zip(windows, input_padding(x, windows, padding), strict=True):
        size, step = x.shape[window.axis], window.stride
        room = before + size + after - window.span
        # `ceil_mode` adds a partial window, unless that would start in the padding after the end.
        steps = least(ceildiv(room, step), ceildiv(before + size, step) - 1)
        # With a symbolic size it may be negative, which keeps the result's extent simple.
        overhang = extent(greatest(steps, room // step) * step - room) if ceil else 0
        overhang = max(overhang, 0) if isinstance(overhang, int) else overhang
        if ceil and isinstance(room, int) and room < 0 and surely(steps == 0):
            # A lone window that is longer than the axis is shortened, as it may be huge.
            length, overhang = room + window.span, 0
            window = window._replace(taps=ceildiv(length, window.dilation), stride=length)
        axes.append(_PooledAxis(window, size, before, after, overhang))
    return axes


def _windows(xp: Namespace, x: Value, axes: list[_PooledAxis], border: Scalar) -> Value:
    widths = [(axis.before, axis.after + axis.overhang) for axis in axes]
    return xp.windows(padded(xp, x, widths, border), [axis.window for axis in axes])


def _counted_taps(xp: Namespace, axis: _PooledAxis, totals: Value, include_pad: bool) -> Value:
    """Returns how many taps of each window count, along one axis, to broadcast to `totals`."""
    window, size, before, after, overhang = axis
    low, high = (0, before + size + after) if include_pad else (before, before + size)
    if same(low, 0) and same(high, before + size + after + overhang):
        return window.taps
    count = totals.shape[window.axis]
    starts = xp.reshape(xp.arange(count), (count, *[1] * (totals.ndim - window.axis - 1)))

    def taps_before(end: Extent) -> Value:
        ahead = xp.subtract(end + window.dilation - 1, starts * window.stride)
        return xp.minimum(xp.maximum(xp.floor_divide(ahead, window.dilation), 0), window.taps)

    return taps_before(high) - taps_before(low)
