"""Wraps the system's dynamic loader, so that a shared library can be unloaded again."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from ctypes import c_int64, c_void_p

_LINK_MAP = 2  # a request of dlinfo; the map starts with the address that the file was loaded at
_libc = ctypes.CDLL(None)


class SharedObject:
    """A loaded shared library or, for the name None, the process itself.

    It is unloaded when this object is collected, if `may_unload()` is then true.
    """

    def __init__(self, name: str | None, may_unload: Callable[[], bool] = lambda: True) -> None:
        self._handle = ctypes.CDLL(name)
        handle = c_void_p(self._handle._handle)
        unload = weakref.finalize(self, lambda: may_unload() and _libc.dlclose(handle))
        unload.atexit = False  # a daemon thread may still be in its code

    @property
    def base(self) -> int:
        """The address at which the file was loaded."""
        link_map = ctypes.POINTER(c_int64)()
        _libc.dlinfo(c_void_p(self._handle._handle), _LINK_MAP, ctypes.byref(link_map))
        return int(link_map[0])

    def address_of(self, symbol: str) -> int:
        """Returns a symbol's address here or in a dependency, or else raises `ValueError`."""
        return ctypes.addressof(c_void_p.in_dll(self._handle, symbol))
