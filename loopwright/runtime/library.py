"""Native code in this process, from the JIT or from a file. Both show the same table of pointers:

    manifest, python, repeat, then (call, extents) for each function

`call` and `extents` take the arguments as an array of 8-byte slots, with the sizes after them.
`call` then takes a number of threads or, for a GPU, a stream.
A file that was linked from several objects has a table for each.
"""

from __future__ import annotations

import ctypes
import hashlib
import numbers
import os
import re
import struct
import tempfile
from collections.abc import Sequence
from ctypes import CFUNCTYPE, c_int32, c_int64, c_void_p
from pathlib import Path

from loopwright.errors import LoopwrightError
from loopwright.runtime.signature import MANIFEST_MARK, Signature, read_manifest

LIBRARY_SYMBOL = "loopwright_library"
_MOST_THREADS = 256

_opened: dict[bytes, Library] = {}  # by content. None is ever unloaded: calls may be in flight


class Library:
    def __init__(self, addresses: Sequence[int], keep_alive: object) -> None:
        require_valid_thread_count()
        self._keep_alive = keep_alive
        self.signatures: list[Signature] = []
        self._functions: list[tuple[int, int]] = []
        for address in addresses:
            table = ctypes.cast(address, ctypes.POINTER(c_void_p))
            for n, signature in enumerate(read_manifest(ctypes.string_at(table[0]))):
                self.signatures.append(signature)
                self._functions.append((table[3 + 2 * n], table[4 + 2 * n]))
        self.python_address: int = table[1]
        self.repeat = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_int64, c_int64)(table[2])

    def addresses(self, position: int) -> tuple[int, int]:
        """Those of `call` and `extents` for one function."""
        return self._functions[position]


def exported_symbol(signatures: Sequence[Signature]) -> str:
    """The name of an export's table, which differs from that of any that it can be linked with."""
    return f"{LIBRARY_SYMBOL}_{signatures[0].name}"


def open_library(path: Path) -> Library:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise LoopwrightError(f"cannot read {path}: {error.strerror}.") from error
    digest = hashlib.sha256(content).digest()
    if digest not in _opened:
        _require_whole(content, path)
        try:
            manifests = re.findall(re.escape(MANIFEST_MARK) + rb"[^\0]*", content)
            symbols = [exported_symbol(read_manifest(text)) for text in manifests]
        except (ValueError, LookupError, TypeError):
            raise LoopwrightError(f"{path} is damaged. Export it or copy it again.") from None
        # The system's loader would answer a path that it has seen with the code it saw there then.
        with tempfile.NamedTemporaryFile(prefix="loopwright-", suffix=".so") as copy:
            copy.write(content)
            copy.flush()
            try:
                handle = ctypes.CDLL(copy.name)
                tables = [ctypes.addressof(c_void_p.in_dll(handle, name)) for name in symbols]
            except (OSError, ValueError) as error:
                reason = str(error).replace(f"{copy.name}: ", "")
                raise LoopwrightError(f"cannot load {path} on this machine: {reason}") from error
        _opened[digest] = Library(tables, keep_alive=handle)
    return _opened[digest]


def _require_whole(content: bytes, path: Path) -> None:
    """The loader crashes on a file that is cut short, and runs code in a foreign one."""
    if content.startswith(b"\x7fELF") and len(content) >= 64:
        (sections_at,), (size, count) = (
            struct.unpack("<Q", content[40:48]),
            struct.unpack("<HH", content[58:62]),
        )
        if sections_at + size * count > len(content):
            raise LoopwrightError(f"{path} is cut short. Export it or copy it again.")
        if MANIFEST_MARK in content:
            return
    raise LoopwrightError(f"{path} is not a library that Loopwright exported.")


def require_valid_thread_count() -> None:
    """Native code ignores a value that it cannot use. From Python, we can do better."""
    text = os.environ.get("LOOPWRIGHT_NUM_THREADS", "").strip()
    if text and not (text.isascii() and text.isdigit() and 1 <= int(text) <= _MOST_THREADS):
        raise LoopwrightError(
            f"LOOPWRIGHT_NUM_THREADS must be a number from 1 to {_MOST_THREADS}, got {text!r}."
        )


def valid_threads(threads: object) -> int:
    """The count that native code takes, where 0 is the default."""
    if threads is None:
        return 0
    if not (isinstance(threads, numbers.Integral) and 1 <= int(threads) <= _MOST_THREADS):
        raise LoopwrightError(
            f"threads must be from 1 to {_MOST_THREADS}, or None, got {threads!r}."
        )
    return int(threads)
