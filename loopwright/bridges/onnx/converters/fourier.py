"""Converters for Fourier transforms. They call NumPy, or multiply short frames by a matrix."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, require, wide
from loopwright.bridges.onnx.converters.operands import extent, number
from loopwright.bridges.onnx.converters.registry import converts
from loopwright.graph.ir.node import Array
from loopwright.ir.broadcasting import surely
from loopwright.ir.sizes import Dim
from loopwright.ops.definitions.arguments import one_axis

_MAX_MATMUL_FRAME = 1024


def _fourier(inverse: bool, onesided: bool, parts: Array, length: Any) -> Array:
    require(length > 0, f"cannot take {length} points of {parts.shape}.")
    functions: Any = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]]
    signal = parts[..., 0] if parts.shape[-1] == 1 else parts[..., 0] + 1j * parts[..., 1]
    y = functions[inverse][onesided](signal, int(length))
    return np.stack([y.real, y.imag] if np.iscomplexobj(y) else [y], -1).astype(parts.dtype)


def _transform(
    x: Tensor, length: Dim, inverse: bool, onesided: bool, as_product: bool = False
) -> Tensor:
    """Transforms along axis -2. Axis -1 holds the real part, and the imaginary part if any."""
    is_valid = not surely(length < 1) and x.shape[-1] in (1, 2)
    require(is_valid, f"cannot take {length} points of {x.shape}.")
    require(not onesided or x.shape[-1] == 1 + inverse, "one side needs a real signal.")
    x, fourier = x[..., :length, :], partial(_fourier, inverse, onesided)
    if not as_product:
        shape = (length, 2) if not onesided else (length, 1) if inverse else (length // 2 + 1, 2)
        return G.host(fourier, [x, length], [((*x.shape[:-2], *shape), x.dtype)])
    basis = np.eye(x.shape[-2] * x.shape[-1], dtype=np.float64).reshape(2 * x.shape[-2:])
    matrix = fourier(basis, length).astype(x.dtype)  # it is linear, so a basis determines it
    return G.einsum("...ab,abcd->...cd", x, matrix)


@converts("DFT")
def dft(
    x: Tensor, length: Tensor = None, axis: Tensor = None, *, inverse: bool, onesided: bool
) -> Tensor:
    d = one_axis(-2 if axis is None else number(axis), x.ndim)
    require(d < x.ndim - 1, "its last axis holds the real and imaginary parts.")
    usual = 2 * (x.shape[d] - 1) if inverse and onesided else x.shape[d]
    count = usual if length is None else extent(length, "length")
    y = _transform(G.moveaxis(wide(x), d, -2), count, inverse, onesided)
    return G.cast(G.moveaxis(y, -2, d), x.dtype)


@converts("STFT")
def stft(
    x: Tensor, step: Tensor, window: Tensor = None, length: Tensor = None, *, onesided: bool
) -> Tensor:
    usual = x.shape[1] if window is None else window.size
    count: Any = usual if length is None else extent(length, "length")
    signal = G.reshape(wide(x), (*x.shape, 1)[:3])
    frames = G.windows(G.moveaxis(signal, 1, -1), [count], number(step))
    frames = frames if window is None else G.multiply(frames, wide(window))
    is_short = isinstance(count, int) and count <= _MAX_MATMUL_FRAME
    y = _transform(G.moveaxis(frames, 1, -1), count, False, onesided, is_short)
    return G.cast(y, x.dtype)
