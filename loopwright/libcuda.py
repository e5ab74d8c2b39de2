"""Calls the CUDA driver through ctypes. It loads on first use, and every call is checked."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_int
from functools import cache
from typing import Any

from loopwright.errors import LoopwrightError

NAME = "libcuda.so.1"


def call(function: str, *args: Any) -> None:
    """Calls a driver function. An int is passed as a C int, so wrap anything wider in ctypes."""
    if code := getattr(_driver(), function)(*args):
        raise LoopwrightError(f"the CUDA driver failed in {function}: {describe(code)}")


def fetch(kind: Any, function: str, *args: Any) -> int:
    """Calls a function whose first parameter receives its result, of the ctypes type `kind`."""
    result = kind()
    call(function, byref(result), *args)
    return int(result.value or 0)


def address_of(function: str) -> int:
    """Returns the address of a driver function, for native code to call."""
    return ctypes.cast(getattr(_driver(), function), ctypes.c_void_p).value or 0


def device_count() -> int:
    try:
        return fetch(c_int, "cuDeviceGetCount")
    except LoopwrightError:
        return 0


def require_device(number: int) -> None:
    count = fetch(c_int, "cuDeviceGetCount")
    if not (isinstance(number, int) and 0 <= number < count):
        raise LoopwrightError(f"there is no GPU number {number!r}: the CUDA driver sees {count}.")


def describe(code: int) -> str:
    """Returns the driver's name and description of an error code."""
    name, meaning = c_char_p(), c_char_p()
    library = ctypes.CDLL(NAME)
    if library.cuGetErrorName(code, byref(name)) or library.cuGetErrorString(code, byref(meaning)):
        return f"error {code}."
    return f"{(name.value or b'').decode()} ({(meaning.value or b'').decode()})."


@cache
def _driver() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(NAME)
    except OSError:
        raise LoopwrightError(
            f"there is no GPU to run on: NVIDIA's driver, {NAME}, was not found.\n"
            "  Code for a GPU can still be compiled and exported here."
        ) from None
    if code := library.cuInit(0):
        raise LoopwrightError(f"there is no GPU to run on: the driver says {describe(code)}")
    return library
