"""Helpers that apply PyTorch's rules for casts and for `dim` arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, wide
from loopwright.bridges.torch.layouts import DTYPES
from loopwright.graph.ir.node import is_float
from loopwright.ir.sizes import Dim


def to_dtype(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Casts as `x.to(dtype)` does, which differs from `graph.cast` for floats out of range.

    The graph saturates. PyTorch converts to 32 or 64 bits and then wraps, so -1.0 is 255 as uint8.
    """
    if not is_float(x.dtype) or dtype.kind not in "iu" or dtype == np.uint64:
        return G.cast(x, dtype)
    whole = torch.int32 if dtype.kind == "i" and dtype.itemsize <= 4 else torch.int64
    overflow = torch.tensor(math.inf, device="cpu").to(whole).item()
    fits = G.less(wide(x), float(torch.iinfo(whole).max + 1))
    return G.cast(G.where(fits, G.cast(x, DTYPES[whole]), overflow), dtype)


def axes_of(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """Returns `dims` as axes of `x`. None or [] means all. A scalar always has none."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return [d % x.ndim for d in listed if x.ndim]


def no_negatives(index: Tensor, extent: Dim) -> Tensor:
    """Moves negative indices out of range, for operators in which they are errors."""
    return G.where(index < 0, extent, index)


def positions(count: Dim, dtype: object = "int64") -> Tensor:
    """Returns 0, 1, ..., count - 1: an array if `count` is fixed, and otherwise a node."""
    return G.cast(G.arange(count), dtype)


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else G.reshape(x, 1)
