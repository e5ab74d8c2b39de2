"""Pooling in 1 to 3 spatial dimensions, channels first. The stride defaults to the kernel."""

from __future__ import annotations

from collections.abc import Sequence

from loopwright import te
from loopwright.ir import Expr, Tensor
from loopwright.ops._arguments import checked, integers
from loopwright.ops._extents import Extent, Index, greatest, least, product, reduce_axes, same
from loopwright.ops._precision import floating, limit, working
from loopwright.ops._stages import stage
from loopwright.ops._windows import Padding, Sizes, Window, padded, spatial_rank, tapped, windows
from loopwright.ops.reductions import mean


@checked
def max_pool(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    name: str = "max_pool",
) -> Tensor:
    """The greatest element of each window. Padding never wins, and NaN always does."""
    along = _windows(x, kernel_size, stride, padding, dilation, ceil_mode)
    source = padded(x, along, limit(x.type, upper=False), f"{name}.pad")
    taps = reduce_axes([window.taps for window in along])
    return stage(
        _shape(x, along),
        lambda i: te.max(source(*i[:2], *tapped(along, i[2:], taps)), axis=taps),
        name,
    )


@checked
def avg_pool(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    name: str = "avg_pool",
) -> Tensor:
    """The mean of each window. What `ceil_mode` adds past the padding never counts."""
    along = _windows(x, kernel_size, stride, padding, 1, ceil_mode)
    source, dtype = padded(x, along, 0, f"{name}.pad"), floating(x.type)
    taps = reduce_axes([window.taps for window in along])

    def counted(window: Window, place: Extent) -> Extent:
        low, high = window.before, window.before + window.size
        if count_include_pad:
            low, high = 0, high + window.after
        if same(low, 0) and same(high, window.size + sum(window.border)):
            return window.taps
        start = place * window.stride
        return greatest(least(start + window.taps, high) - greatest(start, low), 0)

    def element(i: Index) -> Expr:
        term = source(*i[:2], *tapped(along, i[2:], taps)).astype(working(dtype))
        total: Expr = te.sum(term, axis=taps)
        return (total / product(map(counted, along, i[2:]))).astype(dtype)

    return stage(_shape(x, along), element, name)


@checked
def global_avg_pool(x: Tensor, *, name: str = "global_avg_pool") -> Tensor:
    """The mean of each channel. The spatial dimensions stay, with extent 1."""
    return mean(x, range(2, 2 + spatial_rank(x)), keepdims=True, name=name)


def _windows(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Padding,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[Window]:
    kernel = integers(kernel_size, spatial_rank(x), "kernel_size", 1)
    return windows(x, kernel, kernel if stride is None else stride, padding, dilation, ceil_mode)


def _shape(x: Tensor, along: Sequence[Window]) -> Index:
    return (*x.shape[:2], *(window.count for window in along))
