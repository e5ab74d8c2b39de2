"""Allocates the outputs that a call leaves out, in the same array library as its inputs."""

from __future__ import annotations

import ctypes
import math
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from loopwright import dtypes
from loopwright.runtime import dlpack, ndarray, streams
from loopwright.runtime.device_views import device_view
from loopwright.runtime.devices import cuda

_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))


def new_array(like: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, Callable[[Any], Any]]:
    """Returns an array for a kernel to write, and a function that turns it into the result."""
    torch, cupy, element = sys.modules.get("torch"), sys.modules.get("cupy"), dtypes.parse(dtype)
    if torch and isinstance(like, torch.Tensor):
        return like.new_empty(shape, dtype=getattr(torch, dtype)), _same
    if cupy and isinstance(like, cupy.ndarray):
        with like.device:
            return cupy.empty(shape, element.numpy), _same
    if isinstance(like, ndarray.NDArray):
        return ndarray.empty(shape, dtype, like.device), _same
    if (view := device_view(like)) is not None:
        device = cuda(streams.device_of(view.address) if view.bytes else 0)
        return ndarray.empty(shape, dtype, device), _same
    array = ndarray.aligned_empty(shape, element.numpy, math.prod(shape) * element.bytes)
    if isinstance(like, np.ndarray) or not hasattr(like, "__array_namespace__"):
        return array, _same
    return array, lambda written: _to_namespace(like.__array_namespace__(), written)


def adopted(outputs: Sequence[Any], allocated: Mapping[int, str], like: Any = None) -> list[Any]:
    """Turns each (address, shape) in `outputs` into the array that native code allocated there.

    `allocated` has the position of each address, and the array's dtype. If `like` is of another
    library than NumPy, the arrays are copied into that one's.
    """
    results, rest = [], enumerate(outputs)
    for n, output in rest:
        if n in allocated:
            shape, element = np.asarray(next(rest)[1]).tolist(), dtypes.parse(allocated[n])
            address = int(np.asarray(output))
            memory = (ctypes.c_char * (math.prod(shape) * element.bytes)).from_address(address)
            weakref.finalize(memory, _free, address).atexit = False
            array = np.frombuffer(memoryview(memory), element.numpy).reshape(shape)
            is_plain = like is None or isinstance(like, np.ndarray)
            results.append(array if is_plain else _copied(like, array))
        else:
            results.append(output)
    return results


def _copied(like: Any, array: Any) -> Any:
    result, finish = new_array(like, array.shape, array.dtype.name)
    is_ours = isinstance(result, np.ndarray | ndarray.NDArray)
    (np.asarray(result) if is_ours else dlpack.host_view(result))[...] = array
    return finish(result)


def is_known_array(like: Any) -> bool:
    """Whether `like` is of a known array type, so `new_array` can imitate it without checks."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    return (
        isinstance(like, (np.ndarray, ndarray.NDArray))
        or bool(torch and isinstance(like, torch.Tensor) and like.layout == torch.strided)
        or bool(cupy and isinstance(like, cupy.ndarray))
    )


def first_array(values: Sequence[Any]) -> Any:
    """Returns the input that the outputs should imitate: the first that is not NumPy's, if any."""
    for value in values:
        if not isinstance(value, np.ndarray):
            return value
    return np.empty(0)


def _to_namespace(namespace: Any, array: Any) -> Any:
    """Converts a finished output for a library such as JAX, unless that would change its dtype."""
    result = (namespace.asarray if dlpack.holds_bfloat16(array) else namespace.from_dlpack)(array)
    return result if result.dtype == array.dtype else array


def _same(array: Any) -> Any:
    return array
