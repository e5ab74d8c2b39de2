"""Resizes images and volumes, one axis at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Literal, get_args

from loopwright.errors import LoopwrightError
from loopwright.ops.definitions.arguments import Axes, described, listed, some_axes
from loopwright.ops.definitions.extents import extent, greatest, same, surely
from loopwright.ops.definitions.namespace import Array, Extent, Namespace, Value
from loopwright.ops.definitions.precision import element_type, floating, working

Interpolation = Literal["nearest", "linear", "cubic"]
Coordinates = Literal["half_pixel", "align_corners", "asymmetric"]

_CUBIC = -0.75  # the coefficient of PyTorch, OpenCV and ONNX


def resize(
    xp: Namespace,
    x: Array,
    size: Extent | Sequence[Extent],
    mode: Interpolation = "linear",
    coordinates: Coordinates = "half_pixel",
    axes: Axes = None,
) -> Value:
    """Resamples `axes`, by default the last ones, to the extents in `size`. Edges repeat.

    Output i of `new` lies at this position among the `old` inputs:

        "half_pixel"     (i + 0.5) * old / new - 0.5
        "align_corners"  i * (old - 1) / (new - 1)
        "asymmetric"     i * old / new

    "nearest" rounds it half up or, if it is "asymmetric", down. Integers keep their type: they
    are interpolated as floats, rounded and saturated.
    """
    _require_one_of(mode, get_args(Interpolation), "mode")
    _require_one_of(coordinates, get_args(Coordinates), "coordinates")
    changes, dtype = _changes(x, size, axes), element_type(x.dtype)
    if mode == "nearest" or not changes:
        for d, new in changes:
            top, bottom = _positions(xp, x.shape[d], new, coordinates)
            if coordinates != "asymmetric":
                top, bottom = 2 * top + bottom, 2 * bottom
            x = _taken(xp, x, xp.floor_divide(top, bottom), d)
        return x
    if dtype.kind == "bool":
        raise LoopwrightError(f'{described(x)} is bool, so it needs mode="nearest".')
    wide = working(floating(dtype)) if dtype.is_float or dtype.bits <= 16 else "float64"
    y = xp.cast(x, wide)
    for n, (d, new) in enumerate(changes):
        y = xp.stage(y, f"axis{changes[n - 1][0]}") if n else y
        top, bottom = _positions(xp, x.shape[d], new, coordinates)
        fraction = xp.stage(xp.cast(xp.mod(top, bottom), wide) / bottom, f"fraction{d}")
        along = xp.reshape(fraction, (new, *[1] * (x.ndim - 1 - d)))
        taps = filter_taps(xp, along, _CUBIC if mode == "cubic" else None)
        below = xp.floor_divide(top, bottom)
        terms = [_taken(xp, y, below + offset, d) * weight for offset, weight in taps.items()]
        y = functools.reduce(xp.add, terms)
    return xp.cast(y if dtype.is_float else xp.round(y), dtype)


def filter_taps(
    xp: Namespace, fraction: Value, a: float | None, width: float = 1
) -> dict[int, Value]:
    """Returns the weight of the sample at each offset, for a point `fraction` past offset 0.

    The filter is cubic with the coefficient `a`, or linear if that is None. For antialiasing, it is
    `width` times as wide as usual, and its weights then need normalizing.
    """
    if a is None and width == 1:
        return {0: 1 - fraction, 1: fraction}
    reach = math.ceil((1 if a is None else 2) * width)
    distances = {n: xp.abs(fraction - n) / width for n in range(1 - reach, reach + 1)}
    return {n: xp.maximum(1 - d, 0) if a is None else cubic(xp, d, a) for n, d in distances.items()}


def cubic(xp: Namespace, distance: Value, a: float) -> Value:
    """Returns the weight of a sample in cubic interpolation. It is zero from a distance of 2 on."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return xp.where(xp.less_equal(distance, 1), near, xp.where(distance < 2, far, 0))


def _require_one_of(given: object, choices: Sequence[str], what: str) -> None:
    if not isinstance(given, str) or given not in choices:
        raise LoopwrightError(f"{what} must be one of {', '.join(choices)}, got {given!r}.")


def _changes(x: Array, size: object, axes: Axes) -> list[tuple[int, Extent]]:
    """Returns (axis, new extent) for each axis that changes, in the order to resize them."""
    news = [extent(n, "each size") for n in listed(size)]
    chosen = some_axes(range(x.ndim)[-len(news) :] if axes is None else axes, x.ndim)
    if len(chosen) != len(news):
        raise LoopwrightError(f"size needs an extent for each of the axes {chosen}, got {size!r}.")
    changes = [(d, n) for d, n in zip(chosen, news, strict=True) if not same(x.shape[d], n)]
    if any(surely(n < 0) or same(x.shape[d], 0) for d, n in changes):
        raise LoopwrightError(f"cannot resize {described(x)} to {size}.")
    # An inner axis needs gathers, so it goes when the array is smallest.
    return sorted(changes, key=lambda c: (0, c[0]) if surely(c[1] < x.shape[c[0]]) else (1, -c[0]))


def _positions(
    xp: Namespace, old: Extent, new: Extent, coordinates: Coordinates
) -> tuple[Value, Extent]:
    """Returns the position of each output as an exact fraction: numerators, and a denominator."""
    step, start, bottom = {
        "half_pixel": (2 * old, old - new, 2 * new),
        "align_corners": (old - 1, 0, new - 1),
        "asymmetric": (old, 0, new),
    }[coordinates]
    parts = [extent(step), extent(start), greatest(bottom, 1)]
    if len(whole := [int(n) for n in parts if isinstance(n, int)]) == len(parts):
        parts = [n // math.gcd(*whole) for n in whole]
    return xp.arange(new) * parts[0] + parts[1], parts[2]


def _taken(xp: Namespace, x: Value, places: Value, axis: int) -> Value:
    return xp.gather(x, [xp.minimum(xp.maximum(places, 0), x.shape[axis] - 1)], axis)
