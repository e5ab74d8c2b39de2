"""Makes PyTorch trace linear interpolation with the formula that eager mode uses.

Tracing decomposes it into `a + (b - a) * t` before it consults our decompositions. That is NaN
beside an infinity, where eager's `a * (1 - t) + b * t` is infinite.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch._decomp import decompositions
from torch._prims_common import get_computation_dtype, suggest_memory_format

from loopwright.bridges.torch.gpus import obstacle

_original_rule: Callable[..., torch.Tensor] = decompositions._upsample_linear


def eager_interpolation() -> AbstractContextManager[object]:
    """Returns a context in which PyTorch traces linear interpolation with eager's formula.

    The patch is global, but Dynamo's compile lock keeps other back ends from seeing it.
    """
    return mock.patch.object(decompositions, "_upsample_linear", _interpolated)


def _interpolated(
    x: torch.Tensor, sizes: Sequence[int], align_corners: bool, scales: Sequence[float | None]
) -> torch.Tensor:
    if obstacle(x.device) or not x.is_floating_point():
        return _original_rule(x, sizes, align_corners, scales)
    wide = x.to(get_computation_dtype(x.dtype))
    positions = [
        _positions(old, new, align_corners, scale, wide).view(-1, *[1] * (len(sizes) - 1 - n))
        for n, (old, new, scale) in enumerate(zip(x.shape[2:], sizes, scales, strict=True))
    ]

    def blended(*chosen: torch.Tensor) -> Any:
        """Interpolates along the spatial axes after those that `chosen` has indices for."""
        if (n := len(chosen)) == len(sizes):
            return torch.ops.aten._unsafe_index(wide, [None, None, *chosen])
        last = x.shape[2 + n] - 1
        low = positions[n].long().clamp(max=last)
        high = low if sizes[n] == last + 1 else (low + 1).clamp(max=last)
        share = (positions[n] - low).clamp(max=1)
        return blended(*chosen, low) * (1 - share) + blended(*chosen, high) * share

    result: torch.Tensor = blended().to(x.dtype)
    return result.contiguous(memory_format=suggest_memory_format(x))


def _positions(
    old: int, new: int, align_corners: bool, scale: float | None, like: torch.Tensor
) -> torch.Tensor:
    """Returns the input coordinate of each output. An axis that keeps its size ignores `scale`."""
    steps = torch.arange(new, device=like.device).to(like.dtype)
    if new == old:
        return steps
    if align_corners:
        return steps * ((old - 1) / (new - 1) if new > 1 else 0)
    return ((steps + 0.5) * (1 / scale if scale else old / new) - 0.5).clamp(min=0)
