"""Finds the C functions that JIT kernels call. `codegen/export/resolver.py` does it for exports."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from loopwright.errors import LoopwrightError
from loopwright.runtime.loader import SharedObject

_loaded: list[os.stat_result] = []  # each library's file, once for each time that it is open


def find(name: str, library: str) -> tuple[int, SharedObject]:
    """Finds a function in the file now at `library` or, if that is "", in this process and libm.

    Returns its address, and the object that must stay alive for the address to be valid.
    """
    for owner in (_open(library),) if library else (SharedObject(None), SharedObject("libm.so.6")):
        with suppress(ValueError):
            return owner.address_of(name), owner
    place = library or "this process or the C library.\n  Say where it is with library="
    raise LoopwrightError(f"there is no C function named {name} in {place}.")


def c_function(name: str, library: str, types: Sequence[Any]) -> Callable[..., Any]:
    """Returns a C function that Python can call. `types` has its result and parameter ctypes."""
    address, owner = find(name, library)
    function = ctypes.CFUNCTYPE(*types)(address)
    vars(function)["owner"] = owner
    return function


def _open(library: str) -> SharedObject:
    """Loads a user's library in place. A copy would not share its state, or find its $ORIGIN."""
    try:
        version = Path(library).stat()
    except OSError as error:
        raise LoopwrightError(f"cannot load the library {library}: {error.strerror}.") from error
    if any(_was_overwritten(old, version) for old in _loaded.copy()):
        raise LoopwrightError(
            f"{library} was overwritten while a kernel had it loaded, which damages that code.\n"
            "  Restart Python. To replace a library that is in use, link it anew or move a file "
            "onto it."
        )
    spelling = _spelling(library, version.st_ino)
    try:
        opened = SharedObject(spelling, partial(_release, library, version))
    except OSError as error:
        reason = str(error).replace(spelling, library).removeprefix(f"{library}: ")
        raise LoopwrightError(f"cannot load the library {library}: {reason}") from error
    _loaded.append(version)
    return opened


def _release(library: str, version: os.stat_result) -> bool:
    """Forgets a loaded library and allows its unloading, unless its file was overwritten."""
    with suppress(OSError):
        if _was_overwritten(version, Path(library).stat()):
            return False
    _loaded.remove(version)
    return True


def _was_overwritten(old: os.stat_result, new: os.stat_result) -> bool:
    return os.path.samestat(old, new) and old.st_mtime_ns != new.st_mtime_ns


def _spelling(path: str, inode: int) -> str:
    """Spells `path` in a way that is unique to the file: `/lib/.//./libf.so` for inode 0b101.

    For a path that it has seen, the system's loader returns the old code even if the file was
    replaced. For a new spelling it compares inodes, so it reuses a library only if that is right.
    """
    folder, name = os.path.split(path)
    bits = ("./" if inode >> n & 1 else "/" for n in range(inode.bit_length()))
    return f"{folder or '.'}/{''.join(bits)}{name}"
