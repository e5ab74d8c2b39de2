"""Finds the memory of an array on a GPU, through the CUDA array interface or through DLPack.

Every call does this for each of its arrays, so it is written for speed.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np

from loopwright import dtypes
from loopwright.runtime import dlpack, streams

_PLAIN_TENSORS = ("torch.Tensor", "torch.nn.parameter.Parameter")


@dataclass(slots=True)
class DeviceView:
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_contiguous: bool  # and aligned as its elements are, in this machine's byte order
    is_writable: bool
    stream: int | None  # the one that its library queues work on, if that is known
    capsule: object = None  # keeps the memory alive, where the array itself may not
    record: bytes = b""  # caches this view as `entry.py` packs it for native code

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def device_view(value: Any) -> DeviceView | None:
    """Describes the memory of an array on a GPU. Returns None for anything else."""
    kind: type = type(value)
    return _reader(kind)(value)


@lru_cache(256)
def _reader(kind: type) -> Callable[[Any], DeviceView | None]:
    if issubclass(kind, np.ndarray):
        return lambda _: None
    if f"{kind.__module__}.{kind.__name__}" in _PLAIN_TENSORS:
        return _from_tensor
    return attrgetter("_device_view") if hasattr(kind, "_device_view") else _from_protocols


def _from_protocols(value: Any) -> DeviceView | None:
    if interface := getattr(value, "__cuda_array_interface__", None):
        return _from_interface(value, interface)
    where = value.__dlpack_device__()[0] if hasattr(value, "__dlpack_device__") else None
    return _from_dlpack(value) if where in dlpack.ON_A_GPU else None


def _from_interface(value: Any, interface: dict[str, Any]) -> DeviceView:
    if interface.get("mask") is not None:
        raise ValueError("it has a mask")
    element, stream = interface["typestr"], interface.get("stream")
    torch = sys.modules.get("torch")
    if is_tensor := torch is not None and isinstance(value, torch.Tensor):
        stream = streams.handle_of(sys.modules["torch"].cuda.current_stream(value.device))
    if (is_tensor or element[1] == "V") and dlpack.holds_bfloat16(value):
        element = "bfloat16"
    address, is_read_only = interface["data"]
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    return _described(address, is_read_only, shape, strides and tuple(strides), element, stream)


def _from_tensor(tensor: Any) -> DeviceView | None:
    """Reads a PyTorch tensor directly. Its array interface would cost several times as much."""
    if not tensor.is_cuda or tensor.is_sparse or tensor.requires_grad or not tensor.is_contiguous():
        return _from_protocols(tensor)
    if tensor.is_neg():
        raise ValueError("it is a negated view")
    stream = sys.modules["torch"]._C._cuda_getCurrentRawStream(tensor.get_device())
    return _described(tensor.data_ptr(), False, tensor.shape, None, tensor.dtype, stream)


@lru_cache(4096)
def _described(
    address: int | None,
    is_read_only: bool,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    element: object,  # a typestr, or PyTorch's dtype
    stream: int | None,
) -> DeviceView:
    """Builds a `DeviceView`. It is cached, since allocators reuse the same addresses."""
    name = str(element).removeprefix("torch.")
    dtype = dtypes.BFLOAT16.numpy if name == "bfloat16" else np.dtype(name)
    address, shape = int(address or 0), tuple(map(int, shape))
    is_contiguous = _is_contiguous(address, shape, strides, dtype)
    handle = None if stream is None else streams.handle_of(stream)
    return DeviceView(address, shape, dtype, is_contiguous, not is_read_only, handle)


def _from_dlpack(value: Any) -> DeviceView:
    # `stream=1` asks the array's library to make the default stream wait for the array's own.
    address, shape, strides, dtype, is_writable, capsule = dlpack.unpack(value, stream=1)
    is_contiguous = _is_contiguous(address, shape, strides, dtype)
    return DeviceView(address, shape, dtype, is_contiguous, is_writable, None, capsule)


def _is_contiguous(
    address: int, shape: Sequence[int], strides: Sequence[int] | None, dtype: np.dtype[Any]
) -> bool:
    unit = dtype.itemsize
    if address % unit or not dtype.isnative:
        return False
    if strides is None or 0 in shape:
        return True
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if stride != unit and extent != 1:
            return False
        unit *= extent
    return True
