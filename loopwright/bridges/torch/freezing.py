"""Detects changes to the weights that the `freeze` option has compiled in as constants."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

_MAX_CHANNELS = 1 << 14
_SAMPLES, _SAMPLE_BYTES = 3, 64


class WeightGuard:
    """Remembers the state of some weights. `frozen` lists those whose changes it can detect.

    It keeps no weight alive. When one is freed, so that its id may be reused, it calls `on_loss`.
    """

    def __init__(self, weights: Sequence[torch.Tensor], on_loss: Callable[[Any], Any]) -> None:
        self._watchers = [weakref.ref(x, on_loss) for x in weights]
        self.frozen = [n for n, x in enumerate(weights) if _has_version(x)]
        # Batch norm updates its running statistics without a change to their version.
        self._compared = [n for n in self.frozen if _could_be_statistics(weights[n])]
        self._stamp = self._stamp_of(weights)

    def holds(self, weights: Sequence[torch.Tensor]) -> bool:
        """Whether the weights seem unchanged. They must be the same objects as before."""
        return self._stamp_of(weights) == self._stamp

    def _stamp_of(self, weights: Sequence[torch.Tensor]) -> object:
        versions = [(weights[n]._version, weights[n].data_ptr()) for n in self.frozen]
        compared = (weights[n] for n in self._compared)
        contents = [ctypes.string_at(x.data_ptr(), x.nbytes) for x in compared]
        # Fused optimizers and writes through `.data` leave the version alone too.
        return versions, contents, [_samples_of(weights[n]) for n in self.frozen]


def _has_version(x: torch.Tensor) -> bool:
    return x.is_cpu and x.layout is torch.strided and not x.is_inference()


def _could_be_statistics(x: torch.Tensor) -> bool:
    is_buffer = not isinstance(x, torch.nn.Parameter) and x.is_floating_point()
    return is_buffer and x.stride() == (1,) and 0 < x.numel() <= _MAX_CHANNELS


def _samples_of(x: torch.Tensor) -> list[bytes]:
    """Returns a few bytes from the start, the middle and the end of a tensor's memory."""
    span = x.nbytes
    if span and not x.is_contiguous():
        last = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
        span = (last + 1) * x.itemsize
    start, size = x.data_ptr(), min(span, _SAMPLE_BYTES)
    offsets = ((span - size) * n // (_SAMPLES - 1) for n in range(_SAMPLES))
    return [ctypes.string_at(start + offset, size) for offset in offsets if size]
