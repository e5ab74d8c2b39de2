"""Convolutions, channels first, with PyTorch's weight layouts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from loopwright.errors import LoopwrightError
from loopwright.ir.sizes import mismatch_error
from loopwright.ops.definitions.arguments import described, integer, integers, require_rank
from loopwright.ops.definitions.extents import extent, mismatch, quotient, same, same_shape, surely
from loopwright.ops.definitions.namespace import Array, Extent, Namespace, Term, Value
from loopwright.ops.definitions.windows import (
    Padding,
    Sizes,
    explicit_padding,
    input_padding,
    last_windows,
    padded,
    spatial_rank,
)


def conv(
    xp: Namespace,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Value:
    """Correlates `x`, (batch, in, *spatial), with `weight`, (out, in / groups, *kernel).

    `padding` is a number, a number or a (before, after) pair for each dimension, "valid" for none,
    or "same" for an output of ceil(size / stride).
    """
    x, weight, bias = _operands(xp, x, weight, bias, groups, is_transposed=False)
    (outputs, depth, *kernel), batch, rank = weight.shape, x.shape[0], x.ndim - 2
    own = _channel_axes(g=groups, o=extent(outputs // groups), c=depth)
    channels = _pick(own, "gc").values()
    windows = last_windows(1 + len(channels) + rank, kernel, stride, dilation)
    image = padded(xp, x, input_padding(x, windows, padding), 0)
    image = xp.windows(xp.reshape(image, (batch, *channels, *image.shape[2:])), windows)
    places, taps = range(rank), ["k"] if rank == 1 else [f"k{d}" for d in range(rank)]
    sums = xp.contract(
        [
            Term(image, ["n", *_pick(own, "gc"), *places, *taps]),
            Term(xp.reshape(weight, (*own.values(), *kernel)), [*own, *taps]),
        ],
        ["n", *_pick(own, "go"), *places],
    )
    if "g" in own and "o" in own:  # with an axis of its own, the group takes no division to find
        sums = xp.stage(sums, "groups")
    return _biased(xp, xp.reshape(sums, (batch, outputs, *sums.shape[-rank:])), bias, x.dtype)


def _of_rank(rank: int, layout: str) -> Callable[..., Value]:
    @functools.wraps(conv)
    def fixed(xp: Namespace, x: Array, *args: Any, **options: Any) -> Value:
        require_rank(x, rank + 2, f"(batch, channels, {layout})", most=rank + 2)
        return conv(xp, x, *args, **options)

    fixed.__name__, fixed.__doc__ = f"conv{rank}d", f"`conv` of (batch, channels, {layout})."
    return fixed


conv1d = _of_rank(1, "width")
conv2d = _of_rank(2, "height, width")
conv3d = _of_rank(3, "depth, height, width")


def conv_transpose(
    xp: Namespace,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Value:
    """The adjoint of `conv`, for `weight` of shape (in, out / groups, *kernel).

    `padding` is cut off the output, and "same" leaves size * stride. `output_padding` is added
    after it.
    """
    x, weight, bias = _operands(xp, x, weight, bias, groups, is_transposed=True)
    (inputs, width, *kernel), (batch, _, *spatial), rank = weight.shape, x.shape, x.ndim - 2
    own = _channel_axes(g=groups, c=extent(inputs // groups), o=width)
    places, taps = range(rank), range(rank, 2 * rank)
    # Each input meets each tap once. Zeros between or around the inputs would make an infinity NaN.
    image = xp.reshape(x, (batch, *_pick(own, "gc").values(), *spatial))
    terms = xp.contract(
        [
            Term(image, ["n", *_pick(own, "gc"), *places]),
            Term(xp.reshape(weight, (*own.values(), *kernel)), [*own, *taps]),
        ],
        ["n", *_pick(own, "go"), *places, *taps],
    )
    first = terms.ndim - 2 * rank
    terms = xp.stage(terms, "taps", [*range(first), *(first + d for d in (*taps, *places))])
    windows = last_windows(first + rank, kernel, stride, dilation)
    sizes = [extent((n - 1) * w.stride + w.span) for n, w in zip(spatial, windows, strict=True)]
    whole = xp.overlap_add(terms, windows, (*terms.shape[:first], *sizes))

    extras = integers(output_padding, rank, "output_padding", 0)
    surplus = [sizes[d] + extras[d] - spatial[d] * windows[d].stride for d in range(rank)]
    cuts = zip(explicit_padding(padding, surplus, least=None), extras, strict=True)
    widths = [(-before, extra - after) for (before, after), extra in cuts]
    if any(surely(size + sum(pair) < 1) for size, pair in zip(sizes, widths, strict=True)):
        raise LoopwrightError(f"padding {padding} leaves nothing of an output of {tuple(sizes)}.")
    whole = xp.reshape(whole, (batch, groups * width, *sizes))
    return _biased(xp, xp.pad(whole, [(0, 0), (0, 0), *widths], 0), bias, x.dtype)


def _operands(
    xp: Namespace, x: Array, weight: Array, bias: Array | None, groups: int, is_transposed: bool
) -> list[Value]:
    """Checks that the three operands fit each other, and returns them in their common type."""
    layout = "(in, out / groups, *kernel)" if is_transposed else "(out, in / groups, *kernel)"
    require_rank(weight, x.ndim, f"{layout}, with a kernel of {spatial_rank(x)}", most=x.ndim)
    if quotient(weight.shape[0], integer(groups, "groups", 1)) is None:
        raise LoopwrightError(
            f"axis 0 of {described(weight)} does not divide into {groups} groups."
        )
    channels = weight.shape[0], extent(weight.shape[1] * groups)
    inputs, outputs = channels if is_transposed else channels[::-1]
    if not same(x.shape[1], inputs):
        problem = f"{described(x)} does not have the channels that {described(weight)} takes"
        raise mismatch(f"{problem} with groups={groups}", x.shape[1], inputs)
    if bias is not None and not same_shape(bias.shape, (outputs,)):
        problem = f"{described(bias)} must have the shape ({outputs},) to be the bias."
        raise mismatch_error(problem, zip(bias.shape, (outputs,), strict=False))
    return [*xp.promote((x, weight)), None] if bias is None else xp.promote((x, weight, bias))


def _channel_axes(**extents: Extent) -> dict[str, Extent]:
    """Returns which of the groups, input channels and output channels need an axis."""
    return {label: size for label, size in extents.items() if not same(size, 1)}


def _pick(extents: dict[str, Extent], labels: str) -> dict[str, Extent]:
    return {label: extents[label] for label in labels if label in extents}


def _biased(xp: Namespace, x: Value, bias: Value, dtype: object) -> Value:
    if bias is not None:
        x = xp.add(x, xp.reshape(xp.cast(bias, x.dtype), (x.shape[1], *[1] * (x.ndim - 2))))
    return xp.cast(x, dtype)
