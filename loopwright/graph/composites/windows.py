"""Convolution and pooling, channels first, as products and reductions of sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from loopwright.errors import LoopwrightError
from loopwright.graph.composites.shapes import full, pad
from loopwright.graph.ir.node import Shape, Value, as_value, bind, integers, valid_shape
from loopwright.graph.ops import pointwise as p
from loopwright.graph.ops import reductions as r
from loopwright.graph.ops.products import contract
from loopwright.graph.ops.views import WINDOWS, Window, reshape
from loopwright.ops._arguments import per_dimension

Sizes = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]]
"""A number, or for each spatial dimension a number or a (before, after) pair."""


def windows(x: Any, taps: Sequence[int], stride: Sizes = 1, dilation: Sizes = 1) -> Value:
    """Windows along the last axes, which become their places. New last axes hold the taps."""
    value = as_value(x)
    return bind(WINDOWS, value, windows=_windows(value.ndim, taps, stride, dilation))


def overlap_add(x: Any, sizes: Sequence[int], stride: Sizes = 1, dilation: Sizes = 1) -> Value:
    """The adjoint of `windows`: adds each tap back to where it came from, in axes of `sizes`."""
    value, count = as_value(x), len(sizes)
    shape = valid_shape((*value.shape[: -2 * count], *sizes))
    along = _windows(len(shape), value.shape[-count:], stride, dilation)
    return bind(r.OVERLAP_ADD, value, windows=along, shape=shape)


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Value:
    """Correlates `x`, (batch, in, *spatial), with `weight`, (out, in / groups, *kernel)."""
    image, w = _operands(x, weight, groups, is_transposed=False)
    (outputs, depth, *kernel), rank = w.shape, w.ndim - 2
    image = pad(image, [(0, 0), (0, 0), *_pairs(padding, rank)])
    own = _channels(g=groups, o=outputs // groups, c=depth)
    image = reshape(image, (image.shape[0], *_pick(own, "gc").values(), *image.shape[2:]))
    places, taps = range(rank), range(rank, 2 * rank)
    sums = contract(
        windows(image, kernel, stride, dilation),
        ["n", *_pick(own, "gc"), *places, *taps],
        reshape(w, (*own.values(), *kernel)),
        [*own, *taps],
        ["n", *_pick(own, "go"), *places],
    )
    return _biased(reshape(sums, (sums.shape[0], outputs, *sums.shape[-rank:])), bias)


def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Value:
    """The adjoint of `conv`, for `weight` of shape (in, out / groups, *kernel).

    `padding` is cut off the output, and `output_padding` is added after it.
    """
    image, w = _operands(x, weight, groups, is_transposed=True)
    (inputs, width, *kernel), rank, batch = w.shape, w.ndim - 2, image.shape[0]
    own = _channels(g=groups, c=inputs // groups, o=width)
    places, taps = range(rank), range(rank, 2 * rank)
    terms = contract(
        reshape(image, (batch, *_pick(own, "gc").values(), *image.shape[2:])),
        ["n", *_pick(own, "gc"), *places],
        reshape(w, (*own.values(), *kernel)),
        [*own, *taps],
        ["n", *_pick(own, "go"), *places, *taps],
    )
    along = _windows(image.ndim, kernel, stride, dilation)
    sizes = [(image.shape[x.axis] - 1) * x.stride + x.span for x in along]
    whole = reshape(overlap_add(terms, sizes, stride, dilation), (batch, groups * width, *sizes))
    ends = zip(_pairs(padding, rank), _each(output_padding, rank, "output_padding"), strict=True)
    return _biased(pad(whole, [(0, 0), (0, 0), *((-a, more - b) for (a, b), more in ends)]), bias)


def max_pool(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Value:
    """The greatest element of each window. The stride defaults to the kernel."""
    value = as_value(x)
    pool = _Pool(value.shape, kernel_size, stride, padding, dilation, ceil_mode)
    return r.max(pool.windows(value, r.limit(value.dtype, upper=False)), pool.taps)


def avg_pool(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """The mean of each window. What `ceil_mode` adds past the padding never counts."""
    (value,) = p.unified([x], is_fractional=True)
    wide = r.working(value.dtype)
    pool = _Pool(value.shape, kernel_size, stride, padding, dilation, ceil_mode)
    totals = r.sum(pool.windows(p.cast(value, wide), 0), pool.taps)
    ones = full((1, 1, *value.shape[2:]), 1, wide)
    counts = r.sum(pool.windows(ones, int(count_include_pad), beyond=0), pool.taps)
    return p.cast(p.divide(totals, counts), value.dtype)


class _Pool:
    def __init__(
        self,
        shape: Shape,
        kernel: Sizes,
        stride: Sizes | None,
        padding: Padding,
        dilation: Sizes,
        ceil_mode: bool,
    ) -> None:
        if (rank := len(shape) - 2) < 1:
            raise LoopwrightError(f"pooling takes (batch, channels, *spatial), got {shape}.")
        steps = kernel if stride is None else stride
        self._along = _windows(len(shape), _each(kernel, rank, "the kernel"), steps, dilation)
        self._padding, self.taps = _pairs(padding, rank), range(-rank, 0)
        self._beyond = []  # for a last window that is partial, unless it is all padding
        along = []
        for window, (before, after) in zip(self._along, self._padding, strict=True):
            room = before + shape[window.axis] + after - window.span
            more = -room % window.stride
            is_useful = room + more < before + shape[window.axis]
            if ceil_mode and is_useful and room < 0 == room + more:  # a lone window is cut short
                extent = room + window.span
                window, more = window._replace(taps=-(-extent // window.dilation), stride=extent), 0
            along.append(window)
            self._beyond.append(more if ceil_mode and is_useful else 0)
        self._along = tuple(along)

    def windows(self, x: Value, border: Any, beyond: Any = None) -> Value:
        padded = pad(x, [(0, 0), (0, 0), *self._padding], value=border)
        widths = [(0, more) for more in (0, 0, *self._beyond)]
        padded = pad(padded, widths, value=border if beyond is None else beyond)
        return bind(WINDOWS, padded, windows=self._along)


def _windows(rank: int, taps: Sequence[int], stride: Sizes, dilation: Sizes) -> tuple[Window, ...]:
    sizes = integers(taps, "the kernel")
    steps = _each(stride, len(sizes), "stride"), _each(dilation, len(sizes), "dilation")
    if not 0 < len(sizes) <= rank or min(*sizes, *steps[0], *steps[1]) < 1:
        raise LoopwrightError(
            f"{rank} dimensions have no windows of {sizes}, stride {stride}, dilation {dilation}."
        )
    return tuple(map(Window, range(rank - len(sizes), rank), sizes, *steps))


def _each(value: Sizes, rank: int, what: str) -> tuple[int, ...]:
    return integers(per_dimension(value, rank, what), what)


def _pairs(padding: Padding, rank: int) -> list[tuple[int, ...]]:
    return [_each(item, 2, "padding") for item in per_dimension(padding, rank, "padding")]


def _operands(x: Any, weight: Any, groups: int, is_transposed: bool) -> tuple[Value, Value]:
    image, w = p.unified((x, weight))
    is_alike = image.ndim == w.ndim > 2 and integers(groups, "groups") > (0,)
    if (
        not is_alike
        or w.shape[0] % groups
        or image.shape[1] != (w.shape[0] if is_transposed else w.shape[1] * groups)
    ):
        raise LoopwrightError(
            f"an input of shape {image.shape} does not fit weights of shape {w.shape} with "
            f"groups={groups}."
        )
    return image, w


def _channels(**extents: int) -> dict[str, int]:
    """The groups, and the channels in and out of each. An extent of 1 needs no axis."""
    return {label: extent for label, extent in extents.items() if extent != 1}


def _pick(extents: dict[str, int], labels: str) -> dict[str, int]:
    return {label: extents[label] for label in labels if label in extents}


def _biased(x: Value, bias: Any) -> Value:
    if bias is None:
        return x
    return p.add(x, reshape(p.cast(bias, x.dtype), (x.shape[1], *[1] * (x.ndim - 2))))
