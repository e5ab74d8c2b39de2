"""Sampling an image at coordinates that are data."""

from __future__ import annotations

import itertools
from functools import reduce
from typing import Literal

import numpy as np

from loopwright import graph as G
from loopwright.bridges.onnx.operators.resizing import cubic
from loopwright.bridges.onnx.operators.table import Tensor, along, converts, number, require, wide
from loopwright.graph.node import is_float

Taps = list[tuple[Tensor, Tensor]]
"""The places along one axis that a sample reads, each with its weight."""


def _interpolated(x: Tensor, images: Tensor, taps: list[Taps]) -> Tensor:
    """Samples of the images of `x` with these numbers. The channels move to axis 1 again."""
    pixels, terms = G.moveaxis(x, 1, -1), []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner, strict=True)
        weight = G.expand_dims(reduce(G.multiply, weights), -1)
        terms.append(G.multiply(G.gather(pixels, [images, *places]), weight))
    return G.moveaxis(reduce(G.add, terms), -1, 1)


def _index(place: Tensor, extent: int) -> Tensor:
    """In range even for a NaN."""
    return G.cast(G.where(place > 0, G.minimum(place, extent - 1), 0), "int64")


def _linear(at: Tensor) -> Taps:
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

    def taps(unit: Tensor, extent: int) -> Taps:
        low, span = (0, extent - 1) if align_corners else (-0.5, extent)
        at = (unit + 1) / 2 * span + low
        if padding_mode == "reflection" and span:
            at = reflected(at, low, span)
        found: Taps
        if mode == "nearest":
            found = [(G.round(at), np.ones((), at.dtype))]
        elif mode.endswith("linear"):
            found = _linear(at)
        else:
            places = [G.floor(at) + n for n in range(-1, 3)]
            found = [(place, cubic(G.abs(place - at), -0.75)) for place in places]
        if padding_mode == "zeros":
            found = [(p, G.where((p >= 0) & (p < extent), weight, 0)) for p, weight in found]
        elif padding_mode == "reflection" and span and mode.endswith("cubic"):
            found = [(reflected(p, low, span), weight) for p, weight in found]
        return [(_index(p, extent), weight) for p, weight in found]

    def reflected(at: Tensor, low: float, span: int) -> Tensor:
        return low + span - G.abs(G.mod(at - low, 2 * span) - span)

    along_axes = [taps(wide(grid[..., -1 - d]), n) for d, n in enumerate(x.shape[2:])]
    images = along(np.arange(x.shape[0]), 0, x.ndim - 1)
    y = _interpolated(wide(x) if is_float(x.dtype) else G.cast(x, "float64"), images, along_axes)
    return G.cast(y, x.dtype)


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
    """With `sampling_ratio=0`, every bin gets as many samples as the largest needs."""
    is_centered = coordinate_transformation_mode == "half_pixel"
    corners = wide(rois) * spatial_scale - 0.5 * is_centered

    def taps(column: int, bins: int, extent: int) -> Taps:
        """Their shape is (regions, bins, samples)."""
        start = corners[:, column, None, None]
        size = corners[:, column + 2, None, None] - start
        pitch = (size if is_centered else G.maximum(size, 1)) / bins
        count = sampling_ratio or G.ceil(pitch)
        most = sampling_ratio or number(G.cast(G.maximum(G.max(count), 1), "int64"))
        samples = np.arange(most, dtype=corners.dtype)
        at = (
            start
            + (np.arange(bins, dtype=corners.dtype)[:, None] + (samples + 0.5) / count) * pitch
        )
        counts = (at >= -1) & (at <= extent) & (samples < count)
        inside = _linear(G.clip(at, 0, extent - 1))
        return [(_index(p, extent), G.where(counts, w / count, 0)) for p, w in inside]

    rows, columns = taps(1, output_height, x.shape[2]), taps(0, output_width, x.shape[3])
    crossed = [
        [(G.expand_dims(p, axes), G.expand_dims(w, axes)) for p, w in own]
        for own, axes in ((rows, (2, 4)), (columns, (1, 3)))
    ]
    return G.cast(G.sum(_interpolated(wide(x), along(images, 0, 5), crossed), (-2, -1)), x.dtype)
