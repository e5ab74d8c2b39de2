"""The geometry of sliding windows, which convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from loopwright.errors import LoopwrightError
from loopwright.ir.sizes import Size
from loopwright.ops.definitions.arguments import (
    integer,
    integers,
    listed,
    per_dimension,
    require_rank,
)
from loopwright.ops.definitions.extents import ceildiv, extent, greatest, replaced, same, surely
from loopwright.ops.definitions.namespace import (
    Array,
    Extent,
    Namespace,
    Scalar,
    Shape,
    Value,
    Widths,
    Window,
)

Sizes = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]] | Literal["same", "valid"]


def spatial_rank(x: Array) -> int:
    """Returns how many dimensions follow the batch and the channels."""
    require_rank(x, 3, "(batch, channels) and at least one spatial one")
    return x.ndim - 2


def last_windows(
    rank: int, kernel: Sequence[Extent], stride: Sizes, dilation: Sizes
) -> tuple[Window, ...]:
    """Returns a window for each of the last `len(kernel)` of `rank` axes."""
    if not 0 < (count := len(kernel)) <= rank or any(surely(taps < 1) for taps in kernel):
        raise LoopwrightError(f"{rank} dimensions have no windows with a kernel of {kernel}.")
    steps = integers(stride, count, "stride", 1), integers(dilation, count, "dilation", 1)
    return tuple(map(Window, range(rank - count, rank), kernel, *steps))


def windowed_shape(shape: Shape, windows: Sequence[Window]) -> Shape:
    """Returns the shape that the primitive `windows` gives."""
    for window in windows:
        if surely(window.span > (size := shape[window.axis])):
            raise LoopwrightError(
                f"the window spans {window.span} elements, but axis {window.axis} has only {size} "
                "with its padding."
            )
        shape = replaced(shape, window.axis, extent((size - window.span) // window.stride + 1))
    return (*shape, *(window.taps for window in windows))


def explicit_padding(padding: Padding, same_totals: Sequence[Extent], least: int | None) -> Widths:
    """Returns the padding before and after each spatial dimension.

    "same" splits `same_totals` in halves, and puts an odd element after.
    """
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise LoopwrightError(f"padding must be numbers, 'same' or 'valid', got {padding!r}.")
        totals = same_totals if padding == "same" else [0] * len(same_totals)
        return [(extent(total // 2), extent(total - total // 2)) for total in totals]
    pairs = [listed(item) for item in per_dimension(padding, len(same_totals), "padding")]
    if any(len(pair) not in (1, 2) for pair in pairs):
        raise LoopwrightError(f"padding needs a number or a pair per dimension, got {padding!r}.")

    def width(n: Any) -> Extent:
        return extent(n) if isinstance(n, Size) else integer(n, "padding", least)

    return [(width(pair[0]), width(pair[-1])) for pair in pairs]


def input_padding(x: Array, windows: Sequence[Window], padding: Padding) -> Widths:
    """Returns the padding of a convolution or a pool. "same" gives ceil(size / stride) outputs."""
    totals = [
        greatest((ceildiv(size, window.stride) - 1) * window.stride + window.span - size, 0)
        for window, size in zip(windows, x.shape[2:], strict=True)
    ]
    return explicit_padding(padding, totals, least=0)


def padded(xp: Namespace, x: Value, widths: Widths, border: Scalar) -> Value:
    """Pads the spatial axes of `x`, in the stage "pad" if there is anything to add."""
    if all(same(width, 0) for pair in widths for width in pair):
        return x
    return xp.stage(xp.pad(x, [(0, 0), (0, 0), *widths], border), "pad")
