"""Allocates the outputs that a call leaves out, as arrays of the library that its inputs are of."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopwright import dtypes
from loopwright.runtime import dlpack, ndarray, streams
from loopwright.runtime.device_views import device_view
from loopwright.runtime.devices import cuda


def new_array(like: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, Callable[[Any], Any]]:
    """An array for a kernel to write, and what makes the result of it afterwards."""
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
    return array, lambda written: _adopted(like.__array_namespace__(), written)


def is_familiar(like: Any) -> bool:
    """Whether `new_array` can follow it before anything has checked that it is a usable array."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    return (
        isinstance(like, (np.ndarray, ndarray.NDArray))
        or bool(torch and isinstance(like, torch.Tensor) and like.layout == torch.strided)
        or bool(cupy and isinstance(like, cupy.ndarray))
    )


def first_array(values: Sequence[Any]) -> Any:
    """The one whose library the outputs take: any other's rather than NumPy's."""
    for value in values:
        if not isinstance(value, np.ndarray):
            return value
    return np.empty(0)


def _adopted(namespace: Any, array: Any) -> Any:
    """JAX cannot write its arrays, so it is handed a finished one, if it keeps the dtype."""
    result = (namespace.asarray if dlpack.holds_bfloat16(array) else namespace.from_dlpack)(array)
    return result if result.dtype == array.dtype else array


def _same(array: Any) -> Any:
    return array
