"""An array that knows its device. On a CPU it is never needed: kernels take NumPy's."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from numpy.typing import NDArray as Array

from loopwright import dtypes
from loopwright.errors import LoopwrightError
from loopwright.runtime.devices import Device, cpu

_CACHE_LINE = 64


class NDArray:
    """Made by `nd.array` and `nd.empty`."""

    def __init__(self, data: Array[Any], device: Device) -> None:
        self._data, self.device = data, device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._data.shape

    @property
    def dtype(self) -> str:
        return self._data.dtype.name

    def numpy(self) -> Array[Any]:
        """A copy of the elements."""
        return self._data.copy()

    asnumpy = numpy

    def copyfrom(self, source: ArrayLike) -> NDArray:
        """Takes the elements of an array of the same shape, and returns this one."""
        values = np.asarray(source)
        if values.shape != self.shape:
            raise LoopwrightError(f"cannot copy shape {values.shape} into shape {self.shape}.")
        self._data[...] = values
        return self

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
        return f"<NDArray shape={self.shape}, {self.device}>\n{self._data!r}"


def empty(shape: Any, dtype: object = "float32", device: Device | None = None) -> NDArray:
    """A new array, whose elements are yet to be written."""
    device = device or cpu()
    if not isinstance(device, Device) or not device.exist:
        raise LoopwrightError(f"there is no device {device!r} here.")
    return NDArray(aligned_zeros(shape, dtypes.parse(dtype)), device)


def array(arr: ArrayLike, device: Device | None = None) -> NDArray:
    """A copy of `arr` on `device`, which is the CPU by default."""
    values = np.asarray(arr)
    return empty(values.shape, values.dtype, device).copyfrom(values)


def aligned_zeros(shape: Any, dtype: dtypes.DType) -> Array[Any]:
    """Starts on a cache line, so that no vector load of a packed panel straddles two."""
    try:
        shape = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        size = np.broadcast_to(np.zeros((), dtype.numpy), shape).nbytes
        memory = np.zeros(size + _CACHE_LINE, np.uint8)
    except MemoryError:
        raise LoopwrightError(f"out of memory for a {dtype} array of shape {shape}.") from None
    except (TypeError, ValueError) as error:
        raise LoopwrightError(f"cannot make an array of shape {shape!r}: {error}") from None
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype.numpy).reshape(shape)
