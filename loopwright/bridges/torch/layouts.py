"""Describes how the elements of a tensor lie in memory."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from loopwright import dtypes
from loopwright.graph.ir.node import Shape

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
DTYPES = {getattr(torch, name): dtypes.parse(name).numpy for name in _NAMES.split()}
CPU = torch.device("cpu")


class Layout(NamedTuple):
    """The shape, strides, dtype and device of a tensor that graphs support. Strides count elements.

    Extents and strides may be symbolic. The properties then hold at all sizes.
    """

    shape: Shape
    strides: Shape
    torch_dtype: torch.dtype
    device: torch.device = CPU

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.torch_dtype]

    @property
    def order(self) -> list[int]:
        """The axes in memory order, outermost first. Those of extent 1 are not moved."""
        dense = self._dense_order() or []
        moved = dict(zip(sorted(dense), dense, strict=True))
        return [moved.get(d, d) for d in range(len(self.shape))]

    @property
    def stored_shape(self) -> Shape:
        """The shape with its axes in memory order."""
        return tuple(self.shape[d] for d in self.order)

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill a block of memory, with no gaps and no overlaps."""
        return self._dense_order() is not None

    def packed(self) -> Layout:
        """Returns this layout if it is dense, and otherwise the row-major one."""
        strides = tuple(math.prod(self.shape[d + 1 :]) for d in range(len(self.shape)))
        return self if self.is_dense else self._replace(strides=strides)

    def _dense_order(self) -> list[int] | None:
        """Returns the axes longer than 1, outermost first, or None if the layout is not dense."""
        long = [d for d, n in enumerate(self.shape) if n not in (0, 1)]
        by_stride, order, block = {self.strides[d]: d for d in long}, list[int](), 1
        for _ in long:
            if block not in by_stride:
                return None
            order.insert(0, by_stride[block])
            block *= self.shape[order[0]]
        return order
