"""The geometry of a sliding window, which convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from loopwright.errors import LoopwrightError
from loopwright.ir import Tensor
from loopwright.ir.expr import Operand
from loopwright.ops._arguments import integer, integers, listed, per_dimension, require_rank
from loopwright.ops._extents import Extent, Index, ceildiv, extent, greatest, least, same, surely
from loopwright.ops.joining import pad

Sizes = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]] | Literal["same", "valid"]


@dataclass(frozen=True)
class Window:
    """`taps` points, `dilation` apart, that slide along `size` elements and their padding."""

    size: Extent
    taps: Extent
    stride: int
    dilation: int
    before: Extent = 0
    after: Extent = 0
    ceil_mode: bool = False

    @property
    def span(self) -> Extent:
        return (self.taps - 1) * self.dilation + 1

    @property
    def count(self) -> Extent:
        """How many places it takes. `ceil_mode` adds a partial one, unless that is all padding."""
        room = self.before + self.size + self.after - self.span
        whole = extent(room // self.stride + 1)
        if not self.ceil_mode:
            return whole
        starts = ceildiv(self.before + self.size, self.stride)
        return greatest(whole, least(ceildiv(room, self.stride) + 1, starts))

    @property
    def border(self) -> tuple[Extent, Extent]:
        """The padding that it reads, which with `ceil_mode` can be more than was asked for."""
        reach = (self.count - 1) * self.stride + self.span - self.before - self.size
        return self.before, greatest(self.after, reach) if self.ceil_mode else self.after


def spatial_rank(x: Tensor) -> int:
    """How many dimensions follow the batch and the channels. It must be from 1 to 3."""
    require_rank(x, 3, "(batch, channels) and 1 to 3 spatial ones", most=5)
    return x.ndim - 2


def explicit(padding: Padding, rank: int) -> list[tuple[int, int]] | None:
    """The padding before and after each dimension, or None for "same"."""
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise LoopwrightError(f"padding must be numbers, 'same' or 'valid', got {padding!r}.")
        return None if padding == "same" else [(0, 0)] * rank
    pairs = [listed(item) for item in per_dimension(padding, rank, "padding")]
    if any(len(pair) not in (1, 2) for pair in pairs):
        raise LoopwrightError(f"padding needs a number or a pair per dimension, got {padding!r}.")
    return [(integer(pair[0], "padding", 0), integer(pair[-1], "padding", 0)) for pair in pairs]


def halves(total: Extent) -> tuple[Extent, Extent]:
    """Padding before and after. An odd element goes after."""
    return extent(total // 2), extent(total - total // 2)


def windows(
    x: Tensor,
    kernel: Sequence[Extent],
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    ceil_mode: bool = False,
) -> list[Window]:
    """The window along each spatial dimension of `x`."""
    rank = spatial_rank(x)
    strides = integers(stride, rank, "stride", 1)
    dilations = integers(dilation, rank, "dilation", 1)
    pairs = explicit(padding, rank)
    result = []
    for d, size in enumerate(x.shape[2:]):
        bare = Window(size, kernel[d], strides[d], dilations[d])
        needed = (ceildiv(size, bare.stride) - 1) * bare.stride + bare.span - size
        before, after = halves(greatest(needed, 0)) if pairs is None else pairs[d]
        window = replace(bare, before=before, after=after, ceil_mode=ceil_mode)
        if surely(window.count < 1):
            raise LoopwrightError(
                f"the window spans {window.span} elements, but axis {d + 2} of {x.name} has only "
                f"{before + size + after} with its padding."
            )
        result.append(window)
    return result


def padded(x: Tensor, along: Sequence[Window], value: Operand, name: str) -> Tensor:
    """`x` with the border that the windows read, as the stage `name` if there is one."""
    borders = [window.border for window in along]
    if all(same(width, 0) for border in borders for width in border):
        return x
    return pad(x, [(0, 0), (0, 0), *borders], value=value, name=name)


def tapped(along: Sequence[Window], places: Index, taps: Index) -> Index:
    """The spatial index, into the padded tensor, of one tap of the window at one place."""
    return tuple(i * w.stride + k * w.dilation for w, i, k in zip(along, places, taps, strict=True))
