"""Reads DLPack's tensors where NumPy cannot: those on a GPU, and those of bfloat16."""

from __future__ import annotations

import ctypes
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

_CAPSULE = (ctypes.py_object, ctypes.c_char_p)  # the arguments: a capsule, and its name
_has_name = ctypes.PYFUNCTYPE(ctypes.c_int, *_CAPSULE)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_CAPSULE)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", _DLTensor),
    )


class Unpacked(NamedTuple):
    """The memory of a DLPack tensor. It is valid for as long as `capsule` lives."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes
    dtype: np.dtype[Any]
    is_writable: bool  # False also for a copy, as the owner would not see the writes
    capsule: object  # we never consume it, so it frees the tensor when it is collected


def holds_bfloat16(value: object) -> bool:
    """Whether an array of any library is of bfloat16, which NumPy's protocols cannot express."""
    return str(getattr(value, "dtype", "")).endswith("bfloat16")


def unpack(value: Any, **options: int) -> Unpacked:
    """Reads the tensor that `value.__dlpack__(**options)` gives, versioned or not."""
    try:
        capsule = value.__dlpack__(max_version=_VERSION, **options)
    except TypeError:  # an older producer, which takes no max_version
        capsule = value.__dlpack__(**options)
    if _has_name(capsule, b"dltensor_versioned"):
        held = _DLManagedTensorVersioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))
        if held.version[0] != _VERSION[0]:
            raise BufferError(f"it has version {held.version[0]} of DLPack")
        tensor, is_writable = held.dl_tensor, not held.flags & (_READ_ONLY | _IS_COPIED)
    else:  # this form has no read-only flag, but JAX's immutable arrays are known by their `at`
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
    """Returns a NumPy array over the memory of `value`, or failing that a read-only copy."""
    if holds_bfloat16(value):
        return _bfloat16_view(value)
    try:
        return np.from_dlpack(value, copy=False)
    except TypeError:  # an older producer, which has neither `copy=` nor the flag that marks a copy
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
