"""Makes a built-in function of the native entry, which checks and calls with no Python between."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_char_p, c_int, c_void_p, py_object
from functools import cache

import numpy as np

from loopwright import dtypes
from loopwright.runtime.library import Library
from loopwright.runtime.signature import Param

DECLINED = -1
"""Returned instead of a status when the arguments need converting, or are wrong."""

_CPYTHON = (
    "PyBytes_AsString",
    "PyLong_AsLongLong",
    "PyFloat_AsDouble",
    "PyLong_FromLong",
    "PyErr_Occurred",
    "PyErr_Clear",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
)
_METH_FASTCALL = 0x80
_MOST_PARAMS = 1024  # the native entry keeps what it knows of each on the stack
_INTEGER, _FLOAT = 0, 1
_C_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400  # NumPy's flags


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p))


def fast_entry(library: Library, position: int, threads: int) -> Callable[..., int]:
    """The entry for one function. It must not outlive `library`."""
    signature = library.signatures[position]
    params = signature.params
    if len(params) > _MOST_PARAMS:
        return lambda *_: DECLINED
    ranks = [len(param.shape or ()) for param in params]
    words = [*library.addresses(position), len(params), len(signature.sizes), sum(ranks), threads]
    words += (word for param in params for word in _describe(param))
    words += (sum(ranks[: size.param]) + size.dimension for size in signature.sizes)
    table = struct.pack(f"{len(words)}q", *words)
    new = PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(
        ("PyCFunction_NewEx", ctypes.pythonapi)
    )
    entry: Callable[..., int] = new(ctypes.byref(_method(library.python_address)), table, None)
    return entry


def _describe(param: Param) -> tuple[int, int, int, int]:
    dtype = dtypes.parse(param.dtype)
    if param.shape is not None:
        flags = _C_CONTIGUOUS | _ALIGNED | _WRITEABLE * param.is_output
        return flags, id(dtype.numpy.type), len(param.shape), dtype.bytes
    if dtype.is_float:
        return _FLOAT, 0, 0, 0
    low, high = dtype.limits
    return _INTEGER, low, min(high, 2**63 - 1), 0


@cache
def _method(python_address: int) -> _MethodDef:
    functions = [ctypes.cast(getattr(ctypes.pythonapi, name), c_void_p) for name in _CPYTHON]
    facts = [object.__basicsize__, id(np.ndarray), *functions]
    entry = CFUNCTYPE(c_void_p, *[c_void_p] * len(facts))(python_address)(*facts)
    return _MethodDef(b"kernel", entry, _METH_FASTCALL, None)
