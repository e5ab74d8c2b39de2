"""The fast path of a call: a CPython built-in function that checks and calls in native code.

The native code is `codegen/llvm/native/python.ll`. This module builds the table that it reads.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_char_p, c_int, c_void_p, py_object
from typing import Any

import numpy as np

from loopwright import dtypes
from loopwright.runtime import streams
from loopwright.runtime.device_views import DeviceView, device_view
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
_MAX_PARAMS = 1024  # the native entry keeps a record of each on the stack
_INTEGER, _FLOAT = 0, 1
_C_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400  # NumPy's flags
_INPUT, _OUTPUT = _C_CONTIGUOUS | _ALIGNED, _C_CONTIGUOUS | _ALIGNED | _WRITEABLE
_ON_A_GPU = -1  # in place of a number of threads
_NAME = b"kernel"

_new_function = PYFUNCTYPE(py_object, c_char_p, py_object, py_object)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p))


def fast_entry(library: Library, position: int, threads: int) -> Callable[..., int]:
    """Returns the built-in that calls one function of a library. On a GPU it takes `stream=`."""
    signature = library.signatures[position]
    params = signature.params
    if len(params) > _MAX_PARAMS:
        return decline
    ranks = [len(param.shape or ()) for param in params]
    words = [*library.addresses[position], len(params), len(signature.sizes), sum(ranks)]
    words += [_ON_A_GPU if signature.is_for_gpu else threads]
    words += (word for param in params for word in _describe(param))
    words += (sum(ranks[: size.param]) + size.dimension for size in signature.sizes)
    words += [ctypes.addressof(streams.NATIVE_DRIVER)]
    table, method = struct.pack(f"{len(words)}q", *words), _method(library.python_address)
    # A built-in function owns its `__module__`, which thus keeps the code and its definition alive.
    entry: Callable[..., int] = _new_function(method, table, (library, method))
    return _on_device_arrays(entry, params) if signature.is_for_gpu else entry


def decline(*args: Any, stream: Any = None) -> int:
    """Serves as the fast path of a function that has none, by declining every call."""
    return DECLINED


def _on_device_arrays(entry: Callable[..., int], params: Sequence[Param]) -> Callable[..., int]:
    """Wraps the native `entry` to take GPU arrays, passing each as a `%record` of `python.ll`.

    The wrapper declines arrays that are strided, or whose streams are unknown or conflict.
    """
    arrays, count = [n for n, param in enumerate(params) if param.shape is not None], len(params)

    def call(*args: Any, stream: Any = None) -> int:
        if len(args) != count:
            return DECLINED
        passed, handle = list(args), None if stream is None else streams.handle_of(stream)
        for position in arrays:
            try:
                view = device_view(args[position])
            except (TypeError, ValueError, BufferError, RuntimeError):
                return DECLINED
            if view is None or view.stream is None or not view.is_contiguous:
                return DECLINED
            if handle is None:
                handle = view.stream
            elif handle != view.stream and stream is None:
                return DECLINED
            passed[position] = view.record or _record(view)
        return entry(*passed, handle)

    return call


def _record(view: DeviceView) -> bytes:
    flags, rank = _OUTPUT if view.is_writable else _INPUT, len(view.shape)
    words = view.address, flags, id(view.dtype.type), rank, *view.shape
    view.record = struct.pack(f"Q{3 + rank}q", *words)
    return view.record


def _describe(param: Param) -> tuple[int, int, int, int]:
    dtype = dtypes.parse(param.dtype)
    if param.shape is not None:
        flags = _OUTPUT if param.is_output else _INPUT
        return flags, id(dtype.numpy.type), len(param.shape), dtype.bytes
    if dtype.is_float:
        return _FLOAT, id(np.complex64), id(np.complex128), id(np.clongdouble)
    low, high = dtype.limits
    return _INTEGER, low, min(high, 2**63 - 1), 0


def _method(python_address: int) -> bytes:
    """Returns a `PyMethodDef`, as bytes so that the cycle collector cannot clear it too early."""
    functions = [ctypes.cast(getattr(ctypes.pythonapi, name), c_void_p) for name in _CPYTHON]
    facts = [object.__basicsize__, id(np.ndarray), *functions]
    entry = CFUNCTYPE(c_void_p, *[c_void_p] * len(facts))(python_address)(*facts)
    return bytes(_MethodDef(_NAME, entry, _METH_FASTCALL, None))
