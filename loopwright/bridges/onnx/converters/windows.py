"""Converters for convolution and pooling."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, require, require_shape, wide
from loopwright.bridges.common.windows import Windows
from loopwright.bridges.onnx.converters.operands import Ints, extents, ints
from loopwright.bridges.onnx.converters.registry import Assume, converts
from loopwright.bridges.onnx.converters.steps import scaled_conv
from loopwright.graph.ops.sizes import positions
from loopwright.ir.broadcasting import surely
from loopwright.ir.sizes import Dim, maximum
from loopwright.ops.definitions.precision import limit


@dataclass(frozen=True)
class WindowAttributes:
    """The attributes that the convolution and pooling operators have all or some of."""

    auto_pad: Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"] = "NOTSET"
    kernel_shape: Ints = None
    strides: Ints = None
    pads: Ints = None  # all those before, then all those after
    dilations: Ints = None
    ceil_mode: bool = False
    group: int = 1

    def over(self, image: Sequence[Dim], weights: Tensor = None) -> Windows:
        """Returns the windows over an image of these extents. Any `weights` give the kernel."""
        given, rank, auto_pad = self.kernel_shape, len(image), self.auto_pad
        kernel = (given or []) if weights is None else list(weights.shape[2:])
        if given is not None and weights is not None:
            problem = f"kernel_shape is {given} for W of {weights.shape}."
            require_shape(tuple(kernel), tuple(given), problem)
        steps, gaps = self.strides or [1] * rank, self.dilations or [1] * rank
        ends = self.pads or [0] * 2 * rank
        require(
            len(kernel) == len(steps) == len(gaps) == len(ends) / 2 == rank > 0
            and not any(surely(n < 1) for n in (*kernel, *steps, *gaps))
            and min(ends) >= 0,
            f"the kernel {kernel}, strides {steps}, dilations {gaps} and pads {ends} do not fit "
            f"the spatial shape {tuple(image)}.",
        )
        require(auto_pad == "NOTSET" or not any(ends), f"it has both pads and auto_pad={auto_pad}.")
        pads = list(zip(ends[:rank], ends[rank:], strict=True))
        windows = Windows(image, kernel, steps, pads, gaps)
        if not auto_pad.startswith("SAME"):
            return windows
        reach = windows.reach([(n + s - 1) // s for n, s in zip(image, steps, strict=True)])
        # A symbolic total may be negative. That crops what no window reads, and keeps sizes simple.
        totals = (max(n, 0) if isinstance(n, int) else n for n in map(operator.sub, reach, image))
        return windows._replace(pads=list(map(self.split_padding, totals)))

    def split_padding(self, total: Dim) -> tuple[Dim, Dim]:
        """Divides padding between the two ends of an axis. `auto_pad` says which gets more.

        A negative total all goes to the far end.
        """
        before = (maximum(total, 0) + (self.auto_pad != "SAME_UPPER")) // 2
        return before, total - before

    def pool(self, function: Callable[..., Tensor], x: Tensor, *options: bool) -> Tensor:
        """Applies `graph.max_pool` or `graph.avg_pool` to `x`."""
        w = self.over(x.shape[2:])
        # With `auto_pad`, ONNX gives the same output size whichever way it rounds.
        rounds_up = bool(self.ceil_mode) and self.auto_pad == "NOTSET"
        return function(x, w.kernel, w.strides, w.pads, w.dilations, rounds_up, *options)


@converts("Conv")
def conv(x: Tensor, weights: Tensor, bias: Tensor = None, *, window: WindowAttributes) -> Tensor:
    w = window.over(x.shape[2:], weights)
    return scaled_conv(x, weights, bias, w.strides, w.pads, w.dilations, window.group)


@converts("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor = None,
    *,
    window: WindowAttributes,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Tensor:
    sizes = x.shape[2:]
    w = replace(window, auto_pad="NOTSET").over(sizes, weights)  # here it crops the output instead
    more, cut = output_padding or [0] * len(sizes), w.pads
    if output_shape or window.auto_pad.startswith("SAME"):
        wanted = output_shape or [n * s for n, s in zip(sizes, w.strides, strict=True)]
        ends = zip(w.reach(sizes), more, wanted[-len(sizes) :], strict=True)
        cut = [window.split_padding(reach + extra - n) for reach, extra, n in ends]
    return G.conv_transpose(x, weights, bias, w.strides, cut, more, w.dilations, window.group)


@converts("AveragePool")
def average_pool(
    x: Tensor, *, window: WindowAttributes, assume: Assume, count_include_pad: bool = False
) -> Tensor:
    w, y = window.over(x.shape[2:]), window.pool(G.avg_pool, x, bool(count_include_pad))
    # Taps past the padding do not count. Models from PyTorch rely on that, and have no dilations.
    if count_include_pad and max(w.dilations) > 1:
        for fits in map(operator.le, w.reach(y.shape[2:]), w.padded):
            require(
                fits is not False,
                "ONNX and ONNX Runtime disagree on a dilated window that ends past the padding. "
                "Set count_include_pad=0, or pad the input and set ceil_mode=0.",
            )
            assume(fits)
    return y


@converts("MaxPool")
def max_pool(
    x: Tensor, *, window: WindowAttributes, outputs: int, storage_order: bool = False
) -> Tensor:
    """Returns each window's maximum and, if asked, its first index in the flattened `x`."""
    y, sizes = window.pool(G.max_pool, x), x.shape[2:]
    if outputs == 1:
        return y
    w, flat = window.over(sizes).fitted(y.shape[2:]), G.arange(math.prod(sizes))
    image = G.transpose(G.reshape(flat, sizes[::-1])) if storage_order else G.reshape(flat, sizes)
    indices = _taps(G.expand_dims(image, (0, 1)), w, -1)
    is_peak = G.equal(_taps(x, w, limit(x.dtype, upper=False)), G.expand_dims(y, -1))
    first = G.argmax(G.cast(G.bitwise_and(is_peak, indices >= 0), "uint8"), -1)
    within = G.gather(indices[0, 0], [*positions(y.shape[2:]), first])
    starts = G.reshape(G.arange(math.prod(x.shape[:2])), (*x.shape[:2], *[1] * len(sizes)))
    return y, G.add(within, G.multiply(starts, flat.size))


@converts("LpPool", since=2)
def lp_pool(x: Tensor, *, p: int, window: WindowAttributes) -> Tensor:
    like = G.input("like", x.shape, x.dtype)  # so that pooling computes nothing but the shape
    w = window.over(x.shape[2:]).fitted(window.pool(G.max_pool, like).shape[2:])
    return _lp_norm(_taps(x, w, 0), p, [-1], keepdims=False)


def _taps(x: Tensor, windows: Windows, border: float) -> Tensor:
    """Returns the windows of `x`, each flattened into one last axis."""
    shape = (*x.shape[:2], *windows.counts, math.prod(windows.kernel))
    return G.reshape(windows.extract(x, border), shape)


def _lp_norm(x: Tensor, p: int, axes: Sequence[int], keepdims: bool) -> Tensor:
    require(p > 0, f"p must be positive, got {p}.")
    return G.cast(G.power(G.sum(G.power(G.abs(wide(x)), p), axes, keepdims), 1 / p), x.dtype)


converts("GlobalAveragePool")(lambda x: G.mean(x, range(2, x.ndim), keepdims=True))
converts("GlobalMaxPool")(lambda x: G.max(x, range(2, x.ndim), keepdims=True))
converts("GlobalLpPool", since=2)(lambda x, p: _lp_norm(x, p, range(2, x.ndim), keepdims=True))


@converts("MaxUnpool")
def max_unpool(
    x: Tensor, indices: Tensor, output_shape: Tensor = None, *, window: WindowAttributes
) -> Tensor:
    w = window.over(x.shape[2:])
    sizes = (n - sum(pair) for n, pair in zip(w.reach(x.shape[2:]), w.pads, strict=True))
    shape = extents(output_shape) or (*x.shape[:2], *sizes)
    return G.reshape(G.scatter(G.full(math.prod(shape), 0, x.dtype), [indices], x), shape)


@converts("Col2Im")
def col_to_im(x: Tensor, image: Tensor, block: Tensor, *, window: WindowAttributes) -> Tensor:
    sizes = extents(image)
    w, rank = replace(window, kernel_shape=ints(block)).over(sizes), len(sizes)
    blocks = G.reshape(x, (x.shape[0], x.shape[1] // math.prod(w.kernel), *w.kernel, *w.counts))
    order = (0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    return w.overlap_add(G.transpose(blocks, order))
