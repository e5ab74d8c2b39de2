"""The mean, the variance, and the normalizations that are made of them."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

from loopwright.errors import LoopwrightError
from loopwright.ops.definitions.arguments import (
    Axes,
    described,
    integer,
    require_rank,
    some_axes,
)
from loopwright.ops.definitions.extents import product, quotient, replaced, require_broadcasts
from loopwright.ops.definitions.namespace import Array, Namespace, Scalar, Value
from loopwright.ops.definitions.precision import rounded_once


def stage_rows(xp: Namespace, x: Value, axes: Sequence[int], name: str) -> Value:
    """Stores a value that was reduced along `axes`, in a stage that does not have those axes."""
    return xp.stage(x, name, [d for d in range(x.ndim) if d not in axes])


@rounded_once
def mean(xp: Namespace, x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The mean along `axis`. Integers give a float32."""
    axes = some_axes(axis, x.ndim)
    return xp.divide(xp.sum(x, axes, keepdims), product(x.shape[d] for d in axes))


@rounded_once
def var(
    xp: Namespace, x: Value, axis: Axes = None, keepdims: bool = False, ddof: float = 0
) -> Value:
    """The sum of the squared differences from the mean, divided by their count less `ddof`."""
    axes = some_axes(axis, x.ndim)
    centered, count = _centered(xp, x, axes), xp.cast(product(x.shape[d] for d in axes), x.dtype)
    freedom = xp.maximum(xp.subtract(count, ddof), 0)
    return xp.divide(xp.sum(centered * centered, axes, keepdims), freedom)


@rounded_once
def layer_norm(
    xp: Namespace,
    x: Value,
    weight: Array | Scalar | None = None,
    bias: Array | Scalar | None = None,
    axis: Axes = -1,
    eps: float = 1e-5,
) -> Value:
    """Standardizes along a tuple of axes, or along all axes from the int `axis` on.

    `weight` and `bias` broadcast to `x`.
    """
    return _affine(xp, _standardized(xp, x, _norm_axes(axis, x.ndim), eps), weight, bias)


@rounded_once
def rms_norm(
    xp: Namespace,
    x: Value,
    weight: Array | Scalar | None = None,
    axis: Axes = -1,
    eps: float = 1e-5,
) -> Value:
    """Divides by the root mean square. `axis` and `weight` are as for `layer_norm`."""
    return _affine(xp, _over_rms(xp, x, _norm_axes(axis, x.ndim), eps), weight, None)


@rounded_once
def group_norm(
    xp: Namespace,
    x: Value,
    groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Value:
    """Standardizes each group of channels of each sample. `weight` and `bias` are per channel."""
    require_rank(x, 2, "(batch, channels, ...)")
    if (width := quotient(x.shape[1], integer(groups, "groups", 1))) is None:
        raise LoopwrightError(f"the channels of {described(x)} do not divide into {groups} groups.")
    grouped = xp.reshape(x, replaced(x.shape, 1, groups, width))
    standard = xp.reshape(_standardized(xp, grouped, range(2, x.ndim + 1), eps), x.shape)
    return _affine(xp, standard, _per_channel(xp, weight, x), _per_channel(xp, bias, x))


@rounded_once
def instance_norm(
    xp: Namespace,
    x: Value,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Value:
    """Standardizes each channel of each sample. `weight` and `bias` are per channel."""
    require_rank(x, 3, "(batch, channels) and at least one more")
    standard = _standardized(xp, x, range(2, x.ndim), eps)
    return _affine(xp, standard, _per_channel(xp, weight, x), _per_channel(xp, bias, x))


@rounded_once
def batch_norm(
    xp: Namespace,
    x: Value,
    mean: Array | Scalar,
    var: Array | Scalar,
    weight: Array | Scalar | None = None,
    bias: Array | Scalar | None = None,
    eps: float = 1e-5,
) -> Value:
    """Standardizes each channel, which is axis 1, by a given mean and variance, as in inference."""
    scale = 1 / xp.sqrt(xp.add(_per_channel(xp, var, x), eps))
    scale = scale if weight is None else scale * _per_channel(xp, weight, x)
    centered = x - _per_channel(xp, mean, x)
    return _affine(xp, centered, xp.stage(scale, "rsqrt", [0]), _per_channel(xp, bias, x))


def _norm_axes(axis: Axes, rank: int) -> Sequence[int]:
    axes = some_axes(axis, rank)
    return range(axes[0], rank) if isinstance(axis, numbers.Integral) else axes


def _centered(xp: Namespace, x: Value, axes: Sequence[int]) -> Value:
    return x - stage_rows(xp, xp.center(x, axes), axes, "mean")


def _over_rms(xp: Namespace, x: Value, axes: Sequence[int], eps: float) -> Value:
    """Divides `x` by its root mean square, with one square root and one division per row."""
    square = stage_rows(xp, mean(xp, x * x, axes, True), axes, "var")
    return x * stage_rows(xp, 1 / xp.sqrt(square + eps), axes, "rsqrt")


def _standardized(xp: Namespace, x: Value, axes: Sequence[int], eps: float) -> Value:
    return _over_rms(xp, _centered(xp, x, axes), axes, eps)


def _per_channel(xp: Namespace, given: Value, x: Value) -> Value:
    """Reshapes one number per channel so that it broadcasts along axis 1 of `x`. None stays."""
    if given is None:
        return None
    given = xp.cast(given, x.dtype)
    require_broadcasts(flat := xp.reshape(given, [product(given.shape)]), x.shape[1:2] or (1,))
    return xp.reshape(flat, (*flat.shape, *[1] * (x.ndim - 2)))


def _affine(xp: Namespace, x: Value, weight: Value, bias: Value) -> Value:
    """Returns `x * weight + bias` in the shape and type of `x`. Either may be None."""
    for apply, given in ((xp.multiply, weight), (xp.add, bias)):
        if given is not None:
            require_broadcasts(parameter := xp.cast(given, x.dtype), x.shape)
            x = apply(x, parameter)
    return x
