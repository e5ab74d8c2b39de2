"""The geometry of sliding windows, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor


class Windows(NamedTuple):
    """Windows that slide over the last axes of a tensor. Each field has an item for each such axis.

    A *tap* is one element of a window. Extents and pads are ints or symbolic sizes.
    """

    image: Sequence[Any]  # the extents before padding
    kernel: Sequence[Any]
    strides: Sequence[int]
    pads: Sequence[tuple[Any, Any]]  # (before, after); a negative one crops
    dilations: Sequence[int]

    @property
    def tap_axes(self) -> range:
        """The axes that hold the taps in the result of `extract`."""
        return range(-len(self.image), 0)

    @property
    def spans(self) -> list[Any]:
        """The extents of one window, including the gaps that dilation leaves."""
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def padded(self) -> list[Any]:
        """The extents of the image after padding."""
        return [n + sum(pair) for n, pair in zip(self.image, self.pads, strict=True)]

    @property
    def counts(self) -> list[Any]:
        """The number of windows that fit along each axis."""
        axes = zip(self.padded, self.spans, self.strides, strict=True)
        return [(n - span) // stride + 1 for n, span, stride in axes]

    def reach(self, counts: Sequence[Any]) -> list[Any]:
        """Returns the extents that this many windows cover, padding included."""
        return [(n - 1) * s + k for n, s, k in zip(counts, self.strides, self.spans, strict=True)]

    def fitted(self, counts: Sequence[Any]) -> Windows:
        """Adjusts the padding after the image, so that exactly `counts` windows cover it."""
        axes = zip(self.pads, self.reach(counts), self.image, strict=True)
        return self._replace(pads=[(before, reach - before - n) for (before, _), reach, n in axes])

    def extract(self, x: Tensor, border: G.Operand = 0) -> Tensor:
        """Pads `x` with `border`, and returns its windows in the shape (..., *counts, *kernel)."""
        padded = G.pad(x, [*[(0, 0)] * (x.ndim - len(self.image)), *self.pads], value=border)
        return G.windows(padded, self.kernel, self.strides, self.dilations)

    def overlap_add(self, taps: Tensor) -> Tensor:
        """Adds each tap to the element of the image that it covers: the adjoint of `extract`."""
        rank = len(self.image)
        every = G.broadcast_to(taps, (*taps.shape[:-rank], *self.kernel))
        total = G.overlap_add(every, self.padded, self.strides, self.dilations)
        return G.pad(total, [(0, 0)] * (total.ndim - rank) + [(-a, -b) for a, b in self.pads])
