"""Shared libraries, as the system's loader holds them."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from ctypes import c_int64, c_void_p

_LINK_MAP = 2  # a request of dlinfo; the map starts with the address that the file was loaded at
_libc = ctypes.CDLL(None)


class SharedObject:
    """It stays loaded for as long as this object lives, and for good unless it then `may_unload`.

    The name None stands for the process.
    """

    def __init__(self, name: str | None, may_unload: Callable[[], bool] = lambda: True) -> None:
        self._handle = ctypes.CDLL(name)
        handle = c_void_p(self._handle._handle)
        unload = weakref.finalize(self, lambda: may_unload() and _libc.dlclose(handle))
        unload.atexit = False  # a daemon thread may still be in its code

    @property
    def base(self) -> int:
        """The address that the file's own addresses count from."""
        link_map = ctypes.POINTER(c_int64)()
        _libc.dlinfo(c_void_p(self._handle._handle), _LINK_MAP, ctypes.byref(link_map))
        return int(link_map[0])

    def address_of(self, symbol: str) -> int:
        """Raises `ValueError` if neither this library nor one that it needs has the symbol."""
        return ctypes.addressof(c_void_p.in_dll(self._handle, symbol))
