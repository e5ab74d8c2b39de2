"""Reads what must be known of a shared library before the system's loader is given it."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

ARCHITECTURES = {62: "x86_64", 183: "aarch64"}
_SHARED_OBJECT = 3
_SONAME = 14


class Elf(NamedTuple):
    """What the header and the list of sections say of a file."""

    architecture: str
    is_shared: bool
    sections: dict[str, range]  # the addresses of each, from where the file is loaded


def is_elf(content: bytes) -> bool:
    return content.startswith(b"\x7fELF\x02\x01")  # 64 bits, little-endian


def read_elf(content: bytes) -> Elf:
    """Raises `ValueError` if the file ends too soon. Its list of sections comes last."""
    with _bounded():
        kind, machine = struct.unpack_from("<16xHH", content)
        sections = {name: x for name, (x, _) in _sections(content).items()}
    return Elf(ARCHITECTURES.get(machine, f"machine {machine}"), kind == _SHARED_OBJECT, sections)


def read_soname(content: bytes) -> str | None:
    """The name by which others ask for a shared library. Any other file raises `ValueError`."""
    if not (is_elf(content) and read_elf(content).is_shared):
        raise ValueError
    sections = _sections(content)
    if ".dynamic" not in sections:  # the list of sections may be stripped
        return None
    with _bounded():
        (addresses, start), (_, strings) = sections[".dynamic"], sections[".dynstr"]
        tags = dict(struct.iter_unpack("<qQ", content[start : start + len(addresses)]))
        return _string(content, strings + tags[_SONAME]) if _SONAME in tags else None


def _sections(content: bytes) -> dict[str, tuple[range, int]]:
    """The addresses of each, and its offset in the file."""
    start, size, count, names = struct.unpack_from("<40xQ10xHHH", content)
    rows = [struct.unpack_from("<I12xQQQ24x", content, start + n * size) for n in range(count)]
    return {
        _string(content, rows[names][2] + name): (range(address, address + length), offset)
        for name, address, offset, length in rows
    }


def _string(content: bytes, at: int) -> str:
    return os.fsdecode(content[at : content.index(0, at)])


@contextmanager
def _bounded() -> Iterator[None]:
    try:
        yield
    except (struct.error, LookupError, OverflowError) as error:
        raise ValueError from error
