"""Reads DLPack's tensors where NumPy cannot: those on a GPU, and those of bfloat16."""

from __future__ import annotations

import ctypes
from ctypes import (
    POINTER,
    PYFUNCTYPE,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
    py_object,
)
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from loopwright import dtypes

ON_A_GPU = (2, 13)  # the kinds of device: CUDA's memory, and its managed memory
_ON_THE_HOST = (1, 3, 11)  # plain memory, and that which CUDA or ROCm has pinned
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6
_VERSION = (1, 0)  # later minor versions only add kinds of element and of device
_READ_ONLY, _IS_COPIED = 1, 2

_has_name = PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer_in = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager_ctx", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("dl_tensor", _DLTensor),
    )


class Unpacked(NamedTuple):
    """Where the elements of a DLPack tensor are, for as long as `capsule` lives."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes
    dtype: np.dtype[Any]
    is_writable: bool  # so that its owner sees what is written
    capsule: object  # it is left unused, so it frees the tensor when it goes


def holds_bfloat16(value: object) -> bool:
    """For an array of any library. Neither NumPy's DLPack nor a typestr can say so."""
    return str(getattr(value, "dtype", "")).endswith("bfloat16")


def unpack(value: Any, **options: int) -> Unpacked:
    """The tensor that `value.__dlpack__(**options)` gives, in either of DLPack's two forms."""
    try:
        capsule = value.__dlpack__(max_version=_VERSION, **options)
    except TypeError:  # it is from before there were versions
        capsule = value.__dlpack__(**options)
    if _has_name(capsule, b"dltensor_versioned"):
        held = _DLManagedTensorVersioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))
        if held.version[0] != _VERSION[0]:
            raise BufferError(f"it has version {held.version[0]} of DLPack")
        tensor, is_writable = held.dl_tensor, not held.flags & (_READ_ONLY | _IS_COPIED)
    else:  # that form has no flags. JAX's arrays have `at`, for want of assignment
        tensor = _DLTensor.from_address(_pointer_in(capsule, b"dltensor"))
        is_writable = not hasattr(value, "at")
    name = "bool" if tensor.code == _BOOL else f"{_KINDS.get(tensor.code, 'unknown')}{tensor.bits}"
    if tensor.lanes != 1:
        raise ValueError("its elements are vectors")
    dtype = dtypes.BFLOAT16.numpy if name == "bfloat16" else np.dtype(name)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = (
        tuple(n * dtype.itemsize for n in tensor.strides[: tensor.ndim]) if tensor.strides else None
    )
    address = (tensor.data or 0) + tensor.byte_offset
    return Unpacked(address, shape, strides, dtype, is_writable, capsule)


def host_view(value: Any) -> np.ndarray[Any, Any]:
    """A NumPy array over the memory of `value`, or else a read-only copy."""
    if holds_bfloat16(value):
        return _bfloat16_view(value)
    try:
        return np.from_dlpack(value, copy=False)
    except TypeError:  # it is from before the option, and before flags that could tell of a copy
        return np.from_dlpack(value)
    except BufferError:
        copy = np.from_dlpack(value)
        copy.flags.writeable = False
        return copy


def _bfloat16_view(value: Any) -> np.ndarray[Any, Any]:
    if value.__dlpack_device__()[0] not in _ON_THE_HOST:
        raise BufferError("its memory is on another device")
    address, shape, strides, dtype, is_writable, capsule = unpack(value)
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "data": (address, not is_writable),
        "shape": shape,
        "strides": strides,
        "typestr": "<u2",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=capsule)).view(dtype)
