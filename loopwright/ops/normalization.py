"""Normalizations: the mean, then the variance of the differences, then one rsqrt for each row."""

from __future__ import annotations

from loopwright import te
from loopwright.dtypes import DType
from loopwright.errors import LoopwrightError
from loopwright.ir import Expr, Tensor
from loopwright.ops._arguments import checked, described, integer, one_axis, require_rank
from loopwright.ops._extents import Index, at, quotient, replaced, require_broadcasts
from loopwright.ops._precision import floating, working
from loopwright.ops._stages import Element, Rows, reader, squared, stage

_CHANNEL = slice(1, 2)


@checked
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    axis: int = -1,
    eps: float = 1e-5,
    *,
    name: str = "layer_norm",
) -> Tensor:
    """Standardizes over the axes from `axis` on. `weight` and `bias` broadcast to those."""
    first = one_axis(axis, x.ndim)
    standard = _standardized(reader(x, _wide(x)), Rows(x.shape, range(first, x.ndim)), eps, name)
    return _affine(x, standard, weight, bias, slice(first, None), name)


@checked
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    axis: int = -1,
    eps: float = 1e-5,
    *,
    name: str = "rms_norm",
) -> Tensor:
    """Divides by the root mean square over the axes from `axis` on."""
    first = one_axis(axis, x.ndim)
    scaled = _scaled(reader(x, _wide(x)), Rows(x.shape, range(first, x.ndim)), eps, name)
    return _affine(x, scaled, weight, None, slice(first, None), name)


@checked
def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    name: str = "group_norm",
) -> Tensor:
    """Standardizes each group of channels of each sample. `weight` and `bias` are per channel."""
    require_rank(x, 2, "(batch, channels, ...)")
    if (width := quotient(x.shape[1], integer(groups, "groups", 1))) is None:
        raise LoopwrightError(f"the channels of {described(x)} do not divide into {groups} groups.")
    rows = Rows(replaced(x.shape, 1, groups, width), range(2, x.ndim + 1))

    def grouped(i: Index) -> Expr:
        return x(i[0], i[1] * width + i[2], *i[3:]).astype(_wide(x))

    standard = _standardized(grouped, rows, eps, name)

    def ungrouped(i: Index) -> Expr:
        return standard(replaced(i, 1, i[1] // width, i[1] % width))

    return _affine(x, ungrouped, weight, bias, _CHANNEL, name)


@checked
def instance_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    name: str = "instance_norm",
) -> Tensor:
    """Standardizes each channel of each sample. `weight` and `bias` are per channel."""
    require_rank(x, 3, "(batch, channels) and at least one more")
    standard = _standardized(reader(x, _wide(x)), Rows(x.shape, range(2, x.ndim)), eps, name)
    return _affine(x, standard, weight, bias, _CHANNEL, name)


@checked
def batch_norm(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    name: str = "batch_norm",
) -> Tensor:
    """Standardizes each channel by a given mean and variance, as in inference."""
    require_rank(x, 2, "(batch, channels, ...)")
    for statistic in (mean, var):
        require_broadcasts(statistic, x.shape[_CHANNEL])
    wide = _wide(x)
    scale = stage(var.shape, lambda i: te.rsqrt(var(*i).astype(wide) + eps), f"{name}.rsqrt")

    def standard(i: Index) -> Expr:
        return (x(*i).astype(wide) - at(mean, i[_CHANNEL]).astype(wide)) * at(scale, i[_CHANNEL])

    return _affine(x, standard, weight, bias, _CHANNEL, name)


def _wide(x: Tensor) -> DType:
    return working(floating(x.type))


def _standardized(value: Element, rows: Rows, eps: float, name: str) -> Element:
    return _scaled(rows.centered(value, f"{name}.mean"), rows, eps, name)


def _scaled(value: Element, rows: Rows, eps: float, name: str) -> Element:
    """`value` over the root mean square of its row."""
    square = rows.mean(squared(value), f"{name}.var")
    scale = stage(square.shape, lambda row: te.rsqrt(square(*row) + eps), f"{name}.rsqrt")
    return lambda index: value(index) * scale(*rows.of(index))


def _affine(
    x: Tensor, value: Element, weight: Tensor | None, bias: Tensor | None, axes: slice, name: str
) -> Tensor:
    """`value * weight + bias`, in the shape and type of `x`. The two vary along `axes` only."""
    for parameter in (weight, bias):
        if parameter is not None:
            require_broadcasts(parameter, x.shape[axes])

    def element(index: Index) -> Expr:
        result = value(index)
        if weight is not None:
            result *= at(weight, index[axes]).astype(result.type)
        if bias is not None:
            result += at(bias, index[axes]).astype(result.type)
        return result.astype(floating(x.type))

    return stage(x.shape, element, name)
