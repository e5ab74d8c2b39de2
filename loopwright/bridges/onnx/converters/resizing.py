"""Converters for Resize and Upsample. They resize one axis at a time.

With fixed sizes and scales, the indices and the weights are constants. Otherwise the same formulas
give nodes, which compute them in each run.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import (
    Tensor,
    along,
    gather_by_repeating,
    real,
    require,
    require_shape,
)
from loopwright.bridges.onnx.converters.indexing import gather
from loopwright.bridges.onnx.converters.operands import Ints, extent, extents, select
from loopwright.bridges.onnx.converters.registry import Assume, converts
from loopwright.graph.ir.node import Node, is_float, is_symbolic, valid_shape
from loopwright.graph.ops.binding import PRIMITIVES
from loopwright.graph.passes.size_ratios import known_floats, rounded_sizes
from loopwright.ir.sizes import Dim, divided, equal, estimate, maximum
from loopwright.ops.definitions.arguments import some_axes
from loopwright.ops.definitions.resizing import cubic, filter_taps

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

_CORNERS = "align_corners", "tf_crop_and_resize"
_TIE = np.float32(1e-6)  # ONNX Runtime treats a fraction this close to 0.5 as a tie


class _Axis(NamedTuple):
    """An axis to resize."""

    number: int
    old: Dim
    new: Dim
    scale: Any  # a Python number, or a float32 node
    crop: Sequence[Tensor] = (0, 1)  # the start and the end, as fractions

    @property
    def likely_scale(self) -> float:
        is_known = not isinstance(self.scale, Node)
        return self.scale if is_known else estimate(self.new) / max(estimate(self.old), 1)


def _float(x: Any) -> Tensor:
    return G.cast(x, "float32")


def _rounded(at: Tensor, rounding: Rounding) -> Tensor:
    below = G.floor(at)
    if rounding == "floor":
        return G.cast(below, "int64")
    is_up = {
        "round_prefer_floor": at - below - 0.5 > _TIE,
        "round_prefer_ceil": at - below - 0.5 >= -_TIE,
        "ceil": at > below,
    }
    return G.add(G.cast(below, "int64"), is_up[rounding])


def _sources(transformation: Transformation, axis: _Axis) -> Tensor:
    """Returns the input coordinate of each output.

    Each step rounds to float32, as in ONNX Runtime and PyTorch. The scale is a float32 too, so
    more precision would pick other pixels: 1 / float32(0.2) is 5 only in float32.
    """
    old, new, scale, start, end = map(_float, (axis.old, axis.new, axis.scale, *axis.crop))
    at, is_spread = _float(G.arange(axis.new)), G.less(1, axis.new)
    match transformation:
        case "asymmetric":
            return at / scale
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "half_pixel_symmetric":  # ONNX Runtime uses float64 for this sum alone
            offset = old / 2 * (1 - new / (scale * old))
            return _float(offset + (G.cast(at, "float64") + 0.5) / scale - 0.5)
        case "pytorch_half_pixel":
            return select(is_spread, (at + 0.5) / scale - 0.5, at)
        case "align_corners":
            return select(is_spread, at * (old - 1) / (new - 1), at)
        case "tf_crop_and_resize":
            spread = start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
            return select(is_spread, spread, at + (start + end) / 2 * (old - 1))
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
    assume: Assume,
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
    transformation, chosen = coordinate_transformation_mode, some_axes(axes, x.ndim)
    is_cropping = transformation == "tf_crop_and_resize"
    changes = _axes(x, chosen, scales, sizes, keep_aspect_ratio_policy, assume)
    if is_cropping and roi is not None and roi.size != 0:
        ends = G.reshape(roi, (2, len(chosen)))
        changes = [own._replace(crop=(ends[0, n], ends[1, n])) for n, own in enumerate(changes)]
    elif not is_cropping and all(own.new == own.old for own in changes):
        return x  # as in ONNX Runtime and PyTorch, at any scale
    y = x if mode == "nearest" else real(x, "float32")
    outside = []
    # Shrinking first leaves less to do for the other axes.
    for axis in sorted(changes, key=lambda axis: axis.likely_scale):
        d, old, new, scale, _ = axis
        if scale == 1 and not is_cropping:
            continue
        if (
            d == 0
            and x.ndim > 3
            and mode != "nearest"
            and sizes is not None
            and is_symbolic((old, new))
        ):
            require_shape((old,), (new,), "it interpolates between the images of a batch.")
        at, is_kept = _sources(transformation, axis), None if is_cropping else _keeps(axis, changes)
        at = at if is_kept is None else G.where(is_kept, _float(G.arange(new)), at)
        if is_cropping:
            outside.append(along((at < 0) | G.greater(at, old - 1), d, x.ndim))
        if mode != "nearest":
            a = cubic_coeff_a if mode == "cubic" else None
            y = _filtered(y, d, at, _width(scale) if antialias else 1, a, exclude_outside, is_kept)
        elif version < 11 and isinstance(scale, Node):
            y = _picked(y, d, G.where(scale < 1, _rounded(at, "ceil"), _rounded(at, "floor")))
        elif _repeats(transformation, nearest_mode, axis):
            y = G.repeat(y, int(scale), d)
        else:
            y = _picked(y, d, _rounded(at, "ceil" if version < 11 and scale < 1 else nearest_mode))
    if mode != "nearest" and not is_float(x.dtype):
        y = G.clip(G.round(y), *map(float, (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)))
    y = G.cast(y, x.dtype)
    if outside:
        y = G.where(reduce(G.bitwise_or, outside), G.cast(extrapolation_value, x.dtype), y)
    return y


@converts("Upsample", since=7)
def upsample(
    x: Tensor, scales: Tensor, *, mode: Literal["nearest", "linear"], assume: Assume
) -> Tensor:
    given = scales if isinstance(scales, Node) else np.asarray(scales)
    return resize(x, given, mode=mode, version=10, assume=assume)


def _axes(
    x: Tensor, chosen: Sequence[int], scales: Tensor, sizes: Tensor, policy: str, assume: Assume
) -> list[_Axis]:
    """Finds the new extent and the scale of each of the `chosen` axes."""
    has_scales, has_sizes = (own is not None and own.size != 0 for own in (scales, sizes))
    require(has_scales != has_sizes, "it needs either scales or sizes.")
    olds, given = [x.shape[d] for d in chosen], scales if has_scales else sizes
    require_shape(given.shape, (len(olds),), f"it resizes {len(olds)} axes, got {given.shape}.")

    def whole(value: Tensor) -> Dim:
        return extent(rounded_sizes(G.cast(value, "int64"), assume), "resized")

    if has_scales:
        factors: list[Any] = [
            scales[n] if f is None else f for n, f in enumerate(known_floats(scales))
        ]
        is_positive = all(isinstance(f, Node) or f > 0 for f in factors)
        require(is_positive, f"its scales must be positive, got {factors}.")
        pairs = zip(olds, factors, strict=True)
        news = [n if f == 1 else whole(_float(n) * _float(f)) for n, f in pairs]
    else:
        news = extents(sizes, "resized")
        factors = [_scale(*pair) for pair in zip(olds, news, strict=True)]
    if has_sizes and policy != "stretch":
        if any(isinstance(f, Node) for f in factors):
            factor = reduce(G.minimum if policy == "not_larger" else G.maximum, factors)
        else:
            factor = min(factors) if policy == "not_larger" else max(factors)
        news = [whole(G.cast(_float(n) * _float(factor), "float64") + 0.5) for n in olds]
        factors = [factor] * len(olds)
    return list(map(_Axis, chosen, olds, valid_shape(news), factors))


def _scale(old: Dim, new: Dim) -> Any:
    if isinstance(old, int) and isinstance(new, int):
        return new / old if old else 1
    if isinstance(multiple := divided(new, old), int) and multiple > 0:
        return multiple
    return G.where(G.equal(old, 0), 1, _float(new) / _float(maximum(old, 1)))


def _keeps(axis: _Axis, changes: Sequence[_Axis]) -> Tensor:
    """Returns whether a run leaves an axis as it is, or None if no run does.

    It does if the scale is 1, or if no axis changes its extent.
    """
    tests = [G.equal(axis.scale, 1)] if isinstance(axis.scale, Node) else []
    moving = [own for own in changes if own.new != own.old]
    surely_change = (
        equal(own.new, own.old) is False or (not isinstance(own.scale, Node) and own.scale >= 2)
        for own in moving
    )
    if not any(surely_change):
        tests.append(reduce(G.bitwise_and, [G.equal(own.new, own.old) for own in moving]))
    return reduce(G.bitwise_or, tests) if tests else None


def _repeats(transformation: Transformation, rounding: Rounding, axis: _Axis) -> bool:
    """Whether the nearest inputs along a symbolic axis are such as 0, 0, 1, 1, at any extent."""
    if isinstance(axis.scale, Node) or not is_symbolic(axis.old):
        return False
    count = int(axis.scale)
    if count != axis.scale or axis.new != count * axis.old or transformation in _CORNERS:
        return False
    # The other transformations treat each input alike, so one that is not at an edge tells.
    places = _rounded(_sources(transformation, _Axis(0, 3, 3 * count, count)), rounding)
    return bool((places[count : 2 * count] == 1).all())


def _picked(x: Tensor, axis: int, places: Tensor) -> Tensor:
    indices = G.clip(places, 0, x.shape[axis] - 1)
    repeated = gather_by_repeating(x, [indices], axis)
    return gather(x, indices, axis=axis) if repeated is None else repeated


def _width(scale: Any) -> Any:
    """Returns how many times as wide as usual a filter is for antialiasing."""
    if isinstance(scale, Node):
        return G.where(scale > 0, G.maximum(1 / scale, 1), 1)
    return max(1 / scale, 1)


def _filtered(
    x: Tensor,
    axis: int,
    at: Tensor,
    width: Any,
    a: float | None,
    exclude_outside: bool,
    is_kept: Tensor,
) -> Tensor:
    """Interpolates along `axis` at the coordinates `at`.

    The filter is cubic with the coefficient `a`, or linear if that is None. For antialiasing, it is
    `width` times as wide as usual. If `is_kept`, the result is `x`, even next to an infinity.
    """
    below, length = G.cast(G.floor(at), "int64"), x.shape[axis]
    precise = x.dtype if isinstance(at, Node) else "float64"
    fraction = G.cast(at, precise) - G.cast(below, precise)

    def if_read(offset: Any, value: Tensor) -> Tensor:
        is_always = is_kept is None or (isinstance(offset, int) and offset == 0)
        return value if is_always else G.where(is_kept & G.not_equal(offset, 0), 0, value)

    def counted(offset: Any, place: Tensor, weight: Tensor) -> Tensor:
        is_inside = (place >= 0) & G.less(place, length)
        return if_read(offset, weight * is_inside if exclude_outside else weight)

    if isinstance(width, Node):  # the number of taps is symbolic, so they get an axis
        reach = extent(G.cast(G.ceil((1 if a is None else 2) * width), "int64"), "reach")
        offsets = G.add(G.arange(2 * reach), 1 - reach)
        places, gaps = below[:, None] + offsets, G.abs(fraction[:, None] - offsets) / width
        shares = G.maximum(1 - gaps, 0) if a is None else cubic(PRIMITIVES, gaps, a)
        shares, rest = counted(offsets, places, shares), [1] * (x.ndim - axis - 1)
        shares = G.reshape(shares / G.sum(shares, 1, True), (*shares.shape, *rest))
        products = G.take(x, G.clip(places, 0, length - 1), axis) * shares
        return G.sum(if_read(G.reshape(offsets, (2 * reach, *rest)), products), axis + 1)
    taps = filter_taps(PRIMITIVES, fraction, a, width)
    weights = {n: counted(n, below + n, weight) for n, weight in taps.items()}
    total = reduce(G.add, weights.values())
    weights = {n: G.cast(weight / total, x.dtype) for n, weight in weights.items()}
    terms = [
        if_read(n, gather(x, G.clip(below + n, 0, length - 1), axis=axis) * along(w, axis, x.ndim))
        for n, w in weights.items()
        if isinstance(w, Node) or w.any() or not w.size
    ]
    return reduce(G.add, terms)
