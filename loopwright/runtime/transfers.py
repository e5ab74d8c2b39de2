"""Copies any library's arrays from a GPU and back, for the parts of a model that run in Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import c_size_t, c_void_p
from typing import Any

import numpy as np

from loopwright import libcuda
from loopwright.errors import LoopwrightError
from loopwright.runtime import streams
from loopwright.runtime.device_views import DeviceView, device_view
from loopwright.runtime.outputs import new_array


def outline(value: Any) -> Any:
    """Returns a NumPy dummy like an array on a GPU. Others stay as they are."""
    view = _view(value)
    return value if view is None else np.broadcast_to(np.zeros((), view.dtype), view.shape)


def to_host(value: Any) -> Any:
    """Returns a NumPy copy of an array on a GPU. Others stay as they are."""
    if (view := _view(value)) is None:
        return value
    if not view.is_contiguous:
        raise LoopwrightError(
            "an array on the GPU must be contiguous, as from .contiguous() or ascontiguousarray."
        )
    array = np.empty(view.shape, view.dtype)
    _copy("cuMemcpyDtoHAsync_v2", array.ctypes.data, view.address, view)
    return array


def through_host(function: Callable[[Sequence[Any]], list[Any]], given: Sequence[Any]) -> list[Any]:
    """Calls a function of arrays on the CPU. If any of `given` is on a GPU, so are the results."""
    if (like := next((x for x in given if _view(x)), None)) is None:
        return function(given)
    return [_beside(like, x) for x in function(list(map(to_host, given)))]


def _beside(like: Any, value: Any) -> Any:
    if not isinstance(value, np.ndarray):  # a sequence, or an empty optional
        return value and [_beside(like, x) for x in value]
    (result, _), array = new_array(like, value.shape, value.dtype.name), np.ascontiguousarray(value)
    view = _view(result)
    assert view
    _copy("cuMemcpyHtoDAsync_v2", view.address, array.ctypes.data, view)
    return result


def _view(value: Any) -> DeviceView | None:
    try:
        return device_view(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise LoopwrightError(f"cannot read the {type(value).__name__} given: {error}") from error


def _copy(function: str, to: int, source: int, view: DeviceView) -> None:
    """Copies to or from `view`, after the work that its library has queued, and waits."""
    if not view.bytes:
        return
    device, stream = streams.device_of(view.address), view.stream or streams.DEFAULT
    if view.stream is None:
        streams.wait_for_device(device)
    with streams.on_device(device):
        size = c_size_t(view.bytes)
        libcuda.call(function, c_void_p(to), c_void_p(source), size, c_void_p(stream))
        streams.wait_for(stream)
