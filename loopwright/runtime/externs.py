"""Finds the C functions that kernels call."""

from __future__ import annotations

import ctypes
from functools import cache

from loopwright.errors import LoopwrightError


def address_of(name: str, library: str) -> int:
    """Looks in `library` or, if that is "", in this process and in the C math library."""
    for handle in (_open(library),) if library else (ctypes.CDLL(None), _open("libm.so.6")):
        try:
            return ctypes.cast(handle[name], ctypes.c_void_p).value or 0
        except AttributeError:
            continue
    place = library or "this process or the C library.\n  Say where it is with library="
    raise LoopwrightError(f"there is no C function named {name} in {place}.")


@cache
def _open(library: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(library)
    except OSError as error:
        raise LoopwrightError(f"cannot load the library {library}: {error}") from error
