"""Converters for operators that sample an image at coordinates computed at run time."""

from __future__ import annotations

import itertools
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, along, real, require_shape, wide
from loopwright.bridges.onnx.converters.operands import extent, extents, select
from loopwright.bridges.onnx.converters.registry import converts
from loopwright.graph.ops.binding import PRIMITIVES
from loopwright.graph.ops.sizes import positions
from loopwright.ir.sizes import Dim, maximum
from loopwright.ops.definitions.resizing import cubic


class _Tap(NamedTuple):
    """One index along one axis that an interpolated sample reads, with its weight."""

    position: Tensor
    weight: Tensor
    is_read: Tensor  # if false, the tap gives 0. A weight of 0 would turn an infinity into NaN


def _interpolated(x: Tensor, images: Tensor, taps: list[list[_Tap]]) -> Tensor:
    """Sums the weighted taps of each spatial axis of `x`. `images` indexes its batch axis."""
    pixels, terms = G.moveaxis(x, 1, -1), []
    for corner in itertools.product(*taps):
        places, weights, conditions = zip(*corner, strict=True)
        weight = G.expand_dims(reduce(G.multiply, weights), -1)
        term = G.multiply(G.gather(pixels, [images, *places]), weight)
        terms.append(select(G.expand_dims(reduce(G.bitwise_and, conditions), -1), term, 0))
    return G.moveaxis(reduce(G.add, terms), -1, 1)


def _index(place: Tensor, length: Dim) -> Tensor:
    """Converts a coordinate to an index that is in range, even if the coordinate is NaN."""
    return G.cast(G.where(place > 0, G.minimum(place, length - 1), 0), "int64")


def _linear(at: Tensor) -> list[tuple[Tensor, Tensor]]:
    below = G.floor(at)
    return [(below, 1 - (at - below)), (below + 1, at - below)]


@converts("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
    align_corners: bool,
) -> Tensor:
    require_shape(
        (grid.ndim, grid.shape[0], grid.shape[-1]),
        (x.ndim, x.shape[0], x.ndim - 2),
        f"a grid of the shape {grid.shape} does not fit the shape {x.shape}.",
    )

    def taps(unit: Tensor, length: Dim) -> list[_Tap]:
        low, span = (0, length - 1) if align_corners else (-0.5, length)
        reflects = padding_mode == "reflection" and span != 0
        at = G.multiply((unit + 1) / 2, span) + low
        at = G.round(at) if mode == "nearest" else at  # before reflecting, which would flip a tie
        if reflects:
            at = reflected(at, low, span)
        found: list[tuple[Tensor, Tensor]]
        if mode == "nearest":
            found = [(at, np.ones((), at.dtype))]
        elif mode.endswith("linear"):
            found = _linear(at)
        else:
            places = [G.floor(at) + n for n in range(-1, 3)]
            found = [(place, cubic(PRIMITIVES, G.abs(place - at), -0.75)) for place in places]
        if padding_mode == "zeros":
            return [_Tap(_index(p, length), w, (p >= 0) & G.less(p, length)) for p, w in found]
        if reflects and mode.endswith("cubic"):
            found = [(reflected(p, low, span), weight) for p, weight in found]
        return [_Tap(_index(p, length), w, np.True_) for p, w in found]

    def reflected(at: Tensor, low: float, span: Dim) -> Tensor:
        width = G.cast(maximum(span, 1), at.dtype)  # with one pixel, any width gives that pixel
        return low + width - G.abs(G.mod(at - low, 2 * width) - width)

    along_axes = [taps(wide(grid[..., -1 - d]), n) for d, n in enumerate(x.shape[2:])]
    images = along(G.arange(x.shape[0]), 0, x.ndim - 1)
    y = _interpolated(real(x), images, along_axes)
    return G.cast(y, x.dtype)


@converts("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: bool) -> Tensor:
    """Returns the sampling coordinates that the affine maps `theta` give an image of `size`.

    An axis of one pixel has the coordinate 0, as in PyTorch. ONNX's function may divide by 0 there.
    """
    batch, _, *lengths = shape = extents(size)
    rank = len(lengths)
    problem = f"theta of the shape {theta.shape} does not fit the size {shape}."
    require_shape(theta.shape, (batch, rank, rank + 1), problem)
    lines = [
        G.divide(G.cast(G.add(2 * i, 1 - n), "float64"), maximum(n - align_corners, 1))
        for i, n in zip(positions(tuple(lengths)), lengths, strict=True)
    ]
    points = G.stack([G.broadcast_to(x, lengths) for x in (*lines[::-1], np.ones(()))], -1)
    grid = G.einsum("nij,...j->n...i", wide(theta), G.cast(points, wide(theta).dtype))
    return G.cast(grid, theta.dtype)


@converts("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    mode: Literal["avg"],
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: Literal[
        "half_pixel", "output_half_pixel"
    ] = "output_half_pixel",
) -> Tensor:
    """Pools each region in `rois` to a fixed grid of bins, by averaging bilinear samples.

    With `sampling_ratio=0`, bins differ in their number of samples. All are padded to the largest.
    """
    is_centered = coordinate_transformation_mode == "half_pixel"
    corners = wide(rois) * spatial_scale - 0.5 * is_centered

    def taps(column: int, bins: int, length: Dim) -> list[_Tap]:
        """Returns the taps along one axis, each of the shape (regions, bins, samples)."""
        start = corners[:, column, None, None]
        size = corners[:, column + 2, None, None] - start
        pitch = (size if is_centered else G.maximum(size, 1)) / bins
        count = sampling_ratio or G.ceil(pitch)
        most = sampling_ratio or extent(G.cast(G.maximum(G.max(count), 1), "int64"), "samples")
        samples = G.cast(G.arange(most), corners.dtype)
        offsets = np.arange(bins, dtype=corners.dtype)[:, None] + (samples + 0.5) / count
        at = start + offsets * pitch
        is_read = (at >= -1) & G.less_equal(at, length) & (samples < count)
        inside = _linear(G.clip(at, 0, length - 1))
        return [_Tap(_index(p, length), w / count, is_read) for p, w in inside]

    rows, columns = taps(1, output_height, x.shape[2]), taps(0, output_width, x.shape[3])
    crossed = [
        [_Tap(*(G.expand_dims(part, axes) for part in tap)) for tap in own]
        for own, axes in ((rows, (2, 4)), (columns, (1, 3)))
    ]
    return G.cast(G.sum(_interpolated(wide(x), along(images, 0, 5), crossed), (-2, -1)), x.dtype)
