"""The CUDA driver calls that a launch needs: contexts, streams and their order.

It uses ctypes, so that calling a kernel on another library's arrays does not need PyCUDA.
"""

from __future__ import annotations

import ctypes
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int, c_void_p
from functools import cache
from typing import Any

from loopwright import libcuda
from loopwright.errors import LoopwrightError

DEFAULT = 0
_LEGACY = 1  # another name for the default stream
_NO_TIMING = 2  # a flag of events
_CONTEXT, _DEVICE_ORDINAL = 1, 9  # attributes of pointers
_NATIVE_CALLS = ("cuPointerGetAttributes", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")


class _Driver(ctypes.Structure):
    _fields_ = (("functions", c_void_p * len(_NATIVE_CALLS)), ("contexts", c_void_p * 64))


NATIVE_DRIVER = _Driver()
"""The `%driver` of `native/device.ll`. A call on a GPU that it does not list yet is declined."""


def handle_of(stream: Any) -> int:
    """Returns the handle of a Loopwright, PyTorch, CuPy or PyCUDA stream, or checks a raw one."""
    handle = stream
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    elif type(stream) is not int:
        for name in ("handle", "cuda_stream", "ptr"):
            handle = getattr(stream, name, handle)
    if isinstance(handle, (int, numbers.Integral)) and 0 <= int(handle) < 2**63:
        return DEFAULT if handle == _LEGACY else int(handle)
    raise LoopwrightError(f"stream must be a CUDA stream or its handle, got {stream!r}.")


def device_of(address: int) -> int:
    """Returns the GPU that owns `address`. Refuses memory of a context other than the primary."""
    device = libcuda.fetch(c_int, "cuPointerGetAttribute", _DEVICE_ORDINAL, c_void_p(address))
    context = libcuda.fetch(c_void_p, "cuPointerGetAttribute", _CONTEXT, c_void_p(address))
    if context not in (0, _primary_context(device).value):
        raise LoopwrightError(
            f"an array is not in the primary context of GPU {device}, which libraries share.\n"
            "  With PyCUDA, import pycuda.autoprimaryctx in place of pycuda.autoinit."
        )
    return device


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Makes the device's primary context, which all libraries share, current for a while."""
    libcuda.call("cuCtxPushCurrent_v2", _primary_context(device))
    try:
        yield
    finally:
        libcuda.fetch(c_void_p, "cuCtxPopCurrent_v2")


def order(first: int, then: int) -> None:
    """Makes all later work on the stream `then` wait for the work now in the stream `first`."""
    event = c_void_p(libcuda.fetch(c_void_p, "cuEventCreate", _NO_TIMING))
    try:
        libcuda.call("cuEventRecord", event, c_void_p(first))
        libcuda.call("cuStreamWaitEvent", c_void_p(then), event, 0)
    finally:
        libcuda.call("cuEventDestroy_v2", event)


def wait_for(stream: int) -> None:
    libcuda.call("cuStreamSynchronize", c_void_p(stream))


def wait_for_device(device: int) -> None:
    with on_device(device):
        libcuda.call("cuCtxSynchronize")


@cache
def _primary_context(device: int) -> c_void_p:
    libcuda.require_device(device)
    context = libcuda.fetch(c_void_p, "cuDevicePrimaryCtxRetain", device)
    NATIVE_DRIVER.functions[:] = list(map(libcuda.address_of, _NATIVE_CALLS))
    if device < len(NATIVE_DRIVER.contexts):
        NATIVE_DRIVER.contexts[device] = context
    return c_void_p(context)
