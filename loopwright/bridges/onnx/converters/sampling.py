"""Converters for operators that sample an image at coordinates computed at run time."""

from __future__ import annotations

import itertools
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, along, real, require, wide
from loopwright.bridges.onnx.converters.operands import ints, number, select
from loopwright.bridges.onnx.converters.registry import converts
from loopwright.graph.ops.binding import PRIMITIVES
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


def _index(place: Tensor, extent: int) -> Tensor:
    """Converts a coordinate to an index that is in range, even if the coordinate is NaN."""
    return G.cast(G.where(place > 0, G.minimum(place, extent - 1), 0), "int64")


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
    require(
        grid.ndim == x.ndim == grid.shape[-1] + 2 and grid.shape[0] == x.shape[0],
        f"a grid of the shape {grid.shape} does not fit the shape {x.shape}.",
    )

    def taps(unit: Tensor, extent: int) -> list[_Tap]:
        low, span = (0, extent - 1) if align_corners else (-0.5, extent)
        at = (unit + 1) / 2 * span + low
        at = G.round(at) if mode == "nearest" else at  # before reflecting, which would flip a tie
        if padding_mode == "reflection" and span:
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
            return [_Tap(_index(p, extent), w, (p >= 0) & (p < extent)) for p, w in found]
        if padding_mode == "reflection" and span and mode.endswith("cubic"):
            found = [(reflected(p, low, span), weight) for p, weight in found]
        return [_Tap(_index(p, extent), w, np.True_) for p, w in found]

    def reflected(at: Tensor, low: float, span: int) -> Tensor:
        return low + span - G.abs(G.mod(at - low, 2 * span) - span)

    along_axes = [taps(wide(grid[..., -1 - d]), n) for d, n in enumerate(x.shape[2:])]
    images = along(np.arange(x.shape[0]), 0, x.ndim - 1)
    y = _interpolated(real(x), images, along_axes)
    return G.cast(y, x.dtype)


@converts("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: bool) -> Tensor:
    """Returns the sampling coordinates that the affine maps `theta` give an image of `size`.

    An axis of one pixel has the coordinate 0, as in PyTorch. ONNX's function may divide by 0 there.
    """
    batch, _, *extents = ints(size)
    rank = len(extents)
    require(
        theta.shape == (batch, rank, rank + 1),
        f"theta of the shape {theta.shape} does not fit the size {ints(size)}.",
    )
    lines = [(2 * np.arange(n) + 1 - n) / max(n - align_corners, 1) for n in extents]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(extents)], -1)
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

    def taps(column: int, bins: int, extent: int) -> list[_Tap]:
        """Returns the taps along one axis, each of the shape (regions, bins, samples)."""
        start = corners[:, column, None, None]
        size = corners[:, column + 2, None, None] - start
        pitch = (size if is_centered else G.maximum(size, 1)) / bins
        count = sampling_ratio or G.ceil(pitch)
        most = sampling_ratio or number(G.cast(G.maximum(G.max(count), 1), "int64"))
        samples = np.arange(most, dtype=corners.dtype)
        offsets = np.arange(bins, dtype=corners.dtype)[:, None] + (samples + 0.5) / count
        at = start + offsets * pitch
        is_read = (at >= -1) & (at <= extent) & (samples < count)
        inside = _linear(G.clip(at, 0, extent - 1))
        return [_Tap(_index(p, extent), w / count, is_read) for p, w in inside]

    rows, columns = taps(1, output_height, x.shape[2]), taps(0, output_width, x.shape[3])
    crossed = [
        [_Tap(*(G.expand_dims(part, axes) for part in tap)) for tap in own]
        for own, axes in ((rows, (2, 4)), (columns, (1, 3)))
    ]
    return G.cast(G.sum(_interpolated(wide(x), along(images, 0, 5), crossed), (-2, -1)), x.dtype)
