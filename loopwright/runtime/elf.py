"""Parses enough of an ELF file to check a shared library before the system's loader sees it."""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

ARCHITECTURES = {62: "x86_64", 183: "aarch64"}
_SHARED_OBJECT = 3
_SONAME = 14


class Elf(NamedTuple):
    """What the header and the section table say about a file."""

    architecture: str
    is_shared: bool
    sections: dict[str, range]  # the addresses of each, relative to the load address
    soname: str | None  # None also if the section table was stripped


def is_elf(content: bytes) -> bool:
    return content.startswith(b"\x7fELF\x02\x01")  # 64 bits, little-endian


def read_elf(content: bytes) -> Elf:
    """Parses a file. Raises `ValueError` if it is truncated, as its section table comes last."""
    try:
        kind, machine = struct.unpack_from("<16xHH", content)
        sections = _sections(content)
        soname = _soname(content, sections) if ".dynamic" in sections else None
    except (struct.error, LookupError, OverflowError) as error:
        raise ValueError from error
    architecture = ARCHITECTURES.get(machine, f"machine {machine}")
    addresses = {name: x for name, (x, _) in sections.items()}
    return Elf(architecture, kind == _SHARED_OBJECT, addresses, soname)


def _soname(content: bytes, sections: dict[str, tuple[range, int]]) -> str | None:
    (addresses, start), (_, strings) = sections[".dynamic"], sections[".dynstr"]
    tags = dict(struct.iter_unpack("<qQ", content[start : start + len(addresses)]))
    return _string(content, strings + tags[_SONAME]) if _SONAME in tags else None


def _sections(content: bytes) -> dict[str, tuple[range, int]]:
    """Returns the addresses of each section, and its offset in the file."""
    start, size, count, names = struct.unpack_from("<40xQ10xHHH", content)
    rows = [struct.unpack_from("<I12xQQQ24x", content, start + n * size) for n in range(count)]
    return {
        _string(content, rows[names][2] + name): (range(address, address + length), offset)
        for name, address, offset, length in rows
    }


def _string(content: bytes, at: int) -> str:
    return os.fsdecode(content[at : content.index(0, at)])
