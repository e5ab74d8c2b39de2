"""Finds one workload's lines in a log without parsing the others, since a log only grows."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import BinaryIO

# How our own lines start. Those that another tool has rewritten are parsed instead.
_START = re.compile(rb'\{"version": ?1, ?"workload": ?"(\w+)"')

_Span = tuple[int, int, int]  # a line's number, offset and length


@dataclass(frozen=True)
class _Version:
    """An open log. It equals an earlier one if the file has not changed since."""

    file: BinaryIO = field(compare=False)
    status: tuple[int, ...]


def status(file: BinaryIO) -> tuple[int, ...]:
    """Identifies a file and the last change to it."""
    now = os.fstat(file.fileno())
    return now.st_dev, now.st_ino, now.st_size, now.st_ctime_ns


def lines_of(file: BinaryIO, workload: str) -> list[tuple[int, bytes]]:
    """Returns the lines that name `workload`, and those that name none, with their numbers."""
    spans = _spans(_Version(file, status(file)))
    wanted = sorted([*spans.get(workload, ()), *spans.get(None, ())])
    return [(number, os.pread(file.fileno(), length, offset)) for number, offset, length in wanted]


@lru_cache(maxsize=4)
def _spans(log: _Version) -> dict[str | None, list[_Span]]:
    spans: dict[str | None, list[_Span]] = {}
    lines, offset = (x for chunk in log.file for x in chunk.splitlines(keepends=True)), 0  # CR too
    for number, line in enumerate(lines, 1):
        spans.setdefault(_workload(line), []).append((number, offset, len(line)))
        offset += len(line)
    return spans


def _workload(line: bytes) -> str | None:
    if start := _START.match(line):
        return start[1].decode()
    try:
        return str(json.loads(line)["workload"])
    except Exception:  # reading the line in full will say what is wrong with it
        return None
