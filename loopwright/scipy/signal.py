"""Mirrors `scipy.signal`: convolution and correlation in any number of dimensions."""

from __future__ import annotations

from typing import Any

import scipy.signal as _original

from loopwright import numpy as np
from loopwright.scipy._mirrors import instead_of, mirroring

__all__ = ["convolve", "correlate"]
__getattr__ = mirroring(_original)


@instead_of(_original.convolve)
def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """The convolution of two arrays of one rank. A traced one is always computed directly."""
    a, b = np.asarray(in1), np.asarray(in2)
    if a.ndim != b.ndim or mode not in ("full", "same", "valid"):
        raise ValueError(f"cannot convolve the shapes {a.shape} and {b.shape} in mode {mode!r}.")
    if mode != "same" and b.size > a.size:
        a, b = b, a
    if mode != "valid":
        a = np.pad(
            a, [(n - 1, n - 1) if mode == "full" else (n // 2, (n - 1) // 2) for n in b.shape]
        )
    windows = np.lib.stride_tricks.sliding_window_view(a, b.shape)
    return np.tensordot(windows, np.flip(b), b.ndim)


@instead_of(_original.correlate)
def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """The cross-correlation, which is the convolution with `in2` reversed."""
    return convolve(in1, np.flip(in2), mode, method)
