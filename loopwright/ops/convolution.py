"""Convolutions in 1 to 3 spatial dimensions, channels first, with PyTorch's weight layouts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from loopwright import te
from loopwright.dtypes import DType
from loopwright.errors import LoopwrightError
from loopwright.ir import Expr, Tensor
from loopwright.ops._arguments import checked, described, integer, integers, require_rank
from loopwright.ops._extents import (
    Extent,
    Index,
    ceildiv,
    extent,
    mismatch,
    quotient,
    reduce_axes,
    same,
    same_shape,
    surely,
    unravel,
)
from loopwright.ops._precision import common, working
from loopwright.ops._stages import stage
from loopwright.ops._windows import (
    Padding,
    Sizes,
    Window,
    explicit,
    halves,
    padded,
    spatial_rank,
    tapped,
    windows,
)
from loopwright.ops.shapes import reshape


@checked
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    name: str = "conv",
) -> Tensor:
    """Correlates `x`, (batch, in, *spatial), with `weight`, (out, in / groups, *kernel).

    `padding` is a number, a number or a (before, after) pair for each dimension, "valid" for none,
    or "same" for an output of ceil(size / stride).
    """
    _require_weight(x, weight, groups, "(out, in / groups, *kernel)")
    _require_channels(x, weight, weight.shape[1] * groups, groups)
    _require_bias(bias, weight.shape[0])
    along = windows(x, weight.shape[2:], stride, padding, dilation)
    return _correlate(x, weight, bias, along, groups, common(x, weight, bias), name)


@checked
def conv1d(x: Tensor, weight: Tensor, *args: Any, name: str = "conv1d", **options: Any) -> Tensor:
    """`conv` in one spatial dimension."""
    require_rank(x, 3, "(batch, channels, width)", most=3)
    return conv(x, weight, *args, name=name, **options)


@checked
def conv2d(x: Tensor, weight: Tensor, *args: Any, name: str = "conv2d", **options: Any) -> Tensor:
    """`conv` in two spatial dimensions."""
    require_rank(x, 4, "(batch, channels, height, width)", most=4)
    return conv(x, weight, *args, name=name, **options)


@checked
def conv3d(x: Tensor, weight: Tensor, *args: Any, name: str = "conv3d", **options: Any) -> Tensor:
    """`conv` in three spatial dimensions."""
    require_rank(x, 5, "(batch, channels, depth, height, width)", most=5)
    return conv(x, weight, *args, name=name, **options)


def _correlate(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    along: Sequence[Window],
    groups: int,
    dtype: DType,
    name: str,
) -> Tensor:
    source, wide = padded(x, along, 0, f"{name}.pad"), working(dtype)
    batch, (outputs, depth, *kernel) = x.shape[0], weight.shape
    spatial, width = [window.count for window in along], extent(outputs // groups)
    taps = reduce_axes(kernel)
    channels = () if same(depth, 1) else reduce_axes([depth], "c")
    c = channels[0] if channels else 0

    def element(n: Extent, group: Extent, output: Extent, places: Index) -> Expr:
        value = source(n, group * depth + c, *tapped(along, places, taps)).astype(wide)
        term = value * weight(output, c, *taps).astype(wide)
        total: Expr = te.sum(term, axis=[*channels, *taps])
        return (total if bias is None else total + bias(output).astype(wide)).astype(dtype)

    shape = (batch, outputs, *spatial)
    if groups == 1:
        return stage(shape, lambda i: element(i[0], 0, i[1], i[2:]), name)
    if same(width, 1):
        return stage(shape, lambda i: element(i[0], i[1], i[1], i[2:]), name)
    # With an axis of its own, the group takes no division to find.
    grouped = stage(
        (batch, groups, width, *spatial),
        lambda i: element(i[0], i[1], i[1] * width + i[2], i[3:]),
        f"{name}.groups",
    )
    return reshape(grouped, shape, name=name)


@checked
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    name: str = "conv_transpose",
) -> Tensor:
    """The adjoint of `conv`, for `weight` of shape (in, out / groups, *kernel).

    `padding` is cut off the output, and "same" leaves size * stride. `output_padding` is added
    after it.
    """
    _require_weight(x, weight, groups, "(in, out / groups, *kernel)")
    _require_channels(x, weight, weight.shape[0], groups)
    _require_bias(bias, outputs := extent(weight.shape[1] * groups))
    spreads = _spreads(x, weight, stride, padding, output_padding, dilation)
    dtype, rank = common(x, weight, bias), len(spreads)
    wide, depth, width = working(dtype), extent(weight.shape[0] // groups), weight.shape[1]
    (c,) = reduce_axes([depth], "c")

    # Each input meets each tap once. Zeros between or around the inputs would make an infinity NaN.
    def product_of(i: Index) -> Expr:
        n, channel, output, taps, places = i[0], i[1] * depth + c, i[2], i[3:-rank], i[-rank:]
        term = x(n, channel, *places).astype(wide) * weight(channel, output, *taps).astype(wide)
        total: Expr = te.sum(term, axis=c)
        return total

    shape = (x.shape[0], groups, width, *weight.shape[2:], *x.shape[2:])
    products, steps = stage(shape, product_of, f"{name}.taps"), reduce_axes(_counts(spreads))

    def gathered(i: Index) -> Expr:
        taps, places, hits = zip(*map(_Spread.origin, spreads, i[2:], steps), strict=True)
        value = products(i[0], *unravel(i[1], (groups, width)), *taps, *places)
        total: Expr = te.sum(te.if_then_else(te.all(*hits), value, te.const(0, wide)), axis=steps)
        return (total if bias is None else total + bias(i[1]).astype(wide)).astype(dtype)

    return stage((x.shape[0], outputs, *(spread.length for spread in spreads)), gathered, name)


@dataclass(frozen=True)
class _Spread:
    """A dimension of `conv_transpose`: tap k of input i lands at i * stride + k * dilation.

    The taps that land on one output are `period` apart. With stride 2 and dilation 1, the even taps
    make the even outputs, and the odd taps the odd ones.
    """

    size: Extent
    taps: Extent
    stride: int
    dilation: int
    before: Extent  # how much is cut off the start
    length: Extent  # of the output

    @property
    def period(self) -> int:
        return self.stride // math.gcd(self.stride, self.dilation)

    def origin(self, output: Extent, step: Extent) -> tuple[Extent, Extent, Expr]:
        """The tap and the input that give term `step` of an output, and whether there are any."""
        pitch, position = self.stride // self.period, output + self.before
        first = position // pitch * pow(self.dilation // pitch, -1, self.period) % self.period
        tap = first + step * self.period
        place = (position - tap * self.dilation) // self.stride
        lands = position % pitch == 0
        return tap, place, te.all(lands, tap < self.taps, place >= 0, place < self.size)


def _counts(spreads: Sequence[_Spread]) -> list[Extent]:
    """The most terms that an output has, along each dimension."""
    return [ceildiv(spread.taps, spread.period) for spread in spreads]


def _spreads(
    x: Tensor, weight: Tensor, stride: Sizes, padding: Padding, extra: Sizes, dilation: Sizes
) -> list[_Spread]:
    rank = spatial_rank(x)
    strides = integers(stride, rank, "stride", 1)
    dilations = integers(dilation, rank, "dilation", 1)
    extras, pairs = integers(extra, rank, "output_padding", 0), explicit(padding, rank)
    result = []
    for d, (size, taps) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        if extras[d] >= max(strides[d], dilations[d]):
            raise LoopwrightError(
                f"output_padding must be less than the stride or the dilation, got {extra}."
            )
        whole = (size - 1) * strides[d] + (taps - 1) * dilations[d] + 1 + extras[d]
        before, after = halves(whole - size * strides[d]) if pairs is None else pairs[d]
        if surely((length := extent(whole - before - after)) < 1):
            raise LoopwrightError(
                f"padding {padding} leaves nothing of axis {d + 2} of the output."
            )
        result.append(_Spread(size, taps, strides[d], dilations[d], before, length))
    return result


def _require_weight(x: Tensor, weight: Tensor, groups: int, layout: str) -> None:
    require_rank(weight, x.ndim, f"{layout}, with a kernel of {spatial_rank(x)}", most=x.ndim)
    if any(same(size, 0) for size in weight.shape[2:]):
        raise LoopwrightError(f"{described(weight)} has an empty kernel.")
    if quotient(weight.shape[0], integer(groups, "groups", 1)) is None:
        raise LoopwrightError(
            f"axis 0 of {described(weight)} does not divide into {groups} groups."
        )


def _require_channels(x: Tensor, weight: Tensor, channels: Extent, groups: int) -> None:
    if not same(x.shape[1], channels):
        raise LoopwrightError(
            f"{described(x)} does not have the channels that {described(weight)} takes with "
            f"groups={groups}: {mismatch(x.shape[1], channels)}"
        )


def _require_bias(bias: Tensor | None, channels: Extent) -> None:
    if bias is not None and not same_shape(bias.shape, (channels,)):
        raise LoopwrightError(
            f"{described(bias)} must have the shape ({channels},) to be the bias."
        )
