"""`NDArray`, an array on a CPU or a GPU, and helpers that allocate aligned NumPy arrays."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Iterable
from functools import cached_property
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike
from numpy.typing import NDArray as Array

from loopwright import dtypes
from loopwright.errors import LoopwrightError
from loopwright.runtime import streams
from loopwright.runtime.device_views import DeviceView
from loopwright.runtime.devices import Device, cpu
from loopwright.runtime.gpu import Memory

_CACHE_LINE = 64


class NDArray:
    """An array on a device, from `nd.array` or `nd.empty`. On a CPU, NumPy's serve as well."""

    def __init__(self, data: Array[Any], device: Device) -> None:
        self._data, self.device = data, device

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each dimension."""
        return self._data.shape

    @property
    def dtype(self) -> str:
        """The name of the elements' type, such as "float32"."""
        return self._data.dtype.name

    def numpy(self) -> Array[Any]:
        """Returns a copy of the elements as a NumPy array."""
        return self._data.copy()

    def asnumpy(self) -> Array[Any]:
        """Returns a copy of the elements, as `numpy` does. It is TVM's older name."""
        return self.numpy()

    def copyfrom(self, source: ArrayLike) -> NDArray:
        """Copies in the elements of an array of the same shape, and returns this array."""
        values = np.asarray(source)
        if values.shape != self.shape:
            raise LoopwrightError(f"cannot copy shape {values.shape} into shape {self.shape}.")
        self._write(values)
        return self

    def _write(self, values: Array[Any]) -> None:
        self._data[...] = values

    def copyto(self, target: NDArray | Device) -> NDArray:
        """Copies into an array, or into a new one on a device, and returns that array."""
        if isinstance(target, Device):
            return array(self, target)
        if not isinstance(target, NDArray):
            raise LoopwrightError(f"copyto takes an nd.array or a device, got {target!r}.")
        return target.copyfrom(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array[Any]:
        return np.array(self._data, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._data.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._data.__dlpack_device__()

    def __repr__(self) -> str:
        return f"<NDArray shape={self.shape}, {self.device}>\n{self.numpy()!r}"


class _OnGpu(NDArray):
    """An array that CuPy and PyTorch can use in place. `_data` holds only its shape and dtype."""

    def __init__(self, like: Array[Any], device: Device) -> None:
        super().__init__(like, device)
        self._memory = Memory(device.id, like.nbytes)

    def numpy(self) -> Array[Any]:
        self._memory.read_into(values := aligned_zeros(self.shape, dtypes.parse(self.dtype)))
        return values

    def _write(self, values: Array[Any]) -> None:
        self._memory.write(np.ascontiguousarray(values, self._data.dtype))

    @cached_property
    def _device_view(self) -> DeviceView:
        address = self._memory.address if self._data.size else 0
        return DeviceView(address, self.shape, self._data.dtype, True, True, streams.DEFAULT)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        address, typestr = self._device_view.address, self._data.dtype.str
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": typestr,
            "data": (address, False),
            "stream": 1,
        }

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array[Any]:
        if copy is False:
            raise ValueError("an array on a GPU can only be copied to the CPU")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError("on a GPU, pass the array to torch.as_tensor or cupy.asarray")

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, self.device.id


def empty(
    shape: SupportsIndex | Iterable[SupportsIndex],
    dtype: object = "float32",
    device: Device | None = None,
) -> NDArray:
    """Returns a new array, whose elements are yet to be written."""
    device = device or cpu()
    if not isinstance(device, Device):
        raise LoopwrightError(f"expected a device such as lw.cuda(0), got {device!r}.")
    if device.kind == "cuda":
        return _OnGpu(_dummy(shape, dtypes.parse(dtype)), device)
    return NDArray(aligned_zeros(shape, dtypes.parse(dtype)), device)


def array(arr: ArrayLike, device: Device | None = None) -> NDArray:
    """Returns a copy of `arr` on `device`, which is the CPU by default."""
    values = np.asarray(arr)
    return empty(values.shape, values.dtype, device).copyfrom(values)


def aligned_zeros(shape: Any, dtype: dtypes.DType) -> Array[Any]:
    """Returns zeros that start on a cache line, so that no vector load straddles two lines."""
    like = _dummy(shape, dtype)
    return aligned_empty(like.shape, like.dtype, like.nbytes, np.zeros)


def aligned_copy(array: Array[Any]) -> Array[Any]:
    """Returns a contiguous copy that starts on a cache line."""
    copy = aligned_empty(array.shape, array.dtype, array.nbytes)
    copy[...] = array
    return copy


def aligned_empty(shape: Any, dtype: Any, nbytes: int, allocate: Any = np.empty) -> Array[Any]:
    """Allocates an array that starts on a cache line. For speed, the shape is not checked."""
    try:
        memory = allocate(nbytes + _CACHE_LINE, np.uint8)
        start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % _CACHE_LINE
        return np.ndarray(shape, dtype, memory, start)
    except (MemoryError, ValueError):
        raise LoopwrightError(f"out of memory for a {dtype} array of shape {shape}.") from None


def _dummy(shape: Any, dtype: dtypes.DType) -> Array[Any]:
    """Checks `shape`, and returns an array of that shape which takes no memory."""
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        return np.broadcast_to(np.zeros((), dtype.numpy), extents)
    except (TypeError, ValueError) as error:
        raise LoopwrightError(f"cannot make an array of shape {shape!r}: {error}") from None
