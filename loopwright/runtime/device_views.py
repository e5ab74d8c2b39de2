"""Finds the memory of an array on a GPU, through the CUDA array interface or through DLPack."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwright import dtypes
from loopwright.runtime import dlpack, streams


class DeviceView(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_contiguous: bool
    is_writable: bool
    stream: int | None  # the one that its library queues work on, if that is known
    owner: object  # keeps the memory alive

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def device_view(value: Any) -> DeviceView | None:
    """None for anything that is not on a GPU."""
    if isinstance(value, np.ndarray):
        return None
    if interface := getattr(value, "__cuda_array_interface__", None):
        return _from_interface(value, interface)
    where = value.__dlpack_device__()[0] if hasattr(value, "__dlpack_device__") else None
    return _from_dlpack(value) if where in dlpack.ON_A_GPU else None


def _from_interface(value: Any, interface: dict[str, Any]) -> DeviceView:
    if interface.get("mask") is not None:
        raise ValueError("it has a mask")
    (address, is_read_only), shape = interface["data"], tuple(map(int, interface["shape"]))
    is_bfloat16 = dlpack.holds_bfloat16(value)
    dtype = dtypes.BFLOAT16.numpy if is_bfloat16 else np.dtype(interface["typestr"])
    stream, torch = interface.get("stream"), sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        stream = torch.cuda.current_stream(value.device)
    is_contiguous = dtype.isnative and _is_row_major(
        shape, interface.get("strides"), dtype.itemsize
    )
    handle = None if stream is None else streams.handle_of(stream)
    return DeviceView(address or 0, shape, dtype, is_contiguous, not is_read_only, handle, value)


def _from_dlpack(value: Any) -> DeviceView:
    # The default stream then waits for the array's own.
    address, shape, strides, dtype, is_writable, capsule = dlpack.unpack(value, stream=1)
    is_contiguous = _is_row_major(shape, strides, dtype.itemsize)
    return DeviceView(address, shape, dtype, is_contiguous, is_writable, None, capsule)


def _is_row_major(shape: Sequence[int], strides: Sequence[int] | None, unit: int) -> bool:
    if strides is None or 0 in shape:
        return True
    pairs = enumerate(zip(shape, strides, strict=True), 1)
    return all(n == 1 or stride == unit * math.prod(shape[d:]) for d, (n, stride) in pairs)
