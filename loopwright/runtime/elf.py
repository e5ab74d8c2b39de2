"""Reads what must be known of a shared library before the system's loader is given it."""

from __future__ import annotations

import struct
from typing import NamedTuple

ARCHITECTURES = {62: "x86_64", 183: "aarch64"}
_SHARED_OBJECT = 3


class Elf(NamedTuple):
    """What the header and the list of sections say of a file."""

    architecture: str
    is_shared: bool
    sections: dict[str, range]  # the addresses of each, from where the file is loaded


def is_elf(content: bytes) -> bool:
    return content.startswith(b"\x7fELF\x02\x01")  # 64 bits, little-endian


def read_elf(content: bytes) -> Elf:
    """Raises `ValueError` if the file ends too soon. Its list of sections comes last."""
    try:
        kind, machine, start, size, count, names = struct.unpack_from("<16xHH20xQ10xHHH", content)
        rows = [struct.unpack_from("<I12xQQQ24x", content, start + n * size) for n in range(count)]
        sections = {}
        for name, address, _, length in rows:
            at = rows[names][2] + name
            sections[content[at : content.index(0, at)].decode()] = range(address, address + length)
    except (struct.error, IndexError, OverflowError) as error:
        raise ValueError from error
    return Elf(ARCHITECTURES.get(machine, f"machine {machine}"), kind == _SHARED_OBJECT, sections)
