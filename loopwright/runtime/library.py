"""Loads an exported library, and reads the table of pointers that it and JIT code both have:

    manifest, python, repeat, then (call, extents) for each function

`call` and `extents` take the arguments as an array of 8-byte slots, with the sizes after them.
`call` then takes a number of threads or, for a GPU, a stream.
A file that was linked from several objects has a table for each. A section lists their addresses,
so that they need no visible symbol.
"""

from __future__ import annotations

import ctypes
import hashlib
import mmap
import numbers
import os
import platform
import re
import weakref
from collections.abc import Sequence
from ctypes import CFUNCTYPE, c_int32, c_int64, c_void_p

from loopwright.errors import LoopwrightError
from loopwright.files import temporary_folder, writing_temporaries
from loopwright.runtime.elf import is_elf, read_elf
from loopwright.runtime.loader import SharedObject
from loopwright.runtime.signature import MANIFEST_MARK, Signature, read_manifest

LIBRARY_SYMBOL = "loopwright_library"
TABLES_SECTION = "loopwright_tables"
FAILURE_SECTION = "loopwright_failures"  # says which C function a library could not find, if any
_MAX_THREADS = 256
_LARGEST_COPIED = 1 << 20  # bytes; a larger file is mapped, which costs a file descriptor instead

_opened: weakref.WeakValueDictionary[bytes, Library] = weakref.WeakValueDictionary()  # by content


class Library:
    """The native functions in the tables at `addresses`. The code stays loaded while this lives."""

    content: bytes | mmap.mmap = b""  # of the file, if it came from one, for pickling

    def __init__(self, addresses: Sequence[int], keep_alive: object) -> None:
        require_valid_thread_count()
        self._keep_alive = keep_alive
        self.signatures: list[Signature] = []
        self.addresses: list[tuple[int, int]] = []  # of each function's `call` and `extents`
        for address in addresses:
            table = ctypes.cast(address, ctypes.POINTER(c_void_p))
            for n, signature in enumerate(read_manifest(ctypes.string_at(table[0]))):
                self.signatures.append(signature)
                self.addresses.append((table[3 + 2 * n], table[4 + 2 * n]))
        self.python_address: int = table[1]
        self.repeat = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_int64, c_int64)(table[2])


def load_library(content: bytes, name: str) -> Library:
    """Loads a library from its bytes, until nothing refers to it. `name` is for error messages."""
    digest = hashlib.sha256(content).digest()
    if library := _opened.get(digest):
        return library
    sections = _inspect(content, name)
    # A private copy, since for a path that it has seen, the system's loader returns the old code.
    with temporary_folder() as folder, writing_temporaries():
        with (copy := folder / "library.so").open("w+b") as file:
            file.write(content)
            file.flush()
            is_large = len(content) > _LARGEST_COPIED
            kept = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_large else content
        try:
            loaded = SharedObject(str(copy))
        except (OSError, ValueError) as error:
            reason = str(error).replace(f"{copy}: ", "")
            raise LoopwrightError(f"cannot load {name} on this machine: {reason}") from error
    failures = sections.get(FAILURE_SECTION, range(0))
    if text := ctypes.string_at(loaded.base + failures.start, len(failures)).strip(b"\0"):
        reason = re.sub(r"/(\.?/)+", "/", os.fsdecode(text.partition(b"\0")[0]))  # see `externs`
        raise LoopwrightError(f"cannot load {name} on this machine: {reason}")
    listed = sections.get(TABLES_SECTION, range(0))
    tables = [c_int64.from_address(loaded.base + at).value for at in listed[::8]]
    library = Library(tables, keep_alive=loaded)
    library.content = kept
    if not failures:  # one that calls other libraries is not reused, as those may change
        _opened[digest] = library
    return library


def _inspect(content: bytes, name: str) -> dict[str, range]:
    """Returns the file's sections, after checking that it is a whole library for this machine.

    The system's loader would crash on a truncated file, and run the code of a foreign one.
    """
    foreign = LoopwrightError(f"{name} is not a library that Loopwright exported.")
    if content.startswith(b"!<arch>") and MANIFEST_MARK in content:
        raise LoopwrightError(f"{name} is a static archive. Export a .so file to load it.")
    if not is_elf(content):
        raise foreign
    try:
        elf = read_elf(content)
    except ValueError:
        raise LoopwrightError(f"{name} is cut short. Export it or copy it again.") from None
    if not (manifests := re.findall(re.escape(MANIFEST_MARK) + rb"[^\0]*", content)):
        raise foreign
    if not elf.is_shared:
        raise LoopwrightError(f"{name} is an object or a program. Export a .so file to load it.")
    if elf.architecture != platform.machine():
        raise LoopwrightError(
            f"{name} is for {elf.architecture}, and this is {platform.machine()}."
        )
    listed = elf.sections.get(TABLES_SECTION, range(0))
    try:
        if not all(map(read_manifest, manifests)) or len(listed) // 8 != len(manifests):
            raise ValueError
    except (ValueError, LookupError, TypeError):
        raise LoopwrightError(f"{name} is damaged. Export it or copy it again.") from None
    return elf.sections


def require_valid_thread_count() -> None:
    """Refuses a bad LOOPWRIGHT_NUM_THREADS, which native code would silently ignore."""
    text = os.environ.get("LOOPWRIGHT_NUM_THREADS", "").strip()
    if text and not (text.isascii() and text.isdigit() and 1 <= int(text) <= _MAX_THREADS):
        raise LoopwrightError(
            f"LOOPWRIGHT_NUM_THREADS must be a number from 1 to {_MAX_THREADS}, got {text!r}."
        )


def valid_threads(threads: object) -> int:
    """Checks a `threads=` argument. Returns the count for native code, where 0 is the default."""
    if threads is None:
        return 0
    if not (isinstance(threads, numbers.Integral) and 1 <= int(threads) <= _MAX_THREADS):
        raise LoopwrightError(
            f"threads must be from 1 to {_MAX_THREADS}, or None, got {threads!r}."
        )
    return int(threads)
