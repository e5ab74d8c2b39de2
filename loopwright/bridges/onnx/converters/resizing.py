"""Converters for Resize and Upsample. They resize one axis at a time, with constant indices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Literal

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, along, gather_by_repeating, real, require
from loopwright.bridges.onnx.converters.indexing import gather
from loopwright.bridges.onnx.converters.operands import Ints, ints, static_value
from loopwright.bridges.onnx.converters.registry import converts
from loopwright.graph.ir.node import Array, is_float, valid_shape
from loopwright.graph.ops.binding import PRIMITIVES
from loopwright.ops.definitions.arguments import some_axes
from loopwright.ops.definitions.resizing import filter_taps

Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_TIE = np.float32(1e-6)  # ONNX Runtime treats a fraction this close to 0.5 as a tie


def _rounded(at: Array, rounding: Rounding) -> Array:
    below = np.floor(at)
    is_up = {
        "round_prefer_floor": at - below - 0.5 > _TIE,
        "round_prefer_ceil": at - below - 0.5 >= -_TIE,
        "floor": False,
        "ceil": at > below,
    }
    places: Array = below.astype(np.int64) + is_up[rounding]
    return places


def _sources(
    transformation: Transformation, extent: int, count: int, factor: float, crop: Sequence[float]
) -> Tensor:
    """Returns the input coordinate of each of `count` outputs. `crop` is (start, end) fractions.

    Each step rounds to float32, as in ONNX Runtime and PyTorch. The scale is a float32 too, so
    more precision would pick other pixels: 1 / float32(0.2) is 5 only in float32.
    """
    old, new, scale, start, end = np.array([extent, count, factor, *crop], np.float32)
    at = np.arange(count, dtype=np.float32)
    match transformation:
        case "asymmetric":
            return at / scale
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "half_pixel_symmetric":  # ONNX Runtime uses float64 for this sum alone
            offset = old / 2 * (1 - new / (scale * old))
            return (offset + (at.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)
        case "align_corners" | "pytorch_half_pixel" if count <= 1:
            return at
        case "align_corners":
            return at * (old - 1) / (new - 1)
        case "tf_crop_and_resize" if count <= 1:
            return at + (start + end) / 2 * (old - 1)
        case "tf_crop_and_resize":
            return start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
    return (at + 0.5) / scale - 0.5


@converts("Resize")
def resize(
    x: Tensor,
    roi: Tensor = None,
    scales: Tensor = None,
    sizes: Tensor = None,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    version: int,
    coordinate_transformation_mode: Transformation = "asymmetric",
    nearest_mode: Rounding = "floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    antialias: bool = False,
    axes: Ints = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
) -> Tensor:
    if version < 11:
        roi, scales = None, roi
    is_cropping = coordinate_transformation_mode == "tf_crop_and_resize"
    chosen = some_axes(axes, x.ndim)
    olds = [x.shape[d] for d in chosen]
    news, factors = _extents(olds, scales, sizes, keep_aspect_ratio_policy)
    if list(news) == olds and not is_cropping:  # as in ONNX Runtime and PyTorch, at any scale
        return x
    has_roi = is_cropping and roi is not None and roi.size
    crops = static_value(roi).reshape(2, -1).T.tolist() if has_roi else [(0, 1)] * len(olds)
    along_axes = zip(factors, chosen, olds, news, crops, strict=True)
    y = x if mode == "nearest" else real(x, "float32")
    outside = []
    # Shrinking first leaves less to do for the other axes.
    for scale, d, old, new, crop in sorted(along_axes, key=lambda axis: axis[0]):
        if scale == 1 and not is_cropping:
            continue
        at = _sources(coordinate_transformation_mode, old, new, scale, crop)
        if is_cropping:
            outside.append(along((at < 0) | (at > old - 1), d, x.ndim))
        if mode == "nearest":
            rounding: Rounding = "ceil" if version < 11 and scale < 1 else nearest_mode
            indices = _rounded(at, rounding).clip(0, old - 1)
            repeated = gather_by_repeating(y, [indices], d)
            y = gather(y, indices, axis=d) if repeated is None else repeated
        else:
            width = max(1 / scale, 1) if antialias else 1
            a = cubic_coeff_a if mode == "cubic" else None
            y = _filtered(y, d, at, width, a, exclude_outside)
    if mode != "nearest" and not is_float(x.dtype):
        y = G.clip(G.round(y), *map(float, (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)))
    y = G.cast(y, x.dtype)
    if outside:
        y = G.where(reduce(np.logical_or, outside), G.cast(extrapolation_value, x.dtype), y)
    return y


@converts("Upsample", since=7)
def upsample(x: Tensor, scales: Tensor, *, mode: Literal["nearest", "linear"]) -> Tensor:
    return resize(x, static_value(scales), mode=mode, version=10)


def _extents(
    olds: list[int], scales: Tensor, sizes: Tensor, policy: str
) -> tuple[tuple[int, ...], list[float]]:
    """Returns the new extents, and the scale of each."""
    has_scales, has_sizes = (x is not None and x.size > 0 for x in (scales, sizes))
    require(has_scales != has_sizes, "it needs either scales or sizes.")
    if has_scales:
        factors = static_value(scales).tolist()
        require(min(factors) > 0, f"its scales must be positive, got {factors}.")
        news = [int(np.float32(n) * np.float32(f)) for n, f in zip(olds, factors, strict=True)]
        return valid_shape(news), factors
    factors = [new / old if old else 1 for new, old in zip(ints(sizes), olds, strict=True)]
    if policy == "stretch":
        return valid_shape(ints(sizes)), factors
    factor = min(factors) if policy == "not_larger" else max(factors)
    news = [int(float(np.float32(n) * np.float32(factor)) + 0.5) for n in olds]
    return valid_shape(news), [factor] * len(olds)


def _filtered(
    x: Tensor, axis: int, at: Array, width: float, a: float | None, exclude_outside: bool
) -> Tensor:
    """Interpolates along `axis` at the coordinates `at`.

    The filter is cubic with the coefficient `a`, or linear if that is None. For antialiasing, it is
    `width` times as wide as usual.
    """
    below, extent = np.floor(at).astype(np.int64), x.shape[axis]
    taps = filter_taps(PRIMITIVES, at - below, a, width)
    places, weights = np.array([below + n for n in taps]), np.array(list(taps.values()))
    if exclude_outside:
        weights = weights * ((places >= 0) & (places < extent))
    weights = (weights / weights.sum(0)).astype(x.dtype)
    terms = [
        gather(x, tap.clip(0, extent - 1), axis=axis) * along(weight, axis, x.ndim)
        for tap, weight in zip(places, weights, strict=True)
        if weight.any() or not weight.size
    ]
    return reduce(G.add, terms)
