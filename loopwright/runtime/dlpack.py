"""Reads DLPack's tensors where NumPy cannot: those on a GPU, and those of bfloat16."""

from __future__ import annotations

import ctypes
from ctypes import (
    POINTER,
    PYFUNCTYPE,
    c_char_p,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint64,
    c_void_p,
    py_object,
)
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from loopwright import dtypes

ON_A_GPU = (2, 13)  # the kinds of device: CUDA's memory, and its managed memory
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6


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


class Unpacked(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes
    dtype: np.dtype[Any]


def unpack(capsule: object) -> Unpacked:
    """The capsule is left unused, so it frees the tensor when it goes."""
    pointer_in = PYFUNCTYPE(c_void_p, py_object, c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    tensor = _DLTensor.from_address(pointer_in(capsule, b"dltensor"))
    name = "bool" if tensor.code == _BOOL else f"{_KINDS.get(tensor.code, 'unknown')}{tensor.bits}"
    if tensor.lanes != 1:
        raise ValueError("its elements are vectors")
    dtype = dtypes.BFLOAT16.numpy if name == "bfloat16" else np.dtype(name)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = (
        tuple(n * dtype.itemsize for n in tensor.strides[: tensor.ndim]) if tensor.strides else None
    )
    return Unpacked((tensor.data or 0) + tensor.byte_offset, shape, strides, dtype)


def host_view(value: Any) -> np.ndarray[Any, Any]:
    """A NumPy array over the memory of `value`."""
    if not str(getattr(value, "dtype", "")).endswith("bfloat16"):
        return np.from_dlpack(value)
    address, shape, strides, dtype = unpack(capsule := value.__dlpack__())
    if 0 in shape:
        return np.empty(shape, dtype)
    is_read_only = hasattr(value, "at")  # as JAX's arrays have, for want of assignment
    interface = {
        "data": (address, is_read_only),
        "shape": shape,
        "strides": strides,
        "typestr": "<u2",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=capsule)).view(dtype)
