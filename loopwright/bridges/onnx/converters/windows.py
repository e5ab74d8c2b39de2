"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from loopwright import graph as G
from loopwright.bridges.onnx.converters.registry import Ints, Tensor, converts, ints, require, wide
from loopwright.graph.ops.reductions import limit

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]


class Geometry(NamedTuple):
    kernel: Sequence[int]
    strides: Sequence[int]
    pads: Sequence[tuple[int, int]]
    dilations: Sequence[int]

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def reach(self, places: Sequence[int]) -> list[int]:
        """The extents, padding included, that the windows cover from this many places."""
        return [(n - 1) * s + k for n, s, k in zip(places, self.strides, self.spans, strict=True)]


def geometry(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    auto_pad: AutoPad = "NOTSET",
) -> Geometry:
    rank = len(sizes)
    steps, gaps, ends = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    require(
        len(kernel) == len(steps) == len(gaps) == len(ends) / 2 == rank > 0
        and min(*kernel, *steps, *gaps) > 0
        and min(ends) >= 0,
        f"the kernel {list(kernel)}, strides {steps}, dilations {gaps} and pads {ends} do not fit "
        f"the spatial shape {tuple(sizes)}.",
    )
    require(auto_pad == "NOTSET" or not any(ends), f"it has both pads and auto_pad={auto_pad}.")
    given = Geometry(kernel, steps, list(zip(ends[:rank], ends[rank:], strict=True)), gaps)
    if not auto_pad.startswith("SAME"):
        return given
    reach = given.reach([-(-n // s) for n, s in zip(sizes, steps, strict=True)])
    totals = (max(a - b, 0) for a, b in zip(reach, sizes, strict=True))
    return given._replace(pads=[_halves(total, auto_pad) for total in totals])


def _halves(total: int, auto_pad: AutoPad) -> tuple[int, int]:
    small, large = total // 2, total - total // 2
    return (small, large) if auto_pad == "SAME_UPPER" else (large, small)


def kernel_of(w: Tensor, kernel_shape: Ints) -> Sequence[int]:
    kernel = list(w.shape[2:])
    require(kernel_shape in (None, kernel), f"kernel_shape is {kernel_shape} for W of {w.shape}.")
    return kernel


@converts("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints = None,
    strides: Ints = None,
    pads: Ints = None,
    dilations: Ints = None,
) -> Tensor:
    g = geometry(x.shape[2:], kernel_of(w, kernel_shape), strides, pads, dilations, auto_pad)
    return G.conv(x, w, bias, g.strides, g.pads, g.dilations, group)


@converts("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints = None,
    strides: Ints = None,
    pads: Ints = None,
    dilations: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Tensor:
    sizes = x.shape[2:]
    g = geometry(sizes, kernel_of(w, kernel_shape), strides, pads, dilations)
    more, cut = output_padding or [0] * len(sizes), g.pads
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape or [n * s for n, s in zip(sizes, g.strides, strict=True)]
        ends = zip(g.reach(sizes), more, wanted[-len(sizes) :], strict=True)
        totals = [reach + extra - n for reach, extra, n in ends]
        cut = [_halves(total, auto_pad) if total > 0 else (0, total) for total in totals]
    return G.conv_transpose(x, w, bias, g.strides, cut, more, g.dilations, group)


@converts("AveragePool")
def average_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: list[int],
    strides: Ints = None,
    pads: Ints = None,
    dilations: Ints = None,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Tensor:
    g = geometry(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad)
    y = G.avg_pool(x, *g, _rounds_up(ceil_mode, auto_pad), bool(count_include_pad))
    # Taps past the padding do not count, which models from PyTorch rely on. It has no dilations.
    ends = zip(g.reach(y.shape[2:]), x.shape[2:], g.pads, strict=True)
    overhangs = any(reach > n + sum(pair) for reach, n, pair in ends)
    require(
        not (overhangs and count_include_pad and max(g.dilations) > 1),
        "ONNX and ONNX Runtime disagree on a dilated window that ends past the padding. "
        "Set count_include_pad=0, or pad the input and set ceil_mode=0.",
    )
    return y


@converts("MaxPool")
def max_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: list[int],
    outputs: int,
    strides: Ints = None,
    pads: Ints = None,
    dilations: Ints = None,
    ceil_mode: bool = False,
    storage_order: bool = False,
) -> Tensor:
    g = geometry(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad)
    y = G.max_pool(x, *g, _rounds_up(ceil_mode, auto_pad))
    if outputs == 1:
        return y
    sizes, lowest = x.shape[2:], limit(x.dtype, upper=False)
    places = np.arange(math.prod(sizes)).reshape(
        (1, 1, *sizes), order="F" if storage_order else "C"
    )
    taps = _taps(places, g, y.shape[2:], -1)
    is_peak = G.equal(_taps(x, g, y.shape[2:], lowest), G.expand_dims(y, -1))
    first = G.argmax(G.cast(G.bitwise_and(is_peak, taps >= 0), "uint8"))
    within = G.gather(taps[0, 0], [*np.indices(y.shape[2:], sparse=True), first])
    starts = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(sizes))
    return y, G.add(within, starts * places.size)


@converts("LpPool", since=2)
def lp_pool(
    x: Tensor,
    *,
    p: int,
    auto_pad: AutoPad,
    kernel_shape: list[int],
    strides: Ints = None,
    pads: Ints = None,
    dilations: Ints = None,
    ceil_mode: bool = False,
) -> Tensor:
    g = geometry(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad)
    like = G.input("like", x.shape, x.dtype)  # for the shape alone, even if `x` is known
    places = G.max_pool(like, *g, _rounds_up(ceil_mode, auto_pad)).shape[2:]
    return _lp_norm(_taps(x, g, places, 0), p, [-1], keepdims=False)


def _rounds_up(ceil_mode: bool, auto_pad: AutoPad) -> bool:
    """With `auto_pad`, the formulas for the output's size agree whichever way they round."""
    return bool(ceil_mode) and auto_pad == "NOTSET"


def _taps(x: Tensor, g: Geometry, places: Sequence[int], border: float) -> Tensor:
    """The windows at `places`, each flattened along a new last axis."""
    ends = zip(g.pads, g.reach(places), x.shape[2:], strict=True)
    widths = [(before, reach - before - n) for (before, _), reach, n in ends]
    padded = G.pad(x, [(0, 0), (0, 0), *widths], value=border)
    taps = G.windows(padded, g.kernel, g.strides, g.dilations)
    return G.reshape(taps, (*x.shape[:2], *places, math.prod(g.kernel)))


def _lp_norm(x: Tensor, p: int, axes: Sequence[int], keepdims: bool) -> Tensor:
    require(p > 0, f"p must be positive, got {p}.")
    return G.cast(G.power(G.sum(G.power(G.abs(wide(x)), p), axes, keepdims), 1 / p), x.dtype)


@converts("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return G.mean(x, range(2, x.ndim), True)


@converts("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return G.max(x, range(2, x.ndim), True)


@converts("GlobalLpPool", since=2)
def global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    return _lp_norm(x, p, range(2, x.ndim), keepdims=True)


@converts("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor = None,
    *,
    kernel_shape: list[int],
    strides: Ints = None,
    pads: Ints = None,
) -> Tensor:
    g = geometry(x.shape[2:], kernel_shape, strides, pads, None)
    sizes = (n - sum(pair) for n, pair in zip(g.reach(x.shape[2:]), g.pads, strict=True))
    shape = ints(output_shape) or (*x.shape[:2], *sizes)
    return G.reshape(G.scatter(G.full(math.prod(shape), 0, x.dtype), [indices], x), shape)


@converts("Col2Im")
def col_to_im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    strides: Ints = None,
    pads: Ints = None,
    dilations: Ints = None,
) -> Tensor:
    g = geometry(sizes := ints(image_shape), ints(block_shape), strides, pads, dilations)
    padded, rank = [n + sum(pair) for n, pair in zip(sizes, g.pads, strict=True)], len(sizes)
    places = [(n - k) // s + 1 for n, k, s in zip(padded, g.spans, g.strides, strict=True)]
    blocks = G.reshape(x, (x.shape[0], x.shape[1] // math.prod(g.kernel), *g.kernel, *places))
    order = (0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    image = G.overlap_add(G.transpose(blocks, order), padded, g.strides, g.dilations)
    return G.pad(image, [(0, 0), (0, 0), *((-a, -b) for a, b in g.pads)])
